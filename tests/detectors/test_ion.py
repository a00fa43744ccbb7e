import json
from dataclasses import replace
from unittest.mock import Mock

import jax
import numpy as np
import optax
import pytest

import rcnn_jax
from experiments import ion as ion_experiment
from rcnn_jax import Regions, roi_pool, stages
from rcnn_jax.data import scenes
from rcnn_jax.data.canvases import ImageSettings
from rcnn_jax.data.label_maps import decode_object_masks
from rcnn_jax.detectors.components.refinement import Refinement
from rcnn_jax.detectors.components.skip_pooling import SkipSettings
from rcnn_jax.detectors.ion import RPN_22, compute_segmentation_loss
from rcnn_jax.stages.examples import make_training_example
from tests import tiny
from tests.detectors import narrow

pytestmark = pytest.mark.usefixtures("quick_compilation")

RECORD = scenes(1, seed=0).records[0]


@pytest.mark.parametrize(
    ("architecture", "strides"), [("vgg16", (4, 8, 16, 16)), ("resnet18", (8, 16, 32, 32))]
)
def test_skip_pooling_matches_reference_on_any_canvas(
    architecture, strides, sample_params, pad_with_noise, roi_boxes
):
    backbone = replace(tiny.BACKBONE, architecture=architecture)
    network = SkipSettings(grid=2, channels=6, dense_width=8, irnn_units=4).make_extractor(backbone)
    params, image = sample_params(network.init), RECORD.load()[:120, :150]
    inside = params["inside"]
    inside["scale"] = np.random.default_rng(0).random(inside["scale"].shape, np.float32)

    @jax.jit
    def pool_each_level(canvas):
        return [
            roi_pool(level, roi_boxes, output_size=2, spatial_scale=1 / stride).reshape(4, 4, -1)
            for level, stride in zip(
                network.compute_image_maps(params, canvas).maps, strides, strict=True
            )
        ]

    @jax.jit
    def pool_and_calibrate(canvas):
        batch = jax.tree.map(lambda x: x[None], (canvas, Regions(roi_boxes, np.arange(4) < 3)))
        scale = network.calibrate_scale(params, *batch)["scale"]
        return network.compute_dense_inputs(
            params, network.compute_image_maps(params, canvas), roi_boxes
        ), scale

    pooled = jax.device_get(pool_each_level(pad_with_noise(image, (128, 160), 0)))
    norms = [np.linalg.norm(rows, axis=(1, 2), keepdims=True) for rows in pooled]
    concatenated = np.concatenate([*map(np.divide, pooled, norms)], axis=2) * inside["scale"]
    features, scale = pool_and_calibrate(pad_with_noise(image, (192, 224), 1))
    tiny.assert_close(features, np.maximum(concatenated @ inside["kernel"] + inside["bias"], 0))
    np.testing.assert_allclose(scale, norms[2][:3].mean(), rtol=1e-4)


def test_segmentation_loss_upsamples_bilinearly_and_ignores_unknown_pixels():
    rng = np.random.default_rng(0)
    logits, labels = rng.normal(size=(3, 5, 4)).astype("f4"), rng.integers(-1, 4, (48, 80))
    labels[32:], labels[:, 48:] = -1, -1
    upsampled = jax.image.resize(logits[:2, :3], (32, 48, 4), "bilinear")[2::4, 2::4]
    sampled = labels[2:32:4, 2:48:4]
    entropies = optax.softmax_cross_entropy_with_integer_labels(upsampled, sampled.clip(0))
    loss = jax.jit(lambda labels: compute_segmentation_loss(logits, labels, 16, np.array([2, 3])))
    np.testing.assert_allclose(loss(labels), entropies[sampled >= 0].mean(), rtol=1e-5)
    assert loss(np.full_like(labels, -1)) == 0


def test_pixel_labels_are_mirrored_with_the_image_and_unknown_without_masks():
    height, width = RECORD.height, RECORD.width
    sizes = ImageSettings((min(height, width),), 1000)

    def make_pixel_labels(record):
        options = {"masks": False, "mirror": True, "background": 5}
        return make_training_example(
            record, None, sizes, *sizes.short_sides, **options
        ).pixel_labels

    expected = np.full(make_pixel_labels(RECORD).shape, -1)
    expected[:height, :width] = 5
    for mask, label in zip(decode_object_masks(RECORD), RECORD.truth.labels, strict=True):
        expected[:height, :width][mask[:, ::-1]] = label
    np.testing.assert_array_equal(make_pixel_labels(RECORD), expected)
    assert (make_pixel_labels(replace(RECORD, masks=None)) == -1).all()


