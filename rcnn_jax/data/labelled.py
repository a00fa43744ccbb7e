"""Annotations before validation, in the one representation that all readers produce."""

import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from rcnn_jax.data.files import ImageError
from rcnn_jax.data.images import (
    ExifTransform,
    ImageInfo,
    decode_image,
    inspect_file,
    inspect_image,
    read_image,
)
from rcnn_jax.data.problems import Origin, Problem, make_problem
from rcnn_jax.data.records import CocoId
from rcnn_jax.data.rle import RLE
from rcnn_jax.errors import InputError

MAX_COORDINATE = 10**9
MAX_OBJECTS = 10_000
"""The maximum number of objects in one image."""

_MAX_NORMALIZED_COORDINATE = 1.5
_BOUNDS_TOLERANCE = 1.02

type Segmentation = RLE | list[np.ndarray]
"""A run-length mask, or polygons ``x1, y1, x2, y2, ...`` whose union is the mask."""


class LabelledObject(NamedTuple):
    """One annotated object, before validation."""

    class_name: str
    """The name of the object's class."""
    box: Sequence[float]
    """``x1, y1, x2, y2`` in pixels."""
    difficult: bool = False
    """Whether a detector is neither required to find the object nor penalised for it."""
    mask: Segmentation | None = None
    """A COCO run-length mask of the image's size, or a list of polygons ``x1, y1, x2, y2, ...``."""
    area: float = 0
    """The ``area`` of a COCO annotation. Other formats leave it at 0."""
    location: str = ""
    """Identifies the object in problems, such as "line 3". The default is its position."""
    rotation: float = 0
    """The rotation of ``box`` about its centre in degrees. The enclosing box is then used."""


class LabelledImage(NamedTuple):
    """An inspected image and its objects, which are not yet checked against each other."""

    id: str
    origin: Origin  # of the annotation, for problems
    info: ImageInfo
    objects: Sequence[LabelledObject]
    load: Callable[[], np.ndarray]
    ignores_exif: bool = False  # whether the objects refer to the stored, not the upright, pixels
    problems: tuple[Problem, ...] = ()
    coco_id: CocoId | None = None
    is_one_based: bool = False  # whether boxes are inclusive pixel indices from 1, as in VOC
    path: Path | None = None  # of the image file

    @property
    def annotated_size(self) -> tuple[int, int]:
        """The height and width of the image in the orientation that the objects refer to."""
        return self.info.stored_size if self.ignores_exif else self.info.size


def parse_image_size(height: Any, width: Any) -> tuple[int, int] | None:
    """Parse the size that an annotation states. Return None unless both are positive numbers."""
    try:
        size = int(float(height)), int(float(width))
    except (TypeError, ValueError, OverflowError):
        return None
    return size if all(0 < side <= MAX_COORDINATE for side in size) else None


def parse_class_name(context: str, text: str) -> str:
    """Strip outer whitespace, and reject control characters, as in UTF-16 decoded as UTF-8."""
    name = text.strip()
    if re.search(r"[\x00-\x08\x0a-\x1f\ud800-\udfff]", name):
        raise InputError(
            f"{context}: the class name {name!r:.60} contains a control character; "
            "remove it, or save the file as UTF-8"
        )
    return name


def parse_rotation(value: Any) -> float:
    """Parse CVAT's ``rotation`` in degrees. Return 0 for a user's non-numeric attribute."""
    with suppress(TypeError, ValueError):
        if not isinstance(value, bool) and math.isfinite(degrees := float(value)):
            return degrees % 180
    return 0


def check_object_count(context: str, count: int) -> None:
    """Raise if an image has more than ``MAX_OBJECTS``."""
    if count > MAX_OBJECTS:
        raise InputError(f"{context}: {count:,} objects exceed the limit of {MAX_OBJECTS:,}")


def check_pixel_coordinates(path: Path, objects: Sequence[LabelledObject]) -> None:
    """Raise if the boxes of all ``objects`` appear to be normalised by the image size."""
    values = [value for labelled in objects for value in labelled.box]
    if any(value % 1 for value in values) and max(values) <= _MAX_NORMALIZED_COORDINATE:
        raise InputError(f"{path}: all boxes are fractions of the image size; expected pixels")


