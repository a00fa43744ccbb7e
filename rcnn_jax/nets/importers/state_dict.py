"""Converts layers from PyTorch's layout, outputs first, to Flax's, outputs last."""

import re

import numpy as np

type StateDict = dict[str, np.ndarray]
"""Tensors by their dotted PyTorch names."""

type Layer = tuple[np.ndarray, np.ndarray]
"""A weight whose first axis is the outputs, and a bias."""

IMAGENET_MEAN = (123.675, 116.28, 103.53)
IMAGENET_STD = (58.395, 57.12, 57.375)
BATCH_NORM_EPSILON = 1e-5
EPSILON_KEY = "batch_norm_epsilon"
"""No file records the epsilon. A caller that knows it adds it to the state dict under this key."""


def get_layer(tensors: StateDict, name: str) -> Layer:
    """Return the weight and the bias of the layer ``name``."""
    return tensors[f"{name}.weight"], tensors[f"{name}.bias"]


def count_blocks(tensors: StateDict, prefix: str) -> int:
    """Count the numbered children of the ``nn.Sequential`` or ``nn.ModuleList`` at ``prefix``."""
    matches = (re.match(rf"{re.escape(prefix)}\.(\d+)\.", key) for key in tensors)
    return len({match[1] for match in matches if match})


def convert_conv_layer(layer: Layer) -> dict[str, np.ndarray]:
    """Convert a convolution to a ``kernel [H, W, C, D]`` and a ``bias``."""
    return {"kernel": _transpose_to_hwio(layer[0]), "bias": layer[1]}


def convert_dense_layer(layer: Layer, side: int = 1) -> dict[str, np.ndarray]:
    """Convert a dense layer whose input is a ``side`` x ``side`` map, flattened channel first."""
    weight, bias = layer
    kernel = _transpose_to_hwio(weight.reshape(len(bias), -1, side, side))
    return {"kernel": kernel.reshape(-1, len(bias)), "bias": bias}


def convert_layer_norm(tensors: StateDict, name: str) -> dict[str, np.ndarray]:
    """Convert the layer norm ``name`` to a ``scale`` and a ``bias``."""
    scale, bias = get_layer(tensors, name)
    return {"scale": scale, "bias": bias}


def fold_batch_norm(tensors: StateDict, conv: str, norm: str) -> dict[str, np.ndarray]:
    """Convert the convolution ``conv``, with the batch norm ``norm`` as its scale and bias.

    Raises:
        ValueError: if a running variance plus the epsilon is not positive.
    """
    epsilon = tensors.get(EPSILON_KEY, BATCH_NORM_EPSILON)
    variance = tensors[f"{norm}.running_var"].astype(np.float64) + epsilon
    if not (variance > 0).all():
        raise ValueError(f"{norm}.running_var must be positive; its minimum is {variance.min()}")
    scale = tensors[f"{norm}.weight"] / np.sqrt(variance)
    bias = tensors[f"{norm}.bias"] - scale * tensors[f"{norm}.running_mean"]
    return {"kernel": _transpose_to_hwio(tensors[f"{conv}.weight"]), "scale": scale, "bias": bias}


def _transpose_to_hwio(weight: np.ndarray) -> np.ndarray:
    return weight.transpose(2, 3, 1, 0)
