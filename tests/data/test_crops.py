import numpy as np
import pytest

from rcnn_jax.data.crops import crop_window, make_random_crop
from rcnn_jax.ops import context_boxes, warp

ROUNDING_TOLERANCE = 0.55  # half a grey level plus the error of OpenCV's interpolation weights


@pytest.mark.parametrize("square", [False, True])
def test_crop_window_matches_warp(square):
    rng = np.random.default_rng(0)
    image, fill = rng.integers(256, size=(40, 60, 3), dtype=np.uint8), (120.2, 110.0, 99.9)
    corners = rng.uniform(0, 30, (20, 2))
    boxes = np.hstack([corners, corners + rng.uniform(2, 40, (20, 2))]).astype(np.float32)
    options = {"size": 31, "context": 4, "square": square}
    expected = np.asarray(warp(image, boxes, fill=np.array(fill), **options))
    for window, crop in zip(np.asarray(context_boxes(boxes, **options)), expected, strict=True):
        np.testing.assert_allclose(
            crop_window(image, window, size=31, fill=fill), crop, atol=ROUNDING_TOLERANCE
        )
        mirrored = crop_window(image, window, size=31, fill=fill, mirror=True)
        np.testing.assert_allclose(mirrored, crop[:, ::-1], atol=ROUNDING_TOLERANCE)


def test_random_crops_cover_all_offsets_and_flips():
    ramp = np.broadcast_to(np.arange(256, dtype=np.uint8)[None, :, None], (256, 256, 3)).copy()
    rng = np.random.default_rng(0)
    rows = [make_random_crop(ramp, rng, size=227)[0, :, 0] for _ in range(400)]
    assert {int(row.min()) for row in rows} == set(range(30))
    assert 150 < sum(row[0] > row[-1] for row in rows) < 250
