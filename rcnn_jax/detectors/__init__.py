"""The detectors, each a specification that builds three pure functions."""

from rcnn_jax.detectors.base import Detector
from rcnn_jax.detectors.components.box_encoder import BoxEncoderSettings
from rcnn_jax.detectors.components.box_refiner import BoxRefinerSettings
from rcnn_jax.detectors.components.refinement import Refinement
from rcnn_jax.detectors.components.roi_features import FeatureMaps, MapSettings, RoIFeatureExtractor
from rcnn_jax.detectors.components.rpn import RPNSettings
from rcnn_jax.detectors.components.sampling import SampledRoIs, SamplingSettings
from rcnn_jax.detectors.components.skip_pooling import SkipSettings
from rcnn_jax.detectors.methods import METHODS
from rcnn_jax.detectors.shared_map import SharedMapSpec
from rcnn_jax.detectors.spec import DetectorSpec, ObjectStatistics

__all__ = [
    "METHODS",
    "BoxEncoderSettings",
    "BoxRefinerSettings",
    "Detector",
    "DetectorSpec",
    "FeatureMaps",
    "MapSettings",
    "ObjectStatistics",
    "RPNSettings",
    "Refinement",
    "RoIFeatureExtractor",
    "SampledRoIs",
    "SamplingSettings",
    "SharedMapSpec",
    "SkipSettings",
]
