"""Adapts a user's Linen or NNX module to the ``Network`` protocol."""

import hashlib
import inspect
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, override

import flax.errors
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.core import unfreeze
from flax.traverse_util import flatten_dict, unflatten_dict

from rcnn_jax.errors import InputError
from rcnn_jax.nets.backbones.protocol import STATE_KEY, FeatureLevel, Network
from rcnn_jax.nets.frames import NO_PADDING, PaddingMask
from rcnn_jax.nets.precision import plain_operators
from rcnn_jax.stored_names import stored_as
from rcnn_jax.structs import Tree

if TYPE_CHECKING:
    from flax import nnx

PROBE_SIZE = 1344
"""The side of the abstract image that a module is traced on. Every usual stride divides it."""

MASK_PARAMETER = "mask_padding"
"""A module receives the ``PaddingMask`` if its ``__call__`` has a parameter of this name."""

type InitFn = Callable[[jax.Array], Tree]
type ApplyFn = Callable[[Tree, jax.Array, PaddingMask], Any]


@stored_as(
    "ModuleNetwork", "module_name output_levels early_names digest", unkeyed="init_fn apply_fn"
)
@dataclass(frozen=True)
class ModuleNetwork(Network):
    """A Flax module in inference mode. ``Backbone.from_linen`` and ``from_nnx`` create it."""

    module_name: str
    output_levels: tuple[FeatureLevel, ...]
    early_names: tuple[str, ...]
    digest: str
    """Identifies the traced computation and the initial parameters, in comparisons and keys."""
    init_fn: InitFn = field(compare=False, repr=False)
    apply_fn: ApplyFn = field(compare=False, repr=False)

    @property
    @override
    def name(self) -> str:
        return self.module_name

    @property
    @override
    def levels(self) -> tuple[FeatureLevel, ...]:
        return self.output_levels

    @property
    @override
    def early_layers(self) -> tuple[str, ...]:
        return self.early_names

    @override
    def init(self, key: jax.Array, crop_size: int) -> Tree:
        return self.init_fn(key)

    @override
    def compute_feature_maps(
        self, params: Tree, images: jax.Array, mask_padding: PaddingMask
    ) -> list[jax.Array]:
        return _list_feature_maps(self.apply_fn(params, images, mask_padding))


def adapt_linen_module(
    module: nn.Module,
    variables: Mapping[str, Tree] | None,
    early_layers: Sequence[str],
    call_kwargs: Mapping[str, Any],
) -> ModuleNetwork:
    """Wrap a Linen module. See ``Backbone.from_linen``."""
    if not isinstance(module, nn.Module):
        raise InputError(f"module must be an instance of flax.linen.Module; got {module!r}")
    make_kwargs = partial(_make_call_kwargs, module, dict(call_kwargs))

    @jax.jit  # eliminates the forward pass as dead code
    def init_variables(key: jax.Array) -> Tree:
        images = jnp.zeros((1, PROBE_SIZE, PROBE_SIZE, 3))
        return unfreeze(module.init(key, images, **make_kwargs(NO_PADDING)))

    def apply_variables(variables: Tree, images: jax.Array, mask: PaddingMask) -> Any:
        return module.apply(variables, images, **make_kwargs(mask))

    pretrained = None if variables is None else jax.device_get(unfreeze(dict(variables)))
    try:
        init = init_variables if pretrained is None else lambda key: pretrained
        return _make_network(type(module).__name__, init, apply_variables, early_layers)
    except flax.errors.FlaxError as error:
        raise InputError(
            f"cannot apply {type(module).__name__} as a backbone. It must run in inference mode "
            "(see call_kwargs) on images of any size, and variables must hold all of its "
            f"collections: {error}"
        ) from error


def adapt_nnx_module(
    module: "nnx.Module", early_layers: Sequence[str], call_kwargs: Mapping[str, Any]
) -> ModuleNetwork:
    """Wrap a copy of an NNX module. See ``Backbone.from_nnx``."""
    from flax import nnx  # slow to import

    if not isinstance(module, nnx.Module):
        raise InputError(f"module must be an instance of flax.nnx.Module; got {module!r}")
    module = nnx.clone(module)
    module.eval()
    make_kwargs = partial(_make_call_kwargs, module, dict(call_kwargs))
    parts: Any = nnx.split(module, nnx.RngState, nnx.Param, ...)
    graph, rng_state, params, state = parts
    collections = {"params": params, "state": state}
    leaves_with_paths, structure = jax.tree.flatten_with_path(collections)
    # An NNX path has integers for list indices, and ends in the attribute that holds the value.
    paths = [
        tuple(str(entry.key) for entry in path if isinstance(entry, jax.tree_util.DictKey))
        for path, _ in leaves_with_paths
    ]
    values = [np.asarray(leaf) for _, leaf in leaves_with_paths]
    initial_variables = unflatten_dict(dict(zip(paths, values, strict=True)))

    def apply_variables(variables: Tree, images: jax.Array, mask: PaddingMask) -> Any:
        leaves = flatten_dict(variables)
        states = jax.tree.unflatten(structure, [jnp.asarray(leaves[path]) for path in paths])
        merged: Any = nnx.merge(graph, rng_state, *states.values(), copy=True)
        values_before = jax.tree.leaves(nnx.state(merged))
        outputs = merged(images, **make_kwargs(mask))
        if any(map(operator.is_not, values_before, jax.tree.leaves(nnx.state(merged)))):
            raise InputError(
                f"{name} updates its state when called, but a backbone must run in inference mode. "
                "Pass the flag that it needs in call_kwargs, such as {'train': False}"
            )
        return outputs

    name = type(module).__name__
    return _make_network(name, lambda key: initial_variables, apply_variables, early_layers)


