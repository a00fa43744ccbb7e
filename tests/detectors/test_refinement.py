"""Test-time refinement: iterated box regression, box voting and horizontal flips."""

import math
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest

from rcnn_jax import Canvas, InputError, Regions, iou, vote
from rcnn_jax.detectors.components.refinement import Candidates, Refinement, refine_candidates
from rcnn_jax.ops import postprocess
from tests import tiny
from tests.ops.helpers import make_random_boxes

pytestmark = pytest.mark.usefixtures("quick_compilation")


def test_voting_computes_the_weighted_mean_of_overlapping_boxes():
    rng = np.random.default_rng(0)
    boxes, voters = make_random_boxes(rng, 20, span=12), make_random_boxes(rng, 60, span=12)
    weights, ious, expected = rng.normal(size=60), np.asarray(iou(boxes, voters)), boxes.copy()
    for row, is_voter in enumerate((ious >= 0.4) & (weights > 0)):
        if is_voter.any():
            expected[row] = np.average(voters[is_voter], axis=0, weights=weights[is_voter])
    assert 5 < (expected != boxes).any(axis=1).sum() < 20
    voters[weights.argmin()] = np.nan
    voted = jax.jit(partial(vote, iou_threshold=0.4))(boxes, voters, weights)
    tiny.assert_close(voted, expected, 1e-6)


def test_voting_keeps_scores_and_uses_only_valid_boxes_of_the_same_class():
    boxes = np.float32([[0, 0, 10, 10], [2, 0, 12, 10], [1, 0, 11, 10], [50, 0, 60, 10]])
    scores = np.float32([[1.5, -9], [-0.5, 0], [1, 1], [-2, -9]])
    options = {"iou_threshold": 0.3, "max_per_class": 2, "vote_threshold": 0.5, "vote_offset": 1.5}
    valid = np.array([True, True, False, True])
    detections = jax.jit(partial(postprocess, **options))(boxes, scores, valid)
    assert detections.boxes[:, 0].tolist() == [0.5, 50, 2, 50]  # the first has weights 3 and 1
    assert detections.scores.tolist() == [1.5, -2, 0, -9]


def test_second_round_takes_top_regions_regressed_for_their_best_class():
    def run_heads(regions, mirrored):
        regressed = regions.boxes[:, None] + np.float32([1, 100])[:, None]
        return Candidates(regressed, regions.boxes[:, :2])

    boxes = np.float32([[1, 0, 9, 9], [8, 8, 9, 9], [2, 3, 9, 9], [0, 0, 9, 9]])
    regions = Regions(boxes, np.array([True, False, True, True]))
    candidates, valid, source_indices = refine_candidates(
        Refinement(2, second_round_regions=2), run_heads, regions, np.array([9, 9])
    )
    assert source_indices.tolist() == [0, 1, 2, 3, 2, 0] and valid[4:].all()
    assert candidates.scores[4:].tolist() == [[102, 103], [2, 1]]


@pytest.mark.parametrize("method", ["rcnn", "fast", "faster"])
def test_fully_refined_detections_are_flip_equivariant(method, get_model_with_heads):
    unrefined = get_model_with_heads(method)
    if method != "rcnn":
        unrefined = replace(unrefined, settings=remove_threshold_and_ties(unrefined.settings))
    model = unrefined.refined(rounds=2, second_round_regions=8, voting="voc", flip=True)
    assert model.settings.refine.voting == (0.3, 0.5)
    dataset, proposals = tiny.get_examples()
    image = dataset.records[0].load()[:96, :128]  # a size that none of the models rescales
    boxes = np.minimum(proposals[0] / 2, [128, 96] * 2)

    def mirror_boxes(boxes):
        return np.abs(boxes[:, [2, 1, 0, 3]] - [128, 0, 128, 0])

    detections = model(image, boxes, threshold=-math.inf)
    mirrored = model(image[:, ::-1], mirror_boxes(boxes), threshold=-math.inf)
    assert len(detections.boxes) > 5
    tiny.assert_close(mirrored._replace(boxes=mirror_boxes(mirrored.boxes)), detections)

    if method != "faster":  # Faster R-CNN's model already calls the pure function
        canvas = Canvas(np.pad(image, ((0, 32), (0, 32), (0, 0))), np.array([96, 128]))
        regions = Regions(boxes, np.ones(len(boxes), bool))
        pure = jax.jit(model.detector.predict)(model.params, canvas, regions)
        tiny.assert_close(pure.trimmed(), detections)


def remove_threshold_and_ties(settings):
    """Keep all scores, and use RoIAlign: RoIPool would tie a region with its second round."""
    return replace(settings, min_score=0.0, network=replace(settings.network, pooling="align"))


@pytest.mark.parametrize(
    ("name", "value"), [("rounds", 3), ("voting", (0.3, 0)), ("voting", (0.3,)), ("flip", "off")]
)
def test_invalid_options_are_rejected(name, value):
    with pytest.raises(InputError, match=name):
        Refinement(**{name: value})
