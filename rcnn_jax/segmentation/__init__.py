"""Semantic segmentation by classifying regions (Girshick et al., 2014, section 5)."""

from rcnn_jax.segmentation.features import FeatureSettings, region_features
from rcnn_jax.segmentation.pasting import PasteSettings
from rcnn_jax.segmentation.stages import Source, SVRSettings, segment, train_svrs

__all__ = [
    "FeatureSettings",
    "PasteSettings",
    "SVRSettings",
    "Source",
    "region_features",
    "segment",
    "train_svrs",
]
