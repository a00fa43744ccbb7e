"""Runs the commands and the scripts of docs/tutorial.md."""

import json
import re
import shlex
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

import rcnn_jax
from rcnn_jax import stages
from rcnn_jax.cli import main
from rcnn_jax.recipes import FROZEN
from tests.data.video_files import write_video_file
from tests.data.writers import encode_image, make_object_xml, write_file
from tests.reference.network_inputs import make_tensor

TESTS_DIRECTORY = Path(__file__).parents[1]
TUTORIAL = (TESTS_DIRECTORY.parent / "docs" / "tutorial.md").read_text()
PACKAGED_COMMAND, *CUSTOM_COMMANDS = (
    shlex.split(line)[1:] for line in re.findall(r"^rcnn-jax .*", TUTORIAL, re.M)
)
SCRIPTS = re.findall(r"```py(?:thon)?\n(.*?)```", TUTORIAL, re.S)


def write_square_images(directory, seeds):
    """Write images of a bright square on noise, with VOC annotations in labelImg's layout."""
    for seed in seeds:
        rng = np.random.default_rng(seed)
        image, (x, y) = rng.integers(0, 40, (112, 112, 3), np.uint8), rng.integers(2, 60, 2)
        image[y : y + 48, x : x + 48] = 255, 220, 0
        square = make_object_xml("square", (x + 1, y + 1, x + 48, y + 48))
        write_file(directory / f"{seed}.jpg", encode_image(image))
        write_file(directory / f"{seed}.xml", f"<annotation>{square}</annotation>")


@pytest.fixture
def narrow_default_recipe(tmp_path, monkeypatch):
    """Put a narrow, random DINOv2 in the weights cache, and shrink the default recipe to match."""
    with np.load(TESTS_DIRECTORY / "reference" / "transformers.npz") as recorded:
        shapes = json.loads(recorded["dinov2-small/shapes"].item())
    directory = tmp_path / "rcnn-jax" / "weights" / "facebook" / "dinov2-small"
    directory.mkdir(parents=True)
    save_file(
        {key: make_tensor(key, shape) for key, shape in shapes.items()},
        directory / "model.safetensors",
    )
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    recipe = FROZEN["faster"]
    settings = replace(
        recipe.detector,
        image=replace(recipe.detector.image, short_sides=(112,), long_side=112),
        network=replace(recipe.detector.network, channels=16, dense_width=32),
    )
    finetune = replace(recipe.finetune, steps=900, learning_rate=5e-3)
    monkeypatch.setitem(FROZEN, "faster", replace(recipe, detector=settings, finetune=finetune))


def test_tutorial_runs_from_labels_to_onnx(narrow_default_recipe, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    # One device is much faster than four simulated ones, which test_train.py covers.
    monkeypatch.setattr(stages, "open_run", partial(stages.open_run, devices=jax.devices()[:1]))
    write_square_images(tmp_path / "my-images", range(30))
    write_square_images(tmp_path / "new-images", range(30, 34))
    shutil.copy("new-images/30.jpg", "photo.jpg")
    shutil.copytree("new-images", "unlabelled", ignore=shutil.ignore_patterns("*.xml"))
    image = rcnn_jax.read_image("photo.jpg")
    write_video_file("clip.mp4", [image] * 3)
    for command in CUSTOM_COMMANDS:
        main(command)
    output = capsys.readouterr()
    assert re.search(
        r"\d:\d\d:\d\d \(.+\d:\d\d:\d\d\)", output.err
    )  # the time estimate and its parts
    assert re.search(r"AP +precision +recall", output.out)
    assert float(re.findall(r"mean +([\d.]+)", output.out)[-1]) > 70
    assert {entry["label"] for entry in json.loads(Path("detections.json").read_text())} == {
        "square"
    }
    assert len(list(Path("drawn").iterdir())) == 5
    prelabelled = rcnn_jax.open_dataset("prelabelled")
    assert prelabelled.classes == ("square",) and len(prelabelled.records) == 4
    (training_log,) = Path("my-model.run").rglob("training.csv")
    assert len(training_log.read_text().splitlines()) > 100

    namespace = {}
    for script in SCRIPTS:
        exec(script, namespace)
    boxes = namespace["result"].boxes
    expected = rcnn_jax.open_dataset("new-images").records[0].truth.boxes
    assert rcnn_jax.iou(boxes[:1], expected)[0, 0] > 0.5
    assert len(namespace["rows"]) == len(boxes)
    np.testing.assert_allclose(namespace["boxes"], boxes, atol=0.01)  # from ONNX Runtime
    threshold = namespace["model"].threshold
    assert threshold != FROZEN["faster"].threshold and f"{threshold:.3f}" in output.out

    # A heads-only model gives the same boxes, stores no local path, and verifies its backbone.
    rcnn_jax.save(namespace["model"], "heads", backbone="dinov2-small")
    np.testing.assert_array_equal(rcnn_jax.load("heads")(image).boxes, boxes)
    files = (path for path in Path("heads").rglob("*") if path.is_file())
    assert not any(tmp_path.name.encode() in path.read_bytes() for path in files)
    (weights,) = tmp_path.rglob("model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-1] + b"\0")
    with pytest.raises(rcnn_jax.InputError, match="dinov2-small"):
        rcnn_jax.load("heads")


def test_packaged_detector_detects_voc_object(real_data, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    record = rcnn_jax.open_dataset(real_data / "VOC2007", "val500[:1]", images=False).records[0]
    shutil.copy(real_data / "VOC2007" / "JPEGImages" / f"{record.id}.jpg", "photo.jpg")
    main(PACKAGED_COMMAND)
    _, label, _, box = capsys.readouterr().out.splitlines()[0].split("\t")
    overlaps = rcnn_jax.iou(np.array([box.split()], float), record.truth.boxes)[0]
    assert overlaps.max() > 0.5
    assert label == rcnn_jax.load().classes[record.truth.labels[overlaps.argmax()]]
    assert Path("drawn/photo.jpg.detections.jpg").is_file()
