"""Seeded crops and weights, which the recording scripts and the tests both generate."""

import zlib

import numpy as np

DINOV2_IMAGE_SHAPES = [(70, 112), (546, 28)]  # the second upsamples the position embeddings


def make_crops(size):
    return np.random.default_rng(size).integers(0, 256, (2, size, size, 3), np.uint8)


def make_image(height, width):
    return np.random.default_rng(height).integers(0, 256, (height, width, 3), np.uint8)


def normalize_channels_first(images):
    """Convert uint8 ``[N, H, W, 3]`` to the float32 ``[N, 3, H, W]`` that ImageNet models take."""
    pixels = (images / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return pixels.astype(np.float32).transpose(0, 3, 1, 2)


def make_tensor(name, shape):
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    if len(shape) > 1:
        return rng.normal(0, np.sqrt(2 / np.prod(shape[1:])), shape).astype(np.float32)
    low, high = (0.5, 1.5) if name.endswith(("weight", "running_var")) else (-0.1, 0.2)
    return np.asarray(rng.uniform(low, high, shape), np.float32)


def make_zoo_caffenet(block=("MaxPool", "LRN")):
    """Build the ONNX zoo's CaffeNet at an eighth of the width, for BGR crops of 227 px."""
    from onnx import TensorProto, helper, numpy_helper

    nodes, tensors = [], {"flat": np.array([0, -1])}
    options = {
        "MaxPool": {"kernel_shape": [3, 3], "strides": [2, 2]},
        "LRN": {"size": 5, "alpha": 1e-4, "beta": 0.75, "bias": 1.0},
    }

    def add_node(operator, *inputs, **attributes):
        source = nodes[-1].output[0] if nodes else "data_0"
        attributes |= options.get(operator, {})
        nodes.append(
            helper.make_node(operator, [source, *inputs], [f"t{len(nodes)}"], **attributes)
        )
        return nodes[-1].output[0]

    def add_layer(operator, name, shape, **attributes):
        weights = {f"{name}_w_0": shape, f"{name}_b_0": shape[:1]}
        tensors.update({key: make_tensor(key, shape) for key, shape in weights.items()})
        add_node(operator, *weights, **attributes)
        return add_node("Relu")

    add_layer("Conv", "conv1", (12, 3, 11, 11), strides=[4, 4])
    for operator in block:
        add_node(operator)
    add_layer("Conv", "conv2", (32, 6, 5, 5), pads=[2] * 4, group=2)
    for operator in block:
        add_node(operator)
    add_layer("Conv", "conv3", (48, 32, 3, 3), pads=[1] * 4)
    add_layer("Conv", "conv4", (48, 24, 3, 3), pads=[1] * 4, group=2)
    add_layer("Conv", "conv5", (32, 24, 3, 3), pads=[1] * 4, group=2)
    outputs = [add_node("MaxPool")]
    add_node("Reshape", "flat")
    outputs.append(add_layer("Gemm", "fc6", (512, 32 * 36), transB=1))
    add_node("Dropout")
    outputs.append(add_layer("Gemm", "fc7", (512, 512), transB=1))
    add_layer("Gemm", "fc8", (10, 512), transB=1)
    graph = helper.make_graph(
        nodes,
        "caffenet",
        [helper.make_tensor_value_info("data_0", TensorProto.FLOAT, [None, 3, 227, 227])],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
        [numpy_helper.from_array(value, name) for name, value in tensors.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 12)], ir_version=7)
