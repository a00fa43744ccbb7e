"""ION's two stacked IRNNs, forward and backward, against a loop in PyTorch."""

from collections.abc import Iterator
from functools import partial

import jax
import numpy as np
from flax.traverse_util import flatten_dict

from benchmarks.harness import (
    BenchmarkContext,
    Measurement,
    compare_arrays,
    count_flops,
    make_measurement,
    time_compiled,
)
from rcnn_jax.nets import COMPILER_OPTIONS
from rcnn_jax.nets.irnn import StackedIRNN
from rcnn_jax.nets.precision import is_cpu_platform
from rcnn_jax.structs import Tree

UNITS_BY_SHAPE = {(1, 12, 16): 128, (1, 38, 50): 512, (4, 38, 50): 512}
"""The hidden units for each ``(B, H, W)``: the small recipe, the paper's, and the paper's batch."""
FLOAT32_TOLERANCE, BFLOAT16_TOLERANCE = 2e-3, 0.1
"""A state within rounding error of zero can pass the ReLU's gradient in only one library."""


def measure_irnns(context: BenchmarkContext, *, matrices: bool) -> Iterator[Measurement]:
    """Time the gradient of half the sum of squares. The check is the input kernel's gradient."""
    random = np.random.default_rng(0)
    tolerance = FLOAT32_TOLERANCE if is_cpu_platform() else BFLOAT16_TOLERANCE
    for (batch_size, height, width), units in UNITS_BY_SHAPE.items():
        module, extents = StackedIRNN(units, matrices), np.tile((height, width), (batch_size, 1))
        features = random.standard_normal((batch_size, height, width, 512), np.float32).clip(0)
        params = jax.tree.map(
            lambda leaf: 0.002 * random.standard_normal(leaf.shape, np.float32),
            jax.eval_shape(module.init, jax.random.key(0), features, extents)["params"],
        )
        compute_gradients = jax.grad(partial(_compute_loss, module), argnums=(0, 1))
        arguments = params, features, extents
        timing = time_compiled(compute_gradients, *arguments, compiler_options=COMPILER_OPTIONS)
        yield make_measurement(
            f"{batch_size} of {height} x {width} cells, {units} units",
            timing._replace(result=timing.result[0]["input"]["kernel"][0, 0]),
            context.call_peer("irnn.time_gradients", flatten_dict(params, sep="."), features),
            partial(compare_arrays, tolerance=tolerance),
            operations=count_flops(compute_gradients, *arguments),
        )


def _compute_loss(module: StackedIRNN, params: Tree, features: Tree, extents: Tree) -> jax.Array:
    outputs: Tree = module.apply({"params": params}, features, extents)
    return (outputs.astype("float32") ** 2).sum() / 2
