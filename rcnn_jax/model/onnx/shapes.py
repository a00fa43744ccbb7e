"""Computes JAX's symbolic dimensions in an ONNX graph, and reshapes values to them."""

import ast
from collections.abc import Sequence
from functools import reduce
from itertools import groupby
from typing import Any

import numpy as np
from jax.export import is_symbolic_dim

from rcnn_jax.model.onnx.graph import GraphBuilder, Value

type Shape = Sequence[Any]
"""Integers and symbolic dimensions."""
type Equation = Any
"""A ``JaxprEqn`` whose variables are arrays."""

_OPERATORS = {
    ast.Add: "Add",
    ast.Sub: "Sub",
    ast.Mult: "Mul",
    "mod": "Mod",
    "min": "Min",
    "max": "Max",
}


def list_shapes(equation: Equation) -> list[Shape]:
    """List the operands' shapes, followed by the results'."""
    return [variable.aval.shape for variable in (*equation.invars, *equation.outvars)]


class SymbolicGraphBuilder(GraphBuilder):
    """A builder whose shapes may depend on dimension variables."""

    def __init__(self) -> None:
        super().__init__()
        self.dimensions: dict[str, Value] = {}
        """The int64 value ``[1]`` of each dimension variable."""

    def evaluate_shape(self, shape: Shape) -> Value:
        """Return ``shape`` as an int64 vector."""
        parts: list[Value] = []
        for is_symbolic, sizes in groupby(shape, is_symbolic_dim):
            if is_symbolic:
                # A dimension's text is its public form, which `jax.export.symbolic_shape` parses.
                trees = (ast.parse(str(size).replace("^", "**"), mode="eval") for size in sizes)
                parts += [self._evaluate_expression(tree.body) for tree in trees]
            else:
                parts.append(np.array([*sizes], np.int64))
        if len(parts) > 1:
            return self.add("Concat", *parts, axis=0)
        return parts[0] if parts else np.zeros(0, np.int64)

    def evaluate_size(self, size: Any) -> Value:
        """Return one dimension as an int64 scalar."""
        return self.reshape(self.evaluate_shape([size]), (1,), ())

    def make_indices(self, shape: Shape, axis: int) -> Value:
        """Make an int64 array of ``shape``, in which each element is its index along ``axis``."""
        indices = self.add("Range", 0, self.evaluate_size(shape[axis]), 1)
        if len(shape) == 1:
            return indices
        indices = self.add("Reshape", indices, [-1] + [1] * len(shape[axis + 1 :]))
        return self.add("Expand", indices, self.evaluate_shape(shape))

    def reshape(self, value: Value, old_shape: Shape, shape: Shape) -> Value:
        """Reshape ``value``, whose shape is ``old_shape``."""
        if tuple(old_shape) == tuple(shape):
            return value
        if sum(map(is_symbolic_dim, shape)) == 1 and 0 not in shape:  # gives a constant target
            shape = [-1 if is_symbolic_dim(size) else size for size in shape]
        options = {"allowzero": 1} if 0 in shape else {}
        return self.add("Reshape", value, self.evaluate_shape(shape), **options)

    def transpose(self, value: Value, axes: Sequence[int]) -> Value:
        """Permute the axes of ``value``."""
        axes = [*map(int, axes)]
        return value if axes == sorted(axes) else self.add("Transpose", value, perm=axes)

    def _evaluate_expression(self, expression: ast.expr) -> Value:
        evaluate = self._evaluate_expression
        match expression:
            case ast.Constant(value):
                return np.array([value], np.int64)
            case ast.Name(name):
                return self.dimensions[name]
            case ast.UnaryOp(ast.USub(), operand):
                return self.add("Neg", evaluate(operand))
            case ast.BinOp(base, ast.Pow(), ast.Constant(int(exponent))):
                return reduce(lambda *pair: self.add("Mul", *pair), [evaluate(base)] * exponent)
            case ast.BinOp(left, operator, right):
                return self.add(_OPERATORS[type(operator)], evaluate(left), evaluate(right))
            case ast.Call(ast.Name("floordiv"), arguments):  # Div would round towards zero.
                dividend, divisor = map(evaluate, arguments)
                multiple = self.add("Sub", dividend, self.add("Mod", dividend, divisor))
                return self.add("Div", multiple, divisor)
            case ast.Call(ast.Name(name), arguments):
                return self.add(_OPERATORS[name], *map(evaluate, arguments))
        raise NotImplementedError(f"the symbolic dimension {ast.unparse(expression)}")
