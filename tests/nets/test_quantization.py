"""Inference in int8, against float64 arithmetic and transformers' recorded outputs."""

import jax
import numpy as np
import pytest
from scipy.special import erf

from rcnn_jax.detectors.precision import cast_params_for_inference
from rcnn_jax.kernels.instructions import HOST_INSTRUCTIONS, NumberFormat
from rcnn_jax.nets import Backbone, load_weights
from rcnn_jax.nets.attention import compute_attention, compute_quantized_attention
from rcnn_jax.nets.layers import Dense
from rcnn_jax.nets.precision import plain_operators
from rcnn_jax.nets.quantization import apply_quantized_layer, is_quantized, quantize_kernel
from rcnn_jax.training.runs import open_run
from tests.nets.test_attention import compute_reference_attention
from tests.reference.network_inputs import DINOV2_IMAGE_SHAPES, make_image

pytestmark = pytest.mark.skipif(
    NumberFormat.INT8 not in HOST_INSTRUCTIONS or jax.default_backend() != "cpu",
    reason="needs a CPU with int8 instructions",
)


@jax.jit
def apply_layer(kernel, bias, rows):
    return apply_quantized_layer({"kernel": quantize_kernel(kernel), "bias": bias}, rows)


def compute_row_errors(actual, expected):
    return np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


@pytest.mark.parametrize("seed", range(8))
def test_every_row_has_a_small_error_whatever_its_scale_and_outliers(seed):
    rng = np.random.default_rng(seed)
    rows = rng.standard_t(1 + seed, (101, 70)) * 10 ** rng.uniform(-8, 8, (101, 1))
    column_scales = 10 ** rng.uniform(-3, 3, 37)
    kernel = rng.standard_normal((70, 37))
    rows[:37] = kernel.T  # the largest sums that rows of this norm can have
    actual = apply_layer(kernel * column_scales, np.zeros(37), rows) / column_scales
    assert compute_row_errors(actual, rows @ kernel).max() < 0.025


def test_zeros_give_the_bias_and_nan_stays_in_its_row():
    rows, kernel, bias = np.ones((101, 70)), np.ones((70, 37)), np.arange(37.0)
    rows[0], rows[1, 40], kernel[:, 3] = 0, np.nan, 0
    actual = np.asarray(apply_layer(kernel, bias, rows))
    np.testing.assert_array_equal(actual[0], bias)
    assert np.isnan(actual[1]).all()
    np.testing.assert_array_equal(actual[2:, 3], 3)


def test_rows_whose_squares_underflow_do_not_overflow_the_sums():
    rows, kernel = np.logspace(-25, -15, 101)[:, None] * np.ones(70), np.ones((70, 37))
    actual = apply_layer(kernel, np.zeros(37), rows)
    np.testing.assert_allclose(actual, rows @ kernel, rtol=0.025, atol=70 * 1e-19)


def test_dense_layer_takes_any_dtype_and_leading_axes_and_checks_the_depth():
    rng = np.random.default_rng(0)
    rows, kernel = rng.integers(0, 256, (2, 3, 70), np.uint8), rng.standard_normal((70, 37))
    variables = {"params": {"kernel": quantize_kernel(kernel)}}
    assert compute_row_errors(Dense(37).apply(variables, rows), rows @ kernel).max() < 0.025
    with pytest.raises(AssertionError, match="shape"):
        Dense(37).apply(variables, np.ones((2, 200)))


def test_fused_operations_match_float64():
    rng = np.random.default_rng(0)
    rows, residual = 5 + rng.standard_normal((9, 40)), rng.standard_normal((9, 20))
    kernel, bias = rng.standard_normal((40, 20)) / 6, rng.standard_normal(20)
    norm = {"scale": rng.uniform(0.5, 2, 40), "bias": rng.standard_normal(40)}
    standard = (rows - rows.mean(axis=1, keepdims=True)) / rows.std(axis=1, keepdims=True)
    hidden = (standard * norm["scale"] + norm["bias"]) @ kernel + bias
    layer = {"kernel": quantize_kernel(kernel), "bias": bias}
    actual = apply_quantized_layer(layer, rows, norm=norm, has_gelu=True, residual=residual)
    expected = hidden * (1 + erf(hidden * 0.5**0.5)) / 2
    assert compute_row_errors(np.asarray(actual) - residual, expected).max() < 0.025


