"""What the stages share: the inputs of their cache keys, and checks of their arguments."""

from collections.abc import Callable, Sequence

import jax
import numpy as np

from rcnn_jax.data import Dataset
from rcnn_jax.errors import InputError
from rcnn_jax.model import Model
from rcnn_jax.stored_names import has_schema
from rcnn_jax.structs import Array, Tree, Truth
from rcnn_jax.utils.disk_list import MappedList
from rcnn_jax.utils.padding import pad_rows, round_up_capacity

type Proposals = Sequence[np.ndarray]
"""Boxes ``[N, 4]`` for each record of a data set, in its order."""


def get_network_inputs(model: Model) -> Tree:
    """Return all that a model's features depend on, for cache keys."""
    settings = model.settings
    # A user's subclass may read any of its fields anywhere, so all of it is in every key.
    custom_settings = () if has_schema(type(settings)) else (settings,)
    return model.backbone, *settings.get_network_key(), model.network_params, *custom_settings


def get_image_digests(dataset: Dataset) -> Tree:
    """Return the digest of each image's content, for cache keys."""
    return [record.digest for record in dataset.records]


def get_label_inputs(dataset: Dataset) -> Tree:
    """Return the class count and each image's ground truth, for cache keys."""
    objects = [(record.truth, len(record.objects.boxes)) for record in dataset.records]
    return len(dataset.classes), objects


def get_training_inputs(model: Model, dataset: Dataset, proposals: Proposals | None) -> Tree:
    """Check the arguments of a stage that trains on regions, and return its cache-key inputs."""
    if model.classes != dataset.classes:
        raise InputError(f"{dataset.name}: its classes differ from the model's")
    if not any(len(record.objects.boxes) for record in dataset.records):
        raise InputError(f"{dataset.name}: has no objects to train on")
    boxes = check_proposals(model, dataset, proposals)
    return get_network_inputs(model), get_image_digests(dataset), get_label_inputs(dataset), boxes


def check_proposals(
    model: Model, dataset: Dataset, proposals: Proposals | None
) -> Proposals | None:
    """Check that ``proposals`` suit the model and the data set, and return them as arrays."""
    if proposals is None:
        if model.needs_proposals:
            raise InputError(f"{dataset.name}: proposals is None, but {model.method!r} needs them")
        return None
    check_proposal_count(dataset, proposals)
    return MappedList(np.asarray, proposals)  # so that every kind of sequence has the same key


def check_proposal_count(dataset: Dataset, proposals: Proposals) -> None:
    """Raise an ``InputError`` unless ``proposals`` has one entry for each record."""
    if len(proposals) != len(dataset.records):
        counts = f"{len(dataset.records)} images, but proposals for {len(proposals)}"
        raise InputError(f"{dataset.name}: has {counts}")


def sample_proposals(proposals: Proposals, index: int, count: int | None) -> np.ndarray:
    """Sample up to ``count`` of image ``index``'s proposals, with ``index`` as the seed."""
    return np.random.default_rng(index).permutation(proposals[index])[:count]


def pad_truth(truth: Truth) -> Truth:
    """Pad the ground truth to 64 objects times a power of 2."""
    return pad_rows(truth, round_up_capacity(len(truth.boxes), minimum=64))


def jit_with_truth[Rows](
    function: Callable[[Array, Truth], Rows],
) -> Callable[[np.ndarray, Truth], Rows]:
    """Compile ``function(boxes, truth)`` for any row counts. The result returns NumPy rows."""
    compiled = jax.jit(function)

    def call_padded(boxes: np.ndarray, truth: Truth) -> Rows:
        capacity = round_up_capacity(len(boxes), minimum=4096)
        rows = compiled(pad_rows(boxes, capacity), pad_truth(truth))
        return jax.tree.map(lambda column: column[: len(boxes)], jax.device_get(rows))

    return call_padded
