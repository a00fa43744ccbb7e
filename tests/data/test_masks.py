import tracemalloc
from dataclasses import replace

import numpy as np
import pycocotools.mask
import pytest

from rcnn_jax.data import Record, boxed_masks, scenes
from rcnn_jax.data.rle import decode_patch, encode_patch, parse_rle
from rcnn_jax.errors import InputError
from rcnn_jax.structs import Truth


def make_record(boxes, masks):
    valid = np.ones(len(boxes), bool)
    truth = Truth(np.float32(boxes), np.zeros(len(boxes), np.int32), ~valid, valid)
    return Record("a", *masks[0]["size"], truth, "", None, masks.copy)


@pytest.mark.parametrize("density", [0, 0.02, 0.5, 0.98, 1])
@pytest.mark.parametrize("window", [(0, 0, 40, 70), (3, 5, 20, 9), (0, 61, 40, 9), (9, 9, 0, 0)])
def test_patch_encoding_matches_pycocotools(density, window):
    top, left, height, width = window
    region = np.s_[top : top + height, left : left + width]
    pixels = np.random.default_rng(0).random((40, 70)) < density
    full_mask = encode_patch(pixels, top=0, left=0, shape=(40, 70))
    patch = decode_patch(full_mask, top=top, left=left, shape=(height, width))
    np.testing.assert_array_equal(patch, pixels[region])

    patch_only = np.zeros((40, 70), np.uint8, order="F")
    patch_only[region] = patch
    encoded = encode_patch(patch, top=top, left=left, shape=(40, 70))
    assert encoded["counts"] == pycocotools.mask.encode(patch_only)["counts"].decode()
    assert parse_rle(encoded) == encoded


@pytest.mark.parametrize("counts", [[3, 4], [30, -10], "", "~~", "4o", "44", None])
def test_invalid_counts_are_rejected(counts):
    with pytest.raises(ValueError, match="counts"):
        parse_rle({"size": [4, 5], "counts": counts})


def test_target_cell_is_covered_fraction():
    pixels = np.random.default_rng(0).random((12, 15)) < 0.5
    boxes = [[0, 0, 15, 12], [2.25, 3.5, 9.75, 4.25]]
    rle = encode_patch(pixels, top=0, left=0, shape=pixels.shape)
    targets = boxed_masks(make_record(boxes, [rle, rle]), size=5)
    assert targets.dtype == np.float32
    upsampled = np.kron(pixels, np.ones((20, 20)))
    for target, (x1, y1, x2, y2) in zip(targets, np.int32(np.multiply(boxes, 20)), strict=True):
        cells = upsampled[y1:y2, x1:x2].reshape(5, (y2 - y1) // 5, 5, -1)
        np.testing.assert_allclose(target, cells.mean(axis=(1, 3)), atol=1e-6)


def test_memory_is_independent_of_image_size():
    corners = np.random.default_rng(0).integers(4900, size=(300, 2))
    patch = np.ones((25, 25), bool)
    masks = [encode_patch(patch, top=y, left=x, shape=(5000, 5000)) for x, y in corners]
    tracemalloc.start()
    targets = boxed_masks(make_record(np.hstack([corners, corners + 25]), masks), size=28)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(targets, 1, atol=1e-6)
    assert peak < 2 * targets.nbytes


@pytest.mark.filterwarnings("ignore:__array__ implementation")
def test_scene_masks_are_disjoint_and_match_boxes():
    dataset = scenes(30, seed=0)
    assert dataset.has_masks
    assert len({record.masks_digest for record in dataset.records}) == 30
    for record in dataset.records:
        masks = record.masks()
        assert pycocotools.mask.decode(masks).sum(axis=2).max() == 1
        x, y, width, height = pycocotools.mask.toBbox(masks[-1])  # The last is never occluded.
        np.testing.assert_allclose([x, y, x + width, y + height], record.truth.boxes[-1], atol=3)


def test_record_without_masks_is_detected():
    dataset = scenes(2, seed=0)
    without_masks = replace(dataset.records[0], masks=None)
    assert not replace(dataset, records=[without_masks, dataset.records[1]]).has_masks
    with pytest.raises(InputError, match=without_masks.id):
        boxed_masks(without_masks, size=4)
