"""Saving never destroys a model or other files, and loading detects corrupted files."""

import json
import re
import shutil
from pathlib import Path

import chex
import numpy as np
import pytest

import rcnn_jax
from experiments import voc07
from rcnn_jax import InputError, stages
from rcnn_jax.model import serialization
from rcnn_jax.nets import load_weights
from tests import tiny
from tests.detectors import narrow

pytestmark = pytest.mark.usefixtures("quick_compilation")

REFERENCE_DIRECTORY = Path(__file__).parents[1] / "reference"


@pytest.mark.parametrize("name", ["Project [2026]", "50% of a*b?", "a#b|c é"])
def test_models_and_checkpoints_work_under_any_path(tmp_path, name, caplog):
    model = tiny.get_rcnn_with_heads()
    for version in (tiny.get_rcnn_without_heads(), model):
        rcnn_jax.save(version, tmp_path / name / "model")
    chex.assert_trees_all_equal(rcnn_jax.load(tmp_path / name / "model").params, model.params)
    with stages.open_run(tmp_path / name / "run") as run:
        for items in ([1, 2], [7, 7]):  # the second pass reads the first's checkpoint
            assert run.stage("sum").fold(np.add, np.array(0), int, items) == 3
    copy = shutil.copytree(REFERENCE_DIRECTORY / "format1/model", tmp_path / name / "copy")
    assert rcnn_jax.load(copy).method == "rcnn"
    assert "OCDBT" not in caplog.text


@pytest.mark.parametrize(
    "corrupt",
    [lambda data: data[: len(data) // 2].ljust(len(data), b"\0"), lambda data: data[:99]],
    ids=["zeroed", "truncated"],
)
def test_corrupted_weights_raise_without_other_output(tmp_path, corrupt, capfd):
    rcnn_jax.save(tiny.get_rcnn_without_heads(), tmp_path / "model")
    path = max((tmp_path / "model/params").rglob("*"), key=lambda path: path.stat().st_size)
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(InputError, match=r"model/params"):
        rcnn_jax.load(tmp_path / "model")
    assert capfd.readouterr().err == ""


def test_failed_verification_preserves_the_previous_model(tmp_path, monkeypatch):
    rcnn_jax.save(tiny.get_rcnn_without_heads(), tmp_path / "model")
    save_arrays = serialization.save_arrays
    monkeypatch.setattr(
        serialization, "save_arrays", lambda path, _: save_arrays(path, {"a": np.ones(1)})
    )
    with pytest.raises(InputError, match=re.escape(str(tmp_path / "model"))):
        rcnn_jax.save(tiny.get_rcnn_with_heads(), tmp_path / "model")
    assert rcnn_jax.load(tmp_path / "model").variants == []


def test_save_does_not_overwrite_another_frameworks_model(tmp_path):
    (tmp_path / "tensorflow/params").mkdir(parents=True)
    (tmp_path / "tensorflow/model.json").write_text(json.dumps({"modelTopology": {}}))
    with pytest.raises(InputError, match="tensorflow"):
        rcnn_jax.save(tiny.get_rcnn_without_heads(), tmp_path / "tensorflow")
    assert "modelTopology" in (tmp_path / "tensorflow/model.json").read_text()


def test_save_rejects_the_current_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=re.escape(str(tmp_path))):
        rcnn_jax.save(tiny.get_rcnn_without_heads(), ".")


def test_experiment_rejects_a_run_directory_with_other_files(tmp_path):
    (tmp_path / "results.json").write_text("user data")
    with pytest.raises(SystemExit, match=r"results\.json"):
        voc07.main(["demo", "--run-dir", str(tmp_path)])
    assert [path.read_text() for path in tmp_path.iterdir()] == ["user data"]


def test_external_backbone_is_recorded_by_file_name_only(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    weights = shutil.copy(REFERENCE_DIRECTORY / "resnet18_zip.pth", tmp_path / "weights.pth")
    backbone, params = load_weights(str(weights))
    model = rcnn_jax.Model.start(("a",), backbone, params, narrow.DETECTORS["mask"][1])
    rcnn_jax.save(model, tmp_path / "models/heads", backbone=str(weights))
    assert tmp_path.name not in (tmp_path / "models/heads/model.json").read_text()
    chex.assert_trees_all_equal(rcnn_jax.load(tmp_path / "models/heads").params, model.params)
    shutil.rmtree(tmp_path / "cache")  # as on another machine
    with pytest.raises(InputError, match=r"models/weights\.pth"):
        rcnn_jax.load(tmp_path / "models/heads")
    shutil.copy(weights, tmp_path / "models")
    chex.assert_trees_all_equal(rcnn_jax.load(tmp_path / "models/heads").params, model.params)
