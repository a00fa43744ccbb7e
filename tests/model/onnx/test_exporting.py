"""Exported detectors, against the models that they come from."""

import json
import math
import re
import sys
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from PIL import Image

from rcnn_jax import Detections, InputError, Model, load, read_image
from rcnn_jax.data.canvases import ImageSettings
from rcnn_jax.detectors.components.box_refiner import BoxRefinerSettings
from rcnn_jax.detectors.faster import FasterSettings
from rcnn_jax.model.onnx import export_onnx, exporting
from rcnn_jax.model.onnx.agreement import measure_agreement
from rcnn_jax.model.onnx.conversion import convert_model
from rcnn_jax.model.onnx.runtime import OnnxDetector
from rcnn_jax.model.serialization import load_packaged_heads
from rcnn_jax.nets import Backbone
from tests import tiny
from tests.model.test_torchvision import FILES, REFERENCE_DIRECTORY, apply_recorded_options

pytestmark = pytest.mark.usefixtures("quick_compilation")


def make_image(height, width):
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)


@pytest.fixture(scope="module")
def exported(sample_params, tmp_path_factory):
    """A narrow model with all parts of the packaged detector, and the path of its ONNX file."""
    settings = load_packaged_heads().settings
    settings = settings.replace(
        image=ImageSettings((56,), 56, multiple=14),  # one canvas, and so one compilation
        network=replace(settings.network, channels=8, dense_width=16),
        rpn=replace(settings.rpn, sizes=(12, 30), test_counts=(20, 8)),
        box_refiner=BoxRefinerSettings(grid=6, channels=4, depth=2, passes=2),
        mask=replace(
            settings.mask, grid=4, encoder=replace(settings.mask.encoder, grid=6, depth=1)
        ),
        max_detections=6,
    )
    backbone, classes = Backbone("dinov2-small", 1 / 32), ('a "b"', "ü,\n", "c")
    params = sample_params(settings.build(backbone, num_classes=len(classes)).init)
    model = Model(classes, backbone, params, settings)
    path = tmp_path_factory.mktemp("onnx") / "model.onnx"
    assert export_onnx(model, path) == (12, 12, 12)
    return model, path


@pytest.mark.parametrize("shape", [(1, 1), (56, 56), (30, 77), (301, 170), (9, 200)])
def test_file_matches_model_at_any_image_size(exported, shape):
    model, path = exported
    image = make_image(*shape)
    tiny.assert_close(OnnxDetector(path.read_bytes())(image), model(image), 1e-3)


def test_threshold_is_inclusive_and_can_leave_no_detection(exported):
    serialized, image = exported[1].read_bytes(), make_image(40, 50)
    scores = OnnxDetector(serialized)(image).scores
    np.testing.assert_array_equal(OnnxDetector(serialized, scores[2])(image).scores, scores[:3])
    empty = OnnxDetector(serialized, 1)(image)
    assert [field.shape for field in empty] == [(0, 4), (0,), (0,), (0,), (0, 8, 8)]


def test_file_is_valid_and_has_only_standard_operators_without_control_flow(exported):
    model, path = exported
    onnx.checker.check_model(proto := onnx.load(path), full_check=True)
    metadata = {entry.key: entry.value for entry in proto.metadata_props}
    assert json.loads(metadata["classes"]) == [*model.classes]
    assert float(metadata["threshold"]) == model.threshold
    assert [value.name for value in proto.graph.input] == ["image"]
    assert [value.name for value in proto.graph.output] == ["boxes", "scores", "labels", "masks"]
    operators = {node.op_type for node in proto.graph.node}
    assert {"RoiAlign", "NonMaxSuppression", "LayerNormalization", "Gelu"} <= operators
    assert not {"If", "Loop", "Scan"} & operators
    constants = {tensor.name for tensor in proto.graph.initializer}
    for node in proto.graph.node:
        assert not node.domain and not set(node.input) <= constants
        assert node.op_type != "Conv" or node.input[1] in constants


def test_documented_example_runs(exported, monkeypatch, capsys):
    import onnxruntime  # after the fixture has disabled its telemetry

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    open_session = partial(onnxruntime.InferenceSession, sess_options=options)
    monkeypatch.setattr(onnxruntime, "InferenceSession", open_session)
    monkeypatch.chdir(exported[1].parent)
    Image.fromarray(make_image(30, 40)).save("photo.jpg")
    page = (Path(__file__).parents[3] / "docs/export.md").read_text(encoding="utf-8")
    (example,) = re.findall(r"```py\n(.*?)```", page, re.S)  # `python` blocks run without extras
    exec(example, {})
    label = exported[0](read_image("photo.jpg")).labels[0]
    assert capsys.readouterr().out.startswith(exported[0].classes[label])


