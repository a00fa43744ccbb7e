"""Imports torchvision's ``fasterrcnn_resnet50_fpn`` and ``maskrcnn_resnet50_fpn``."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np

from rcnn_jax.detectors.components.roi_features import MapSettings
from rcnn_jax.detectors.faster import FasterSettings
from rcnn_jax.detectors.mask import PYRAMID_RPN, MaskHeadSettings, MaskSettings
from rcnn_jax.model.model import Model
from rcnn_jax.nets.importers.dispatch import import_state_dict
from rcnn_jax.nets.importers.hub import locate_weights, read_tensors, report_import_errors
from rcnn_jax.nets.importers.state_dict import (
    BATCH_NORM_EPSILON,
    EPSILON_KEY,
    Layer,
    StateDict,
    convert_conv_layer,
    convert_dense_layer,
)
from rcnn_jax.structs import Tree

SCORE_THRESHOLD = 0.5
BODY_PREFIX = "backbone.body."
PUBLISHED_HASHES = ("258fb6c6", "bf2d0c1e")
"""The hashes in the names of the two published COCO files."""
LEGACY_KEY_PATTERNS = {  # before torchvision 0.13
    r"(fpn\.\w+_blocks\.\d)\.(?=weight|bias)": r"\1.0.",
    r"(rpn\.head\.conv)\.(?=weight|bias)": r"\1.0.0.",
    r"mask_head\.mask_fcn(\d+)\.": lambda match: f"mask_head.{int(match[1]) - 1}.0.",
}
COCO_CATEGORIES = (
    "person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,fire hydrant,,"
    "stop sign,parking meter,bench,bird,cat,dog,horse,sheep,cow,elephant,bear,zebra,giraffe,,"
    "backpack,umbrella,,,handbag,tie,suitcase,frisbee,skis,snowboard,sports ball,kite,"
    "baseball bat,baseball glove,skateboard,surfboard,tennis racket,bottle,,wine glass,cup,fork,"
    "knife,spoon,bowl,banana,apple,sandwich,orange,broccoli,carrot,hot dog,pizza,donut,cake,chair,"
    "couch,potted plant,bed,,dining table,,,toilet,,tv,laptop,mouse,remote,keyboard,cell phone,"
    "microwave,oven,toaster,sink,refrigerator,,book,clock,vase,scissors,teddy bear,hair drier,"
    "toothbrush"
)
"""COCO's categories 1 to 90. Ten are unused, but still have softmax outputs."""


def load_torchvision(
    path: str | Path, *, classes: Sequence[str] | None = None, epsilon: float | None = None
) -> Model:
    """Load a state dict as a model with torchvision's default settings. Label 1 becomes label 0.

    Args:
        path: a ``.pth``, ``.pt`` or ``.safetensors`` file. No code in it runs.
        classes: the names, without the background. The default is COCO's for 91 outputs, and
            otherwise ``class 1``, ``class 2`` and so on.
        epsilon: of the batch norms, which no file records. By default 0 for the published COCO
            files and files from before torchvision 0.13, and otherwise 1e-5.

    Raises:
        InputError: if the file is unavailable, or is not one of these two detectors.
    """
    path = locate_weights(str(path))
    with report_import_errors(path):
        stored_tensors = read_tensors(path)
        tensors = {_upgrade_key(key): tensor for key, tensor in stored_tensors.items()}
        _check_layout(tensors)
        if epsilon is None:
            is_legacy = tensors.keys() != stored_tensors.keys()
            is_published = any(digits in path.name for digits in PUBLISHED_HASHES)
            is_frozen = f"{BODY_PREFIX}bn1.num_batches_tracked" not in tensors
            epsilon = 0 if is_frozen and (is_legacy or is_published) else BATCH_NORM_EPSILON
        body_keys = [key for key in tensors if key.startswith(BODY_PREFIX)]
        body = {key.removeprefix(BODY_PREFIX): tensors.pop(key) for key in body_keys}
        backbone, backbone_params = import_state_dict(body | {EPSILON_KEY: np.array(epsilon)})
        heads = _pop_heads(tensors)
        if tensors:
            raise ValueError(f"tensor {min(tensors)} is not part of Faster or Mask R-CNN")
        params = {"backbone": backbone_params, **heads}
        params = jax.tree.map(lambda leaf: np.ascontiguousarray(leaf, np.float32), params)
        names = _make_class_names(len(heads["softmax"]["bias"]) - 1) if classes is None else classes
        return Model(
            tuple(names), backbone, params, _infer_settings(heads), threshold=SCORE_THRESHOLD
        )


