"""A short key for settings and arrays, which changes whenever their content does."""

import argparse
import dataclasses
import hashlib
import inspect
import types
from contextlib import suppress
from enum import Enum
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from rcnn_jax.stored_names import get_schema, has_schema, list_stored_values
from rcnn_jax.structs import Tree
from rcnn_jax.utils.stored_trees import iterate_named_leaves

_CONSTANT_TYPES = (
    str | bytes | int | float | tuple | jax.Array | np.ndarray | np.generic | Enum | None
)
_CONTAINER_TYPES = list | dict | set | frozenset | argparse.Namespace | types.SimpleNamespace
_KEYED_SPECIAL_METHODS = "__call__", "__init__", "__post_init__"


def fingerprint(inputs: Tree) -> str:
    """Hash a pytree of arrays, settings and plain values, under their stored names."""
    digest = hashlib.sha256()
    # By each leaf's path, since the text of a tree's structure may change with JAX.
    for path, leaf in iterate_named_leaves(inputs):
        digest.update(path.encode())
        if isinstance(leaf, jax.Array | np.ndarray):
            digest.update(f"{leaf.dtype}{leaf.shape}".encode())
            digest.update(np.ascontiguousarray(leaf).data)
        else:
            digest.update(f"<{format_key_text(leaf)}>".encode())
    return digest.hexdigest()[:16]


def format_key_text(value: Any, ancestors: tuple[int, ...] = ()) -> str:
    """Format a value as the text that cache keys hash.

    A class without declared stored names is a user's, so its text includes that of its code: an
    edited loss or layer must not reuse the results of its earlier version.

    Args:
        value: settings, a plain value, or a user's class or function.
        ancestors: the ids of the values that contain this one, to end reference cycles.
    """
    if id(value) in ancestors:
        return "..."
    format_part = partial(format_key_text, ancestors=(*ancestors, id(value)))
    if isinstance(value, type):
        return _format_class(value, format_part)
    if dataclasses.is_dataclass(value):
        is_declared = has_schema(type(value))
        name = get_schema(type(value)).type_name if is_declared else format_part(type(value))
        stored = [(field.name, item) for field, item in list_stored_values(value) if field.is_keyed]
        return f"{name}({', '.join(f'{key}={format_part(item)}' for key, item in stored)})"
    if type(value) is tuple:
        return f"({', '.join(map(format_part, value))}{',' * (len(value) == 1)})"
    if type(value) is list:
        return f"[{', '.join(map(format_part, value))}]"
    if type(value) is dict:
        items = (f"{format_part(key)}: {format_part(item)}" for key, item in value.items())
        return f"{{{', '.join(items)}}}"
    if isinstance(value, set | frozenset):
        return format_part(tuple(sorted(map(format_part, value))))
    if isinstance(value, jax.Array | np.ndarray):
        return fingerprint(value)
    if parts := _list_code_parts(value):
        return format_part(parts)
    text = repr(value)
    has_address = " at 0x" in text and not isinstance(value, _CONSTANT_TYPES)
    return format_part(_list_instance_parts(value)) if has_address else text


def _format_class(cls: type, format_part: Any) -> str:
    """Format the methods and constants that ``cls`` and its bases from the same package define."""
    package = cls.__module__.partition(".")[0]
    members = tuple(
        (name, member)
        for base in cls.__mro__
        if base.__module__.partition(".")[0] == package and not has_schema(base)
        for name, member in vars(base).items()
        if name in _KEYED_SPECIAL_METHODS or not name.startswith(("__", "_abc_"))
        if name != "__init__" or not dataclasses.is_dataclass(base)
        if isinstance(member, _CONSTANT_TYPES | _CONTAINER_TYPES) or _list_code_parts(member)
    )
    return f"{cls.__qualname__}{format_part(members)}"


def _list_instance_parts(instance: Any) -> tuple[Any, ...]:
    """List an object's class and attributes, except for private ones such as caches and locks."""
    attributes = {
        name: value
        for name, value in getattr(instance, "__dict__", {}).items()
        if not name.startswith("_") or isinstance(value, _CONSTANT_TYPES)
    }
    return instance if isinstance(instance, type) else type(instance), attributes


def _list_code_parts(value: Any) -> tuple[Any, ...]:
    """List what decides the behaviour of a function, or nothing for any other value."""
    if isinstance(value, property):
        return (value.fget,)
    if isinstance(value, cached_property):
        return (value.func,)
    if isinstance(value, classmethod):
        return (value.__func__,)
    if isinstance(value, types.MethodType):
        return value.__func__, *_list_instance_parts(value.__self__)
    if isinstance(value, partial):
        return value.func, value.args, tuple(value.keywords.items())
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_consts, value.co_names
    if not callable(value) or not inspect.isfunction(function := inspect.unwrap(value)):
        return ()
    namespace, module = function.__globals__, function.__module__
    cells = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # a variable that has not been assigned yet
            cells.append(cell.cell_contents)
    referenced = [namespace[name] for name in _list_names(function.__code__) if name in namespace]
    items = (*cells, *referenced, *(function.__defaults__ or ()))
    values = [_select_keyed_value(item, module) for item in items]
    return function.__code__, tuple(values), tuple((function.__kwdefaults__ or {}).items())


def _select_keyed_value(value: Any, module: str) -> Any:
    """Return what stands in a key for a value that a function of ``module`` reads.

    Another module's function or class is only named. Its other objects, such as loggers and open
    data sets, are omitted, unless they are configuration: a partial function or a dataclass.
    """
    is_plain = isinstance(value, _CONSTANT_TYPES | _CONTAINER_TYPES | partial)
    if is_plain or getattr(value, "__module__", None) == module:
        return value
    if callable(value) and isinstance(name := getattr(value, "__name__", None), str):
        return name
    is_library_record = type(value).__module__.startswith("rcnn_jax.") and not has_schema(
        type(value)
    )
    return value if dataclasses.is_dataclass(value) and not is_library_record else None


def _list_names(code: types.CodeType) -> list[str]:
    nested = (item for item in code.co_consts if isinstance(item, types.CodeType))
    return [*code.co_names, *(name for item in nested for name in _list_names(item))]
