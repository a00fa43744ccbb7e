"""Canvases: images resized for a network and zero-padded to one of a few static shapes."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from rcnn_jax.errors import InputError
from rcnn_jax.nets.frames import LARGEST_STRIDE
from rcnn_jax.stored_names import stored_as
from rcnn_jax.structs import Canvas

COMMON_ASPECTS = (1, 4 / 3, 3 / 2)
"""With the longest allowed shape and both orientations, a scale has at most seven canvases."""
MAX_FLOAT32_PIXELS = 4_000_000


@stored_as("ImageSettings", "short_sides long_side antialias multiple square_canvas")
@dataclass(frozen=True)
class ImageSettings:
    """The sizes to which images are resized and padded for the network."""

    short_sides: tuple[int, ...] = (600,)
    """The scales, as the shorter side in pixels. Training samples one per batch.

    SPPnet tests at all of them, and other detectors at the last.
    """
    long_side: int = 1000
    """The maximum of the longer side in pixels, which takes priority over the scale."""
    antialias: bool = True
    """Whether to use area averaging when downscaling by more than 2. torchvision does not."""
    multiple: int = LARGEST_STRIDE
    """The sides of a canvas are multiples of this. Set it to the backbone's size multiple."""
    square_canvas: bool = True
    """If false, square images are padded to a wider canvas, which saves one compilation."""

    def __post_init__(self) -> None:
        if not self.short_sides or not all(0 < side <= self.long_side for side in self.short_sides):
            raise InputError(
                f"ImageSettings: short_sides must be one or more values from 1 to long_side="
                f"{self.long_side}; got {self.short_sides}"
            )

    def compute_scaled_shape(self, shape: tuple[int, ...], short_side: int) -> tuple[int, int]:
        """Compute the height and width of an image of ``shape`` after resizing."""
        height, width = shape[:2]
        scale = min(short_side / min(height, width), self.long_side / max(height, width))
        return max(1, int(height * scale)), max(1, int(width * scale))

    def compute_canvas_shape(self, shape: tuple[int, ...], short_side: int) -> tuple[int, int]:
        """Compute the shape of the smallest canvas of this scale for an image of ``shape``."""
        lengths = [*(short_side * aspect for aspect in COMMON_ASPECTS), self.long_side]
        sides = [math.ceil(length / self.multiple) * self.multiple for length in lengths]
        height, width = (
            min(side for side in sides if side >= min_side)
            for min_side in self.compute_scaled_shape(shape, short_side)
        )
        if height == width and not self.square_canvas:
            width = min((side for side in sides if side > height), default=width)
        return height, width

    def compute_scale_factors(self, shape: tuple[int, ...], short_side: int) -> np.ndarray:
        """Compute the ``[4]`` scale factors from boxes in an image of ``shape`` to its canvas."""
        height, width = self.compute_scaled_shape(shape, short_side)
        return np.array([width / shape[1], height / shape[0]] * 2, np.float32)

    def for_testing(self, image: np.ndarray) -> tuple[Canvas, np.ndarray]:
        """Call ``fit`` at the last scale, in float32 so that resizing does not round."""
        return self.fit_in_float32(image, self.short_sides[-1])

    def fit_in_float32(self, image: np.ndarray, short_side: int) -> tuple[Canvas, np.ndarray]:
        """Call ``fit`` in float32. A very large image is converted after resizing, for memory."""
        if image.shape[0] * image.shape[1] <= MAX_FLOAT32_PIXELS:
            return self.fit(image.astype(np.float32), short_side)
        (pixels, extent), factors = self.fit(image, short_side)
        return Canvas(pixels.astype(np.float32), extent), factors

    def fit(self, image: np.ndarray, short_side: int) -> tuple[Canvas, np.ndarray]:
        """Resize ``image [H, W, 3]`` to the scale ``short_side``, and pad it, keeping its dtype.

        Returns:
            The canvas, and the ``[4]`` scale factors from boxes in ``image`` to the canvas.
        """
        height, width = self.compute_scaled_shape(image.shape, short_side)
        pixels = np.zeros((*self.compute_canvas_shape(image.shape, short_side), 3), image.dtype)
        uses_area_averaging = self.antialias and 2 * max(height, width) < max(image.shape[:2])
        interpolation = cv2.INTER_AREA if uses_area_averaging else cv2.INTER_LINEAR
        pixels[:height, :width] = cv2.resize(image, (width, height), interpolation=interpolation)
        canvas = Canvas(pixels, np.array([height, width], np.int32))
        return canvas, self.compute_scale_factors(image.shape, short_side)
