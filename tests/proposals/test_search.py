from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import cv2
import numpy as np
import pytest

from rcnn_jax.data import open_dataset
from rcnn_jax.errors import InputError
from rcnn_jax.evaluation import proposal_quality
from rcnn_jax.proposals import SearchSettings, propose, selective_search

MODES = ["single", "fast", "quality"]


def make_cluttered_image(seed, height=120, width=160):
    blobs = np.random.default_rng(seed).integers(0, 256, (12, 16, 3), np.uint8)
    return cv2.resize(blobs, (width, height), interpolation=cv2.INTER_CUBIC)


def assert_valid_proposals(boxes, image, min_side=16):
    height, width, _ = image.shape
    assert boxes.dtype == np.float32
    assert boxes[0].tolist() == [0, 0, width, height]
    assert len(np.unique(boxes, axis=0)) == len(boxes)
    assert (boxes >= 0).all() and (boxes[:, 2:] <= [width, height]).all()
    assert (boxes[1:, 2:] - boxes[1:, :2] >= max(min_side, 1)).all()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("shape", [(1, 1), (1, 70), (70, 1), (2, 2), (19, 21), (30, 300)])
def test_proposals_are_valid_for_small_and_narrow_images(mode, shape):
    for image in (make_cluttered_image(0, *shape), np.zeros((*shape, 3), np.uint8)):
        for min_side in (0, 20):
            assert_valid_proposals(
                selective_search(image, mode=mode, min_side=min_side), image, min_side
            )


@pytest.mark.parametrize("shape", [(1, 1_000_000), (400_000, 2), (375, 500)])
def test_proposals_are_valid_for_large_noise_images(shape):
    image = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
    assert_valid_proposals(selective_search(image, mode="single"), image)


@pytest.mark.parametrize("scale", [1, 25])
def test_uniform_objects_are_proposed_up_to_twelve_megapixels(scale):
    objects = np.array([[10, 20, 60, 100], [90, 30, 150, 70]]) * scale
    image = np.full((120 * scale, 160 * scale, 3), 200, np.uint8)
    for (x1, y1, x2, y2), colour in zip(objects, [(200, 30, 30), (20, 60, 180)], strict=True):
        image[y1:y2, x1:x2] = colour
    boxes = selective_search(image)
    assert_valid_proposals(boxes, image)
    assert np.abs(boxes[:, None] - objects).max(axis=2).min(axis=0).max() <= 2 * scale


def test_parallel_search_matches_serial_search():
    images = [make_cluttered_image(seed) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        for image, boxes in zip(images, pool.map(selective_search, images), strict=True):
            np.testing.assert_array_equal(boxes, selective_search(image))


def test_seed_changes_ranking():
    first, second = (selective_search(make_cluttered_image(0), seed=seed)[:50] for seed in (0, 1))
    assert not np.array_equal(first, second)


def test_read_only_strided_view_matches_copy():
    view = make_cluttered_image(0)[::-1, :, ::-1]
    view.flags.writeable = False
    np.testing.assert_array_equal(selective_search(view), selective_search(view.copy()))


def test_modes_with_more_hierarchies_propose_more_boxes():
    single, fast, quality = (
        len(selective_search(make_cluttered_image(0), mode=mode)) for mode in MODES
    )
    assert 10 < single < fast < quality


def test_limit_keeps_top_ranked_boxes():
    top_boxes = propose(make_cluttered_image(0), SearchSettings(seed=3, limit=25))
    np.testing.assert_array_equal(top_boxes, selective_search(make_cluttered_image(0), seed=3)[:25])


@pytest.mark.parametrize(
    ("shape", "dtype"), [((8, 8, 3), "f4"), ((8, 8), "u1"), ((8, 8, 4), "u1"), ((0, 8, 3), "u1")]
)
def test_invalid_image_raises_input_error(shape, dtype):
    with pytest.raises(InputError, match="image"):
        selective_search(np.zeros(shape, dtype))


@pytest.mark.parametrize(
    ("name", "value"), [("mode", "slow"), ("seed", -1), ("min_side", -1), ("limit", 0)]
)
def test_invalid_setting_raises_error_naming_field(name, value):
    with pytest.raises(InputError, match=name):
        SearchSettings(**{name: value})


def test_fast_mode_reaches_recall_and_mabo_targets_on_voc(real_data):
    dataset = open_dataset(real_data / "VOC2007", "val500")
    dataset = replace(dataset, records=dataset.records[:200])
    proposals = [selective_search(record.load()) for record in dataset.records]
    recall, mabo, boxes_per_image, _ = proposal_quality(dataset, proposals)
    assert recall >= 0.945
    assert mabo >= 0.81
    assert boxes_per_image <= 2400
