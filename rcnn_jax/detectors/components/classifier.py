"""Affine heads, and the softmax loss on crops that pre-training and R-CNN's fine-tuning share."""

from collections.abc import Collection, Mapping
from functools import cache

import chex
import jax
import jax.numpy as jnp
import optax

from rcnn_jax.errors import InputError
from rcnn_jax.linear import Affine
from rcnn_jax.nets import Backbone
from rcnn_jax.structs import Array, Tree


def init_affine_head(
    key: jax.Array, feature_count: int, output_count: int, *, std: float = 0.01
) -> dict[str, jax.Array]:
    """Return a Gaussian ``kernel`` of standard deviation ``std``, and a zero ``bias``."""
    kernel = std * jax.random.normal(key, (feature_count, output_count))
    return {"kernel": kernel, "bias": jnp.zeros(output_count)}


def apply_affine_heads(
    head_layers: Mapping[str, str], params: Tree, features: dict[str, jax.Array]
) -> dict[str, jax.Array]:
    """Apply each head of ``head_layers`` that ``params`` has to the layer that it reads."""
    heads = head_layers.keys() & params.keys()
    return {head: Affine(**params[head])(features[head_layers[head]]) for head in sorted(heads)}


def check_layer(layer: str, known_layers: Collection[str]) -> str:
    """Return ``layer``, or raise an ``InputError`` if it is not among ``known_layers``."""
    if layer not in known_layers:
        raise InputError(f"layer must be one of {', '.join(known_layers)}; got {layer!r}")
    return layer


@cache
def get_crop_feature_sizes(backbone: Backbone, crop_size: int) -> dict[str, int]:
    """Return each layer's number of features, without computing any."""
    crops = jax.ShapeDtypeStruct((1, crop_size, crop_size, 3), jnp.uint8)
    features = jax.eval_shape(backbone.apply, backbone.get_param_shapes(crop_size), crops)
    return {name: features[name].shape[1] for name in backbone.layers}


def compute_classification_loss(
    backbone: Backbone, layer: str, params: Tree, batch: tuple[Array, Array], keys: jax.Array
) -> dict[str, Array]:
    """Compute the cross-entropy ``[B]`` of crops ``[B, S, S, 3]`` and their labels ``[B]``."""
    crops, labels = batch
    chex.assert_rank([crops, labels], [4, 1])
    chex.assert_equal_shape_prefix([crops, labels, keys], 1)
    features = backbone.apply(params["backbone"], crops, dropout_keys=keys)[layer]
    logits = Affine(**params["softmax"])(features)
    return {"class": optax.softmax_cross_entropy_with_integer_labels(logits, labels)}