def test_torchvision_import_matches_recorded_torchvision():
    recorded = np.load(REFERENCE_DIRECTORY / "detectors.npz")
    model = apply_recorded_options(load(FILES["mask"]))
    detections = OnnxDetector(convert_model(model, 0).SerializeToString())(recorded["image"])
    np.testing.assert_array_equal(detections.labels + 1, recorded["mask/labels"])
    for field in ("boxes", "scores", "masks"):
        tiny.assert_close(getattr(detections, field), recorded[f"mask/{field}"], 1e-3)


def test_convnext_detector_matches_model(sample_params):
    """Its stages have 8 to 64 channels, so the wide ones are candidates for the CPU kernels."""
    settings = FasterSettings()
    settings = settings.replace(
        image=ImageSettings((64,), 64),
        network=replace(settings.network, dense_width=8),
        rpn=replace(settings.rpn, sizes=(12, 30), test_counts=(20, 8)),
        max_detections=4,
    )
    backbone, image = Backbone("convnext-tiny", 1 / 12), make_image(64, 64)
    params = sample_params(settings.build(backbone, num_classes=2).init)
    model = Model(("a", "b"), backbone, params, settings)
    actual = OnnxDetector(convert_model(model, 0).SerializeToString())(image)
    assert len(actual.scores)
    tiny.assert_close(actual, model(image, threshold=0), 1e-3)


def test_failed_check_keeps_the_existing_file(exported, tmp_path, monkeypatch):
    def shift_boxes(image):
        detections = exported[0](image)
        return detections._replace(boxes=detections.boxes + 1)

    monkeypatch.setattr(
        "rcnn_jax.model.onnx.conversion.convert_model", lambda *_: onnx.ModelProto()
    )
    monkeypatch.setattr(exporting, "OnnxDetector", lambda *_, **__: shift_boxes)
    (path := tmp_path / "model.onnx").write_text("earlier")
    with pytest.raises(InputError, match=r"model\.onnx"):
        export_onnx(exported[0], path)
    assert [*map(Path.read_text, tmp_path.iterdir())] == ["earlier"]


def test_agreement_needs_equal_labels_scores_and_masks_and_is_one_to_one():
    boxes, masks = np.float32([[0, 0, 100, 100]] * 2), np.zeros((2, 3, 3))
    expected = Detections(boxes, np.float32([0.5, 0.5]), np.array([0, 1]), np.ones(2, bool), masks)
    for fields, matched_count in [
        ({"boxes": boxes + 0.2}, 2),
        ({"boxes": boxes + 0.3}, 0),
        ({"labels": np.array([1, 1])}, 1),
        ({"scores": np.float32([0.5, 0.48])}, 1),
        ({"masks": masks + 0.02}, 0),
    ]:
        assert measure_agreement([(expected, expected._replace(**fields))]) == (2, 2, matched_count)
    assert measure_agreement([(expected.above(1), expected)]).fraction == 0


@dataclass(frozen=True)
class SortingSettings(FasterSettings):
    def predict_image(self, network, params, maps, regions):
        scores = jnp.sort(maps.maps[0][0, 0])
        return Detections(jnp.zeros((len(scores), 4)), scores, scores.astype(int), scores > 0)


@dataclass(frozen=True)
class StaticShapeSettings(FasterSettings):
    def predict_image(self, network, params, maps, regions):
        return jax.tree.map(len, maps)


@pytest.mark.parametrize(
    ("settings_type", "cause"), [(SortingSettings, "'sort'"), (StaticShapeSettings, "image size")]
)
def test_untranslatable_custom_detector_is_refused(get_model_with_heads, settings_type, cause):
    model = get_model_with_heads("faster")
    with pytest.raises(InputError, match=cause):
        convert_model(replace(model, settings=settings_type(**vars(model.settings))), 0)


def test_unsupported_models_and_missing_extra_are_refused(
    get_model_with_heads, tmp_path, monkeypatch
):
    def assert_refused(model, cause, **options):
        with pytest.raises(InputError, match=cause):
            export_onnx(model, tmp_path / "model.onnx", **options)

    model = get_model_with_heads("faster")
    assert_refused(get_model_with_heads("fast"), "'fast'")
    assert_refused(replace(model, params=model.network_params), "heads")
    assert_refused(replace(model, tile=64), "tile=64")
    assert_refused(model, "threshold", threshold=math.nan)
    monkeypatch.setattr(exporting, "MAX_PARAM_BYTES", 1000)
    assert_refused(model, "GB")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert_refused(model, "onnx extra")
    assert not [*tmp_path.iterdir()]
