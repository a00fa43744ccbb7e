"""Supervised pre-training on whole images."""

from functools import partial

import jax
import numpy as np

from rcnn_jax.data import ClassificationSet
from rcnn_jax.data.crops import make_random_crop
from rcnn_jax.detectors.components.classifier import (
    compute_classification_loss,
    get_crop_feature_sizes,
    init_affine_head,
)
from rcnn_jax.nets import Backbone
from rcnn_jax.structs import Tree
from rcnn_jax.training.loop import ALL_ROWS, fit
from rcnn_jax.training.optimizers import TrainingSettings
from rcnn_jax.training.runs import Run


def pretrain(
    run: Run,
    backbone: Backbone,
    images: ClassificationSet,
    settings: TrainingSettings,
    *,
    crop_size: int = 227,
) -> Tree:
    """Train a backbone from random weights to classify images.

    Args:
        run: the open run, which holds the checkpoints.
        backbone: the network to train. A softmax classifier is added on its last layer.
        images: images with one label each.
        settings: the optimiser, schedule and batch size.
        crop_size: the side of the random training crops, in pixels.

    Returns:
        The backbone's parameters, without the classifier's.
    """
    layer = backbone.layers[-1]

    @jax.jit
    def init_params(key: jax.Array) -> Tree:
        backbone_key, head_key = jax.random.split(key)
        feature_count = get_crop_feature_sizes(backbone, crop_size)[layer]
        softmax = init_affine_head(head_key, feature_count, len(images.classes))
        return {"backbone": backbone.init(backbone_key, crop_size), "softmax": softmax}

    def sample_batch(
        rng: np.random.Generator, batch_size: int, step: int, rows: slice = ALL_ROWS
    ) -> tuple[Tree, list[str]]:
        indices, crops, labels = rng.integers(images.size, size=batch_size).tolist(), [], []
        for index, crop_rng in zip(indices[rows], rng.spawn(batch_size)[rows], strict=True):
            image, label = images.load(index)
            crops.append(make_random_crop(image, crop_rng, size=crop_size))
            labels.append(label)
        batch = np.stack(crops), np.array(labels, np.int32)
        return batch, [f"{images.name}[{index}]" for index in indices]

    stage = run.stage("pre-train", backbone, crop_size, images.digest, settings)
    loss = partial(compute_classification_loss, backbone, layer)
    params = init_params(jax.random.key(settings.seed))
    settings = settings.resolve_frozen(backbone, params["backbone"])
    return fit(stage, run.training_mesh, loss, params, sample_batch, settings)["backbone"]
