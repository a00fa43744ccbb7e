"""A trained detector: callable on an image, and saved in one directory."""

from rcnn_jax.model.model import Model
from rcnn_jax.model.predictors import ImageInput, Predictor
from rcnn_jax.model.results import Result
from rcnn_jax.model.serialization import load, save
from rcnn_jax.model.stablehlo import export
from rcnn_jax.model.transfer import transfer_model

__all__ = ["ImageInput", "Model", "Predictor", "Result", "export", "load", "save", "transfer_model"]
