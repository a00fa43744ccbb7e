from functools import partial

import jax
import numpy as np
import pytest

from rcnn_jax.linear import outer_products, ridge_sums, solve_ridge, solve_ridge_of_few
from tests.linear.reference import predict_with_reference_ridge

pytestmark = pytest.mark.usefixtures("quick_compilation")


@pytest.fixture(autouse=True)
def use_kernel_for_small_products(monkeypatch):
    monkeypatch.setattr(outer_products, "MIN_MULTIPLICATIONS", 1)


def make_normal_array(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def compute_gram(rows):
    return outer_products.sum_outer_products(rows, rows)


@pytest.mark.parametrize(
    ("row_count", "left_width", "right_width"), [(1, 32, 33), (256, 96, 64), (523, 131, 205)]
)
def test_products_match_float64_in_any_partition(monkeypatch, row_count, left_width, right_width):
    left = make_normal_array(row_count, left_width)
    right = make_normal_array(row_count, right_width)
    results = []
    for block_side, core_count in (576, 1), (40, 2), (100, 64):
        monkeypatch.setattr(outer_products, "MAX_BLOCK_SIDE", block_side)
        monkeypatch.setattr(outer_products, "get_core_count", partial(int, core_count))
        results.append([outer_products.sum_outer_products(left, right), compute_gram(right)])
        jax.tree.map(np.testing.assert_array_equal, results[-1], results[0])
    for actual, operand in zip(results[0], (left, right), strict=True):
        np.testing.assert_allclose(actual, operand.T.astype(float) @ right, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("depth", [32, 544])
def test_tall_left_operand_matches_float64(monkeypatch, depth):
    """1,301 rows are several groups of strips for one task, and 544 is two chunks."""
    monkeypatch.setattr(outer_products, "MAX_BLOCK_SIDE", 2000)
    monkeypatch.setattr(outer_products, "get_core_count", partial(int, 1))
    left, right = make_normal_array(1301, depth), make_normal_array(depth, 41)
    for actual in (
        outer_products.run_product_kernel(left, right, is_left_transposed=True),
        outer_products.run_product_kernel(left.T, right),
    ):
        np.testing.assert_allclose(actual, left.astype(float) @ right, rtol=1e-5, atol=1e-4)


def test_gradient_matches_closed_form():
    rows = make_normal_array(9, 40)
    actual = jax.jit(jax.grad(lambda rows: (compute_gram(rows) ** 2).sum() / 4))(rows)
    np.testing.assert_allclose(actual, rows @ rows.T @ rows, atol=1e-3)


def test_both_forms_of_ridge_match_reference_under_vmap():
    features, targets = make_normal_array(70, 45), make_normal_array(70, 4)
    valid = make_normal_array(2, 70) > -1

    def predict_targets(valid):
        primal = solve_ridge(ridge_sums(features, targets, valid), penalty=30)
        return primal(features), solve_ridge_of_few(features, targets, valid, penalty=30)(features)

    expected = [
        predict_with_reference_ridge(features[mask], targets[mask], features, penalty=30)
        for mask in valid
    ]
    for actual in jax.jit(jax.vmap(predict_targets))(valid):
        np.testing.assert_allclose(actual, expected, atol=1e-4)
