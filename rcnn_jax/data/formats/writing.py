"""The protocol of the formats that can write detections as a data set."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pycocotools.mask

from rcnn_jax.data.files import normalize_unicode
from rcnn_jax.data.formats.base import DataFormat
from rcnn_jax.data.labelled import parse_class_name
from rcnn_jax.data.rle import RLE, encode_polygons
from rcnn_jax.errors import InputError
from rcnn_jax.structs import Detections
from rcnn_jax.utils.outputs import check_empty_directory, write_atomically

SPLIT = "train"
"""The only split of a written data set."""
MAX_STEM_BYTES = 200
MIN_BOX_SIDE = 0.01
"""In pixels. A thinner box would have no area in a file, so it is not written."""

_UNPORTABLE_CHARACTERS = re.compile(r'[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff<>:"/\\|?*]')
# Readers skip hidden files, visualisations, READMEs and class lists, and strip outer whitespace.
_RESERVED_PREFIX = re.compile(r"^(?=[.\s\ufeff]|README|classes($|\.txt)|$)", re.IGNORECASE)
_RESERVED_ENDING = re.compile(r"(?<=\s)$|(?<=\.detections)$")


class WrittenObject(NamedTuple):
    """One detection, with a box that has an area and a mask, if any, that is not empty."""

    label: int
    score: float
    box: list[float]
    mask: RLE | None


class WrittenImage(NamedTuple):
    """An image of the data set, and its objects."""

    path: Path
    shape: tuple[int, int]
    objects: list[WrittenObject]
    has_masks: bool  # whether the model predicts masks, which an image without objects cannot show


class DatasetWriter(ABC):
    """Writes images and their detections to a new or empty directory, one image at a time.

    It is a context manager. On exit, also after an exception, the images so far are a complete
    data set. Nothing is created before the first image.

    Args:
        directory: the data set's root.
        classes: the class names, indexed by label.
        description: one line on the labels' origin, which is stored with them.

    Raises:
        InputError: if ``directory`` is not empty, or no reader would accept a class name.
    """

    image_directory: str
    """The images' directory, relative to the root."""

    def __init__(self, directory: Path, classes: Sequence[str], description: str) -> None:
        check_empty_directory(directory)
        self.directory, self.description = directory, description
        self.classes = [parse_class_name(str(directory), name) for name in classes]
        if "" in self.classes:
            raise InputError(f"{directory}: class {self.classes.index('')} has an empty name")
        self.stems: list[str] = []
        self._used_stems: set[str] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        if self.stems:
            self._write_metadata()
            self._write_text("README.md", f"{self.description}\n")

    def add_image(
        self, name: str, encoded: bytes, shape: tuple[int, int], detections: Detections
    ) -> None:
        """Write an image and its labels.

        Args:
            name: a file name with the suffix of ``encoded``. It is made portable and unique.
            encoded: the image file's content, without an EXIF orientation.
            shape: the image's height and width.
            detections: trimmed, and with RLE masks if there are any.
        """
        stem, _, suffix = name.rpartition(".")
        stem = self._make_unique_stem(stem)
        image_path = self.directory / self.image_directory / f"{stem}.{suffix}"
        with write_atomically(image_path, "wb") as file:
            file.write(encoded)
        try:
            objects, has_masks = _list_objects(detections, shape), detections.masks is not None
            self._write_labels(WrittenImage(image_path, shape, objects, has_masks))
        except BaseException:
            image_path.unlink()  # Without its labels, it might be read as a background image.
            raise
        self.stems.append(stem)

    @abstractmethod
    def _write_labels(self, image: WrittenImage) -> None:
        """Write the labels of one image, which may have no objects."""

    @abstractmethod
    def _write_metadata(self) -> None:
        """Write the files that describe the whole data set."""

    def _write_text(self, relative_path: str, text: str) -> None:
        with write_atomically(self.directory / relative_path) as file:
            file.write(text)

    def _make_unique_stem(self, stem: str) -> str:
        """Return a stem that is also unique on a file system that ignores case."""
        stem = _UNPORTABLE_CHARACTERS.sub("_", normalize_unicode(stem))
        stem = stem.encode()[-MAX_STEM_BYTES:].decode(errors="ignore")  # Counters are at the end.
        stem = _RESERVED_ENDING.sub("_", _RESERVED_PREFIX.sub("_", stem))
        unique_stem, number = stem, 1
        while unique_stem.casefold() in self._used_stems:
            number += 1
            unique_stem = f"{stem}_{number}"
        self._used_stems.add(unique_stem.casefold())
        return unique_stem


class WritableFormat(DataFormat):
    """A ``DataFormat`` that can also write a data set, which it reads back."""

    @abstractmethod
    def make_writer(
        self, directory: Path, classes: Sequence[str], description: str
    ) -> DatasetWriter:
        """Return a writer of a new data set. See ``DatasetWriter`` for the arguments."""


def _list_objects(detections: Detections, shape: tuple[int, int]) -> list[WrittenObject]:
    """Drop the boxes without an area, and replace an empty mask by its filled box."""
    objects = []
    for row, box in enumerate(np.clip(detections.boxes, 0, shape[::-1] * 2)):
        if not (box[2:] - box[:2] >= MIN_BOX_SIDE).all():
            continue
        mask: Any = None if detections.masks is None else detections.masks[row]
        if mask and not pycocotools.mask.area(mask):
            (x1, y1), (x2, y2) = np.floor(box[:2]), np.ceil(box[2:])
            mask = encode_polygons([np.array([x1, y1, x2, y1, x2, y2, x1, y2])], shape)
        label, score = int(detections.labels[row]), float(detections.scores[row])
        objects.append(WrittenObject(label, score, box.tolist(), mask))
    return objects
