"""Constructors of small inputs, and a sequential reference for the VOC devkit's evaluation."""

from fractions import Fraction

import numpy as np

from rcnn_jax.data.records import Dataset, Record
from rcnn_jax.structs import Detections, Truth
from tests.ops.helpers import compute_reference_iou

CLASSES = ("cat", "bird", "aeroplane", "bottle")
VOC07_RECALL_THRESHOLDS = [Fraction(step, 10) for step in range(11)]


def _make_columns(rows, dtypes):
    boxes = np.array([row[0] for row in rows], np.float32).reshape(-1, 4)
    columns = (np.array([row[i] for row in rows], dtype) for i, dtype in enumerate(dtypes, 1))
    return boxes, *columns, np.ones(len(rows), bool)


def make_dataset(*images, classes=CLASSES, ids=None):
    """Make a data set without pixels. Each image is a list of (box, label, difficult)."""
    ids = ids or [f"{index:03}" for index in range(len(images))]
    records = [
        Record(name, 99, 99, Truth(*_make_columns(objects, (np.int32, bool))), name, load=None)
        for name, objects in zip(ids, images, strict=True)
    ]
    return Dataset("toy", classes, records, "voc07")


def make_detections(*rows):
    """Make one image's detections. Each row is (box, score, label)."""
    return Detections(*_make_columns(rows, (np.float32, np.int32)))


def run_reference_matching(dataset, detections, label, *, strict=False):
    """Match one class's detections one at a time. ``strict`` requires an IoU above 0.5.

    Returns:
        The (true positive count, precision) after each detection that is not ignored, and the
        (image index, box) of each false positive.
    """
    rows = [
        (image_index, boxes[row], scores[row])
        for image_index, (boxes, scores, labels, valid, _) in enumerate(detections)
        for row in np.flatnonzero(valid & (labels == label))
    ]
    matched_objects, curve, false_positives = set(), [], []
    for image_index, box, _ in sorted(rows, key=lambda row: -row[2]):
        truth = dataset.records[image_index].truth
        candidates = [
            (compute_reference_iou(box, truth.boxes[row]), row)
            for row in np.flatnonzero(truth.labels == label)
        ]
        iou, object_row = max(candidates, key=lambda pair: pair[0], default=(0, None))
        is_match = iou > 0.5 if strict else iou >= 0.5
        if is_match and truth.difficult[object_row]:
            continue
        if is_match and (image_index, object_row) not in matched_objects:
            matched_objects.add((image_index, object_row))
        else:
            false_positives.append((image_index, box))
        curve.append((len(matched_objects), len(matched_objects) / (len(curve) + 1)))
    return curve, false_positives


def count_required_objects(dataset, label):
    truths = (record.truth for record in dataset.records)
    return sum(int(np.sum((truth.labels == label) & ~truth.difficult)) for truth in truths)


def compute_reference_ap(curve, required_count, recall_thresholds):
    """Average the interpolated precision, comparing recalls in the thresholds' number type."""
    number_type = type(recall_thresholds[-1])
    points = [(number_type(count) / required_count, precision) for count, precision in curve]
    return np.mean(
        [
            max((precision for recall, precision in points if recall >= threshold), default=0)
            for threshold in recall_thresholds
        ]
    )
