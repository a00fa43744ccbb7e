"""The region features that SVMs and box regressors are trained on: a model's, or a function's."""

import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, override

import jax
import numpy as np
from jax.sharding import Mesh
from numpy.typing import ArrayLike

from rcnn_jax.data import Dataset, Record
from rcnn_jax.errors import InputError, add_error_context
from rcnn_jax.model import Model
from rcnn_jax.model.extractors import MIN_FEATURE_CAPACITY
from rcnn_jax.model.regions import validate_boxes
from rcnn_jax.stages.inputs import (
    Proposals,
    check_proposal_count,
    get_image_digests,
    get_label_inputs,
    get_network_inputs,
    get_training_inputs,
    sample_proposals,
)
from rcnn_jax.structs import Array, Tree
from rcnn_jax.training import hosts
from rcnn_jax.training.cache_keys import fingerprint
from rcnn_jax.utils.disk_list import MappedList
from rcnn_jax.utils.padding import pad_rows, round_up_capacity

logger = logging.getLogger(__name__)

FUNCTION_LAYER = "features"
"""The name of a ``FunctionFeatures``' only layer, in checkpoints and log messages."""
PROBE_PROPOSAL_COUNT = 16
HOST_TOLERANCE = 0.01
"""Hosts' probe features may differ by this fraction of the largest value, as rounding."""

type FeatureFn = Callable[[np.ndarray, np.ndarray], ArrayLike]
"""Maps a uint8 RGB image ``[H, W, 3]`` and float32 boxes ``[N, 4]`` to features ``[N, D]``."""


class FeatureSource(ABC):
    """A data set with proposals, and a way to compute the features of its images' regions."""

    dataset: Dataset
    proposals: Proposals
    feature_sizes: Mapping[str, int]
    """The ``D`` of each layer."""
    network_inputs: Tree
    """The cache-key inputs that determine a region's features."""
    training_inputs: Tree
    """The cache-key inputs of a stage that trains on these features."""

    def list_images_with_proposals(self) -> list[int]:
        """List the indices of the images that have proposals, or ``[0]`` if none has any."""
        return [index for index, boxes in enumerate(self.proposals) if len(boxes)] or [0]

    @abstractmethod
    def load_image(self, record: Record) -> Any:
        """Decode an image for ``compute_features``. This is host work, so call it in a thread."""

    @abstractmethod
    def compute_features(
        self, image: Any, boxes: np.ndarray, layers: Sequence[str], capacity: int | None = None
    ) -> Mapping[str, Array]:
        """Compute each layer's features, padded to ``capacity`` rows or to a power of 2."""

    @abstractmethod
    def download_rows(self, record: Record, boxes: np.ndarray, head: Callable[..., Tree]) -> Tree:
        """Apply ``head`` to all layers' features, and return one NumPy row for each box."""


class ModelFeatures(FeatureSource):
    """The features of a model's network, which stay on the devices of ``mesh``."""

    def __init__(self, model: Model, dataset: Dataset, proposals: Proposals, mesh: Mesh) -> None:
        self.training_inputs = get_training_inputs(model, dataset, proposals)
        self.network_inputs = get_network_inputs(model)
        self.dataset, self.proposals = dataset, MappedList(np.asarray, proposals)
        self.feature_sizes = model.settings.get_feature_sizes(model.backbone)
        self._extractor = model.make_region_extractor(mesh)

    @override
    def load_image(self, record: Record) -> Any:
        return self._extractor.upload_image(record.load())

    @override
    def compute_features(
        self, image: Any, boxes: np.ndarray, layers: Sequence[str], capacity: int | None = None
    ) -> Mapping[str, Array]:
        return self._extractor.compute_features(image, boxes, layers, capacity)

    @override
    def download_rows(self, record: Record, boxes: np.ndarray, head: Callable[..., Tree]) -> Tree:
        return self._extractor.download_rows(record.load(), boxes, head)


