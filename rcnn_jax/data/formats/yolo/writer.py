"""The writer of YOLO data sets, in Ultralytics' layout."""

import numpy as np
import yaml

from rcnn_jax.data.contours import join_contours, trace_contours
from rcnn_jax.data.formats.writing import SPLIT, DatasetWriter, WrittenImage, WrittenObject


class YoloWriter(DatasetWriter):
    """Writes one row per object: its box or, if it has a mask, one polygon instead."""

    image_directory = f"images/{SPLIT}"

    def _write_labels(self, image: WrittenImage) -> None:
        rows = (_format_row(written, image.shape) for written in image.objects)
        self._write_text(f"labels/{SPLIT}/{image.path.stem}.txt", "".join(rows))

    def _write_metadata(self) -> None:
        config = {SPLIT: self.image_directory, "names": dict(enumerate(self.classes))}
        text = yaml.safe_dump(config, allow_unicode=True, sort_keys=False)
        self._write_text("data.yaml", f"# {self.description}\n{text}")


def _format_row(written: WrittenObject, shape: tuple[int, int]) -> str:
    if written.mask is None:
        start, end = np.reshape(written.box, (2, 2))
        points = np.array([(start + end) / 2, end - start])
    else:
        outer_contours, holes = trace_contours(written.mask)
        points = join_contours(outer_contours + holes)
    values = (points / shape[::-1]).ravel().tolist()
    return f"{written.label} {' '.join(f'{value:.6g}' for value in values)}\n"
