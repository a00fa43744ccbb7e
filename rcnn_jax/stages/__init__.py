"""The stages of training and testing. Each takes a ``Run`` first, and resumes within it."""

from rcnn_jax.stages.detect import detect
from rcnn_jax.stages.finetune import finetune
from rcnn_jax.stages.pretrain import pretrain
from rcnn_jax.stages.proposals import find_proposals
from rcnn_jax.stages.recipe import Recipe, train, train_and_validate
from rcnn_jax.stages.regress import RegressionSettings, fit_box_regressors, train_regressors
from rcnn_jax.stages.scale import ScaleSettings
from rcnn_jax.stages.splits import open_for_training
from rcnn_jax.stages.svms import SVMSettings, mine_svms, train_svms
from rcnn_jax.stages.validation import HeldOut, validate
from rcnn_jax.stages.windows import WindowSettings
from rcnn_jax.training.augmentation import Augmentation
from rcnn_jax.training.metrics import Metrics
from rcnn_jax.training.optimizers import TrainingSettings
from rcnn_jax.training.runs import Run, open_run

__all__ = [
    "Augmentation",
    "HeldOut",
    "Metrics",
    "Recipe",
    "RegressionSettings",
    "Run",
    "SVMSettings",
    "ScaleSettings",
    "TrainingSettings",
    "WindowSettings",
    "detect",
    "find_proposals",
    "finetune",
    "fit_box_regressors",
    "mine_svms",
    "open_for_training",
    "open_run",
    "pretrain",
    "train",
    "train_and_validate",
    "train_regressors",
    "train_svms",
    "validate",
]
