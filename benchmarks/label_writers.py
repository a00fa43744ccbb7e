"""Writers of one split's labels in each format that has label files beside its images."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

type Labels = Mapping[str, Sequence[tuple[int, int, int, int]]]
"""The boxes ``x1, y1, x2, y2`` of each image, by its file name. Their class is ``CLASS_NAME``."""
type Size = tuple[int, int]

CLASS_NAME = "cat"
VERTICES_PER_SIDE = 5


def _make_outline(x1: int, y1: int, x2: int, y2: int) -> list[list[float]]:
    corners = np.array([[x1, y1], [x2, y1], [x2, y2], [x1, y2], [x1, y1]])
    points = np.linspace(corners[:-1], corners[1:], VERTICES_PER_SIDE, endpoint=False, axis=1)
    return points.reshape(-1, 2).round(2).tolist()


def _write_labelme(directory: Path, labels: Labels, size: Size) -> None:
    for name, boxes in labels.items():
        fields = {"label": CLASS_NAME, "group_id": None, "shape_type": "polygon"}
        shapes = [fields | {"points": _make_outline(*box)} for box in boxes]
        content = {"shapes": shapes, "imagePath": name, "imageData": None}
        text = json.dumps(content | {"imageHeight": size[0], "imageWidth": size[1]})
        (directory / name).with_suffix(".json").write_text(text)


def _write_cvat(directory: Path, labels: Labels, size: Size) -> None:
    lines = ["<annotations><version>1.1</version>"]
    for name, boxes in labels.items():
        lines.append(f'<image name="{name}" width="{size[1]}" height="{size[0]}">')
        for box in boxes:
            points = ";".join(f"{x},{y}" for x, y in _make_outline(*box))
            lines.append(f'<polygon label="{CLASS_NAME}" occluded="0" points="{points}"/>')
        lines.append("</image>")
    (directory / "annotations.xml").write_text("\n".join([*lines, "</annotations>"]))


def _write_via(directory: Path, labels: Labels, size: Size) -> None:
    def make_region(box: tuple[int, int, int, int]) -> dict[str, object]:
        xs, ys = zip(*_make_outline(*box), strict=True)
        shape = {"name": "polygon", "all_points_x": xs, "all_points_y": ys}
        return {"shape_attributes": shape, "region_attributes": {"name": CLASS_NAME}}

    content = {
        f"{name}1": {"filename": name, "size": 1, "regions": [*map(make_region, boxes)]}
        for name, boxes in labels.items()
    }
    (directory / "via_region_data.json").write_text(json.dumps(content))


def _write_tensorflow_csv(directory: Path, labels: Labels, size: Size) -> None:
    rows = (
        f"{name},{size[1]},{size[0]},{CLASS_NAME},{x1},{y1},{x2},{y2}\n"
        for name, boxes in labels.items()
        for x1, y1, x2, y2 in boxes
    )
    header = "filename,width,height,class,xmin,ymin,xmax,ymax\n"
    (directory / "_annotations.csv").write_text(header + "".join(rows))


def _write_kitti(directory: Path, labels: Labels, size: Size) -> None:
    (directory / "label_2").mkdir()
    row_format = CLASS_NAME + " 0.00 0 -1.57 {} {} {} {} 1.65 1.67 3.64 -0.65 1.71 46.70 -1.59\n"
    for name, boxes in labels.items():
        text = "".join(row_format.format(*box) for box in boxes)
        (directory / "label_2" / name).with_suffix(".txt").write_text(text)


def _write_hugging_face(directory: Path, labels: Labels, size: Size) -> None:
    with (directory / "metadata.jsonl").open("w") as file:
        for name, boxes in labels.items():
            bbox = [[x1, y1, x2 - x1, y2 - y1] for x1, y1, x2, y2 in boxes]
            objects = {"bbox": bbox, "category": [CLASS_NAME] * len(boxes)}
            print(json.dumps({"file_name": name, "objects": objects}), file=file)


def _write_masks(directory: Path, labels: Labels, size: Size) -> None:
    (directory / "masks").mkdir()
    for name, boxes in labels.items():
        values = np.zeros(size, np.uint8)
        for value, (x1, y1, x2, y2) in enumerate(boxes, start=1):
            values[y1:y2, x1:x2] = value
        path = directory / "masks" / f"{Path(name).stem}_mask.png"
        Image.fromarray(values).save(path, compress_level=1)


LABEL_WRITERS: dict[str, Callable[[Path, Labels, Size], None]] = {
    "labelme": _write_labelme,
    "cvat": _write_cvat,
    "via": _write_via,
    "tfcsv": _write_tensorflow_csv,
    "kitti": _write_kitti,
    "imagefolder": _write_hugging_face,
    "masks": _write_masks,
}
"""By format name. Each takes the images' directory, their labels, and their height and width.

A format that has polygons gets each box as a polygon of ``4 * VERTICES_PER_SIDE`` points.
"""
