"""Selects the predictor that a detector's specification asks for."""

from collections.abc import Sequence

from jax.sharding import Mesh

from rcnn_jax.detectors.spec import DetectorSpec
from rcnn_jax.errors import InputError
from rcnn_jax.model.predictors.base import Predictor, ProposeFn
from rcnn_jax.model.predictors.canvas import CanvasPredictor
from rcnn_jax.model.predictors.region import RegionPredictor, Variant
from rcnn_jax.nets import Backbone
from rcnn_jax.structs import Tree


def make_predictor(
    backbone: Backbone,
    settings: DetectorSpec,
    params: Tree,
    mesh: Mesh,
    *,
    class_count: int,
    variants: Sequence[str] | None,
    propose: ProposeFn | None,
) -> Predictor:
    """Make a predictor of ``variants``, by default of all that the heads in ``params`` allow."""
    if not (available := settings.list_variants(params)):
        raise InputError("the model has no trained heads")
    variants = available if variants is None else variants
    if not variants or not set(variants) <= set(available):
        raise InputError(f"variants must be one or more of {available}; got {variants!r}")
    if settings.predicts_in_chunks:
        by_name = {name: Variant(name) for name in variants}
        return RegionPredictor(backbone, settings, params, mesh, variants=by_name, propose=propose)
    return CanvasPredictor(
        backbone, settings, params, mesh, class_count=class_count, propose=propose
    )
