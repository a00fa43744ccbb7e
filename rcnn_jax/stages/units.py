"""Ranks regions by the activations of single units of a network's last feature map."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rcnn_jax.data import Dataset
from rcnn_jax.detectors.components.crops import CropSettings, warp_regions
from rcnn_jax.detectors.precision import cast_params_for_inference
from rcnn_jax.errors import InputError
from rcnn_jax.model import Model
from rcnn_jax.model.regions import RegionRunner, compute_chunk_size, pad_to_canvas
from rcnn_jax.nets import Backbone
from rcnn_jax.ops import nms
from rcnn_jax.stages.inputs import Proposals, check_proposals, get_image_digests, get_network_inputs
from rcnn_jax.stored_names import stored_as
from rcnn_jax.structs import Array, Canvas, Tree
from rcnn_jax.training.runs import Run
from rcnn_jax.utils.padding import pad_rows, round_up_capacity

NMS_THRESHOLD = 0.1


@stored_as("Unit", "row column channel")
class Unit(NamedTuple):
    """A position in the last feature map of a crop, with zero-based indices."""

    row: int
    column: int
    channel: int


@stored_as("TopRegions", "activations images boxes channel_maxima")
class TopRegions(NamedTuple):
    """The N highest-scoring regions of each of U units, best first."""

    activations: np.ndarray
    """``[U, N]``. Entries without a region are minus infinity."""
    images: np.ndarray
    """``[U, N]``, indices of the dataset's records."""
    boxes: np.ndarray
    """``[U, N, 4]``."""
    channel_maxima: np.ndarray
    """``[U]``, the maximum over all regions and all cells of the unit's channel."""


def get_receptive_field(backbone: Backbone, unit: Unit, crop_size: int) -> np.ndarray:
    """Return the box ``[4]`` of a crop that ``unit`` depends on; by default the whole crop."""
    if (field := backbone.network.receptive_field) is None:
        return np.array([0, 0, crop_size, crop_size])
    corner = field.start + backbone.multiple * np.array([unit.column, unit.row])
    return np.concatenate([corner, corner + field.size]).clip(0, crop_size)


def top_regions(
    run: Run,
    model: Model,
    dataset: Dataset,
    proposals: Proposals,
    units: Sequence[Unit],
    count: int = 16,
) -> TopRegions:
    """Find the proposals that activate each unit most, after NMS within each image.

    Args:
        run: caches the result, and resumes an interrupted ranking.
        model: an R-CNN, of which only the backbone and the crop settings are used.
        dataset: the images to search.
        proposals: boxes ``[N, 4]`` for each image.
        units: the units to rank the regions by.
        count: the number of regions to return for each unit.

    Raises:
        InputError: if the model does not classify crops, or a unit is outside its last map.
    """
    backbone, crop = model.backbone, check_units(model, units)
    rows, columns, channels = np.transpose(units)

    def compute_activations(
        params: Tree, canvas: Canvas, boxes: Array
    ) -> tuple[jax.Array, jax.Array]:
        crops = warp_regions(backbone, crop, canvas, boxes)
        maps = _compute_last_map(backbone, params["backbone"], crops)[..., channels]
        return maps[:, rows, columns, np.arange(len(units))], maps.max(axis=(1, 2))

    @jax.jit
    @partial(jax.vmap, in_axes=(None, None, 1))
    def select_regions(boxes: Array, valid: Array, values: Array) -> tuple[jax.Array, jax.Array]:
        indices, is_selected = nms(
            boxes, values, iou_threshold=NMS_THRESHOLD, max_outputs=count, valid=valid
        )
        return jnp.where(is_selected, values[indices], -jnp.inf), jnp.asarray(boxes)[indices]

    def rank_image_regions(index: int) -> TopRegions:
        boxes = proposals[index]
        values, maxima = runner(pad_to_canvas(dataset.records[index].load()), boxes)
        padded = pad_rows(
            (boxes, np.ones(len(boxes), bool), values), round_up_capacity(len(boxes), minimum=512)
        )
        values, boxes = jax.device_get(select_regions(*padded))
        return TopRegions(
            values, np.full(values.shape, index), boxes, maxima.max(axis=0, initial=-np.inf)
        )

    def merge_rankings(best: TopRegions, other: TopRegions) -> TopRegions:
        fields = [np.concatenate(pair, axis=1) for pair in zip(best[:3], other[:3], strict=True)]
        order = np.arange(len(units))[:, None], np.argsort(-fields[0], kind="stable")[:, :count]
        values, images, boxes = (field[order] for field in fields)
        return TopRegions(
            values, images, boxes, np.maximum(best.channel_maxima, other.channel_maxima)
        )

    chunk_size = compute_chunk_size(
        run.mesh, floats_per_region=backbone.get_max_activation_size(crop.size)
    )
    params = cast_params_for_inference(model.network_params, backbone)
    runner = RegionRunner(compute_activations, params, run.mesh, chunk_size)
    shape = (len(units), count)
    no_activations = np.full(shape, -np.inf, np.float32)
    empty_ranking = TopRegions(
        no_activations,
        np.zeros(shape, int),
        np.zeros((*shape, 4), np.float32),
        no_activations[:, 0],
    )
    inputs = (
        get_network_inputs(model),
        get_image_digests(dataset),
        check_proposals(model, dataset, proposals),
    )
    stage = run.stage("units", *inputs, list(units), count)
    return stage.fold(
        merge_rankings,
        empty_ranking,
        rank_image_regions,
        range(len(proposals)),
        loaded_like=empty_ranking,
    )


def check_units(model: Model, units: Sequence[Unit]) -> CropSettings:
    """Return the model's crop settings, or raise an ``InputError`` if a unit is out of range."""
    shape = get_last_map_shape(model)
    for unit in units:
        if not all(0 <= index < size for index, size in zip(unit, shape, strict=True)):
            sizes = "{} rows, {} columns and {} channels".format(*shape)
            raise InputError(
                f"unit {','.join(map(str, unit))} is out of range: the last feature map has "
                f"{sizes}, with zero-based indices"
            )
    return _get_crop_settings(model)


def get_last_map_shape(model: Model) -> tuple[int, int, int]:
    """Return the rows, columns and channels of the last feature map of an R-CNN's crop."""
    crop_size = _get_crop_settings(model).size
    crops = np.zeros((1, crop_size, crop_size, 3), np.float32)
    last_map = jax.eval_shape(
        partial(_compute_last_map, model.backbone), model.params["backbone"], crops
    )
    return last_map.shape[1:]


def _get_crop_settings(model: Model) -> CropSettings:
    if not model.settings.crop:
        raise InputError(f"ranking units needs a model that classifies crops; got {model.method}")
    return model.settings.crop


def _compute_last_map(backbone: Backbone, params: Tree, crops: jax.Array) -> jax.Array:
    return backbone.compute_last_map(params, backbone.normalise(crops)).astype(jnp.float32)
