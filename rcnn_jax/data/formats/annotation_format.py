"""The base class for formats that only parse annotations and leave the rest to the library."""

import os
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, get_args

from rcnn_jax.data.dataset_builder import build_dataset
from rcnn_jax.data.files import find_path, read_in_parallel
from rcnn_jax.data.formats.base import DataFormat, ReadOptions
from rcnn_jax.data.formats.coco.annotations import parse_segmentation
from rcnn_jax.data.image_names import make_record_ids
from rcnn_jax.data.labelled import (
    MAX_COORDINATE,
    LabelledImage,
    LabelledObject,
    check_pixel_coordinates,
    parse_class_name,
    parse_image_size,
    read_labelled_image,
)
from rcnn_jax.data.problems import Origin, Problem
from rcnn_jax.data.records import Dataset, Protocol
from rcnn_jax.errors import InputError, add_error_context, make_unknown_split_error


class ImageAnnotation(NamedTuple):
    """An image file and its objects, as a format yields them before validation."""

    path: str | Path
    """The image file, absolute or relative to the working directory."""
    objects: Sequence[LabelledObject] = ()
    """The objects. Boxes are ``x1, y1, x2, y2`` in pixels, zero-based and continuous."""
    size: tuple[int, int] | None = None
    """The height and width that the annotation states, if any, to compare with the image's."""
    label_file: str | Path | None = None
    """The annotation's file, which problems then name. By default they name the image."""


class AnnotationFormat(DataFormat):
    """A ``DataFormat`` that needs only ``read_annotations`` and, if it has splits, ``list_splits``.

    The library decodes and hashes the images in threads, applies EXIF orientation, validates the
    boxes and masks, numbers the classes, and records problems, as it does for the built-in formats.
    """

    @abstractmethod
    def read_annotations(self, path: Path, split: str | None) -> Iterable[ImageAnnotation]:
        """Yield the annotations of a split. Several for one image are merged.

        Args:
            path: the source, a file or directory.
            split: a name from ``list_splits``, or None if and only if that returns no names.

        Raises:
            InputError: if a file is unusable. ``ValueError`` and ``OSError`` are converted to it.
        """

    def list_splits(self, path: Path) -> Sequence[str]:
        """Return the names of the splits, by default none."""
        return []

    def list_classes(self, path: Path) -> Sequence[str]:
        """Return the class names in label order, by default those of all splits, sorted."""
        names: set[str] = set()
        for split in self._select_splits(path, None):
            with suppress(InputError):  # An unusable file is reported when its split is read.
                for annotation in self._collect_annotations(path, split).values():
                    for name in {str(labelled.class_name) for labelled in annotation.objects}:
                        names.add(parse_class_name(str(path), name))
        return sorted(names - {""})

    def read_split(self, path: Path, split: str | None, options: ReadOptions) -> Dataset:
        """Read and validate one split or, if ``split`` is None, the union of all splits."""
        if self.protocol not in (protocols := get_args(Protocol.__value__)):
            raise InputError(f"protocol must be one of {protocols}; got {self.protocol!r}")
        annotations: dict[Path, ImageAnnotation] = {}
        for name in self._select_splits(path, split):
            annotations = self._collect_annotations(path, name) | annotations
        dataset_name = f"{path.resolve().name} {split or 'all'}"
        if not annotations:
            raise InputError(f"{path}: split {split or 'all'!r} has no images")
        record_ids = make_record_ids([*annotations])
        problems: list[Problem] = []
        images = read_in_parallel(
            lambda image: _read_image(record_ids[image], annotations[image], options),
            [*annotations],
            problems=problems,
            get_file=lambda image: annotations[image].label_file or image,
            skip_unreadable=options.skip_unreadable,
        )
        check_pixel_coordinates(path, [labelled for image in images for labelled in image.objects])
        classes = self.list_classes(path) if options.classes is None else options.classes
        return build_dataset(
            dataset_name, images, classes=classes, protocol=self.protocol, problems=problems
        )

    def _select_splits(self, path: Path, split: str | None) -> Sequence[str | None]:
        splits = self.list_splits(path)
        if split is None:
            return splits or [None]
        if split not in splits:
            raise make_unknown_split_error(path, split, splits)
        return [split]

    def _collect_annotations(self, path: Path, split: str | None) -> dict[Path, ImageAnnotation]:
        """Return one annotation for each image, keyed by the image's absolute path."""
        try:
            annotations = list(self.read_annotations(path, split))
        except InputError:
            raise
        except (OSError, ValueError) as error:
            raise InputError(f"{path}: cannot read split {split or 'all'!r}: {error}") from error
        first_annotations: dict[Path, ImageAnnotation] = {}
        objects: dict[Path, list[LabelledObject]] = {}
        for annotation in annotations:
            is_annotation = isinstance(annotation, ImageAnnotation)
            if not is_annotation or not all(
                isinstance(item, LabelledObject) for item in annotation.objects
            ):
                raise TypeError(
                    "read_annotations must yield ImageAnnotation records that hold LabelledObject "
                    f"records; got {annotation!r:.80}"
                )
            image = Path(os.path.normpath(Path(annotation.path).absolute()))
            first_annotations.setdefault(image, annotation)
            objects.setdefault(image, []).extend(annotation.objects)
        return {
            image: annotation._replace(objects=objects[image])
            for image, annotation in first_annotations.items()
        }


def _read_image(record_id: str, annotation: ImageAnnotation, options: ReadOptions) -> LabelledImage:
    path = Path(annotation.path)
    if options.image_directory:
        path = find_path(str(path), [options.image_directory]) or path
    origin = Origin(str(path))
    if annotation.label_file:
        origin = Origin(str(annotation.label_file), f"image {path.name}")
    return read_labelled_image(
        record_id,
        origin,
        path,
        [_parse_object(labelled, origin, i) for i, labelled in enumerate(annotation.objects)],
        size=annotation.size and parse_image_size(*annotation.size),
        requires_size=annotation.size is not None,
        decode=options.decode_images,
    )


def _parse_object(labelled: LabelledObject, origin: Origin, index: int) -> LabelledObject:
    """Check the types and ranges of an object's fields, and convert them to canonical types."""
    context = f"{origin}: {labelled.location or f'object {index + 1}'}"
    class_name = parse_class_name(context, str(labelled.class_name))
    with add_error_context(context):
        if not class_name:
            raise ValueError("class_name is empty")
        box = tuple(map(float, labelled.box))
        if len(box) != 4 or not all(abs(value) <= MAX_COORDINATE for value in box):
            raise ValueError(f"box must be four finite numbers x1, y1, x2, y2; got {box!r:.80}")
        if labelled.difficult not in (True, False):
            raise ValueError(f"difficult must be True or False; got {labelled.difficult!r}")
        mask = parse_segmentation(labelled.mask)
        if labelled.mask and mask is None:
            raise ValueError("mask has no polygon x1, y1, x2, y2, ... of at least three points")
    return labelled._replace(class_name=class_name, box=box, mask=mask)
