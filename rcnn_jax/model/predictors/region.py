"""The predictor that divides one image's regions into chunks."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from rcnn_jax.detectors.components.classifier import apply_affine_heads
from rcnn_jax.detectors.components.refinement import Candidates, refine_candidates
from rcnn_jax.detectors.components.roi_features import NETWORK_PARTS
from rcnn_jax.detectors.components.sampling import require_regions
from rcnn_jax.detectors.spec import DetectorSpec
from rcnn_jax.model.extractors import (
    Features,
    make_region_extractor,
)
from rcnn_jax.model.predictors.base import (
    ImageInput,
    Prediction,
    Predictor,
    ProposeFn,
    get_proposals,
    make_regions,
)
from rcnn_jax.model.regions import compute_region_capacity
from rcnn_jax.nets import Backbone
from rcnn_jax.structs import Array, Detections, Regions, Tree
from rcnn_jax.training import sharding
from rcnn_jax.utils.padding import pad_rows


class Variant(NamedTuple):
    """One way to turn the heads' outputs into detections."""

    name: str
    """One of the detector's ``list_variants``."""
    svm_head: str = "svm"
    """The top-level parameter name of its SVMs."""


class _RegionInput(NamedTuple):
    images: list[Any]  # on the devices: the image and, for testing with flips, its mirror image
    regions: Regions  # padded, on the host
    extent: np.ndarray


class RegionPredictor(Predictor[_RegionInput]):
    """For the detectors that predict in chunks. The devices divide an image's regions.

    Args:
        backbone: the model's backbone.
        settings: the model's detector.
        params: the model's parameters.
        mesh: the devices to run on.
        variants: by the name that each has in a prediction. One pass serves all of them.
        propose: supplies the proposals of an input that has none.
        extra_heads: further affine heads in ``params``, each with the layer that it reads.
    """

    def __init__(
        self,
        backbone: Backbone,
        settings: DetectorSpec,
        params: Tree,
        mesh: Mesh,
        *,
        variants: Mapping[str, Variant],
        propose: ProposeFn | None = None,
        extra_heads: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(mesh, [*variants])
        self._settings, self._variants, self._propose = settings, dict(variants), propose
        self._extractor = make_region_extractor(backbone, settings, params, mesh)
        heads = {part: params[part] for part in params if part not in NETWORK_PARTS}
        static_arguments = backbone, settings, tuple((extra_heads or {}).items())
        self._apply_heads = partial(
            _apply_heads, *static_arguments, sharding.replicate(heads, mesh)
        )
        self._flips = any(settings.get_refinement(name).flip for name, _ in variants.values())

    def _prepare_input(self, image_input: ImageInput) -> _RegionInput:
        image, boxes = image_input.image, get_proposals(image_input, self._propose)
        regions = require_regions(None if boxes is None else make_regions(boxes))
        regions = pad_rows(regions, compute_region_capacity(len(regions.boxes), self.mesh))
        images = [image, np.asarray(image)[:, ::-1]] if self._flips else [image]
        extent = np.array(image.shape[:2], np.int32)
        return _RegionInput([*map(self._extractor.upload_image, images)], regions, extent)

    def _predict_batch(self, batch: Sequence[_RegionInput]) -> list[Prediction]:
        predictions = jax.device_get([self._dispatch_image(*prepared) for prepared in batch])
        return [{name: padded[name].trimmed() for name in self._variants} for padded in predictions]

    def _dispatch_image(
        self, images: list[Any], proposals: Regions, extent: np.ndarray
    ) -> Prediction:
        proposal_count = int(proposals.valid.sum())
        device_proposals, extent = sharding.replicate((proposals, extent), self.mesh)

        def compute_outputs(boxes: Array, mirrored: bool) -> dict[str, jax.Array]:
            count = min(proposal_count, len(boxes))  # valid rows come first in every round
            return self._extractor.compute_rows(
                images[mirrored], boxes, self._apply_heads, capacity=len(boxes), count=count
            )

        first_outputs = compute_outputs(proposals.boxes, False)

        def compute_candidates(variant: Variant, regions: Regions, mirrored: bool) -> Candidates:
            is_first = regions is device_proposals
            outputs = first_outputs if is_first else compute_outputs(regions.boxes, mirrored)
            return _compute_candidates(self._settings, variant, outputs, regions.boxes, extent)

        variant_candidates = []
        for variant in self._variants.values():
            refinement = self._settings.get_refinement(variant.name)
            run_heads = partial(compute_candidates, variant)
            variant_candidates.append(
                refine_candidates(refinement, run_heads, device_proposals, extent)[:2]
            )
        detections = _select_detections(
            self._settings, tuple(self._variants.values()), variant_candidates
        )
        return dict(zip(self._variants, detections, strict=True))


@partial(jax.jit, static_argnums=(0, 1, 2))
def _apply_heads(
    backbone: Backbone,
    settings: DetectorSpec,
    extra_heads: tuple[tuple[str, str], ...],
    params: Tree,
    features: Features,
) -> Tree:
    extra_outputs = apply_affine_heads(dict(extra_heads), params, features)
    return settings.apply_heads(backbone, params, features) | extra_outputs


@partial(jax.jit, static_argnums=(0, 1))
def _compute_candidates(
    settings: DetectorSpec, variant: Variant, outputs: Tree, boxes: Array, extent: Array
) -> Candidates:
    svm_outputs = {"svm": outputs[variant.svm_head]} if variant.svm_head in outputs else {}
    return settings.decode_outputs(variant.name, outputs | svm_outputs, boxes, extent)


@partial(jax.jit, static_argnums=(0, 1))
def _select_detections(
    settings: DetectorSpec,
    variants: tuple[Variant, ...],
    variant_candidates: list[tuple[Candidates, Array]],
) -> list[Detections]:
    pairs = zip(variants, variant_candidates, strict=True)
    return [settings.select_detections(variant.name, *candidates) for variant, candidates in pairs]
