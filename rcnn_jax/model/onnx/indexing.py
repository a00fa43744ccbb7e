"""The translations of the primitives that read at computed indices. XLA clamps these."""

import numpy as np
from jax.lax import GatherScatterMode

from rcnn_jax.model.onnx.graph import Value
from rcnn_jax.model.onnx.shapes import Equation, Shape, list_shapes
from rcnn_jax.model.onnx.shapes import SymbolicGraphBuilder as Graph


def translate_dynamic_slice(
    graph: Graph, equation: Equation, value: Value, *starts: Value
) -> Value:
    """Translate ``lax.dynamic_slice``."""
    shape, *_, sizes = list_shapes(equation)
    axes = [*range(len(shape))]
    vector = graph.add("Concat", *(graph.reshape(start, (), (1,)) for start in starts), axis=0)
    return _slice_window(
        graph, value, _clamp_starts(graph, vector, shape, sizes, axes), sizes, axes
    )


def translate_gather(graph: Graph, equation: Equation, value: Value, indices: Value) -> Value:
    """Translate ``lax.gather``, which reads one window of ``value`` for each row of ``indices``."""
    shape, (*batch_shape, _), result_shape = list_shapes(equation)
    numbers, sizes = equation.params["dimension_numbers"], equation.params["slice_sizes"]
    axes = [*numbers.start_index_map]
    indexed_axes = [*numbers.operand_batching_dims, *axes]
    if cropped_axes := [
        axis for axis, size in enumerate(shape) if axis not in indexed_axes and sizes[axis] != size
    ]:
        value = _slice_window(graph, value, np.zeros_like(cropped_axes), sizes, cropped_axes)
    starts = _clamp_starts(graph, indices, shape, sizes, axes)
    if batch_shape:
        batch_axes = numbers.start_indices_batching_dims
        columns = [graph.make_indices((*batch_shape, 1), axis) for axis in batch_axes]
        corners = graph.add("Concat", *columns, starts, axis=-1) if columns else starts
        windows, windows_shape = _gather_windows(
            graph, value, corners, batch_shape, sizes, indexed_axes
        )
    else:
        windows, windows_shape = _slice_window(graph, value, starts, sizes, axes), sizes

    window_shape = [result_shape[axis] for axis in numbers.offset_dims]
    windows = graph.reshape(windows, windows_shape, batch_shape + window_shape)
    if equation.params["mode"] == GatherScatterMode.FILL_OR_DROP:
        is_equal = graph.add("Equal", graph.cast(indices, np.int64), starts)
        is_inside = graph.add("ReduceMin", graph.cast(is_equal, np.int32), [-1], keepdims=0)
        is_inside = graph.reshape(is_inside, batch_shape, batch_shape + [1] * len(window_shape))
        filler = np.array(equation.params["fill_value"], equation.outvars[0].aval.dtype)
        windows = graph.add("Where", graph.cast(is_inside, bool), windows, filler)
    other_axes = [axis for axis in range(len(result_shape)) if axis not in numbers.offset_dims]
    return graph.transpose(windows, np.argsort([*other_axes, *numbers.offset_dims]).tolist())


def _clamp_starts(
    graph: Graph, starts: Value, shape: Shape, sizes: Shape, axes: list[int]
) -> Value:
    """Clamp ``starts [..., len(axes)]``, so that a window of ``sizes`` lies within ``shape``."""
    maxima = graph.evaluate_shape([shape[axis] - sizes[axis] for axis in axes])
    return graph.add("Min", graph.add("Max", graph.cast(starts, np.int64), 0), maxima)


def _slice_window(
    graph: Graph, value: Value, starts: Value, sizes: Shape, axes: list[int]
) -> Value:
    stops = graph.add("Add", starts, graph.evaluate_shape([sizes[axis] for axis in axes]))
    return graph.add("Slice", value, starts, stops, axes)


def _gather_windows(
    graph: Graph, value: Value, corners: Value, batch_shape: Shape, sizes: Shape, axes: list[int]
) -> tuple[Value, Shape]:
    """Gather the windows that start at ``corners [*batch_shape, len(axes)]``.

    Returns:
        The windows, and their shape: ``(*batch_shape, *sizes)``, less some axes of size 1.
    """
    wide_axes = [axis for axis in axes if sizes[axis] != 1]
    other_axes = [axis for axis in range(len(sizes)) if axis not in axes]
    rank, grid_shape = len(batch_shape), (*batch_shape, *(sizes[axis] for axis in wide_axes), 1)
    for _ in wide_axes:
        corners = graph.add("Unsqueeze", corners, [rank])
    for grid_axis, axis in enumerate(wide_axes, rank):  # GatherND needs each cell's coordinates.
        direction = np.equal(axes, axis).astype(np.int64)
        offsets = graph.add("Mul", graph.make_indices(grid_shape, grid_axis), direction)
        corners = graph.add("Add", corners, offsets)
    windows = graph.add("GatherND", graph.transpose(value, axes + other_axes), corners)
    window_axes = wide_axes + other_axes
    windows = graph.transpose(windows, [*range(rank), *(rank + np.argsort(window_axes))])
    return windows, (*batch_shape, *(sizes[axis] for axis in sorted(window_axes)))
