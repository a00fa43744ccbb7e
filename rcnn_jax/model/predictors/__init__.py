"""Predictors: from images on the host to their detections, with all other work on the devices."""

from rcnn_jax.model.predictors.base import ImageInput, Prediction, Predictor
from rcnn_jax.model.predictors.canvas import CanvasPredictor
from rcnn_jax.model.predictors.factory import make_predictor
from rcnn_jax.model.predictors.region import RegionPredictor, Variant
from rcnn_jax.model.predictors.tile import TilePredictor

__all__ = [
    "CanvasPredictor",
    "ImageInput",
    "Prediction",
    "Predictor",
    "RegionPredictor",
    "TilePredictor",
    "Variant",
    "make_predictor",
]
