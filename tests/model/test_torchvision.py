import re
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

from rcnn_jax import Example, InputError, Truth, load, save
from rcnn_jax.data.canvases import ImageSettings
from rcnn_jax.model.torchvision import load_torchvision
from rcnn_jax.nets.importers.hub import read_tensors
from rcnn_jax.utils.padding import pad_rows
from tests.nets.compare import assert_matches

pytestmark = pytest.mark.usefixtures("quick_compilation")

REFERENCE_DIRECTORY = Path(__file__).parents[1] / "reference"
FILES = {
    "faster": REFERENCE_DIRECTORY / "faster_resnet50.pth",
    "mask": REFERENCE_DIRECTORY / "mask_resnet18.pth",
}


@pytest.fixture(scope="module")
def recorded():
    return dict(np.load(REFERENCE_DIRECTORY / "detectors.npz"))


def apply_recorded_options(model):
    """Apply the options of record_detectors.py."""
    settings = model.settings
    rpn = replace(
        settings.rpn,
        sampling=replace(settings.rpn.sampling, count=8192),
        test_counts=(100, 150),
        train_counts=(2000, 40),
    )
    sampling, image = replace(settings.sampling, count=256), ImageSettings((120,), 256)
    settings = replace(settings, image=image, rpn=rpn, sampling=sampling, max_detections=30)
    return replace(model, settings=settings)


def write_tensors(path, tensors):
    save_file(tensors, path)
    return path


@pytest.mark.parametrize("method", FILES)
def test_detections_match_torchvision(recorded, method):
    model = apply_recorded_options(load(FILES[method]))
    assert (model.method, model.threshold) == (method, 0.5)
    assert model.classes == ("class 1", "class 2", "class 3")
    detections = model(recorded["image"], threshold=0)
    np.testing.assert_array_equal(detections.labels + 1, recorded[f"{method}/labels"])
    for field in ("boxes", "scores", "masks")[: 3 if method == "mask" else 2]:
        assert_matches(getattr(detections, field), recorded[f"{method}/{field}"])


def test_losses_and_gradients_match_torchvision(recorded):
    model = apply_recorded_options(load(FILES["mask"]))
    params = {part: tree for part, tree in model.params.items() if part != "mask"}
    model = replace(model, params=params, settings=model.settings.to_faster_settings())
    canvas, _ = model.settings.image.fit(recorded["unscaled"], 120)
    labels = recorded["training/labels"].astype(np.int32) - 1
    truth = Truth(recorded["training/boxes"], labels, np.zeros(3, bool), np.ones(3, bool))
    batch = jax.tree.map(lambda leaf: leaf[None], Example(canvas, pad_rows(truth, 5)))

    def compute_total_loss(params):
        losses = model.detector.loss(params, batch, jax.random.split(jax.random.key(0), 1))
        return sum(losses.values())[0], losses

    gradients, losses = jax.jit(jax.grad(compute_total_loss, has_aux=True))(params)
    for name, torchvision_name in {
        "objectness": "objectness",
        "anchor box": "rpn_box_reg",
        "class": "classifier",
        "box": "box_reg",
    }.items():
        assert_matches(losses[name][0], recorded[f"training/loss_{torchvision_name}"])
    for name, layer in {
        "backbone.body.layer2.0.conv1": gradients["backbone"]["layer2"]["block0"]["conv1"],
        "backbone.fpn.layer_blocks.0.0": gradients["pyramid"]["output0"],
        "rpn.head.conv.0.0": gradients["rpn"]["conv"],
    }.items():
        assert_matches(layer["kernel"].transpose(3, 2, 0, 1), recorded[f"training/{name}.weight"])


def to_legacy_key(key):
    key = re.sub(r"(_blocks\.\d|rpn\.head\.conv)(\.0)+", r"\1", key)
    return key.replace("mask_head.0.0", "mask_head.mask_fcn1").replace("d.1.0", "d.mask_fcn2")


@pytest.mark.parametrize(
    ("name", "convert_key", "extra_keys", "epsilon"),
    [
        ("mine", str, (), 1e-5),
        ("mine", to_legacy_key, (), 0),
        ("maskrcnn_resnet50_fpn_coco-bf2d0c1e", str, (), 0),
        ("mine", to_legacy_key, ("backbone.body.bn1.num_batches_tracked",), 1e-5),
    ],
)
def test_batch_norm_epsilon_is_inferred_from_keys_and_file_name(
    tmp_path, name, convert_key, extra_keys, epsilon
):
    tensors = {convert_key(key): tensor for key, tensor in read_tensors(FILES["mask"]).items()}
    tensors |= dict.fromkeys(extra_keys, np.zeros(1, int))
    model = load(write_tensors(tmp_path / f"{name}.safetensors", tensors))
    expected = load_torchvision(FILES["mask"], epsilon=epsilon)
    jax.tree.map(np.testing.assert_array_equal, model.params, expected.params)
    weight, variance = (tensors[f"backbone.body.bn1.{key}"] for key in ("weight", "running_var"))
    scale = model.params["backbone"]["stem"]["scale"]
    np.testing.assert_allclose(scale, weight / np.sqrt(variance + epsilon), rtol=1e-6)


def test_91_outputs_get_coco_names_and_the_model_can_be_saved(tmp_path, recorded):
    tensors = read_tensors(FILES["mask"])
    for key, tensor in tensors.items():
        if re.search("box_predictor|fcn_logits", key):
            tensors[key] = np.resize(tensor, (len(tensor) // 4 * 91, *tensor.shape[1:]))
    model = load(write_tensors(tmp_path / "coco.safetensors", tensors))
    names = ["N/A" if name.startswith("unused") else name for name in model.classes]
    assert names == recorded["coco"][1:].tolist()
    assert len(set(model.classes)) == 90
    save(model, tmp_path / "model")
    assert load(tmp_path / "model").settings == model.settings


def test_classes_can_be_named():
    assert load(FILES["mask"], classes=["a", "b", "c"]).classes == ("a", "b", "c")
    with pytest.raises(InputError, match=r"mask_resnet18\.pth.*classes"):
        load(FILES["mask"], classes=["background", "a", "b", "c"])


@pytest.mark.parametrize(
    ("key", "named_value"),
    [
        ("backbone.fpn.inner_blocks.0.1.weight", "v2"),
        ("roi_heads.keypoint_head.0.weight", "keypoint_head.0.weight"),
        ("rpn.head.cls_logits.bias", "cls_logits.*15"),
    ],
)
def test_unsupported_layout_is_rejected(tmp_path, key, named_value):
    tensors = read_tensors(FILES["mask"]) | {key: np.ones(15, np.float32)}
    with pytest.raises(InputError, match=f"other.safetensors.*{named_value}"):
        load(write_tensors(tmp_path / "other.safetensors", tensors))


def test_classifier_and_missing_file_are_rejected(tmp_path):
    with pytest.raises(InputError, match=r"resnet18_zip\.pth.*backbone\.body"):
        load(REFERENCE_DIRECTORY / "resnet18_zip.pth")
    with pytest.raises(InputError, match=r"absent\.pth"):
        load(tmp_path / "absent.pth")
