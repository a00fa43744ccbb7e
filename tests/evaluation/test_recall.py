import numpy as np
import pytest

from rcnn_jax.errors import InputError
from rcnn_jax.evaluation import proposal_quality
from tests.evaluation.helpers import make_dataset

BOX, DISJOINT_BOX = [0, 0, 10, 10], [50, 50, 60, 60]


def test_proposal_quality_matches_worked_example():
    dataset = make_dataset(
        [(BOX, 0, False), (DISJOINT_BOX, 1, False), (DISJOINT_BOX, 2, True)], [(BOX, 0, False)], []
    )
    boxes = np.array([[0, 0, 10, 5], [0, 0, 10, 2], DISJOINT_BOX])
    proposals = [boxes, np.empty((0, 4)), np.ones((3, 4))]
    # The three required objects reach 1, 10 and 0 of the ten IoU thresholds.
    expected = 2 / 3, (0.25 + 1) / 2, 2, 11 / 30
    assert proposal_quality(dataset, proposals) == pytest.approx(expected)


def test_missing_proposals_raise_input_error():
    with pytest.raises(InputError, match="proposals"):
        proposal_quality(make_dataset([(BOX, 0, False)]), [])
