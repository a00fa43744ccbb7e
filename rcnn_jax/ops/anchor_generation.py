"""Anchors: the fixed reference boxes that a region proposal network scores and regresses."""

from collections.abc import Sequence

import chex
import jax
import jax.numpy as jnp
import numpy as np

from rcnn_jax.structs import Array


def anchors(
    shape: tuple[int, int],
    *,
    stride: Array | float,
    sizes: Sequence[float],
    ratios: Sequence[float] = (0.5, 1, 2),
    squares: Sequence[float] = (),
    offset: float = 0.0,
) -> jax.Array:
    """Generate anchors at every cell of a feature map, as torchvision's ``AnchorGenerator`` does.

    Args:
        shape: the feature map's height and width.
        stride: the distance between cells in pixels; a number, or ``[2]`` for y and x.
        sizes: the square roots of the anchors' areas, in pixels. Half of each side is rounded to
            whole pixels.
        ratios: the aspect ratios, as height over width. Every size is used with every ratio.
        squares: the sides of additional anchors with ratio 1. They come last in each cell.
        offset: the centre of cell ``index`` is at ``(index + offset) * stride``.

    Returns:
        ``[H * W * A, 4]`` for ``A`` anchors per cell, ordered by row, column, ratio and size.
    """
    chex.assert_shape(jnp.asarray(stride), (2,) if np.ndim(stride) else ())
    height_factors, sides = np.sqrt(np.array(ratios, np.float32)), np.array(sizes, np.float32)
    square_sides = np.array(squares, np.float32)
    widths, heights = (
        np.append(np.outer(factors, sides), square_sides)
        for factors in (1 / height_factors, height_factors)
    )
    cell_anchors = np.round(np.stack([-widths, -heights, widths, heights], axis=-1) / 2)
    indices = [jax.lax.broadcasted_iota(jnp.float32, shape, axis) for axis in (0, 1)]
    cells = jnp.stack(indices).reshape(2, -1).T  # jnp.indices rejects a symbolic shape
    centres = (cells + offset) * jnp.asarray(stride, jnp.float32)
    return (jnp.tile(centres[:, None, ::-1], 2) + cell_anchors).reshape(-1, 4)
