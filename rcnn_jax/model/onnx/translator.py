"""Translates a jaxpr to ONNX nodes. Calls are inlined, and scans are unrolled."""

from collections.abc import Sequence
from itertools import dropwhile
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from rcnn_jax.model.onnx.elementwise import ELEMENTWISE_RULES
from rcnn_jax.model.onnx.graph import Value
from rcnn_jax.model.onnx.rules import RULES
from rcnn_jax.model.onnx.shapes import Shape, SymbolicGraphBuilder

_CALLED_JAXPR_PARAMS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
}
_IDENTITIES = ("copy", "device_put", "name", "optimization_barrier", "stop_gradient")


class _Operand(NamedTuple):
    """A variable's value before broadcasting, which elementwise operators do implicitly."""

    value: Value
    shape: Shape  # of ``value``; it broadcasts to the variable's shape


def translate_jaxpr(
    graph: SymbolicGraphBuilder, jaxpr: Any, inputs: Sequence[Value]
) -> list[Value]:
    """Add the nodes that compute ``jaxpr`` from ``inputs`` to ``graph``, and return its outputs.

    Raises:
        NotImplementedError: if a primitive has no translation. The message names it.
    """
    outputs = _translate_equations(graph, jaxpr, _make_operands(inputs, _open(jaxpr).invars))
    return _expand_operands(graph, outputs, _open(jaxpr).outvars)


def _open(jaxpr: Any) -> Any:
    """Return the equations and variables of a jaxpr, which may be closed over constants."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def _translate_equations(
    graph: SymbolicGraphBuilder, closed: Any, inputs: Sequence[_Operand]
) -> list[_Operand]:
    jaxpr, constants = _open(closed), [*map(np.asarray, getattr(closed, "consts", ()))]
    operands = dict(zip(jaxpr.invars, inputs, strict=True))
    operands.update(zip(jaxpr.constvars, _make_operands(constants, jaxpr.constvars), strict=True))

    def read_operand(variable: Any) -> _Operand:
        if isinstance(variable, Literal):
            aval: Any = variable.aval
            return _Operand(np.asarray(variable.val, aval.dtype), aval.shape)
        return operands[variable]

    for equation in jaxpr.eqns:
        outputs = _translate_equation(graph, equation, [*map(read_operand, equation.invars)])
        operands.update(zip(equation.outvars, outputs, strict=True))
    return [*map(read_operand, jaxpr.outvars)]


def _translate_equation(
    graph: SymbolicGraphBuilder, equation: JaxprEqn, operands: list[_Operand]
) -> list[_Operand]:
    name = equation.primitive.name
    if name in _IDENTITIES:
        return operands
    if name in _CALLED_JAXPR_PARAMS:
        return _translate_equations(graph, equation.params[_CALLED_JAXPR_PARAMS[name]], operands)
    if name == "broadcast_in_dim":
        return [_insert_axes(graph, equation, operands[0])]
    if name in ELEMENTWISE_RULES:
        value = ELEMENTWISE_RULES[name](graph, equation, *(value for value, _ in operands))
        return [_Operand(value, jnp.broadcast_shapes(*(shape for _, shape in operands)))]
    if name not in RULES and name != "scan":
        raise NotImplementedError(f"the JAX primitive {name!r}")
    rule = _unroll_scan if name == "scan" else RULES[name]
    outputs = rule(graph, equation, *_expand_operands(graph, operands, equation.invars))
    outputs = outputs if equation.primitive.multiple_results else [outputs]
    return _make_operands(outputs, equation.outvars)


def _make_operands(values: Sequence[Value], variables: Sequence[Any]) -> list[_Operand]:
    pairs = zip(values, variables, strict=True)
    return [_Operand(value, variable.aval.shape) for value, variable in pairs]


def _expand_operands(
    graph: SymbolicGraphBuilder, operands: Sequence[_Operand], variables: Sequence[Any]
) -> list[Value]:
    """Broadcast each operand to its variable's shape."""
    values = []
    for (value, shape), variable in zip(operands, variables, strict=True):
        full_shape = variable.aval.shape
        if _strip_leading_ones(shape) == _strip_leading_ones(full_shape):
            values.append(graph.reshape(value, shape, full_shape))
        else:
            values.append(graph.add("Expand", value, graph.evaluate_shape(full_shape)))
    return values


def _strip_leading_ones(shape: Shape) -> Shape:
    return tuple(dropwhile(lambda size: size == 1, shape))


def _insert_axes(graph: SymbolicGraphBuilder, equation: JaxprEqn, operand: _Operand) -> _Operand:
    """Translate ``broadcast_in_dim``. A bias stays a vector, which lets a runtime fuse it."""
    axes = equation.params["broadcast_dimensions"]
    sizes = dict(zip(axes[::-1], operand.shape[::-1], strict=False))
    shape: Shape = [sizes.get(axis, 1) for axis in range(len(equation.params["shape"]))]
    shape = _strip_leading_ones(shape) if isinstance(operand.value, np.ndarray) else tuple(shape)
    return _Operand(graph.reshape(operand.value, operand.shape, shape), shape)


def _unroll_scan(graph: SymbolicGraphBuilder, equation: JaxprEqn, *inputs: Value) -> list[Value]:
    body, length = equation.params["jaxpr"], equation.params["length"]

    def count_unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

    # The inputs are constants, carries and stacked arrays; the outputs are the last two.
    carry_count = count_unstacked(equation.outvars, _open(body).outvars)
    stop = count_unstacked(equation.invars, _open(body).invars)
    constants, carries = inputs[: stop - carry_count], [*inputs[stop - carry_count : stop]]
    rows = {}
    for index in range(length)[:: -1 if equation.params["reverse"] else 1]:
        slices = [graph.add("Gather", array, index) for array in inputs[stop:]]
        outputs = translate_jaxpr(graph, body, [*constants, *carries, *slices])
        carries = outputs[:carry_count]
        rows[index] = [graph.add("Unsqueeze", output, [0]) for output in outputs[carry_count:]]
    columns = zip(*(rows[index] for index in range(length)), strict=True)
    return carries + [graph.add("Concat", *column, axis=0) for column in columns]
