from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from jax.extend.core import jaxprs_in_params

from rcnn_jax.detectors.components.roi_features import MapSettings
from rcnn_jax.detectors.precision import cast_params_for_inference
from rcnn_jax.detectors.rcnn import CropSettings, RCNNSettings
from rcnn_jax.nets import Backbone, plain_operators
from rcnn_jax.structs import Canvas, Regions
from tests.detectors import narrow

DETECTORS = narrow.DETECTORS | {
    "rcnn": (Backbone("caffenet", 1 / 16), RCNNSettings(crop=CropSettings(67, 4))),
    "faster on DINOv2": (
        Backbone("dinov2-small", 1 / 16),
        replace(
            narrow.DETECTORS["faster"][1],
            network=MapSettings(channels=8, pooling="align", grid=2, dense_width=8, neck=1),
        ),
    ),
    "mask on ConvNeXt": (Backbone("convnext-tiny", 1 / 16), narrow.DETECTORS["mask"][1]),
}
DATA_MOVEMENT_PRIMITIVES = {
    "broadcast_in_dim",
    "pad",
    "reshape",
    "split",
    "stop_gradient",
    "transpose",
}


def is_only_read_as_bfloat16(jaxpr, variable):
    """Return whether `variable` reaches only casts to bfloat16, via data movement and calls."""
    for equation in jaxpr.eqns:
        for index in (i for i, operand in enumerate(equation.invars) if operand is variable):
            if equation.params.get("new_dtype") == jnp.bfloat16:
                continue
            if equation.primitive.name in DATA_MOVEMENT_PRIMITIVES:
                uses = [(jaxpr, output) for output in equation.outvars]
            else:
                index -= len(equation.invars)
                uses = [(body, body.invars[index]) for body in jaxprs_in_params(equation.params)]
            if not uses or not all(is_only_read_as_bfloat16(*use) for use in uses):
                return False
    return True


@pytest.mark.parametrize("name", DETECTORS)
def test_exactly_the_kernels_that_inference_only_reads_as_bfloat16_are_cast(name):
    backbone, settings = DETECTORS[name]
    detector = settings.build(backbone, num_classes=2)
    side = 2 * backbone.multiple
    canvas = Canvas(np.zeros((side, side, 3), np.uint8), np.array([side, side]))
    regions = Regions(np.zeros((4, 4), np.float32), np.ones(4, bool))
    regions = None if name.startswith(("faster", "mask")) else regions
    with plain_operators(), jax.default_matmul_precision("bfloat16"):
        shapes = jax.eval_shape(detector.init, jax.random.key(0))
        shapes.pop("segmentation", None)  # inference does not read it
        params = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
        jaxpr = jax.make_jaxpr(detector.predict)(params, canvas, regions).jaxpr
        cast_params = cast_params_for_inference(params, backbone)
    variables = jax.tree.unflatten(
        jax.tree.structure(params), jaxpr.invars[: len(jax.tree.leaves(params))]
    )
    expected = {
        path
        for path, variable in flatten_dict(variables).items()
        if path[-1] == "kernel" and is_only_read_as_bfloat16(jaxpr, variable)
    }
    leaves = flatten_dict(cast_params)
    assert expected and expected == {path for path in leaves if leaves[path].dtype == jnp.bfloat16}


@pytest.mark.parametrize("make_array", [np.ones, jnp.ones])
def test_cast_keeps_the_array_type_and_is_a_no_op_in_float32(make_array):
    kernel = make_array((2, 2), np.float32)
    params = {"dense": {"fc6": {"kernel": kernel}}}

    def get_cast_kernel():
        return cast_params_for_inference(params)["dense"]["fc6"]["kernel"]

    with plain_operators(), jax.default_matmul_precision("bfloat16"):
        assert get_cast_kernel().dtype == jnp.bfloat16 and type(get_cast_kernel()) is type(kernel)
    with plain_operators(), jax.default_matmul_precision("highest"):
        assert get_cast_kernel() is kernel
    if jax.default_backend() == "cpu":
        with jax.default_matmul_precision("bfloat16"):
            assert get_cast_kernel() is kernel
