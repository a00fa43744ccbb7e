import jax
import numpy as np
import pytest

from rcnn_jax.linear import Affine, fit_svms, svm_objective
from rcnn_jax.stages.mining import HardNegativeCache, MiningCheckpoint, compute_capacity
from rcnn_jax.training.sharding import make_device_mesh

pytestmark = pytest.mark.usefixtures("quick_compilation")

IDENTITY = Affine(np.eye(2, dtype=np.float32), np.zeros(2, np.float32))  # scores are the features


def make_cache(features, signs, device_count=1, **options):
    checkpoint = MiningCheckpoint.from_rows(np.float32(features), np.int8(signs))
    mesh = make_device_mesh(jax.devices("cpu")[-device_count:])
    return HardNegativeCache(checkpoint._replace(svms=IDENTITY), mesh, **options)


def list_rows(cache):
    checkpoint = cache.make_checkpoint()
    signs = checkpoint.signs[checkpoint.signs.any(axis=1)]
    assert checkpoint.row_count == len(signs)
    return sorted(zip(checkpoint.features.tolist(), signs.tolist(), strict=True))


@pytest.mark.parametrize(
    ("device_count", "max_device_bytes", "final_device_count"),
    [(1, None, 1), (3, None, 3), (2, 8 * 4096, 1)],
    ids=["one device", "sharded", "spilled"],
)
def test_cache_matches_list_reference(device_count, max_device_bytes, final_device_count):
    rng, expected = np.random.default_rng(0), [([5.0, 5.0], [1, -1])]
    cache = make_cache(
        *zip(*expected, strict=True), device_count, max_device_bytes=max_device_bytes
    )
    for region_count in (3000, 0, 8000, 5000):
        features = rng.standard_normal((8000, 2), np.float32)
        signs = rng.choice(np.int8([-1, 0]), (8000, 2), p=[0.8, 0.2])
        signs[region_count:] = 0
        added_counts = cache.get_added_counts() + ((signs < 0) & (2 * features > -1)).sum(axis=0)
        cache.add_hard_negatives(features, signs, scale=2, region_count=region_count, min_score=-1)
        assert cache.get_added_counts().tolist() == added_counts.tolist()
        cache.evict_easy_negatives(min_score=0, max_count=10**6)
        expected += [
            (scores, row)
            for scores, row in zip((2 * features).tolist(), signs.tolist(), strict=True)
            if any(sign < 0 <= score for score, sign in zip(scores, row, strict=True))
        ]
        assert list_rows(cache) == sorted(expected)
    assert cache.mesh.size == final_device_count


def test_full_cache_keeps_positives_and_hardest_negatives():
    features = [[-9, 0], [1, 9], [3, 0], [0, 2], [4, 0]]
    cache = make_cache(features, [[1, -1], [-1, 0], [-1, -1], [-1, -1], [0, -1]])
    cache.evict_easy_negatives(min_score=-1, max_count=2)
    assert [row for row, _ in list_rows(cache)] == [[-9, 0], [0, 2], [3, 0]]
    assert cache.dropped_count == 2


def test_sharded_cache_is_balanced_and_matches_unsharded_fit():
    rng = np.random.default_rng(1)
    features, signs = rng.standard_normal((404, 2), np.float32), np.full((404, 2), -1, np.int8)
    signs[:4], features[:4] = 1, features[:4] + 2
    cache = make_cache(features[:4], signs[:4], device_count=4)
    cache.add_hard_negatives(features[4:], signs[4:], scale=1, region_count=400, min_score=-99)
    assert {shard.data.shape for shard in cache._rows.features.addressable_shards} == {(4096, 2)}
    assert cache.refit(c=0.1, positive_weight=2, bias_scale=10).all()
    objectives = [
        svm_objective(jax.device_get(svms), features, signs, c=0.1)
        for svms in (cache.svms, fit_svms(features, signs, c=0.1))
    ]
    np.testing.assert_allclose(*objectives, rtol=0.01)


def test_large_capacity_wastes_at_most_a_quarter():
    mesh = make_device_mesh(jax.devices("cpu")[:1])
    for row_count in np.random.default_rng(0).integers(33_000, 2_000_000, size=200).tolist():
        capacity = compute_capacity(row_count, mesh)
        assert row_count <= capacity <= 1.25 * row_count
        assert compute_capacity(capacity, mesh) == capacity
