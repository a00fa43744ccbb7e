"""Crops training windows from a data set's images, on an accelerator if the images fit on it."""

import threading
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial

import jax
import jax.numpy as jnp
import numpy as np

from rcnn_jax.data import Record
from rcnn_jax.data.crops import crop_window
from rcnn_jax.ops.warping import warp_windows
from rcnn_jax.structs import Array, Canvas
from rcnn_jax.training.prefetch import prefetch

type CropFn = Callable[[np.ndarray, np.ndarray, np.ndarray], Array]
"""Maps image indices ``[B]``, windows ``[B, 4]`` and flips ``[B]`` to uint8 ``[B, S, S, 3]``."""
type Colour = tuple[float, float, float]

IMAGE_CACHE_BYTES = 3 << 30
"""The size of the host's cache of decoded images, which holds all of VOC 2007's trainval."""
DEVICE_MEMORY_FRACTION = 0.25
"""The fraction of the first device's memory that the images may use."""


def make_crop_fn(records: Sequence[Record], *, size: int, fill: Colour) -> CropFn:
    """Create a function that warps windows of the ``records``' images to square crops.

    Args:
        records: the images.
        size: the side of a crop, in pixels. No context is added to a window.
        fill: the RGB colour of pixels outside the image.
    """
    memory_limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 0)  # CPU: 0
    image_bytes = 3 * len(records) * _get_extents(records).max(axis=0).prod()
    fits_on_device = image_bytes <= DEVICE_MEMORY_FRACTION * memory_limit
    return (make_device_crop_fn if fits_on_device else make_host_crop_fn)(
        records, size=size, fill=fill
    )


def make_host_crop_fn(records: Sequence[Record], *, size: int, fill: Colour) -> CropFn:
    """Create a ``make_crop_fn`` result that crops on the host, from cached decoded images."""
    max_image_bytes = max(3 * record.height * record.width for record in records)

    @lru_cache(IMAGE_CACHE_BYTES // max_image_bytes)
    def load_image(index: int) -> np.ndarray:
        return records[index].load()

    def crop_windows(
        indices: np.ndarray, windows: np.ndarray, is_flipped: np.ndarray
    ) -> np.ndarray:
        crops = [
            crop_window(load_image(index), window, size=size, fill=fill, mirror=mirror)
            for index, window, mirror in zip(indices.tolist(), windows, is_flipped, strict=True)
        ]
        return np.stack(crops)

    return crop_windows


def make_device_crop_fn(records: Sequence[Record], *, size: int, fill: Colour) -> CropFn:
    """Create a ``make_crop_fn`` result that crops on the device.

    The first call uploads all images, and later calls transfer only their arguments.
    """
    extents, upload_lock = _get_extents(records), threading.Lock()

    @cache
    def upload_canvases() -> Canvas:
        shape = *extents.max(axis=0), 3
        pixels = jnp.zeros((len(records), *shape), jnp.uint8)

        def load_padded_image(record: Record) -> np.ndarray:
            canvas = np.zeros(shape, np.uint8)
            canvas[: record.height, : record.width] = record.load()
            return canvas

        for index, canvas in enumerate(prefetch(load_padded_image, records)):
            pixels = _set_image(pixels, index, canvas)
        return Canvas(pixels, jnp.asarray(extents))

    def crop_windows(indices: np.ndarray, windows: np.ndarray, is_flipped: np.ndarray) -> jax.Array:
        with upload_lock:
            canvases = upload_canvases()
        return _crop_canvases(canvases, indices, windows, is_flipped, size=size, fill=fill)

    return crop_windows


@partial(jax.jit, donate_argnums=0)
def _set_image(pixels: jax.Array, index: int, image: np.ndarray) -> jax.Array:
    return pixels.at[index].set(image)


@partial(jax.jit, static_argnames=("size", "fill"))
def _crop_canvases(
    canvases: Canvas, indices: Array, windows: Array, is_flipped: Array, *, size: int, fill: Colour
) -> jax.Array:
    windows = jnp.where(is_flipped[:, None], windows[:, [2, 1, 0, 3]], windows)
    return jnp.rint(warp_windows(canvases, indices, windows, size=size, fill=fill)).astype(
        jnp.uint8
    )


def _get_extents(records: Sequence[Record]) -> np.ndarray:
    return np.array([(record.height, record.width) for record in records])
