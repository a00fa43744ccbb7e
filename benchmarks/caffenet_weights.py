"""Seeded CaffeNet weights that the paper's fine-tuning settings can train. NumPy only."""

import math
from pathlib import Path

import numpy as np

LAYER_GAIN = 0.48
"""Multiplies each layer's He initialisation, so that raw pixels give fc7 an RMS below 1.

Putting the whole factor into conv1 would multiply its effective learning rate by thousands.
"""
ONNX_OPERATORS = "Conv MaxPool LRN Conv MaxPool LRN Conv Conv Conv MaxPool Gemm Gemm"


def make_weights(width: float = 1.0, class_count: int = 20) -> dict[str, dict[str, np.ndarray]]:
    """Return each layer's ``kernel`` (outputs last) and ``bias``, with a ``softmax`` head."""
    narrow, middle, wide, dense = (round(width * count) for count in (96, 256, 384, 4096))
    shapes = {
        "conv1": (11, 11, 3, narrow),
        "conv2": (5, 5, narrow // 2, middle),
        "conv3": (3, 3, middle, wide),
        "conv4": (3, 3, wide // 2, wide),
        "conv5": (3, 3, wide // 2, middle),
        "fc6": (6 * 6 * middle, dense),
        "fc7": (dense, dense),
        "softmax": (dense, class_count + 1),
    }
    random = np.random.default_rng(0)
    return {
        name: {
            "kernel": random.standard_normal(shape, np.float32)
            * (LAYER_GAIN * math.sqrt(2 / math.prod(shape[:-1]))),
            "bias": np.zeros(shape[-1], np.float32),
        }
        for name, shape in shapes.items()
    }


def write_onnx(path: Path, width: float = 1.0) -> None:
    """Write the backbone with the node order and tensors that ``load_weights`` reads."""
    import onnx

    layers, nodes, tensors = iter(make_weights(width).items()), [], []
    for index, operator in enumerate(ONNX_OPERATORS.split()):
        inputs = [f"x{index}"]
        if operator in ("Conv", "Gemm"):
            name, layer = next(layers)
            if operator == "Conv":
                layer["kernel"] = layer["kernel"].transpose(3, 2, 0, 1)
            for kind, array in layer.items():
                inputs.append(f"{name}.{kind}")
                tensors.append(onnx.numpy_helper.from_array(array, inputs[-1]))
        nodes.append(onnx.helper.make_node(operator, inputs, [f"x{index + 1}"]))
    graph = onnx.helper.make_graph(nodes, "caffenet", [], [], tensors)
    onnx.save(onnx.helper.make_model(graph), path)
