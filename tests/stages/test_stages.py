"""R-CNN's stages on a tiny network, compared with direct implementations of the paper."""

import re
from collections import Counter
from dataclasses import replace

import chex
import jax
import numpy as np
import pytest

from rcnn_jax import stages
from rcnn_jax.data import portraits, scenes
from rcnn_jax.errors import InputError
from rcnn_jax.linear import Affine
from rcnn_jax.stages import regress
from rcnn_jax.stages.feature_sources import ModelFeatures
from rcnn_jax.stages.proposals import search_in_background
from rcnn_jax.stages.scale import compute_feature_scales
from rcnn_jax.stages.windows import make_window_batches
from tests import tiny
from tests.stages.linear_references import assert_regressors_match_ridge, assert_svms_match_full_fit

pytestmark = pytest.mark.usefixtures("quick_compilation")

TRAINING = stages.TrainingSettings(steps=3, batch_size=8)
SVMS = stages.SVMSettings(c=0.05, refit_after=50)


def run_pipeline(
    directory, dataset=None, *, device_count=1, regression=stages.RegressionSettings()
):
    dataset = dataset or tiny.get_examples()[0]
    with stages.open_run(directory, devices=jax.devices("cpu")[:device_count]) as run:
        boxes = stages.find_proposals(run, dataset, tiny.SEARCH)
        params = stages.pretrain(run, tiny.BACKBONE, portraits(50, seed=0), TRAINING, crop_size=67)
        model = tiny.get_rcnn_without_heads().with_params(backbone=params)
        model = stages.finetune(run, model, dataset, boxes, TRAINING)
        model = stages.train_svms(run, model, dataset, boxes, SVMS)
        model = stages.train_regressors(run, model, dataset, boxes, regression)
        detections = stages.detect(run, model, dataset, boxes)
        return model, {variant: list(results) for variant, results in detections.items()}


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    """The run directory, the model and the detections of an uninterrupted run on one device."""
    directory = tmp_path_factory.mktemp("run")
    return directory, *run_pipeline(directory)


def compute_scales(run, model):
    source = ModelFeatures(model, *tiny.get_examples(), run.mesh)
    return compute_feature_scales(run, source, stages.ScaleSettings())


def compute_all_features(directory, model, layer):
    """Return the scale, and each image's truth, boxes (ground truth first) and features."""
    dataset, proposals = tiny.get_examples()
    with stages.open_run(directory, devices=jax.devices("cpu")[:1]) as run:
        scale, extract = compute_scales(run, model)[layer], model.extractor([layer], run.mesh)
    regions = []
    for record, boxes in zip(dataset.records, proposals, strict=True):
        boxes = np.vstack([record.truth.boxes, boxes])
        regions.append((record.truth, boxes, extract(record.load(), boxes)[layer]))
    return scale, regions


def test_scaled_features_have_mean_norm_of_twenty(baseline):
    scale, regions = compute_all_features(*baseline[:2], "fc7")
    proposal_features = np.vstack([features[len(truth.boxes) :] for truth, _, features in regions])
    assert np.linalg.norm(scale * proposal_features, axis=1).mean() == pytest.approx(20, rel=1e-4)


def test_mined_svms_are_close_to_fit_on_all_negatives(baseline):
    directory, model, _ = baseline
    scale, regions = compute_all_features(directory, model, "fc7")
    assert_svms_match_full_fit(Affine(**model.params["svm"]), regions, scale, SVMS.c)


def test_regressors_match_float64_ridge_regression(baseline):
    directory, model, _ = baseline
    scale, regions = compute_all_features(directory, model, "pool5")
    assert_regressors_match_ridge(Affine(**model.params["bbox"]), regions, scale)


def test_trained_model_records_its_images(baseline):
    images, dataset = baseline[1].training_images, tiny.get_examples()[0]
    assert images.count_records(dataset.records) == len(dataset.records)
    assert images.count_records(scenes(3, seed=6).records) == 0


def count_loads(dataset, load_counts):
    def add_load_counter(record):
        return replace(record, load=lambda: load_counts.update([record.id]) or record.load())

    return replace(dataset, records=[*map(add_load_counter, dataset.records)])


def test_regression_decodes_each_image_once_if_its_features_fit(baseline, tmp_path, monkeypatch):
    model, (dataset, proposals), load_counts = baseline[1], tiny.get_examples(), Counter()

    def train_head(run_directory):
        with stages.open_run(run_directory, devices=jax.devices("cpu")[:1]) as run:
            compute_scales(run, model)
            counted_dataset = count_loads(dataset, load_counts)
            return stages.train_regressors(run, model, counted_dataset, proposals).params["bbox"]

    train_head(tmp_path / "one pass")
    assert load_counts == {record.id: 1 for record in dataset.records}
    monkeypatch.setattr(regress, "BLOCK_ROWS", 8)
    monkeypatch.setattr(regress, "HOST_BUFFER_BYTES", 16 * 4 * model.get_feature_size("bbox"))
    tiny.assert_close(train_head(tmp_path / "several passes"), model.params["bbox"], 1e-3)
    assert load_counts.total() > 2 * len(dataset.records)


def test_background_search_matches_stage_and_loads_each_image_once(tmp_path):
    (dataset, expected), load_counts = tiny.get_examples(), Counter()
    counted_dataset = count_loads(dataset, load_counts)
    for _ in range(2):  # the second run reuses the stage
        with (
            stages.open_run(tmp_path) as run,
            search_in_background(run, counted_dataset, tiny.SEARCH, max_images=6) as finish_search,
        ):
            chex.assert_trees_all_equal([*finish_search()], expected)
    assert load_counts == {record.id: 1 for record in dataset.records}


