"""A region's two feature vectors: ``full`` from its whole box, and ``fg`` from its mask alone."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import numpy as np
from jax.sharding import Mesh

from rcnn_jax.data.canvases import ImageSettings
from rcnn_jax.data.crops import crop_window
from rcnn_jax.detectors.components.classifier import check_layer, get_crop_feature_sizes
from rcnn_jax.detectors.components.roi_features import MapSettings, RoIFeatureExtractor
from rcnn_jax.detectors.precision import cast_params_for_inference
from rcnn_jax.detectors.rcnn import CropSettings
from rcnn_jax.errors import InputError, require_positive
from rcnn_jax.model.regions import compute_chunk_size
from rcnn_jax.nets import Backbone
from rcnn_jax.ops import context_boxes
from rcnn_jax.proposals.masks import Partition
from rcnn_jax.stored_names import stored_as
from rcnn_jax.structs import Canvas, Tree
from rcnn_jax.training.sharding import jit_round_robin
from rcnn_jax.utils.padding import pad_rows

KINDS = {"full": ("full",), "fg": ("fg",), "full+fg": ("full", "fg")}

type RegionFeatureFn = Callable[[np.ndarray, Partition], dict[str, np.ndarray]]
"""Maps an image and its regions to the features ``full`` and ``fg``, each ``[N, D]``."""


@stored_as("FeatureSettings", "crop layer shared_side grid")
@dataclass(frozen=True)
class FeatureSettings:
    """How a region's features are computed. The defaults are the paper's."""

    crop: CropSettings = CropSettings()
    """How a region is warped to the network's input."""
    layer: str | None = None
    """The layer to read. None is fc6 if the backbone has it, and otherwise pool5."""
    shared_side: int | None = None
    """Instead of warping, resize the image to this short side and pool from its feature map."""
    grid: int = 2
    """The side of a region that is pooled from the shared map."""

    def __post_init__(self) -> None:
        require_positive(self, "shared_side", "grid")
        if self.shared_side and (self.layer or self.crop.square):
            raise InputError(
                f"layer={self.layer!r} and crop.square={self.crop.square} apply to warped regions, "
                f"so shared_side must be None; got {self.shared_side}"
            )


def region_features(
    backbone: Backbone, params: Tree, settings: FeatureSettings, mesh: Mesh
) -> RegionFeatureFn:
    """Create the function that computes the features of an image's regions.

    Args:
        backbone: the network.
        params: its parameters, as ``load_weights`` returns them.
        settings: selects warped crops or pooling from one feature map.
        mesh: the devices to run on.

    Returns:
        A function from an image and its ``Partition`` to ``full`` and ``fg``, each ``[N, D]``.
    """
    make_feature_fn = _make_pooling_fn if settings.shared_side else _make_warping_fn
    params = cast_params_for_inference({"backbone": params}, backbone)
    return make_feature_fn(backbone, params, settings, mesh)


def _make_warping_fn(
    backbone: Backbone, params: Tree, settings: FeatureSettings, mesh: Mesh
) -> RegionFeatureFn:
    crop, fill_colour = settings.crop, np.rint(backbone.mean).astype(np.uint8)
    sizes = get_crop_feature_sizes(backbone, crop.size)
    layer = check_layer(settings.layer or ("fc6" if backbone.has_dense else "pool5"), sizes)
    compute_layer = jit_round_robin(
        lambda params, crops: backbone.apply(params["backbone"], crops)[layer], params, mesh
    )
    chunk_size = (
        compute_chunk_size(mesh, floats_per_region=backbone.get_max_activation_size(crop.size)) // 4
    )
    make_crop = partial(crop_window, size=crop.size, fill=backbone.mean)

    def compute_features(image: np.ndarray, regions: Partition) -> dict[str, np.ndarray]:
        windows = np.asarray(context_boxes(regions.compute_boxes(), **vars(crop)))
        rows = [np.zeros((0, sizes[layer]), "f")]
        for start in range(0, len(windows), chunk_size):
            crops = [
                make_crop(pixels, window)
                for index, window in enumerate(windows[start : start + chunk_size], start)
                for pixels in (
                    image,
                    np.where(regions.get_mask(index)[..., None], image, fill_colour),
                )
            ]
            rows.append(compute_layer(pad_rows(np.stack(crops), 2 * chunk_size)))
        features = np.concatenate(rows)[: 2 * len(windows)]
        return {"full": features[0::2], "fg": features[1::2]}

    return compute_features


def _make_pooling_fn(
    backbone: Backbone, params: Tree, settings: FeatureSettings, mesh: Mesh
) -> RegionFeatureFn:
    """Weight the cells by the mask, as in convolutional feature masking (Dai et al., 2015)."""
    side = settings.shared_side or 0
    crop = settings.crop
    extractor = RoIFeatureExtractor(backbone, MapSettings())
    image_settings = ImageSettings((side,), 5 * side // 3, multiple=backbone.multiple)

    def encode(params: Tree, canvas: Canvas) -> jax.Array:
        return extractor.compute_image_maps(params, canvas).maps[0].astype(np.float32)

    encode_canvas = jit_round_robin(encode, params, mesh)

    def compute_features(image: np.ndarray, regions: Partition) -> dict[str, np.ndarray]:
        canvas, factors = image_settings.fit_in_float32(image, side)
        cells, scale = np.asarray(encode_canvas(canvas)), factors / backbone.stride
        height, width, _ = cells.shape
        rows, columns = (
            ((np.arange(image.shape[axis]) + 0.5) * scale[1 - axis]).astype(int) for axis in (0, 1)
        )
        mask_pixel_counts = regions.count_label_pixels(
            rows[:, None] * width + columns, height * width
        )
        boxes = regions.compute_boxes() * scale
        margin = crop.context / (crop.size - 2 * crop.context)
        enlarged_boxes = boxes + margin * (boxes - np.roll(boxes, 2, axis=1))
        is_in_image = np.outer(
            np.arange(height) <= rows[-1], np.arange(width) <= columns[-1]
        ).ravel()
        weights = {
            "full": _compute_bin_weights(enlarged_boxes, settings.grid, height, width)
            * is_in_image,
            "fg": _compute_bin_weights(boxes, settings.grid, height, width)
            * mask_pixel_counts[:, None],
        }
        return {name: _compute_weighted_means(weights[name], cells) for name in weights}

    return compute_features


def _compute_bin_weights(boxes: np.ndarray, grid: int, height: int, width: int) -> np.ndarray:
    """Compute ``[N, bins, H W]``, the fraction of each cell that lies in each bin of each box."""

    def compute_overlaps(starts: np.ndarray, stops: np.ndarray, length: int) -> np.ndarray:
        edges = np.linspace(starts, stops, grid + 1, axis=1, dtype=np.float32)
        return np.diff((edges[..., None] - np.arange(length, dtype=np.float32)).clip(0, 1), axis=1)

    x1, y1, x2, y2 = boxes.T
    rows, columns = compute_overlaps(y1, y2, height), compute_overlaps(x1, x2, width)
    fractions = np.einsum("nih,njw->nijhw", rows, columns)
    return fractions.reshape(len(boxes), grid * grid, height * width)


def _compute_weighted_means(weights: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """Average ``cells`` per bin, normalised per region, so that a bin's norm encodes the shape."""
    region_count, bin_count, cell_count = weights.shape
    weights = weights * (bin_count / np.maximum(weights.sum(axis=(1, 2), keepdims=True), 1e-9))
    means = weights.reshape(-1, cell_count) @ cells.reshape(cell_count, -1)
    return means.reshape(region_count, bin_count * cells.shape[2])
