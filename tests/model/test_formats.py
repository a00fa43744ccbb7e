"""Files that a release stored load in every later one. A failure here requires a migration."""

import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

import chex
import numpy as np
import pytest

import rcnn_jax
from rcnn_jax import InputError, stages
from tests import tiny
from tests.reference import record_formats, record_methods

pytestmark = pytest.mark.usefixtures("quick_compilation")

SAMPLE_DIRECTORY = Path(__file__).parents[1] / "reference" / "format1"


@pytest.fixture
def sample_copy(tmp_path):
    return shutil.copytree(SAMPLE_DIRECTORY, tmp_path / "sample")


def test_stored_model_gives_recorded_detections():
    model, expected = (
        rcnn_jax.load(SAMPLE_DIRECTORY / "model"),
        np.load(SAMPLE_DIRECTORY / "found.npz"),
    )
    detections = model(record_formats.make_image(5), expected["proposals"], threshold=-math.inf)
    assert len(detections.boxes) and model.losses["step"] == [1, 2]
    tiny.assert_close(detections[:2], [expected["boxes"], expected["scores"]])


def list_stage_files(run_directory):
    """Map each path below ``stages`` to its modification time, which any new work changes."""
    return {path: path.stat().st_mtime_ns for path in (run_directory / "stages").rglob("*")}


def test_stored_run_is_reused(sample_copy):
    stage_files = list_stage_files(sample_copy / "run")
    model, detections, _ = record_formats.train_and_detect(sample_copy / "run")
    assert list_stage_files(sample_copy / "run") == stage_files
    chex.assert_trees_all_equal(model.params, rcnn_jax.load(SAMPLE_DIRECTORY / "model").params)
    tiny.assert_close(detections[0].boxes, np.load(SAMPLE_DIRECTORY / "found.npz")["boxes"])


def assert_matches_recording(detections, method):
    expected = np.load(SAMPLE_DIRECTORY / f"methods/{method}.npz")
    fields = [name for name in expected if name != "proposals"]
    assert len(expected["scores"]) and (detections.masks is not None) == ("masks" in fields)
    for name in fields:  # the test stage stores masks in float16
        actual = getattr(detections, name)
        tiny.assert_close(actual, expected[name].astype(actual.dtype))


@pytest.mark.parametrize("method", record_methods.METHODS)
def test_stored_model_of_each_method_gives_recorded_detections(method):
    model = rcnn_jax.load(SAMPLE_DIRECTORY / "methods" / method)
    assert model.method == method
    assert model.settings == record_methods.METHODS[method][1].detector
    proposals = np.load(SAMPLE_DIRECTORY / f"methods/{method}.npz").get("proposals")
    detections = model(record_methods.make_image(5, 0), proposals, threshold=-math.inf)
    assert_matches_recording(detections, method)


@pytest.mark.parametrize("method", record_methods.METHODS)
def test_stored_run_of_each_method_is_reused(method, tmp_path):
    run_directory = shutil.copytree(SAMPLE_DIRECTORY / "methods/run", tmp_path / "run")
    stage_files = list_stage_files(run_directory)
    model, detections, _ = record_methods.train_and_detect(method, run_directory)
    assert list_stage_files(run_directory) == stage_files
    chex.assert_trees_all_equal(
        model.params, rcnn_jax.load(SAMPLE_DIRECTORY / "methods" / method).params
    )
    assert_matches_recording(detections[0], method)


def test_stored_mining_checkpoint_resumes(tmp_path):
    run_directory = shutil.copytree(SAMPLE_DIRECTORY / "methods/interrupted", tmp_path / "run")
    (stage_directory,) = run_directory.glob("stages/mine-negatives-*")
    model, _, _ = record_methods.train_and_detect("rcnn", run_directory)
    assert [*run_directory.glob("stages/mine-negatives-*/*")] == [stage_directory / "3"]
    expected = rcnn_jax.load(SAMPLE_DIRECTORY / "methods/rcnn").params
    tiny.assert_close(model.params["bbox"], expected["bbox"])
    tiny.assert_close(model.params["svm"], expected["svm"], 0.05)  # each fitted to within 1%


def test_newer_format_raises_an_error_that_names_the_file(sample_copy):
    for path in (sample_copy / "model/model.json", sample_copy / "run/run.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 2}))
    with pytest.raises(InputError, match=r"model\.json.*format.* 2"):
        rcnn_jax.load(sample_copy / "model")
    with (
        pytest.raises(InputError, match=r"run\.json.*format.* 2"),
        stages.open_run(sample_copy / "run"),
    ):
        pass


def test_interrupted_save_preserves_the_previous_model(sample_copy, monkeypatch):
    model, rename = rcnn_jax.load(sample_copy / "model"), Path.rename

    def interrupt_final_rename(path, target):
        if path.name == "new":
            raise KeyboardInterrupt
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", interrupt_final_rename)
    with pytest.raises(KeyboardInterrupt):
        rcnn_jax.save(replace(model, threshold=0.7), sample_copy / "model")
    assert rcnn_jax.load(sample_copy / "model").threshold == model.threshold
