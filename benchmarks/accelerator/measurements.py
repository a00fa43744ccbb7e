"""Worker jobs for this library's side of each comparison.

Each reports ``seconds`` and then an ``answer``. ``peers.accelerator`` has the same functions.
"""

import math
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import rcnn_jax
from benchmarks import caffenet_weights, inputs, two_stage
from benchmarks.accelerator.sizes import Sizes
from benchmarks.hooks import observe_passes
from benchmarks.worker import MIN_ROUNDS, Channel, time_calls
from rcnn_jax import ops, stages
from rcnn_jax.data import VOC_CLASSES, Dataset
from rcnn_jax.detectors.rcnn import CropSettings
from rcnn_jax.model import Model
from rcnn_jax.nets import Backbone
from rcnn_jax.nets.precision import get_compute_dtype
from rcnn_jax.training.prefetch import get_thread_count
from rcnn_jax.training.process import prepare_process


def describe_device(channel: Channel) -> None:
    """Report the first device, the precision and the JAX version."""
    device = jax.local_devices()[0]
    channel.report(
        platform=device.platform,
        device=device.device_kind,
        precision=get_compute_dtype().name,
        jax=jax.__version__,
    )


def time_caffenet_features(
    channel: Channel, sizes: Sizes, image: np.ndarray, windows: np.ndarray
) -> None:
    """Time warping and fc7, from an image and boxes on the host to features on the device."""
    prepare_process()
    model = _make_caffenet(sizes)
    extractor, boxes = model.make_region_extractor(), inputs.remove_context(windows, CropSettings())

    def compute_fc7() -> jax.Array:
        return extractor.compute_features(extractor.upload_image(image), boxes, ["fc7"])["fc7"]

    fc7 = time_calls(channel, compute_fc7, jax.block_until_ready, sizes.calls_per_round)
    channel.report(answer=np.asarray(fc7, np.float32)[: len(boxes), :256])


def time_caffenet_step(
    channel: Channel, sizes: Sizes, images: list[np.ndarray], crops: np.ndarray, labels: np.ndarray
) -> None:
    """Time a fine-tuning step. The answer is conv1's gradient on ``crops``, without dropout."""
    prepare_process()
    model, dataset = _make_caffenet(sizes), inputs.make_dataset(len(images))
    proposals = [inputs.make_windows(seed, 2000).astype(np.float32) for seed in range(len(images))]
    settings = stages.TrainingSettings(batch_size=sizes.batch_size, learning_rate=1e-5)
    _time_finetuning(channel, model, dataset, proposals, settings, sizes.steps_per_round)

    loss = replace(model, backbone=replace(model.backbone, dropout=0)).detector.loss
    compute_gradient = jax.jit(jax.grad(lambda *arguments: loss(*arguments)["class"].mean()))
    keys = jax.random.split(jax.random.key(0), len(labels))
    gradient = compute_gradient(model.params, (crops, labels), keys)
    channel.report(answer=np.asarray(gradient["backbone"]["conv1"]["kernel"], np.float32))


def time_mask_inference(channel: Channel, sizes: Sizes, weights: Path, image: np.ndarray) -> None:
    """Time detection, from a uint8 image on the host to its detections on the host."""
    prepare_process()
    model = two_stage.set_short_side(rcnn_jax.load(weights), sizes.short_side)
    detect = partial(model, image, threshold=0)
    detections = time_calls(channel, detect, lambda _: None, 1)
    channel.report(
        answer={
            "boxes": detections.boxes,
            "labels": detections.labels + 1,
            "scores": detections.scores,
            "masks": detections.masks,
        }
    )


def time_mask_step(
    channel: Channel, sizes: Sizes, weights: Path, images: list[np.ndarray], targets: list[dict]
) -> None:
    """Time a training step. The answer is the mean loss."""
    prepare_process()
    model = two_stage.set_short_side(rcnn_jax.load(weights), sizes.short_side)
    dataset = replace(inputs.make_dataset(len(images), sizes.object_count), classes=model.classes)
    trained = _time_finetuning(
        channel, model, dataset, None, two_stage.TRAINING, sizes.calls_per_round
    )
    channel.report(answer=sum(np.mean(v) for k, v in trained.losses.items() if k != "step"))


def time_roi_align(
    channel: Channel, sizes: Sizes, feature_map: np.ndarray, boxes: np.ndarray, gradient: bool
) -> None:
    """Time RoIAlign in float32, or the gradient of half its sum of squares."""
    pool = partial(ops.roi_align, output_size=7, spatial_scale=1 / 16, aligned=False)
    differentiate = jax.grad(lambda *arguments: jnp.square(pool(*arguments)).sum() / 2)
    result = _time_function(channel, sizes, differentiate if gradient else pool, feature_map, boxes)
    channel.report(answer=np.asarray(result[..., :4]))


def time_nms(
    channel: Channel,
    sizes: Sizes,
    boxes: np.ndarray,
    scores: np.ndarray,
    iou_threshold: float,
    max_outputs: int,
) -> None:
    """Time NMS vmapped over classes. The answer is the kept indices."""
    nms = jax.vmap(partial(ops.nms, iou_threshold=iou_threshold, max_outputs=max_outputs))
    indices, valid = jax.device_get(_time_function(channel, sizes, nms, boxes, scores))
    channel.report(answer=indices[valid])


def _time_function[Result](
    channel: Channel, sizes: Sizes, function: Callable[..., Result], *arguments: np.ndarray
) -> Result:
    call = partial(jax.jit(function), *jax.device_put(arguments))
    return time_calls(channel, call, jax.block_until_ready, sizes.calls_per_round)


def _time_finetuning(
    channel: Channel,
    model: Model,
    dataset: Dataset,
    proposals: list[np.ndarray] | None,
    settings: stages.TrainingSettings,
    steps_per_round: int,
) -> Model:
    """Time rounds of steps inside ``stages.finetune``, and return the trained model.

    The loop reads each step's loss a few steps later, so its rate is the device's. One untimed
    round warms up, and further ones consume the batches prefetched while the worker waited.
    """
    timestamps: list[float] = []

    def on_item(_: str, index: int, total: int) -> None:
        round_index, remainder = divmod(index, steps_per_round)
        if remainder:
            return
        if round_index == 1:
            channel.acquire_machine()
        elif round_index >= first_timed_round:
            timestamps.append(time.perf_counter())
        if round_index == first_timed_round + MIN_ROUNDS:
            channel.release_machine()
            channel.report(seconds=statistics.median(np.diff(timestamps)) / steps_per_round)

    first_timed_round = 1 + math.ceil(2 * get_thread_count() / steps_per_round)
    # The loader still runs at its steady rate during the last timed round.
    steps = (first_timed_round + MIN_ROUNDS) * steps_per_round + 2 * get_thread_count()
    with (
        tempfile.TemporaryDirectory() as directory,
        stages.open_run(directory, save_every=math.inf) as run,
        observe_passes(on_item),
    ):
        return stages.finetune(run, model, dataset, proposals, replace(settings, steps=steps))


def _make_caffenet(sizes: Sizes) -> Model:
    layers = caffenet_weights.make_weights(sizes.caffenet_width)
    params = {"softmax": layers.pop("softmax"), "backbone": layers}
    return Model(VOC_CLASSES, Backbone(width=sizes.caffenet_width), params)
