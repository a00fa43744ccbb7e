"""The translations of JAX's elementwise primitives. Their operands broadcast as in NumPy."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from rcnn_jax.model.onnx.graph import GraphBuilder, Value

_OPERATORS = {
    "abs": "Abs",
    "add": "Add",
    "add_any": "Add",
    "ceil": "Ceil",
    "cos": "Cos",
    "div": "Div",
    "eq": "Equal",
    "erf": "Erf",
    "exp": "Exp",
    "floor": "Floor",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "le": "LessOrEqual",
    "log": "Log",
    "logistic": "Sigmoid",
    "lt": "Less",
    "min": "Min",
    "neg": "Neg",
    "pow": "Pow",
    "sign": "Sign",
    "sin": "Sin",
    "sqrt": "Sqrt",
    "sub": "Sub",
    "tanh": "Tanh",
}


def _get_dtype(equation: JaxprEqn) -> np.dtype:
    """Return the dtype of the last operand."""
    variable: Any = equation.invars[-1]
    return variable.aval.dtype


def _is_scalar(value: Value, number: float) -> bool:
    return isinstance(value, np.ndarray) and value.ndim == 0 and value == number


def _apply_operator(operator: str, graph: GraphBuilder, _: JaxprEqn, *values: Value) -> Value:
    return graph.add(operator, *values)


def _apply_logic(operator: str, graph: GraphBuilder, equation: JaxprEqn, *values: Value) -> Value:
    return graph.add(
        operator if _get_dtype(equation) == np.bool_ else f"Bitwise{operator}", *values
    )


def _convert_dtype(graph: GraphBuilder, equation: JaxprEqn, value: Value) -> Value:
    dtype = equation.params["new_dtype"]
    return value if dtype == _get_dtype(equation) else graph.cast(value, dtype)


def _multiply(graph: GraphBuilder, _: JaxprEqn, left: Value, right: Value) -> Value:
    return left if _is_scalar(right, 1) else graph.add("Mul", left, right)


def _compute_maximum(graph: GraphBuilder, equation: JaxprEqn, left: Value, right: Value) -> Value:
    if _is_scalar(right, 0) and _get_dtype(equation) == np.float32:
        return graph.add("Relu", left)
    return graph.add("Max", left, right)


def _compute_power(graph: GraphBuilder, equation: JaxprEqn, value: Value) -> Value:
    if (exponent := equation.params.get("y", 2)) == 2:
        return graph.add("Mul", value, value)
    return graph.add("Pow", value, np.array(exponent, _get_dtype(equation)))


def _select(graph: GraphBuilder, equation: JaxprEqn, condition: Value, *cases: Value) -> Value:
    if equation.invars[0].aval.dtype != np.bool_:  # type: ignore[attr-defined]
        raise NotImplementedError("the JAX primitive 'select_n' with an integer selector")
    if_false, if_true = cases
    if _get_dtype(equation) != np.bool_:
        return graph.add("Where", condition, if_true, if_false)
    # ONNX Runtime has no Where of booleans.
    otherwise = graph.add("And", graph.add("Not", condition), if_false)
    return graph.add("Or", graph.add("And", condition, if_true), otherwise)


def _test_finiteness(graph: GraphBuilder, equation: JaxprEqn, value: Value) -> Value:
    return graph.add("Less", graph.add("Abs", value), np.array(np.inf, _get_dtype(equation)))


ELEMENTWISE_RULES: dict[str, Callable[..., Value]] = {
    **{name: partial(_apply_operator, operator) for name, operator in _OPERATORS.items()},
    **{name: partial(_apply_logic, name.title()) for name in ("and", "not", "or", "xor")},
    "convert_element_type": _convert_dtype,
    "erfc": lambda graph, _, value: graph.add("Sub", np.float32(1), graph.add("Erf", value)),
    "integer_pow": _compute_power,
    "is_finite": _test_finiteness,
    "log2": lambda graph, _, value: graph.add(
        "Div", graph.add("Log", value), np.log(np.float32(2))
    ),
    "max": _compute_maximum,
    "mul": _multiply,
    "ne": lambda graph, _, *values: graph.add("Not", graph.add("Equal", *values)),
    "rem": lambda graph, _, *values: graph.add("Mod", *values, fmod=1),
    "rsqrt": lambda graph, _, value: graph.add("Reciprocal", graph.add("Sqrt", value)),
    "select_n": _select,
    "square": _compute_power,
}
"""By primitive name, a function from ``(graph, equation, *operands)`` to the result."""
