"""Runs a function of regions on any image and any number of boxes, with few compilations."""

import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import nullcontext
from functools import lru_cache, partial
from itertools import pairwise
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from numpy.typing import ArrayLike

from rcnn_jax.errors import InputError
from rcnn_jax.structs import Array, Canvas, Tree
from rcnn_jax.training import sharding
from rcnn_jax.utils.padding import pad_rows, round_up_capacity

MIN_CANVAS_SIDE = 512
CPU_CHUNK_SIZE, ACCELERATOR_CHUNK_SIZE = 64, 512  # regions per device
MAX_ACTIVATION_FLOATS = 1 << 28
PADDING_INDEX = np.iinfo(np.int32).max

_DISPATCH_LOCK = threading.RLock()


class Chunk(NamedTuple):
    """The results for some of an image's regions."""

    indices: np.ndarray  # [N]; each row's region, or PADDING_INDEX
    rows: Tree  # device arrays [N, ...], divided among the devices


def pad_to_canvas(image: np.ndarray) -> Canvas:
    """Pad each side of ``image`` to 512 pixels times a power of 2."""
    height, width, channels = image.shape
    shape = [round_up_capacity(side, minimum=MIN_CANVAS_SIDE) for side in (height, width)]
    pixels = np.zeros((*shape, channels), image.dtype)
    pixels[:height, :width] = image
    return Canvas(pixels, np.array([height, width], np.int32))


def validate_image(image: ArrayLike) -> np.ndarray:
    """Return ``image`` as an array, or raise an ``InputError`` unless it is uint8 RGB."""
    image = np.asarray(image)
    if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3 or not image.size:
        raise InputError(f"image must be uint8 [H, W, 3]; got {image.dtype} {image.shape}")
    return image


def validate_boxes(boxes: ArrayLike) -> np.ndarray:
    """Return ``boxes`` as float32 ``[N, 4]``, or raise an ``InputError``."""
    boxes = np.asarray(boxes, np.float32)
    if boxes.size and (boxes.shape[1:] != (4,) or not np.isfinite(boxes).all()):
        raise InputError(f"boxes must be finite and of shape [N, 4]; got shape {boxes.shape}")
    return boxes.reshape(-1, 4)


def compute_region_capacity(region_count: int, mesh: Mesh) -> int:
    """Round up to one of few capacities. Padding costs an accelerator less than compiling does."""
    chunk_size = ACCELERATOR_CHUNK_SIZE if sharding.is_accelerator(mesh) else CPU_CHUNK_SIZE
    return round_up_capacity(region_count, minimum=8 * chunk_size)


def compute_chunk_size(mesh: Mesh, *, floats_per_region: int) -> int:
    """Compute the crops per device and chunk, given the size of a crop's largest layer."""
    size = ACCELERATOR_CHUNK_SIZE if sharding.is_accelerator(mesh) else CPU_CHUNK_SIZE
    while size > 8 and size * floats_per_region > MAX_ACTIVATION_FLOATS:
        size //= 2
    return size


