import numpy as np
import pytest

from rcnn_jax import Canvas


@pytest.fixture
def roi_boxes():
    """Four boxes that alternate between large and small."""
    return np.float32([[0, 0, 150, 160], [20, 30, 60, 55], [5, 5, 140, 150], [90, 9, 110, 40]])


@pytest.fixture
def pad_with_noise():
    """A function that puts an image on a canvas of ``shape`` whose padding is random."""

    def make_canvas(image, shape, seed):
        pixels = np.random.default_rng(seed).integers(256, size=(*shape, 3), dtype=np.uint8)
        pixels[: image.shape[0], : image.shape[1]] = image
        return Canvas(pixels, np.array(image.shape[:2]))

    return make_canvas
