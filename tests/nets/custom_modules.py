"""A user's modules, apart from the tests so that a subprocess imports them quickly."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx


class LinenNet(nn.Module):
    features: int = 4

    @nn.compact
    def __call__(self, images, mask_padding, train=True):
        # State that has a kernel's name, which weight decay selects, and state of integers.
        gain = self.variable("constants", "kernel", jnp.full, 3, 0.5).value
        order = self.variable("constants", "order", lambda: jnp.array([2, 0, 1])).value
        maps = nn.Conv(self.features, (4, 4), 4, name="stem")(gain * images[..., order])
        levels = [nn.relu(nn.BatchNorm(not train, name="norm")(maps))]
        for _ in range(3):
            levels.append(nn.Conv(self.features, (3, 3), 2)(mask_padding(levels[-1])))
        return levels


class NNXNet(nnx.Module):
    def __init__(self, rngs, activation=jax.nn.relu):
        self.convs = nnx.List(
            [nnx.Conv(3, 4, (4, 4), 4, rngs=rngs), nnx.Conv(4, 6, (4, 4), 4, rngs=rngs)]
        )
        self.norm, self.dropout = nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        self.activation = activation

    def __call__(self, images):
        return self.convs[1](self.dropout(self.activation(self.norm(self.convs[0](images)))))
