"""Extends a recipe on a frozen DINOv2 by a stage that fine-tunes the backbone."""

from dataclasses import replace

from rcnn_jax.stages import Recipe
from rcnn_jax.training.augmentation import Augmentation

BACKBONE_RATE_FRACTION = 0.03
"""Of the first stage's learning rate."""
HEAD_RATE = 10.0
LAYER_DECAY = 0.85


def add_backbone_tuning(recipe: Recipe) -> Recipe:
    """Make the recipe's training its first stage, and then train all layers for as many steps.

    The heads learn first, on cached feature maps, so that their early gradients do not damage the
    backbone. The second stage has on-device augmentation and layer-wise learning rates, and its
    result is discarded if it scores lower on the held-out images.
    """
    tuning = replace(
        recipe.finetune,
        frozen=(),
        learning_rate=BACKBONE_RATE_FRACTION * recipe.finetune.learning_rate,
        head_rate=HEAD_RATE,
        layer_decay=LAYER_DECAY,
        clip_norm=10.0,
        augmentation=Augmentation(),
        validates_start=True,
        seed=recipe.finetune.seed + 1,
    )
    return replace(recipe, first_stage=recipe.finetune, finetune=tuning)
