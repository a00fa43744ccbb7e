import json
import tarfile
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest

from rcnn_jax.data import open_dataset
from rcnn_jax.errors import InputError
from rcnn_jax.evaluation import evaluate, read_detections
from tests.evaluation.helpers import (
    CLASSES,
    VOC07_RECALL_THRESHOLDS,
    compute_reference_ap,
    count_required_objects,
    make_dataset,
    make_detections,
    run_reference_matching,
)
from tests.ops.helpers import compute_reference_iou

BOX, DISJOINT_BOX = [0, 0, 10, 10], [50, 50, 60, 60]
SIMILAR = {"cat": {"bird"}, "bird": {"cat", "aeroplane"}, "aeroplane": {"bird"}, "bottle": set()}


def classify_false_positive(class_name, box, truth):
    overlapped_classes = {
        CLASSES[label]
        for object_box, label in zip(truth.boxes, truth.labels, strict=True)
        if compute_reference_iou(box, object_box) >= 0.1
    }
    if class_name in overlapped_classes:
        return "loc"
    if overlapped_classes & SIMILAR[class_name]:
        return "sim"
    return "oth" if overlapped_classes else "bg"


@pytest.mark.parametrize("seed", range(10))
def test_scores_match_sequential_reference(make_random_problem, seed):
    dataset, detections = make_random_problem(seed)
    voc07_scores = evaluate(dataset, detections)
    area_scores = evaluate(dataset, detections, protocol="area")
    error_counts = Counter()
    for label, name in enumerate(CLASSES):
        curve, false_positives = run_reference_matching(dataset, detections, label)
        required_count = count_required_objects(dataset, label)
        all_recalls = [Fraction(count + 1, required_count) for count in range(required_count)]
        for scores, recalls in (voc07_scores, VOC07_RECALL_THRESHOLDS), (area_scores, all_recalls):
            expected = compute_reference_ap(curve, required_count, recalls)
            assert scores.ap[name] == pytest.approx(expected)
        error_counts.update(
            classify_false_positive(name, box, dataset.records[image_index].truth)
            for image_index, box in false_positives
        )
    assert Counter(voc07_scores.false_positives) == error_counts


def test_ap_matches_worked_example():
    dataset = make_dataset([(BOX, 0, False)], [(BOX, 0, False), (DISJOINT_BOX, 0, True)])
    detections = [
        # A true positive and its duplicate.
        make_detections((BOX, 0.9, 0), (BOX, 0.8, 0)),
        # Two ignored detections, and a true positive with an IoU of exactly 0.5.
        make_detections((DISJOINT_BOX, 0.7, 0), (DISJOINT_BOX, 0.7, 0), ([0, 0, 10, 5], -1, 0)),
    ]
    assert evaluate(dataset, detections).map == pytest.approx((6 + 5 * 2 / 3) / 11)
    assert evaluate(dataset, detections, protocol="area").map == pytest.approx((1 + 2 / 3) / 2)


@pytest.mark.parametrize("detected_count", [3, 6, 7])
def test_recall_equal_to_threshold_reaches_it(detected_count):
    dataset = make_dataset(*[[(BOX, 0, False)]] * 10)
    detections = [make_detections((BOX, 1, 0))] * detected_count
    detections += [make_detections()] * (10 - detected_count)
    assert evaluate(dataset, detections).map == pytest.approx((detected_count + 1) / 11)


@pytest.mark.parametrize("protocol", ["voc07", "area"])
def test_ap_is_zero_without_detections_and_none_without_objects(protocol):
    dataset = make_dataset([(BOX, 0, False), (DISJOINT_BOX, 1, False), (DISJOINT_BOX, 2, True)], [])
    detections = [make_detections((BOX, 1, 0)), make_detections((BOX, 1, 3))]
    assert json.loads(json.dumps(evaluate(dataset, detections, protocol=protocol).as_json())) == {
        "protocol": protocol,
        "box": None,
        "mask": None,
        "map": 0.5,
        "ap": {"cat": 1, "bird": 0, "aeroplane": None, "bottle": None},
        "false_positives": {"loc": 0, "sim": 0, "oth": 0, "bg": 1},
    }
    assert evaluate(dataset, [make_detections()] * 2, protocol=protocol).map == 0


def test_ground_truth_of_crowded_image_scores_one():
    boxes = [[x, y, x + 3, y + 3] for x, y in np.ndindex(50, 60)]
    dataset = make_dataset([(box, 0, False) for box in boxes])
    assert evaluate(dataset, [make_detections(*((box, 1, 0) for box in boxes))]).map == 1


def test_similar_groups_replace_voc_groups():
    dataset = make_dataset([(BOX, 0, False)])
    detections = [make_detections((BOX, 1, 1), (BOX, 1, 3), (BOX, 1, 3))]
    assert evaluate(dataset, detections).false_positives == {"loc": 0, "sim": 1, "oth": 2, "bg": 0}
    assert evaluate(dataset, detections, similar=[["cat", "bottle"]]).false_positives["sim"] == 2
    with pytest.raises(InputError, match="'dog'"):
        evaluate(dataset, detections, similar=[["cat", "dog"]])


@pytest.mark.parametrize(
    ("difficult", "detections", "protocol", "named_value"),
    [
        (False, [], None, "detections"),
        (False, [make_detections((BOX, np.nan, 0))], None, "000.*nan"),
        (False, [make_detections((BOX, 1, 4))], None, "000.*label 4"),
        (False, [make_detections()], "eleven", "protocol.*'eleven'"),
        (True, [make_detections()], None, "toy"),
    ],
)
def test_invalid_input_raises_error_naming_value(difficult, detections, protocol, named_value):
    with pytest.raises(InputError, match=named_value):
        evaluate(make_dataset([(BOX, 0, difficult)]), detections, protocol=protocol)


def test_scores_match_published_voc07_results(real_data, tmp_path):
    with tarfile.open(real_data / "voc07-scoring.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    root = tmp_path / "voc07-scoring"
    dataset = open_dataset(root / "VOC2007", "test", images=False)
    detections = read_detections(root / "detections", dataset)
    published_aps = json.loads((root / "expected_ap.json").read_text())["ap"]
    scores = evaluate(dataset, detections)
    assert scores.ap == pytest.approx(published_aps, abs=1e-3)

    # The reference reproduces `evaluate` under the devkit's rules, and the published APs under
    # those of py-faster-rcnn's evaluator.
    for label, name in enumerate(dataset.classes):
        required_count = count_required_objects(dataset, label)
        curve, _ = run_reference_matching(dataset, detections, label)
        devkit_ap = compute_reference_ap(curve, required_count, VOC07_RECALL_THRESHOLDS)
        assert scores.ap[name] == pytest.approx(devkit_ap, abs=1e-12)
        curve, _ = run_reference_matching(dataset, detections, label, strict=True)
        python_evaluator_ap = compute_reference_ap(curve, required_count, np.arange(0, 1.1, 0.1))
        assert published_aps[name] == pytest.approx(python_evaluator_ap, abs=1e-12)
