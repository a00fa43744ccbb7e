"""Presentation of results: annotated images, terminal tables and the HTML report."""

from rcnn_jax.model.drawing import draw_detections
from rcnn_jax.report.page import write_report
from rcnn_jax.report.tables import ap_table

__all__ = ["ap_table", "draw_detections", "write_report"]
