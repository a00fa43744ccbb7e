import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rcnn_jax.linear import ridge_sums, solve_ridge, solve_ridge_of_few
from tests.linear.reference import make_relu_features, predict_with_reference_ridge

pytestmark = pytest.mark.usefixtures("quick_compilation")


def make_problem(seed, row_count=300, feature_count=64):
    rng = np.random.default_rng(seed)
    features = make_relu_features(rng, row_count, feature_count)
    targets = features @ rng.normal(size=(feature_count, 4)) / 50 + rng.normal(
        0.3, 0.1, (row_count, 4)
    )
    return features, targets.astype(np.float32), rng.random(row_count) < 0.8


@pytest.mark.parametrize("penalty", [10.0, 1000.0])
@pytest.mark.parametrize(("row_count", "feature_count"), [(300, 64), (10, 64), (20_000, 128)])
def test_ridge_matches_whitened_float64_solution(row_count, feature_count, penalty):
    features, targets, valid = make_problem(0, row_count, feature_count)
    actual = solve_ridge(ridge_sums(features, targets, valid), penalty=penalty)(features)
    expected = predict_with_reference_ridge(
        features[valid], targets[valid], features, penalty=penalty
    )
    np.testing.assert_allclose(actual, expected, atol=1e-3 * np.abs(expected).max())


def test_summed_chunks_match_single_pass():
    arrays = make_problem(1)
    chunks = [
        ridge_sums(*(array[start : start + 100] for array in arrays)) for start in (0, 100, 200)
    ]
    from_chunks = solve_ridge(jax.tree.map(lambda *parts: sum(parts), *chunks))
    from_all_rows = solve_ridge(ridge_sums(*arrays))
    np.testing.assert_allclose(from_chunks(arrays[0]), from_all_rows(arrays[0]), atol=1e-4)


def test_padding_values_are_ignored():
    features, targets, valid = make_problem(2)
    expected = ridge_sums(features, targets, valid)
    features[~valid], targets[~valid] = np.nan, np.inf
    jax.tree.map(np.testing.assert_array_equal, ridge_sums(features, targets, valid), expected)


def test_vmap_over_classes_gives_zeros_for_class_without_rows():
    features, targets, valid = make_problem(3)

    def fit_regressor(valid):
        return solve_ridge(ridge_sums(features, targets, valid))

    regressors = jax.vmap(fit_regressor)(jnp.stack([valid, np.zeros_like(valid)]))
    np.testing.assert_allclose(regressors.kernel[0], fit_regressor(valid).kernel, atol=1e-5)
    assert not regressors.kernel[1].any()
    assert not regressors.bias[1].any()


@pytest.mark.parametrize("row_count", [20, 100])
def test_dual_form_matches_reference(row_count):
    features, targets, valid = make_problem(0, row_count)
    expected = predict_with_reference_ridge(features[valid], targets[valid], features, penalty=30)
    actual = solve_ridge_of_few(features, targets, valid, penalty=30)(features)
    np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())
