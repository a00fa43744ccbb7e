"""An RPN's proposals alone, for an image of any size."""

from collections.abc import Callable

import jax
import numpy as np
from jax.sharding import Mesh

from rcnn_jax.detectors.components.rpn import RPN
from rcnn_jax.detectors.precision import cast_params_for_inference
from rcnn_jax.detectors.spec import DetectorSpec
from rcnn_jax.errors import InputError
from rcnn_jax.nets import Backbone
from rcnn_jax.structs import Canvas, Regions, Tree
from rcnn_jax.training.sharding import jit_round_robin


def make_propose_fn(
    backbone: Backbone, settings: DetectorSpec, params: Tree, mesh: Mesh
) -> Callable[[np.ndarray], np.ndarray]:
    """Compile a function from an image to the RPN's boxes ``[N, 4]``, best first."""
    if settings.rpn is None:
        raise InputError(f"method {settings.method!r} has no RPN")
    network, image_settings = settings.make_network(backbone), settings.get_image_settings()
    rpn = RPN(network, settings.rpn)

    def propose_on_canvas(params: Tree, canvas: Canvas) -> Regions:
        return rpn.propose(
            params["rpn"], network.compute_image_maps(params, canvas), rpn.settings.test_counts
        )[0]

    cast_params = cast_params_for_inference(params, backbone)
    compiled = jit_round_robin(propose_on_canvas, cast_params, mesh)

    def propose_boxes(image: np.ndarray) -> np.ndarray:
        canvas, factors = image_settings.for_testing(image)
        boxes, valid = jax.device_get(compiled(canvas))
        return boxes[valid] / factors

    return propose_boxes
