"""Default settings for each method that suit a laptop, and their adaptation to a data set."""

from rcnn_jax.recipes.defaults import small_recipe
from rcnn_jax.recipes.frozen import FROZEN, FROZEN_WEIGHTS
from rcnn_jax.recipes.planning import TrainingPlan, plan_training
from rcnn_jax.recipes.sizing import sized_for
from rcnn_jax.recipes.small import SMALL, SMALL_WEIGHTS
from rcnn_jax.recipes.tuned import add_backbone_tuning

__all__ = [
    "FROZEN",
    "FROZEN_WEIGHTS",
    "SMALL",
    "SMALL_WEIGHTS",
    "TrainingPlan",
    "add_backbone_tuning",
    "plan_training",
    "sized_for",
    "small_recipe",
]
