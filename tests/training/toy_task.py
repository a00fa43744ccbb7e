"""A small, smooth training task. It is a module because the multi-host job also imports it."""

import jax
import jax.numpy as jnp
import numpy as np

from rcnn_jax.training.optimizers import TrainingSettings

SETTINGS = TrainingSettings(steps=6, batch_size=6, learning_rate=0.01, drop_every=2)


def make_params():
    rng = np.random.default_rng(0)

    def make_layer():
        kernel = rng.normal(size=(2, 2)).astype(np.float32)
        return {"kernel": kernel, "bias": rng.normal(size=2).astype(np.float32)}

    return {"backbone": {"first": make_layer()}, "head": make_layer()}


def compute_noisy_loss(params, points, keys):
    points = points + jax.vmap(lambda key: jax.random.normal(key, (2,)))(keys)
    for layer in (params["backbone"]["first"], params["head"]):
        points = jnp.tanh(points @ layer["kernel"] + layer["bias"])
    return {"square": (points**2).sum(1)}


def sample_batch(rng, batch_size, step, rows):
    points = rng.normal(size=(batch_size, 2)).astype(np.float32)
    return points[rows], [f"image{index}" for index in range(batch_size)]


def make_random_params(init, *arguments):
    """Sample weights of the shapes that ``init`` returns, without compiling it."""
    rng = np.random.default_rng(0)

    def sample_leaf(leaf):
        std = np.sqrt(2 / np.prod(leaf.shape[:-1])) if leaf.ndim > 1 else 0.01
        return rng.normal(0, std, leaf.shape).astype(leaf.dtype)

    return jax.tree.map(sample_leaf, jax.eval_shape(lambda: init(*arguments)))
