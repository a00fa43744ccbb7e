"""Solvers for the linear models that R-CNN fits on a network's features."""

from rcnn_jax.linear.affine import Affine
from rcnn_jax.linear.ridge import RidgeSums, ridge_sums, solve_ridge, solve_ridge_of_few
from rcnn_jax.linear.svm import fit_svms, fit_svrs, svm_objective

__all__ = [
    "Affine",
    "RidgeSums",
    "fit_svms",
    "fit_svrs",
    "ridge_sums",
    "solve_ridge",
    "solve_ridge_of_few",
    "svm_objective",
]
