"""The translations of the JAX primitives that are not elementwise."""

import math
from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from jax.export import is_symbolic_dim

from rcnn_jax.model.onnx.graph import Value
from rcnn_jax.model.onnx.indexing import translate_dynamic_slice, translate_gather
from rcnn_jax.model.onnx.primitive import ONNX_NODE
from rcnn_jax.model.onnx.shapes import Equation, Shape, list_shapes
from rcnn_jax.model.onnx.shapes import SymbolicGraphBuilder as Graph


def _make_unsupported_error(equation: Equation, case: str) -> NotImplementedError:
    return NotImplementedError(f"the JAX primitive {equation.primitive.name!r} with {case}")


def _translate_onnx_node(graph: Graph, equation: Equation, *inputs: Value) -> Value:
    params = equation.params
    widened = [
        graph.cast(value, np.int64) if variable.aval.dtype == np.int32 else value
        for value, variable in zip(inputs, equation.invars, strict=True)
    ]
    output = graph.add(params["operator"], *widened, **dict(params["attributes"]))
    input_sizes = {size for shape in list_shapes(equation)[:-1] for size in shape}
    for axis, size in enumerate(params["shape"]):
        if str(size).isidentifier() and size not in input_sizes:
            graph.dimensions[str(size)] = graph.add("Shape", output, start=axis, end=axis + 1)
    return graph.cast(output, np.int32) if params["dtype"] == np.int32 else output


def _translate_dimension(graph: Graph, equation: Equation) -> Value:
    return graph.cast(graph.evaluate_size(equation.params["dim"]), equation.outvars[0].aval.dtype)


def _translate_iota(graph: Graph, equation: Equation) -> Value:
    indices = graph.make_indices(equation.params["shape"], equation.params["dimension"])
    return graph.cast(indices, equation.params["dtype"])


def _translate_reshape(graph: Graph, equation: Equation, value: Value) -> Value:
    if equation.primitive.name == "reshape" and equation.params["dimensions"]:
        value = graph.transpose(value, equation.params["dimensions"])
        return graph.add("Reshape", value, graph.evaluate_shape(list_shapes(equation)[1]))
    return graph.reshape(value, *list_shapes(equation))


def _translate_concatenate(graph: Graph, equation: Equation, *values: Value) -> Value:
    return graph.add("Concat", *values, axis=equation.params["dimension"])


def _translate_stack(graph: Graph, equation: Equation, *values: Value) -> Value:
    axis = equation.params["axis"]
    rows = [graph.add("Unsqueeze", value, [axis]) for value in values]
    return graph.add("Concat", *rows, axis=axis)


def _translate_unstack(graph: Graph, equation: Equation, value: Value) -> list[Value]:
    indices = range(len(equation.outvars))
    return [graph.add("Gather", value, index, axis=equation.params["axis"]) for index in indices]


def _translate_split(graph: Graph, equation: Equation, value: Value) -> list[Value]:
    edges = [graph.evaluate_shape([edge]) for edge in accumulate((0, *equation.params["sizes"]))]
    return [graph.add("Slice", value, *pair, [equation.params["axis"]]) for pair in pairwise(edges)]


def _translate_slice(graph: Graph, equation: Equation, value: Value) -> Value:
    params, rank = equation.params, len(list_shapes(equation)[0])
    bounds = map(graph.evaluate_shape, (params["start_indices"], params["limit_indices"]))
    steps = graph.evaluate_shape(params["strides"] or [1] * rank)
    return graph.add("Slice", value, *bounds, np.arange(rank), steps)


def _translate_reverse(graph: Graph, equation: Equation, value: Value) -> Value:
    axes = np.array(equation.params["dimensions"], np.int64)
    last, before_first = np.full_like(axes, -1), np.full_like(axes, np.iinfo(np.int64).min)
    return graph.add("Slice", value, last, before_first, axes, last)


def _translate_pad(graph: Graph, equation: Equation, value: Value, filler: Value) -> Value:
    before, after, interior = zip(*equation.params["padding_config"], strict=True)
    if any(interior):
        raise _make_unsupported_error(equation, "interior padding")
    return graph.add("Pad", value, graph.evaluate_shape(before + after), filler)


def _translate_reduction(operator: str, graph: Graph, equation: Equation, value: Value) -> Value:
    if not (axes := [*equation.params["axes"]]):
        return value
    if equation.outvars[0].aval.dtype == np.bool_:
        return graph.cast(graph.add(operator, graph.cast(value, np.int32), axes, keepdims=0), bool)
    return graph.add(operator, value, axes, keepdims=0)


def _translate_argmax(graph: Graph, equation: Equation, value: Value) -> Value:
    indices = graph.add("ArgMax", value, axis=equation.params["axes"][0], keepdims=0)
    return graph.cast(indices, equation.params["index_dtype"])


def _translate_cumsum(graph: Graph, equation: Equation, value: Value) -> Value:
    return graph.add("CumSum", value, equation.params["axis"], reverse=equation.params["reverse"])


def _translate_top_k(graph: Graph, equation: Equation, value: Value) -> list[Value]:
    inputs = value, graph.evaluate_shape([equation.params["k"]])
    values, indices = graph.add_node("TopK", inputs, 2, {"axis": equation.params["axis"]})
    return [values, graph.cast(indices, np.int32)]


