"""The box refiner, the cell classifier and the fine mask head."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.special import logsumexp, softmax

from rcnn_jax import InputError
from rcnn_jax.detectors.components.box_refiner import BoxRefiner, BoxRefinerSettings
from rcnn_jax.detectors.components.cell_classifier import (
    LOGIT_GAIN,
    add_cell_logits,
    pool_cell_logits,
)
from rcnn_jax.detectors.components.chunking import map_needed_rows
from rcnn_jax.detectors.components.refinement import Candidates, Refinement
from rcnn_jax.detectors.components.roi_features import FeatureMaps, MapSettings
from rcnn_jax.detectors.components.sampling import sample_jittered_objects
from rcnn_jax.ops import generalised_iou
from rcnn_jax.stages.examples import example_batches
from rcnn_jax.structs import Truth
from tests import tiny
from tests.detectors import narrow

pytestmark = pytest.mark.usefixtures("quick_compilation")

SETTINGS = BoxRefinerSettings(grid=12, channels=4, depth=2, train_count=3, test_count=3)
NETWORK = MapSettings(keeps_pixels=True).make_extractor(narrow.ALEXNET)
REFINER = BoxRefiner(NETWORK, SETTINGS)
BOXES = np.float32([[0, 0, 40, 50], [50, 20, 96, 60], [20, 30, 44, 42]])


def make_maps(padding=0):
    """Random maps of a 64 x 96 image, with ``padding`` further cells of large values."""
    rng = np.random.default_rng(0)
    level = rng.normal(size=(4, 6, NETWORK.channels)).astype(np.float32)
    pixels = rng.uniform(0, 255, (64, 96, 3)).astype(np.float32)
    level, pixels = (
        np.pad(array, [(0, padding * scale)] * 2 + [(0, 0)], constant_values=9)
        for array, scale in ((level, 1), (pixels, 16))
    )
    return FeatureMaps([level], np.array([64, 96]), pixels)


@pytest.fixture(scope="module")
def params(sample_params):
    return sample_params(REFINER.init)


def test_refined_boxes_are_independent_of_padding_and_of_other_boxes(params):
    expected = jax.jit(REFINER.refine_boxes)(params, make_maps(), BOXES)
    actual = jax.jit(REFINER.refine_boxes)(params, make_maps(2), BOXES[1:])
    assert np.abs(expected[0] - BOXES).max() > 1
    tiny.assert_close(actual, [field[1:] for field in expected])


def test_edge_offset_moves_each_edge_inwards_by_that_many_cells(params):
    def refine_boxes(offset):
        edges = {"kernel": 0 * params["head"]["edges"]["kernel"], "bias": np.float32([0, offset])}
        changed = params | {"head": params["head"] | {"edges": edges}}
        return jax.jit(REFINER.refine_boxes)(changed, make_maps(), BOXES)[0]

    cell_sides = np.tile(BOXES[:, 2:] - BOXES[:, :2], 2) * SETTINGS.context / SETTINGS.grid
    tiny.assert_close(refine_boxes(2) - refine_boxes(1), cell_sides * [1, 1, -1, -1])


def test_only_the_best_distinct_valid_candidates_are_kept(params):
    boxes = np.vstack([BOXES, BOXES[:1] + 0.5, BOXES[:1] + 30, BOXES[1:2] - 19])[:, None]
    scores = np.float32([0.9, 0.5, 0.7, 0.8, 1.0, 0.1])[:, None]
    arguments = params, make_maps(), Candidates(boxes, scores), np.arange(6) != 4
    candidates, valid = jax.jit(REFINER.refine_candidates)(*arguments)
    expected_boxes, ious = jax.jit(REFINER.refine_boxes)(params, make_maps(), BOXES)
    assert valid.all()
    expected = expected_boxes[:, None], scores[:3] * ious[:, None] ** 3
    tiny.assert_close(candidates, [field[np.array([0, 2, 1])] for field in expected])


def test_pooled_features_are_aligned_with_the_box(params, monkeypatch):
    # A window whose features are each cell's coordinates, where the box spans 0 to 1.
    ramp = ((np.arange(SETTINGS.grid) + 0.5) / SETTINGS.grid - 0.5) * SETTINGS.context + 0.5
    window = np.stack(np.meshgrid(ramp, ramp) * 2, axis=-1)[None].astype(np.float32)
    monkeypatch.setattr(BoxRefiner, "encode_windows", lambda *_: window)
    maps = make_maps()
    pooled = REFINER.pool_boxes(params, maps, np.float32([[8, 4, 40, 36]]), 16)[0]
    expected = np.stack(np.meshgrid(*[(np.arange(16) + 0.5) / 16] * 2), axis=-1)
    tiny.assert_close(pooled[..., :2], expected)
    crop = maps.pixels[4:36, 8:40] - maps.pixels[4:36, 8:40].mean(axis=(0, 1))
    tiny.assert_close(pooled[..., 10:13], crop[1::2, ::2] / np.sqrt(crop.var() + 170))


def test_jittered_boxes_cover_the_valid_objects_equally():
    valid = np.array([True, False, True])
    truth = Truth(BOXES, np.zeros(3, int), ~valid, valid)
    rois = sample_jittered_objects(
        jax.random.key(0), truth, np.array([200, 200]), count=400, std_range=(0.1, 0.1)
    )
    assert np.bincount(rois.truth_indices).tolist() == [200, 0, 200] and rois.foreground.all()
    errors = (rois.boxes[rois.truth_indices == 2] - BOXES[2]) / np.array([24, 12, 24, 12])
    np.testing.assert_allclose(errors.std(axis=0), 0.1, atol=0.02)


def test_cell_logits_are_the_log_mean_exp_of_the_cells_in_the_box():
    maps = make_maps()
    kernel = np.random.default_rng(1).normal(0, 0.1, (NETWORK.channels, 3)).astype(np.float32)
    box = np.float32([[16, 32, 56, 64]])  # half of the third column of cells
    actual = pool_cell_logits(NETWORK, {"kernel": kernel}, maps, box)
    weights = np.array([0.2, 0.2, 0.1])[:, None]
    expected = logsumexp(LOGIT_GAIN * maps.maps[0][2:, 1:4] @ kernel, axis=(0, 1), b=weights)
    tiny.assert_close(actual[0], expected)


def test_cell_logits_change_the_class_but_not_the_background_probability():
    logits = np.log(np.float32([[0.3, 0.3, 0.4]]))
    outputs = add_cell_logits({"softmax": logits}, np.log(np.float32([[50, 10]])))
    tiny.assert_close(softmax(outputs["softmax"], axis=1), np.array([[0.5, 0.1, 0.4]]))


def test_chunks_without_a_needed_row_are_skipped():
    is_needed = np.arange(7) % 6 == 0
    assert map_needed_rows(jnp.square, (np.arange(7),), is_needed, 2).tolist() == [
        *[0, 1],
        *[0, 0, 0, 0],
        36,
    ]


@pytest.mark.parametrize("method", ["fast", "faster", "mask", "ion"])
def test_every_jointly_trained_detector_takes_the_options(method):
    backbone, settings = narrow.DETECTORS[method]
    settings = settings.replace(
        network=replace(settings.network, keeps_pixels=True),
        box_refiner=replace(SETTINGS, passes=2),
        classifies_cells=True,
        decay_variance=0.3,
        refine=Refinement(flip=True),
    )
    detector, (dataset, proposals) = settings.build(backbone, num_classes=5), tiny.get_examples()
    batches = example_batches(dataset, proposals, narrow.IMAGE, masks=settings.needs_masks)
    batch, key = batches(np.random.default_rng(0), 1, 0)[0], jax.random.key(0)
    shapes = jax.eval_shape(detector.init, key)
    losses = jax.eval_shape(detector.loss, shapes, batch, key[None])
    assert {"refiner", "cells"} < shapes.keys() and {"refined box", "box quality"} < losses.keys()
    predict = jax.vmap(detector.predict, (None, 0, 0))
    detections = jax.eval_shape(predict, shapes, batch.canvas, batch.regions)
    assert detections.boxes.shape == (1, settings.max_detections, 4)
    assert not settings.predicts_in_chunks


def test_image_without_objects_has_no_refiner_loss_and_a_finite_gradient(params):
    truth = Truth(np.zeros((2, 4), np.float32), np.zeros(2, int), *np.zeros((2, 2), bool))
    maps, key = make_maps(), jax.random.key(0)

    def compute_loss(params):
        rois = sample_jittered_objects(key, truth, maps.extent, count=4, std_range=(0, 0))
        return sum(REFINER.compute_losses(params, maps, rois, truth, key).values())

    loss, gradients = jax.jit(jax.value_and_grad(compute_loss))(params)
    assert loss == 0 and not any(leaf.any() for leaf in jax.tree.leaves(gradients))


def test_window_without_context_is_rejected():
    with pytest.raises(InputError, match=r"context.*0\.5"):
        BoxRefinerSettings(context=0.5)


def test_refiner_learns_to_tighten_boxes_from_pixels_alone():
    refiner = BoxRefiner(NETWORK, BoxRefinerSettings(grid=8, channels=16, depth=1, train_count=8))
    optimizer, extent = optax.adam(optax.cosine_decay_schedule(1e-2, 300)), np.array([64, 64])

    def sample_scene(key):
        """Return the maps of a bright rectangle, its ground truth, and loose boxes around it."""
        box = jnp.array([8, 8, 40, 40]) + 16 * jax.random.uniform(key, (4,))
        centres = jnp.arange(64)[:, None] + 0.5
        columns, rows = ((centres > box[:2]) & (centres < box[2:])).T
        pixels = 200.0 * (rows[:, None, None] & columns[:, None]) * jnp.ones(3)
        truth = Truth(box[None], jnp.zeros(1, int), jnp.zeros(1, bool), jnp.ones(1, bool))
        rois = sample_jittered_objects(key, truth, extent, count=50, std_range=(0.1, 0.1))
        return FeatureMaps([jnp.zeros((4, 4, NETWORK.channels))], extent, pixels), rois, truth

    def run_step(state, key):
        params, optimizer_state = state
        gradients = jax.grad(
            lambda params: sum(refiner.compute_losses(params, *sample_scene(key), key).values())
        )(params)
        updates, optimizer_state = optimizer.update(gradients, optimizer_state)
        return (optax.apply_updates(params, updates), optimizer_state), None

    @jax.jit
    def train_and_score(keys):
        params = refiner.init(keys[0])
        (params, _), _ = jax.lax.scan(run_step, (params, optimizer.init(params)), keys[1:])
        maps, rois, truth = sample_scene(keys[0])
        refined, predicted_ious = refiner.refine_boxes(params, maps, rois.boxes)
        targets = truth.boxes[rois.truth_indices]
        ious = [generalised_iou(boxes, targets)[0].mean() for boxes in (rois.boxes, refined)]
        return *ious, predicted_ious.mean()

    initial_iou, refined_iou, predicted_iou = train_and_score(
        jax.random.split(jax.random.key(0), 301)
    )
    assert initial_iou < 0.8 and refined_iou > 0.9
    assert abs(predicted_iou - refined_iou) < 0.05
