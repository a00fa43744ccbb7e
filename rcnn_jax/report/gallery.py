"""The report's thumbnails, each of which shows one detection or object with its context."""

import base64
import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

import cv2
import numpy as np

from rcnn_jax.data import Dataset, Record
from rcnn_jax.data.rle import RLE
from rcnn_jax.errors import InputError
from rcnn_jax.evaluation import encode_masks
from rcnn_jax.evaluation.confusion import assign_detections
from rcnn_jax.evaluation.diagnosis import ERROR_KINDS
from rcnn_jax.evaluation.matching import MatchResult
from rcnn_jax.model.drawing import overlay_masks
from rcnn_jax.report.charts import ERROR_KIND_NAMES
from rcnn_jax.structs import Detections

MAX_TRUE_POSITIVE_THUMBNAILS = 12
MAX_FALSE_POSITIVE_THUMBNAILS = 24
MAX_MISSED_OBJECT_THUMBNAILS = 12
THUMBNAIL_SIDE_PIXELS = 240
MASK_COLOUR = (255, 212, 0)
CONTEXT_FRACTION = 0.5
"""The margin on each side of a box, as a fraction of the box's longer side."""
EXTRA_CONTEXT_PIXELS = 16
"""A constant that is added to that margin."""


class Thumbnail(NamedTuple):
    """An image crop, and the boxes that the page draws over it in the crop's pixel coordinates."""

    caption: str
    image_id: str
    jpeg_base64: str
    size: tuple[int, int]  # width and height
    box: np.ndarray  # [4]; the highlighted box
    object_boxes: np.ndarray  # [G, 4]; the ground truth


def make_galleries(
    dataset: Dataset,
    detections: Sequence[Detections],
    matches: MatchResult,
    error_kinds: np.ndarray,
    score_threshold: float,
) -> dict[str, list[Thumbnail]]:
    """Make thumbnails of the top true positives, top false positives and largest missed objects.

    Args:
        dataset: Supplies the images. Those that cannot be loaded are omitted.
        detections: Supplies the masks of the detections that are shown.
        matches: The matched detections of all classes.
        error_kinds: The index into ``ERROR_KINDS`` of each of ``matches.false_positives``.
        score_threshold: An object is missed if no detection with at least this score covers it.

    Returns:
        The non-empty galleries, by heading.
    """
    ranking, objects = matches.ranking, matches.objects

    def make_thumbnails(
        entries: Iterable[tuple[int, np.ndarray, int | None, str]],
    ) -> list[Thumbnail]:
        thumbnails = []
        for image_index, box, label, caption in entries:
            record = dataset.records[image_index]
            masks = (
                [] if label is None else _find_masks(record, detections[image_index], box, label)
            )
            with suppress(InputError):
                thumbnails.append(_make_thumbnail(record, box, masks, caption))
        return thumbnails

    # Each class's top true positive comes first, so that one class does not fill the gallery.
    rows = np.flatnonzero(matches.is_true_positive)
    class_leaders = np.sort(np.unique(ranking.labels[rows], return_index=True)[1])
    rows = np.concatenate([rows[class_leaders], np.delete(rows, class_leaders)])
    true_positives = ranking.select_rows(rows[:MAX_TRUE_POSITIVE_THUMBNAILS])
    false_positives = matches.false_positives.select_rows(slice(MAX_FALSE_POSITIVE_THUMBNAILS))
    kind_names = (ERROR_KIND_NAMES[ERROR_KINDS[kind]] for kind in error_kinds)
    assigned_rows, _ = assign_detections(matches, score_threshold)
    missed_rows = np.flatnonzero((assigned_rows < 0) & ~objects.difficult)
    areas = (objects.boxes[missed_rows, 2:] - objects.boxes[missed_rows, :2]).prod(axis=1)
    missed_rows = missed_rows[np.argsort(-areas, kind="stable")[:MAX_MISSED_OBJECT_THUMBNAILS]]
    galleries = {
        "Highest-scoring true positives": make_thumbnails(
            (image_index, box, label, f"{dataset.classes[label]} {score:.2f}")
            for image_index, box, score, label in zip(*true_positives[:4], strict=True)
        ),
        "Highest-scoring false positives": make_thumbnails(
            (image_index, box, label, f"{kind_name}: {dataset.classes[label]} {score:.2f}")
            for image_index, box, score, label, kind_name in zip(
                *false_positives[:4], kind_names, strict=False
            )
        ),
        "Largest missed objects": make_thumbnails(
            (
                objects.image_indices[row],
                objects.boxes[row],
                None,
                dataset.classes[objects.labels[row]],
            )
            for row in missed_rows
        ),
    }
    return {heading: thumbnails for heading, thumbnails in galleries.items() if thumbnails}


def encode_jpeg(image: np.ndarray) -> str:
    """Encode a uint8 RGB ``image [H, W, 3]`` as a base64 JPEG, for a ``data:`` URL."""
    _, encoded = cv2.imencode(".jpg", image[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 80])
    return base64.b64encode(encoded.tobytes()).decode()


def _find_masks(record: Record, detections: Detections, box: np.ndarray, label: int) -> list[RLE]:
    """Return the mask of the detection with this ``box`` and ``label``, if it has one."""
    if detections.masks is None:
        return []
    is_match = (detections.boxes == box).all(axis=1) & (detections.labels == label)
    selected = detections._replace(valid=detections.valid & is_match)
    return np.asarray(encode_masks(selected, (record.height, record.width)).masks)[:1].tolist()


def _make_thumbnail(record: Record, box: np.ndarray, masks: list[RLE], caption: str) -> Thumbnail:
    image = record.load()
    image_size = np.array(image.shape[1::-1])
    margin = EXTRA_CONTEXT_PIXELS + CONTEXT_FRACTION * np.abs(box[2:] - box[:2]).max()
    start = np.clip(box[:2] - margin, 0, image_size - 1).astype(int)
    stop = np.clip(box[2:] + margin, start + 1, image_size).astype(int)
    scale = THUMBNAIL_SIDE_PIXELS / (stop - start).max()
    width, height = np.maximum((stop - start) * scale, 1).round().astype(int).tolist()
    image = overlay_masks(image, masks, [MASK_COLOUR] * len(masks), math.ceil(1 / scale))
    window = image[start[1] : stop[1], start[0] : stop[0]]
    jpeg = encode_jpeg(cv2.resize(window, (width, height), interpolation=cv2.INTER_AREA))
    box, object_boxes = (
        (boxes - np.tile(start, 2)) * scale for boxes in (box, np.asarray(record.truth.boxes))
    )
    is_visible = ((object_boxes[:, 2:] > 0) & (object_boxes[:, :2] < (width, height))).all(axis=1)
    return Thumbnail(caption, record.id, jpeg, (width, height), box, object_boxes[is_visible])
