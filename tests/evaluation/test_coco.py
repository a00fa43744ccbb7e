import json
import re
from dataclasses import replace

import numpy as np
import pycocotools.mask
import pytest

from rcnn_jax.data import boxed_masks, open_dataset, scenes
from rcnn_jax.errors import InputError
from rcnn_jax.evaluation import detections_as_json, evaluate, read_detections, write_coco_results
from rcnn_jax.structs import Detections
from tests.data.writers import write_coco, write_file
from tests.evaluation.helpers import make_dataset, make_detections

RESULT = {"image_id": 7, "category_id": 3, "score": 1, "bbox": [10, 5, 20, 15]}


def make_perfect_detections(record):
    boxes, labels, _, valid = record.truth
    return Detections(boxes, np.ones(len(boxes)), labels, valid, np.array(record.masks(), object))


def make_jittered_detections(record, rng):
    """Make three detections per object, with box-relative masks and many tied scores."""
    boxes, labels, masks = (
        np.repeat(field, 3, axis=0) for field in (*record.truth[:2], boxed_masks(record, size=14))
    )
    boxes = (boxes + rng.integers(-3, 4, boxes.shape)).astype(np.float32)
    count = len(boxes)
    return Detections(boxes, rng.random(count).round(1), labels, rng.random(count) < 0.8, masks)


@pytest.fixture
def annotation_path(tmp_path):
    """Synthetic scenes with shuffled ids, crowds, and areas that differ from the masks' areas."""
    rng, dataset = np.random.default_rng(0), scenes(12, seed=0)
    images, annotations = [], []
    for image_id, record in zip(rng.permutation(12).tolist(), dataset.records, strict=True):
        images.append(
            {"id": image_id, "file_name": record.id, "height": record.height, "width": record.width}
        )
        for (x1, y1, x2, y2), label, mask in zip(*record.truth[:2], record.masks(), strict=True):
            annotations.append({
                "id": len(annotations) + 1, "image_id": image_id, "category_id": 2 * int(label),
                "bbox": np.float64([x1, y1, x2 - x1, y2 - y1]).tolist(), "segmentation": mask,
                "area": rng.uniform(10, 120) ** 2, "iscrowd": int(rng.random() < 0.2),
            })  # fmt: skip
    categories = [{"id": 2 * n, "name": name} for n, name in enumerate([*dataset.classes, "yak"])]
    content = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    return write_file(tmp_path / "annotations.json", json.dumps(content))


def test_metrics_equal_pycocotools_on_written_results(
    annotation_path, run_pycocotools, tmp_path, capsys
):
    dataset, rng = open_dataset(annotation_path, images=False), np.random.default_rng(1)
    detections = [make_jittered_detections(record, rng) for record in dataset.records]
    scores = evaluate(dataset, iter(detections))
    assert capsys.readouterr().out == ""
    assert scores.map == pytest.approx(scores.box["ap"])
    assert scores.ap["yak"] is None
    results_path = tmp_path / "results.json"
    write_coco_results(results_path, dataset, detections)
    assert evaluate(dataset, read_detections(results_path, dataset)) == scores

    for iou_type, unused_key, metrics in (
        ("bbox", "segmentation", scores.box),
        ("segm", "bbox", scores.mask),
    ):
        results = json.loads(results_path.read_text())
        for entry in results:
            del entry[unused_key]
        assert 0.1 < metrics["ap"] < 0.9
        expected = run_pycocotools(annotation_path, results, iou_type)
        np.testing.assert_allclose(list(metrics.values()), expected, atol=1e-12)


@pytest.mark.parametrize("seed", range(5))
def test_metrics_equal_pycocotools_with_ties_and_crowds(
    make_random_problem, run_pycocotools, tmp_path, seed
):
    dataset, detections = make_random_problem(seed)
    rng, images, annotations, results = np.random.default_rng(seed), [], [], []
    for image_id, record in enumerate(dataset.records):
        images.append({"id": image_id, "file_name": f"{image_id:02}.jpg"})
        distinct_objects = {
            (*map(float, box), int(label)): is_crowd
            for box, label, is_crowd in zip(*record.truth[:3], strict=True)
        }
        for (x1, y1, x2, y2, label), is_crowd in distinct_objects.items():
            annotations.append({
                "id": len(annotations) + 1, "image_id": image_id, "category_id": label,
                "bbox": [x1, y1, x2 - x1, y2 - y1], "area": rng.uniform(10, 120) ** 2,
                "iscrowd": int(is_crowd),
            })  # fmt: skip
        columns = (column.tolist() for column in detections[image_id][:3])
        for (x1, y1, x2, y2), score, label in zip(*columns, strict=True):
            entry = {"image_id": image_id, "category_id": label, "score": score}
            results.append(entry | {"bbox": [x1, y1, x2 - x1, y2 - y1]})
    categories = [{"id": label, "name": str(label)} for label in range(4)]
    content = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    annotation_path = write_file(tmp_path / "annotations.json", json.dumps(content))
    dataset = open_dataset(annotation_path, images=False)
    detections = read_detections(
        write_file(tmp_path / "results.json", json.dumps(results)), dataset
    )
    expected = run_pycocotools(annotation_path, results, "bbox")
    np.testing.assert_allclose([*evaluate(dataset, detections).box.values()], expected, atol=1e-12)


