"""Finds the public names of a package in its source, without importing it."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import griffe

type PublicAPI = dict[griffe.Module, dict[str, griffe.Object]]
"""For each public module, the definition of each of its public names."""


def load_public_api(package_directory: Path, module_patterns: Sequence[str]) -> PublicAPI:
    """Collect the names in every ``__all__``, and the names that selected modules define.

    Args:
        package_directory: the directory of the top-level package.
        module_patterns: glob patterns of the public modules that have no ``__all__``, relative to
            the package. Their public names are those without a leading underscore.

    Raises:
        LookupError: if a pattern matches no module.
    """
    package: Any = griffe.load(
        package_directory.name, search_paths=[package_directory.parent], allow_inspection=False
    )
    modules = {module.path: module for module in _iterate_modules(package)}
    selected_paths = set()
    for pattern in module_patterns:
        matches = [path for path in modules if fnmatchcase(path, f"{package.name}.{pattern}")]
        if not matches:
            raise LookupError(f"the pattern {pattern!r} matches no module of {package.name}")
        selected_paths.update(matches)

    def resolve_name(module: griffe.Module, name: str) -> Any:
        # Imports come first, because a submodule hides an imported function of the same name.
        source_path, _, source_name = module.imports.get(name, "").rpartition(".")
        if source_path in modules and source_path != module.path:
            return resolve_name(modules[source_path], source_name)
        return module.members[name]

    api = {}
    for path, module in sorted(modules.items()):
        if module.exports:
            api[module] = {str(name): resolve_name(module, str(name)) for name in module.exports}
        elif path in selected_paths and (members := _list_definitions(module)):
            api[module] = {member.name: member for member in members if member.name != "logger"}
    return api


def list_fields(cls: griffe.Object) -> list[griffe.Attribute]:
    """List the public attributes that a class declares in its body."""
    return [
        member
        for member in _list_definitions(cls)
        if member.is_attribute
        and "property" not in member.labels
        and not member.source.startswith("self.")
    ]


def list_methods(cls: griffe.Object) -> list[griffe.Object]:
    """List the public methods and properties of a class, after its special methods."""
    special_methods = [
        member
        for member in cls.functions.values()
        if member.is_special
        and member.lineno  # A dataclass's generated constructor has no line.
        and member.name != "__post_init__"
        and (member.has_docstring or member.name in ("__init__", "__call__"))
    ]
    members = _list_definitions(cls)
    return special_methods + [m for m in members if m.is_function or "property" in m.labels]


def list_undocumented_names(api: PublicAPI) -> list[str]:
    """List the paths of public names without a docstring.

    A constant needs one only if it is in an ``__all__``.
    """
    required = []
    for module, members in api.items():
        for member in members.values():
            if module.exports or member.is_function or member.is_class:
                required.append(member)
            if member.is_class:
                required += [method for method in list_methods(member) if not method.is_special]
    return sorted({member.path for member in required if not member.has_docstring})


def _iterate_modules(module: griffe.Module) -> Iterator[griffe.Module]:
    yield module
    for member in module.members.values():
        if isinstance(member, griffe.Module):
            yield from _iterate_modules(member)


def _list_definitions(parent: griffe.Object) -> list[Any]:
    """List the members that ``parent`` defines without a leading underscore, in source order."""
    members = [
        member
        for name, member in parent.members.items()
        if not (name.startswith("_") or member.is_alias or member.is_module)
    ]
    return sorted(members, key=lambda member: member.lineno or 0)
