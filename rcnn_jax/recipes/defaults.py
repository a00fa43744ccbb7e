"""Selects the default recipe of any detector, and adapts it to a backbone."""

from dataclasses import fields, replace
from typing import Any

from rcnn_jax.data import Dataset
from rcnn_jax.detectors.methods import get_spec_type
from rcnn_jax.detectors.spec import DetectorSpec
from rcnn_jax.nets import Backbone
from rcnn_jax.nets.backbones.backbone import PRETRAINED_CROP_SIZE
from rcnn_jax.recipes.frozen import FROZEN, FROZEN_WEIGHTS
from rcnn_jax.recipes.small import JOINT_TRAINING, SMALL, SMALL_WEIGHTS
from rcnn_jax.stages import Recipe, TrainingSettings

DEFAULT_METHODS = "faster", "mask"
"""The default for a data set without masks, and for one with them."""
DENSE_BACKBONE_RATE = 2e-5
"""For pretrained AlexNets and VGG16, whose weights are far smaller than a ResNet's."""


def get_default_method(dataset: Dataset) -> str:
    """Return ``mask`` if every object of ``dataset`` has a mask, and else ``faster``."""
    return DEFAULT_METHODS[dataset.has_masks]


def get_default_weights(spec_type: type[DetectorSpec]) -> str:
    """Return the name of the backbone that a detector trains on by default."""
    return SMALL_WEIGHTS if spec_type.prefers_tuned_backbone else FROZEN_WEIGHTS


def small_recipe(
    method: str | type[DetectorSpec], backbone: Backbone, *, pretrained: bool = True
) -> Recipe:
    """Return the method's ``SMALL`` or ``FROZEN`` recipe, adapted to ``backbone``.

    Args:
        method: a built-in detector's name, or a settings class. A subclass gets the recipe of its
            nearest built-in base class, except for the fields whose defaults it declares itself.
        backbone: DINOv2 gets the ``FROZEN`` recipe, and every other backbone the ``SMALL`` one.
        pretrained: if false, nothing is frozen.
    """
    spec_type = get_spec_type(method)
    recipe = _inherit_recipe(FROZEN if backbone.is_frozen_by_default else SMALL, spec_type)
    recipe = replace(recipe, detector=recipe.detector.adapt_to_backbone(backbone))
    if not pretrained:
        tuned = _inherit_recipe(SMALL, spec_type).finetune
        finetune = replace(
            JOINT_TRAINING, steps=tuned.steps, batch_size=tuned.batch_size, frozen=()
        )
        return replace(recipe, first_stage=Recipe.first_stage, finetune=finetune)
    first_stage, finetune = (
        _adapt_training(training, backbone) if training.steps else training
        for training in (recipe.first_stage, recipe.finetune)
    )
    return replace(recipe, first_stage=first_stage, finetune=finetune)


def _inherit_recipe(recipes: dict[str, Recipe], spec_type: Any) -> Recipe:
    """Return the recipe of the nearest class in ``recipes``, with settings of ``spec_type``."""
    by_type = {type(recipe.detector): recipe for recipe in recipes.values()}
    overridden: set[str] = set()
    for base in spec_type.__mro__:
        if recipe := by_type.get(base):
            names = {field.name for field in fields(base)} - overridden
            settings = spec_type(**{name: getattr(recipe.detector, name) for name in names})
            return replace(recipe, detector=settings)
        overridden |= vars(base).keys()
    return replace(recipes["fast"], detector=spec_type())


def _adapt_training(training: TrainingSettings, backbone: Backbone) -> TrainingSettings:
    layer_names = {"all", "norms", *backbone.get_param_shapes(PRETRAINED_CROP_SIZE)}
    if not layer_names.issuperset(training.frozen):  # The recipes name a ResNet's layers.
        training = replace(training, frozen=("early",))
    if backbone.has_dense:
        training = replace(training, learning_rate=DENSE_BACKBONE_RATE, head_rate=10.0)
    return training
