"""The layers' bfloat16 variants against NumPy in float64, and the initialisation of heads."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from rcnn_jax.nets import plain_operators
from rcnn_jax.nets.initializers import init_module_params
from rcnn_jax.nets.layers import add_bias, relu
from rcnn_jax.nets.precision import multiply_in_float32


def test_product_of_bfloat16_rows_and_float32_kernel_has_float32_precision():
    rng = np.random.default_rng(0)
    rows, kernel = rng.normal(size=(9, 64)).astype(jnp.bfloat16), rng.normal(size=(64, 5))
    kernel = kernel.astype(np.float32)
    with jax.default_matmul_precision("bfloat16"):
        result = jax.jit(multiply_in_float32)(rows, kernel)
        gradient = jax.jit(jax.grad(lambda kernel: multiply_in_float32(rows, kernel).sum()))(kernel)
    np.testing.assert_allclose(result, rows.astype(float) @ kernel, atol=1e-5)
    np.testing.assert_allclose(gradient, rows.astype(float).T @ np.ones((9, 5)), atol=1e-5)


def test_bias_gradient_is_summed_in_float32():
    activations = np.zeros((1001, 2), jnp.bfloat16)  # bfloat16 cannot represent 1001
    gradient = jax.grad(lambda bias: add_bias(activations, bias).astype(np.float32).sum())
    assert jax.jit(gradient)(np.zeros(2, np.float32)).tolist() == [1001, 1001]


def test_accelerator_relu_has_zero_gradient_at_or_below_zero():
    with plain_operators():
        values, gradients = jax.jit(jax.vmap(jax.value_and_grad(relu)))(np.float32([-2, 0, 3]))
    assert (values.tolist(), gradients.tolist()) == ([0, 0, 3], [0, 0, 1])


def test_head_initialisation_replaces_only_kernels():
    module = nn.Sequential([nn.Dense(64, bias_init=nn.initializers.constant(-2)), nn.LayerNorm()])
    init_params = jax.jit(lambda key: init_module_params(key, module, np.zeros((1, 64)), gain=4))
    dense, norm = jax.device_get(init_params(jax.random.key(0))).values()
    assert (set(dense["bias"]), set(norm["scale"]), set(norm["bias"])) == ({-2}, {1}, {0})
    np.testing.assert_allclose(dense["kernel"].std(), 0.25, rtol=0.05)
