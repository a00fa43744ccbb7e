"""The exceptions that commands report without a traceback, and validators that raise them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints


class InputError(ValueError):
    """A file, directory, argument or setting is invalid. The message names it and the cause."""


class DivergenceError(FloatingPointError):
    """A loss or a gradient is not finite. The message names the step, the term and the images."""


@contextmanager
def add_error_context(location: str) -> Iterator[None]:
    """Re-raise a type, value or overflow error as an ``InputError`` prefixed by ``location``."""
    try:
        yield
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{location}: {error}") from error


def make_unknown_split_error(source: object, split: str | None, known: Iterable[str]) -> InputError:
    """Create the error for a ``split`` that is None or not among the ``known`` of ``source``."""
    cause = "name a split" if split is None else f"no split {split!r}"
    return InputError(f"{source}: {cause}. The splits are: {', '.join(known) or 'none'}")


def require_shape(name: str, array: Any, expected: tuple[int, ...]) -> None:
    """Raise an ``InputError`` unless a user's result ``array`` has the ``expected`` shape."""
    if (shape := getattr(array, "shape", ())) != expected:
        raise InputError(f"{name} must have shape {expected}; got {shape}")


def require_positive(settings: object, *field_names: str) -> None:
    """Raise ``InputError`` unless each field is None, > 0, or a tuple of values > 0."""
    _require_fields(settings, field_names, lambda value: value > 0, "above 0")


def require_fraction(settings: object, *field_names: str) -> None:
    """Raise ``InputError`` unless each field is None, in [0, 1], or a tuple of such values."""
    _require_fields(settings, field_names, lambda value: 0 <= value <= 1, "from 0 to 1")


def require_choices(settings: Any) -> None:
    """Raise ``InputError`` if a field that is annotated with a ``Literal`` has another value."""
    for name, choices in _get_choices(settings.__class__).items():
        if (value := getattr(settings, name)) not in choices:
            choices_text = ", ".join(map(repr, choices))
            raise InputError(
                f"{type(settings).__name__}: {name} must be one of {choices_text}; got {value!r}"
            )


@cache
def _get_choices(settings_class: type) -> dict[str, tuple[object, ...]]:
    choices = {}
    for name, annotation in get_type_hints(settings_class).items():
        members = get_args(annotation) if get_origin(annotation) is Union else (annotation,)
        members = tuple(getattr(member, "__value__", member) for member in members)  # type aliases
        if literals := [member for member in members if get_origin(member) is Literal]:
            choices[name] = (*get_args(literals[0]), *[None] * (type(None) in members))
    return choices


def require_format(stored_version: object, supported_version: int) -> None:
    """Raise ``InputError`` unless a stored directory has the format version of this release."""
    if stored_version != supported_version:
        is_newer = isinstance(stored_version, int) and stored_version > supported_version
        raise InputError(
            f"has format {stored_version!r}, but this release reads format {supported_version}"
            + (": upgrade rcnn-jax" if is_newer else "")
        )


def _require_fields(
    settings: object, field_names: Iterable[str], is_valid: Callable[[float], bool], constraint: str
) -> None:
    for name in field_names:
        value = getattr(settings, name)
        items = value if type(value) is tuple else [value]
        if value is not None and not all(map(is_valid, items)):
            raise InputError(f"{type(settings).__name__}: {name} must be {constraint}; got {value}")
