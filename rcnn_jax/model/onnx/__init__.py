"""Exports a detector to ONNX, by translating its traced ``predict``.

Importing this package does not need the ``onnx`` extra. Only `export_onnx` does.
"""

from rcnn_jax.model.onnx.agreement import Agreement
from rcnn_jax.model.onnx.exporting import export_onnx

__all__ = ["Agreement", "export_onnx"]