def _upgrade_key(key: str) -> str:
    for pattern, replacement in LEGACY_KEY_PATTERNS.items():
        key = re.sub(pattern, replacement, key)  # type: ignore[call-overload]
    return key


def _check_layout(tensors: StateDict) -> None:
    if "backbone.fpn.inner_blocks.0.1.weight" in tensors:
        raise ValueError("torchvision's v2 detectors are not supported, because their heads differ")
    required_layers = (
        f"{BODY_PREFIX}layer1.0.conv1",
        "backbone.fpn.inner_blocks.3.0",
        "roi_heads.box_head.fc6",
    )
    for layer in required_layers:
        if f"{layer}.weight" not in tensors:
            raise ValueError(
                f"layer {layer} is missing; expected torchvision's Faster or Mask R-CNN on a "
                "ResNet with a feature pyramid of four levels"
            )
    anchor_count, default_count = len(tensors["rpn.head.cls_logits.bias"]), len(PYRAMID_RPN.ratios)
    if anchor_count != default_count:
        raise ValueError(
            f"rpn.head.cls_logits has {anchor_count} anchors per cell; only the default "
            f"{default_count} are supported, because the file does not record their shapes"
        )


def _pop_heads(tensors: StateDict) -> Tree:
    """Convert all layers after the ResNet, and remove their entries from ``tensors``."""

    def pop_layer(name: str) -> Layer:
        return tensors.pop(f"{name}.weight"), tensors.pop(f"{name}.bias")

    def pop_foreground_outputs(name: str, outputs_per_class: int) -> Tree:
        weight, bias = pop_layer(name)
        return convert_dense_layer((weight[outputs_per_class:], bias[outputs_per_class:]))

    pyramid = {
        f"{name}{level}": convert_conv_layer(
            pop_layer(f"backbone.fpn.{torch_name}_blocks.{level}.0")
        )
        for name, torch_name in (("lateral", "inner"), ("output", "layer"))
        for level in range(4)
    }
    fc6, fc7 = pop_layer("roi_heads.box_head.fc6"), pop_layer("roi_heads.box_head.fc7")
    side = math.isqrt(fc6[0].shape[1] // len(pyramid["output0"]["bias"]))
    softmax = convert_dense_layer(pop_layer("roi_heads.box_predictor.cls_score"))
    heads = {
        "pyramid": pyramid,
        "rpn": {
            "conv": convert_conv_layer(pop_layer("rpn.head.conv.0.0")),
            "objectness": convert_dense_layer(pop_layer("rpn.head.cls_logits")),
            "bbox": convert_dense_layer(pop_layer("rpn.head.bbox_pred")),
        },
        "dense": {"fc6": convert_dense_layer(fc6, side), "fc7": convert_dense_layer(fc7)},
        "softmax": jax.tree.map(lambda leaf: np.roll(leaf, -1, axis=-1), softmax),
        "bbox": pop_foreground_outputs("roi_heads.box_predictor.bbox_pred", 4),
    }
    if depth := sum(
        bool(re.fullmatch(r"roi_heads\.mask_head\.\d+\.0\.bias", key)) for key in tensors
    ):
        weight, bias = pop_layer("roi_heads.mask_predictor.conv5_mask")  # transposed: inputs first
        heads["mask"] = {
            **{
                f"conv{i}": convert_conv_layer(pop_layer(f"roi_heads.mask_head.{i}.0"))
                for i in range(depth)
            },
            "upsample": {"kernel": weight.transpose(0, 2, 3, 1).reshape(len(weight), -1)},
            "bias": bias,
            "logits": pop_foreground_outputs("roi_heads.mask_predictor.mask_fcn_logits", 1),
        }
    return heads


def _infer_settings(heads: Tree) -> FasterSettings:
    channels = len(heads["rpn"]["conv"]["bias"])
    pooled_size, width = heads["dense"]["fc6"]["kernel"].shape
    network = MapSettings(
        4, channels, "legacy", math.isqrt(pooled_size // channels), dense_width=width
    )
    image = replace(MaskSettings().image, antialias=False)
    if "mask" not in heads:
        return MaskSettings(image, network).to_faster_settings()
    depth = sum(name.startswith("conv") for name in heads["mask"])
    mask = MaskHeadSettings(channels=len(heads["mask"]["bias"]), depth=depth)
    return MaskSettings(image, network, mask=mask)


def _make_class_names(count: int) -> list[str]:
    """Return COCO's names if ``count`` is 90, or else names that hold torchvision's labels."""
    coco = COCO_CATEGORIES.split(",")
    if count == len(coco):
        return [name or f"unused {label}" for label, name in enumerate(coco, 1)]
    return [f"class {label}" for label in range(1, count + 1)]
