import json
from contextlib import nullcontext
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from rcnn_jax.errors import InputError
from rcnn_jax.nets import Backbone, PaddingMask, plain_operators
from rcnn_jax.nets.backbones.table import ARCHITECTURES
from rcnn_jax.nets.precision import get_compute_dtype
from rcnn_jax.training.optimizers import TrainingSettings, make_optimizer
from tests.nets.compare import assert_matches

pytestmark = pytest.mark.usefixtures("quick_compilation")

NARROW = Backbone(width=0.125, std=(64, 64, 64))
CROPS = np.random.default_rng(0).integers(0, 256, (4, 67, 67, 3), np.uint8)


@pytest.fixture(scope="module")
def params():
    return NARROW.init(jax.random.key(0), 67)


def test_json_round_trip_preserves_settings():
    entry = json.loads(json.dumps(NARROW.to_json()))
    assert list(entry) == ["architecture", "width", "mean", "std", "dropout"]
    assert {Backbone.from_json(entry), Backbone(**entry)} == {NARROW}


@pytest.mark.parametrize("architecture", sorted(ARCHITECTURES.keys() - {"resnet101", "resnet152"}))
def test_network_computes_the_shapes_that_it_declares(architecture):
    backbone = Backbone(architecture, width=1 / 16)
    network, crop_size, side = backbone.network, backbone.get_crop_size(2), 2 * backbone.multiple

    def compute_outputs(params, crops, images):
        return (
            network.compute_last_map(params, crops),
            backbone.apply(params, crops),
            network.compute_single_map(params, images, PaddingMask()),
            *network.compute_feature_maps(params, images, PaddingMask()),
        )

    with plain_operators():
        shapes = backbone.get_param_shapes(crop_size)
        inputs = (np.zeros((1, size, size, 3), np.float32) for size in (crop_size, side))
        last_map, features, *maps = jax.eval_shape(compute_outputs, shapes, *inputs)
    assert last_map.shape[1:3] == (2, 2)
    assert features.keys() == set(backbone.layers)
    assert set(network.early_layers) < shapes.keys()
    actual_levels = [(side / level.shape[1], level.shape[3]) for level in maps]
    assert actual_levels == [network.single_level, *network.levels]


def test_resnet_norms_resolve_to_all_parameters_but_kernels():
    backbone = Backbone("resnet18", width=1 / 16)
    shapes = backbone.get_param_shapes(32)
    expected = {path for path in flatten_dict(shapes, sep="/") if not path.endswith("kernel")}
    assert set(backbone.resolve_frozen(["norms"], shapes)) == expected
    assert backbone.resolve_frozen(["layer2", "early"], shapes) == ("layer2", "stem", "layer1")
    assert backbone.resolve_frozen(["stem", "all"], shapes) == ("all",)
    with pytest.raises(InputError, match="conv1"):
        backbone.resolve_frozen(["all", "conv1"], shapes)
    with pytest.raises(InputError, match="resolve_frozen"):
        make_optimizer(TrainingSettings(frozen=("norms",))).init({"backbone": shapes})


@pytest.mark.parametrize(
    "setting", [{"architecture": "lenet"}, {"width": 0}, {"dropout": 1}, {"std": (1, 0, 1)}]
)
def test_invalid_setting_raises_error_that_names_it(setting):
    with pytest.raises(InputError, match=next(iter(setting))):
        Backbone(**setting)


def test_caffenet_has_the_published_parameter_count():
    shapes = Backbone().get_param_shapes(227)
    assert sorted(shapes) == ["conv1", "conv2", "conv3", "conv4", "conv5", "fc6", "fc7"]
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes)) + 4097 * 1000 == 60_965_224


def test_initial_params_give_activations_of_unit_scale(params):
    features = jax.jit(NARROW.apply)(params, CROPS)
    assert set(features) == set(NARROW.layers)
    assert all(0.2 < np.std(rows) < 5 for rows in features.values())


