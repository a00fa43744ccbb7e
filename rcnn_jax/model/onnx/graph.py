"""Builds an ONNX graph, with constant folding and without duplicate or unused nodes."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

OPSET = 20
"""The first operator set that has ``Gelu``."""


@dataclass(frozen=True)
class Tensor:
    """A value that is computed when the graph runs."""

    name: str


type Value = Tensor | np.ndarray
"""An array is a constant."""


class GraphBuilder:
    """Collects nodes in topological order."""

    def __init__(self) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._constants: dict[str, np.ndarray] = {}
        self._results: dict[bytes, list[Value]] = {}

    def add(self, operator: str, *inputs: Any, **attributes: Any) -> Value:
        """Call `add_node` for an operator that has one output."""
        return self.add_node(operator, inputs, 1, attributes)[0]

    def add_node(
        self, operator: str, inputs: Sequence[Any], output_count: int, attributes: Mapping[str, Any]
    ) -> list[Value]:
        """Apply an ONNX operator, and return its outputs.

        An input is a `Tensor`, or anything that NumPy converts. Python's integers become int64.
        """
        if not any(isinstance(value, Tensor) for value in inputs):
            return _evaluate_node(operator, inputs, output_count, attributes)
        node = helper.make_node(operator, [*map(self._get_name, inputs)], [], **attributes)
        if (key := node.SerializeToString()) not in self._results:
            node.name = f"{operator}_{len(self._nodes)}"
            node.output.extend(f"{node.name}_{index}" for index in range(output_count))
            self._nodes.append(node)
            self._results[key] = [*map(Tensor, node.output)]
        return self._results[key]

    def add_named_constant(self, name: str, array: np.ndarray) -> Tensor:
        """Add an initializer that is not folded, so that a runtime can override it by ``name``."""
        self._constants[name] = array
        return Tensor(name)

    def cast(self, value: Value, dtype: DTypeLike) -> Value:
        """Convert ``value`` to a NumPy ``dtype``."""
        return self.add("Cast", value, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def build(
        self,
        inputs: Sequence[onnx.ValueInfoProto],
        outputs: Sequence[tuple[onnx.ValueInfoProto, Value]],
    ) -> onnx.GraphProto:
        """Make the graph of the nodes and constants that ``outputs`` depend on."""
        nodes = self._nodes + [
            helper.make_node("Identity", [self._get_name(value)], [info.name], info.name)
            for info, value in outputs
        ]
        used_names, used_nodes = {info.name for info, _ in outputs}, []
        for node in reversed(nodes):
            if used_names.intersection(node.output):
                used_names.update(node.input)
                used_nodes.append(node)
        graph = helper.make_graph(
            used_nodes[::-1], "detector", inputs, [info for info, _ in outputs]
        )
        graph.initializer.extend(
            numpy_helper.from_array(array, name)
            for name, array in self._constants.items()
            if name in used_names
        )
        return graph

    def _get_name(self, value: Any) -> str:
        if isinstance(value, Tensor):
            return value.name
        array = np.asarray(value, order="C")
        digest = hashlib.sha256(f"{array.dtype} {array.shape}".encode())
        digest.update(array)
        self._constants.setdefault(name := f"constant_{digest.hexdigest()[:16]}", array)
        return name


def make_value_info(name: str, dtype: DTypeLike, shape: Sequence[int | str]) -> onnx.ValueInfoProto:
    """Describe a graph's input or output. A string in ``shape`` names a variable dimension."""
    element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, element_type, shape)


def make_model(graph: onnx.GraphProto, **fields: Any) -> onnx.ModelProto:
    """Wrap ``graph`` in a model of ``OPSET``, with the lowest file format version that has it."""
    opsets = [helper.make_opsetid("", OPSET)]
    return helper.make_model_gen_version(graph, opset_imports=opsets, **fields)


def _evaluate_node(
    operator: str, inputs: Sequence[Any], output_count: int, attributes: Mapping[str, Any]
) -> list[Value]:
    feeds = {f"input_{index}": np.asarray(value) for index, value in enumerate(inputs)}
    outputs = [f"output_{index}" for index in range(output_count)]
    node = helper.make_node(operator, [*feeds], outputs, **attributes)
    with np.errstate(all="ignore"):
        return [*map(np.asarray, ReferenceEvaluator(node).run(None, feeds))]
