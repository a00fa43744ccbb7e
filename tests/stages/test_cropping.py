import numpy as np

from rcnn_jax.data import scenes
from rcnn_jax.stages.cropping import make_device_crop_fn, make_host_crop_fn


def test_device_crops_match_host_crops():
    records, rng = scenes(5, seed=0).records, np.random.default_rng(0)
    corners = rng.uniform(-40, 150, (24, 2))
    windows = np.float32(np.hstack([corners, corners + rng.uniform(5, 150, (24, 2))]))
    batch = rng.integers(5, size=24), windows, rng.random(24) < 0.5
    device_crops, host_crops = (
        np.asarray(make_crop_fn(records, size=33, fill=(120.2, 110.0, 100.7))(*batch))
        for make_crop_fn in (make_device_crop_fn, make_host_crop_fn)
    )
    assert device_crops.dtype == host_crops.dtype == np.uint8
    assert np.abs(device_crops.astype(int) - host_crops).max() <= 1
