"""What a parser reads about one image from a label file."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rcnn_jax.data.labelled import LabelledObject, parse_class_name
from rcnn_jax.data.problems import Origin, Problem
from rcnn_jax.errors import InputError

DEFAULT_CLASS_NAME = "object"
"""The class of the objects in files that name none."""
PARSE_ERRORS = (
    ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError
)  # fmt: skip
"""The exceptions that result from a missing field, or from a value of the wrong type."""


class ImageEntry(NamedTuple):
    """One image's labels. Several entries with the same ``name`` in one file are merged."""

    name: str
    """The image's path as the file states it. Empty if the file's own name identifies the image."""
    objects: Sequence[LabelledObject] = ()
    size: tuple[int, int] | None = None  # the stated height and width
    problems: Sequence[Problem] = ()  # each with a "count", which is summed for each kind
    read_embedded_image: Callable[[], bytes] | None = None  # used if there is no image file


def make_parse_error(path: Path, location: str, error: Exception) -> InputError:
    """Convert one of ``PARSE_ERRORS`` to an error that names the file and the ``location``."""
    cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
    if isinstance(error, json.JSONDecodeError):
        cause = f"not JSON ({error.msg})"
    elif isinstance(error, TypeError | AttributeError):
        cause = f"a value has the wrong type ({error})"
    return InputError(f"{Origin(str(path), location)}: {cause:.300}")


def parse_name(value: Any, field: str) -> str:
    """Return the stripped name of a class or an image, which may be written as an integer."""
    if type(value) not in (str, int) or not (name := parse_class_name(field, str(value))):
        raise ValueError(f"{field} is {value!r:.60}; expected a name")
    return name
