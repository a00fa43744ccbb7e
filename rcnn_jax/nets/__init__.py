"""Backbone networks, their pretrained weights, and the protocol for adding your own."""

from rcnn_jax.nets.backbones.backbone import Backbone
from rcnn_jax.nets.backbones.protocol import FeatureLevel, Network, ReceptiveField
from rcnn_jax.nets.backbones.table import Architecture
from rcnn_jax.nets.frames import PaddingMask
from rcnn_jax.nets.importers.hub import load_weights
from rcnn_jax.nets.precision import COMPILER_OPTIONS, plain_operators

__all__ = [
    "COMPILER_OPTIONS",
    "Architecture",
    "Backbone",
    "FeatureLevel",
    "Network",
    "PaddingMask",
    "ReceptiveField",
    "load_weights",
    "plain_operators",
]
