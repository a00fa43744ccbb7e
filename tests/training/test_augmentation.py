"""Augmented boxes, masks and labels must describe the augmented pixels."""

from functools import cache, partial

import cv2
import jax
import numpy as np
import pytest

from rcnn_jax.ops import paste_masks
from rcnn_jax.structs import Canvas, Example, Regions, Truth
from rcnn_jax.training.augmentation import Augmentation, augment_example

SHAPE, EXTENT, BOX = (96, 128), np.array([90, 110]), np.float32([[6, 10, 46, 50]])


def make_example():
    """A red L on grey, which has no symmetry, on a canvas with white padding."""
    mask = np.ones((40, 40), np.float32)
    mask[:24, 16:] = 0
    labels = np.full(SHAPE, -1, np.int16)
    labels[:90, :110] = 1
    labels[10:50, 6:46][mask > 0] = 0
    pixels = np.uint8([[200, 40, 40], [90, 90, 90], [255, 255, 255]])[labels]
    valid = np.ones(1, bool)
    truth = Truth(BOX, np.zeros(1, np.int32), ~valid, valid)
    return Example(Canvas(pixels, EXTENT), truth, Regions(BOX, valid), mask[None], labels)


@cache
def get_augmented_examples(mirror):
    augment = partial(augment_example, Augmentation((0.6, 3.0)), make_example(), mirror=mirror)
    batch = jax.device_get(jax.jit(jax.vmap(augment))(jax.random.split(jax.random.key(0), 40)))
    return [jax.tree.map(lambda field, index=index: field[index], batch) for index in range(40)]


def find_red_pixels(example):
    pixels = example.canvas.pixels
    redness = pixels[..., 0] - pixels[..., 1]
    return redness > max(redness.max() / 2, 10)


def test_targets_follow_the_pixels():
    examples = get_augmented_examples(True)
    visible = [example for example in examples if example.truth.valid[0]]
    assert 10 < len(visible) < len(examples)
    for canvas, truth, regions, masks, labels in visible:
        is_red = find_red_pixels(Example(canvas, truth))
        pasted = np.asarray(paste_masks(masks, truth.boxes, SHAPE)[0]) > 0.5
        interior = cv2.erode(np.uint8(is_red), np.ones((5, 5)), borderValue=0) > 0
        exterior = cv2.dilate(np.uint8(is_red), np.ones((5, 5))) == 0
        for target in (pasted, labels == 0):
            assert target[interior].mean() > 0.98 and not target[exterior].any()
        np.testing.assert_array_equal(regions.boxes, truth.boxes)
        assert (labels >= 0).sum() == canvas.extent.prod()
        assert not canvas.pixels[labels < 0].any()


@pytest.mark.parametrize("mirror", [False, True])
def test_whole_objects_have_tight_boxes_and_are_flipped_only_on_request(mirror):
    flips = []
    for example in get_augmented_examples(mirror):
        if (example.canvas.extent < SHAPE).all():  # not cropped
            x, y, width, height = cv2.boundingRect(np.uint8(find_red_pixels(example)))
            np.testing.assert_allclose(
                example.truth.boxes[0], [x, y, x + width, y + height], atol=1
            )
            flips.append(x > example.canvas.extent[1] / 2)
    assert set(flips) == {False, mirror}


def test_colours_vary_but_keep_their_hue():
    colours = np.array(
        [
            np.median(example.canvas.pixels[find_red_pixels(example)], axis=0)
            for example in get_augmented_examples(True)
            if example.truth.valid[0]
        ]
    )
    assert np.ptp(colours[:, 0]) > 50
    np.testing.assert_allclose(colours[:, 1], colours[:, 2], atol=1e-3)
