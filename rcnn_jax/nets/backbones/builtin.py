"""The base class of the networks in the table: a width, an initialisation and an importer."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple, override

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from rcnn_jax.nets.backbones.protocol import Network
from rcnn_jax.nets.frames import LARGEST_STRIDE
from rcnn_jax.nets.importers.state_dict import IMAGENET_MEAN, IMAGENET_STD, StateDict
from rcnn_jax.nets.initializers import compute_fan_in_std, sample_gaussian_params
from rcnn_jax.nets.layers import scale_channels
from rcnn_jax.ops.platforms import plain_operators
from rcnn_jax.structs import Tree

TYPICAL_PIXEL_STD = 64.0
"""The approximate standard deviation of a photograph's pixels, from 0 to 255."""


class ImportedWeights(NamedTuple):
    """Pretrained parameters in this library's layout, and the settings that they need."""

    params: Tree
    width: float
    crop_size: int = 224
    """A crop size that the parameters fit."""
    mean: tuple[float, float, float] = IMAGENET_MEAN
    std: tuple[float, float, float] = IMAGENET_STD


@dataclass(frozen=True, kw_only=True)
class BuiltInNetwork(Network):
    """A published network that is made of this library's layers. ``Backbone`` sets the fields."""

    width: float = 1.0
    pixel_std: tuple[float, float, float] = (1.0, 1.0, 1.0)
    dropout: float = 0.5

    @property
    @abstractmethod
    def trunk(self) -> nn.Module:
        """The layers before the pooling. ``parent=None`` keeps them out of a caller's module."""

    def import_state_dict(self, tensors: StateDict) -> ImportedWeights | None:
        """Convert a PyTorch state dict, or return None if it is another architecture's."""
        return None

    def import_onnx_graph(self, graph: Any) -> ImportedWeights | None:
        """Convert an ONNX graph, or return None if it is another architecture's."""
        return None

    @property
    @override
    def multiple(self) -> int:
        return LARGEST_STRIDE

    @property
    @override
    def can_precast_kernels(self) -> bool:
        return True

    @override
    def compute_last_map(self, params: Tree, crops: jax.Array) -> jax.Array:
        maps: Tree = self.trunk.apply({"params": params}, crops)
        return maps

    @partial(jax.jit, static_argnums=(0, 2))
    @override
    def init(self, key: jax.Array, crop_size: int) -> Tree:
        shapes = self.get_param_shapes(crop_size)
        return sample_gaussian_params(key, shapes, self.get_initial_moments)

    @override
    def get_param_shapes(self, crop_size: int) -> Tree:
        return jax.tree.map(lambda leaf: leaf, _trace_param_shapes(self, crop_size))  # a copy

    def get_initial_moments(
        self, path: tuple[str, ...], shape: tuple[int, ...]
    ) -> tuple[float, float]:
        """Return the initial mean and standard deviation of the parameter at ``path``.

        Kernels follow He et al. (2015). The first layer also scales its input to unit variance.
        """
        if path[-1] != "kernel":
            return (1 if path[-1] == "scale" else 0), 0
        is_first_layer = path[0] == self.early_layers[0]
        input_scale = float(np.mean(self.pixel_std)) / TYPICAL_PIXEL_STD if is_first_layer else 1
        return 0, input_scale * compute_fan_in_std(shape, gain=2)

    def scale_channels(self, channels: int) -> int:
        """Convert a published channel count to this network's ``width``."""
        return scale_channels(channels, self.width)


@cache
def _trace_param_shapes(network: BuiltInNetwork, crop_size: int) -> Tree:
    """Trace the initialisation once, with the plain operators, which trace faster."""

    def init_params() -> Tree:
        key, crop = jax.random.key(0), jnp.zeros((1, crop_size, crop_size, 3))
        maps, variables = network.trunk.init_with_output(key, crop)
        if not network.dense_layers:
            return variables["params"]
        return variables["params"] | network.dense_layers.init(key, maps.reshape(1, -1))["params"]

    with plain_operators():
        return jax.eval_shape(init_params)


def compute_sown_maps(trunk: nn.Module, params: Tree, *inputs: Any) -> list[jax.Array]:
    """Apply ``trunk``, and return the feature maps that it passed to ``sow_feature_map``."""
    _, sown = trunk.apply({"params": params}, *inputs, mutable="levels")
    return list(sown["levels"]["maps"])


def sow_feature_map(trunk: nn.Module, maps: jax.Array) -> jax.Array:
    """Record ``maps`` as the next of the network's ``levels``, and return it."""
    trunk.sow("levels", "maps", maps)
    return maps
