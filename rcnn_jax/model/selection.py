"""The selection of detections by score and class, and the validation of its options."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from rcnn_jax.data.files import normalize_unicode
from rcnn_jax.errors import InputError
from rcnn_jax.structs import Detections


class Selection(NamedTuple):
    """The detections that ``Model.predict`` keeps."""

    classes: tuple[str, ...]  # all of the model's
    is_selected: np.ndarray  # bool [K]
    threshold: float

    def filter_detections(self, detections: Detections) -> Detections:
        """Return those of the trimmed ``detections`` that are selected, best first."""
        return detections._replace(valid=self.is_selected[detections.labels]).above(self.threshold)


def make_selection(
    classes: tuple[str, ...],
    selected_classes: str | int | Iterable[str | int] | None,
    threshold: float,
    *,
    has_svm_scores: bool,
) -> Selection:
    """Validate ``threshold``, and ``selected_classes`` as names or labels of ``classes``."""
    check_threshold("threshold", threshold, has_svm_scores=has_svm_scores)
    if isinstance(selected_classes, str | int | np.integer):
        selected_classes = [selected_classes]
    is_selected = np.full(len(classes), selected_classes is None)
    names = [*map(normalize_unicode, classes)]
    for selected in () if selected_classes is None else selected_classes:
        keys = names if isinstance(selected, str) else range(len(classes))
        expected_key = normalize_unicode(selected) if isinstance(selected, str) else selected
        if expected_key not in keys:
            raise InputError(
                f"the model has no class {selected!r}; its classes are {', '.join(classes)}"
            )
        is_selected |= [key == expected_key for key in keys]
    return Selection(classes, is_selected, threshold)


def check_threshold(name: str, threshold: float, *, has_svm_scores: bool) -> None:
    """Raise an ``InputError`` that uses ``name`` if no score could reach ``threshold``."""
    if not threshold < math.inf:
        raise InputError(f"{name} must be a finite number or -inf; got {threshold}")
    if threshold > 1 and not has_svm_scores:
        raise InputError(
            f"{name} must be at most 1, because this model's scores are from 0 to 1; "
            f"got {threshold:g}"
        )