def read_labelled_image(
    id: str,
    origin: Origin,
    path: Path | None,
    objects: Sequence[LabelledObject],
    *,
    size: tuple[int, int] | None,
    ignores_exif: bool = False,
    decode: bool = True,
    requires_size: bool = True,
    is_displayed_size: bool = True,
    read_encoded: Callable[[], bytes] | None = None,
) -> LabelledImage:
    """Inspect an image file, and infer which orientation of it the ``objects`` refer to.

    Args:
        id: the record's id.
        origin: the annotation's file.
        path: the image file. Unless ``decode`` is set, it may be None or unreadable.
        objects: in the annotation's coordinates.
        size: the height and width that the annotation states.
        ignores_exif: whether the labelling tool displayed the stored pixels, if neither ``size``
            nor the boxes indicate it.
        decode: whether to check all pixels. Otherwise only the header is read, and ``load`` raises.
        requires_size: whether a ``size`` of None is a problem.
        is_displayed_size: whether ``size`` has the orientation that the labelling tool displayed.
        read_encoded: returns the image's bytes, if ``path`` is a file that embeds them.
    """
    check_object_count(str(origin), len(objects))
    raise_on_load = partial(_raise_not_decoded, origin)
    with suppress(*() if decode else (ImageError,)):
        if path:
            problems = []
            if read_encoded:
                info = inspect_image(read_encoded(), name=str(path), decode=decode)
            else:
                info = inspect_file(path, decode=decode)
            if size in (info.size, info.stored_size):
                if is_displayed_size and info.size != info.stored_size:
                    ignores_exif = size == info.stored_size
            elif size or requires_size:
                stated = "{1} x {0}".format(*size) if size else "zero or missing"
                values = {"claimed": stated, "width": info.width, "height": info.height}
                problems.append(make_problem("size_mismatch", origin, **values))
            # Some tools state the size in one orientation and the boxes in the other.
            fits_stored = _are_within_bounds(objects, info.stored_size)
            if fits_stored != _are_within_bounds(objects, info.size):
                ignores_exif = fits_stored
            image = make_labelled_image(id, origin, path, info, objects, ignores_exif=ignores_exif)
            image = image._replace(problems=(*problems, *image.problems))
            if read_encoded:
                image = image._replace(load=partial(_load_embedded, read_encoded, path), path=None)
            return image if decode else image._replace(load=raise_on_load)
    # Without a file or a stated size, assume a size that clips no box.
    height, width = size or (
        max([1] + [int(labelled.box[axis]) + 1 for labelled in objects]) for axis in (3, 2)
    )
    info = ImageInfo(height, width, ExifTransform(), digest="")
    return LabelledImage(id, origin, info, objects, raise_on_load)


def make_labelled_image(
    id: str,
    origin: Origin,
    path: Path,
    info: ImageInfo,
    objects: Sequence[LabelledObject],
    *,
    ignores_exif: bool = False,
) -> LabelledImage:
    """Combine ``objects`` with an inspected image, and record the image's defects and rotation."""
    problems = [make_problem(kind, origin, image=path.name) for kind in info.defects]
    if info.transform != ExifTransform():
        action = "transformed with it" if ignores_exif else "assumed to be on the upright image"
        problems.append(make_problem("exif_rotation", origin, image=path.name, action=action))
    load = partial(read_image, path)
    return LabelledImage(id, origin, info, objects, load, ignores_exif, (*problems,), path=path)


def _are_within_bounds(objects: Sequence[LabelledObject], size: tuple[int, int]) -> bool:
    max_y, max_x = (_BOUNDS_TOLERANCE * side for side in size)
    return all(labelled.box[2] <= max_x and labelled.box[3] <= max_y for labelled in objects)


def _load_embedded(read_encoded: Callable[[], bytes], path: Path) -> np.ndarray:
    return decode_image(read_encoded(), name=str(path))


def _raise_not_decoded(origin: Origin) -> NoReturn:
    raise InputError(f"{origin}: cannot load pixels; the data set was opened with images=False")
