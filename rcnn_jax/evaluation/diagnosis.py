"""Classifies false positives by error kind (Hoiem, Chodpathumwan and Dai, 2012)."""

from collections.abc import Sequence

import numpy as np

from rcnn_jax.errors import InputError
from rcnn_jax.evaluation.tables import ObjectTable, Ranking, find_overlapping_pairs

ERROR_KINDS = ("loc", "sim", "oth", "bg")
"""In order of precedence: localisation, similar class, other class and background."""

MIN_OVERLAP_IOU = 0.1
"""A false positive whose IoU with every object is below this is a background error."""

type ClassGroups = Sequence[Sequence[str]]
"""Groups of class names. Two classes are similar if one group contains both."""

VOC_CLASS_GROUPS = (
    ("bird", "cat", "cow", "dog", "horse", "person", "sheep"),
    ("aeroplane", "bicycle", "boat", "bus", "car", "motorbike", "train"),
    ("chair", "diningtable", "sofa"),
    ("aeroplane", "bird"),
)


def classify_false_positives(
    false_positives: Ranking, objects: ObjectTable, error_kind_matrix: np.ndarray
) -> np.ndarray:
    """Return, for each false positive, the index of the first of ``ERROR_KINDS`` that applies.

    ``error_kind_matrix`` is the result of ``make_error_kind_matrix``.
    """
    kinds = np.full(len(false_positives.labels), ERROR_KINDS.index("bg"))
    for rows, object_rows, ious in find_overlapping_pairs(false_positives, objects):
        rows, object_rows = rows[ious >= MIN_OVERLAP_IOU], object_rows[ious >= MIN_OVERLAP_IOU]
        pair_kinds = error_kind_matrix[false_positives.labels[rows], objects.labels[object_rows]]
        np.minimum.at(kinds, rows, pair_kinds)
    return kinds


def make_error_kind_matrix(
    classes: Sequence[str], similar: ClassGroups | None = None
) -> np.ndarray:
    """Tabulate the error kind for each pair of a predicted class and an overlapped object's class.

    Args:
        classes: The K class names.
        similar: The groups of similar classes. The default is ``VOC_CLASS_GROUPS``.

    Returns:
        ``[K, K]`` indices into ``ERROR_KINDS``.
    """
    check_class_groups(similar or (), classes)
    kinds = np.full((len(classes), len(classes)), ERROR_KINDS.index("oth"))
    for group in VOC_CLASS_GROUPS if similar is None else similar:
        is_member = np.isin(classes, group)
        kinds[np.ix_(is_member, is_member)] = ERROR_KINDS.index("sim")
    np.fill_diagonal(kinds, ERROR_KINDS.index("loc"))
    return kinds


def check_class_groups(similar: ClassGroups, classes: Sequence[str]) -> None:
    """Raise ``InputError`` if a group in ``similar`` has a name that is not in ``classes``."""
    if unknown_names := [name for group in similar for name in group if name not in classes]:
        raise InputError(
            f"`similar` contains the unknown class {unknown_names[0]!r}; "
            f"the classes are {', '.join(classes)}"
        )
