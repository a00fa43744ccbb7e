from dataclasses import replace

import chex
import numpy as np
import pytest

from rcnn_jax import InputError
from rcnn_jax.data import scenes
from rcnn_jax.model import transfer_model
from rcnn_jax.recipes import plan_training

pytestmark = pytest.mark.usefixtures("quick_compilation")


@pytest.fixture(scope="module")
def model(get_model_with_heads):
    return get_model_with_heads("mask")


def test_matched_classes_and_background_keep_their_weights(model):
    classes = model.classes[3], "new", model.classes[0]
    old, new = model.params, transfer_model(model, classes).params
    np.testing.assert_array_equal(
        new["softmax"]["kernel"][:, [0, 2, 3]], old["softmax"]["kernel"][:, [3, 0, 5]]
    )
    np.testing.assert_array_equal(
        new["bbox"]["bias"], np.r_[old["bbox"]["bias"][12:16], np.zeros(4), old["bbox"]["bias"][:4]]
    )
    np.testing.assert_array_equal(
        new["mask"]["logits"]["kernel"][:, [0, 2]], old["mask"]["logits"]["kernel"][:, [3, 0]]
    )
    assert 0 < new["softmax"]["kernel"][:, 1].std() < 0.02
    for part in ("backbone", "pyramid", "dense", "rpn"):
        chex.assert_trees_all_equal(new[part], old[part])


def test_plan_keeps_anchors_and_drops_mask_head_for_data_without_masks(model):
    dataset = scenes(4, seed=0)
    dataset = replace(dataset, records=[replace(record, masks=None) for record in dataset.records])
    plan = plan_training(dataset, initial_model=model)
    assert plan.model.method == "faster" and plan.model.settings == plan.recipe.detector
    assert plan.model.settings.rpn.ratios == model.settings.rpn.ratios
    expected = {part: model.params[part] for part in model.params if part != "mask"}
    chex.assert_trees_all_equal(plan.model.params, expected)


def test_rcnn_keeps_only_its_network(get_model_with_heads):
    assert transfer_model(get_model_with_heads("rcnn"), ["new"]).params.keys() == {"backbone"}


@pytest.mark.parametrize("options", [{"method": "rcnn"}, {"backbone": "resnet18"}])
def test_options_that_contradict_the_initial_model_are_rejected(model, options):
    with pytest.raises(InputError, match=next(iter(options))):
        plan_training(scenes(4, seed=0), initial_model=model, **options)
