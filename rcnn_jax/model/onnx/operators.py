"""The implementations of our operators that an ONNX export traces instead of the usual ones."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from rcnn_jax.detectors.components.chunking import map_needed_rows
from rcnn_jax.model.onnx.primitive import call_on_last_axis, call_onnx, merge_batch_axes
from rcnn_jax.nets import PaddingMask, plain_operators
from rcnn_jax.nets.attention import compute_attention
from rcnn_jax.nets.convolution import convolve, convolve_with_xla
from rcnn_jax.nets.layers import gelu, max_pool
from rcnn_jax.nets.pooling import pool_regions
from rcnn_jax.ops.non_max_suppression import suppress_boxes
from rcnn_jax.ops.roi_alignment import align_boxes
from rcnn_jax.ops.substitution import substitute_operators
from rcnn_jax.structs import Array, Tree


class OnnxOperators:
    """The substitutes, and the dimension variables that they create while they are traced."""

    def __init__(self) -> None:
        self._scope, self._indices = jax.export.SymbolicScope(), count()

    def make_dimension(self) -> Any:
        """Create a dimension variable. JAX assumes that it is at least 1."""
        return jax.export.symbolic_shape(f"size_{next(self._indices)}", scope=self._scope)[0]

    @contextmanager
    def substitute(self) -> Iterator[None]:
        """Trace in float32 with the substitutes. A canvas must be exactly its image's frame."""
        substitutes: dict[Callable, Callable] = {
            PaddingMask.__call__: lambda _, maps: maps,
            align_boxes: self._align_boxes,
            compute_attention: self._compute_attention,
            convolve: _convolve,
            gelu: partial(call_on_last_axis, "Gelu"),
            map_needed_rows: self._map_needed_rows,
            max_pool: _max_pool,
            pool_regions: self._pool_regions,
            suppress_boxes: self._suppress_boxes,
        }
        with (
            plain_operators(),
            jax.default_matmul_precision("highest"),
            substitute_operators(substitutes),
            nn.intercept_methods(_intercept_layer_norm),
        ):
            yield

    def _list_true_indices(self, mask: jax.Array) -> jax.Array:
        """Return the indices at which ``mask [N]`` is true. There must be at least one."""
        return call_onnx("NonZero", mask, shape=(1, self.make_dimension()), dtype=jnp.int32)[0]

    def _map_row_groups(
        self, functions: Sequence[Callable], arguments: Sequence[Array], masks: jax.Array
    ) -> Tree:
        """Apply each of ``functions`` only to its rows of ``arguments``, in ``masks [F, N]``.

        A row that is in no mask gets an arbitrary result.
        """
        row_count, results = masks.shape[1], []
        is_computed = masks | (jnp.arange(row_count) == 0)  # so that no array is empty
        for function, mask in zip(functions, is_computed, strict=True):
            indices = self._list_true_indices(mask)
            results.append(function(*(jnp.asarray(array)[indices] for array in arguments)))
        positions = is_computed.ravel().cumsum().reshape(masks.shape) - 1
        positions = jnp.where(masks, positions, 0).sum(axis=0)
        return jax.tree.map(lambda *groups: jnp.concatenate(groups)[positions], *results)

    def _map_needed_rows(
        self, function: Callable, arguments: tuple[Array, ...], is_needed: Array, chunk_size: int
    ) -> Tree:
        def run_row(*row: jax.Array) -> Tree:  # Under vmap, the heads see a static row count.
            return jax.tree.map(lambda rows: rows[0], function(*(field[None] for field in row)))

        return self._map_row_groups([jax.vmap(run_row)], arguments, jnp.asarray(is_needed)[None])

    def _crop_features(self, features: Array, extent: Array) -> jax.Array:
        """Return ``[1, C, h, w]``, the part of ``features [H, W, C]`` within ``extent [2]``."""
        shape = 1, features.shape[2], self.make_dimension(), self.make_dimension()
        images = jnp.transpose(features[None], (0, 3, 1, 2))
        return call_onnx("Slice", images, np.zeros(2, int), extent, np.array([2, 3]), shape=shape)

    def _align_boxes(
        self,
        maps: Sequence[Array],
        extents: jax.Array,
        boxes: jax.Array,
        levels: jax.Array,
        output_size: int | tuple[int, int],
        sampling_ratio: int,
        aligned: bool,
    ) -> jax.Array:
        height, width = np.broadcast_to(output_size, 2).tolist()

        def make_align_fn(features: Array, extent: jax.Array) -> Callable:
            images = self._crop_features(features, extent)
            return merge_batch_axes(
                lambda boxes: call_onnx(
                    "RoiAlign",
                    images,
                    boxes,
                    jnp.zeros(boxes.shape[0], jnp.int32),
                    shape=(boxes.shape[0], images.shape[1], height, width),
                    output_height=height,
                    output_width=width,
                    sampling_ratio=sampling_ratio,
                    coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
                ).transpose(0, 2, 3, 1)
            )

        functions = [*map(make_align_fn, maps, extents)]
        if len(maps) == 1:
            return functions[0](boxes)
        return self._map_row_groups(functions, [boxes], levels == jnp.arange(len(maps))[:, None])

    def _pool_regions(
        self,
        features: Array,
        boxes: Array,
        *,
        levels: Sequence[int],
        spatial_scale: float,
        extent: Array,
    ) -> jax.Array:
        images, rois = self._crop_features(features, extent), jnp.pad(boxes, ((0, 0), (1, 0)))
        grids = [
            call_onnx(
                "MaxRoiPool",
                images,
                rois,
                shape=(len(boxes), images.shape[1], side, side),
                pooled_shape=(side, side),
                spatial_scale=spatial_scale,
            )
            for side in levels
        ]
        return jnp.concatenate([jax.lax.collapse(grid, 2) for grid in grids], axis=2).mT

    def _suppress_boxes(
        self, corners: jax.Array, sort_keys: jax.Array, iou_threshold: float, max_outputs: int
    ) -> tuple[jax.Array, jax.Array]:
        @merge_batch_axes
        def remove_suppressed(boxes: jax.Array, scores: jax.Array) -> jax.Array:
            """Keep ``scores [B, 1, N]`` where ``boxes [B, N, 4]`` are selected."""
            limits = np.array([max_outputs]), *np.array([[iou_threshold], [-np.inf]], np.float32)
            shape = self.make_dimension(), 3  # Only ONNX nodes read it, so it may be empty.
            selected = call_onnx(
                "NonMaxSuppression", boxes, scores, *limits, shape=shape, dtype="i"
            )
            kept = call_onnx("GatherND", scores, selected, shape=shape[:1])
            background = jnp.full_like(scores, -jnp.inf)
            return call_onnx("ScatterND", background, selected, kept, shape=scores.shape)

        # ONNX would swap an inverted box's corners, whereas our IoU gives that box no area.
        boxes = jnp.hstack([corners[:, :2], jnp.maximum(corners[:, :2], corners[:, 2:])])
        kept_keys = remove_suppressed(boxes[None], sort_keys[None, None])[0, 0]
        padding = 0, max(max_outputs - len(kept_keys), 0)
        kept_keys = jnp.pad(kept_keys, padding, constant_values=-jnp.inf)
        kept_keys, indices = jax.lax.top_k(kept_keys, max_outputs)
        return jnp.where(kept_keys > -jnp.inf, indices, 0), kept_keys > -jnp.inf

    def _compute_attention(self, projections: jax.Array, key_mask: jax.Array) -> jax.Array:
        """Attend in a batch of one. Dropping keys costs less than masking their logits."""
        (tokens,), (mask,) = projections, key_mask
        queries, keys, values = jnp.unstack(tokens, axis=1)
        indices = self._list_true_indices(mask)
        queries *= queries.shape[-1] ** -0.5
        logits = queries.swapaxes(0, 1) @ keys[indices].transpose(1, 2, 0)
        weights = call_on_last_axis("Softmax", logits)
        return (weights @ values[indices].swapaxes(0, 1)).swapaxes(0, 1)[None]


def _convolve(
    inputs: jax.Array, kernel: jax.Array, *, stride: int = 1, padding: int = 0, groups: int = 1
) -> jax.Array:
    return convolve_with_xla(inputs, kernel, stride, padding, groups)


def _max_pool(maps: jax.Array, *, size: int, padding: tuple[int, int] = (0, 0)) -> jax.Array:
    return nn.max_pool(maps, (size, size), (2, 2), (padding, padding))


def _intercept_layer_norm(call: Callable, arguments: Any, options: Any, context: Any) -> Any:
    """Trace Flax's layer norm of the last axis as one node, instead of as a dozen."""
    module = context.module
    if type(module) is nn.LayerNorm and context.method_name == "__call__" and not options:
        is_default = (module.reduction_axes, module.feature_axes) == (-1, -1)
        if is_default and module.use_scale and module.use_bias and not module.is_initializing():
            params, (array,) = module.variables["params"], arguments
            inputs = array, params["scale"], params["bias"]
            return call_on_last_axis("LayerNormalization", *inputs, epsilon=module.epsilon)
    return call(*arguments, **options)
