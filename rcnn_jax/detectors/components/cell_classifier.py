"""Classifies every cell of the feature map, and gives each box the smooth maximum of its cells.

Dense layers on a pooled grid must learn a small detail anew at each of its positions in the box.
This head learns it once, as multiple-instance learning does.
"""

import jax
import jax.numpy as jnp

from rcnn_jax.detectors.components.roi_features import FeatureMaps, RoIFeatureExtractor
from rcnn_jax.nets.precision import multiply_in_float32
from rcnn_jax.structs import Array, Tree

LOGIT_GAIN = 4
"""Scales the layer's output, and so its learning rate, to learn before dense layers memorise."""


def init_cell_classifier(network: RoIFeatureExtractor, num_classes: int) -> Tree:
    """Return zero parameters, with which the head leaves all scores as they are."""
    return {"kernel": jnp.zeros((network.finest_level[1].channels, num_classes))}


def pool_cell_logits(
    network: RoIFeatureExtractor, params: Tree, maps: FeatureMaps, boxes: Array
) -> jax.Array:
    """Compute the log-mean-exp ``[N, K]`` of the cells' logits within ``boxes [N, 4]``."""
    index, (stride, _) = network.finest_level
    level = maps.maps[index]
    logits = LOGIT_GAIN * multiply_in_float32(jax.lax.collapse(level, 0, 2), params["kernel"])
    maxima = jax.lax.stop_gradient(logits.max(axis=0))

    def compute_weights(axis: int) -> jax.Array:
        """Return each cell's share ``[N, cells]`` of each box along one axis."""
        start, stop = (boxes[:, 1 - axis :: 2] / stride).T[..., None]
        cells = jnp.arange(level.shape[axis])
        overlaps = jnp.clip(stop - cells, 0, 1) - jnp.clip(start - cells, 0, 1)
        return jnp.maximum(overlaps, 0) / jnp.maximum(stop - start, 1e-3)

    exponentials = jnp.exp(logits - maxima).reshape(*level.shape[:2], -1)
    means = jnp.einsum(
        "nh,hwk,nw->nk", compute_weights(0), exponentials, compute_weights(1), precision="highest"
    )
    return jnp.log(means + 1e-30) + maxima


def add_cell_logits(outputs: dict[str, jax.Array], cell_logits: jax.Array) -> dict[str, jax.Array]:
    """Shift a box head's class logits by ``cell_logits [N, K]``, but not towards the background."""
    logits = outputs["softmax"]
    class_logits = logits[:, :-1]
    total = jax.nn.logsumexp(class_logits, axis=1, keepdims=True)
    class_logits = total + jax.nn.log_softmax(class_logits + cell_logits)
    return outputs | {"softmax": jnp.hstack([class_logits, logits[:, -1:]])}
