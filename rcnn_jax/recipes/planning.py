"""Chooses a method, a backbone and a recipe for a data set, as ``rcnn-jax train`` does."""

import logging
import math
from dataclasses import replace
from typing import Literal, NamedTuple, get_args

import jax

from rcnn_jax.data import Dataset
from rcnn_jax.detectors.methods import get_spec_type
from rcnn_jax.detectors.spec import DetectorSpec
from rcnn_jax.errors import InputError
from rcnn_jax.model import Model, transfer_model
from rcnn_jax.nets import Backbone, load_weights
from rcnn_jax.nets.backbones.backbone import PRETRAINED_CROP_SIZE
from rcnn_jax.nets.importers.state_dict import IMAGENET_MEAN, IMAGENET_STD
from rcnn_jax.ops.platforms import get_default_device
from rcnn_jax.recipes.continuation import (
    log_class_changes,
    make_continuation_recipe,
    restore_anchors,
)
from rcnn_jax.recipes.defaults import get_default_method, get_default_weights, small_recipe
from rcnn_jax.recipes.frozen import BEST_WEIGHTS, apply_best_head_settings
from rcnn_jax.recipes.mirroring import disable_flips, find_mirror_classes
from rcnn_jax.recipes.packaged_start import start_from_packaged_parts
from rcnn_jax.recipes.sizing import sized_for
from rcnn_jax.recipes.small import SMALL_WEIGHTS
from rcnn_jax.recipes.tuned import add_backbone_tuning
from rcnn_jax.stages import Recipe
from rcnn_jax.stages.finetune import check_masks
from rcnn_jax.structs import Tree

logger = logging.getLogger(__name__)

UNTRAINED = "untrained"
Quality = Literal["fast", "best"]


class TrainingPlan(NamedTuple):
    """What ``plan_training`` chose, as arguments for ``stages.train_and_validate``."""

    model: Model
    """The model to train."""
    dataset: Dataset
    """The training images, or their tiles if ``recipe.tile`` is set."""
    recipe: Recipe
    """The settings of every stage."""
    weights: str | None
    """The name or file of the backbone's weights, or None if they were passed in."""

    @property
    def keeps_pretrained_backbone(self) -> bool:
        """Whether training leaves the backbone equal to ``weights``, so a model can omit it."""
        is_frozen = self.recipe.finetune.freezes_all and not self.model.backbone.has_dense
        return is_frozen and self.weights is not None

    def describe(self) -> str:
        """Describe the choices in a few lines."""
        recipe, spec = self.recipe, self.recipe.detector
        backbone_name = "frozen " * recipe.finetune.freezes_all + self.model.backbone.name
        lines = [f"{spec.method} on {backbone_name}, {recipe.steps} steps"]
        if spec.image:
            unit = f"tiles of {recipe.tile} px" if recipe.tile else "images"
            size = f"{spec.image.short_sides[-1]} x {spec.image.long_side}"
            lines.append(f"{len(self.dataset.records)} {unit}, scaled to fit {size}")
        if recipe.tile:
            lines.append("some objects are too small for whole images; --short-side disables tiles")
        return "\n  ".join(lines + spec.describe_settings())