def test_ground_truth_scores_one_and_no_detections_score_zero(tmp_path):
    degenerate_polygon = {"bbox": [40, 30, 9, 5], "segmentation": [[40, 30, 49, 35]]}
    dataset = open_dataset(write_coco(tmp_path, {}, degenerate_polygon))  # ids start at 0
    perfect = make_perfect_detections(dataset.records[0])
    for detections, expected_ap in ((perfect, 1), (perfect._replace(valid=~perfect.valid), 0)):
        scores = json.loads(json.dumps(evaluate(dataset, [detections]).as_json()))
        assert scores["ap"] == {"cat": pytest.approx(expected_ap), "dog": None}
        assert scores["box"]["ap"] == scores["mask"]["ap"] == pytest.approx(expected_ap)
        assert scores["box"]["ap_large"] is None


def test_masks_are_evaluated_under_any_protocol_if_detections_and_dataset_have_them():
    dataset = scenes(3, seed=0)
    detections = [make_perfect_detections(record) for record in dataset.records]
    scores = evaluate(dataset, detections)
    assert (scores.protocol, scores.box, scores.mask["ap"]) == ("area", None, pytest.approx(1))
    without_masks = [entry._replace(masks=None) for entry in detections]
    assert evaluate(dataset, without_masks).mask is None
    records = [replace(record, masks=None) for record in dataset.records]
    assert evaluate(replace(dataset, records=records), detections).mask is None
    with pytest.raises(InputError, match=dataset.records[0].id):
        evaluate(dataset, [without_masks[0], *detections[1:]])


def test_difficult_object_is_ignored_but_not_treated_as_crowd():
    required_box, difficult_box, inner_box = [0, 0, 10, 10], [20, 20, 60, 60], [30, 30, 35, 35]
    dataset = make_dataset([(required_box, 0, False), (difficult_box, 0, True)])
    for box, expected_ap in ((difficult_box, 1), (inner_box, 0.5)):
        detections = make_detections((box, 0.9, 0), (required_box, 0.5, 0))
        assert evaluate(dataset, [detections], protocol="coco").map == pytest.approx(expected_ap)


@pytest.mark.filterwarnings("ignore:__array__ implementation")
def test_masks_round_trip_through_detect_json(tmp_path):
    dataset = scenes(1, seed=0)
    (record,) = dataset.records
    detections = make_jittered_detections(record, np.random.default_rng(0))
    shape = (record.height, record.width)
    entries = detections_as_json(f"{record.id}.png", detections, dataset.classes, shape=shape)
    assert pycocotools.mask.decode(entries[0]["mask"]).shape == shape
    path = write_file(tmp_path / "results.json", json.dumps(entries))
    assert evaluate(dataset, read_detections(path, dataset)) == evaluate(dataset, [detections])


def test_results_keep_string_ids_and_omit_classes_without_category(tmp_path):
    images = [{"id": "x7", "file_name": "a.jpg"}]
    path = write_coco(tmp_path, {"image_id": "x7"}, images=images)
    dataset = open_dataset(path, classes=["yak", "cat"])
    detections = make_detections(([0, 0, 5, 5], 2, 0), ([10, 5, 30, 20], 1, 1))
    write_coco_results(tmp_path / "results.json", dataset, [detections])
    assert json.loads((tmp_path / "results.json").read_text()) == [RESULT | {"image_id": "x7"}]


@pytest.mark.parametrize(
    ("overrides", "named_value"),
    [
        ({"image_id": 8}, "entry 2.*image_id.*8"),
        ({"category_id": 1}, "entry 2.*category_id.*1"),
        ({"score": None}, "entry 2.*score"),
        ({"file_name": "b.jpg"}, r"entry 2.*file_name.*b\.jpg"),
        ({"category_name": "dog"}, "entry 2.*category_name.*dog"),
        ({"segmentation": {"size": [2, 3], "counts": [6]}}, r"entry 2.*\[2, 3\]"),
        ({"segmentation": {"size": [40, 60], "counts": [2400]}}, "mask"),  # the first has none
    ],
)
def test_invalid_result_raises_error_naming_file_and_value(tmp_path, overrides, named_value):
    path = write_file(tmp_path / "results.json", json.dumps([RESULT, RESULT | overrides]))
    dataset = open_dataset(write_coco(tmp_path, {}))
    with pytest.raises(InputError, match=rf"results\.json.*{named_value}"):
        read_detections(path, dataset)


@pytest.mark.parametrize(("iou_type", "field"), [("bbox", "box"), ("segm", "mask")])
def test_metrics_match_published_cocoapi_sample(real_data, iou_type, field):
    directory = real_data / "coco-scoring"
    section = (directory / "expected.txt").read_text().split(f"type={iou_type}")[1]
    expected = [float(value) for value in re.findall(r"\] = (\S+)", section)[:12]]
    dataset = open_dataset(directory / "instances_val2014_100.json", images=False)
    results_path = directory / f"instances_val2014_fake{iou_type}100_results.json"
    metrics = getattr(evaluate(dataset, read_detections(results_path, dataset)), field)
    assert [round(value, 3) for value in metrics.values()] == expected
