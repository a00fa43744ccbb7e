"""A model's detections on held-out images, as its parameters change."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import NamedTuple

from rcnn_jax.data import Dataset
from rcnn_jax.detectors.spec import JOINT
from rcnn_jax.evaluation import evaluate
from rcnn_jax.model import Model
from rcnn_jax.model.extractors import CachedImage
from rcnn_jax.model.predictors import ImageInput
from rcnn_jax.stages.detect import detect, make_empty_detections
from rcnn_jax.stages.feature_cache import FeatureCache, can_cache_features
from rcnn_jax.stages.inputs import Proposals, check_proposals
from rcnn_jax.structs import Detections, Tree
from rcnn_jax.training import hosts
from rcnn_jax.training.loop import ValidationFn
from rcnn_jax.training.optimizers import TrainingSettings
from rcnn_jax.training.runs import Run
from rcnn_jax.utils.disk_list import DiskBackedList

logger = logging.getLogger(__name__)


class HeldOut(NamedTuple):
    """Validation images, which are not trained on."""

    dataset: Dataset
    """The images and their ground truth."""
    proposals: Proposals | None = None
    """Each image's boxes, if the detector needs them."""


def validate(
    run: Run, model: Model, held_out: HeldOut, settings: TrainingSettings
) -> Sequence[Detections]:
    """Detect in each held-out image, from cached feature maps if training ``settings`` allow."""
    uses_cache = not model.settings.has_svm_heads and can_cache_features(model, settings)
    if uses_cache and not (model.tile or model.settings.refine.flip):
        return DiskBackedList(
            _detect_held_out(run, model, model.params, held_out, FeatureCache(run, model))
        )
    return detect(run, model, *held_out)[model.variants[-1]]


def _detect_held_out(
    run: Run, model: Model, params: Tree, held_out: HeldOut, cache: FeatureCache | None
) -> Iterator[Detections]:
    """Yield each record's detections by a detector without SVMs that has these ``params``."""
    records, proposals = held_out.dataset.records, check_proposals(model, *held_out)
    params = {part: params[part] for part in params if not cache or part != "backbone"}
    predictor = model.make_predictor([JOINT], run.mesh, params=params)

    def load_input(index: int) -> ImageInput:
        record, boxes = records[index], proposals[index] if proposals else None
        if cache is None:
            return ImageInput(record.load(), boxes)
        image = CachedImage(cache.read(record, False), (record.height, record.width))
        return ImageInput(image, boxes)

    stream, like = partial(predictor.stream, load_input), {JOINT: make_empty_detections(model)}
    return map(itemgetter(JOINT), hosts.shard_stream(stream, range(len(records)), like=like))


def warm_up_validation(
    run: Run, model: Model, params: Tree, held_out: HeldOut, cache: FeatureCache | None
) -> None:
    """Compile the programs of ``make_validation_fn``, by detecting in one image of each canvas."""
    dataset, proposals = held_out.dataset, check_proposals(model, *held_out)
    sizes = model.settings.get_image_settings()
    indices = {
        sizes.compute_canvas_shape((record.height, record.width), sizes.short_sides[-1]): index
        for index, record in enumerate(dataset.records)
    }.values()
    sample = HeldOut(
        replace(dataset, records=tuple(dataset.records[index] for index in indices)),
        [proposals[index] for index in indices] if proposals else None,
    )
    list(_detect_held_out(run, model.unrefined(), params, sample, cache))


def make_validation_fn(
    run: Run, model: Model, held_out: HeldOut, cache: FeatureCache | None
) -> ValidationFn:
    """Make a function that returns box APs. The first, over IoU 0.5 to 0.95, saturates last."""
    model = model.unrefined()

    def score_params(step: int, params: Tree) -> dict[str, float]:
        detections = _detect_held_out(run, model, params, held_out, cache)
        boxes = (result._replace(masks=None) for result in detections)
        scores = evaluate(held_out.dataset, boxes, protocol="coco")
        ap, box = scores.map, scores.box or {}
        ap50, ap75 = box.get("ap50") or 0, box.get("ap75") or 0
        logger.info(
            f"step {step}: held-out AP {100 * ap:.1f} over IoU 0.5 to 0.95, {100 * ap50:.1f} at 0.5"
        )
        return {"ap": ap, "ap50": ap50, "ap75": ap75}

    return score_params
