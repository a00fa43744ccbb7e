from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import subjaxprs

from rcnn_jax.ops import nms, non_max_suppression, postprocess
from rcnn_jax.ops.non_max_suppression import decay_scores
from rcnn_jax.ops.platforms import plain_operators
from rcnn_jax.structs import Detections
from tests.ops.helpers import make_random_boxes, run_reference_nms, sort_by_score

pytestmark = pytest.mark.usefixtures("quick_compilation")

jit_nms = jax.jit(nms, static_argnames="max_outputs")
jit_postprocess = jax.jit(postprocess, static_argnames=("candidates", "max_per_class"))


def list_kept_indices(boxes, scores, **options):
    indices, valid = map(np.asarray, jit_nms(boxes, scores, **options))
    assert not indices[~valid].any()
    return indices[valid].tolist()


@pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16])
@pytest.mark.parametrize("capacity", [4, 100])
def test_nms_matches_reference_on_tied_and_negative_scores(dtype, capacity):
    rng = np.random.default_rng(0)
    for threshold in (0.0, 0.1, 0.3, 0.5, 0.7, 1.0):
        boxes, scores = make_random_boxes(rng, 80), rng.normal(size=80).round(1).astype(dtype)
        valid = rng.random(80) < 0.8
        boxes[~valid], scores[~valid] = np.nan, np.inf
        kept = list_kept_indices(
            boxes, scores, iou_threshold=threshold, max_outputs=capacity, valid=valid
        )
        assert kept == run_reference_nms(boxes, sort_by_score(scores, valid), threshold)[:capacity]


@pytest.mark.parametrize("capacity", [150, 500])
def test_nms_matches_reference_over_several_blocks(capacity):
    rng = np.random.default_rng(2)
    boxes, scores = make_random_boxes(rng, 400), rng.normal(size=400).round(1)
    for threshold in (0.2, 0.7):
        kept = list_kept_indices(boxes, scores, iou_threshold=threshold, max_outputs=capacity)
        assert (
            kept
            == run_reference_nms(boxes, sort_by_score(scores, np.ones(400)), threshold)[:capacity]
        )


@pytest.mark.usefixtures("platform_implementation")
def test_nms_follows_a_chain_in_which_each_box_overlaps_only_the_next():
    boxes = np.float32([0, 0, 2, 1]) + np.outer(np.arange(400, dtype=np.float32), [1, 0, 1, 0])
    kept = list_kept_indices(boxes, -np.arange(400.0), iou_threshold=0.2, max_outputs=500)
    assert kept == list(range(0, 400, 2))


@pytest.mark.parametrize(
    ("boxes", "scores", "expected"),
    [
        ([[0, 0, 8, 8], [0, 0, 8, 4], [0, 0, 8, 5]], [3, 2, 1], [0, 1]),
        ([[0, 0, 8, 1], [2, 0, 10, 1], [4, 0, 12, 1]], [3, 2, 1], [0, 2]),
        ([[1, 1, 1, 1]] * 3, [1, 2, 3], [2, 1, 0]),
        ([[0, 0, 1, 1], [2, 2, 3, 3], [4, 4, 5, 5]], [-np.inf, np.nan, np.inf], [2, 0]),
    ],
    ids=["at the threshold", "a suppressed box suppresses nothing", "no area", "not finite"],
)
@pytest.mark.usefixtures("platform_implementation")
def test_nms_edge_cases(boxes, scores, expected):
    boxes, scores = np.array(boxes, np.float32), np.array(scores, np.float32)
    assert list_kept_indices(boxes, scores, iou_threshold=0.5, max_outputs=5) == expected


