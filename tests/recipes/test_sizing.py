from dataclasses import replace

import numpy as np
import pytest

from rcnn_jax.errors import InputError
from rcnn_jax.recipes import FROZEN, sized_for
from tests.evaluation.helpers import make_dataset

RECIPE = FROZEN["faster"]


def make_sized_dataset(shape, *sizes, count=12):
    """Make images with one object per (width, height) in ``sizes``, labelled by its index."""
    objects = [([5, 5, 5 + w, 5 + h], min(label, 3), False) for label, (w, h) in enumerate(sizes)]
    dataset = make_dataset(*[objects] * count)
    records = [replace(record, height=shape[0], width=shape[1]) for record in dataset.records]
    return replace(dataset, records=records)


def get_image_size(recipe):
    return *recipe.detector.image.short_sides, recipe.detector.image.long_side


@pytest.mark.parametrize(
    ("shape", "min_object_side", "expected_size"),
    [
        ((375, 500), 100, (336, 448)),
        ((3000, 4000), 200, (336, 448)),
        ((3000, 4000), 120, (560, 742)),  # 120 x 448 / 3000 is only 18 px
        ((150, 200), 40, (224, 294)),
        ((100, 1000), 40, (168, 1680)),
    ],
)
def test_image_size_is_the_minimum_that_the_smallest_class_allows(
    shape, min_object_side, expected_size
):
    sizes = [(min_object_side,) * 2, *[(90 + min_object_side,) * 2] * 9]
    recipe, _ = sized_for(RECIPE, make_sized_dataset(shape, *sizes))
    assert get_image_size(recipe) == expected_size and recipe.tile is None


def test_tiny_objects_in_huge_images_are_tiled():
    dataset = make_sized_dataset((5000, 5000), (25, 25))
    recipe, tiles = sized_for(RECIPE, dataset)
    assert 21 <= 25 * get_image_size(recipe)[0] / recipe.tile + 0.1 < 22
    assert {(tile.height, tile.width) for tile in tiles.records} == {(recipe.tile,) * 2}
    assert sized_for(RECIPE, dataset, short_side=500)[0].tile is None


def test_minority_of_huge_images_enables_tiling():
    regular, huge = (
        make_sized_dataset((480, 640), (200, 200)),
        make_sized_dataset((3000, 4000), (40, 40), count=8),
    )
    assert sized_for(RECIPE, replace(regular, records=regular.records + huge.records))[0].tile


def test_anchors_match_object_sizes_and_aspect_ratios():
    rpn = sized_for(RECIPE, make_sized_dataset((336, 448), (12, 48), (48, 192)))[0].detector.rpn
    assert (rpn.sizes, rpn.ratios) == ((24, 48, 96), (4,))


def test_capacities_exceed_the_largest_object_count():
    settings = sized_for(RECIPE, make_sized_dataset((336, 448), *[(30, 30)] * 3000, count=2))[
        0
    ].detector
    assert min(settings.max_detections, *settings.rpn.test_counts) > 3000


def test_step_count_grows_with_the_image_count():
    few, many = (
        sized_for(RECIPE, make_sized_dataset((336, 448), (50, 50), count=count))[0]
        for count in (250, 4000)
    )
    np.testing.assert_allclose(8 * few.finetune.steps, many.finetune.steps, rtol=0.02)


def test_dataset_without_objects_is_rejected():
    dataset = make_sized_dataset((336, 448))
    with pytest.raises(InputError, match=dataset.name):
        sized_for(RECIPE, dataset)
