"""A detector with its classes and parameters, at any point of its training."""

import threading
from collections.abc import Callable, Generator, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from numpy.typing import ArrayLike

from rcnn_jax.data import Dataset
from rcnn_jax.data.identity import ImageSet
from rcnn_jax.detectors.base import Detector
from rcnn_jax.detectors.components.classifier import check_layer
from rcnn_jax.detectors.components.refinement import VOTING, Refinement
from rcnn_jax.detectors.components.roi_features import NETWORK_PARTS
from rcnn_jax.detectors.rcnn import RCNNSettings
from rcnn_jax.detectors.spec import DetectorSpec
from rcnn_jax.errors import InputError, require_positive
from rcnn_jax.kernels import uses_cpu_kernels
from rcnn_jax.model.extractors import RegionExtractor, make_region_extractor, select_layers
from rcnn_jax.model.predictors import ImageInput, Predictor, TilePredictor, make_predictor
from rcnn_jax.model.regions import validate_boxes, validate_image
from rcnn_jax.model.results import Result
from rcnn_jax.model.rpn_proposals import make_propose_fn
from rcnn_jax.model.selection import make_selection
from rcnn_jax.model.sources import Source, iterate_images
from rcnn_jax.model.streaming import stream_results
from rcnn_jax.model.validation import check_components, check_params
from rcnn_jax.nets import Backbone
from rcnn_jax.nets.precision import describe_precision
from rcnn_jax.proposals import SearchSettings, propose
from rcnn_jax.structs import Detections, Tree
from rcnn_jax.training.losses import LossCurves
from rcnn_jax.training.sharding import make_device_mesh

_COMPILATION_LOCK = threading.Lock()


