"""``rcnn-jax train``, and the recipes that it starts from."""

import asyncio
import inspect
import json
import logging
import re
import shlex
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, replace
from pathlib import Path
from typing import get_args

import chex
import jax
import pytest
from PIL import Image

import rcnn_jax
from experiments import coco, ion, voc07_presets
from rcnn_jax.cli.options.train import Train
from rcnn_jax.detectors.components.roi_features import MapSettings
from rcnn_jax.detectors.methods import METHODS
from rcnn_jax.nets import Architecture, Backbone
from rcnn_jax.recipes import SMALL, small_recipe
from tests.detectors import narrow

pytestmark = pytest.mark.usefixtures("quick_compilation")

WEIGHTS = Path(__file__).parents[1] / "reference" / "resnet18_zip.pth"


@pytest.fixture
def coco_file(tmp_path):
    dataset, images, annotations = rcnn_jax.open_dataset("demo", "test[:4]"), [], []
    for image_id, record in enumerate(dataset.records):
        Image.fromarray(record.load()).save(tmp_path / f"{image_id}.png")
        size = {"height": record.height, "width": record.width}
        images.append({"id": image_id, "file_name": f"{image_id}.png", **size})
        for x1, y1, x2, y2 in record.truth.boxes.tolist():
            entry = {"image_id": image_id, "category_id": 7, "bbox": [x1, y1, x2 - x1, y2 - y1]}
            annotations.append({"id": len(annotations), **entry})
    content = {"images": images, "annotations": annotations}
    path = tmp_path / "labels.json"
    path.write_text(json.dumps(content | {"categories": [{"id": 7, "name": "shape"}]}))
    return path


def get_checkpoint_times(run_directory):
    return {path: path.stat().st_mtime_ns for path in run_directory.glob("stages/fine-tune-*/*")}


def get_process_state():
    package_logger = logging.getLogger("rcnn_jax")
    signal_handlers = [*map(signal.getsignal, (signal.SIGINT, signal.SIGTERM))]
    return (
        dict(jax.config.values),
        package_logger.level,
        [*package_logger.handlers],
        signal_handlers,
    )


def test_function_trains_in_a_thread_and_command_reuses_its_stages(
    coco_file, run_command, monkeypatch, capsys
):
    settings = replace(narrow.DETECTORS["fast"][1], network=MapSettings(dense_width=16))
    recipe = replace(SMALL["fast"], detector=settings, search=narrow.SEARCH)
    monkeypatch.setitem(SMALL, "fast", recipe)
    monkeypatch.chdir(coco_file.parent)
    shutil.copy(WEIGHTS, "weights.pth")
    command = (
        "train labels.json --out model --method fast --backbone weights.pth --steps 2 "
        "--val-split [3:] --short-side 64"
    )
    monkeypatch.setattr(logging.getLogger("rcnn_jax"), "handlers", [])
    state, history = get_process_state(), []
    options = {"method": "fast", "steps": 2, "val_split": "[3:]", "short_side": 64}
    options |= {"backbone": Path("weights.pth"), "callback": history.append, "verbose": False}

    async def train_in_event_loop():  # as in a notebook
        return rcnn_jax.train(Path("labels.json"), "model", **options)

    with ThreadPoolExecutor() as executor:
        returned_model = executor.submit(asyncio.run, train_in_event_loop()).result()
    assert get_process_state() == state and capsys.readouterr().out == ""
    assert [metrics.phase for metrics in history] == ["training", "validation"] * 2
    assert {"loss/class", "validation/ap50"} <= {*history[0].values, *history[1].values}
    checkpoint_times = get_checkpoint_times(Path("model.run"))
    run_command(command)
    assert checkpoint_times and get_checkpoint_times(Path("model.run")) == checkpoint_times
    output, card = capsys.readouterr().out, Path("model/README.md").read_text()
    assert re.search(r"\bcoco\b", output)  # the protocol
    assert f"| 0 | shape | {re.search(r'shape +(\S+)', output)[1]} |" in card
    assert "labels.json" not in card and coco_file.parent.name not in card
    model = rcnn_jax.load("model")
    chex.assert_trees_all_equal(returned_model.params, model.params)
    assert returned_model.threshold == model.threshold
    assert (model.method, model.classes, model.variants) == ("fast", ("shape",), ["joint"])
    records = rcnn_jax.open_dataset(coco_file).records
    assert [record in model.training_images for record in records] == [True, True, True, False]


def test_each_option_of_the_command_is_a_parameter_with_the_same_default():
    parameters = inspect.signature(rcnn_jax.train).parameters
    defaults = {field.name: field.default for field in fields(Train)}
    del defaults["data"], defaults["out"]
    assert {name: parameters[name].default for name in defaults} == defaults


@pytest.mark.parametrize(
    "options",
    [{"mirror": "no"}, {"initial_model": "model"}, {"heads_only": True, "initial_model": "other"}],
)
def test_invalid_argument_is_named_before_anything_is_written(tmp_path, monkeypatch, options):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(rcnn_jax.InputError, match=next(iter(options))):
        rcnn_jax.train("demo", "model", **options)
    assert not [*tmp_path.iterdir()]


def test_mask_method_without_masks_fails_before_training(coco_file, run_failing_command):
    output_directory = coco_file.parent / "model"
    options = f"--out {output_directory} --method mask --backbone {shlex.quote(str(WEIGHTS))}"
    assert "labels.json" in run_failing_command(f"train {coco_file} {options}")
    assert not output_directory.with_suffix(".run").exists()


def test_unknown_method_is_rejected(coco_file, run_failing_command):
    options = f"--out {coco_file.parent / 'model'} --method yolo"
    assert "yolo" in run_failing_command(f"train {coco_file} {options}")


@pytest.mark.parametrize("name", ["notes.txt", "params/"])
def test_output_directory_with_other_files_is_not_overwritten(coco_file, run_failing_command, name):
    output_directory = coco_file.parent / "user_files"
    (output_directory / name.rpartition("/")[0]).mkdir(parents=True)
    (output_directory / name).touch()
    assert "user_files" in run_failing_command(f"train {coco_file} --out {output_directory}")
    assert (output_directory / name).exists()


def assert_recipe_builds(recipe, backbone):
    detector = recipe.detector.build(backbone, num_classes=3)
    shapes = jax.eval_shape(detector.init, jax.random.key(0))
    assert shapes["softmax"]["bias"].shape == (4,)
    recipe.finetune.resolve_frozen(backbone, shapes["backbone"])


@pytest.mark.parametrize("architecture", get_args(Architecture.__value__))
def test_recipes_build_on_every_backbone(architecture):
    # These differ from ResNet-18 or ResNet-50 only in their block counts, and are slow to trace.
    is_depth_variant = architecture in ("resnet34", "resnet101", "resnet152")
    for method in ["faster"] if is_depth_variant else METHODS:
        assert_recipe_builds(small_recipe(method, Backbone(architecture)), Backbone(architecture))


def test_paper_presets_build_on_their_backbones():
    for preset in [
        *map(voc07_presets.PRESETS.get, ("sppnet", "fast", "faster")),
        coco.PRESETS["mask"],
        coco.PRESETS["faster"],
        *map(ion.PRESETS.get, ("voc", "coco")),
    ]:
        (architecture,) = (
            name for name in get_args(Architecture.__value__) if name in preset.weights
        )
        assert_recipe_builds(preset, Backbone(architecture))
