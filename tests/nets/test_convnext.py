"""ConvNeXt against timm, as tests/reference/record_convnext.py recorded it."""

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec

from rcnn_jax.detectors.components.roi_features import MapSettings
from rcnn_jax.nets import load_weights, plain_operators
from rcnn_jax.nets.backbones.builtin import compute_sown_maps
from rcnn_jax.nets.depthwise import DepthwiseConv
from rcnn_jax.structs import Canvas
from rcnn_jax.training.sharding import AXIS, make_device_mesh
from tests.nets.compare import assert_matches
from tests.reference.network_inputs import make_crops, make_image

pytestmark = pytest.mark.usefixtures("quick_compilation")


@pytest.fixture
def narrow_weights(load_reference, make_state_dict, write_state_dict):
    return load_weights(write_state_dict(make_state_dict(load_reference("convnext")["shapes"])))


def assert_matches_timm(backbone, params, crop_size, reference, name):
    def compute_outputs(params, crops):
        maps = compute_sown_maps(backbone.trunk, params, backbone.normalise(crops))
        return maps, backbone.apply(params, crops)["pooled"]

    maps, pooled = jax.device_get(jax.jit(compute_outputs)(params, make_crops(crop_size)))
    assert (backbone.name, len(maps)) == ("convnext-tiny", 4)
    assert_matches(pooled, reference[f"{name}/pooled"])
    for index, level in enumerate(maps):
        assert_matches(level[0, -1], reference[f"{name}/stage{index}"])


def test_narrow_network_matches_timm(narrow_weights, load_reference):
    with plain_operators():  # compiles faster; the CPU's only other path is tested below
        assert_matches_timm(*narrow_weights, 99, load_reference("convnext"), "narrow")


def test_pretrained_weights_match_timm(real_data, load_reference):
    weights = load_weights("convnext-tiny")
    assert_matches_timm(*weights, 224, load_reference("convnext"), "pretrained")


def test_feature_pyramid_does_not_depend_on_canvas_padding(narrow_weights):
    backbone, pretrained = narrow_weights
    extractor = MapSettings(pyramid=4, channels=4, pooling="align", dense_width=2).make_extractor(
        backbone
    )
    params = {"backbone": pretrained} | jax.jit(extractor.init_extra_params)(jax.random.key(0))
    image, extent = make_image(96, 64), np.array([50, 30])
    with plain_operators():
        padded, tight = (
            jax.device_get(
                jax.jit(extractor.compute_image_maps)(params, Canvas(pixels, extent)).maps
            )
            for pixels in (image, image[:64, :32])
        )
    assert [level.shape for level in tight] == [(16, 8, 4), (8, 4, 4), (4, 2, 4), (2, 1, 4)]
    for actual, expected in zip(padded, tight, strict=True):
        assert_matches(actual[: expected.shape[0], : expected.shape[1]], expected)


@pytest.mark.parametrize("shape", [(2, 5, 9, 3), (2, 17, 9, 32), (2, 1, 2, 64)])
def test_depthwise_convolution_and_gradients_under_shard_map_match_xla(shape):
    rng = np.random.default_rng(0)
    maps, kernel, bias, cotangent = (
        rng.standard_normal(size, np.float32)
        for size in (shape, (7, 7, 1, shape[-1]), shape[-1:], shape)
    )
    mesh, rows = make_device_mesh(jax.devices("cpu")[:2]), PartitionSpec(AXIS)
    apply_sharded = jax.shard_map(
        DepthwiseConv(7).apply, mesh=mesh, in_specs=(PartitionSpec(), rows), out_specs=rows
    )

    def compute_value_and_gradients(*operands):
        value, pullback = jax.vjp(apply_sharded, *operands)
        return value, pullback(cotangent)

    operands = {"params": {"kernel": kernel, "bias": bias}}, maps
    actual = jax.jit(compute_value_and_gradients)(*operands)
    with plain_operators():
        expected = jax.jit(compute_value_and_gradients)(*operands)
    jax.tree.map(assert_matches, actual, expected)
