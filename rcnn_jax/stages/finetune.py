"""Trains a detector's network by its own loss: on crops, whole images or cached feature maps."""

import logging
from dataclasses import replace

import numpy as np
import optax
from jax.sharding import Mesh

from rcnn_jax.data import Dataset
from rcnn_jax.detectors.spec import init_head_params
from rcnn_jax.errors import InputError
from rcnn_jax.model import Model
from rcnn_jax.stages.estimate import (
    describe_times,
    estimate_cache_seconds,
    measure_step_seconds,
    warm_up_step,
)
from rcnn_jax.stages.examples import example_batches
from rcnn_jax.stages.feature_cache import FeatureCache, list_cache_entries, open_feature_cache
from rcnn_jax.stages.inputs import (
    Proposals,
    get_image_digests,
    get_label_inputs,
    get_training_inputs,
)
from rcnn_jax.stages.object_sizes import describe_small_objects
from rcnn_jax.stages.validation import HeldOut, make_validation_fn, warm_up_validation
from rcnn_jax.stages.windows import WindowSettings, make_window_batches
from rcnn_jax.structs import Example, Tree
from rcnn_jax.training.augmentation import add_augmentation
from rcnn_jax.training.loop import Batches, fit
from rcnn_jax.training.losses import load_loss_curves
from rcnn_jax.training.optimizers import TrainingSettings
from rcnn_jax.training.prefetch import get_thread_count
from rcnn_jax.training.runs import Run
from rcnn_jax.training.sharding import is_accelerator

logger = logging.getLogger(__name__)

MIN_STEPS_FOR_ESTIMATE = 50
MAX_THREADED_PARAM_COUNT = 10_000_000
"""Each thread of a step has its own gradients, which for larger heads costs more than it gains."""


def finetune(
    run: Run,
    model: Model,
    dataset: Dataset,
    proposals: Proposals | None,
    settings: TrainingSettings,
    windows: WindowSettings = WindowSettings(),
    held_out: HeldOut | None = None,
    *,
    name: str = "fine-tune",
) -> Model:
    """Train the model's network, and the heads of its loss.

    Any SVMs and ridge regressors are dropped, since they no longer fit the network. The feature
    maps of a frozen backbone are computed once and cached in the run directory.

    Args:
        run: from ``open_run``.
        model: from ``Model.start``, or an earlier stage.
        dataset: the training images.
        proposals: each image's boxes, or None if ``model.needs_proposals`` is false.
        settings: the optimiser and the schedule.
        windows: how crops are sampled, for a detector that trains on crops.
        held_out: validation images, on which a detector without SVMs selects its checkpoint.
        name: the stage's name in the log and in the run directory.

    Raises:
        InputError: if the data set lacks objects, or the proposals or masks that the model needs.
        DivergenceError: if a loss is not finite.
    """
    spec, is_joint = model.settings, not model.settings.has_svm_heads
    if not settings.steps:
        if is_joint and not model.variants:
            spec.check_untuned(model.backbone)
        return model
    proposals = proposals if model.needs_proposals else None
    held_out = held_out if is_joint else None
    check_masks(model, dataset)
    if spec.image and (warning := describe_small_objects(dataset, spec.image)):
        logger.warning(warning)

    stage = run.stage(
        name, _list_key_inputs(model, dataset, proposals, settings, windows, held_out)
    )
    cache = open_feature_cache(run, model, dataset, settings)
    entries = list_cache_entries(dataset, mirror=settings.mirror)
    entries += list_cache_entries(held_out and held_out.dataset)
    settings = settings.resolve_frozen(model.backbone, model.params["backbone"])
    params = make_initial_params(model, settings, cache)
    batches = make_training_batches(model, dataset, proposals, settings, windows, cache)

    def load_batch(step: int) -> Example:
        return batches(np.random.default_rng(step), settings.batch_size, step)[0]

    if not (model.variants or stage.completed_count):
        params |= spec.calibrate(model.backbone, model.params, load_batch)
    loss = model.detector.loss
    if settings.augmentation and spec.image:
        loss = add_augmentation(loss, settings.augmentation, mirror=settings.mirror)
    task = run.training_mesh, loss, params, batches, settings
    thread_count = _choose_thread_count(run.training_mesh, params, settings) if cache else 1
    remaining_steps = settings.steps - stage.completed_count
    if remaining_steps >= MIN_STEPS_FOR_ESTIMATE and spec.image:
        if cache:  # Compilation leaves cores idle, so feature maps are computed during it.
            logger.info("compiling and preparing the first batches, which can take minutes")
            with cache.fill_in_background(entries):
                warm_up_step(*task, thread_count)
                if held_out:
                    warm_up_validation(run, model, params, held_out, cache)
        seconds = {"feature maps": estimate_cache_seconds(cache, entries)} if cache else {}
        seconds["training"] = remaining_steps * measure_step_seconds(*task, thread_count)
        logger.info(describe_times(seconds))
    if cache and remaining_steps:
        cache.fill(entries)
    validation_fn = make_validation_fn(run, model, held_out, cache) if held_out else None
    trained_params = fit(stage, *task, validation_fn, thread_count=thread_count)
    params = {"backbone": model.params["backbone"], **trained_params}
    losses = load_loss_curves(stage, model.losses if is_joint else None)
    return replace(model.record_training(dataset), params=params, losses=losses)


