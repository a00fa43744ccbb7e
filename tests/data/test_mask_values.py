"""The background and the objects of PNG masks."""

import numpy as np
import pycocotools.mask
import pytest

from rcnn_jax import InputError
from rcnn_jax.data import open_dataset
from rcnn_jax.data.value_maps import encode_instances
from tests.data.helpers import get_boxes, get_kinds
from tests.data.writers import encode_image, make_noise_image, write_file

UPPER, LOWER, RIGHT, LOWER_RIGHT = BOXES = [
    [10, 5, 30, 15], [12, 25, 28, 35], [40, 5, 50, 15], [40, 25, 50, 35]
]  # fmt: skip
WHITE, RED, BLACK = (255, 255, 255), (255, 0, 0), (0, 0, 0)


def make_mask(background, *values):
    """Fill each of ``BOXES`` with the corresponding one of ``values``."""
    mask = np.full((40, 60, *np.shape(background)), background, np.uint8)
    for value, (x1, y1, x2, y2) in zip(values, BOXES, strict=False):
        mask[y1:y2, x1:x2] = value
    return mask


def open_masks(directory, masks):
    for index, mask in enumerate(masks):
        write_file(directory / f"images/{index}.jpg", encode_image(make_noise_image(40, 60, index)))
        write_file(directory / f"masks/{index}.png", encode_image(mask, "PNG"))
    return open_dataset(directory)


@pytest.mark.parametrize(
    ("masks", "boxes", "kinds"),
    [
        ([make_mask(WHITE, RED), make_mask(WHITE)], [UPPER], ["masks_background"]),
        ([make_mask(WHITE, BLACK, RED)], [UPPER, LOWER], ["masks_background"]),
        ([make_mask(1, 2, 3)], [UPPER, LOWER], ["masks_background"]),
        ([make_mask(0, 1), make_mask(WHITE, RED)], [UPPER, UPPER], []),
        ([make_mask(0, 255, 255)], [UPPER, LOWER], ["masks_binary"]),
        ([make_mask(0, 1, 1) > 0], [UPPER, LOWER], ["masks_binary"]),
        ([make_mask(0, 255), make_mask(255)], [UPPER, [0, 0, 60, 40]], []),
        (
            [make_mask(0, 1, 2), make_mask(0, 1, 1)],
            [UPPER, LOWER, [10, 5, 30, 35]],
            ["masks_disconnected"],
        ),
    ],
    ids=["white", "black object", "grey", "one white", "binary", "1 bit", "filled", "occluded"],
)
def test_background_and_objects_are_inferred(tmp_path, masks, boxes, kinds):
    dataset = open_masks(tmp_path, masks)
    assert (get_boxes(dataset), get_kinds(dataset)) == (boxes, kinds)


@pytest.mark.parametrize(
    ("mask", "cause"), [(make_mask(255, 0), "background"), (make_mask(0, 1, 1, 2, 2), "semantic")]
)
def test_ambiguous_values_are_rejected(tmp_path, mask, cause):
    with pytest.raises(InputError, match=rf"0\.png.*{cause}"):
        open_masks(tmp_path, [mask])


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.uint32])
def test_instances_equal_pycocotools(dtype):
    random = np.random.default_rng(0)
    for _ in range(200):
        background = int(random.integers(2))
        values = random.integers(0, random.integers(1, 5), random.integers(1, 5, 2)).astype(dtype)
        values = np.pad(values, random.integers(0, 3, (2, 2)), constant_values=background)
        instances = encode_instances(values, background, name="mask")
        assert [*instances] == [value for value in np.unique(values) if value != background]
        for value, (mask, box, is_disconnected) in instances.items():
            pixels = values == value
            expected = pycocotools.mask.encode(np.asfortranarray(pixels, np.uint8))
            assert mask["counts"] == expected["counts"].decode()
            rows, columns = np.nonzero(pixels)
            assert box == (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)
            has_gap = any(len(set(axis)) <= np.ptp(axis) for axis in (rows, columns))
            assert is_disconnected == has_gap
