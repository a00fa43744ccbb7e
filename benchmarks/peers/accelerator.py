"""Worker jobs for PyTorch's side of each accelerator comparison, eager or ``torch.compile``d.

Each reports ``seconds`` and then an ``answer``. The eager jobs also report the ``reference``,
which is the same answer in float32.
"""

import itertools
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torchvision import ops

from benchmarks import caffenet_weights
from benchmarks.accelerator.sizes import Sizes
from benchmarks.peers import two_stage
from benchmarks.peers.caffenet import BATCH_SIZE, CROP_SIZE, CaffeNet
from benchmarks.peers.runtimes import DEVICE
from benchmarks.worker import Channel, time_calls

PIXEL_MEAN = np.array([122.679, 116.669, 104.007], np.float32)
MEMORY_FRACTION = 0.15
"""Bounds cuDNN's trial workspaces, because other workers share the device."""

autocast = partial(torch.autocast, DEVICE, torch.bfloat16)


def save_mask_weights(channel: Channel, image: np.ndarray, path: Path) -> None:
    """Write the seeded Mask R-CNN weights that both libraries load."""
    two_stage.save_weights("mask", image, str(path))
    channel.report(torch=torch.__version__)


@torch.no_grad()
def time_caffenet_features(
    channel: Channel, sizes: Sizes, image: np.ndarray, windows: np.ndarray, is_compiled: bool
) -> None:
    """Time warping and fc7, from an image and boxes on the host to features on the device."""
    rois = np.pad(windows, ((0, 0), (1, 0))).astype(np.float32)
    original = _make_caffenet(sizes).eval()
    network = deepcopy(original).to(dtype=torch.bfloat16, memory_format=torch.channels_last)

    def apply_network(crops: torch.Tensor) -> torch.Tensor:
        return network(crops.to(dtype=torch.bfloat16, memory_format=torch.channels_last))

    def compute_fc7(apply: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        pixels = _upload(image).permute(2, 0, 1)[None].contiguous().float()
        return torch.cat([apply(_warp(pixels, batch)) for batch in _upload(rois).split(BATCH_SIZE)])

    call = partial(compute_fc7, torch.compile(apply_network) if is_compiled else apply_network)
    fc7 = _time_calls(channel, call, sizes.calls_per_round)
    _report_answers(channel, is_compiled, fc7[:, :256], lambda: compute_fc7(original)[:, :256])


def time_caffenet_step(
    channel: Channel,
    sizes: Sizes,
    images: list[np.ndarray],
    crops: np.ndarray,
    labels: np.ndarray,
    is_compiled: bool,
) -> None:
    """Time a training step that uploads its windows and labels. Images stay on the device."""
    random, shape = np.random.default_rng(0), (sizes.steps_per_round, sizes.batch_size, 1)
    corners = random.uniform(0, 150, (*shape[:2], 2))
    columns = random.integers(len(images), size=shape), corners, corners + 200
    step_rois = itertools.cycle(np.concatenate(columns, axis=2, dtype=np.float32))
    step_labels = itertools.cycle(random.integers(21, size=shape[:2]))
    pixels = torch.from_numpy(np.stack(images)).to(DEVICE).permute(0, 3, 1, 2).contiguous().float()
    network = _make_caffenet(sizes).to(memory_format=torch.channels_last).train()
    optimizer = torch.optim.SGD(network.parameters(), 1e-5, 0.9, weight_decay=5e-4, fused=True)

    def compute_loss(
        network: CaffeNet, crops: torch.Tensor, labels: torch.Tensor, is_mixed: bool = True
    ) -> torch.Tensor:
        with autocast(enabled=is_mixed):
            fc7 = network(crops.contiguous(memory_format=torch.channels_last))
            return nn.functional.cross_entropy(network.softmax(fc7), labels)

    step_loss = torch.compile(compute_loss) if is_compiled else compute_loss

    def train_step() -> None:
        crops = _warp(pixels, _upload(next(step_rois)))
        step_loss(network, crops, _upload(next(step_labels))).backward()
        optimizer.step()
        optimizer.zero_grad()

    def compute_gradient(is_mixed: bool) -> torch.Tensor:
        initial, batch = _make_caffenet(sizes).eval(), _upload(crops).permute(0, 3, 1, 2).float()
        compute_loss(initial, batch, _upload(labels).long(), is_mixed).backward()
        return initial.conv1.weight.grad.permute(2, 3, 1, 0)

    _time_calls(channel, train_step, sizes.steps_per_round)
    if not is_compiled:  # Without dropout, the compiled side would need a second compilation.
        _report_answers(channel, False, compute_gradient(True), partial(compute_gradient, False))


@torch.no_grad()
def time_mask_inference(
    channel: Channel, sizes: Sizes, weights: Path, image: np.ndarray, is_compiled: bool
) -> None:
    """Time detection, from a uint8 image on the host to detections on the host."""
    original = _load_mask_rcnn(weights, sizes).eval()
    model = _optimize_mask_rcnn(original, (nn.Conv2d, nn.ConvTranspose2d, nn.Linear), is_compiled)

    def detect(model: nn.Module, is_mixed: bool) -> dict[str, np.ndarray]:
        with autocast(enabled=is_mixed):
            (detections,) = model([_upload(image).permute(2, 0, 1) / 255])
        return {name: _download(tensor) for name, tensor in detections.items()}

    detections = _time_calls(channel, partial(detect, model, True), 1)
    _report_answers(channel, is_compiled, detections, partial(detect, original, False))


def time_mask_step(
    channel: Channel,
    sizes: Sizes,
    weights: Path,
    images: list[np.ndarray],
    targets: list[dict[str, np.ndarray]],
    is_compiled: bool,
) -> None:
    """Time SGD at a learning rate of zero, so that every step has the same work."""
    original = _load_mask_rcnn(weights, sizes).train()
    model = _optimize_mask_rcnn(original, (), is_compiled)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD(trainable, 0, 0.9, weight_decay=1e-4, fused=True)

    def compute_loss(model: nn.Module, is_mixed: bool) -> torch.Tensor:
        pixels = [_upload(image).permute(2, 0, 1) / 255 for image in images]
        truths = [{name: _upload(array) for name, array in target.items()} for target in targets]
        with autocast(enabled=is_mixed):
            return sum(model(pixels, truths).values())

    def train_step() -> torch.Tensor:
        loss = compute_loss(model, True)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    loss = _time_calls(channel, train_step, sizes.calls_per_round)
    with torch.no_grad():
        _report_answers(channel, is_compiled, loss, partial(compute_loss, original, False))


def time_roi_align(
    channel: Channel,
    sizes: Sizes,
    feature_map: np.ndarray,
    boxes: np.ndarray,
    gradient: bool,
    is_compiled: bool,
) -> None:
    """Time RoIAlign in float32, with its gradient if ``gradient`` is set."""
    features = _upload(feature_map).permute(2, 0, 1)[None].contiguous().requires_grad_(gradient)
    rois = _upload(np.pad(boxes, ((0, 0), (1, 0))))

    def pool_rois() -> torch.Tensor:
        pooled = ops.roi_align(features, rois, 7, 1 / 16, 2)
        return torch.autograd.grad(pooled, features, pooled)[0] if gradient else pooled

    result = _time_calls(channel, pool_rois, sizes.calls_per_round)[:, :4].permute(0, 2, 3, 1)
    channel.report(reference=_download(result[0] if gradient else result))


def time_nms(
    channel: Channel,
    sizes: Sizes,
    boxes: np.ndarray,
    scores: np.ndarray,
    iou_threshold: float,
    max_outputs: int,
    is_compiled: bool,
) -> None:
    """Time one ``nms`` call per class. ``batched_nms`` does the same at these sizes."""
    classes = list(zip(_upload(boxes), _upload(scores), strict=True))

    def run_nms() -> torch.Tensor:
        return torch.cat([ops.nms(*pair, iou_threshold)[:max_outputs] for pair in classes])

    channel.report(reference=_download(_time_calls(channel, run_nms, sizes.calls_per_round)))


def _time_calls[Result](
    channel: Channel, call: Callable[[], Result], calls_per_round: int
) -> Result:
    if DEVICE == "cuda":
        torch.cuda.set_per_process_memory_fraction(MEMORY_FRACTION)
    synchronize = torch.get_device_module(DEVICE).synchronize
    result = time_calls(channel, call, lambda _: synchronize(), calls_per_round)
    torch.backends.cudnn.benchmark = False  # The remaining calls only compute answers.
    return result


def _report_answers(
    channel: Channel, is_compiled: bool, answer: Any, compute_reference: Callable[[], Any]
) -> None:
    channel.report(answer=_download(answer))
    if not is_compiled:
        channel.report(reference=_download(compute_reference()))


def _upload(array: np.ndarray) -> torch.Tensor:
    """Copy through pinned memory, which does not wait for the queued kernels."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(DEVICE, non_blocking=True) if DEVICE == "cuda" else tensor


def _download(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return (value.float() if value.is_floating_point() else value).detach().cpu().numpy()


def _warp(pixels: torch.Tensor, rois: torch.Tensor) -> torch.Tensor:
    return ops.roi_align(pixels, rois, CROP_SIZE, 1, 1, True)


def _make_caffenet(sizes: Sizes) -> CaffeNet:
    layers = caffenet_weights.make_weights(sizes.caffenet_width)
    weights = {
        f"{name}.{kind}": array for name, layer in layers.items() for kind, array in layer.items()
    }
    return CaffeNet(weights, PIXEL_MEAN).to(DEVICE)


def _load_mask_rcnn(weights: Path, sizes: Sizes) -> nn.Module:
    model = two_stage.get_model("mask")
    model.load_state_dict(torch.load(weights))
    model.transform.min_size = (sizes.short_side,)
    return model.to(DEVICE)


def _optimize_mask_rcnn(
    original: nn.Module, bfloat16_layers: tuple[type[nn.Module], ...], is_compiled: bool
) -> nn.Module:
    """Return a channels-last copy. Batch norms are cast, or they would promote to float32.

    Only the modules with static shapes are compiled: the rest has data-dependent shapes.
    """
    model = deepcopy(original).to(memory_format=torch.channels_last)
    layer_types: Any = (ops.FrozenBatchNorm2d, *bfloat16_layers)
    for module in model.modules():
        if isinstance(module, layer_types):
            module.to(torch.bfloat16)
    if is_compiled:
        model.backbone.compile()
        model.rpn.head.compile()
    return model
