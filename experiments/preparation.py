"""The inputs of the detection experiments: datasets, a pretrained backbone and proposals."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax

from experiments.settings import Experiment
from rcnn_jax import stages
from rcnn_jax.data import Dataset, open_classification_set, open_dataset, open_unlabelled
from rcnn_jax.data.splits import exclude_test_images
from rcnn_jax.evaluation import proposal_quality
from rcnn_jax.model import Model
from rcnn_jax.model.serialization import check_replaceable
from rcnn_jax.nets import load_weights
from rcnn_jax.nets.backbones.backbone import PRETRAINED_CROP_SIZE
from rcnn_jax.proposals import read_proposals
from rcnn_jax.report.summaries import describe_dataset, describe_proposals
from rcnn_jax.stages.estimate import estimate_run_cost
from rcnn_jax.stages.inputs import Proposals
from rcnn_jax.stages.proposals import search_in_background
from rcnn_jax.training.sharding import is_accelerator

logger = logging.getLogger("rcnn_jax.experiments")


def open_splits(run: stages.Run, settings: Experiment) -> tuple[Dataset, Dataset]:
    """Open the training split, without any test images, and the test split."""
    check_replaceable(run.directory / "model")
    train = open_dataset(settings.data, settings.train_split, **_get_tfds_options(settings))
    open_test: Any = open_unlabelled if settings.submission else open_dataset
    test = open_test(
        settings.data, settings.test_split, classes=train.classes, **_get_tfds_options(settings)
    )
    logger.info(f"{describe_dataset(train)}\n{describe_dataset(test)}")
    return exclude_test_images(train, test, logger.warning), test


def make_initial_model(
    run: stages.Run, settings: Experiment, train: Dataset, test: Dataset
) -> Model:
    """Make the model to train, from ``settings.weights`` or by pre-training the backbone.

    Raises:
        InputError: Before any pre-training, if the settings do not match the backbone.
    """
    crop = settings.detector.crop
    crop_size = crop.size if crop else PRETRAINED_CROP_SIZE
    crop_count = settings.finetune.steps * settings.finetune.batch_size
    if settings.pretrain_data:
        images = open_classification_set(settings.pretrain_data, **_get_tfds_options(settings))
        backbone, params = settings.backbone, settings.backbone.init(jax.random.key(0), crop_size)
        crop_count += settings.pretrain.steps * settings.pretrain.batch_size
    else:
        backbone, params = load_weights(str(settings.weights))
    model = settings.start(train.classes, backbone, params)
    if settings.estimate and crop:
        cost = estimate_run_cost(run, model, train, test, crops=crop_count, svm=settings.svm)
        logger.info(f"estimate: {cost}")
    if not settings.pretrain_data:
        return model
    params = stages.pretrain(run, backbone, images, settings.pretrain, crop_size=crop_size)
    return settings.start(train.classes, backbone, params)


def load_proposals(
    run: stages.Run, settings: Experiment, dataset: Dataset, path: Path | None
) -> Proposals:
    """Read the proposals from ``path``, or run selective search if it is None; log their recall."""
    if path:
        ids = [record.id for record in dataset.records]
        imported = read_proposals(path, ids, layout=settings.proposal_layout)
        boxes: Proposals = [image_boxes[: settings.search.limit] for image_boxes in imported]
    else:
        boxes = stages.find_proposals(run, dataset, settings.search)
    return _log_proposal_quality(dataset, boxes)


@contextmanager
def defer_test_proposals(
    run: stages.Run, settings: Experiment, test: Dataset
) -> Iterator[Callable[[], Proposals]]:
    """Yield a function that returns the test proposals. The search overlaps accelerator work."""
    if settings.test_proposals or not is_accelerator(run.mesh):
        boxes = load_proposals(run, settings, test, settings.test_proposals)
        yield lambda: boxes
    else:
        with search_in_background(run, test, settings.search) as finish_search:
            yield lambda: _log_proposal_quality(test, finish_search())


def _log_proposal_quality(dataset: Dataset, boxes: Proposals) -> Proposals:
    if dataset.has_objects:
        logger.info(describe_proposals(dataset, proposal_quality(dataset, boxes)))
    return boxes


def _get_tfds_options(settings: Experiment) -> dict[str, Any]:
    return {"tfds_dir": settings.tfds_dir, "archives": settings.archives}
