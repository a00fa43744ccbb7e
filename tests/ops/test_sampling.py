from functools import partial

import jax
import numpy as np
import pytest

from rcnn_jax.ops import sample

jit_sample = jax.jit(partial(sample, count=8, foreground_fraction=0.25))


@pytest.mark.parametrize(
    ("size", "available", "expected"),
    [
        (30, (9, 15), (2, 6)),
        (30, (1, 15), (1, 7)),
        (30, (0, 15), (0, 8)),
        (30, (9, 3), (2, 3)),
        (30, (0, 0), (0, 0)),
        (3, (1, 2), (1, 2)),
    ],
)
def test_sample_respects_foreground_and_background_quotas(size, available, expected):
    order = np.random.default_rng(0).permutation(size)
    foreground = order < available[0]
    background = ~foreground & (order < sum(available))
    indices, valid = map(np.asarray, jit_sample(jax.random.key(0), foreground, background))
    assert valid.tolist() == [row < sum(expected) for row in range(8)]
    assert foreground[indices[: expected[0]]].all()
    assert background[indices[expected[0] : sum(expected)]].all()
    assert len(set(indices[valid])) == sum(expected)


def test_sampling_is_uniform_and_counts_rows_in_both_masks_as_foreground():
    foreground, keys = np.arange(30) < 10, jax.random.split(jax.random.key(0), 4000)
    indices, _ = jax.vmap(jit_sample, (0, None, None))(keys, foreground, np.ones(30, bool))
    frequencies = np.bincount(np.ravel(indices)) / len(keys)
    np.testing.assert_allclose(frequencies, np.where(foreground, 2 / 10, 6 / 20), atol=0.03)


def test_padding_does_not_change_the_sample():
    masks = np.arange(30) < 10, np.arange(30) >= 10
    padded = (np.pad(mask, (0, 20)) for mask in masks)
    key = jax.random.key(1)
    np.testing.assert_array_equal(jit_sample(key, *masks), jit_sample(key, *padded))