def make_nms_problem(seed, count):
    """Return integer boxes with tied scores, NaN and padding. Odd seeds add a suppression chain."""
    rng = np.random.default_rng(seed)
    boxes = make_random_boxes(rng, count, span=rng.choice([6, 20, 60])).round()
    scores = rng.normal(size=count).round(rng.integers(3)).astype(np.float32)
    if seed % 2:
        chain = rng.permutation(count)[: count * 3 // 4]
        steps = np.arange(len(chain))
        boxes[chain], scores[chain] = (
            np.outer(steps, [2, 0, 2, 0]) + np.array([0, 0, 7, 1]),
            1 - steps / 99,
        )
    valid = rng.random(count) < rng.choice([0.0, 0.6, 1.0, 1.0])
    if seed % 3 == 0:
        boxes[rng.random(count) < 0.05, 2], scores[rng.random(count) < 0.05] = np.nan, np.nan
    return boxes, scores, valid, np.float32(rng.choice([0.0, 0.25, 0.5, 0.75]))


@pytest.mark.parametrize(("count", "capacity"), [(1, 1), (33, 50), (150, 9), (150, 200)], ids=str)
def test_accelerator_nms_matches_reference_under_vmap(monkeypatch, count, capacity):
    # A block is three 32-bit words, of which the last is partial.
    monkeypatch.setattr(non_max_suppression, "_MAX_BLOCK_SIZE", 70)
    problems = [make_nms_problem(seed, count) for seed in range(24)]

    def run_nms(boxes, scores, valid, threshold):
        return nms(boxes, scores, iou_threshold=threshold, max_outputs=capacity, valid=valid)

    with plain_operators():
        results = jax.jit(jax.vmap(run_nms))(*map(np.stack, zip(*problems, strict=True)))
    for problem, indices, kept in zip(problems, *jax.device_get(results), strict=True):
        boxes, scores, valid, threshold = problem
        order = sort_by_score(scores, valid & ~np.isnan(scores + boxes.sum(axis=1)))
        assert indices[kept].tolist() == run_reference_nms(boxes, order, threshold)[:capacity]
        assert not indices[~kept].any()


@pytest.mark.parametrize(
    ("count", "capacity", "loop_count"), [(100, 100, 0), (2000, 2000, 0), (10**6, 100, 1)]
)
def test_accelerator_nms_has_at_most_one_data_dependent_loop(count, capacity, loop_count):
    def count_loops(jaxpr):
        top_level_count = sum(equation.primitive.name == "while" for equation in jaxpr.eqns)
        return top_level_count + sum(map(count_loops, subjaxprs(jaxpr)))

    shapes = (jax.ShapeDtypeStruct(shape, np.float32) for shape in ((count, 4), (count,)))
    with plain_operators():
        traced = jax.make_jaxpr(partial(nms, iou_threshold=0.5, max_outputs=capacity))(*shapes)
    assert count_loops(traced.jaxpr) == loop_count


@pytest.mark.parametrize(("shared_boxes", "candidates"), [(True, 12), (False, 12), (False, 99)])
def test_postprocess_matches_reference(shared_boxes, candidates):
    rng = np.random.default_rng(1)
    for valid_fraction in (0.0, 0.2, 0.9):
        boxes = (
            make_random_boxes(rng, 40)
            if shared_boxes
            else make_random_boxes(rng, 120).reshape(40, 3, 4)
        )
        scores = rng.normal(size=(40, 3)).round(1).astype(np.float32)
        valid = rng.random(40) < valid_fraction
        boxes[~valid], scores[~valid] = np.nan, np.nan
        detections = jit_postprocess(
            boxes, scores, valid, iou_threshold=0.3, candidates=candidates, max_per_class=10
        )
        detections = jax.device_get(detections)
        assert detections.boxes.shape == (30, 4)
        assert (
            not detections.boxes[~detections.valid].any()
            and not detections.scores[~detections.valid].any()
        )
        for label in range(3):
            class_boxes = boxes if shared_boxes else boxes[:, label]
            kept = run_reference_nms(
                class_boxes, sort_by_score(scores[:, label], valid)[:candidates], 0.3
            )[:10]
            rows = detections.valid & (detections.labels == label)
            np.testing.assert_array_equal(detections.boxes[rows], class_boxes[kept])
            np.testing.assert_array_equal(detections.scores[rows], scores[kept, label])


@pytest.mark.usefixtures("platform_implementation")
def test_gradient_flows_to_kept_scores():
    boxes = np.array([[0, 0, 8, 8], [0, 0, 8, 7], [9, 9, 12, 12]], np.float32)

    def sum_scores(scores):
        options = {"iou_threshold": 0.5, "candidates": 3, "max_per_class": 3}
        return postprocess(boxes, scores, np.ones(3, bool), **options).scores.sum()

    gradient = jax.jit(jax.grad(sum_scores))(np.array([[1.0], [2.0], [3.0]]))
    assert gradient.ravel().tolist() == [0, 1, 1]


@pytest.mark.parametrize("capacity", [50, 300])
def test_postprocess_matches_torchvision(recorded, capacity):
    options = {"min_score": 0.05, "min_side": 1e-2, "max_per_class": 50, "max_outputs": capacity}
    detections = jax.jit(partial(postprocess, iou_threshold=0.5, **options))(
        recorded.class_boxes, recorded.class_scores, np.ones(60, bool)
    )
    assert detections.valid.shape == (capacity,) and detections.valid[:50].all()
    np.testing.assert_array_equal(detections.boxes[:50], recorded.detected_boxes)
    np.testing.assert_array_equal(detections.scores[:50], recorded.detected_scores)
    np.testing.assert_array_equal(detections.labels[:50], recorded.detected_labels)
    assert detections.trimmed().scores.min() > 0.05


def test_score_decay_spares_other_classes_and_the_neighbours_of_duplicates():
    # Each box overlaps the next by an IoU of 1 / 2, and the one after that by 1 / 5.
    boxes = np.float32([[0, 0, 3, 1], [1, 0, 4, 1], [2, 0, 5, 1], [0, 0, 3, 1], [0, 0, 3, 1]])
    scores, labels = np.float32([0.9, 0.8, 0.7, 0.6, 0.5]), np.int32([0, 0, 0, 1, 1])
    detections = Detections(boxes, scores, labels, np.ones(5, bool))
    decayed = decay_scores(detections, variance=0.5, min_score=0.1).trimmed()
    expected = [0.9, 0.7 * np.exp(-0.04 / 0.5), 0.6, 0.8 * np.exp(-0.25 / 0.5)]
    np.testing.assert_allclose(decayed.scores, expected, rtol=1e-5)
    np.testing.assert_array_equal(decayed.boxes, boxes[[0, 2, 3, 1]])
