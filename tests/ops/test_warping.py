import cv2
import jax
import numpy as np
import pytest

from rcnn_jax.ops import context_boxes, warp
from tests.ops.helpers import compute_reference_warp, make_random_boxes

pytestmark = pytest.mark.usefixtures("quick_compilation")

jit_warp = jax.jit(warp, static_argnames=("size", "context", "square"))


@pytest.mark.parametrize(
    ("shape", "dtype", "square", "fill"),
    [
        ((30, 40, 3), np.uint8, False, (1.0, 2.0, 3.0)),
        ((30, 40, 3), np.float32, True, -7.0),
        ((30, 40, 1), np.uint8, True, 0.0),
        ((30, 40, 4), np.uint8, False, 0.0),
        ((30, 400, 3), np.uint8, False, 9.0),
        ((1, 1, 3), np.uint8, False, 0.0),
    ],
)
@pytest.mark.usefixtures("platform_implementation")
def test_warp_matches_reference(shape, dtype, square, fill):
    rng = np.random.default_rng(0)
    image, boxes = rng.uniform(0, 256, shape).astype(dtype), make_random_boxes(rng, 9, span=35) - 5
    boxes[:3] = [[0, 0, 1, 1], [7, 7, 7, 7], [-90, -90, -50, -50]]
    crops = jit_warp(image, boxes, size=15, context=2, square=square, fill=fill)
    assert crops.dtype == np.float32
    expected = [compute_reference_warp(image, box, 15, 2, square, fill) for box in boxes]
    np.testing.assert_allclose(crops, expected, atol=5e-3)


@pytest.mark.parametrize("shape", [(20, 31, 3), (375, 500, 3)])
def test_full_image_without_context_matches_opencv_resize(shape):
    image = np.random.default_rng(1).integers(256, size=shape, dtype=np.uint8)
    crop = jit_warp(image, np.array([[0, 0, shape[1], shape[0]]]), context=0)[0]
    np.testing.assert_allclose(crop, cv2.resize(image.astype(np.float32), (227, 227)), atol=0.03)


def test_context_is_measured_after_scaling():
    box = np.array([100, 100, 100 + 195, 100 + 390])
    window = context_boxes(box, size=227, context=16)
    np.testing.assert_allclose(window, box + np.array([-16, -32, 16, 32]), atol=1e-4)
    with pytest.raises(ValueError, match="context"):
        context_boxes(box, size=32, context=16)


@pytest.mark.parametrize("padding_columns", [24, 400])
def test_canvas_padding_is_never_read(padding_columns):
    rng = np.random.default_rng(2)
    image, boxes = rng.uniform(0, 255, (30, 40, 3)), make_random_boxes(rng, 9, span=35)
    canvas = np.pad(image, ((0, 34), (0, padding_columns), (0, 0)), constant_values=np.nan)
    crops = jit_warp(canvas, boxes, size=15, context=2, extent=np.array([30, 40]))
    np.testing.assert_allclose(crops, jit_warp(image, boxes, size=15, context=2), atol=5e-3)


@pytest.mark.usefixtures("platform_implementation")
def test_non_finite_boxes_give_fill_value():
    boxes = np.array([[np.nan] * 4, [0, 0, np.inf, np.inf]])
    crops = jit_warp(np.ones((5, 5, 3), np.uint8), boxes, size=4, context=0, fill=7.0)
    np.testing.assert_array_equal(crops, 7)


@pytest.mark.parametrize("count", [1, 64, 2000])
def test_memory_scales_with_output_and_not_with_canvas(count):
    canvas = jax.ShapeDtypeStruct((4096, 4096, 3), np.uint8)
    boxes = jax.ShapeDtypeStruct((count, 4), np.float32)
    memory = jit_warp.lower(canvas, boxes).compile().memory_analysis()
    assert memory.temp_size_in_bytes <= 4 * memory.output_size_in_bytes
