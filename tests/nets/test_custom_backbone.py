"""A user's Linen module, NNX module or Network works wherever a built-in backbone does."""

import subprocess
import sys
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import rcnn_jax
from rcnn_jax import InputError, Model, stages
from rcnn_jax.data import scenes
from rcnn_jax.data.canvases import ImageSettings
from rcnn_jax.detectors.components.roi_features import MapSettings
from rcnn_jax.detectors.components.skip_pooling import SkipSettings
from rcnn_jax.detectors.fast import FastSettings, SamplingSettings
from rcnn_jax.detectors.methods import METHODS
from rcnn_jax.detectors.precision import cast_params_for_inference
from rcnn_jax.detectors.rcnn import CropSettings, RCNNSettings
from rcnn_jax.nets import Backbone, FeatureLevel, Network, plain_operators
from rcnn_jax.recipes import small_recipe
from rcnn_jax.structs import Canvas, Regions
from rcnn_jax.training.cache_keys import fingerprint
from tests.nets.compare import assert_matches
from tests.nets.custom_modules import LinenNet, NNXNet
from tests.reference.network_inputs import make_crops, make_image

pytestmark = pytest.mark.usefixtures("quick_compilation")

REPOSITORY = Path(__file__).parents[2]
TRAINING = stages.TrainingSettings(steps=2, batch_size=2, learning_rate=0.01, weight_decay=0.1)
adapt_linen = partial(Backbone.from_linen, early_layers=["stem"], call_kwargs={"train": False})


@dataclass(frozen=True)
class PatchProjection(Network):
    stride: int = 16

    @property
    def levels(self):
        return (FeatureLevel(self.stride, 2),)

    def init(self, key, crop_size):
        return {"projection": {"kernel": jax.random.normal(key, (3, 2))}}

    def compute_feature_maps(self, params, images, mask_padding):
        return [images[:, :: self.stride, :: self.stride] @ params["projection"]["kernel"]]


@pytest.fixture(scope="module")
def backbones():
    return {
        "linen": adapt_linen(LinenNet()),
        "nnx": Backbone.from_nnx(NNXNet(nnx.Rngs(0))),
        "network": Backbone(PatchProjection()),
    }


@pytest.fixture(scope="module")
def dataset():
    return scenes(2, seed=5)


@pytest.fixture(scope="module")
def proposals(dataset):
    return [np.vstack([record.truth.boxes, [[0, 0, 30, 30]]]) for record in dataset.records]


def init_params(backbone):
    return jax.device_get(backbone.init(jax.random.key(0), 32))


def test_strides_and_channels_are_inferred(backbones):
    linen, module = backbones["linen"], backbones["nnx"]
    assert linen.levels == ((4, 4), (8, 4), (16, 4), (32, 4))
    assert (linen.stride, linen.multiple, linen.supports_pyramid) == (16, 32, True)
    assert module.levels == ((16, 6),)
    assert (module.stride, module.multiple, module.supports_pyramid) == (16, 16, False)
    with pytest.raises(InputError, match="pyramid"):
        MapSettings(pyramid=8, pooling="align").make_extractor(module)


def test_linen_module_keeps_its_initial_or_pretrained_variables(backbones):
    module, crops = LinenNet(), make_crops(32)
    call_kwargs = {"mask_padding": lambda maps: maps, "train": False}
    variables = jax.device_get(
        jax.jit(partial(module.init, **call_kwargs))(jax.random.key(0), np.float32(crops))
    )
    params = init_params(backbones["linen"])
    assert params.pop("frozen_state").keys() == {"batch_stats", "constants"}
    chex.assert_trees_all_close(params, variables["params"], atol=1e-6)

    variables["batch_stats"]["norm"]["mean"] = np.full(4, -1, np.float32)
    backbone = adapt_linen(module, variables)
    actual = jax.jit(backbone.apply)(init_params(backbone), crops)["pooled"]
    levels = jax.jit(partial(module.apply, **call_kwargs))(variables, backbone.normalise(crops))
    assert_matches(actual, np.mean(levels[-1], axis=(1, 2)))
    assert fingerprint(backbone) != fingerprint(backbones["linen"])