def check_masks(model: Model, dataset: Dataset) -> None:
    """Raise an ``InputError`` if the model trains on masks, and ``dataset`` lacks any."""
    if model.settings.needs_masks and not dataset.has_masks:
        raise InputError(
            f"{dataset.name}: method {model.method!r} needs a mask for every object. "
            "In VOC, the split Segmentation/train has them"
        )


def make_training_batches(
    model: Model,
    dataset: Dataset,
    proposals: Proposals | None,
    settings: TrainingSettings,
    windows: WindowSettings,
    cache: FeatureCache | None,
) -> Batches:
    """Make the batches that the model's loss takes: crops, or whole-image examples."""
    spec = model.settings
    if spec.crop:
        windows = replace(windows, mirror=windows.mirror and settings.mirror)
        return make_window_batches(dataset, proposals or (), model.backbone, spec.crop, windows)
    return example_batches(
        dataset,
        proposals,
        spec.get_image_settings(),
        masks=spec.needs_masks,
        pixel_labels=_reads_pixel_labels(model, dataset),
        seed=settings.seed,
        maps=cache,
        includes_difficult=settings.includes_difficult,
        mirror=settings.mirror and not settings.augmentation,  # which flips on the device
    )


def make_initial_params(
    model: Model, settings: TrainingSettings, cache: FeatureCache | None
) -> Tree:
    """Return the model's parameters with any missing heads, and no backbone if it is cached."""
    existing = model.network_params if model.settings.has_svm_heads else model.params
    params = init_head_params(model.detector, settings.seed, omitted=existing) | existing
    return {part: params[part] for part in params if not cache or part != "backbone"}


def _choose_thread_count(mesh: Mesh, params: Tree, settings: TrainingSettings) -> int:
    """Choose the number of concurrent shards of a batch of cached feature maps: one per core."""
    is_single_cpu = mesh.size == 1 and not is_accelerator(mesh)
    is_small = optax.tree.size(params) <= MAX_THREADED_PARAM_COUNT
    max_count = (
        get_thread_count() if is_single_cpu and is_small and not settings.microbatch_size else 1
    )
    return max(count for count in range(1, max_count + 1) if settings.batch_size % count == 0)


def _list_key_inputs(
    model: Model,
    dataset: Dataset,
    proposals: Proposals | None,
    settings: TrainingSettings,
    windows: WindowSettings,
    held_out: HeldOut | None,
) -> list[Tree]:
    """List what the stage's result depends on. The order is part of the stored format."""
    spec = model.settings
    inputs = [get_training_inputs(model, dataset, proposals), settings]
    inputs += spec.get_loss_key(model.backbone, model.params)
    if spec.crop:
        inputs.append(windows)
    if spec.needs_masks or _reads_pixel_labels(model, dataset):
        inputs.append([record.masks_digest for record in dataset.records])
    elif not spec.has_svm_heads:
        inputs.append([])
    if held_out:
        images, labels = get_image_digests(held_out.dataset), get_label_inputs(held_out.dataset)
        inputs += images, labels, held_out.proposals
    return inputs


def _reads_pixel_labels(model: Model, dataset: Dataset) -> bool:
    return model.settings.uses_pixel_labels and any(record.masks for record in dataset.records)
