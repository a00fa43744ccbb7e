"""Sorts a data set's detections by score while holding only a part of them in memory."""

from collections.abc import Iterable, Iterator

import numpy as np

from rcnn_jax.data.records import Dataset
from rcnn_jax.errors import InputError
from rcnn_jax.evaluation.masks import encode_masks
from rcnn_jax.evaluation.tables import Ranking, zip_with_records
from rcnn_jax.structs import Detections
from rcnn_jax.utils.disk_list import DiskBackedList

ROWS_PER_BATCH = 1 << 19
"""The number of detections that are buffered before they are validated and sorted."""

_EMPTY_RANKING = Ranking(np.zeros(0, int), np.zeros((0, 4)), np.zeros(0), np.zeros(0, int))


def rank_by_class(
    dataset: Dataset, detections: Iterable[Detections], *, include_masks: bool = False
) -> Iterator[Ranking]:
    """Return an iterator over one ranking per class, in label order.

    All detections are validated before this function returns, so a caller that writes the
    rankings to files fails before it writes anything.

    Args:
        dataset: The data set that the detections belong to.
        detections: One entry per record, in record order.
        include_masks: Whether to keep the detections' masks, as COCO RLEs.

    Raises:
        InputError: If the number of entries is wrong, a value is not finite, a label is out of
            range, or ``include_masks`` is set and only some images have masks.
    """
    chunks: DiskBackedList[Ranking] = DiskBackedList()
    chunk_indices_by_class: list[list[int]] = [[] for _ in dataset.classes]
    empty_ranking = _EMPTY_RANKING  # gives a class without detections the same columns
    for batch in _iterate_batches(dataset, detections, include_masks):
        order = np.argsort(batch.labels, kind="stable")
        class_ends = np.bincount(batch.labels, minlength=len(dataset.classes)).cumsum()
        for label, rows in enumerate(np.split(order, class_ends[:-1])):
            if len(rows):
                chunk_indices_by_class[label].append(len(chunks))
                chunks.append(batch.select_rows(rows))
        if batch.masks is not None:
            empty_ranking = _EMPTY_RANKING._replace(masks=np.zeros(0, object))
    return (
        _merge_rankings([empty_ranking, *(chunks[index] for index in chunk_indices)])
        for chunk_indices in chunk_indices_by_class
    )


def rank_top_detections(dataset: Dataset, detections: Iterable[Detections], count: int) -> Ranking:
    """Return the ``count`` highest-scoring detections across all classes, without masks."""
    top = _EMPTY_RANKING
    for batch in _iterate_batches(dataset, detections, include_masks=False):
        min_score = top.scores[-1] if len(top.scores) == count else -np.inf
        top = _merge_rankings([top, batch.select_rows(batch.scores > min_score)])
        top = top.select_rows(slice(count))
    return top


def _iterate_batches(
    dataset: Dataset, detections: Iterable[Detections], include_masks: bool
) -> Iterator[Ranking]:
    """Yield the valid rows of consecutive images, validated but not sorted."""
    buffer, row_count, has_masks, id_without_masks = [], 0, False, None
    entries = zip_with_records(dataset, detections, "detections")
    for index, (record, image_detections) in enumerate(entries):
        if not include_masks:
            image_detections = image_detections._replace(masks=None)
        elif image_detections.masks is not None:
            image_detections = encode_masks(image_detections, (record.height, record.width))
            has_masks = True
        elif id_without_masks is None and image_detections.valid.any():
            id_without_masks = record.id
        if has_masks and id_without_masks is not None:
            raise InputError(
                f"{dataset.name}: the detections in image {id_without_masks} have no masks, "
                "but those in other images do"
            )
        buffer.append(image_detections)
        row_count += len(image_detections.valid)
        if row_count >= ROWS_PER_BATCH:
            yield _make_batch(dataset, buffer, stop_index=index + 1)
            buffer, row_count = [], 0
    if buffer:
        yield _make_batch(dataset, buffer, stop_index=len(dataset.records))


def _make_batch(dataset: Dataset, buffer: list[Detections], stop_index: int) -> Ranking:
    """Concatenate and validate the detections of the records just before ``stop_index``."""
    columns = zip(*(detections[:4] for detections in buffer), strict=True)
    boxes, scores, labels, valid = map(np.concatenate, columns)
    row_counts = [len(detections.valid) for detections in buffer]
    image_indices = np.arange(stop_index - len(buffer), stop_index).repeat(row_counts)
    batch = Ranking(image_indices, boxes, scores, labels.astype(np.int32))
    batch = batch.select_rows(np.flatnonzero(valid))
    _validate_batch(dataset, batch)
    masks = [detections.masks for detections in buffer if detections.masks is not None]
    return batch._replace(masks=np.concatenate(masks)) if masks else batch


def _validate_batch(dataset: Dataset, batch: Ranking) -> None:
    class_count = len(dataset.classes)
    is_finite = np.isfinite(batch.boxes).all(axis=1) & np.isfinite(batch.scores)
    is_known_label = (batch.labels >= 0) & (batch.labels < class_count)
    for is_valid, requirement in (
        (is_finite, "a finite box and score"),
        (is_known_label, f"a label from 0 to {class_count - 1}"),
    ):
        if not is_valid.all():
            row = is_valid.argmin()
            raise InputError(
                f"{dataset.name}: a detection in image "
                f"{dataset.records[batch.image_indices[row]].id} must have {requirement}; got box "
                f"{batch.boxes[row].tolist()}, score {batch.scores[row]}, label {batch.labels[row]}"
            )


def _merge_rankings(rankings: list[Ranking]) -> Ranking:
    """Concatenate ``rankings`` and sort the rows stably by descending score."""
    merged = Ranking._make(
        None if parts[0] is None else np.concatenate(parts) for parts in zip(*rankings, strict=True)
    )
    return merged.select_rows(np.argsort(-merged.scores, kind="stable"))
