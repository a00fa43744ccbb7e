"""The main experiment on synthetic images, and the commands that read its outputs."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import chex
import jax
import pytest
from PIL import Image

import rcnn_jax
from experiments import ablation, units, voc07
from rcnn_jax import cli
from rcnn_jax.training import stage

pytestmark = pytest.mark.usefixtures("quick_compilation", "single_device")

ROOT = Path(__file__).parents[2]
TEST_SPLIT = "test[:20]"
OPTIONS = (
    f"demo --train-split train[:60] --test-split {TEST_SPLIT} --visualization-count 3 "
    "--search.mode single --search.limit 64 --backbone.width 0.125 --detector.crop.context 6 "
    "--pretrain.steps 100 --pretrain.batch-size 32 --finetune.steps 200 --finetune.batch-size 32"
)


SHORT_RUN = ("--train-split", "train[:10]", "--test-split", "test[:2]", "--finetune.steps", "12")


def make_arguments(run_directory, *options):
    return [*OPTIONS.split(), "--run-dir", str(run_directory), *options]


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory, quick_compilation, single_device):
    """The directory of a complete, uninterrupted run."""
    directory = tmp_path_factory.mktemp("run")
    voc07.main(make_arguments(directory, "--estimate"))
    return directory


def read_results(directory):
    results = json.loads((directory / "results.json").read_text())
    assert results.pop("settings")["run_dir"] == str(directory)
    return results


def test_experiment_generalizes_and_writes_outputs(run_directory):
    map_by_variant = read_results(run_directory)["map"]
    assert map_by_variant.keys() == {"softmax", "svm", "svm_bbox"}
    assert map_by_variant["svm_bbox"] > 0.5
    assert len(list((run_directory / "pictures").glob("*.jpg"))) == 3
    report = (run_directory / "report.html").read_text()
    assert all(text in report for text in ("class loss", "proposals", "data:image/jpeg"))


def test_ablation_matches_main_experiment(run_directory, tmp_path):
    shutil.copytree(run_directory / "stages", tmp_path / "stages")
    ablation.main(make_arguments(tmp_path, "--crops", "stretched"))
    rows, expected = read_results(tmp_path)["map"]["stretched"], read_results(run_directory)["map"]
    assert len(rows) == 13 and ablation.PAPER_MAP.keys() < rows.keys()
    for row, variant in [
        ("softmax", "softmax"),
        ("fc7, SVM", "svm"),
        ("fc7, SVM + regression", "svm_bbox"),
    ]:
        assert rows[f"fine-tuned {row}"] == pytest.approx(expected[variant], abs=1e-3)


def test_units_experiment_draws_top_regions(run_directory, tmp_path):
    arguments = ["--model", str(run_directory / "model"), "--run-dir", str(tmp_path)]
    arguments += ["--data", "demo", "--split", "test[:3]", "--count", "4"]
    units.main([*arguments, "--max-proposals", "64", "--units", "0,0,1", "0,0,2"])
    results = json.loads((tmp_path / "results.json").read_text())
    assert results.keys() == {"0,0,1", "0,0,2"}
    assert all(len(regions) <= 4 for regions in results.values())
    activations = [region["activation"] for regions in results.values() for region in regions]
    assert activations and min(activations) > 0
    assert (tmp_path / "report.html").read_text().count("data:image/jpeg") == len(activations)
    with pytest.raises(SystemExit, match="9,0,0"):
        units.main([*arguments, "--units", "9,0,0"])


def kill_during_stage(directory, stage_name, item_count):
    """Run the experiment until the stage has saved ``item_count`` items. See ``kill_job``."""
    environment = {
        "JAX_NUM_CPU_DEVICES": str(jax.device_count()),
        "JAX_DEFAULT_MATMUL_PRECISION": jax.config.jax_default_matmul_precision,
    }
    command = [sys.executable, "-m", "tests.experiments.kill_job", stage_name, str(item_count)]
    process = subprocess.run(
        [*command, *make_arguments(directory, *SHORT_RUN)],
        cwd=ROOT,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        text=True,
    )
    assert process.returncode == -signal.SIGKILL
    assert any(directory.glob(f"stages/{stage_name.replace(' ', '-')}-*/{item_count}"))
    return json.loads(process.stdout)


def test_resume_after_sigkill_matches_uninterrupted_run(run_directory, tmp_path, monkeypatch):
    directories = resumed_directory, expected_directory = (
        tmp_path / "resumed",
        tmp_path / "expected",
    )
    (pretraining,) = run_directory.glob("stages/pre-train-*")
    for directory in directories:
        shutil.copytree(pretraining, directory / "stages" / pretraining.name)
    voc07.main(make_arguments(expected_directory, *SHORT_RUN))

    start_indices = kill_during_stage(resumed_directory, "fine-tune", 5)
    assert start_indices == {"proposals": 0, "fine-tune": 0}
    start_indices = kill_during_stage(resumed_directory, "mine negatives", 7)
    assert start_indices["fine-tune"] == 5 and "proposals" not in start_indices

    monkeypatch.setattr(stage, "track_progress", spy := Mock(wraps=stage.track_progress))
    voc07.main(make_arguments(resumed_directory, *SHORT_RUN))
    start_indices = {call.args[1]: call.kwargs["completed_count"] for call in spy.call_args_list}
    assert start_indices == {"mine negatives": 7, "regress": 0, "test": 0}

    assert read_results(resumed_directory) == read_results(expected_directory)
    resumed, expected = (rcnn_jax.load(path / "model") for path in directories)
    chex.assert_trees_all_equal(resumed.params, expected.params)
    assert resumed.losses == expected.losses


@pytest.mark.parametrize(("option", "name"), [("--model", "model"), ("--detections", "detections")])
def test_evaluate_matches_experiment_ap(run_directory, tmp_path, option, name):
    json_path = tmp_path / "scores.json"
    options = ["--split", TEST_SPLIT, option, str(run_directory / name), "--json", str(json_path)]
    cli.main(["evaluate", "demo", *options])
    expected = read_results(run_directory)["ap"]["svm_bbox"]
    assert json.loads(json_path.read_text())["ap"] == pytest.approx(expected, abs=1e-3)


def test_detect_processes_directory_despite_corrupt_image(run_directory, tmp_path, capsys):
    record = rcnn_jax.open_dataset("demo", "test[:1]").records[0]
    for name in ("scene.png", "more/scene.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.fromarray(record.load()).save(tmp_path / name)
    (tmp_path / "broken.jpg").write_bytes(b"\xff\xd8\xff")
    original_bytes, json_path = (tmp_path / "scene.png").read_bytes(), tmp_path / "out.json"
    options = ["--model", run_directory / "model", "--draw", tmp_path, "--json", json_path]
    for _ in range(2):  # The second run must skip the visualizations of the first.
        with pytest.raises(SystemExit, match="error"):
            cli.main(["detect", str(tmp_path), *map(str, options), "--threshold", "-0.9"])
    assert "broken.jpg" in capsys.readouterr().err
    entries = json.loads(json_path.read_text())
    images = {Path(entry["image"]) for entry in entries}
    assert images == {tmp_path / "scene.png", tmp_path / "more/scene.png"}
    assert entries[0].keys() == {"image", "label", "score", "box", "threshold"}
    assert len(list(tmp_path.rglob("*.detections.jpg"))) == 2
    assert (tmp_path / "scene.png").read_bytes() == original_bytes
