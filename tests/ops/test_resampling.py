"""Window resampling, against OpenCV and against values in closed form."""

import cv2
import numpy as np

from rcnn_jax.ops.resampling import resample_windows

IMAGE = np.random.default_rng(0).random((12, 16, 3), np.float32)
EXTENT = np.array([12, 16])


def test_upsampling_equals_opencv_and_a_reversed_window_is_mirrored():
    windows = np.float32([[0, 0, 16, 12], [16, 0, 0, 12]])
    values, coverage = resample_windows(IMAGE, windows, shape=(30, 40), extent=EXTENT)
    expected = cv2.resize(IMAGE, (40, 30), interpolation=cv2.INTER_LINEAR)
    np.testing.assert_allclose(values, [expected, expected[:, ::-1]], atol=1e-5)
    np.testing.assert_allclose(coverage, 1, atol=1e-4)


def test_downsampling_averages_stripes_instead_of_aliasing():
    stripes = np.tile(np.float32([0, 1])[None, :, None], (4, 24, 1))
    window, extent = np.float32([[8.5, 0, 40.5, 4]]), np.array([4, 48])
    values, _ = resample_windows(stripes, window, shape=(1, 8), extent=extent)
    np.testing.assert_allclose(values, 0.5, atol=1e-6)


def test_padding_is_never_read_and_coverage_is_the_fraction_within_the_extent():
    padded = np.pad(IMAGE, ((0, 4), (0, 4), (0, 0)), constant_values=1e6)
    window, options = np.float32([[-2, 0, 38, 24]]), {"extent": 2 * EXTENT, "stride": 2}
    values, coverage = resample_windows(padded, window, shape=(3, 5), **options)
    expected, _ = resample_windows(IMAGE, window, shape=(3, 5), **options)
    np.testing.assert_allclose(values, expected, atol=1e-5)
    np.testing.assert_allclose(coverage[0], [[0.75, 1, 1, 1, 0.25]] * 3, atol=1e-4)
