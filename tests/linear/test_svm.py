import logging

import jax
import numpy as np
import pytest
import scipy.optimize

from rcnn_jax import InputError
from rcnn_jax.linear import Affine, fit_svms, fit_svrs, svm_objective
from rcnn_jax.linear.affine import dot
from tests.linear.reference import compute_svm_optimum, make_relu_features

pytestmark = pytest.mark.usefixtures("quick_compilation")

ROW_COUNT, FEATURE_COUNT, CLASS_COUNT = 300, 40, 3


def make_problem(seed):
    """Return features and signs with rare, noisy positives. Each class ignores 10% of the rows."""
    rng = np.random.default_rng(seed)
    features = make_relu_features(rng, ROW_COUNT, FEATURE_COUNT)
    scores = features @ rng.normal(size=(FEATURE_COUNT, CLASS_COUNT)) + rng.normal(
        0, 3, (ROW_COUNT, CLASS_COUNT)
    )
    signs = np.where(scores > np.quantile(scores, 0.85, axis=0), 1, -1)
    return features, (signs * (rng.random(signs.shape) > 0.1)).astype(np.int8)


def compute_suboptimality(svms, features, signs, **options):
    """Return each class's objective minus its optimum, as a fraction of the optimum."""
    optima = np.array([compute_svm_optimum(features, column, **options) for column in signs.T])
    fractions = svm_objective(svms, features, signs, **options) / optima - 1
    assert fractions.min() > -1e-4
    return fractions


def test_objective_matches_known_value():
    svms = Affine(np.array([[3.0], [-1.0]]), np.array([-2.0]))
    features = np.array([[0.5, 0], [1, 0.5], [2, 0], [9, 0]])  # scores -0.5, 0.5, 4 and 25
    signs = np.array([[1], [-1], [1], [0]], np.int8)
    expected = (9 + 1 + 0.04) / 2 + 0.1 * (2 * 1.5 + 1.5)
    np.testing.assert_allclose(svm_objective(svms, features, signs, c=0.1), [expected], rtol=1e-6)


@pytest.mark.parametrize("seed", range(8))
def test_fit_reaches_optimum_for_random_settings(seed):
    features, signs = make_problem(seed)
    rng = np.random.default_rng(seed)
    options = {
        "c": 10 ** rng.uniform(-4, 0),
        "positive_weight": rng.uniform(1, 5),
        "bias_scale": rng.uniform(1, 10),
    }
    if seed % 2:
        features -= features.mean(axis=0)
    assert (
        compute_suboptimality(
            fit_svms(features, signs, **options), features, signs, **options
        ).max()
        < 0.011
    )


def test_grouped_classes_reach_their_optima(monkeypatch):
    monkeypatch.setattr("rcnn_jax.linear.svm._MAX_SCORES_PER_GROUP", 1)
    features, signs = make_problem(0)
    few_features = features[:, :17]  # two classes per group, so the second group is padded
    assert compute_suboptimality(fit_svms(few_features, signs), few_features, signs).max() < 0.011


def test_bfloat16_features_reach_their_optimum():
    features, signs = make_problem(0)
    rounded = features.astype(jax.numpy.bfloat16)
    svms = fit_svms(rounded, signs, tolerance=1e-4)
    assert compute_suboptimality(svms, rounded.astype(np.float32), signs).max() < 0.0012


def test_product_with_bfloat16_features_has_float32_precision():
    rng = np.random.default_rng(0)
    weights = rng.standard_normal((3, 500), np.float32)
    features = rng.standard_normal((500, 7)).astype(jax.numpy.bfloat16)
    expected = weights.astype(np.float64) @ features.astype(np.float64)
    np.testing.assert_allclose(jax.jit(dot)(weights, features), expected, atol=5e-5)


def test_binary_labels_as_signs_raise_input_error():
    features, signs = make_problem(0)
    with pytest.raises(InputError, match="signs"):
        fit_svms(features, (signs > 0).astype(int))


def test_reaching_max_steps_logs_a_warning(caplog):
    fit_svms(*make_problem(0))
    assert not caplog.records
    fit_svms(*make_problem(0), max_steps=1)
    [record] = caplog.records
    assert record.levelno == logging.WARNING
    assert record.args == (
        CLASS_COUNT,
        CLASS_COUNT,
        1,
    )  # unconverged classes, all classes, max_steps


def test_solvers_work_with_x64_enabled():
    features, signs = make_problem(0)
    with jax.enable_x64():
        svms, svrs = fit_svms(features.astype(float), signs), fit_svrs(features, features[:, :1])
    assert compute_suboptimality(jax.device_get(svms), features, signs).max() < 0.011
    np.testing.assert_allclose(svrs.kernel, fit_svrs(features, features[:, :1]).kernel, atol=0.02)


