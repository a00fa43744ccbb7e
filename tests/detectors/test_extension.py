"""A user's detector works wherever a built-in one does."""

import math
from dataclasses import dataclass, replace
from functools import partial

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import rcnn_jax
from rcnn_jax import Detections, InputError, Model, stages
from rcnn_jax.data import scenes
from rcnn_jax.data.canvases import ImageSettings
from rcnn_jax.detectors import MapSettings, RPNSettings, SamplingSettings, SharedMapSpec
from rcnn_jax.detectors.fast import FastSettings
from rcnn_jax.detectors.faster import FasterSettings
from rcnn_jax.detectors.rcnn import CropSettings, RCNNSettings
from rcnn_jax.nets import Backbone
from rcnn_jax.recipes import SMALL, plan_training
from rcnn_jax.stages.examples import example_batches
from rcnn_jax.stages.inputs import get_network_inputs
from rcnn_jax.training.cache_keys import fingerprint
from rcnn_jax.training.loop import initial_state, train_step

pytestmark = pytest.mark.usefixtures("quick_compilation")

BACKBONE = Backbone("alexnet", 1 / 32, (128, 128, 128), (64, 64, 64), dropout=0)
IMAGE, NETWORK = ImageSettings((64,), 64), MapSettings(grid=1, pooling="align")
SAMPLING = SamplingSettings(8, background_iou=(0.0, 0.5))
BOXES = np.array([[5, 5, 90, 80], [40, 30, 120, 100]], np.float32)


@dataclass(frozen=True)
class ConstantHead(FastSettings):
    """Has none of the built-in heads' parameters."""

    logit: float = 2.0

    def init_box_head(self, key, feature_sizes, num_classes):
        return {"prior": jnp.zeros(num_classes + 1).at[0].set(self.logit)}

    def apply_box_head(self, params, features):
        logits = jnp.tile(params["prior"], (len(features["fc7"]), 1))
        return {"softmax": logits, "bbox": jnp.zeros((len(logits), 4 * (logits.shape[1] - 1)))}

    def compute_box_loss(self, deltas, rois, truth):
        return jnp.float32(7)


@dataclass(frozen=True)
class HalvedScores(ConstantHead):
    def predict_image(self, network, params, maps, regions):
        detections = super().predict_image(network, params, maps, regions)
        return detections._replace(scores=detections.scores / 2)


@dataclass(frozen=True)
class WholeImageClassifier(SharedMapSpec):
    """Inherits from no built-in detector. Its one detection is the whole image."""

    needs_proposals = False

    image: ImageSettings = IMAGE
    network: MapSettings = NETWORK

    def init_heads(self, network, key, num_classes):
        return {"classifier": jnp.zeros((network.channels, num_classes))}

    def compute_losses(self, network, params, maps, example, key):
        logits = maps.maps[0].mean((0, 1)) @ params["classifier"]
        label = example.truth.labels[0]
        return {"image": optax.softmax_cross_entropy_with_integer_labels(logits, label)}

    def predict_image(self, network, params, maps, regions):
        scores = jax.nn.softmax(maps.maps[0].mean((0, 1)) @ params["classifier"])
        box = jnp.concatenate([jnp.zeros(2), maps.extent[::-1]])
        return Detections(box[None], scores.max()[None], scores.argmax()[None], jnp.ones(1, bool))


@pytest.fixture(scope="module")
def dataset():
    return scenes(4, seed=0)


@pytest.fixture(scope="module")
def weights():
    return BACKBONE.init(jax.random.key(0), BACKBONE.get_crop_size(1))


@pytest.fixture(scope="module")
def make_model(dataset, weights):
    def make_model(spec_type):
        model = Model.start(dataset.classes, BACKBONE, weights, spec_type(IMAGE, NETWORK, SAMPLING))
        return model.with_params(**model.settings.init_box_head(None, {}, len(dataset.classes)))

    return make_model


@pytest.mark.parametrize(("spec_type", "factor"), [(ConstantHead, 1), (HalvedScores, 0.5)])
def test_model_call_uses_overridden_methods(make_model, dataset, spec_type, factor):
    detections = make_model(spec_type)(dataset.records[0].load(), BOXES, threshold=0.2)
    probability = math.exp(2) / (math.exp(2) + len(dataset.classes))
    np.testing.assert_allclose(detections.scores, [factor * probability] * 2, rtol=1e-5)
    np.testing.assert_allclose(detections.boxes, BOXES, rtol=1e-5)


def test_overridden_loss_term_is_trained_on_and_model_round_trips(make_model, dataset, tmp_path):
    model, training = make_model(ConstantHead), stages.TrainingSettings(steps=2, batch_size=1)
    with stages.open_run(tmp_path / "run", devices=jax.devices()[:1]) as run:
        trained = stages.finetune(run, model, dataset, [BOXES] * 4, training)
    assert trained.losses["box loss"] == [7, 7]
    assert not np.array_equal(trained.params["prior"], model.params["prior"])

    trained = replace(trained, settings=replace(trained.settings, logit=3.0))
    rcnn_jax.save(trained, tmp_path / "model")
    loaded = rcnn_jax.load(tmp_path / "model", method=ConstantHead)
    assert loaded.settings == trained.settings and loaded.method == "ConstantHead"
    chex.assert_trees_all_equal(loaded.params, trained.params)
    for method in (None, FastSettings, HalvedScores):
        with pytest.raises(InputError, match="ConstantHead"):
            rcnn_jax.load(tmp_path / "model", method=method)


