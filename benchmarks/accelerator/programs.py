"""The programs whose costs on an H100 are counted statically, from their arguments' shapes."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks import inputs
from benchmarks.accelerator import hlo
from benchmarks.worker import Channel
from rcnn_jax import ops
from rcnn_jax.detectors.base import Detector
from rcnn_jax.detectors.mask import MaskSettings, mask_rcnn
from rcnn_jax.detectors.methods import METHODS
from rcnn_jax.detectors.precision import cast_params_for_inference
from rcnn_jax.detectors.rcnn import RCNNSettings, compute_crop_features, rcnn
from rcnn_jax.model import serialization
from rcnn_jax.nets import Backbone, plain_operators
from rcnn_jax.stages import TrainingSettings
from rcnn_jax.stages.examples import example_batches
from rcnn_jax.stored_names import decode_settings
from rcnn_jax.structs import Canvas, Tree
from rcnn_jax.training.loop import initial_state, train_step
from rcnn_jax.training.optimizers import make_optimizer

CLASS_COUNT = 20
EXTENT = np.zeros(2, np.int32)


class Program(NamedTuple):
    """A function to compile, with arguments of the right shapes and dtypes."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    donate_argnums: tuple[int, ...] = ()


def count_program_costs(channel: Channel, name: str) -> None:
    """Compile ``PROGRAMS[name]`` in bfloat16, and report the fields of its ``ProgramCost``."""
    with plain_operators(), jax.default_matmul_precision("bfloat16"):
        function, arguments, donate_argnums = PROGRAMS[name]()
        text = hlo.compile_for_h100(function, *arguments, donate_argnums=donate_argnums)
    channel.report(**hlo.count_costs(text)._asdict())


def _make_caffenet_features() -> Program:
    def compute_fc7(params: Tree, canvas: Canvas, boxes: jax.Array) -> jax.Array:
        return compute_crop_features(Backbone(), RCNNSettings().crop, params, canvas, boxes)["fc7"]

    params = jax.eval_shape(cast_params_for_inference, _get_param_shapes(_make_rcnn()))
    canvas = Canvas(np.zeros((512, 512, 3), np.uint8), EXTENT)
    return Program(compute_fc7, (params, canvas, np.zeros((512, 4), np.float32)))


def _make_caffenet_step() -> Program:
    batch = np.zeros((128, 227, 227, 3), np.uint8), np.zeros(128, np.int32)
    return _make_step(_make_rcnn(), batch)


def _make_packaged_inference() -> Program:
    """Build the detector from its saved settings, without downloading the backbone's weights."""
    description = json.loads((serialization.PACKAGED / serialization.METADATA_FILE).read_text())
    settings = decode_settings(METHODS[description["method"]], description["settings"])
    backbone = Backbone.from_json(description["backbone"])
    return _make_inference(settings.build(backbone, num_classes=CLASS_COUNT), settings)


def _make_mask_step() -> Program:
    batches = example_batches(inputs.make_dataset(2, 7), None, MaskSettings().image, masks=True)
    return _make_step(_make_mask_rcnn(), batches(np.random.default_rng(0), 2, 0)[0])


def _make_nms(shape: tuple[int, int], iou_threshold: float, max_outputs: int) -> Program:
    nms = jax.vmap(partial(ops.nms, iou_threshold=iou_threshold, max_outputs=max_outputs))
    return Program(nms, (np.zeros((*shape, 4), np.float32), np.zeros(shape, np.float32)))


def _make_roi_align(*, gradient: bool) -> Program:
    pool = partial(ops.roi_align, output_size=7, spatial_scale=1 / 16, aligned=False)
    differentiate = jax.grad(lambda *arguments: (pool(*arguments) ** 2).sum() / 2)
    arguments = np.zeros((38, 50, 512), np.float32), np.zeros((2000, 4), np.float32)
    return Program(differentiate if gradient else pool, arguments)


def _make_inference(detector: Detector, settings: Any) -> Program:
    params = jax.eval_shape(cast_params_for_inference, _get_param_shapes(detector))
    return Program(detector.predict, (params, settings.image.for_testing(inputs.make_image(0))[0]))


def _make_step(detector: Detector, batch: Tree) -> Program:
    """Return an SGD step with momentum on every parameter."""
    sgd = make_optimizer(TrainingSettings())
    state = jax.eval_shape(partial(initial_state, optimizer=sgd), _get_param_shapes(detector))
    return Program(partial(train_step, loss=detector.loss, optimizer=sgd), (state, batch), (0,))


def _make_rcnn() -> Detector:
    return rcnn(Backbone(), RCNNSettings(), num_classes=CLASS_COUNT)


def _make_mask_rcnn() -> Detector:
    return mask_rcnn(Backbone("resnet50"), MaskSettings(), num_classes=90)


def _get_param_shapes(detector: Detector) -> Tree:
    return jax.eval_shape(lambda: detector.init(jax.random.key(0)))


PROGRAMS: dict[str, Callable[[], Program]] = {
    "CaffeNet warp and fc7, 512 regions": _make_caffenet_features,
    "CaffeNet step, 128 crops": _make_caffenet_step,
    "Packaged detector": _make_packaged_inference,
    "Mask R-CNN inference, 800 px": lambda: _make_inference(_make_mask_rcnn(), MaskSettings()),
    "Mask R-CNN step, 2 images, nothing frozen": _make_mask_step,
    "RoIAlign forward, 2,000 boxes": partial(_make_roi_align, gradient=False),
    "RoIAlign with gradient, 2,000 boxes": partial(_make_roi_align, gradient=True),
    "NMS, 20 x 2,000 boxes to 100": partial(_make_nms, (20, 2000), 0.3, 100),
    "NMS, 12,000 boxes to 2,000": partial(_make_nms, (1, 12_000), 0.7, 2000),
}