class FunctionFeatures(FeatureSource):
    """The validated results of a user's function, as the layer ``FUNCTION_LAYER``.

    The function's code and its result for one probe image form the cache key, because the code does
    not show the weights that it uses.
    """

    def __init__(self, function: FeatureFn, dataset: Dataset, proposals: Proposals) -> None:
        if not callable(function):
            raise InputError(f"compute_features must be a function; got {type(function).__name__}")
        if proposals is None:
            raise InputError("proposals must hold each image's boxes; got None")
        check_proposal_count(dataset, proposals)
        for record, boxes in zip(dataset.records, proposals, strict=True):
            with add_error_context(f"proposals of image {record.id}"):
                validate_boxes(boxes)
        self.dataset, self.proposals = dataset, MappedList(validate_boxes, proposals)
        self._function, self._lock, self.feature_sizes = function, threading.Lock(), {}
        # Before the first call, which may change the function's state.
        function_key = fingerprint(function)
        self.network_inputs = function_key, self._compute_probe_features()
        digests, labels = get_image_digests(dataset), get_label_inputs(dataset)
        self.training_inputs = self.network_inputs, digests, labels, self.proposals

    @override
    def load_image(self, record: Record) -> tuple[str, np.ndarray]:
        return record.id, record.load()

    @override
    def compute_features(
        self, image: Any, boxes: np.ndarray, layers: Sequence[str], capacity: int | None = None
    ) -> Mapping[str, Array]:
        capacity = capacity or round_up_capacity(len(boxes), minimum=MIN_FEATURE_CAPACITY)
        return {FUNCTION_LAYER: pad_rows(self._call_function(image, boxes), capacity)}

    @override
    def download_rows(self, record: Record, boxes: np.ndarray, head: Callable[..., Tree]) -> Tree:
        rows = head(self.compute_features(self.load_image(record), boxes, [FUNCTION_LAYER]))
        return jax.tree.map(lambda column: np.asarray(column)[: len(boxes)], rows)

    def _compute_probe_features(self) -> np.ndarray:
        """Compute the features of one image's objects and some proposals, and record ``D``."""
        records = self.dataset.records
        index = next((i for i, record in enumerate(records) if len(record.objects.boxes)), None)
        if index is None:
            raise InputError(f"{self.dataset.name}: has no objects to train on")
        proposals = sample_proposals(self.proposals, index, PROBE_PROPOSAL_COUNT)
        boxes = np.concatenate([records[index].objects.boxes, proposals])
        features = self._call_function(self.load_image(records[index]), boxes)
        self.feature_sizes = {FUNCTION_LAYER: features.shape[1]}
        if not np.array_equal(
            features, self._call_function(self.load_image(records[index]), boxes)
        ):
            logger.warning(
                "compute_features returned different values in two calls on image %s, so this "
                "stage cannot be resumed or reused. Is dropout or random augmentation enabled?",
                records[index].id,
            )
        # The hosts must agree on the cache key, although their devices may round differently.
        reference = hosts.broadcast_from_first(features)
        tolerance = HOST_TOLERANCE * np.abs(reference).max()
        is_close = reference.shape == features.shape and np.allclose(
            features, reference, 0, tolerance
        )
        return reference if is_close else features

    def _call_function(self, loaded: tuple[str, np.ndarray], boxes: np.ndarray) -> np.ndarray:
        (image_id, image), feature_count = loaded, self.feature_sizes.get(FUNCTION_LAYER)
        if feature_count and not len(boxes):
            return np.zeros((0, feature_count), np.float32)
        location = f"compute_features on image {image_id}"
        with self._lock:  # The function need not be thread-safe, and may reuse its output buffer.
            result: Any = self._function(image, np.array(boxes, np.float32))
            if hasattr(result, "detach"):  # a PyTorch tensor, which may need a gradient or a copy
                result = result.detach().float().cpu().numpy()
            with add_error_context(f"{location} must return a numeric array"):
                features = np.array(result, np.float32)
        expected_shape = len(boxes), feature_count or max((*features.shape[-1:], 1))
        if features.shape != expected_shape:
            expected = f"[{len(boxes)}, {feature_count or 'D'}] for {len(boxes)} boxes"
            raise InputError(
                f"{location} returned shape {list(features.shape)}; expected {expected}"
            )
        if not (is_finite := np.isfinite(features).all(axis=1)).all():
            raise InputError(
                f"{location} returned NaN or infinity for {np.sum(~is_finite)} of {len(boxes)} "
                f"boxes, such as {boxes[is_finite.argmin()].tolist()}"
            )
        return features
