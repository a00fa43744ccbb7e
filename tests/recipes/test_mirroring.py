"""Flips are disabled for the data sets in which they would change an object's class."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.generated_sets import draw_arrow
from rcnn_jax.data import Dataset, Record, scenes
from rcnn_jax.recipes import SMALL
from rcnn_jax.recipes.mirroring import disable_flips, find_mirror_classes
from rcnn_jax.stages.finetune import make_training_batches
from rcnn_jax.structs import Truth
from tests.detectors import narrow


def make_arrows(directions):
    """One class for each direction, where 0 is left, 1 right and 2 up."""
    rng, records, valid = np.random.default_rng(0), [], np.ones(1, bool)
    for index in range(8 * len(directions)):
        label = index % len(directions)
        image = draw_arrow(rng, directions[label])[..., :3]
        box = rng.uniform(0, 20, (1, 4)).astype(np.float32) + np.float32([0, 0, 235, 235])
        truth = Truth(box, np.int32([label]), ~valid, valid)
        records.append(Record(str(index), 256, 256, truth, str(index), image.copy))
    return Dataset(
        "arrows", tuple(f"arrow {direction}" for direction in directions), records, "area"
    )


@pytest.mark.parametrize(
    ("directions", "expected"),
    [((2, 0, 1), ("arrow 0", "arrow 1")), ((0, 2), None), ((0,), None)],
)
def test_only_classes_that_swap_are_found(directions, expected):
    assert find_mirror_classes(make_arrows(directions)) == expected


def test_many_objects_in_few_images_are_not_evidence():
    dataset = make_arrows((0, 1))
    records = [
        replace(record, truth=Truth(*(np.repeat(field, 5, axis=0) for field in record.truth)))
        for record in dataset.records
    ]
    assert find_mirror_classes(replace(dataset, records=records[:6])) is None
    assert find_mirror_classes(replace(dataset, records=records)) == ("arrow 0", "arrow 1")


def test_symmetric_classes_are_not_found():
    assert find_mirror_classes(scenes(30, seed=0)) is None


def test_rare_pair_is_found_in_a_large_periodic_set():
    dataset = make_arrows((2, 0, 1))
    records = [*dataset.records[::3] * 400, *dataset.records]
    assert find_mirror_classes(replace(dataset, records=records)) == ("arrow 0", "arrow 1")


def test_no_flip_remains_in_training_or_testing():
    dataset = make_arrows((0, 1))
    recipe = disable_flips(SMALL["ion"])
    assert not (recipe.detector.refine.flip or recipe.first_stage.mirror)
    model = narrow.get_model_without_heads("faster")
    dataset = replace(dataset, records=dataset.records[:1])
    batches = make_training_batches(model, dataset, None, recipe.finetune, recipe.windows, None)
    pixels = batches(np.random.default_rng(0), 16, 0)[0].canvas.pixels
    assert (pixels == pixels[0]).all()
