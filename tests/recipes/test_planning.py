"""The method, backbone and recipe that ``plan_training`` chooses. Nothing here trains."""

from dataclasses import replace
from types import SimpleNamespace

import chex
import jax
import numpy as np
import pytest

from rcnn_jax import InputError
from rcnn_jax.data import scenes
from rcnn_jax.detectors import METHODS, SharedMapSpec
from rcnn_jax.model.serialization import PACKAGED, load_packaged_heads
from rcnn_jax.nets import Backbone
from rcnn_jax.recipes import FROZEN, FROZEN_WEIGHTS, SMALL, SMALL_WEIGHTS, plan_training, planning
from rcnn_jax.recipes.defaults import DENSE_BACKBONE_RATE
from tests.evaluation.helpers import make_dataset


def make_zeros(shapes):
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)


def load_zero_weights(architecture):
    backbone = Backbone(architecture, 1 / 16)
    return backbone, make_zeros(backbone.get_param_shapes(224))


@pytest.fixture(autouse=True)
def zero_weights(monkeypatch):
    """Replace downloads and random initialisation, which is slow to compile, by zeros."""

    def replace_by_zeros(init):
        return lambda spec, backbone, *arrays: make_zeros(
            jax.eval_shape(lambda: init(spec, backbone, *arrays))
        )

    monkeypatch.setattr(planning, "load_weights", load_zero_weights)
    monkeypatch.setattr(SharedMapSpec, "init_network", replace_by_zeros(SharedMapSpec.init_network))
    monkeypatch.setattr(
        Backbone, "init", lambda backbone, _, size: make_zeros(backbone.get_param_shapes(size))
    )


@pytest.fixture(scope="module")
def with_masks():
    return scenes(4, seed=0)


@pytest.fixture(scope="module")
def without_masks(with_masks):
    records = [replace(record, masks=None) for record in with_masks.records]
    return replace(with_masks, records=records)


def test_default_method_is_mask_rcnn_only_if_every_object_has_a_mask(with_masks, without_masks):
    mixed = replace(with_masks, records=[*with_masks.records[:3], without_masks.records[3]])
    methods = [
        plan_training(dataset).model.method for dataset in (with_masks, without_masks, mixed)
    ]
    assert methods == ["mask", "faster", "faster"]


@pytest.mark.parametrize("method", METHODS)
def test_each_method_gets_its_default_backbone_and_recipe(method, with_masks):
    plan, is_tuned = plan_training(with_masks, method=method), method in ("rcnn", "ion")
    expected = (SMALL if is_tuned else FROZEN)[method]
    assert (
        plan.weights == plan.model.backbone.name == (SMALL_WEIGHTS if is_tuned else FROZEN_WEIGHTS)
    )
    assert plan.keeps_pretrained_backbone != is_tuned
    assert replace(plan.recipe.finetune, steps=expected.finetune.steps) == expected.finetune
    assert 0 < plan.recipe.steps < expected.steps  # for four images
    assert plan.model.method == method and plan.model.settings == plan.recipe.detector
    assert plan.model.classes == with_masks.classes and not plan.model.variants
    assert plan.dataset is with_masks
    assert all(str(value) in plan.describe() for value in (method, plan.weights, plan.recipe.steps))


def test_resnet_is_fine_tuned_with_a_feature_pyramid(without_masks):
    plan = plan_training(without_masks, backbone="resnet18")
    assert plan.recipe.detector.network.pyramid and not plan.keeps_pretrained_backbone
    assert plan.recipe.finetune.frozen == SMALL["faster"].finetune.frozen


def test_backbone_with_dense_layers_gets_no_pyramid_and_a_lower_learning_rate(without_masks):
    recipe = plan_training(without_masks, backbone="alexnet").recipe
    assert recipe.detector.network.pyramid is None and recipe.detector.network.grid is None
    assert recipe.finetune.learning_rate == DENSE_BACKBONE_RATE
    assert recipe.finetune.frozen == ("early",)


def test_backbone_object_is_never_omitted_from_the_saved_model(without_masks):
    plan = plan_training(without_masks, backbone=load_zero_weights(FROZEN_WEIGHTS))
    assert plan.recipe.finetune.freezes_all
    assert plan.weights is None and not plan.keeps_pretrained_backbone


@pytest.mark.parametrize(
    ("method", "backbone", "architecture"),
    [("ion", "untrained", "resnet18"), ("faster", "untrained:dinov2-small", "dinov2-small")],
)
def test_untrained_backbone_is_trained_entirely(method, backbone, architecture, without_masks):
    plan = plan_training(without_masks, method=method, backbone=backbone)
    assert plan.model.backbone.name == architecture and not plan.keeps_pretrained_backbone
    assert plan.recipe.finetune.frozen == () and plan.recipe.first_stage.steps == 0


def test_overrides_keep_the_proportions_of_both_training_stages(with_masks):
    options = {"steps": 100, "learning_rate": 3e-4, "short_side": 128}
    recipe = plan_training(with_masks, method="ion", **options).recipe
    assert (recipe.first_stage.steps, recipe.finetune.steps) == (80, 20)
    assert recipe.finetune.learning_rate == 3e-4
    assert recipe.first_stage.learning_rate == pytest.approx(3e-3)
    assert recipe.detector.image.short_sides == (128,)


