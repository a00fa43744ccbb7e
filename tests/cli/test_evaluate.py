"""``rcnn-jax evaluate`` with a tiny model."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import rcnn_jax
from rcnn_jax.cli import main
from rcnn_jax.data import open_dataset
from rcnn_jax.data.identity import ImageSet
from rcnn_jax.evaluation import evaluate
from rcnn_jax.report.summaries import describe_training_overlap
from tests import tiny
from tests.data.writers import encode_image, make_coco_content, make_object_xml, write_file

pytestmark = pytest.mark.usefixtures("quick_compilation")


@pytest.fixture(autouse=True)
def scenes_directory(tmp_path, monkeypatch):
    """Write four scenes in each of data/train and data/test, and a model that trained on five."""
    monkeypatch.chdir(tmp_path)
    dataset, proposals = tiny.get_examples()
    for index, record in enumerate(dataset.records[:8]):
        directory = tmp_path / "data" / ("train", "test")[index // 4]
        write_file(directory / f"{index % 4}.png", encode_image(record.load(), "PNG"))
        # The proposals are the objects, so that the random heads detect some.
        objects = (
            make_object_xml(name, proposals[index][label + 1] + [1, 1, 0, 0])
            for label, name in enumerate(dataset.classes)
        )
        write_file(directory / f"{index % 4}.xml", f"<annotation>{''.join(objects)}</annotation>")
    records = open_dataset("data", "train").records + open_dataset("data", "test").records[:1]
    model = replace(tiny.get_rcnn_with_heads(), training_images=ImageSet.from_records(records))
    rcnn_jax.save(replace(model, threshold=0.125), "model")


def run_evaluate(arguments):
    main(["evaluate", *arguments.split(), "--json", "model/scores.json"])
    return json.loads(Path("model/scores.json").read_text())


def test_model_detection_file_and_python_api_give_same_map(run_command, capsys):
    model_scores = run_evaluate("data --model model --report report.html")
    assert (model_scores["images"], model_scores["training_images"]) == (4, 1)
    assert "0.125" in Path("report.html").read_text()  # the model's threshold
    model = rcnn_jax.load("model")
    dataset = open_dataset("data", "test", classes=model.classes)
    assert describe_training_overlap(dataset, model.training_images) in capsys.readouterr().out

    run_command("detect data --model model --threshold=-inf --json detections.json")
    file_scores = run_evaluate("data --detections detections.json")
    assert file_scores["skipped_detections"] > 0
    detections = [model(record.load(), threshold=-np.inf) for record in dataset.records]
    assert model_scores["map"] == file_scores["map"] == evaluate(dataset, detections).map > 0


def test_dataset_without_splits_excludes_training_images_by_default():
    scores = run_evaluate("data/test --model model")
    assert (scores["images"], scores["training_images"]) == (3, 0)
    scores = run_evaluate("data/test --model model --split all")
    assert (scores["images"], scores["training_images"]) == (4, 1)


def test_model_trained_on_imported_proposals_warns_without_them(pop_warnings):
    rcnn_jax.save(replace(rcnn_jax.load("model"), uses_imported_proposals=True), "model")
    assert run_evaluate("data --model model")["map"] > 0
    (warning,) = pop_warnings()
    assert "--proposals" in warning
    np.savez("boxes.npz", **{str(index): np.float32([[0, 0, 2, 2]]) for index in range(4)})
    assert run_evaluate("data --model model --proposals boxes.npz")["map"] == 0
    assert not pop_warnings()


def test_json_output_does_not_overwrite_input_or_annotations(run_failing_command):
    files = {"detections.json": "[ ]", "annotations.json": json.dumps(make_coco_content({}))}
    for name, content in files.items():
        Path(name).write_text(content)
        message = run_failing_command(f"evaluate demo --detections detections.json --json {name}")
        assert name in message and Path(name).read_text() == content


def test_detect_keeps_previous_output_if_no_image_is_readable(run_failing_command, pop_warnings):
    Path("detections.json").write_text("[ ]")
    run_failing_command("detect typo.jpg --model model --json detections.json")
    assert "typo.jpg" in pop_warnings()[0] and Path("detections.json").read_text() == "[ ]"
