"""``Backbone``: a network and its preprocessing, as a hashable value with pure functions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, is_dataclass, replace
from typing import TYPE_CHECKING, Any

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp

from rcnn_jax.errors import InputError
from rcnn_jax.nets.backbones.alexnet import CAFFE_MEAN
from rcnn_jax.nets.backbones.flax_modules import adapt_linen_module, adapt_nnx_module
from rcnn_jax.nets.backbones.protocol import STATE_KEY, FeatureLevel, Network
from rcnn_jax.nets.backbones.table import ARCHITECTURES, Architecture
from rcnn_jax.nets.frames import PaddingMask
from rcnn_jax.nets.importers.state_dict import IMAGENET_MEAN, IMAGENET_STD
from rcnn_jax.stored_names import decode_settings, encode_settings, stored_as
from rcnn_jax.structs import Array, Tree

if TYPE_CHECKING:
    from flax import nnx

    type NameOrNetwork = Architecture | Network
else:
    NameOrNetwork = Architecture  # tyro reads this annotation, and offers no option for the union

PRETRAINED_CROP_SIZE = 227
"""A crop size that suits the pretrained weights of every built-in architecture."""

PYRAMID_STRIDES = (4, 8, 16, 32)


@stored_as("Backbone", "architecture width mean std dropout")
@dataclass(frozen=True)
class Backbone:
    """A network without its classifier, and the preprocessing that it expects.

    It holds no parameters: ``init`` and ``load_weights`` return them, and ``apply`` takes them.
    """

    architecture: NameOrNetwork = "caffenet"
    """The name of a built-in network. In Python, it can also be a custom Network."""
    width: float = 1.0
    """Multiplies the channel count of every layer of a built-in network."""
    mean: tuple[float, float, float] = CAFFE_MEAN
    """Subtracted from the RGB pixel values, which range from 0 to 255."""
    std: tuple[float, float, float] = (1.0, 1.0, 1.0)
    """Divides the pixel values after the mean is subtracted."""
    dropout: float = 0.5
    """The dropout rate of fc6 and fc7, in the built-in networks that have them."""

    def __post_init__(self) -> None:
        for name in ("mean", "std"):  # JSON holds lists, which are not hashable
            object.__setattr__(self, name, tuple(map(float, getattr(self, name))))
        if isinstance(self.architecture, Network):
            if not is_dataclass(self.architecture) or type(self.architecture).__hash__ is None:
                raise InputError(f"architecture {self.name} must be a frozen dataclass")
            if self.width != 1:
                raise InputError(f"width must be 1 for a custom architecture; got {self.width}")
        elif not isinstance(self.architecture, str) or self.architecture not in ARCHITECTURES:
            raise InputError(
                f"architecture must be one of {', '.join(ARCHITECTURES)}, or a Network (see "
                f"Backbone.from_linen and Backbone.from_nnx); got {self.architecture!r}"
            )
        if len(self.mean) != 3:
            raise InputError(f"mean must have 3 values; got {self.mean}")
        if len(self.std) != 3 or min(self.std) <= 0:
            raise InputError(f"std must have 3 values > 0; got {self.std}")
        if self.width <= 0:
            raise InputError(f"width must be > 0; got {self.width}")
        if not 0 <= self.dropout < 1:
            raise InputError(f"dropout must be in [0, 1); got {self.dropout}")

    @classmethod
    def from_linen(
        cls,
        module: nn.Module,
        variables: Mapping[str, Tree] | None = None,
        *,
        mean: tuple[float, float, float] = IMAGENET_MEAN,
        std: tuple[float, float, float] = IMAGENET_STD,
        early_layers: Sequence[str] = (),
        call_kwargs: Mapping[str, Any] | None = None,
    ) -> "Backbone":
        """Create a backbone from a Flax Linen module, and infer its strides and channels.

        Args:
            module: maps normalised images ``[B, H, W, 3]`` of any size to a feature map
                ``[B, H / stride, W / stride, C]``, or to a list of them, finest first. If its
                ``__call__`` has a ``mask_padding`` parameter, that receives a ``PaddingMask``.
                It must run in inference mode: without random numbers or updates of its state.
            variables: pretrained variables, in the layout of ``module.init``, which the backbone's
                ``init`` then returns. By default, it calls the module's initialisers.
                Collections other than ``params`` are saved with a model, and never trained.
            mean: subtracted from the RGB pixel values, 0 to 255. The default is ImageNet's.
            std: divides the pixel values afterwards. The default is ImageNet's.
            early_layers: the top-level parameter names that ``frozen=("early",)`` freezes.
            call_kwargs: keyword arguments for every call, such as ``{"train": False}``.

        Raises:
            InputError: if the module does not meet these conditions.
        """
        network = adapt_linen_module(module, variables, early_layers, call_kwargs or {})
        return cls(network, mean=mean, std=std)

    @classmethod
    def from_nnx(
        cls,
        module: "nnx.Module",
        *,
        mean: tuple[float, float, float] = IMAGENET_MEAN,
        std: tuple[float, float, float] = IMAGENET_STD,
        early_layers: Sequence[str] = (),
        call_kwargs: Mapping[str, Any] | None = None,
    ) -> "Backbone":
        """Create a backbone from a copy of a Flax NNX module, which is put in ``eval()`` mode.

        The backbone's ``init`` returns the values that the module holds now, whether random or
        pretrained. Variables other than ``nnx.Param`` are saved with a model, and never trained.
        The arguments and errors are those of ``from_linen``.
        """
        return cls(adapt_nnx_module(module, early_layers, call_kwargs or {}), mean=mean, std=std)

    @classmethod
    def from_json(cls, entry: dict[str, Any], custom: "Backbone | None" = None) -> "Backbone":
        """Restore the backbone that ``to_json`` described. No code is ever loaded from a file.

        Args:
            entry: the ``backbone`` entry of ``model.json``.
            custom: the backbone that the model was trained with, if it is not a built-in one.

        Raises:
            InputError: if ``custom`` is needed and missing, or differs from ``entry``.
        """
        if custom is None:
            if entry.get("custom"):
                raise InputError(
                    f"the model has the custom backbone {entry['architecture']}, whose code is not "
                    "stored; in Python, pass it as rcnn_jax.load(folder, backbone=...)"
                )
            return decode_settings(cls, entry)
        if not isinstance(custom, Backbone):
            raise InputError(f"backbone must be a Backbone (see from_linen); got {custom!r}")
        ignored_keys = {"architecture"} if entry.get("custom") else set()  # a class may be renamed
        for key, value in custom.to_json().items():
            if key not in ignored_keys and value != entry.get(key):
                raise InputError(
                    f"backbone {custom.name} has {key}={value!r}, but the model was saved with "
                    f"{key}={entry.get(key)!r} on backbone {entry['architecture']}"
                )
        return custom

    def to_json(self) -> dict[str, Any]:
        """Return the ``backbone`` entry of ``model.json``."""
        if not self.is_custom:
            return encode_settings(self)
        return {
            "architecture": self.name,
            "custom": True,
            "levels": [list(level) for level in self.levels],
            "mean": list(self.mean),
            "std": list(self.std),
        }

    @property
    def network(self) -> Network:
        """The architecture as an object, which also declares the optional capabilities."""
        if isinstance(self.architecture, Network):
            return self.architecture
        network = ARCHITECTURES[self.architecture].network
        return replace(network, width=self.width, pixel_std=self.std, dropout=self.dropout)

    @property
    def is_custom(self) -> bool:
        """Whether the architecture is a user's object, and not the name of a built-in network."""
        return isinstance(self.architecture, Network)

    @property
    def name(self) -> str:
        """The architecture's name in messages and in ``model.json``."""
        architecture = self.architecture
        return architecture.name if isinstance(architecture, Network) else architecture

    @property
    def is_frozen_by_default(self) -> bool:
        """Whether the default recipes train only new layers on its pretrained features."""
        return self.network.is_frozen_by_default

    @property
    def supports_pyramid(self) -> bool:
        """Whether its last maps have strides 8, 16 and 32, and no dense layers of its own."""
        strides = tuple(level.stride for level in self.levels)
        return strides[-3:] == PYRAMID_STRIDES[-3:] and not self.has_dense

    @property
    def has_dense(self) -> bool:
        """Whether the dense layers fc6 and fc7 are part of the network."""
        return self.network.dense_layers is not None

    @property
    def layers(self) -> tuple[str, ...]:
        """The names of ``apply``'s outputs. A classifier reads the last."""
        return self.network.crop_layers

    @property
    def levels(self) -> tuple[FeatureLevel, ...]:
        """The stride and channels of each feature map of a whole image, finest first."""
        return self.network.levels

    @property
    def stride(self) -> int:
        """The stride of the single feature map that detectors without a pyramid pool from."""
        return self.network.single_level.stride

    @property
    def multiple(self) -> int:
        """A canvas's sides must be multiples of this number of pixels."""
        return self.network.multiple

    @property
    def trunk(self) -> nn.Module:
        """A built-in network's layers before the pooling, for normalised images of any size."""
        return self.network.trunk

    def init(self, key: jax.Array, crop_size: int) -> Tree:
        """Create initial parameters. ``crop_size`` decides the input size of fc6, if it has one."""
        self._check_crop_size(crop_size)
        return self.network.init(key, crop_size)

    def get_param_shapes(self, crop_size: int) -> Tree:
        """Return the result of ``init`` as ``jax.ShapeDtypeStruct`` leaves."""
        self._check_crop_size(crop_size)
        return self.network.get_param_shapes(crop_size)

    def normalise(self, images: Array) -> jax.Array:
        """Convert RGB ``images [..., 3]``, from 0 to 255, to the network's float32 input."""
        return (jnp.asarray(images, jnp.float32) - jnp.array(self.mean)) / jnp.array(self.std)

    def apply(
        self, params: Tree, crops: Array, *, dropout_keys: jax.Array | None = None
    ) -> dict[str, jax.Array]:
        """Compute float32 features ``[N, D]`` for each of ``layers``.

        Args:
            params: from ``init`` or ``load_weights``.
            crops: RGB, ``[N, S, S, 3]``, from 0 to 255.
            dropout_keys: ``[N]``, one random key for each crop in training, and None otherwise.

        Raises:
            InputError: if ``S`` is too small, or does not fit the parameters of fc6.
        """
        chex.assert_shape(crops, (None, crops.shape[1], crops.shape[1], 3))
        if dropout_keys is not None:
            chex.assert_shape(dropout_keys, (len(crops),))
        self._check_crop_size(crops.shape[1])
        return self.network.compute_crop_features(params, self.normalise(crops), dropout_keys)

    def compute_last_map(self, params: Tree, images: jax.Array) -> jax.Array:
        """Compute the feature map that ``pool5`` reads, for normalised ``images [B, H, W, 3]``."""
        return self.network.compute_last_map(params, images)

    def compute_feature_maps(
        self, params: Tree, images: jax.Array, strides: tuple[int, ...], frames: Array
    ) -> list[jax.Array]:
        """Compute the feature maps of a batch of padded images.

        Args:
            params: from ``init`` or ``load_weights``.
            images: normalised, ``[B, H, W, 3]``, with sides that are multiples of ``multiple``.
            strides: ``(stride,)`` for the single map, or the strides of the last few ``levels``.
            frames: ``[B, 2]``, each image's height and width, rounded up to ``multiple``.
        """
        mask = PaddingMask(frames, images.shape[1])
        if strides == (self.stride,):
            return [self.network.compute_single_map(params, images, mask)]
        return self.network.compute_feature_maps(params, images, mask)[-len(strides) :]

    def get_crop_size(self, side: int) -> int:
        """Return the side of a crop whose last feature map has ``side`` cells a side."""
        return self.network.get_crop_size(side)

    def get_max_activation_size(self, crop_size: int) -> int:
        """Estimate the element count of one crop's largest activation, to size batches of crops."""
        return self.network.get_max_activation_size(crop_size)

    def resolve_frozen(self, frozen: Sequence[str], params: Tree) -> tuple[str, ...]:
        """Replace ``early`` and ``norms`` in ``TrainingSettings.frozen`` by parameter paths.

        Args:
            frozen: top-level names of ``params``, ``early``, ``norms`` or ``all``.
            params: the backbone's parameters, or their shapes.

        Returns:
            ``("all",)``, or paths within ``params``, such as ``layer1`` or ``stem/bias``.

        Raises:
            InputError: if an entry of ``frozen`` is none of those.
        """
        groups = {name: [name] for name in params if name != STATE_KEY} | {
            "early": list(self.network.early_layers),
            "norms": ["/".join(path) for path in self.network.list_norm_params(params)],
            "all": ["all"],
        }
        if unknown_names := [name for name in frozen if name not in groups]:
            raise InputError(
                f"cannot freeze {', '.join(unknown_names)}: for backbone {self.name}, frozen takes "
                f"{', '.join(groups)}"
            )
        paths = (path for name in frozen for path in groups[name])
        return ("all",) if "all" in frozen else tuple(dict.fromkeys(paths))

    def _check_crop_size(self, crop_size: int) -> None:
        if crop_size < (minimum := self.network.min_crop_size):
            raise InputError(f"crop size must be >= {minimum} for {self.name}; got {crop_size}")