def test_rpn_22_has_seven_sizes_at_three_ratios_and_a_small_square():
    options = {name: getattr(RPN_22, name) for name in ("sizes", "ratios", "squares")}
    boxes = np.asarray(rcnn_jax.anchors((1, 1), stride=16, **options))
    widths, heights = (boxes[:, 2:] - boxes[:, :2]).T
    sides = [*(64 * 2 ** (np.arange(7) / 2))] * 3 + [32]
    np.testing.assert_allclose(np.sqrt(widths * heights), sides, rtol=0.02)
    np.testing.assert_allclose(heights / widths, [*np.repeat([0.5, 1, 2], 7), 1], rtol=0.03)


def test_each_ablation_variant_adds_one_component():
    variants = ion_experiment.list_ablation_variants(ion_experiment.PRESETS["voc"].detector)
    fast, skip_pooled, normalised, recurrent, segmented, voted, flipped = variants.values()
    assert not hasattr(fast.network, "normalise") and fast.sampling == flipped.sampling
    assert [variant.network.normalise for variant in (skip_pooled, normalised)] == [False, True]
    assert [variant.network.irnn_units for variant in (normalised, recurrent)] == [None, 512]
    assert [variant.segmentation_weight for variant in (recurrent, segmented)] == [None, 1]
    assert segmented.refine == Refinement() and voted.refine == Refinement(2, voting=(0.3, 0.5))
    assert flipped.refine == replace(voted.refine, flip=True)
    with_rpn = ion_experiment.list_ablation_variants(ion_experiment.PRESETS["coco"].detector)
    assert [with_rpn[name].rpn for name in ("+ segmentation", "+ RPN")] == [None, RPN_22]


def test_coco_preset_trains_in_two_stages_with_its_rpn(tmp_path, monkeypatch, capsys):
    list_variants = ion_experiment.list_ablation_variants
    monkeypatch.setattr(
        ion_experiment,
        list_variants.__name__,
        lambda full: dict([*list_variants(full).items()][-3::2]),
    )
    train, proposal_quality = Mock(wraps=stages.train), Mock(wraps=ion_experiment.proposal_quality)
    monkeypatch.setattr(stages, "train", train)
    monkeypatch.setattr(ion_experiment, "proposal_quality", proposal_quality)
    preset, (backbone, settings) = ion_experiment.PRESETS["coco"], narrow.DETECTORS["ion"]
    rpn = replace(RPN_22, sizes=(48, 88), min_side=4, **narrow.RPN_OPTIONS)
    network = replace(settings.network, grid=6)
    settings = replace(settings, network=network, rpn=rpn, refine=preset.detector.refine)
    preset = replace(
        preset.with_steps(5), detector=settings, backbone=backbone, search=narrow.SEARCH
    )
    monkeypatch.setitem(ion_experiment.PRESETS, "coco", preset)
    options = (
        "coco --data demo --train-split train[:3] --test-split test[:1] --pretrain-data demo "
        f"--pretrain.steps 0 --finetune.frozen conv1 --run-dir {tmp_path}"
    )
    ion_experiment.main(options.split())

    results = json.loads((tmp_path / "results.json").read_text())
    assert [*results["ladder"]] == ["+ RPN", "+ flips"]
    assert ion_experiment.PAPER_NOTE in capsys.readouterr().out
    assert train.call_count == 1  # The variants differ only at test time.
    for stage_name in ("first-stage", "fine-tune"):
        assert len([*tmp_path.glob(f"stages/{stage_name}-*")]) == 1
    rpn_count, mixed_count = (len(call.args[1][0]) for call in proposal_quality.call_args_list)
    assert 0 < rpn_count < mixed_count
    model = rcnn_jax.load(tmp_path / "model")
    assert model.settings == settings and model.losses["step"] == [1, 2, 3, 4, 5]
    assert min(model.losses["segmentation loss"]) > 0 and "objectness loss" in model.losses
