"""The parsed row that the readers of all result formats produce, and their shared checks."""

from array import array
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rcnn_jax.data.records import Dataset
from rcnn_jax.data.rle import RLE
from rcnn_jax.errors import InputError
from rcnn_jax.structs import Detections

MAX_MAGNITUDE = 1e18
"""The bound on parsed numbers. With larger coordinates, a box's area can overflow float32."""


class DetectionRow(NamedTuple):
    """One detection from a result file."""

    image_index: int  # into the data set's records
    label: int
    score: float
    box: Sequence[float]  # x1, y1, x2, y2; zero-based and continuous
    mask: RLE | None = None


def group_by_image(
    rows: Iterable[DetectionRow], image_count: int, *, path: Path
) -> list[Detections]:
    """Collect ``rows`` into one ``Detections`` per image, in file order.

    Raises:
        InputError: If only some rows have a mask. The message names ``path``.
    """
    # Typed arrays take far less memory than row objects. Scores are float64, because rounding to
    # float32 could create ties.
    buffers = [(array("f"), array("d"), array("i"), list[RLE]()) for _ in range(image_count)]
    mask_flags = set()
    for row in rows:
        boxes, scores, labels, masks = buffers[row.image_index]
        boxes.extend(row.box)
        scores.append(row.score)
        labels.append(row.label)
        masks.extend([row.mask] if row.mask else ())
        mask_flags.add(row.mask is not None)
    if len(mask_flags) > 1:
        raise InputError(f"{path}: only some detections have a mask; expected all or none")
    return [
        Detections(
            np.asarray(boxes).reshape(-1, 4),
            np.asarray(scores),
            np.asarray(labels),
            np.ones(len(labels), bool),
            np.array(masks, object) if any(mask_flags) else None,
        )
        for boxes, scores, labels, masks in buffers
    ]


def index_classes(dataset: Dataset) -> dict[str, int]:
    """Return the label of each class name."""
    return {name: label for label, name in enumerate(dataset.classes)}


def resolve_key[Value](table: Mapping[str, Value], key: str, key_kind: str) -> Value:
    """Return ``table[key]``, or raise a ``ValueError`` that names ``key_kind`` and ``key``."""
    if key not in table:
        raise ValueError(f"the data set has no {key_kind} {key!r}")
    return table[key]


def parse_numbers(fields: Sequence[Any]) -> list[float]:
    """Convert ``fields`` to floats, and raise ``ValueError`` for NaN or an excessive magnitude."""
    numbers = list(map(float, fields))
    if not all(abs(number) < MAX_MAGNITUDE for number in numbers):
        raise ValueError(f"expected finite numbers of magnitude < {MAX_MAGNITUDE:g}; got {numbers}")
    return numbers
