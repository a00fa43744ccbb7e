"""Slow float64 solvers that are independent of the package's, and realistic random features."""

import numpy as np


def make_relu_features(rng, row_count, feature_count):
    """Return non-negative features with a large mean, a decaying spectrum and a mean norm of 20."""
    latent = rng.normal(size=(row_count, feature_count)) / np.arange(1, feature_count + 1) ** 0.7
    features = np.maximum(latent @ rng.normal(size=(feature_count, feature_count)) + 1, 0)
    return (features * 20 / np.linalg.norm(features, axis=1).mean()).astype(np.float32)


def compute_svm_optimum(features, signs, *, c=1e-3, positive_weight=2.0, bias_scale=10.0):
    """Return a lower bound within 0.1% of one class's optimum, by dual coordinate ascent."""
    rows = np.c_[features.astype(np.float64), np.full(len(features), bias_scale)]
    rows = (rows * signs[:, None])[signs != 0]
    upper_bounds = c * np.where(signs[signs != 0] > 0, positive_weight, 1)
    duals, weights = np.zeros(len(rows)), np.zeros(rows.shape[1])
    norms, rng = np.square(rows).sum(axis=1), np.random.default_rng(0)
    while True:
        slacks = 1 - rows @ weights
        bound = duals.sum() - weights @ weights / 2
        if weights @ weights / 2 + upper_bounds @ np.maximum(slacks, 0) <= 1.001 * bound:
            return bound
        for i in rng.permutation(
            np.flatnonzero(np.where(slacks > 0, duals < upper_bounds, duals > 0))
        ):
            dual = min(max(duals[i] + (1 - rows[i] @ weights) / norms[i], 0), upper_bounds[i])
            weights += (dual - duals[i]) * rows[i]
            duals[i] = dual


def predict_with_reference_ridge(features, targets, queries, *, penalty=1000.0):
    """Predict by R-CNN's full procedure: centre and whiten the targets, solve, and invert both."""
    rows = np.c_[features.astype(np.float64), np.ones(len(features))]
    mean = targets.mean(axis=0, dtype=np.float64)
    centred = targets - mean
    variances, eigenvectors = np.linalg.eigh(centred.T @ centred / len(centred))
    whitening = eigenvectors / np.sqrt(variances + 0.001) @ eigenvectors.T
    gram = rows.T @ rows + penalty * np.eye(rows.shape[1])
    weights = np.linalg.solve(gram, rows.T @ (centred @ whitening))
    return (queries @ weights[:-1] + weights[-1]) @ np.linalg.inv(whitening) + mean