def _make_call_kwargs(
    module: Any, call_kwargs: dict[str, Any], mask: PaddingMask
) -> dict[str, Any]:
    takes_mask = MASK_PARAMETER in inspect.signature(type(module).__call__).parameters
    return call_kwargs | ({MASK_PARAMETER: mask} if takes_mask else {})


def _make_network(
    name: str, init_variables: InitFn, apply_variables: ApplyFn, early_layers: Sequence[str]
) -> ModuleNetwork:
    """Convert functions of Flax variables, by collection, to functions of one parameter tree."""
    shapes = jax.eval_shape(lambda: init_variables(jax.random.key(0)))
    state_shapes = {collection: shapes[collection] for collection in shapes.keys() - {"params"}}
    layer_names = list(shapes.get("params", ()))
    if not layer_names or STATE_KEY in layer_names:
        raise InputError(
            f"{name} must have a 'params' collection, without a layer named {STATE_KEY!r}; "
            f"got collections {list(shapes)} and layers {layer_names}"
        )
    if unknown_names := [layer for layer in early_layers if layer not in layer_names]:
        raise InputError(f"early_layers {unknown_names} are not in {name}, which has {layer_names}")

    def init_params(key: jax.Array) -> Tree:
        # Integer state is stored as float32 too, because jax.grad accepts no integer inputs.
        variables = jax.tree.map(lambda leaf: leaf.astype(np.float32), init_variables(key))
        params = variables.pop("params")
        return params | ({STATE_KEY: variables} if variables else {})

    def apply_params(params: Tree, images: jax.Array, mask: PaddingMask) -> Any:
        state = jax.tree.map(
            lambda shape, leaf: jax.lax.stop_gradient(jnp.asarray(leaf)).astype(shape.dtype),
            state_shapes,
            params.get(STATE_KEY, {}),
        )
        trainable = {layer: params[layer] for layer in layer_names}
        return apply_variables({"params": trainable, **state}, images, mask)

    levels, digest = _trace_network(name, init_params, apply_params)
    return ModuleNetwork(name, levels, tuple(early_layers), digest, init_params, apply_params)


def _trace_network(
    name: str, init_params: InitFn, apply_params: ApplyFn
) -> tuple[tuple[FeatureLevel, ...], str]:
    """Infer the levels, and hash the jaxpr, which covers all code and fields that matter."""

    def init_and_apply(key: jax.Array, images: jax.Array, frames: jax.Array) -> Tree:
        params = init_params(key)
        outputs = apply_params(params, images, PaddingMask(frames, PROBE_SIZE))
        return params, _list_feature_maps(outputs)

    # The image is not square, so that parameters which depend on its size raise an error.
    images = jax.ShapeDtypeStruct((1, PROBE_SIZE, 2 * PROBE_SIZE, 3), jnp.float32)
    frames = jax.ShapeDtypeStruct((1, 2), jnp.int32)
    key = jax.eval_shape(lambda: jax.random.key(0))
    with plain_operators(), jax.default_matmul_precision("default"):
        jaxpr, (params, maps) = jax.make_jaxpr(init_and_apply, return_shape=True)(
            key, images, frames
        )
    text = re.sub(r" at 0x[0-9a-f]+", "", f"{sorted(flatten_dict(params))}{jaxpr}")
    digest = hashlib.sha256(text.encode())
    for constant in _list_constants(jaxpr):
        digest.update(np.asarray(constant).tobytes())
    levels = tuple(_infer_level(name, images.shape, level.shape) for level in maps)
    if not levels or [level.stride for level in levels] != sorted(level.stride for level in levels):
        raise InputError(f"{name} must return one or more maps, finest first; got {levels}")
    return levels, digest.hexdigest()[:16]


def _list_constants(jaxpr: Any) -> list[Any]:
    """List the arrays that a jaxpr and those nested in it close over, which its text omits."""
    constants = list(getattr(jaxpr, "consts", ()))
    for equation in jaxpr.eqns:
        constants += [operand.val for operand in equation.invars if hasattr(operand, "val")]
        for nested in jax.tree.leaves(equation.params):
            constants += _list_constants(nested) if hasattr(nested, "eqns") else []
    is_key = partial(jax.dtypes.issubdtype, b=jax.dtypes.prng_key)
    return [jax.random.key_data(c) if is_key(jax.typeof(c).dtype) else c for c in constants]


def _infer_level(
    name: str, image_shape: tuple[int, ...], map_shape: tuple[int, ...]
) -> FeatureLevel:
    stride = image_shape[1] // max(map_shape[1], 1) if len(map_shape) == 4 else 0
    if tuple(side * stride for side in map_shape[1:3]) != image_shape[1:3]:
        raise InputError(
            f"{name} must return feature maps [B, H / stride, W / stride, C] for images "
            f"[B, H, W, 3], as padding='SAME' gives; got {map_shape} for {image_shape}"
        )
    return FeatureLevel(stride, map_shape[3])


def _list_feature_maps(outputs: Any) -> list[jax.Array]:
    if isinstance(outputs, Mapping):
        return list(outputs.values())
    return list(outputs) if isinstance(outputs, list | tuple) else [outputs]
