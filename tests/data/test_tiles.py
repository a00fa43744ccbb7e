import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pycocotools.mask
import pytest

from rcnn_jax import InputError
from rcnn_jax.data import boxed_masks, scenes
from rcnn_jax.data.tiles import compute_tile_windows, make_tiled_dataset
from tests.evaluation.helpers import make_dataset


def make_sized_dataset(*images, shape=(1000, 1000)):
    """Build a data set without pixels. Each image is a list of (box, label, difficult)."""
    dataset, (height, width) = make_dataset(*images), shape
    records = [replace(record, height=height, width=width) for record in dataset.records]
    return replace(dataset, records=records)


def parse_window(tile):
    y1, x1, y2, x2 = map(int, tile.id.split("@")[1].split(","))
    return x1, y1, x2, y2


@pytest.mark.parametrize("shape", [(1, 1), (101, 101), (102, 40), (100, 1000), (777, 1234)])
def test_equal_tiles_cover_the_image_and_overlap_by_a_quarter(shape):
    windows, covered = compute_tile_windows(shape, 101), np.zeros(shape, bool)
    for x1, y1, x2, y2 in windows:
        assert covered[y1:y2, x1:x2].shape == (y2 - y1, x2 - x1) == tuple(np.minimum(shape, 101))
        covered[y1:y2, x1:x2] = True
    assert covered.all() and (len(windows) == 1) == (max(shape) <= 101)
    for starts in map(np.unique, windows.T[:2]):
        assert (np.diff(starts) <= 0.75 * 101).all()
        assert len(starts) < 3 or starts[-1] / (len(starts) - 2) > 75  # The count is minimal.


def test_too_small_side_is_rejected():
    with pytest.raises(InputError, match=r"side.*32"):
        compute_tile_windows((100, 100), 0)


def test_images_within_one_tile_are_unchanged():
    dataset = make_sized_dataset([([1, 2, 30, 40], 0, False)], [], [], [])
    assert make_tiled_dataset(dataset, 1000).records == dataset.records


def test_boxes_are_clipped_and_truncated_ones_are_difficult():
    objects = [
        ([70, 10, 105, 20], 0, False),
        ([90, 30, 130, 40], 1, False),
        ([5, 5, 9, 9], 2, True),
    ]
    left, right = make_tiled_dataset(make_sized_dataset(objects, shape=(50, 175)), 100).records
    assert left.truth.boxes.tolist() == [[70, 10, 100, 20], [90, 30, 100, 40], [5, 5, 9, 9]]
    assert left.truth.difficult.tolist() == [False, True, True]
    assert right.truth.boxes.tolist() == [[0, 10, 30, 20], [15, 30, 55, 40]]
    assert right.truth.labels.tolist() == [0, 1] and not right.truth.difficult.any()


def test_every_object_is_in_a_tile_or_the_full_image():
    rng = np.random.default_rng(0)
    corners, sizes = rng.uniform(0, 600, (200, 2)), np.exp(rng.uniform(1, 6, (200, 2)))
    objects = [(box, id, False) for id, box in enumerate(np.hstack([corners, corners + sizes]))]
    tiles = make_tiled_dataset(
        make_sized_dataset(objects, [([5, 5, 60, 60], 0, False)]), 128
    ).records
    visible_labels = np.concatenate(
        [tile.truth.labels[~tile.truth.difficult] for tile in tiles[:-2]]
    )
    assert set(visible_labels) == set(range(200))
    (full_image,) = (tile for tile in tiles if tile.width > 128)
    assert (
        full_image.truth.labels.tolist() == np.flatnonzero(sizes.max(axis=1) >= 1000 / 32).tolist()
    )
    assert [tile.id for tile in tiles] == sorted({tile.id for tile in tiles})
    assert len({tile.digest for tile in tiles}) == len(tiles)


def test_empty_tiles_are_subsampled_deterministically():
    dataset = make_sized_dataset(*[[([5, 5, 20, 20], 0, False)]] * 20, [])
    first, second = (make_tiled_dataset(dataset, 100).records for _ in range(2))
    assert sorted(len(tile.truth.labels) for tile in first) == [0] * 5 + [1] * 20
    assert [tile.id for tile in first] == [tile.id for tile in second]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # from pycocotools
def test_tile_pixels_and_masks_are_crops_of_parent():
    dataset = scenes(3, seed=1)
    originals = {record.id: record for record in dataset.records}
    tiled = make_tiled_dataset(dataset, 64)
    assert tiled.has_masks
    for tile in tiled.records:
        record, (x1, y1, x2, y2) = originals[tile.id.split("@")[0]], parse_window(tile)
        np.testing.assert_array_equal(tile.load(), record.load()[y1:y2, x1:x2])
        expected = [
            pycocotools.mask.decode(mask)[y1:y2, x1:x2]
            for mask, (left, top, right, bottom) in zip(
                record.masks(), record.truth.boxes, strict=True
            )
            if left < x2 and right > x1 and top < y2 and bottom > y1
        ]
        np.testing.assert_array_equal(list(map(pycocotools.mask.decode, tile.masks())), expected)
        assert np.isfinite(boxed_masks(tile, size=4)).all()


def test_image_cache_is_shared_by_threads_and_bounded():
    decoded = []

    def load_pixels():
        time.sleep(0.01)  # lets the other threads request the same image
        pixels = np.zeros((300, 300, 3), np.uint8)
        decoded.append(weakref.ref(pixels))
        return pixels

    objects = [([x, y, x + 9, y + 9], 0, False) for x in (0, 140, 290) for y in (0, 140, 290)]
    dataset = make_sized_dataset(*[objects] * 8, shape=(300, 300))
    dataset = replace(
        dataset, records=[replace(record, load=load_pixels) for record in dataset.records]
    )
    tiles = make_tiled_dataset(dataset, 100).records
    with ThreadPoolExecutor(3) as pool:
        loaded = list(pool.map(lambda tile: tile.load(), tiles))
    assert len(loaded) > 70 and len(decoded) == 8
    assert sum(pixels() is not None for pixels in decoded) <= 3


def test_excess_tiles_are_subsampled_with_all_classes_and_reported(monkeypatch):
    monkeypatch.setattr("rcnn_jax.data.tiles.MAX_TILES", 8)
    monkeypatch.setattr("rcnn_jax.data.tiles._MIN_TILES_PER_CLASS", 1)
    dataset = scenes(3, seed=0)
    tiles = make_tiled_dataset(dataset, 120)
    (problem,) = tiles.problem_records
    assert len(tiles.records) == problem.values["count"] == 8 < problem.values["total"]
    tile_labels, image_labels = (
        {int(label) for record in records for label in record.truth.labels}
        for records in (tiles.records, dataset.records)
    )
    assert tile_labels == image_labels