def test_detector_without_built_in_base_trains_and_detects(dataset, weights, tmp_path):
    model = Model.start(dataset.classes, BACKBONE, weights, WholeImageClassifier())
    with stages.open_run(tmp_path, devices=jax.devices()[:1]) as run:
        model = stages.finetune(run, model, dataset, None, stages.TrainingSettings(2, 1))
        detections = stages.detect(run, model, dataset)["joint"]
    assert model.losses["image loss"][0] == pytest.approx(math.log(len(dataset.classes)), 1e-3)
    for record, image_detections in zip(dataset.records, detections, strict=True):
        np.testing.assert_allclose(image_detections.boxes, [[0, 0, record.width, record.height]])


def test_subclass_has_its_own_cache_keys(dataset, weights):
    @dataclass(frozen=True)
    class WeightedRCNN(RCNNSettings):
        weight: float = 1.0

    crop = CropSettings(BACKBONE.get_crop_size(1), 4)
    all_settings = RCNNSettings(crop), WeightedRCNN(crop), WeightedRCNN(crop, 2.0)
    models = [Model.start(dataset.classes, BACKBONE, weights, spec) for spec in all_settings]
    assert len({fingerprint(get_network_inputs(model)) for model in models}) == 3


def test_subclass_inherits_recipe_except_for_its_own_defaults(dataset):
    @dataclass(frozen=True)
    class StrictFaster(FasterSettings):
        nms_threshold: float = 0.2

    backbone = Backbone("resnet18", width=1 / 32)
    weights = jax.tree.map(
        lambda leaf: np.zeros(leaf.shape, leaf.dtype), backbone.get_param_shapes(64)
    )
    settings = plan_training(
        dataset, method=StrictFaster, backbone=(backbone, weights)
    ).model.settings
    assert type(settings) is StrictFaster and settings.nms_threshold == 0.2
    assert settings.network == SMALL["faster"].detector.network != FasterSettings().network


def test_detector_works_inside_linen_and_nnx_modules(dataset):
    rpn = RPNSettings((24,), (1,), min_side=1, train_counts=(8, 8), train_across_border=True)
    detector = FasterSettings(IMAGE, NETWORK, SAMPLING, rpn=rpn).build(BACKBONE, num_classes=5)
    batch, _ = example_batches(dataset, None, IMAGE)(np.random.default_rng(0), 1, 0)
    keys = jax.random.split(jax.random.key(1), 1)

    class LinenWrapper(nn.Module):
        @nn.compact
        def __call__(self, batch):
            return detector.loss(self.param("detector", detector.init), batch, keys)

    class NNXWrapper(nnx.Module):
        def __init__(self, params):
            self.detector = nnx.data(jax.tree.map(nnx.Param, params))

        def __call__(self, batch):
            return detector.loss(nnx.as_pure(self.detector), batch, keys)

    variables = jax.jit(LinenWrapper().init)(jax.random.key(0), batch)
    assert variables["params"].keys() == {"detector"}
    params = variables["params"]["detector"]
    expected = jax.jit(detector.loss)(params, batch, keys)
    chex.assert_trees_all_close(jax.jit(LinenWrapper().apply)(variables, batch), expected)
    chex.assert_trees_all_close(nnx.jit(NNXWrapper.__call__)(NNXWrapper(params), batch), expected)


def test_new_default_that_would_be_ignored_is_rejected():
    class WithoutDecorator(FasterSettings):
        nms_threshold: float = 0.7

    @dataclass(frozen=True)
    class WithoutAnnotation(FasterSettings):
        nms_threshold = 0.7

    for spec_type in (WithoutDecorator, WithoutAnnotation):
        with pytest.raises(InputError, match="nms_threshold"):
            spec_type()


def test_settings_that_cannot_be_stored_are_rejected(dataset, weights, tmp_path):
    class CustomMap(MapSettings):
        pass

    with pytest.raises(InputError, match="logit"):
        Model.start(dataset.classes, BACKBONE, weights, ConstantHead(IMAGE, NETWORK, logit=[1]))
    model = Model.start(dataset.classes, BACKBONE, weights, FastSettings(IMAGE, CustomMap(grid=1)))
    with pytest.raises(InputError, match="FastSettings"):
        rcnn_jax.save(model, tmp_path / "model")


@pytest.mark.parametrize(
    ("method_name", "override", "named"),
    [
        ("compute_box_loss", lambda *_: jnp.zeros(1), "'box'"),
        (
            "apply_box_head",
            lambda *_: {"softmax": jnp.zeros((8, 6)), "bbox": jnp.zeros((8, 4))},
            "bbox",
        ),
    ],
)
def test_override_of_the_wrong_shape_is_rejected(make_model, dataset, method_name, override, named):
    model, optimizer = (
        make_model(type("Invalid", (ConstantHead,), {method_name: override})),
        optax.sgd(1),
    )
    batch, _ = example_batches(dataset, [BOXES] * 4, IMAGE)(np.random.default_rng(0), 2, 0)
    step = partial(train_step, loss=model.detector.loss, optimizer=optimizer)
    with pytest.raises(InputError, match=named):
        jax.eval_shape(step, initial_state(model.params, optimizer), batch)