def _translate_dot(graph: Graph, equation: Equation, left: Value, right: Value) -> Value:
    """Translate to one ``MatMul``. Constant weights become its second operand, as a matrix."""
    (left_summed, right_summed), (left_batch, right_batch) = equation.params["dimension_numbers"]
    left_shape, right_shape, result_shape = list_shapes(equation)
    left_free = [axis for axis in range(len(left_shape)) if axis not in left_summed + left_batch]
    right_free = [
        axis for axis in range(len(right_shape)) if axis not in right_summed + right_batch
    ]

    def make_matrices(value: Value, shape: Shape, *groups: Any) -> tuple[Value, Shape]:
        """Keep the first group of axes, and merge each of the other two into one axis."""
        axes = [axis for group in groups for axis in group]
        batch, rows, columns = ([shape[axis] for axis in group] for group in groups)
        new_shape = (*batch, math.prod(rows), math.prod(columns))
        transposed = graph.transpose(value, axes)
        return graph.reshape(transposed, batch + rows + columns, new_shape), new_shape

    left, left_shape = make_matrices(left, left_shape, left_batch, left_free, left_summed)
    right, right_shape = make_matrices(right, right_shape, right_batch, right_summed, right_free)
    product = graph.add("MatMul", left, right)
    return graph.reshape(product, (*left_shape[:-1], right_shape[-1]), result_shape)


def _translate_convolution(graph: Graph, equation: Equation, maps: Value, kernel: Value) -> Value:
    params = equation.params
    if params["batch_group_count"] > 1 or max(params["lhs_dilation"]) > 1:
        raise _make_unsupported_error(equation, "batch groups or input dilation")
    maps_axes, kernel_axes, result_axes = params["dimension_numbers"]
    before, after = zip(*params["padding"], strict=True)
    maps, padding = graph.transpose(maps, maps_axes), before + after
    if any(map(is_symbolic_dim, padding)):
        maps = graph.add("Pad", maps, graph.evaluate_shape((0, 0, *before, 0, 0, *after)))
        padding = (0,) * len(padding)
    result = graph.add(
        "Conv",
        maps,
        graph.transpose(kernel, kernel_axes),
        strides=params["window_strides"],
        pads=padding,
        dilations=params["rhs_dilation"],
        group=params["feature_group_count"],
    )
    return graph.transpose(result, np.argsort(result_axes).tolist())


def _translate_max_pool(graph: Graph, equation: Equation, maps: Value) -> Value:
    params = equation.params
    sizes, strides, padding = (
        params["window_dimensions"],
        params["window_strides"],
        params["padding"],
    )
    # ONNX pools all axes but the first two, so two axes that are not pooled go first.
    order = sorted(range(len(sizes)), key=lambda axis: sizes[axis] * strides[axis] > 1)
    dilations = *params["base_dilation"], *params["window_dilation"]
    if len(order) < 3 or max(*dilations, sizes[order[1]], strides[order[1]]) > 1:
        raise _make_unsupported_error(equation, "dilation, or without batch and channel axes")
    before, after = zip(*(padding[axis] for axis in order), strict=True)
    maps, pads = graph.transpose(maps, order), before[2:] + after[2:]
    if any(map(is_symbolic_dim, pads)):
        maps = graph.add("Pad", maps, graph.evaluate_shape(before + after), np.float32(-np.inf))
        pads = (0,) * len(pads)
    sizes, strides = ([values[axis] for axis in order[2:]] for values in (sizes, strides))
    result = graph.add("MaxPool", maps, kernel_shape=sizes, strides=strides, pads=pads)
    return graph.transpose(result, np.argsort(order).tolist())


RULES: dict[str, Callable[..., Any]] = {
    ONNX_NODE.name: _translate_onnx_node,
    "argmax": _translate_argmax,
    "concatenate": _translate_concatenate,
    "conv_general_dilated": _translate_convolution,
    "cumsum": _translate_cumsum,
    "dim_as_value": _translate_dimension,
    "dot_general": _translate_dot,
    "dynamic_slice": translate_dynamic_slice,
    "gather": translate_gather,
    "iota": _translate_iota,
    "pad": _translate_pad,
    "reduce_and": partial(_translate_reduction, "ReduceMin"),
    "reduce_max": partial(_translate_reduction, "ReduceMax"),
    "reduce_min": partial(_translate_reduction, "ReduceMin"),
    "reduce_or": partial(_translate_reduction, "ReduceMax"),
    "reduce_prod": partial(_translate_reduction, "ReduceProd"),
    "reduce_sum": partial(_translate_reduction, "ReduceSum"),
    "reduce_window_max": _translate_max_pool,
    "reshape": _translate_reshape,
    "rev": _translate_reverse,
    "slice": _translate_slice,
    "split": _translate_split,
    "squeeze": _translate_reshape,
    "stack": _translate_stack,
    "tile": lambda graph, eqn, value: graph.add("Tile", value, [*eqn.params["reps"]]),
    "top_k": _translate_top_k,
    "transpose": lambda graph, eqn, value: graph.transpose(value, eqn.params["permutation"]),
    "unstack": _translate_unstack,
}
"""By primitive name, a function from ``(graph, equation, *operands)`` to the result or results."""
