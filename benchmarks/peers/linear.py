"""R-CNN's SVMs with liblinear, one class at a time, and its ridge regression with scikit-learn."""

import numpy as np
from sklearn.linear_model import Ridge
from sklearn.svm import LinearSVC

from benchmarks.peers.timing import Baseline, Timing, time_baselines, time_function


def time_svms(features: np.ndarray, signs: np.ndarray) -> Baseline:
    """Time one fit per class. The result is the kernel ``[D, K]`` and the bias ``[K]``."""
    timings = [_time_svm(features, class_signs) for class_signs in signs.T]
    kernel = np.concatenate([timing.result.coef_ for timing in timings]).T
    bias = np.concatenate([timing.result.intercept_ for timing in timings])
    seconds = sum(timing.seconds for timing in timings)
    return Baseline({"float32": ("liblinear", seconds)}, (kernel, bias))


def _time_svm(features: np.ndarray, signs: np.ndarray) -> Timing:
    svm = LinearSVC(
        loss="hinge", C=1e-3, intercept_scaling=10, class_weight={1: 2, -1: 1}, random_state=0
    )
    # Selecting the rows and converting them to float64 are not timed.
    examples = features[signs != 0].astype(np.float64), signs[signs != 0]
    return time_function(lambda pair: svm.fit(*pair), examples, time_budget_seconds=0.1)


def time_ridge(features: np.ndarray, targets: np.ndarray) -> Baseline:
    """Time a fit with centred targets and a penalised bias. The result is the predictions."""
    design, mean = np.c_[features, np.ones(len(features), np.float32)], targets.mean(axis=0)
    baseline = time_baselines(
        {"scikit-learn": lambda rows: Ridge(1000, fit_intercept=False).fit(rows, targets - mean)},
        design,
    )
    return baseline._replace(result=baseline.result.predict(design) + mean)
