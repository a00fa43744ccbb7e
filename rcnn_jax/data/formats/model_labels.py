"""The text that marks the label files that a model wrote."""

import re
from pathlib import Path

from rcnn_jax.data.formats.signatures import Signature, find_signature
from rcnn_jax.data.problems import Problem, make_problem

MODEL_LABEL_MARK = "Model-labelled by rcnn-jax detect"

_SIGNATURES = [
    Signature(suffix, re.escape(MODEL_LABEL_MARK).encode()) for suffix in (".json", ".xml", ".yaml")
]


def has_model_label_mark(path: Path) -> bool:
    """Return whether a COCO file, a VOC file or a YOLO configuration has ``MODEL_LABEL_MARK``."""
    return find_signature(path, _SIGNATURES) is not None


def find_model_label_problems(path: Path) -> list[Problem]:
    """Return a warning if the file ``path`` has ``MODEL_LABEL_MARK``."""
    return [make_model_label_problem(path)] if has_model_label_mark(path) else []


def make_model_label_problem(path: Path) -> Problem:
    """Return the warning about the marked file ``path``."""
    return make_problem("model_labelled", path, mark=MODEL_LABEL_MARK)
