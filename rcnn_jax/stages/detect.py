"""The test stage: a model's detections on every image of a data set."""

from collections.abc import Generator, Sequence
from operator import itemgetter

import numpy as np

from rcnn_jax.data import Dataset
from rcnn_jax.model import Model
from rcnn_jax.model.predictors import ImageInput, Prediction, Predictor
from rcnn_jax.stages.inputs import Proposals, check_proposals, get_image_digests
from rcnn_jax.structs import Detections
from rcnn_jax.training.runs import Run
from rcnn_jax.training.stage import Stage
from rcnn_jax.utils.disk_list import MappedList


def detect(
    run: Run, model: Model, dataset: Dataset, proposals: Proposals | None = None
) -> dict[str, Sequence[Detections]]:
    """Detect in every image of ``dataset``, without a score threshold.

    Args:
        run: from ``open_run``.
        model: a trained model.
        dataset: the test images.
        proposals: each image's boxes. They are required if ``model.needs_proposals``.

    Returns:
        For each of ``model.variants``, each record's detections.
    """
    boxes = check_proposals(model, dataset, proposals)
    predictor = model.add_tiling(model.make_predictor(mesh=run.mesh))
    inputs = (
        model.backbone,
        model.settings,
        model.params,
        model.tile,
        get_image_digests(dataset),
        boxes,
    )
    return run_predictor(run.stage("test", inputs), predictor, model, dataset, boxes)


def run_predictor(
    stage: Stage,
    predictor: Predictor,
    model: Model,
    dataset: Dataset,
    proposals: Proposals | None,
) -> dict[str, Sequence[Detections]]:
    """Collect each record's detections by each of the predictor's variants."""

    def load_input(index: int) -> ImageInput:
        return ImageInput(dataset.records[index].load(), proposals[index] if proposals else None)

    def stream_predictions(indices: Sequence[int]) -> Generator[Prediction, None, None]:
        for prediction in predictor.stream(load_input, indices):
            yield {name: _compress_masks(detections) for name, detections in prediction.items()}

    like = dict.fromkeys(predictor.variants, _compress_masks(make_empty_detections(model)))
    predictions = stage.map_stream(stream_predictions, range(len(dataset.records)), like=like)
    return {name: MappedList(itemgetter(name), predictions) for name in predictor.variants}


def _compress_masks(detections: Detections) -> Detections:
    """Cast masks to float16: they are most of the bytes, and that suffices for probabilities."""
    masks = detections.masks
    return detections if masks is None else detections._replace(masks=masks.astype(np.float16))


def make_empty_detections(model: Model) -> Detections:
    """Make detections of zero rows, with the fields and dtypes of the model's."""
    rows = np.zeros((0, 4), np.float32), np.zeros(0, np.float32), np.zeros(0, np.int32)
    side = model.settings.mask_size
    masks = np.zeros((0, side, side), np.float32) if side else None
    return Detections(*rows, np.zeros(0, bool), masks)