def test_nnx_module_is_copied_in_evaluation_mode():
    module, crops = NNXNet(nnx.Rngs(0)), make_crops(32)
    module.norm.mean[...] = jnp.full(4, -1.0)
    backbone = Backbone.from_nnx(module)
    assert not module.norm.use_running_average
    module.eval()
    expected = np.mean(nnx.jit(NNXNet.__call__)(module, backbone.normalise(crops)), axis=(1, 2))
    module.norm.mean[...] = jnp.zeros(4)
    assert_matches(jax.jit(backbone.apply)(init_params(backbone), crops)["pooled"], expected)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", ["linen", "nnx"])
def test_default_recipe_traces_on_a_custom_backbone(backbones, name, method):
    backbone = backbones[name]
    recipe = small_recipe(method, backbone)
    detector = recipe.detector.build(backbone, num_classes=2)
    canvas = Canvas(np.zeros((64, 64, 3), np.uint8), np.array([64, 64]))
    regions = Regions(np.zeros((4, 4), np.float32), np.ones(4, bool))
    with plain_operators():
        params = jax.eval_shape(detector.init, jax.random.key(0))
        detections = jax.eval_shape(detector.predict, params, canvas, regions)
    assert detections.boxes.shape[1:] == (4,)
    recipe.finetune.resolve_frozen(backbone, params["backbone"])


def test_skip_pooling_reads_the_last_three_levels(backbones):
    extractor = SkipSettings().make_extractor(backbones["linen"])
    assert (extractor.strides, extractor.rpn_levels) == ((8, 16, 32), {1: (16, 4)})


def test_mask_padding_makes_maps_independent_of_the_canvas(backbones):
    backbone = backbones["linen"]
    params = jax.tree.map(lambda leaf: leaf + 0.25, init_params(backbone))  # non-zero biases
    encode = jax.jit(MapSettings(pyramid=4, pooling="align").make_extractor(backbone).encode)
    images, extents = make_image(96, 96)[None], np.array([[50, 30]])
    padded, tight = (
        jax.device_get(encode({"backbone": params}, Canvas(pixels, extents)).maps)
        for pixels in (images, images[:, :64, :32])
    )
    for actual, expected in zip(padded, tight, strict=True):
        assert_matches(actual[:, : expected.shape[1], : expected.shape[2]], expected)


def test_rcnn_finetuning_changes_neither_state_nor_frozen_layers(
    backbones, dataset, proposals, tmp_path
):
    backbone = backbones["linen"]
    initial = init_params(backbone)
    model = Model.start(dataset.classes, backbone, initial, RCNNSettings(CropSettings(32, 2)))
    training = replace(TRAINING, batch_size=4, frozen=("early", "norms"))
    with stages.open_run(tmp_path, devices=jax.devices()[:1]) as run:
        trained = stages.finetune(run, model, dataset, proposals, training).params["backbone"]
    unchanged = {
        name for name in initial if fingerprint(initial[name]) == fingerprint(trained[name])
    }
    assert unchanged == {"frozen_state", "stem", "norm"}


def test_frozen_nnx_backbone_trains_on_cached_maps_saves_and_loads(
    backbones, dataset, proposals, tmp_path
):
    backbone = backbones["nnx"]
    network = MapSettings(grid=1, pooling="align", dense_width=4)
    settings = FastSettings(ImageSettings((32,), 32), network, SamplingSettings(4))
    model = Model.start(dataset.classes, backbone, init_params(backbone), settings)
    with stages.open_run(tmp_path / "run", devices=jax.devices()[:1]) as run:
        model = stages.finetune(run, model, dataset, proposals, replace(TRAINING, frozen=("all",)))
    assert len(list(tmp_path.glob("run/stages/maps-*/*.npy"))) == 4
    rcnn_jax.save(model, tmp_path / "model")
    loaded = rcnn_jax.load(tmp_path / "model", backbone=Backbone.from_nnx(NNXNet(nnx.Rngs(1))))
    chex.assert_trees_all_equal(loaded.params, model.params)
    chex.assert_trees_all_equal(loaded.params["backbone"], init_params(backbone))
    for wrong in (None, backbones["linen"], replace(backbone, mean=(0, 0, 0)), Backbone()):
        with pytest.raises(InputError, match=r"model\.json.*NNXNet"):
            rcnn_jax.load(tmp_path / "model", backbone=wrong)


