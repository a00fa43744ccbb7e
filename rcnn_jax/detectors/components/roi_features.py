"""RoI features for whole-image detectors: compute feature maps once, then pool each region.

The parameters are the ``backbone``, an optional ``pyramid`` or ``neck``, and the ``dense`` layers.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Literal, NamedTuple

import chex
import jax
import jax.numpy as jnp

from rcnn_jax.detectors.components.refinement import mirror_canvas
from rcnn_jax.errors import InputError, require_choices, require_positive
from rcnn_jax.nets import Backbone, FeatureLevel
from rcnn_jax.nets.backbones.backbone import PYRAMID_STRIDES
from rcnn_jax.nets.frames import LARGEST_STRIDE, PaddingMask, compute_frame_shape, mask_padding
from rcnn_jax.nets.heads import FeaturePyramid, Neck
from rcnn_jax.nets.initializers import init_module_params
from rcnn_jax.nets.layers import DenseLayers, truncate_dense
from rcnn_jax.nets.pooling import pool_regions
from rcnn_jax.nets.precision import get_activation_dtype, materialize_array
from rcnn_jax.ops import pyramid_roi_align, roi_align
from rcnn_jax.ops.boxes import from_centre_size, to_centre_size
from rcnn_jax.stored_names import stored_as
from rcnn_jax.structs import Array, BackboneOutput, Canvas, Tree

NETWORK_PARTS = ("backbone", "pyramid", "neck", "outside", "inside", "dense")
NOISE_VARIANCE = 170
"""Of pixel values. It keeps contrast normalisation from amplifying a flat crop's noise."""
IMAGE_AXIS = "images"
"""The ``vmap`` axis name of the batch, for collectives within the loss of one image."""


@stored_as(
    "MapSettings",
    "pyramid channels pooling grid coarser_grids dense_width ranks neck channel_dropout context "
    "dropout",
    added="keeps_pixels",
)
@dataclass(frozen=True)
class MapSettings:
    """How RoI features are computed from an image. The defaults are Fast R-CNN's."""

    pyramid: Literal[4, 8, 16] | None = None
    """The finest stride of a feature pyramid. None uses the backbone's single feature map."""
    channels: int = 256
    """The channel count of the pyramid or the neck."""
    pooling: Literal["max", "align", "legacy"] = "max"
    """RoIPool, RoIAlign, or RoIAlign without its half-pixel shift, as in torchvision's models."""
    grid: int | None = None
    """The side of a pooled region. None is the backbone's default: 6 for AlexNets, otherwise 7."""
    coarser_grids: tuple[int, ...] = ()
    """The sides of additional grids, which turn max pooling into spatial pyramid pooling."""
    dense_width: int = 1024
    """The output size of fc6 and fc7, for a backbone that has none of its own."""
    ranks: tuple[int, int] | None = None
    """The ranks of fc6 and fc7 after truncated SVD. None leaves them whole."""
    neck: int | None = None
    """Project the single map to ``channels``, and add this many residual 3 x 3 convolutions."""
    channel_dropout: float = 0.0
    """The fraction of the backbone's channels that is dropped for each training image."""
    context: float = 1.0
    """The factor by which a box's width and height are enlarged before pooling."""
    dropout: bool = True
    """Whether to apply the backbone's dropout in fc6 and fc7, if they are its own."""
    keeps_pixels: bool = field(default=False, kw_only=True)
    """Whether the box refiner and a fine mask head also read the image, for its exact edges."""

    def __post_init__(self) -> None:
        require_choices(self)
        require_positive(self, "channels", "grid", "dense_width", "coarser_grids", "ranks")
        require_positive(self, "neck", "context")
        if not 0 <= self.channel_dropout < 1:
            raise InputError(f"channel_dropout must be in [0, 1); got {self.channel_dropout}")
        if self.neck and self.pyramid:
            raise InputError(f"neck={self.neck} and pyramid={self.pyramid} are mutually exclusive")
        if self.pooling == "max" and self.pyramid:
            raise InputError("pooling must be 'align' or 'legacy' with a pyramid; got 'max'")
        if self.pooling != "max" and self.coarser_grids:
            raise InputError(f"pooling must be 'max' with coarser_grids; got {self.pooling!r}")

    def make_extractor(self, backbone: Backbone) -> "RoIFeatureExtractor":
        """Create the extractor that applies these settings to ``backbone``."""
        return RoIFeatureExtractor(backbone, self)


