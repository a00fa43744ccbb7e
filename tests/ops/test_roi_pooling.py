from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, PartitionSpec

from rcnn_jax.ops import pyramid_roi_align, roi_align, roi_pool, spatial_pyramid_pool
from rcnn_jax.ops.platforms import plain_operators
from tests.ops.helpers import pool_with_gradient

POOL_FUNCTIONS = {
    "aligned": partial(roi_align, output_size=(3, 2), spatial_scale=0.25),
    "legacy": partial(
        roi_align, output_size=2, spatial_scale=0.25, sampling_ratio=3, aligned=False
    ),
    "pool": partial(roi_pool, output_size=(7, 3), spatial_scale=0.25),
}


jit_pool_with_gradient = jax.jit(pool_with_gradient, static_argnums=0)


def pad_feature_map(array, amount, value):
    return np.pad(array, ((0, amount), (0, 2 * amount), (0, 0)), constant_values=value)


def assert_close(actual, expected):
    chex.assert_trees_all_close(jax.device_get(actual), expected, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("padding", [0, 5])
@pytest.mark.parametrize("name", POOL_FUNCTIONS)
def test_values_and_gradients_match_torchvision_on_any_canvas(recorded, name, padding):
    extent = np.array(recorded.map.shape[:2]) if padding else None
    actual = jit_pool_with_gradient(
        POOL_FUNCTIONS[name], pad_feature_map(recorded.map, padding, np.nan), recorded.boxes, extent
    )
    gradient = pad_feature_map(getattr(recorded, f"{name}_gradient0"), padding, 0)
    assert_close(actual, (getattr(recorded, name), gradient))


@pytest.mark.parametrize("name", ["aligned", "pool"])
@pytest.mark.usefixtures("quick_compilation")
def test_accelerator_implementation_matches_torchvision(recorded, name):
    with plain_operators():
        actual = jax.jit(partial(pool_with_gradient, POOL_FUNCTIONS[name]))(
            recorded.map, recorded.boxes
        )
    assert_close(actual, (getattr(recorded, name), getattr(recorded, f"{name}_gradient0")))


@pytest.mark.parametrize("padding", [0, 2])
@pytest.mark.usefixtures("platform_implementation")
def test_pyramid_roi_align_matches_torchvision_on_any_canvas(recorded, padding):
    pool = partial(pyramid_roi_align, strides=(8, 16, 32), output_size=2, aligned=False)
    maps, gradients = (
        [
            pad_feature_map(getattr(recorded, f"pyramid_{name}{level}"), padding, fill)
            for level in range(3)
        ]
        for name, fill in (("map", np.nan), ("gradient", 0))
    )
    actual = jit_pool_with_gradient(
        pool, maps, recorded.pyramid_boxes, np.array([128, 192]) if padding else None
    )
    assert_close(actual, (recorded.pyramid, gradients))


@pytest.mark.usefixtures("quick_compilation")
def test_single_level_pyramid_equals_roi_align(recorded):
    pool = jax.jit(partial(pyramid_roi_align, strides=[4], output_size=(3, 2)))
    assert_close(pool([recorded.map], recorded.boxes), recorded.aligned)


@pytest.mark.usefixtures("quick_compilation", "platform_implementation")
def test_spatial_pyramid_bins_follow_level_order(recorded):
    pool = jax.jit(partial(spatial_pyramid_pool, levels=(2, 1), spatial_scale=0.25))
    expected = np.hstack([level.reshape(24, -1, 2) for level in (recorded.pool2, recorded.pool1)])
    np.testing.assert_array_equal(pool(recorded.map, recorded.boxes), expected)


@pytest.mark.parametrize("shape", [(1, 1), (8, 9), (2, 65)])
@pytest.mark.usefixtures("quick_compilation", "platform_implementation")
def test_roi_pool_takes_the_maximum_of_every_range(shape):
    features = np.random.default_rng(0).normal(size=(*shape, 1)).astype(np.float32)
    (y1, y2), (x1, x2) = (np.triu_indices(side) for side in shape)
    boxes = np.stack(np.broadcast_arrays(x1, y1[:, None], x2, y2[:, None]), -1).reshape(-1, 4)
    pooled = jax.jit(partial(roi_pool, output_size=1, spatial_scale=1))(features, boxes)
    expected = [features[y1 : y2 + 1, x1 : x2 + 1].max() for x1, y1, x2, y2 in boxes]
    np.testing.assert_array_equal(pooled.ravel(), expected)


@pytest.mark.usefixtures("quick_compilation")
def test_roi_pool_result_is_equal_with_and_without_window_table():
    features = np.random.default_rng(0).integers(3, size=(9, 40, 4)).astype(np.float32)
    box = np.float32([[-400, 0, 700, 30]])  # its bins are wider than the table's windows
    single = jit_pool_with_gradient(POOL_FUNCTIONS["pool"], features, box)
    batched = jit_pool_with_gradient(
        POOL_FUNCTIONS["pool"], features, np.vstack([box, np.full((30, 4), -99, np.float32)])
    )
    assert_close((batched[0][:1], batched[1]), jax.device_get(single))


@pytest.mark.usefixtures("quick_compilation")
def test_accelerator_roi_pool_gradient_goes_to_the_first_tied_maximum():
    rng = np.random.default_rng(0)
    features = rng.integers(60, size=(18, 21, 2)).astype(np.float32)
    canvas = pad_feature_map(features, 1, np.nan)
    boxes = np.sort(rng.integers(-5, 26, size=(40, 2, 2)), axis=1).reshape(-1, 4)
    expected, expected_gradient = np.zeros((40, 2)), np.zeros_like(canvas)
    for index, channel in np.ndindex(40, 2):
        (x1, y1), (x2, y2) = boxes[index, :2].clip(0), (boxes[index, 2:] + 1).clip(0)
        if (window := features[y1:y2, x1:x2, channel]).size:
            y, x = np.unravel_index(window.argmax(), window.shape)
            expected[index, channel] = window[y, x]
            expected_gradient[y1 + y, x1 + x, channel] += (2 * index + channel) % 5 + 1
    pool = partial(roi_pool, output_size=1, spatial_scale=1)
    with plain_operators():
        pooled, gradient = jit_pool_with_gradient(pool, canvas, boxes, np.array([18, 21]))
    np.testing.assert_array_equal(pooled[:, 0, 0], expected)
    np.testing.assert_array_equal(gradient, expected_gradient)


@pytest.mark.parametrize("pool", [roi_align, roi_pool])
@pytest.mark.usefixtures("quick_compilation")
def test_gradients_of_bfloat16_maps_are_summed_in_float32(pool):
    boxes = np.tile(np.float32([0, 0, 1, 1]), (512, 1))  # in bfloat16, 256 + 1 is 256
    pool = partial(pool, boxes=boxes, output_size=1, spatial_scale=1)
    with plain_operators():
        gradient = jax.jit(jax.grad(lambda x: pool(x).sum()))(np.ones((1, 1, 1), jnp.bfloat16))
    assert gradient.dtype == jnp.bfloat16 and gradient.item() == 512


@pytest.mark.parametrize("name", POOL_FUNCTIONS)
def test_padding_boxes_give_finite_values_and_gradients(recorded, name):
    boxes = np.resize(np.float32([np.nan, 0, np.inf, -np.inf, 1e30]), recorded.boxes.shape)
    chex.assert_tree_all_finite(
        jit_pool_with_gradient(POOL_FUNCTIONS[name], recorded.map, boxes, None)
    )


@pytest.mark.parametrize("name", ["aligned", "pool"])
@pytest.mark.usefixtures("quick_compilation", "platform_implementation")
def test_gradients_under_shard_map_and_vmap(recorded, name):
    mesh = jax.make_mesh((2,), ("batch",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
    batched_pool, sharded = (
        jax.vmap(partial(pool_with_gradient, POOL_FUNCTIONS[name])),
        PartitionSpec("batch"),
    )
    scales = np.float32([1, 2, 3, 4]).reshape(4, 1, 1, 1)
    _, gradients = jax.jit(
        jax.shard_map(batched_pool, mesh=mesh, in_specs=sharded, out_specs=sharded)
    )(scales * recorded.map, np.stack([recorded.boxes] * 4))
    assert_close(gradients, np.stack([getattr(recorded, f"{name}_gradient0")] * 4))


def test_gradient_traces_with_replicated_features_and_sharded_boxes(recorded):
    mesh = jax.make_mesh((2,), ("boxes",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
    sharded, gradient = (
        PartitionSpec("boxes"),
        jax.grad(lambda *x: POOL_FUNCTIONS["aligned"](*x).sum()),
    )
    sharded_gradient = jax.shard_map(
        gradient, mesh=mesh, in_specs=(PartitionSpec(), sharded), out_specs=PartitionSpec()
    )
    assert (
        jax.eval_shape(sharded_gradient, recorded.map, recorded.boxes).shape == recorded.map.shape
    )


@pytest.mark.parametrize("pool", [roi_align, roi_pool])
def test_gradient_of_2000_boxes_fits_in_2_gb(pool):
    pool = partial(pool, output_size=7, spatial_scale=1 / 16)
    shapes = (jax.ShapeDtypeStruct(shape, np.float32) for shape in ((38, 50, 512), (2000, 4)))
    memory = jit_pool_with_gradient.lower(pool, *shapes).compile().memory_analysis()
    assert (
        memory.argument_size_in_bytes + memory.temp_size_in_bytes + memory.output_size_in_bytes
        < 2e9
    )


def test_adaptive_sampling_ratio_raises_value_error(recorded):
    with pytest.raises(ValueError, match="sampling_ratio"):
        POOL_FUNCTIONS["aligned"](recorded.map, recorded.boxes, sampling_ratio=0)
