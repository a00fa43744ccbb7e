"""Imports the authors' R-CNN for ILSVRC2013: CaffeNet, with the SVMs as one more layer."""

from collections.abc import Sequence
from pathlib import Path

from rcnn_jax.model.model import Model
from rcnn_jax.nets.importers.dispatch import import_onnx_graph
from rcnn_jax.nets.importers.hub import locate_weights, report_import_errors
from rcnn_jax.nets.importers.onnx_graph import list_onnx_layers
from rcnn_jax.nets.importers.state_dict import convert_dense_layer


def load_published(name_or_path: str | Path, *, classes: Sequence[str] | None = None) -> Model:
    """Load the authors' ILSVRC2013 R-CNN.

    Args:
        name_or_path: an ``.onnx`` file, or its Hugging Face repository.
        classes: the class names, in order. The default is ``class 1``, ``class 2`` and so on.

    Raises:
        InputError: if the file is unavailable, or is not an R-CNN with SVMs.
    """
    path = locate_weights(str(name_or_path))
    with report_import_errors(path):
        import onnx

        proto = onnx.load(path)
        if proto.producer_name == "rcnn-jax":
            raise ValueError("it is for ONNX Runtime; pass the directory that it was exported from")
        graph = proto.graph
        backbone, params = import_onnx_graph(graph)
        dense = list_onnx_layers(graph, "Gemm")
        if len(dense) != 3 or any(node.op_type == "Softmax" for node in graph.node):
            raise ValueError(
                "the last layer is not a layer of SVMs; load a classifier with load_weights"
            )
        svms = convert_dense_layer(dense[-1])
        names = classes or [f"class {label + 1}" for label in range(len(svms["bias"]))]
        return Model(tuple(names), backbone, {"backbone": params, "svm": svms})