def test_network_subclass_needs_only_three_members(backbones):
    backbone = backbones["network"]
    features = jax.eval_shape(backbone.apply, backbone.get_param_shapes(32), make_crops(32))
    assert jax.tree.map(np.shape, features) == {"pool5": (2, 8), "pooled": (2, 2)}
    assert backbone.get_max_activation_size(32) >= 32 * 32 * 3
    assert Backbone.from_json(backbone.to_json(), backbone) is backbone
    assert fingerprint(backbone) == fingerprint(Backbone(PatchProjection()))
    assert fingerprint(backbone) != fingerprint(Backbone(PatchProjection(8)))


def test_custom_kernels_are_not_cast_for_inference(backbones):
    params = {"backbone": init_params(backbones["linen"])}
    with plain_operators(), jax.default_matmul_precision("bfloat16"):
        cast_params = cast_params_for_inference(params, backbones["linen"])
    chex.assert_trees_all_equal_dtypes(cast_params, params)


def test_cache_key_changes_with_code_fields_and_initial_values(backbones):
    def adapt_edited_module(activation, kernel_init=nn.initializers.ones, table=(1, 2)):
        class Edited(nn.Module):
            @nn.compact
            def __call__(self, images):
                maps = nn.Conv(2, (1, 1), 8, kernel_init=kernel_init)(images)
                return activation(maps) * np.float32(table)

        return Backbone.from_linen(Edited())

    variants = [
        backbones["linen"],
        adapt_linen(LinenNet(features=6)),
        adapt_edited_module(nn.relu),
        adapt_edited_module(nn.silu),
        adapt_edited_module(nn.relu, kernel_init=nn.initializers.zeros),
        adapt_edited_module(nn.relu, table=(1, 3)),
        backbones["nnx"],
        Backbone.from_nnx(NNXNet(nnx.Rngs(1))),
        Backbone.from_nnx(NNXNet(nnx.Rngs(0), activation=jax.nn.silu)),
    ]
    assert len(set(map(fingerprint, variants))) == len(set(variants)) == len(variants)
    assert adapt_edited_module(nn.relu) == variants[2]


def test_cache_key_is_the_same_in_another_process(backbones):
    script = """
from flax import nnx
from rcnn_jax.nets import Backbone
from rcnn_jax.training.cache_keys import fingerprint
from tests.nets.custom_modules import LinenNet, NNXNet
linen = Backbone.from_linen(LinenNet(), early_layers=["stem"], call_kwargs={"train": False})
print(fingerprint([linen, Backbone.from_nnx(NNXNet(nnx.Rngs(0)))]))
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=REPOSITORY, text=True)
    assert output.strip() == fingerprint([backbones["linen"], backbones["nnx"]])


@pytest.mark.parametrize(
    ("create_backbone", "named_value"),
    [
        (lambda: Backbone.from_linen(LinenNet()), "call_kwargs"),
        (lambda: Backbone.from_linen(nn.Conv(2, (3, 3), 2, padding="VALID")), "Conv"),
        (lambda: Backbone.from_linen(nn.Sequential([jax.vmap(jnp.ravel), nn.Dense(1)])), "Sequ"),
        (lambda: Backbone.from_linen(nn.Dense(2), early_layers=["stem"]), "stem"),
        (lambda: Backbone.from_linen(nn.Dense(2), {"kernel": np.ones((3, 2))}), "params"),
        (lambda: Backbone.from_linen(LinenNet), "module"),
        (lambda: Backbone.from_nnx(LinenNet()), "module"),
        (lambda: Backbone(LinenNet()), "architecture"),
        (lambda: Backbone(PatchProjection(), width=0.5), "width"),
    ],
)
def test_unusable_module_raises_input_error(create_backbone, named_value):
    with pytest.raises(InputError, match=named_value):
        create_backbone()


def test_nnx_module_that_stays_in_training_mode_is_rejected():
    class FlaggedNet(nnx.Module):
        def __init__(self):
            self.norm = nnx.BatchNorm(3, rngs=nnx.Rngs(0))

        def __call__(self, maps, train=True):
            return self.norm(maps, use_running_average=not train)

    with pytest.raises(InputError, match="call_kwargs"):
        Backbone.from_nnx(FlaggedNet())
    assert Backbone.from_nnx(FlaggedNet(), call_kwargs={"train": False}).stride == 1
