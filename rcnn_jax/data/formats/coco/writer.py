"""The writer of COCO data sets."""

import json
from functools import cached_property
from typing import Any

import pycocotools.mask

from rcnn_jax.data.contours import trace_contours
from rcnn_jax.data.formats.writing import SPLIT, DatasetWriter, WrittenImage, WrittenObject
from rcnn_jax.utils.disk_list import DiskBackedList
from rcnn_jax.utils.outputs import JsonListWriter, write_atomically

type _Entry = dict[str, Any]


class CocoWriter(DatasetWriter):
    """Writes one instances file, with ids from 1. The entries wait on disk until it is written."""

    image_directory = "images"

    @cached_property
    def _entries(self) -> DiskBackedList[tuple[_Entry, list[_Entry]]]:
        """Each image's entry, and its annotations without their ids."""
        return DiskBackedList()

    def _write_labels(self, image: WrittenImage) -> None:
        image_id = len(self._entries) + 1
        entry = {"id": image_id, "file_name": image.path.name}
        entry |= {"height": image.shape[0], "width": image.shape[1]}
        annotations = [_make_annotation(written, image_id) for written in image.objects]
        self._entries.append((entry, annotations))

    def _write_metadata(self) -> None:
        annotations = (entry for _, entries in self._entries for entry in entries)
        sections = {
            "licenses": [],
            "categories": (
                {"id": number, "name": name, "supercategory": ""}
                for number, name in enumerate(self.classes, start=1)
            ),
            "images": (image for image, _ in self._entries),
            "annotations": ({"id": id} | entry for id, entry in enumerate(annotations, start=1)),
        }
        with write_atomically(self.directory / f"annotations/instances_{SPLIT}.json") as file:
            file.write(f'{{"info": {json.dumps({"description": self.description})}\n')
            for name, entries in sections.items():
                file.write(f', "{name}": ')
                writer = JsonListWriter(file)
                writer.extend(entries)
                writer.finish()
            file.write("}\n")


def _make_annotation(written: WrittenObject, image_id: int) -> _Entry:
    """Store a mask as polygons, which all tools edit, unless it has holes, which need an RLE."""
    x1, y1, x2, y2 = written.box
    bbox = [round(value, 3) for value in (x1, y1, x2 - x1, y2 - y1)]
    area = round(bbox[2] * bbox[3], 6)
    segmentation: Any = []
    if written.mask:
        outer_contours, holes = trace_contours(written.mask)
        polygons = [contour.ravel().tolist() for contour in outer_contours]
        area = int(pycocotools.mask.area(written.mask))
        segmentation = written.mask if holes else polygons
    return {
        "image_id": image_id,
        "category_id": written.label + 1,
        "bbox": bbox,
        "area": area,
        "iscrowd": 0,
        "score": written.score,
        "segmentation": segmentation,
    }
