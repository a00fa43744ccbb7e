"""The contract of ``DetectorSpec`` and ``(init, loss, predict)``, for every built-in detector.

Most tests only trace. ``test_learning.py`` shows that the losses train the detectors.
"""

import json
import math
from dataclasses import FrozenInstanceError
from functools import partial
from pathlib import Path

import chex
import jax
import numpy as np
import pytest

import rcnn_jax
from rcnn_jax import InputError, Regions
from rcnn_jax.detectors import METHODS
from rcnn_jax.detectors.components.refinement import Refinement
from rcnn_jax.recipes import FROZEN, SMALL
from rcnn_jax.stages import TrainingSettings, WindowSettings
from rcnn_jax.stages.finetune import make_training_batches
from rcnn_jax.stored_names import decode_settings, encode_settings
from tests import tiny
from tests.reference import record_methods

pytestmark = pytest.mark.usefixtures("quick_compilation")

BATCH_SIZE = 3
CHUNKED_METHODS = [name for name, spec_type in METHODS.items() if spec_type().predicts_in_chunks]
PROPOSALS = np.float32([[4, 9, 36, 41], [38, 12, 70, 38], [20, 5, 50, 55], [0, 30, 60, 64]])


@pytest.fixture(scope="module", params=METHODS)
def method(request):
    return request.param


@pytest.fixture(scope="module")
def model(method):
    """A tiny trained model. ``test_formats.py`` runs it too, so they share compiled programs."""
    return rcnn_jax.load(Path(record_methods.__file__).parent / "format1/methods" / method)


@pytest.fixture
def image():
    return record_methods.make_image(5, 0)


@pytest.fixture
def predict_inputs(model, image, pad_with_noise):
    """The canvas and the padded regions of ``image``, and the scale factors of its boxes."""
    canvas, factors = pad_with_noise(image, (96, 96), 0), np.float32(1)
    if model.settings.image:
        canvas, factors = model.settings.image.for_testing(image)
    regions = Regions(np.vstack([PROPOSALS, PROPOSALS + 3]) * factors, np.arange(8) < 4)
    return canvas, regions if model.needs_proposals else None, factors


def test_default_settings_are_immutable_and_consistent(method):
    spec = METHODS[method]()
    assert spec.method == method and hash(spec) == hash(METHODS[method]())
    assert (spec.crop is None) != (spec.image is None)
    assert spec.needs_proposals or spec.rpn
    assert spec.needs_masks == (spec.mask_size is not None)
    with pytest.raises(FrozenInstanceError):
        spec.refine = Refinement()
    with pytest.raises(InputError, match="no_such_field"):
        spec.replace(no_such_field=1)


@pytest.mark.parametrize("recipes", [SMALL, FROZEN], ids=["small", "frozen"])
def test_recipe_exists_and_its_settings_round_trip_through_json(method, recipes):
    spec = recipes[method].detector
    assert type(spec) is METHODS[method]
    assert decode_settings(type(spec), json.loads(json.dumps(encode_settings(spec)))) == spec


def test_test_time_options_change_no_training_cache_key(model):
    spec, arguments = model.settings, (model.backbone, {})
    refined = spec.with_refinement(Refinement(2, flip=not spec.refine.flip))
    assert refined != spec and refined.get_network_key() == spec.get_network_key()
    assert refined.get_loss_key(*arguments) == spec.get_loss_key(*arguments)


def test_init_returns_params_of_the_trained_shapes(model):
    shapes = jax.eval_shape(model.detector.init, jax.random.key(0))
    fitted_heads = {"svm", "bbox"} if model.settings.has_svm_heads else set()
    expected = {part: model.params[part] for part in model.params.keys() - fitted_heads}
    chex.assert_trees_all_equal_shapes_and_dtypes(shapes, expected)


def test_init_network_returns_all_params_except_the_heads(model):
    spec, backbone = model.settings, model.backbone
    crop_size = spec.crop.size if spec.crop else backbone.get_crop_size(spec.network.grid)
    init_network = partial(spec.init_network, backbone, key=jax.random.key(0))
    shapes = jax.eval_shape(init_network, backbone.get_param_shapes(crop_size))
    chex.assert_trees_all_equal_shapes_and_dtypes(shapes, model.network_params)
    assert model.variants and not spec.list_variants(shapes)
    assert set(model.layers.values()) <= spec.get_feature_sizes(backbone).keys()


def test_loss_returns_float32_terms_with_one_value_per_example(model):
    dataset = record_methods.make_dataset()
    proposals = [PROPOSALS] * len(dataset.records) if model.needs_proposals else None
    load_batch = make_training_batches(
        model, dataset, proposals, TrainingSettings(), WindowSettings(), None
    )
    batch, _ = load_batch(np.random.default_rng(0), BATCH_SIZE, 0)
    keys = jax.random.split(jax.random.key(0), BATCH_SIZE)
    losses = jax.eval_shape(model.detector.loss, model.params, batch, keys)
    assert {(term.shape, term.dtype.name) for term in losses.values()} == {
        ((BATCH_SIZE,), "float32")
    }
    assert "class" in losses
    assert ("mask" in losses) == model.settings.needs_masks
    assert ("objectness" in losses) == bool(model.settings.rpn)
    assert ("segmentation" in losses) == model.settings.uses_pixel_labels


def test_predict_returns_padded_detections_under_vmap(model, predict_inputs):
    batch = jax.tree.map(lambda leaf: np.stack([leaf] * BATCH_SIZE), predict_inputs[:2])
    predict = jax.vmap(partial(model.detector.predict, model.params))
    boxes, scores, labels, valid, masks = jax.eval_shape(predict, *batch)
    shape, mask_size = (BATCH_SIZE, valid.shape[1]), model.settings.mask_size
    assert valid.shape[1] <= model.settings.max_detections
    assert [(field.shape, field.dtype) for field in (boxes, scores, labels, valid)] == [
        ((*shape, 4), np.float32),
        (shape, np.float32),
        (shape, np.int32),
        (shape, bool),
    ]
    assert masks.shape == (*shape, mask_size, mask_size) if mask_size else masks is None


@pytest.mark.parametrize("method", CHUNKED_METHODS, indirect=True)
def test_chunked_inference_matches_predict(model, image, predict_inputs):
    canvas, regions, factors = predict_inputs
    detections = jax.jit(model.detector.predict)(model.params, canvas, regions).trimmed()
    expected = model(image, PROPOSALS, threshold=-math.inf)
    assert len(expected.boxes)
    tiny.assert_close(detections._replace(boxes=detections.boxes / factors), expected)