def test_small_objects_in_large_images_are_trained_on_tiles():
    dataset = make_dataset(*[[([5, 5, 30, 30], 0, False)]] * 2)
    load = np.zeros((5000, 5000, 3), np.uint8).view
    records = [replace(record, height=5000, width=5000, load=load) for record in dataset.records]
    plan = plan_training(replace(dataset, records=records))
    assert plan.recipe.tile and plan.model.tile == plan.recipe.tile
    assert {record.height for record in plan.dataset.records} == {plan.recipe.tile}
    assert f"{plan.recipe.tile} px" in plan.describe()


@pytest.mark.parametrize(
    ("options", "named_value"),
    [
        ({"method": "yolo"}, "method.*yolo"),
        ({"method": "mask"}, "scenes.*mask"),
        ({"backbone": "untrained:lenet"}, "lenet"),
        ({"steps": 0}, "steps"),
        ({"batch_size": 0}, "batch_size"),
        ({"seed": -1}, "seed"),
        ({"quality": "good"}, "quality.*good"),
        ({"quality": "best", "method": "sppnet"}, "best.*sppnet"),
        ({"quality": "best", "backbone": "resnet18"}, "best.*resnet18"),
        ({"learning_rate": -1.0}, "learning_rate"),
        ({"short_side": 0}, "short_side"),
        ({"method": "rcnn", "short_side": 300}, "short_side.*rcnn"),
    ],
)
def test_invalid_arguments_are_rejected(options, named_value, without_masks):
    with pytest.raises(InputError, match=named_value):
        plan_training(without_masks, **options)


def test_batch_size_keeps_the_epochs_and_seed_offsets_both_stages(with_masks):
    default = plan_training(with_masks, method="ion").recipe
    recipe = plan_training(with_masks, method="ion", batch_size=4, seed=7).recipe
    assert recipe.first_stage.batch_size == recipe.finetune.batch_size == 4
    assert 4 * recipe.steps == default.finetune.batch_size * default.steps
    assert (recipe.finetune.seed, recipe.first_stage.seed) == (7, 8)


def test_backbone_without_parameters_is_trained_entirely(without_masks):
    plan = plan_training(without_masks, method="sppnet", backbone=Backbone("resnet18", 1 / 16))
    assert plan.recipe.finetune.frozen == ()


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_best_quality_tunes_dinov2_base_only_on_an_accelerator(platform, with_masks, monkeypatch):
    monkeypatch.setattr(planning, "get_default_device", lambda: SimpleNamespace(platform=platform))
    fast, best = (plan_training(with_masks, quality=quality) for quality in ("fast", "best"))
    assert best.model.backbone.name == "dinov2-base" and fast.keeps_pretrained_backbone
    assert best.keeps_pretrained_backbone == (platform == "cpu")
    head_training = best.recipe.first_stage if platform == "gpu" else best.recipe.finetune
    assert head_training == replace(fast.recipe.finetune, steps=1.5 * fast.recipe.steps)
    assert best.model.settings.network.channel_dropout == 0.1
    if platform == "gpu":
        tuning = best.recipe.finetune
        halved = plan_training(with_masks, quality="best", learning_rate=5e-4).recipe
        assert halved.first_stage.learning_rate == 5e-4
        assert halved.finetune.learning_rate == pytest.approx(1.5e-5)
        assert tuning.augmentation and tuning.layer_decay < 1 and not tuning.frozen


@pytest.mark.parametrize(("mirror", "expected"), [(None, False), (True, True), (False, False)])
def test_mirror_classes_disable_flips_unless_requested(mirror, expected, with_masks, monkeypatch):
    monkeypatch.setattr(planning, "find_mirror_classes", lambda dataset: ("cross", "disc"))
    assert plan_training(with_masks, mirror=mirror).recipe.finetune.mirror == expected


def test_default_model_starts_from_every_packaged_class_agnostic_part(with_masks, monkeypatch):
    backbone = Backbone(FROZEN_WEIGHTS)
    weights = backbone, make_zeros(backbone.get_param_shapes(224))
    monkeypatch.setattr(planning, "load_weights", lambda name: weights)
    plan, packaged = plan_training(with_masks), load_packaged_heads()
    for part in ("neck", "dense", "rpn", "refiner", "mask_encoder", "mask"):
        chex.assert_trees_all_equal(plan.model.params[part], packaged.params[part])
    assert len(plan.model.params["softmax"]["bias"]) == len(with_masks.classes) + 1
    assert plan.recipe.detector == plan.model.settings
    assert plan.model.settings.rpn.sizes == packaged.settings.rpn.sizes
    assert len(plan.model.training_images.contents) > 1800
    assert not plan_training(with_masks, packaged_start=False).model.variants
    assert not plan_training(with_masks, backbone=weights).model.variants


def test_packaged_detector_has_masks_and_is_below_20_megabytes():
    assert load_packaged_heads().settings.mask_size == 56
    assert sum(path.stat().st_size for path in PACKAGED.rglob("*")) < 20e6
