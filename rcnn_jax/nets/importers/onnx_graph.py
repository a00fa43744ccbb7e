"""Reads the layers of a sequential ONNX graph by node order, whatever the nodes' names."""

from typing import Any

from rcnn_jax.nets.importers.state_dict import Layer

DISTINCTIVE_OPERATORS = ("Conv", "MaxPool", "LRN", "Gemm")


def list_onnx_operators(graph: Any) -> list[str]:
    """List the types of the graph's nodes that distinguish architectures, in order."""
    return [node.op_type for node in graph.node if node.op_type in DISTINCTIVE_OPERATORS]


def list_onnx_layers(graph: Any, operator: str) -> list[Layer]:
    """List the weights of the graph's nodes of type ``operator``, ``Conv`` or ``Gemm``."""
    from onnx.numpy_helper import to_array

    tensors = {tensor.name: tensor for tensor in graph.initializer}

    def read_layer(node: Any) -> Layer:
        weight, bias = (to_array(tensors[name]) for name in node.input[1:])
        is_transposed = any(option.name == "transB" and option.i for option in node.attribute)
        return (weight if operator == "Conv" or is_transposed else weight.T), bias

    return [read_layer(node) for node in graph.node if node.op_type == operator]