@dataclass(frozen=True, eq=False)
class Model:
    """An immutable record of a detector. Call it on an image to get ``Detections``."""

    classes: tuple[str, ...]
    """The class names, which a detection's label indexes."""
    backbone: Backbone
    """The backbone's architecture and preprocessing."""
    params: Tree = field(repr=False)
    """The parameters by part. At first only the network's; the training stages add the heads."""
    settings: DetectorSpec = field(default_factory=RCNNSettings)
    """The detector's specification, such as a ``FasterSettings``."""
    search: SearchSettings = field(default_factory=SearchSettings)
    """The selective search that supplies proposals, if the detector needs them."""
    threshold: float = 0.0
    """The default minimum score of a returned detection."""
    tile: int | None = None
    """The side of the tiles that large images are searched in, or None for no tiling."""
    losses: LossCurves = field(default_factory=dict, repr=False)
    """The training curves: 100 means of each loss term, and their ``step``."""
    training_images: ImageSet | None = field(default=None, repr=False)
    """Supports ``record in model.training_images``. None if they were not recorded."""
    uses_imported_proposals: bool = False
    """Whether it was trained on proposals from a file, instead of on those of ``search``."""
    _compiled: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        require_positive(self, "tile")
        check_params(self.backbone, self.settings, len(self.classes), self.params)

    @classmethod
    def start(
        cls,
        classes: Sequence[str],
        backbone: Backbone,
        pretrained: Tree,
        settings: DetectorSpec,
        *,
        seed: int = 0,
        **fields: Any,
    ) -> "Model":
        """Create a model without heads, for the stages to train.

        Args:
            classes: the class names, as in the data set.
            backbone: the backbone's architecture.
            pretrained: the backbone's parameters.
            settings: the detector's specification.
            seed: initialises the network's layers that ``pretrained`` lacks.
            **fields: any other fields of the model.
        """
        check_components(backbone, settings)
        params = settings.init_network(backbone, pretrained, jax.random.key(seed))
        return cls(tuple(classes), backbone, jax.device_get(params), settings, **fields)

    @property
    def method(self) -> str:
        """The detector's name, such as ``faster``."""
        return self.settings.method

    @cached_property
    def detector(self) -> Detector:
        """The pure ``(init, loss, predict)`` functions, which take ``params``."""
        return self.settings.build(self.backbone, num_classes=len(self.classes))

    @property
    def layers(self) -> dict[str, str]:
        """The layer that each head reads."""
        return self.settings.get_head_layers(self.backbone)

    @property
    def variants(self) -> list[str]:
        """The ways to detect that the heads allow, best last."""
        return self.settings.list_variants(self.params)

    @property
    def needs_proposals(self) -> bool:
        """Whether it classifies boxes from selective search or a file."""
        return self.settings.needs_proposals

    @property
    def has_svm_scores(self) -> bool:
        """Whether its scores are unbounded SVM margins, and not probabilities."""
        return "svm" in self.params

    @property
    def network_params(self) -> Tree:
        """The parameters without the heads."""
        return {part: self.params[part] for part in NETWORK_PARTS if part in self.params}

    def get_feature_size(self, head: str) -> int:
        """Return the number of features that ``head`` reads."""
        return self.settings.get_feature_sizes(self.backbone)[self.layers[head]]

    def with_params(self, **params: Tree) -> "Model":
        """Return the model with these top-level parts of ``params`` added or replaced."""
        return replace(self, params={**self.params, **params})

    def record_training(self, dataset: Dataset) -> "Model":
        """Return the model with the images of ``dataset`` among its ``training_images``."""
        if self.training_images is None and self.variants:  # Its earlier images are unknown.
            return self
        images = ImageSet.from_records(dataset.records) | (self.training_images or ImageSet())
        return replace(self, training_images=images)

    def refined(self, **options: Any) -> "Model":
        """Return the model with other test-time options, which are fields of ``Refinement``.

        ``voting`` may also be ``"voc"``, ``"coco"`` or ``"off"``.
        """
        if isinstance(name := options.get("voting"), str):
            options["voting"] = (VOTING | {"off": None}).get(name, name)
        settings = self.settings.with_refinement(replace(self.settings.refine, **options))
        return self if settings is self.settings else replace(self, settings=settings)

    def unrefined(self) -> "Model":
        """Return the model with all test-time options off."""
        return self.refined(**vars(Refinement()))

    def truncated(self, fc6: int, fc7: int) -> "Model":
        """Return a faster model, whose fc6 and fc7 are truncated SVDs of these ranks.

        Raises:
            InputError: for R-CNN, for a truncated model, or if a rank exceeds its layer's.
        """
        settings, params = self.settings.truncate_dense_layers(self.params, (fc6, fc7))
        return replace(self, settings=settings, params=params)

    def __call__(
        self,
        image: np.ndarray,
        boxes: ArrayLike | None = None,
        *,
        threshold: float | None = None,
        tile: int | None = None,
    ) -> Detections:
        """Detect objects in an image, and return them best first.

        Args:
            image: uint8 RGB pixels ``[H, W, 3]``.
            boxes: proposals ``[N, 4]`` to use instead of selective search's or the RPN's.
            threshold: the minimum score, instead of the model's. Evaluation needs ``-inf``.
            tile: also search overlapping tiles of this side, instead of the model's.
        """
        threshold = self.threshold if threshold is None else threshold
        (prediction,) = self._get_predictor(tile)([ImageInput(image, boxes, threshold)])
        (detections,) = prediction.values()
        return detections.above(threshold)

    def predict(
        self,
        source: Source | Iterable[Source],
        *,
        threshold: float | None = None,
        classes: str | int | Iterable[str | int] | None = None,
        tile: int | None = None,
        frame_stride: int = 1,
        on_error: Callable[[InputError], None] | None = None,
    ) -> Generator[Result, None, None]:
        """Yield a ``Result`` for each image or video frame of ``source``, in order.

        Images are decoded in threads and batched, a bounded number ahead of the caller's loop.

        Args:
            source: the path of an image, a video or a directory of both; a Pillow image; an RGB
                array ``[H, W, 3]`` or ``[B, H, W, 3]``; or any iterable of those.
            threshold: the minimum score, instead of the model's.
            classes: the names or labels of the classes to keep, by default all.
            tile: also search overlapping tiles of this side, instead of the model's.
            frame_stride: process every n-th frame of a video, from the first.
            on_error: called with the error of each unreadable input, which is then skipped.

        Raises:
            InputError: at once, if an option is invalid. Without ``on_error``, also for an
                unreadable input, after the results before it.
        """
        selection = make_selection(
            self.classes,
            classes,
            self.threshold if threshold is None else threshold,
            has_svm_scores=self.has_svm_scores,
        )
        images = iterate_images(source, frame_stride)
        return stream_results(self._get_predictor(tile), images, selection, on_error)

    def proposals(self, image: np.ndarray) -> np.ndarray:
        """Return the boxes ``[N, 4]`` that it classifies: selective search's, then the RPN's."""
        search_boxes = [propose(image, self.search)] if self.needs_proposals else []
        rpn_boxes = [self.rpn_proposals(image)] if self.settings.rpn else []
        return np.concatenate([np.zeros((0, 4), np.float32), *search_boxes, *rpn_boxes])

    def rpn_proposals(self, image: np.ndarray) -> np.ndarray:
        """Return the RPN's boxes ``[N, 4]``, best first."""
        build = partial(make_propose_fn, self.backbone, self.settings, self.params)
        return self._get_compiled("proposals", build)(validate_image(image))

    def features(self, image: np.ndarray, boxes: ArrayLike, layer: str | None = None) -> np.ndarray:
        """Compute the features ``[N, D]`` of ``boxes [N, 4]``, by default in the scoring layer."""
        layer = layer or self.layers["svm" if self.has_svm_scores else "softmax"]
        return self.extractor([layer])(validate_image(image), validate_boxes(boxes))[layer]

    def extractor(
        self, layers: Sequence[str], mesh: Mesh | None = None
    ) -> Callable[[np.ndarray, np.ndarray], dict[str, np.ndarray]]:
        """Make a function from an image and boxes ``[N, 4]`` to the features of ``layers``."""
        for layer in layers:
            check_layer(layer, self.settings.get_feature_sizes(self.backbone))
        return partial(self.make_region_extractor(mesh).download_rows, head=select_layers(layers))

    def make_region_extractor(self, mesh: Mesh | None = None) -> RegionExtractor:
        """Put the network on ``mesh``, by default all local devices. Features stay there."""
        build = partial(make_region_extractor, self.backbone, self.settings, self.params)
        return build(mesh) if mesh else self._get_compiled("features", build)

    def make_predictor(
        self,
        variants: Sequence[str] | None = None,
        mesh: Mesh | None = None,
        *,
        params: Tree | None = None,
    ) -> Predictor:
        """Put the detector on the devices, to detect in many images. See also ``add_tiling``.

        Args:
            variants: by default all that the heads allow.
            mesh: by default all of this host's devices.
            params: replaces the model's own. Inputs that are cached feature maps need no
                ``backbone`` in it.

        Raises:
            InputError: if the model has no heads, or lacks those of one of ``variants``.
        """
        return make_predictor(
            self.backbone,
            self.settings,
            params or self.params,
            mesh or make_device_mesh(),
            class_count=len(self.classes),
            variants=variants,
            propose=partial(propose, settings=self.search) if self.needs_proposals else None,
        )

    def add_tiling(self, predictor: Predictor, tile: int | None = None) -> Predictor:
        """Make ``predictor`` also search tiles of side ``tile``, by default the model's if any."""
        tile = self.tile if tile is None else tile
        return predictor if tile is None else TilePredictor(predictor, tile)

    def _get_predictor(self, tile: int | None) -> Predictor:
        """Return the cached predictor of the best variant, with tiling."""
        predictor = self._get_compiled("detect", partial(self.make_predictor, self.variants[-1:]))
        return self.add_tiling(predictor, tile)

    def _get_compiled(self, name: str, build: Callable[[Mesh], Any]) -> Any:
        """Return the cached result of ``build``, which runs once even with several threads."""
        # The result holds parameters in this precision, and a program with these operators.
        key = name, describe_precision(), uses_cpu_kernels()
        with _COMPILATION_LOCK:
            if key not in self._compiled:
                self._compiled[key] = build(make_device_mesh())
            return self._compiled[key]