def test_gelu_is_within_its_stated_error():
    values = np.r_[np.linspace(-8, 8, 1001), -1000, 1000].astype(np.float32)
    layer = {"kernel": quantize_kernel(np.zeros((1, len(values)))), "bias": values}
    (actual,) = apply_quantized_layer(layer, np.zeros((1, 1)), has_gelu=True)
    np.testing.assert_allclose(actual, values * (1 + erf(values * 0.5**0.5)) / 2, atol=1e-4)


@pytest.mark.parametrize(("std", "mean"), [(1, 0), (3, 0), (0, 50), (0, 0)])
def test_int16_attention_matches_float64_and_ignores_masked_tokens(std, mean):
    rng = np.random.default_rng(0)
    projections = mean + std * rng.standard_normal((2, 151, 3, 2, 64), np.float32)
    key_mask = rng.random((2, 151)) < np.array([[0.7], [1]])
    projections[~key_mask] *= 1000
    expected = compute_reference_attention(projections, key_mask)[key_mask]
    actual = np.asarray(jax.jit(compute_quantized_attention)(projections, key_mask))
    assert np.isfinite(actual).all()
    assert np.abs(actual[key_mask] - expected).max() <= 0.005 * np.abs(expected).max()


@pytest.mark.parametrize("attention_fn", [compute_attention, compute_quantized_attention])
@pytest.mark.parametrize("operand_index", range(3), ids=["query", "key", "value"])
def test_attention_propagates_nan_within_its_image_and_head(attention_fn, operand_index):
    projections = np.random.default_rng(0).standard_normal((2, 151, 3, 2, 64), np.float32)
    projections[0, 70, operand_index, 1, 9] = np.nan
    key_mask = np.ones((2, 151), bool)
    is_expected_nan = np.isnan(compute_reference_attention(projections, key_mask))
    is_nan = np.isnan(jax.jit(attention_fn)(projections, key_mask))
    assert is_nan[is_expected_nan].all()
    assert is_nan.sum() == is_nan[0, :, 1].sum()


def test_default_precision_quantises_dinov2_and_stays_near_transformers(
    load_reference, make_state_dict, write_state_dict
):
    reference, shape = load_reference("transformers"), DINOV2_IMAGE_SHAPES[0]
    state_dict = make_state_dict(reference["dinov2-small/shapes"])
    backbone, params = load_weights(write_state_dict(state_dict))
    with jax.default_matmul_precision("default"):
        params = cast_params_for_inference({"backbone": params}, backbone)["backbone"]
    assert is_quantized(params["blocks"]["qkv"])
    images = backbone.normalise(make_image(*shape)[None])
    class_token, patches = jax.jit(backbone.trunk.apply)({"params": params}, images)
    actual = np.vstack([class_token, patches.reshape(-1, class_token.shape[1])])
    assert compute_row_errors(actual, reference["dinov2-small/{}x{}".format(*shape)]).max() < 0.03


def test_requested_precision_and_plain_operators_turn_int8_off():
    params = {"backbone": {"blocks": {"qkv": {"kernel": np.ones((2, 32, 32), np.float32)}}}}

    def is_int8(name="dinov2-small"):
        cast_params = cast_params_for_inference(params, Backbone(name))
        return is_quantized(cast_params["backbone"]["blocks"]["qkv"])

    with jax.default_matmul_precision("default"):
        assert is_int8()
        assert not is_int8("dinov2-large")
        with plain_operators():
            assert not is_int8()
    for precision in ("highest", "float32", "bfloat16"):
        with jax.default_matmul_precision(precision):
            assert not is_int8()


@pytest.mark.parametrize(("name", "directory_count"), [("dinov2-small", 2), ("resnet18", 1)])
def test_int8_is_in_the_keys_of_the_stages_that_use_it(name, directory_count, tmp_path):
    directories = set()
    with open_run(tmp_path) as run:
        for precision in ("default", "highest"):
            with jax.default_matmul_precision(precision):
                directories.add(run.stage("maps", (Backbone(name), 1)).directory)
    assert len(directories) == directory_count
