"""Training crops, made on the host so that only crops, not images, are copied to the device."""

import cv2
import numpy as np
from numpy.typing import ArrayLike


def crop_window(
    image: np.ndarray, window: np.ndarray, *, size: int, fill: ArrayLike, mirror: bool = False
) -> np.ndarray:
    """Warp one window to uint8 ``[size, size, 3]``, as ``ops.warp`` does on the device.

    Args:
        image: uint8 ``[H, W, 3]``.
        window: ``x1, y1, x2, y2``, which already includes any context padding.
        size: the side of the crop in pixels.
        fill: the colour of pixels outside the image.
        mirror: whether to flip the crop horizontally.
    """
    corner, step = window[:2], (window[2:] - window[:2]) / size
    first_centre = corner + step / 2
    crop_to_image = np.column_stack([np.diag(step), first_centre - 0.5])
    crop = cv2.warpAffine(
        image,
        crop_to_image,
        (size, size),
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REPLICATE,
    )
    x, y = first_centre[:, None] + step[:, None] * np.arange(size)
    colour = np.rint(fill)
    crop[(y < 0) | (y > image.shape[0])] = colour
    crop[:, (x < 0) | (x > image.shape[1])] = colour
    return cv2.flip(crop, 1) if mirror else crop


def make_random_crop(image: np.ndarray, rng: np.random.Generator, *, size: int) -> np.ndarray:
    """Augment as Caffe does: resize to a square of 256/227 times ``size``, then crop and flip."""
    side = round(size * 256 / 227)
    top, left = rng.integers(side - size + 1, size=2)
    crop = cv2.resize(image, (side, side))[top : top + size, left : left + size]
    return cv2.flip(crop, 1) if rng.random() < 0.5 else crop
