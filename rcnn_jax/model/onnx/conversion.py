"""Converts a model to an ONNX graph from an image to its detections."""

import json

import jax
import numpy as np
import onnx
from jax.extend.core import InconclusiveDimensionOperation

from rcnn_jax.errors import InputError
from rcnn_jax.model.model import Model
from rcnn_jax.model.onnx.graph import Tensor, Value, make_model, make_value_info
from rcnn_jax.model.onnx.operators import OnnxOperators
from rcnn_jax.model.onnx.preprocessing import CanvasValues, add_preprocessing
from rcnn_jax.model.onnx.shapes import SymbolicGraphBuilder
from rcnn_jax.model.onnx.translator import translate_jaxpr
from rcnn_jax.structs import Canvas, Tree


def convert_model(model: Model, threshold: float) -> onnx.ModelProto:
    """Make the ONNX model that returns the detections whose score is >= ``threshold``.

    Raises:
        InputError: if custom code needs static shapes, or a primitive that has no translation.
    """
    graph, settings = SymbolicGraphBuilder(), model.settings.get_image_settings()
    canvas = add_preprocessing(graph, Tensor("image"), settings, model.backbone.multiple)
    try:
        fields, types = _add_detector(graph, model, canvas)
    except NotImplementedError as error:
        raise InputError(f"cannot export to ONNX: there is no translation of {error}") from error

    min_score = graph.add_named_constant("threshold", np.array(threshold, np.float32))
    indices = _sort_detections(graph, fields, min_score)
    fields = fields._replace(boxes=_unscale_boxes(graph, fields.boxes, canvas))
    outputs = [
        (
            make_value_info(name, field.dtype, ["detections", *field.shape[1:]]),
            graph.add("Gather", getattr(fields, name), indices),
        )
        for name, field in types._asdict().items()
        if name != "valid" and field is not None
    ]
    inputs = [make_value_info("image", np.uint8, ["height", "width", 3])]
    proto = make_model(graph.build(inputs, outputs), producer_name="rcnn-jax")
    metadata = {"classes": json.dumps(model.classes), "threshold": str(threshold)}
    onnx.helper.set_model_props(proto, metadata)
    return proto


def _add_detector(
    graph: SymbolicGraphBuilder, model: Model, canvas: CanvasValues
) -> tuple[Tree, Tree]:
    """Translate the detector's ``predict``, and return ``Detections`` of values and of types."""
    operators, multiple = OnnxOperators(), model.backbone.multiple
    height, width = operators.make_dimension(), operators.make_dimension()
    for axis, dimension in enumerate((height, width)):
        side = graph.add("Shape", canvas.pixels, start=axis, end=axis + 1)
        graph.dimensions[str(dimension)] = graph.add("Div", side, multiple)
    canvas_type = Canvas(
        jax.ShapeDtypeStruct((multiple * height, multiple * width, 3), np.float32),  # type: ignore[arg-type]
        jax.ShapeDtypeStruct((2,), np.int32),  # type: ignore[arg-type]
    )
    try:
        with operators.substitute():
            trace = jax.make_jaxpr(model.detector.predict, return_shape=True)
            jaxpr, types = trace(model.params, canvas_type)
    except (InconclusiveDimensionOperation, TypeError) as error:
        raise InputError(
            f"cannot export to ONNX: tracing with a symbolic image size failed: {error}"
        ) from error
    params = map(np.asarray, jax.tree.leaves(model.params))
    values = translate_jaxpr(graph, jaxpr, [*params, canvas.pixels, graph.cast(canvas.extent, "i")])
    return jax.tree.unflatten(jax.tree.structure(types), values), types


def _sort_detections(graph: SymbolicGraphBuilder, fields: Tree, min_score: Value) -> Value:
    """Return the indices that ``Detections.above`` selects."""
    is_kept = graph.add("And", fields.valid, graph.add("GreaterOrEqual", fields.scores, min_score))
    _, order = graph.add_node("TopK", [fields.scores, graph.add("Shape", fields.scores)], 2, {})
    return graph.add("Compress", order, graph.add("Gather", is_kept, order), axis=0)


def _unscale_boxes(graph: SymbolicGraphBuilder, boxes: Value, canvas: CanvasValues) -> Value:
    """Convert ``boxes [N, 4]`` from the canvas's pixels to the image's."""
    extent, limits = (
        graph.cast(graph.add("Gather", shape, [1, 0, 1, 0]), np.float32)
        for shape in (canvas.extent, canvas.image_shape)
    )
    return graph.add("Min", graph.add("Div", boxes, graph.add("Div", extent, limits)), limits)
