"""A network and a data set small enough for every stage to finish in about a second.

These are cached functions instead of fixtures, because subprocesses of tests use them too.
"""

from functools import cache

import jax
import numpy as np

from rcnn_jax.data import scenes
from rcnn_jax.detectors.rcnn import CropSettings, RCNNSettings
from rcnn_jax.model import Model
from rcnn_jax.nets import Backbone
from rcnn_jax.proposals import SearchSettings, propose
from rcnn_jax.utils.disk_list import DiskBackedList, MappedList

BACKBONE = Backbone(width=1 / 16, mean=(128, 128, 128), std=(64, 64, 64))
SETTINGS = RCNNSettings(CropSettings(67, 6), candidates=20)
SEARCH = SearchSettings(mode="single", limit=24)


@cache
def get_examples():
    """Return ten synthetic scenes, and the selective search proposals of each."""
    dataset = scenes(10, seed=5)
    return dataset, [propose(record.load(), SEARCH) for record in dataset.records]


@cache
def get_rcnn_without_heads():
    """Return an R-CNN with a random backbone and no heads."""
    params = jax.device_get(BACKBONE.init(jax.random.key(0), SETTINGS.crop.size))
    return Model(get_examples()[0].classes, BACKBONE, {"backbone": params}, SETTINGS, SEARCH)


@cache
def get_rcnn_with_heads():
    """Return an R-CNN with a random backbone, softmax, SVMs and box regressors."""
    model, rng = get_rcnn_without_heads(), np.random.default_rng(0)
    class_count = len(model.classes)

    def make_head(name, output_count, std):
        kernel = rng.normal(0, std, (model.get_feature_size(name), output_count)).astype(np.float32)
        return {"kernel": kernel, "bias": np.zeros(output_count, np.float32)}

    return model.with_params(
        softmax=make_head("softmax", class_count + 1, 0.1),
        svm=make_head("svm", class_count, 0.1),
        bbox=make_head("bbox", 4 * class_count, 0.01),
    )


def _materialize_sequences(tree):
    """Replace the lazy sequences that stages return by lists."""
    return jax.tree.map(
        lambda leaf: list(leaf) if isinstance(leaf, DiskBackedList | MappedList) else leaf, tree
    )


def assert_close(actual, expected, tolerance=1e-4):
    """Compare two pytrees, with ``tolerance`` relative to each expected leaf's largest value."""
    actual, expected = _materialize_sequences(actual), _materialize_sequences(expected)
    for actual_leaf, expected_leaf in zip(
        jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True
    ):
        expected_leaf = np.asarray(expected_leaf, float)
        np.testing.assert_allclose(
            actual_leaf,
            expected_leaf,
            rtol=0,
            atol=tolerance * np.abs(expected_leaf).max(initial=0),
        )