def plan_training(
    dataset: Dataset,
    *,
    method: str | type[DetectorSpec] | None = None,
    backbone: str | Backbone | tuple[Backbone, Tree] | None = None,
    quality: Quality = "fast",
    initial_model: Model | None = None,
    packaged_start: bool = True,
    steps: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    short_side: int | None = None,
    mirror: bool | None = None,
    seed: int = 0,
) -> TrainingPlan:
    """Choose the settings for training on ``dataset``, and create the initial model.

    Args:
        dataset: the training images.
        method: a built-in detector's name, or a settings class. By default ``mask`` if the data
            set has masks, and else ``faster``.
        backbone: a name or file that ``load_weights`` takes; ``untrained`` or
            ``untrained:ARCHITECTURE`` for random weights; a ``Backbone``, all of which is then
            trained from its ``init``; or a backbone with its pretrained parameters.
            By default the method's own.
        quality: ``best`` makes DINOv2-base the default backbone, and on an accelerator also
            fine-tunes the backbone. It needs a jointly trained detector on a DINOv2.
        initial_model: a trained model to continue from, as in ``transfer_model``. It decides the
            backbone and the detector's settings.
        packaged_start: whether a new model on ``dinov2-small`` starts from the packaged detector's
            class-agnostic parts, instead of from random heads.
        steps: the number of training steps. By default it grows with the data set.
        batch_size: replaces the recipe's. The default ``steps`` then keep the number of epochs.
        learning_rate: replaces the recipe's. The rates of other stages change in proportion.
        short_side: the size that images are scaled to. By default it follows the objects' sizes.
        mirror: whether images may be flipped. By default they are unless classes are mirror images.
        seed: for the initial weights, the order of the images, and all sampling in training.

    Raises:
        InputError: if an argument is invalid, or the data set does not suit the method.
    """
    if seed < 0:
        raise InputError(f"seed must be >= 0; got {seed}")
    if quality not in get_args(Quality):
        raise InputError(f"quality must be 'fast' or 'best'; got {quality!r}")
    weights = None
    if initial_model:
        if backbone:
            raise InputError("backbone cannot be combined with initial_model, which has its own")
        recipe = make_continuation_recipe(initial_model, dataset, method)
        network = initial_model.backbone
    else:
        spec_type = get_spec_type(method or get_default_method(dataset))
        backbone = backbone or (
            BEST_WEIGHTS if quality == "best" else get_default_weights(spec_type)
        )
        weights = backbone if isinstance(backbone, str) else None
        network, params, is_pretrained = _resolve_backbone(backbone, seed)
        recipe = small_recipe(spec_type, network, pretrained=is_pretrained)

    recipe, training_set = sized_for(recipe, dataset, short_side=short_side)
    for problem in training_set.problem_records[len(dataset.problem_records) :]:
        logger.warning(str(problem))
    if mirror is None and (pair := find_mirror_classes(training_set)):
        logger.info(f"flips are disabled: classes {pair[0]!r} and {pair[1]!r} are mirror images")
        mirror = False
    recipe = disable_flips(recipe) if mirror is False else recipe
    recipe = recipe if learning_rate is None else _set_learning_rate(recipe, learning_rate)
    recipe = _apply_best_quality(recipe, network) if quality == "best" else recipe
    recipe = recipe if batch_size is None else _set_batch_size(recipe, batch_size)
    recipe = recipe if steps is None else recipe.with_steps(steps)
    recipe = _offset_seeds(recipe, seed)

    if initial_model:
        recipe = restore_anchors(recipe, initial_model)
        log_class_changes(initial_model, dataset)
        model = transfer_model(initial_model, dataset.classes, recipe.detector, seed=seed)
        model = replace(model, threshold=recipe.threshold, tile=recipe.tile)
    else:
        model = recipe.start(training_set.classes, network, params)
        if packaged_start and weights:
            model = start_from_packaged_parts(model, weights, seed=seed)
            recipe = replace(recipe, detector=model.settings)
    check_masks(model, training_set)
    return TrainingPlan(model, training_set, recipe, weights)


def _apply_best_quality(recipe: Recipe, backbone: Backbone) -> Recipe:
    """Train the heads longer, and then the backbone if the hardware makes that affordable."""
    spec = recipe.detector
    if spec.has_svm_heads or not (backbone.is_frozen_by_default and recipe.finetune.freezes_all):
        raise InputError(
            "quality 'best' needs a pretrained DINOv2 and a method without SVMs; "
            f"got method {spec.method!r} on {backbone.name}"
        )
    recipe = apply_best_head_settings(recipe)
    return recipe if get_default_device().platform == "cpu" else add_backbone_tuning(recipe)


def _set_batch_size(recipe: Recipe, batch_size: int) -> Recipe:
    """Set both training stages' batch size, and scale their steps to keep the number of epochs."""
    first_stage, finetune = (
        replace(training, batch_size=batch_size)
        for training in (recipe.first_stage, recipe.finetune)
    )
    steps = math.ceil(recipe.steps * recipe.finetune.batch_size / batch_size)
    return replace(recipe, first_stage=first_stage, finetune=finetune).with_steps(steps)


def _offset_seeds(recipe: Recipe, offset: int) -> Recipe:
    first_stage, finetune = (
        replace(training, seed=training.seed + offset)
        for training in (recipe.first_stage, recipe.finetune)
    )
    return replace(recipe, first_stage=first_stage, finetune=finetune)


def _set_learning_rate(recipe: Recipe, learning_rate: float) -> Recipe:
    """Set the fine-tuning rate, and scale the first stage's in proportion."""
    finetune = replace(recipe.finetune, learning_rate=learning_rate)
    ratio = recipe.first_stage.learning_rate / recipe.finetune.learning_rate
    first_stage = replace(recipe.first_stage, learning_rate=ratio * learning_rate)
    return replace(recipe, first_stage=first_stage, finetune=finetune)


def _resolve_backbone(
    backbone: str | Backbone | tuple[Backbone, Tree], seed: int
) -> tuple[Backbone, Tree, bool]:
    """Return the backbone, its initial parameters, and whether those are pretrained."""
    if isinstance(backbone, tuple):
        return *backbone, True
    if isinstance(backbone, str):
        prefix, _, architecture = backbone.partition(":")
        if prefix != UNTRAINED:
            return *load_weights(backbone), True
        backbone = Backbone(architecture or SMALL_WEIGHTS, mean=IMAGENET_MEAN, std=IMAGENET_STD)
    return backbone, backbone.init(jax.random.key(seed), PRETRAINED_CROP_SIZE), False