def test_dropout_does_not_depend_on_the_batch_split(params):
    apply, keys = jax.jit(NARROW.apply), jax.random.split(jax.random.key(1), 4)
    full_batch = apply(params, CROPS, dropout_keys=keys)
    assert_matches(apply(params, CROPS[2:], dropout_keys=keys[2:])["fc7"], full_batch["fc7"][2:])
    undropped, dropped = np.asarray(apply(params, CROPS)["fc6"]), np.asarray(full_batch["fc6"])
    assert_matches(dropped[dropped > 0], 2 * undropped[dropped > 0])
    assert 0.4 < np.count_nonzero(dropped) / np.count_nonzero(undropped) < 0.6


def test_exported_plain_operators_match_cpu_kernels(params):
    features = jax.jit(lambda params: NARROW.apply(params, CROPS)["fc7"])
    with plain_operators():
        exported = jax.export.export(features)(params)
        jax.export.export(features, platforms=["cuda", "tpu"])(params)
    assert_matches(exported.call(params), features(params))


@pytest.mark.parametrize("operator_context", [nullcontext, plain_operators])
@pytest.mark.parametrize("architecture", ["caffenet", "resnet18", "dinov2-small"])
def test_bfloat16_mode_keeps_float32_interface_and_approximates_features(
    architecture, operator_context
):
    backbone = Backbone(architecture, width=0.125, std=(64, 64, 64))
    crops, shapes = CROPS[:2, :42, :42], backbone.get_param_shapes(42)
    rng = np.random.default_rng(0)
    params = jax.tree.map(lambda leaf: rng.normal(0, 0.2, leaf.shape).astype("f"), shapes)
    features = jax.jit(lambda params: backbone.apply(params, crops)["pool5"])
    with operator_context(), jax.default_matmul_precision("bfloat16"):
        gradient = jax.eval_shape(jax.grad(lambda params: features(params).sum()), params)
        lowered = features.lower(params)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(gradient)} == {"float32"}
    # The CPU's Winograd kernels use float32, and CaffeNet has no other products before pool5.
    assert "bf16" in lowered.as_text() or (architecture, operator_context) == (
        "caffenet",
        nullcontext,
    )
    actual = lowered.compile()(params)
    assert actual.dtype == np.float32
    assert_matches(actual, features(params), 0.05)


@pytest.mark.parametrize(
    ("platform", "capability", "requested", "expected"),
    [
        ("cpu", None, None, "float32"),
        ("cpu", None, "bfloat16", "bfloat16"),
        ("gpu", "7.5", None, "float32"),
        ("gpu", "gfx90a", None, "float32"),
        ("gpu", "10.0", None, "bfloat16"),
        ("gpu", "9.0", "tensorfloat32", "float32"),
        ("tpu", None, None, "bfloat16"),
        ("tpu", None, "highest", "float32"),
    ],
)
def test_bfloat16_is_the_default_only_with_hardware_support(
    monkeypatch, platform, capability, requested, expected
):
    device = SimpleNamespace(
        platform=platform, **{"compute_capability": capability} if capability else {}
    )
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    with jax.default_matmul_precision(requested):
        assert get_compute_dtype().name == expected


def test_trunk_accepts_images_of_any_shape(params):
    maps = jax.eval_shape(NARROW.trunk.apply, {"params": params}, np.zeros((1, 227, 419, 3)))
    assert maps.shape == (1, 6, 12, 32)


@pytest.mark.parametrize("size", [99, 16])
def test_wrong_crop_size_raises_error_that_names_it(params, size):
    with pytest.raises(InputError, match=str(size)):
        jax.eval_shape(NARROW.apply, params, np.zeros((1, size, size, 3)))


@pytest.mark.parametrize(
    ("architecture", "size"), [("caffenet", 39), ("alexnet", 63), ("vgg16", 32)]
)
def test_minimum_crop_size_leaves_one_cell(architecture, size):
    assert Backbone(architecture).get_param_shapes(size)["fc6"]["kernel"].shape[0] in (256, 512)