def test_smaller_tolerance_reduces_suboptimality():
    features, signs = make_problem(0)
    assert (
        compute_suboptimality(fit_svms(features, signs, tolerance=1e-4), features, signs).max()
        < 0.0012
    )


def test_two_points_lie_on_the_margins():
    features, signs = np.array([[3.0], [-1.0]]), np.array([[1], [-1]], np.int8)
    svms = fit_svms(features, signs, c=10.0, tolerance=1e-5)
    np.testing.assert_allclose(svms(features), signs, atol=1e-2)


@pytest.mark.parametrize("warm_start", [False, True])
def test_classes_without_positives_negatives_or_rows(warm_start):
    features, signs = make_problem(1)
    start = fit_svms(features, signs) if warm_start else None
    signs[:] = [-1, 1, 0]
    svms = fit_svms(features, signs, start=start)
    assert (
        compute_suboptimality(
            Affine(svms.kernel[:, :2], svms.bias[:2]), features, signs[:, :2]
        ).max()
        < 0.011
    )
    assert not svms.kernel[:, 2].any()
    assert svms.bias[2] == 0


def test_all_rows_ignored_gives_zeros():
    svms = fit_svms(
        np.zeros((ROW_COUNT, FEATURE_COUNT), np.float32),
        np.zeros((ROW_COUNT, CLASS_COUNT), np.int8),
    )
    assert not svms.kernel.any()
    assert not svms.bias.any()


@pytest.mark.parametrize("value", [0.0, 3.0])
def test_identical_rows_reach_optimum(value):
    features, signs = make_problem(2)
    features[:] = value
    assert compute_suboptimality(fit_svms(features, signs), features, signs).max() < 0.011


@pytest.mark.parametrize("scale", [1, -100])
def test_good_and_bad_warm_starts_reach_optimum(scale):
    features, signs = make_problem(3)
    partial_fit = fit_svms(features, signs * (np.arange(ROW_COUNT) < 200)[:, None])
    start = jax.tree.map(lambda array: scale * array, partial_fit)
    assert (
        compute_suboptimality(fit_svms(features, signs, start=start), features, signs).max() < 0.011
    )


def test_zero_steps_return_the_warm_start():
    features, signs = make_problem(3)
    start = fit_svms(features, signs)
    unchanged = fit_svms(features, signs, start=start, max_steps=0)
    np.testing.assert_allclose(unchanged(features), start(features), atol=1e-5)


def test_padding_values_are_ignored():
    features, signs = make_problem(4)
    signs[-50:] = 0
    expected = fit_svms(features, signs)
    features[-50:-25], features[-25:] = 1e6, np.nan
    jax.tree.map(np.testing.assert_array_equal, fit_svms(features, signs), expected)


def test_vmap_over_c_reaches_each_optimum():
    features, signs = make_problem(5)
    values = np.array([1e-3, 1e-2], np.float32)
    fitted = jax.vmap(lambda c: fit_svms(features, signs, c=c))(values)
    for kernel, bias, c in zip(*fitted, values, strict=True):
        assert (
            compute_suboptimality(Affine(kernel, bias), features, signs, c=float(c)).max() < 0.011
        )


def test_svrs_are_within_tolerance_of_dual_optimum():
    rng, c, epsilon = np.random.default_rng(0), 0.01, 0.1
    features = make_relu_features(rng, 120, 12)
    targets = np.float32(
        features @ rng.normal(size=(12, 3)) / 20 + rng.normal(0, 0.2, (120, 3))
    ) * (1, 1, 0)
    kernel, bias = fit_svrs(features, np.float32(targets), c=c, epsilon=epsilon)
    rows = np.c_[features.astype(float), np.full(120, 10)]
    for target, weights in zip(targets.T, np.vstack([kernel, bias / 10]).T, strict=True):
        signed, margins = np.vstack([rows, -rows]), np.r_[target, -target] - epsilon

        def compute_negated_dual(duals, signed=signed, margins=margins):
            combined = duals @ signed
            return combined @ combined / 2 - duals @ margins, signed @ combined - margins

        options = {"bounds": [(0, c)] * 240, "tol": 1e-12}
        optimum = -scipy.optimize.minimize(
            compute_negated_dual, np.zeros(240), jac=True, **options
        ).fun
        objective = (
            weights @ weights / 2 + c * (np.abs(rows @ weights - target) - epsilon).clip(0).sum()
        )
        assert optimum - 1e-6 <= objective <= 1.0101 * optimum
