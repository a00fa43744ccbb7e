from dataclasses import replace

import jax
import numpy as np
import pytest
from PIL import Image

from rcnn_jax import Detections, InputError, load, save
from rcnn_jax.data import scenes
from rcnn_jax.model.onnx.runtime import OnnxDetector
from tests import tiny
from tests.model.test_torchvision import REFERENCE_DIRECTORY

pytestmark = pytest.mark.usefixtures("quick_compilation")


@pytest.fixture
def image():
    return scenes(1, seed=5).records[0].load()


@pytest.fixture
def model(get_model_with_heads, tmp_path, monkeypatch):
    """A Faster R-CNN, saved as ``model`` and with tiles as ``tiled`` in the current directory."""
    monkeypatch.chdir(tmp_path)
    save(model := get_model_with_heads("faster"), "model")
    save(replace(model, tile=64), "tiled")
    return model


def test_onnx_file_applies_the_threshold_and_test_time_options(run_command, model, image, tmp_path):
    model = model.refined(flip=True, rounds=2, voting="voc")
    save(replace(model, tile=64), "refined")
    Image.fromarray(image).save("photo.png")
    threshold = model(image).scores[2:4].mean()
    run_command(
        f"export refined --without-tiles --onnx new/model.onnx --threshold {threshold} "
        "--check-images photo.png"
    )
    detections = OnnxDetector((tmp_path / "new/model.onnx").read_bytes())(image)
    assert len(detections.scores) == 3
    tiny.assert_close(detections, model(image, threshold=threshold))
    with pytest.raises(InputError, match="directory that it was exported from"):
        load("new/model.onnx")
    run_command("export model --stablehlo new/model.onnx --canvas 32 32")  # may replace an export


def test_stablehlo_file_matches_model(run_command, model, image, tmp_path):
    for _ in range(2):  # The second run replaces the file.
        run_command("export model --stablehlo model.bin --platforms cuda cpu")
    program = jax.export.deserialize(bytearray((tmp_path / "model.bin").read_bytes()))
    assert program.platforms == ("cuda", "cpu")
    canvas, factors = model.settings.image.for_testing(image)
    detections = Detections(**program.call(*canvas)).trimmed()
    tiny.assert_close(detections.boxes / factors, model(image, threshold=-np.inf).boxes)


def test_invalid_options_are_named_and_change_no_file(run_failing_command, model, tmp_path):
    (tmp_path / "rcnn").symlink_to(REFERENCE_DIRECTORY / "format1/methods/rcnn")
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    for arguments, cause in {
        "model": "--onnx",
        "model --onnx a --stablehlo b": "--stablehlo",
        "model --onnx a --regions 0": "--regions",
        "model --stablehlo a --threshold 0": "--threshold",
        "model --onnx a --threshold 50": "threshold",
        "model --onnx model": "directory",
        "model --onnx model/model.json": "model.json",
        "model --onnx model/model.onnx": "model's directory",
        "model --onnx a --check-images missing.jpg": "missing.jpg",
        "model --stablehlo a --canvas 0 32": "canvas",
        "tiled --onnx a": "--without-tiles",
        "rcnn --onnx a": "'rcnn'",
        "rcnn --stablehlo a --regions 8": "--canvas",
    }.items():
        assert cause in run_failing_command(f"export {arguments}")
    assert before == {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
