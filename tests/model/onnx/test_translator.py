"""The translation of JAX's primitives, against JAX itself."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rcnn_jax import ops
from rcnn_jax.detectors.components.chunking import map_needed_rows
from rcnn_jax.model.onnx.graph import Tensor, make_model, make_value_info
from rcnn_jax.model.onnx.operators import OnnxOperators
from rcnn_jax.model.onnx.runtime import Session
from rcnn_jax.model.onnx.shapes import SymbolicGraphBuilder
from rcnn_jax.model.onnx.translator import translate_jaxpr
from rcnn_jax.nets.layers import gelu
from rcnn_jax.nets.pooling import pool_regions

pytestmark = pytest.mark.usefixtures("quick_compilation")

RNG = np.random.default_rng(0)
ARRAY = RNG.normal(size=(7, 6, 4)).astype(np.float32)
KERNEL = RNG.normal(size=(3, 3, 2, 6)).astype(np.float32)
INDICES = np.array([[3, 0], [-1, 40]])


def run_in_onnx(function, array, *, is_constant=False):
    """Translate ``function`` with a symbolic first dimension, and apply it to ``array``."""
    graph, operators = SymbolicGraphBuilder(), OnnxOperators()
    length = operators.make_dimension()
    with operators.substitute():
        trace = jax.make_jaxpr(function, return_shape=True)
        jaxpr, types = trace(jax.ShapeDtypeStruct((length, *array.shape[1:]), array.dtype))
    value = array if is_constant else Tensor("array")
    graph.dimensions[str(length)] = graph.add("Shape", value, end=1)
    pairs = enumerate(
        zip(jax.tree.leaves(types), translate_jaxpr(graph, jaxpr, [value]), strict=True)
    )
    outputs = [
        (make_value_info(f"result{index}", leaf.dtype, [None] * leaf.ndim), result)
        for index, (leaf, result) in pairs
    ]
    inputs = [make_value_info("array", array.dtype, ["length", *array.shape[1:]])]
    session = Session(make_model(graph.build(inputs, outputs)).SerializeToString())
    return lambda array: [*session.run(array=array).values()]


def assert_results_match(actual, expected):
    for actual_leaf, expected_leaf in zip(actual, jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(
            actual_leaf, np.asarray(expected_leaf), rtol=1e-4, atol=1e-5, strict=True
        )


def apply_elementwise(x):
    integers = (5 * x).astype(int)
    return (
        [integers // 3, integers % -3, integers & 6, jnp.where(x > 0, x > 1, x < -1), x != x[0]],
        [x**3, x**-2, jnp.abs(x) ** 0.3, jnp.log2(jnp.abs(x)), jnp.isfinite(1 / integers)],
        [nn.gelu(x, False), nn.silu(x), nn.relu(x), jnp.clip(x, -1, x[0, 0]), jnp.sin(x)],
    )


def apply_indexing(x):
    order = x.argmax(axis=1)
    return (
        [x[::2, 1::3], x[1:, ::-1], x[-1], x[INDICES], x[:, INDICES, 1:3], x[INDICES, :, INDICES]],
        x.at[INDICES].get(mode="fill", fill_value=9),
        jnp.take_along_axis(x, order[:, None], axis=1),
        jax.vmap(lambda rows, indices: rows[indices])(x, order),
        jax.lax.dynamic_slice_in_dim(x, order[0, 0] + 3, 4, axis=1),
    )


def apply_shape_operators(x):
    length = x.shape[0]
    return (
        [x.T.reshape(4, -1), x.repeat(2, axis=0), jnp.tile(x, 2), jnp.stack([x, -x], axis=2)],
        [jnp.split(x, [1], axis=1), jnp.unstack(x, axis=2), jnp.pad(x, 1, constant_values=2)],
        [jnp.full((length, 2), x[0, 0, 0]), jnp.eye(length).ravel(), jnp.array((2 - length) // 4)],
    )


def apply_reductions(x):
    return (
        [x.mean((0, 2)), x.min(1), x.prod(2), (x > 1).any(0), (x > -1).all(2), x.cumsum(1)],
        [jnp.einsum("nab,mab->bnm", x, x), x @ x[0, 0], jax.lax.top_k(jnp.floor(x), 3)],
        jax.lax.scan(lambda total, row: (total + row * x[0, 0], total), x[:, 0], x.swapaxes(0, 1)),
        jax.lax.scan(
            lambda total, row: (total + row, total), x[:, 0], x.swapaxes(0, 1), reverse=True
        ),
    )


def apply_substitutes_under_vmap(x):
    params = {"params": {"scale": ARRAY[0, 0], "bias": ARRAY[0, 1]}}
    return jax.vmap(jax.vmap(lambda row: gelu(nn.LayerNorm().apply(params, row))))(x)


def apply_windows(x):
    axes = "NHWC", "HWIO", "NHWC"
    return (
        jax.lax.conv_general_dilated(x[None], KERNEL, (2, 1), "SAME", None, None, axes, 2),
        nn.max_pool(x[None], (3, 2), (2, 2), "SAME"),
    )


@pytest.mark.parametrize(
    "function",
    [
        apply_elementwise,
        apply_indexing,
        apply_shape_operators,
        apply_reductions,
        apply_substitutes_under_vmap,
        apply_windows,
    ],
)
def test_translation_and_constant_folding_match_jax(function):
    expected = jax.jit(function)(ARRAY)
    for is_constant in (False, True):
        assert_results_match(run_in_onnx(function, ARRAY, is_constant=is_constant)(ARRAY), expected)


def test_unsupported_primitive_is_named():
    with pytest.raises(NotImplementedError, match="sort"):
        run_in_onnx(jnp.sort, ARRAY)


def test_nms_matches_on_tied_inverted_and_invalid_boxes():
    def suppress(rows):
        rows = rows[np.arange(3)]
        return jax.vmap(
            lambda rows: ops.nms(
                rows[:, :4], rows[:, 4], iou_threshold=0.3, max_outputs=30, valid=rows[:, 5] > 0
            )
        )(rows)

    exported, reference = run_in_onnx(suppress, np.zeros((3, 24, 6), "f")), jax.jit(suppress)
    for seed in range(20):
        rows = np.random.default_rng(seed).integers(-2, 5, (3, 24, 6)).astype(np.float32)
        rows[..., 2:4] += rows[..., :2] + 1
        rows[seed % 3, :, 5] = 0
        rows[..., 5] *= seed > 0
        assert_results_match(exported(rows), reference(rows))


def test_needed_rows_are_computed_for_every_mask():
    def compute_rows(masks):
        rows = map_needed_rows(lambda rows: rows * len(rows[0]), (ARRAY[:3, 0],), masks[0], 2)
        return jnp.where(masks[0][:, None], rows, 0)

    exported = run_in_onnx(compute_rows, np.ones((1, 3), bool))
    for mask in np.array([*np.ndindex(2, 2, 2)], bool):
        assert_results_match(exported(mask[None]), 4 * ARRAY[:3, 0] * mask[:, None])


def test_roi_operators_match_at_and_beyond_the_extent():
    corners = RNG.uniform(-6, 30, (40, 2, 2)).astype(np.float32)
    boxes, extent = np.sort(corners, axis=1).reshape(-1, 4), np.array([5, 4])
    boxes[0] = 0

    def pool(features):
        options = {"spatial_scale": 0.25, "extent": extent}
        return (
            ops.roi_align(features, boxes, output_size=(2, 3), **options),
            ops.roi_align(features, boxes, output_size=2, aligned=False, **options),
            pool_regions(features, boxes, levels=(3, 1), **options),
        )

    assert_results_match(run_in_onnx(pool, ARRAY)(ARRAY), jax.jit(pool)(ARRAY))
