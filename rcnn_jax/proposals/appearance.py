"""Colour spaces, and the quantisation of pixels into colour and texture histogram bins."""

from typing import Literal, NamedTuple

import cv2
import numpy as np

type ColourSpace = Literal["HSV", "Lab", "rgI", "H", "I"]

COLOUR_BIN_COUNT = 25
TEXTURE_BIN_COUNT = 20
"""The number of bins per gradient axis; the sign covers a direction and its opposite."""
MAX_GRADIENT = 48.0
"""The gradient, in intensity levels per pixel, at which the outermost texture bins end."""
SAMPLING_STRIDE = 2
"""Histograms count every second pixel of every second row."""


class BinnedFeatures(NamedTuple):
    """F features of each sampled pixel, quantised for one histogram per feature."""

    bin_indices: np.ndarray  # uint8 [F, H / SAMPLING_STRIDE, W / SAMPLING_STRIDE]
    bin_count: int  # per histogram


def convert_colour_space(image: np.ndarray, colour_space: ColourSpace) -> np.ndarray:
    """Convert a uint8 RGB ``image [H, W, 3]`` to uint8 planes ``[C, H, W]`` in [0, 255]."""
    match colour_space:
        case "HSV":
            planes = cv2.split(cv2.cvtColor(image, cv2.COLOR_RGB2HSV_FULL))
        case "Lab":
            planes = cv2.split(cv2.cvtColor(image, cv2.COLOR_RGB2Lab))
        case "rgI":
            red, green, blue = image.transpose(2, 0, 1).astype(np.float32)
            scale = 255 / np.maximum(red + green + blue, 1)
            planes = [red * scale, green * scale, convert_colour_space(image, "I")[0]]
        case "H":
            planes = [convert_colour_space(image, "HSV")[0]]
        case "I":
            planes = [cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)]
    return np.array(planes, np.uint8)


def blur_planes(planes: np.ndarray, sigma: float) -> np.ndarray:
    """Apply a Gaussian blur of ``sigma`` pixels to ``planes [C, H, W]``, and return float32."""
    kernel = cv2.getGaussianKernel(2 * round(3 * sigma) + 1, sigma, cv2.CV_32F)
    return np.array([cv2.sepFilter2D(plane, cv2.CV_32F, kernel, kernel) for plane in planes])


def quantize_colours(planes: np.ndarray) -> BinnedFeatures:
    """Quantise the intensity levels of uint8 ``planes [C, H, W]``."""
    levels = planes[:, ::SAMPLING_STRIDE, ::SAMPLING_STRIDE].astype(np.uint16)
    return BinnedFeatures((levels * COLOUR_BIN_COUNT // 256).astype(np.uint8), COLOUR_BIN_COUNT)


def quantize_gradients(blurred_planes: np.ndarray) -> BinnedFeatures:
    """Quantise the gradients of float32 ``blurred_planes [C, H, W]`` along four axes."""
    axes = [(0, 1), (1, 0), (1, 1), (1, -1)]
    indices = [_quantize_gradient(plane, dy, dx) for dy, dx in axes for plane in blurred_planes]
    return BinnedFeatures(np.array(indices), TEXTURE_BIN_COUNT)


def _quantize_gradient(plane: np.ndarray, dy: int, dx: int) -> np.ndarray:
    kernel = np.zeros((3, 3), np.float32)
    kernel[1 + dy, 1 + dx], kernel[1 - dy, 1 - dx] = 1, -1
    kernel *= TEXTURE_BIN_COUNT / (2 * MAX_GRADIENT) / (2 * np.hypot(dy, dx))
    gradients = cv2.filter2D(plane, -1, kernel)[::SAMPLING_STRIDE, ::SAMPLING_STRIDE]
    # Zero is at the centre of a bin, so that the noise of a uniform region falls in a single bin.
    return (gradients + (TEXTURE_BIN_COUNT + 1) / 2).clip(0, TEXTURE_BIN_COUNT - 1).astype(np.uint8)