class FeatureMaps(NamedTuple):
    """An image's feature maps, from which its regions are pooled."""

    maps: list[jax.Array]  # each [H, W, C], finest first, and zero beyond the image's frame
    extent: Array  # [2]; of the image, in pixels
    pixels: jax.Array | None = None  # [H, W, 3]; see ``MapSettings.keeps_pixels``
    mirror: "FeatureMaps | None" = None  # of the mirror image, for testing with flips

    def select_orientation(self, mirrored: bool) -> "FeatureMaps":
        """Select the maps of the mirror image if ``mirrored``, or else those of the image."""
        return self.mirror if mirrored and self.mirror else self


@dataclass(frozen=True)
class RoIFeatureExtractor:
    """Pure functions from images to feature maps, and from those to RoI features."""

    backbone: Backbone
    settings: MapSettings

    def __post_init__(self) -> None:
        backbone, pyramid, neck = self.backbone, self.settings.pyramid, self.settings.neck
        strides = tuple(level.stride for level in backbone.levels)
        if pyramid and strides[-len(self.strides) :] != self.strides:
            raise InputError(
                f"pyramid={pyramid} needs a backbone whose last feature maps have strides "
                f"{self.strides}; {backbone.name} has {strides}"
            )
        if (pyramid or neck) and backbone.has_dense:
            raise InputError(
                f"pyramid and neck must be None for {backbone.name}, whose own fc6 reads its "
                f"feature map; got pyramid={pyramid}, neck={neck}"
            )

    @property
    def strides(self) -> tuple[int, ...]:
        """The strides of the backbone's feature maps that are used, finest first."""
        if min_stride := self.settings.pyramid:
            return tuple(stride for stride in PYRAMID_STRIDES if stride >= min_stride)
        return (self.backbone.stride,)

    @property
    def encoded_strides(self) -> tuple[int, ...]:
        """The stride of each array that ``encode`` returns. Any pixels come last."""
        return self.strides + (1,) * self.settings.keeps_pixels

    @property
    def pixel_block_size(self) -> int:
        """The channel count of ``crop_pixels``."""
        return 2 * 2 * 3 * self.settings.keeps_pixels

    @property
    def channels(self) -> int:
        """The channel count of a pooled region."""
        is_projected = self.settings.pyramid or self.settings.neck
        return self.settings.channels if is_projected else self._single_level.channels

    @property
    def rpn_levels(self) -> dict[int, tuple[int, int]]:
        """The stride and channels of each map that an RPN reads, by index in ``FeatureMaps``."""
        return {index: (stride, self.channels) for index, stride in enumerate(self.strides)}

    @property
    def finest_level(self) -> tuple[int, FeatureLevel]:
        """The first of ``rpn_levels``: its index in ``FeatureMaps``, and its shape."""
        index, level = min(self.rpn_levels.items())
        return index, FeatureLevel(*level)

    @property
    def grids(self) -> tuple[int, ...]:
        """The sides of the pooling grids, finest first."""
        return self.settings.grid or self.backbone.network.roi_grid, *self.settings.coarser_grids

    @property
    def feature_sizes(self) -> dict[str, int]:
        """The feature count of each layer, from first to last."""
        pooled_size = self.channels * sum(side**2 for side in self.grids)
        return {"pool5": pooled_size, "fc6": self._dense.features, "fc7": self._dense.features}

    def init(self, key: jax.Array) -> Tree:
        """Create initial parameters for the backbone and for the layers after it."""
        backbone_key, extra_key = jax.random.split(key)
        crop_size = self.backbone.get_crop_size(self.grids[0])
        backbone_params = self.backbone.init(backbone_key, crop_size)
        return self.convert_pretrained_params(backbone_params) | self.init_extra_params(extra_key)

    def init_extra_params(self, key: jax.Array) -> Tree:
        """Create random parameters for the layers that a pretrained backbone does not supply."""
        (maps_key, dense_key), params = jax.random.split(key), {}
        if self.settings.pyramid:
            levels = [
                jnp.zeros((1, *[LARGEST_STRIDE // stride] * 2, channels))
                for stride, channels in self.backbone.levels[-len(self.strides) :]
            ]
            params["pyramid"] = init_module_params(maps_key, self._pyramid, levels)
        if self.settings.neck:
            cell = jnp.zeros((1, 1, 1, self._single_level.channels))
            params["neck"] = init_module_params(maps_key, self._neck, cell, gain=0.5)
        if not self.backbone.has_dense:
            rows = jnp.zeros((1, self.feature_sizes["pool5"]))
            params["dense"] = init_module_params(dense_key, self._dense, rows)
        return params

    def convert_pretrained_params(self, pretrained: Tree) -> Tree:
        """Split a backbone's parameters into ``backbone`` and, if it has fc6 and fc7, ``dense``.

        The rows of fc6 that read ``coarser_grids`` are initialised to zero.

        Raises:
            InputError: if fc6 does not fit ``grid``.
        """
        if not self.backbone.has_dense:
            return {"backbone": pretrained}
        convolutions = dict(pretrained)
        dense = {name: dict(convolutions.pop(name)) for name in ("fc6", "fc7")}
        kernel, side = dense["fc6"]["kernel"], self.grids[0]
        if len(kernel) != self.channels * side**2:
            raise InputError(
                f"grid={side} gives fc6 {self.channels * side**2} inputs, "
                f"but its kernel takes {len(kernel)}"
            )
        extra_row_count = self.feature_sizes["pool5"] - len(kernel)
        dense["fc6"]["kernel"] = jnp.pad(kernel, ((0, extra_row_count), (0, 0)))
        ranks = self.settings.ranks
        return {"backbone": convolutions, "dense": truncate_dense(dense, ranks) if ranks else dense}

    def compute_frame_shape(self, extent: Array, stride: int = 1) -> jax.Array:
        """Compute the height and width of an image's frame, in cells of a map of ``stride``."""
        return compute_frame_shape(extent, stride, self.backbone.multiple)

    def encode(self, params: Tree, canvases: Canvas) -> BackboneOutput:
        """Run the backbone on a batch of canvases. A frozen backbone's result can be cached."""
        pixels, extents = canvases
        chex.assert_shape(pixels, (len(extents), None, None, 3))
        if any(side % self.backbone.multiple for side in pixels.shape[1:3]):
            raise InputError(
                f"canvas sides must be multiples of {self.backbone.multiple} for "
                f"{self.backbone.name}; got {pixels.shape[1:3]}. Set ImageSettings.multiple"
            )
        images = mask_padding(self.backbone.normalise(pixels), extents)
        maps = self.backbone.compute_feature_maps(
            params["backbone"], images, self.strides, self.compute_frame_shape(extents)
        )
        return BackboneOutput([*maps, *[pixels] * self.settings.keeps_pixels], extents)

    def compute_batch_maps(
        self, params: Tree, images: Canvas | BackboneOutput, keys: jax.Array | None = None
    ) -> FeatureMaps:
        """Compute the feature maps of a batch, each with a leading batch axis.

        Args:
            params: the extractor's parameters.
            images: a batch of canvases, or the result of ``encode`` for one.
            keys: ``[B]``, random keys for channel dropout in training, and None otherwise.
        """
        backbone_maps, extents = (
            images if isinstance(images, BackboneOutput) else self.encode(params, images)
        )
        maps: Tree = list(backbone_maps)
        pixels = jnp.asarray(maps.pop(), jnp.float32) if self.settings.keeps_pixels else None
        maps = [jnp.asarray(level, get_activation_dtype()) for level in maps]
        if keys is not None and (rate := self.settings.channel_dropout):
            maps = [jax.vmap(partial(_drop_channels, rate))(level, keys) for level in maps]
        mask = PaddingMask(self.compute_frame_shape(extents), maps[0].shape[1] * self.strides[0])
        if self.settings.pyramid:
            maps = self._pyramid.apply({"params": params["pyramid"]}, maps, mask)
        if self.settings.neck:
            maps = [self._neck.apply({"params": params["neck"]}, maps[0], mask)]
        frame_shapes = [self.compute_frame_shape(extents, stride) for stride in self.strides]
        maps = [level.astype(get_activation_dtype()) for level in maps]
        return FeatureMaps(list(map(mask_padding, maps, frame_shapes)), extents, pixels)

    def compute_image_maps(
        self, params: Tree, canvas: Canvas | BackboneOutput, *, flip: bool = False
    ) -> FeatureMaps:
        """Compute one image's feature maps, and with ``flip`` also those of its mirror image."""
        batch = jax.tree.map(lambda array: jnp.asarray(array)[None], canvas)
        feature_maps = jax.tree.map(lambda array: array[0], self.compute_batch_maps(params, batch))
        if not flip:
            return feature_maps
        if isinstance(canvas, BackboneOutput):
            raise InputError("flip=True needs a Canvas; got cached feature maps")
        return feature_maps._replace(mirror=self.compute_image_maps(params, mirror_canvas(canvas)))

    def pool_rois(
        self,
        feature_maps: FeatureMaps,
        boxes: Array,
        grids: tuple[int, ...],
        strides: tuple[int, ...] = (),
    ) -> jax.Array:
        """Pool ``boxes [N, 4]`` to ``[N, bins, C]``: the bins of each grid, in row-major order."""
        strides = strides or self.strides
        if self.settings.pooling == "max":
            (stride,), (features,) = strides, feature_maps.maps
            frame_shape = self.compute_frame_shape(feature_maps.extent, stride)
            return pool_regions(
                features, boxes, levels=grids, spatial_scale=1 / stride, extent=frame_shape
            )
        pooled = pyramid_roi_align(
            feature_maps.maps,
            boxes,
            strides=strides,
            output_size=grids[0],
            aligned=self.settings.pooling == "align",
            extent=self.compute_frame_shape(feature_maps.extent),
        )
        return jax.lax.collapse(materialize_array(pooled), 1, 3)

    def crop_pixels(self, feature_maps: FeatureMaps, boxes: Array, side: int) -> jax.Array:
        """Resize the image in ``boxes [N, 4]`` to ``[N, side, side, pixel_block_size]``.

        A cell holds 2 x 2 pixels, relative to the crop's mean colour and contrast.
        """
        if feature_maps.pixels is None:
            return jnp.zeros((len(boxes), side, side, 0), get_activation_dtype())
        crops = roi_align(
            jax.lax.stop_gradient(feature_maps.pixels),
            boxes,
            output_size=2 * side,
            spatial_scale=1,
            sampling_ratio=1,
            extent=feature_maps.extent,
        )
        crops = materialize_array(crops)
        crops -= crops.mean(axis=(1, 2), keepdims=True)
        crops *= jax.lax.rsqrt(
            jnp.square(crops).mean(axis=(1, 2, 3), keepdims=True) + NOISE_VARIANCE
        )
        blocks = crops.reshape(-1, side, 2, side, 6).swapaxes(2, 3).reshape(-1, side, side, 12)
        return blocks.astype(get_activation_dtype())

    def compute_dense_inputs(
        self, params: Tree, feature_maps: FeatureMaps, boxes: Array
    ) -> jax.Array:
        """Compute the input ``[N, bins, channels]`` of fc6 for ``boxes [N, 4]``."""
        return self.pool_rois(feature_maps, boxes, self.grids)

    def compute_features(
        self,
        params: Tree,
        feature_maps: FeatureMaps,
        boxes: Array,
        dropout_key: jax.Array | None = None,
    ) -> dict[str, jax.Array]:
        """Compute ``pool5``, ``fc6`` and ``fc7``, each ``[N, D]``, for ``boxes [N, 4]``."""
        if self.settings.context != 1:
            centres, sizes = to_centre_size(boxes)
            boxes = from_centre_size(centres, sizes * self.settings.context)
        pool5, keys = (
            jax.lax.collapse(self.compute_dense_inputs(params, feature_maps, boxes), 1),
            None,
        )
        if dropout_key is not None and self.settings.dropout:
            keys = jax.random.split(dropout_key, len(boxes))
        dense: Tree = self._dense.apply({"params": params["dense"]}, pool5, keys)
        return {"pool5": pool5.astype(jnp.float32), **dense}

    @property
    def _single_level(self) -> FeatureLevel:
        return self.backbone.network.single_level

    @property
    def _pyramid(self) -> FeaturePyramid:
        # Without a parent, a module does not join a Linen module that calls the detector.
        return FeaturePyramid(self.channels, parent=None)

    @property
    def _neck(self) -> Neck:
        return Neck(self.channels, self.settings.neck or 0, parent=None)

    @property
    def _dense(self) -> DenseLayers:
        new_layers = DenseLayers(self.settings.dense_width, dropout=0, parent=None)
        return (self.backbone.network.dense_layers or new_layers).clone(ranks=self.settings.ranks)


def _drop_channels(rate: float, level: jax.Array, key: jax.Array) -> jax.Array:
    level_key = jax.random.fold_in(key, level.size)  # the image's losses split the same key
    scales = jax.random.bernoulli(level_key, 1 - rate, level.shape[-1:]) / (1 - rate)
    return (level * scales).astype(level.dtype)
