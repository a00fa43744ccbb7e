"""VOC's ``SegmentationObject`` images, in which index ``i`` marks the XML's ``i``-th object."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from rcnn_jax.data.files import list_files
from rcnn_jax.data.formats.voc.layout import get_record_id
from rcnn_jax.data.images import read_index_image
from rcnn_jax.data.labelled import LabelledImage
from rcnn_jax.data.problems import make_problem
from rcnn_jax.data.rle import encode_patch
from rcnn_jax.errors import InputError

_VOID_INDEX = 255  # marks object borders, which belong to no object
_MIN_MASK_FRACTION_IN_BOX = 0.25  # The minimum in VOC 2007 trainval is 0.53.


def find_mask_files(root: Path, ids: Sequence[str], *, required: bool) -> dict[str, Path]:
    """Return the mask files by image id. If ``required``, all ``ids`` must have one."""
    directory = root / "SegmentationObject"
    paths = list_files(directory, {".png"}) if required or directory.is_dir() else []
    files = {get_record_id(path, directory): path for path in paths}
    missing = [id for id in ids if id not in files]
    if missing and required:
        raise InputError(
            f"{directory}: has no .png for {len(missing)} of the {len(ids)} images listed "
            f"({', '.join(missing[:10])})"
        )
    return files


def add_masks(image: LabelledImage, path: Path) -> LabelledImage:
    """Give each object the pixels with its index, unless they are mostly outside its box."""
    indices, size = read_index_image(path), image.annotated_size
    if indices.shape != size:
        sizes = "{1} x {0}, but its image is {3} x {2}".format(*indices.shape, *size)
        raise InputError(f"{path}: is {sizes}")
    objects, problems = list(image.objects), list(image.problems)
    for index in np.flatnonzero(np.bincount(indices.ravel())[1:_VOID_INDEX]).tolist():
        pixels = indices == index + 1
        if index >= len(objects):
            problems.append(make_problem("mask_without_object", path, number=index + 1))
            continue
        x1, y1, x2, y2 = np.subtract(objects[index].box, [1, 1, 0, 0]).clip(0).astype(int)
        if pixels[y1:y2, x1:x2].sum() < _MIN_MASK_FRACTION_IN_BOX * pixels.sum():
            problems.append(make_problem("mask_outside_box", path, number=index + 1))
            continue
        left, top, width, height = cv2.boundingRect(pixels.view(np.uint8))
        patch = pixels[top : top + height, left : left + width]
        mask = encode_patch(patch, top=top, left=left, shape=size)
        objects[index] = objects[index]._replace(mask=mask)
    return image._replace(objects=objects, problems=tuple(problems))
