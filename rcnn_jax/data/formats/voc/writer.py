"""The writer of PASCAL VOC data sets, in the devkit's layout."""

import logging
from typing import Any
from xml.etree.ElementTree import Element, indent, tostring

import numpy as np
import pycocotools.mask
from PIL import Image

from rcnn_jax.data.formats.writing import SPLIT, DatasetWriter, WrittenImage
from rcnn_jax.data.rle import RLE, crop_mask
from rcnn_jax.utils.outputs import write_atomically

logger = logging.getLogger(__name__)

MAX_MASKS = 254  # Index 0 is the background, and 255 is void.

_PALETTE = bytes(
    sum((index >> (3 * bit + channel) & 1) << (7 - bit) for bit in range(3))
    for index in range(256)
    for channel in range(3)
)  # the devkit's colours


class VocWriter(DatasetWriter):
    """Writes one XML file per image, and its masks as one index image in ``SegmentationObject``."""

    image_directory = "JPEGImages"
    _incomplete_mask_count = 0

    def _write_labels(self, image: WrittenImage) -> None:
        image_path, shape, objects, has_masks = image
        if has_masks:
            masks = [written.mask for written in objects if written.mask]
            self._write_masks(image_path.stem, shape, masks)
        root = _make_element(
            "annotation",
            {
                "folder": self.image_directory,
                "filename": image_path.name,
                "source": {"annotation": self.description},
                "size": {"width": shape[1], "height": shape[0], "depth": 3},
                "segmented": int(has_masks),
            },
        )
        for written in objects:
            fields = {"name": self.classes[written.label], "pose": "Unspecified", "truncated": 0}
            fields |= {"difficult": 0, "bndbox": _convert_box(written.box, shape)}
            root.append(_make_element("object", fields))
        indent(root)
        self._write_text(f"Annotations/{image_path.stem}.xml", tostring(root, "unicode") + "\n")

    def _write_masks(self, stem: str, shape: tuple[int, int], masks: list[RLE]) -> None:
        """Paint the largest mask first, so that it does not hide those inside it."""
        indices, areas = np.zeros(shape, np.uint8), np.array([*map(pycocotools.mask.area, masks)])
        for row in np.argsort(areas[:MAX_MASKS], kind="stable")[::-1]:
            top, left, patch = crop_mask(masks[row])
            indices[top : top + patch.shape[0], left : left + patch.shape[1]][patch] = row + 1
        visible_areas = np.bincount(indices.ravel(), minlength=len(masks) + 1)[1:]
        self._incomplete_mask_count += int((visible_areas < areas).sum())
        image = Image.fromarray(indices)
        image.putpalette(_PALETTE)
        with write_atomically(self.directory / f"SegmentationObject/{stem}.png", "wb") as file:
            image.save(file, "PNG")

    def _write_metadata(self) -> None:
        self._write_text(f"ImageSets/Main/{SPLIT}.txt", "\n".join(self.stems) + "\n")
        if self._incomplete_mask_count:
            logger.warning(
                f"{self.directory}: {self._incomplete_mask_count} masks are incomplete, since VOC "
                f"stores one object per pixel and {MAX_MASKS} masks per image; COCO keeps them all"
            )


def _convert_box(box: list[float], shape: tuple[int, int]) -> dict[str, int]:
    """Round to inclusive pixel indices from 1. Readers drop a box unless its maxima are larger."""
    limits = np.array(shape[::-1])
    ends = np.minimum(np.maximum(np.round(box[2:]), np.round(box[:2]) + 2), limits)
    starts = np.maximum(np.minimum(np.round(box[:2]) + 1, ends - 1), 1)
    return dict(zip(("xmin", "ymin", "xmax", "ymax"), map(int, (*starts, *ends)), strict=True))


def _make_element(tag: str, content: Any) -> Element:
    """Convert a dictionary to child elements, and any other ``content`` to text."""
    element = Element(tag)
    if isinstance(content, dict):
        element.extend([_make_element(*child) for child in content.items()])
    else:
        element.text = str(content)
    return element
