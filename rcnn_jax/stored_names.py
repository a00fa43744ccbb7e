"""The names under which records are stored, declared apart from their names in the code.

Cache keys, ``model.json`` and checkpoints use these names, so renaming or reordering a class's
fields changes nothing on disk.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, get_args, get_type_hints

import numpy as np

from rcnn_jax.errors import InputError


class StoredField(NamedTuple):
    """One field of a record, on disk and in the code."""

    name: str  # on disk
    attribute: str  # in the code
    is_added: bool = False  # omitted from cache keys and JSON while it has its default value
    is_keyed: bool = True  # part of cache keys


class Schema(NamedTuple):
    """A record's stored type name, and its fields in stored order."""

    type_name: str
    fields: tuple[StoredField, ...]


_SCHEMAS: dict[type, Schema] = {}


def stored_as[RecordType: type](
    type_name: str, names: str = "", /, *, added: str = "", unkeyed: str = "", **attributes: str
) -> Callable[[RecordType], RecordType]:
    """Declare the stored names of a dataclass or a named tuple. A released name never changes.

    Args:
        type_name: the stored name of the class.
        names: the stored names of its fields in stored order, separated by spaces. Inherited
            fields are not repeated.
        added: further fields, which were added after a release. Their default must give the
            earlier behaviour, since a field that has its default is not stored.
        unkeyed: further fields, which change no result and are in no cache key.
        **attributes: for each stored name that differs from its field's name, the field's name.

    Raises:
        TypeError: if the declaration does not cover exactly the class's fields.
    """

    def register_schema(record_type: RecordType) -> RecordType:
        fields = _get_inherited_fields(record_type) + tuple(
            StoredField(name, attributes.get(name, name), is_added, is_keyed)
            for group, is_added, is_keyed in (
                (names, False, True),
                (added, True, True),
                (unkeyed, True, False),
            )
            for name in group.split()
        )
        declared = sorted(field.attribute for field in fields)
        if declared != (actual := sorted(_list_attributes(record_type))):
            raise TypeError(f"{record_type.__name__} has fields {actual}, but stores {declared}")
        _SCHEMAS[record_type] = Schema(type_name, fields)
        return record_type

    return register_schema


def has_schema(record_type: type) -> bool:
    """Return whether ``record_type`` itself was declared with ``stored_as``."""
    return record_type in _SCHEMAS


def get_schema(record_type: type) -> Schema:
    """Return the declared schema. A user's class stores its own fields under their own names."""
    if record_type in _SCHEMAS:
        return _SCHEMAS[record_type]
    inherited = _get_inherited_fields(record_type)
    inherited_attributes = {field.attribute for field in inherited}
    names = [name for name in _list_attributes(record_type) if name not in inherited_attributes]
    return Schema(record_type.__qualname__, (*inherited, *map(StoredField, names, names)))


def list_stored_values(record: Any) -> list[tuple[StoredField, Any]]:
    """List the fields of a dataclass that are stored, each with its value."""
    defaults = {field.name: field.default for field in dataclasses.fields(record)}
    pairs = [(field, getattr(record, field.attribute)) for field in get_schema(type(record)).fields]
    return [
        (field, value)
        for field, value in pairs
        if not field.is_added or value != defaults[field.attribute]
    ]


def encode_settings(settings: Any, name: str = "settings") -> Any:
    """Convert nested dataclasses of numbers, strings and tuples to JSON values.

    Raises:
        InputError: for a value that JSON cannot hold, such as a function.
    """
    if dataclasses.is_dataclass(settings):
        return {
            field.name: encode_settings(value, f"{name}.{field.attribute}")
            for field, value in list_stored_values(settings)
        }
    if isinstance(settings, tuple):
        return [encode_settings(item, name) for item in settings]
    if isinstance(settings, np.generic):
        return settings.item()
    if not isinstance(settings, str | int | float | None):
        raise InputError(
            f"{name} must be a number, a string, None, or a tuple or dataclass of those; "
            f"got {settings!r:.80}"
        )
    return settings


def decode_settings(annotation: Any, stored: Any) -> Any:
    """Invert ``encode_settings`` for a value whose type is ``annotation``."""
    record_type = next(filter(dataclasses.is_dataclass, (annotation, *get_args(annotation))), None)
    if isinstance(stored, list):
        return tuple(decode_settings(record_type, item) for item in stored)
    if stored is None or not isinstance(record_type, type):
        return stored
    annotations = get_type_hints(record_type)
    attributes = {field.name: field.attribute for field in get_schema(record_type).fields}
    values = {attributes[name]: value for name, value in stored.items()}
    return record_type(**{key: decode_settings(annotations[key], values[key]) for key in values})


def _get_inherited_fields(record_type: type) -> tuple[StoredField, ...]:
    parent = next((base for base in record_type.__mro__[1:] if base in _SCHEMAS), None)
    return _SCHEMAS[parent].fields if parent else ()


def _list_attributes(record_type: Any) -> list[str]:
    if dataclasses.is_dataclass(record_type):
        return [field.name for field in dataclasses.fields(record_type)]
    return list(record_type._fields)