class RegionRunner:
    """Applies ``function(*static_arguments, params, image, boxes)`` to chunks of an image's boxes.

    Each device takes ``chunk_size`` boxes at a time. Dividing boxes, not images, keeps devices
    equally busy and an image's result independent of other images. Runners with equal
    ``function``, ``static_arguments`` and ``mesh`` share their compiled programs.
    """

    def __init__(
        self,
        function: Callable[..., Tree],
        params: Tree,
        mesh: Mesh,
        chunk_size: int,
        static_arguments: tuple[Hashable, ...] = (),
    ) -> None:
        self._compiled = _compile_sharded(function, static_arguments, mesh)
        self._params, self._mesh = sharding.replicate(params, mesh), mesh
        self._min_chunk_rows = chunk_size // 8 * mesh.size

    def __call__(self, image: Tree, boxes: np.ndarray) -> Tree:
        """Return the function's row for each of the ``boxes``, as NumPy arrays."""
        boxes = validate_boxes(boxes)
        chunks = self.iterate_chunks(
            sharding.replicate(image, self._mesh), boxes, np.arange(len(boxes))
        )
        return download_rows(chunks)

    def iterate_chunks(self, image: Tree, boxes: Array, indices: np.ndarray) -> Iterator[Chunk]:
        """Dispatch the first ``len(indices)`` boxes without waiting, in at least one chunk.

        ``image`` is replicated on the mesh, and ``indices`` are the boxes' rows in the result.
        """
        # Whole chunks, and then a half, a quarter and an eighth of one as they are needed.
        unit_count = max(1, -(-len(indices) // self._min_chunk_rows))
        sizes = [8] * (unit_count // 8) + [size for size in (4, 2, 1) if unit_count & size]
        bounds = (self._min_chunk_rows * np.cumsum([0, *sizes])).tolist()
        spans = [slice(*pair) for pair in pairwise(bounds)]
        boxes = pad_rows(boxes, max(bounds[-1], len(boxes)))
        padded_indices = np.full(bounds[-1], PADDING_INDEX, np.int32)
        padded_indices[: len(indices)] = indices
        sharded_boxes = [boxes[span] for span in spans]
        if self._mesh.size > 1 or isinstance(boxes, jax.Array):  # Else jit uploads them faster.
            sharded_boxes = sharding.shard_batch(sharded_boxes, self._mesh)
        for span, chunk_boxes in zip(spans, sharded_boxes, strict=True):
            yield Chunk(padded_indices[span], self._compiled((self._params, image), chunk_boxes))


@lru_cache(16)
def _compile_sharded(
    function: Callable[..., Tree], static_arguments: tuple[Hashable, ...], mesh: Mesh
) -> Callable[[Tree, Array], Tree]:
    return sharding.shard_function(
        lambda shared, boxes: function(*static_arguments, *shared, boxes), mesh
    )


def download_rows(chunks: Iterable[Chunk]) -> Tree:
    """Join the chunks' rows on the host, in the order of their indices and without padding."""
    indices, rows = jax.tree.map(lambda *parts: np.concatenate(parts), *jax.device_get([*chunks]))
    order = np.argsort(indices)[: np.sum(indices != PADDING_INDEX)]
    return jax.tree.map(lambda column: column[order], rows)


def gather_rows(chunks: Iterable[Chunk], capacity: int, mesh: Mesh) -> Tree:
    """Join the chunks' rows into ``capacity`` rows on every device, without waiting."""
    # Threads must enqueue their collectives in the same order on every device.
    with _DISPATCH_LOCK if mesh.size > 1 else nullcontext():
        buffers = None
        for indices, rows in chunks:
            if buffers is None:
                buffers = _allocate_rows(rows, capacity, mesh)
            buffers = scatter_rows(buffers, indices, rows, mesh)
        return buffers


@partial(jax.jit, static_argnums=(1, 2))
def _allocate_rows(rows: Tree, capacity: int, mesh: Mesh) -> Tree:
    zeros = jax.tree.map(lambda leaf: jnp.zeros((capacity, *leaf.shape[1:]), leaf.dtype), rows)
    return jax.lax.with_sharding_constraint(zeros, NamedSharding(mesh, sharding.REPLICATED))


@partial(jax.jit, static_argnums=3, donate_argnums=0)
def scatter_rows(buffers: Tree, indices: Array, rows: Tree, mesh: Mesh) -> Tree:
    """Write ``rows`` at ``indices`` of the donated, replicated ``buffers``, except for padding."""

    def scatter(buffer: jax.Array, leaf: jax.Array) -> jax.Array:
        return buffer.at[indices].set(leaf.astype(buffer.dtype), mode="drop")

    replicated = NamedSharding(mesh, sharding.REPLICATED)
    rows = jax.lax.with_sharding_constraint(rows, replicated)
    return jax.lax.with_sharding_constraint(jax.tree.map(scatter, buffers, rows), replicated)
