"""Training batches of whole images, for the detectors on a shared feature map."""

from collections import defaultdict
from functools import lru_cache

import cv2
import jax
import jax.numpy as jnp
import numpy as np

from rcnn_jax.data import Dataset, Record, boxed_masks
from rcnn_jax.data.canvases import ImageSettings
from rcnn_jax.data.label_maps import rasterize_labels
from rcnn_jax.stages.feature_cache import FeatureCache
from rcnn_jax.stages.inputs import Proposals
from rcnn_jax.structs import Array, BackboneOutput, Canvas, Example, Regions, Tree
from rcnn_jax.training.loop import ALL_ROWS, Batches
from rcnn_jax.utils.padding import pad_rows, round_up_capacity

MIN_OBJECT_CAPACITY = 64
MASK_SIDE = 56
"""Twice the side of the mask head's targets, which are cropped from these masks."""
UNKNOWN_LABEL = -1


def example_batches(
    dataset: Dataset,
    proposals: Proposals | None,
    sizes: ImageSettings,
    *,
    masks: bool = False,
    pixel_labels: bool = False,
    seed: int = 0,
    maps: FeatureCache | None = None,
    mirror: bool = True,
    includes_difficult: bool = False,
) -> Batches:
    """Make a function that returns the batch of any step, going through the images in epochs.

    A batch holds images that share a canvas shape. No object is omitted for lack of room: a
    crowded batch gets a larger capacity.

    Args:
        dataset: the training images.
        proposals: each image's boxes, or None for a detector that needs none.
        sizes: how images are scaled.
        masks: whether examples have each object's mask.
        pixel_labels: whether examples have each pixel's class.
        seed: decides the order of the images.
        maps: cached feature maps, which examples then hold instead of pixels.
        mirror: whether half of the images are flipped.
        includes_difficult: whether examples have difficult objects, except crowds and in tiles.

    Returns:
        ``batches(rng, batch_size, step)``, which returns a batched ``Example`` and its images' ids.
    """
    records, indices_by_shape = dataset.records, defaultdict(list)
    for index, record in enumerate(records):
        shape = sizes.compute_canvas_shape((record.height, record.width), sizes.short_sides[-1])
        indices_by_shape[shape].append(index)
    region_capacity = max(map(len, proposals)) if proposals else 0

    @lru_cache(4)
    def shuffle_epoch(epoch: int, batch_size: int) -> np.ndarray:
        """Return image indices ``[steps, batch_size]``. A short batch repeats its group's first."""
        rng = np.random.default_rng([seed, epoch, batch_size])
        orders = (rng.permutation(indices) for indices in indices_by_shape.values())
        rows = [np.resize(order, (-(-len(order) // batch_size), batch_size)) for order in orders]
        return rng.permutation(np.vstack(rows))

    def load_batch(
        rng: np.random.Generator, batch_size: int, step: int, rows: slice = ALL_ROWS
    ) -> tuple[Tree, list[str]]:
        epoch, batch_index = divmod(step, len(shuffle_epoch(0, batch_size)))
        indices = shuffle_epoch(epoch, batch_size)[batch_index].tolist()
        short_side, flips = int(rng.choice(sizes.short_sides)), rng.random(batch_size) < 0.5
        examples = [
            make_training_example(
                records[index],
                proposals[index] if proposals else None,
                sizes,
                short_side,
                masks=masks,
                background=len(dataset.classes) if pixel_labels else None,
                mirror=bool(is_flipped and mirror),
                maps=maps,
                includes_difficult=includes_difficult,
            )
            for index, is_flipped in zip(indices[rows], flips[rows], strict=True)
        ]
        # From the whole batch, so that every host's rows have the same shapes.
        batch_records = [records[index] for index in indices]
        object_count = max(
            int(_mark_trained_objects(record, includes_difficult).sum()) for record in batch_records
        )
        object_capacity = round_up_capacity(object_count, minimum=MIN_OBJECT_CAPACITY)
        image_shapes = [(record.height, record.width) for record in batch_records]
        canvas_shape = np.max(
            [sizes.compute_canvas_shape(shape, short_side) for shape in image_shapes], 0
        )
        capacities = canvas_shape, object_capacity, region_capacity
        padded = [_pad_example(example, *capacities) for example in examples]
        return jax.tree.map(_stack_arrays, *padded), [record.id for record in batch_records]

    return load_batch


def make_training_example(
    record: Record,
    boxes: np.ndarray | None,
    sizes: ImageSettings,
    short_side: int,
    *,
    masks: bool,
    mirror: bool,
    background: int | None = None,
    maps: FeatureCache | None = None,
    includes_difficult: bool = False,
) -> Example:
    """Scale and optionally flip one image with its proposals ``boxes``, without padding any rows.

    The example has pixel labels if the ``background`` label is given.
    """
    columns = slice(None, None, -1 if mirror else 1)
    factors = sizes.compute_scale_factors((record.height, record.width), short_side)
    canvas: Canvas | BackboneOutput = (
        maps.read(record, mirror) if maps else sizes.fit(record.load()[:, columns], short_side)[0]
    )

    def transform_boxes(boxes: Tree) -> np.ndarray:
        x1, y1, x2, y2 = (scaled := boxes * factors).T
        mirrored = np.column_stack([canvas.extent[1] - x2, y1, canvas.extent[1] - x1, y2])
        return np.asarray(mirrored if mirror else scaled, np.float32)

    def make_pixel_labels(background: int) -> np.ndarray:
        shape = record.height, record.width
        labels = np.full(sizes.compute_canvas_shape(shape, short_side), UNKNOWN_LABEL, np.int16)
        if record.masks:
            height, width = sizes.compute_scaled_shape(shape, short_side)
            label_map = rasterize_labels(
                record, background=background, first_label=0, void=UNKNOWN_LABEL
            )
            scaled = cv2.resize(label_map, (width, height), interpolation=cv2.INTER_NEAREST_EXACT)
            labels[:height, : canvas.extent[1]][:, columns][:, :width] = scaled
        return labels

    is_trained = _mark_trained_objects(record, includes_difficult)
    truth = jax.tree.map(lambda field: field[is_trained], record.truth)
    return Example(
        canvas,
        truth._replace(boxes=transform_boxes(truth.boxes)),
        None if boxes is None else Regions(transform_boxes(boxes), np.ones(len(boxes), bool)),
        boxed_masks(record, size=MASK_SIDE)[is_trained, :, columns] if masks else None,
        None if background is None else make_pixel_labels(background),
    )


def _mark_trained_objects(record: Record, includes_difficult: bool) -> np.ndarray:
    # In a COCO file the flag marks crowds, and in a tile also the objects that it cuts.
    has_only_single_objects = record.coco_id is None and record.parent is None
    return np.asarray(~record.truth.difficult | (includes_difficult and has_only_single_objects))


def _pad_example(
    example: Example, canvas_shape: np.ndarray, object_capacity: int, region_capacity: int
) -> Example:
    """Pad the rows, and the canvas too: images that share one at one scale may not at another."""

    def pad_to_canvas(array: Array, fill_value: int) -> Array:
        widths = [*(canvas_shape - array.shape[:2]), 0][: array.ndim]
        if not any(widths):  # the usual case, in which np.pad would still copy
            return array
        return np.pad(array, [(0, width) for width in widths], constant_values=fill_value)

    canvas, labels = example.canvas, example.pixel_labels
    if isinstance(canvas, Canvas):
        canvas = canvas._replace(pixels=pad_to_canvas(canvas.pixels, 0))
    return Example(
        canvas,
        pad_rows(example.truth, object_capacity),
        pad_rows(example.regions, region_capacity),
        pad_rows(example.masks, object_capacity),
        None if labels is None else pad_to_canvas(labels, UNKNOWN_LABEL),
    )


def _stack_arrays(*arrays: Array) -> Array:
    """Stack on the device if any of the ``arrays`` resides there, as cached feature maps may."""
    is_on_device = any(isinstance(array, jax.Array) for array in arrays)
    return (_stack_on_device if is_on_device else np.stack)(arrays)


_stack_on_device = jax.jit(jnp.stack)
