import tracemalloc

import numpy as np
import pytest

from rcnn_jax.evaluation import evaluate, ranking, tables
from rcnn_jax.structs import Detections
from tests.evaluation.helpers import make_dataset, make_detections


def list_rows(table):
    return list(zip(*(column.tolist() for column in table[:4]), strict=True))


@pytest.mark.parametrize("rows_per_batch", [1, 40, 10_000])
def test_ranking_equals_stable_sort_for_any_batch_size(
    monkeypatch, make_random_problem, rows_per_batch
):
    monkeypatch.setattr(ranking, "ROWS_PER_BATCH", rows_per_batch)
    dataset, detections = make_random_problem(3)
    rows = [
        (image_index, box, score, label)
        for image_index, image_detections in enumerate(detections)
        for box, score, label, valid in list_rows(image_detections)
        if valid
    ]
    rows.sort(key=lambda row: -row[2])
    for count in (1, 25, 10_000):
        assert list_rows(ranking.rank_top_detections(dataset, detections, count)) == rows[:count]
    rows_by_class = [[row for row in rows if row[3] == label] for label in range(4)]
    assert [*map(list_rows, ranking.rank_by_class(dataset, detections))] == rows_by_class


@pytest.mark.parametrize("protocol", ["voc07", "ilsvrc"])
def test_scores_do_not_depend_on_pair_block_size(monkeypatch, make_random_problem, protocol):
    problem = make_random_problem(4)
    expected = evaluate(*problem, protocol=protocol)
    monkeypatch.setattr(tables, "PAIRS_PER_BLOCK", 3)
    assert evaluate(*problem, protocol=protocol) == expected


def test_iou_is_computed_only_for_overlapping_pairs(monkeypatch):
    pair_counts, paired_iou = [], tables.compute_paired_iou

    def count_pairs(boxes, object_boxes):
        pair_counts.append(len(boxes))
        return paired_iou(boxes, object_boxes)

    monkeypatch.setattr(tables, "compute_paired_iou", count_pairs)
    boxes = [np.array([x, y, x, y]) * 6.0 + [0, 0, 5, 5] for x, y in np.ndindex(50, 18)]
    dataset = make_dataset([(box, 0, False) for box in boxes])
    detections = make_detections(*((box + 0.1, 1, 0) for box in boxes))
    assert evaluate(dataset, [detections], protocol="coco").box["ap75"] == pytest.approx(1)
    assert sum(pair_counts) == 2 * len(boxes)  # once in VOC's matching and once in COCO's


def test_peak_memory_is_below_half_the_size_of_all_boxes(monkeypatch):
    monkeypatch.setattr(ranking, "ROWS_PER_BATCH", 20_000)
    image_count, class_count, row_count = 200, 100, 5000
    box, labels = [0, 0, 9, 9], np.arange(class_count).repeat(row_count // class_count)
    classes = tuple(map(str, range(class_count)))
    dataset = make_dataset(*[[(box, 0, False)]] * image_count, classes=classes)
    boxes = np.float32([box] * row_count)
    detections = Detections(boxes, -np.arange(row_count, dtype=float), labels, labels >= 0)
    tracemalloc.start()
    scores = evaluate(dataset, (detections for _ in range(image_count)))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert scores.map == 1 and peak_bytes < image_count * boxes.nbytes / 2