def test_four_devices_match_one_device(baseline, tmp_path):
    _, model, detections = baseline
    sharded_model, _ = run_pipeline(tmp_path, device_count=4)
    for part in ("backbone", "softmax", "bbox"):
        tiny.assert_close(sharded_model.params[part], model.params[part])
    tiny.assert_close(sharded_model.params["svm"], model.params["svm"], 0.05)  # 1% solver tolerance
    with stages.open_run(tmp_path / "same model", devices=jax.devices("cpu")) as run:
        tiny.assert_close(stages.detect(run, model, *tiny.get_examples()), detections)


def test_only_stages_that_depend_on_a_change_are_rerun(baseline):
    directory, model, detections = baseline
    dataset, results = tiny.get_examples()[0], []

    def list_rerun_stages(*arguments, **options):
        before = {path: path.stat().st_mtime_ns for path in directory.glob("stages/*")}
        results.append(run_pipeline(directory, *arguments, **options))
        paths = [
            path
            for path in directory.glob("stages/*")
            if before.get(path) != path.stat().st_mtime_ns
        ]
        return {path.name.rpartition("-")[0] for path in paths}

    assert list_rerun_stages() == set()
    chex.assert_trees_all_equal((results[0][0].params, results[0][1]), (model.params, detections))

    assert list_rerun_stages(regression=stages.RegressionSettings(penalty=10)) == {
        "regress",
        "test",
    }

    record, *other_records = dataset.records
    shifted_record = replace(record, truth=record.truth._replace(boxes=record.truth.boxes + 1))
    expected = {"fine-tune", "feature-scale", "positives", "mine-negatives", "regress", "test"}
    assert list_rerun_stages(replace(dataset, records=[shifted_record, *other_records])) == expected


def test_resumed_mining_matches_uninterrupted_run(baseline, tmp_path):
    _, model, _ = baseline
    dataset, proposals = tiny.get_examples()
    record, loads = dataset.records[6], []

    def load_until_mining():
        loads.append(1)
        if len(loads) == 3:  # after the feature scale and the positives
            raise InterruptedError
        return record.load()

    records = list(dataset.records)
    records[6] = replace(record, load=load_until_mining)
    with stages.open_run(tmp_path, devices=jax.devices("cpu")[:1], save_every=0) as run:
        with pytest.raises(InterruptedError):
            stages.train_svms(run, model, replace(dataset, records=records), proposals, SVMS)
        assert [path.name for path in tmp_path.glob("stages/mine*/*")] == ["6"]
        resumed = stages.train_svms(run, model, dataset, proposals, SVMS)
    chex.assert_trees_all_equal(resumed.params["svm"], model.params["svm"])


def test_stages_accept_empty_images_and_class_without_objects(tmp_path):
    dataset, proposals = tiny.get_examples()
    no_objects = jax.tree.map(lambda rows: rows[:0], dataset.records[0].truth)
    records = [replace(dataset.records[0], truth=no_objects), *dataset.records[1:4]]
    dataset = replace(dataset, classes=(*dataset.classes, "unseen"), records=records)
    proposals = [*proposals[:3], proposals[3][:0]]
    model = replace(tiny.get_rcnn_without_heads(), classes=dataset.classes)
    with stages.open_run(tmp_path, devices=jax.devices("cpu")[:1]) as run:
        model = stages.train_svms(run, model, dataset, proposals)
        model = stages.train_regressors(run, model, dataset, proposals)
        detections = list(stages.detect(run, model, dataset, proposals)["svm_bbox"])
    chex.assert_tree_all_finite((model.params, detections))
    assert len(detections[3].boxes) == 0
    assert (detections[1].scores[detections[1].labels == 5] < 0).all()


def test_window_batch_is_one_quarter_foreground_of_its_images():
    dataset, proposals = tiny.get_examples()
    batches = make_window_batches(
        dataset, proposals, tiny.BACKBONE, tiny.SETTINGS.crop, stages.WindowSettings()
    )
    (crops, labels), images = batches(np.random.default_rng(0), 128, 0)
    assert crops.shape == (128, 67, 67, 3)
    assert (labels == len(dataset.classes)).sum() == 96
    image_labels = {
        record.id: {*record.truth.labels, len(dataset.classes)} for record in dataset.records
    }
    assert all(label in image_labels[image] for label, image in zip(labels, images, strict=True))
    assert set(images) == set(image_labels)


def test_mismatched_proposals_or_classes_raise(tmp_path):
    dataset, proposals = tiny.get_examples()
    with stages.open_run(tmp_path) as run:
        with pytest.raises(InputError, match=r"\b10\b.*\b9\b"):
            stages.train_svms(run, tiny.get_rcnn_without_heads(), dataset, proposals[1:])
        with pytest.raises(InputError, match=re.escape(dataset.name)):
            reordered_dataset = replace(dataset, classes=dataset.classes[::-1])
            stages.finetune(
                run, tiny.get_rcnn_without_heads(), reordered_dataset, proposals, TRAINING
            )


def test_freezing_unknown_layer_raises(tmp_path):
    settings = replace(TRAINING, frozen=("conv9",))
    with stages.open_run(tmp_path) as run, pytest.raises(InputError, match="conv9"):
        stages.pretrain(run, tiny.BACKBONE, portraits(50, seed=0), settings, crop_size=67)
