"""Writes the API reference in ``docs/reference`` from the docstrings: ``make reference``."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

from tools.public_api import PublicAPI, list_fields, list_methods, load_public_api

ROOT = Path(__file__).parent.parent
PACKAGE_DIRECTORY = ROOT / "rcnn_jax"
OUTPUT_DIRECTORY = ROOT / "docs" / "reference"
PUBLIC_MODULES = (
    "structs",
    "errors",
    "data.canvases",
    "detectors.*",
    "model.torchvision",
    "nets.convolution",
    "stages.examples",
    "stages.units",
    "training.hosts",
    "training.loop",
    "training.process",
)
"""The modules that users import directly. Every module with an ``__all__`` is public too."""
MAX_LINE_LENGTH = 100
NOTICE = "<!-- Generated from the docstrings by `make reference`. Do not edit. -->"
INTRODUCTION = """\
# API reference

There is one page for each package. Array shapes use the letters that
[`rcnn_jax.structs`](rcnn_jax.md#rcnn_jax.structs) defines. Names that are not listed here are
internal."""
SECTION_TITLES = {"parameters": "Args"}
PARAMETER_PREFIXES = {
    griffe.ParameterKind.var_positional: "*",
    griffe.ParameterKind.var_keyword: "**",
}

type Locations = dict[str, tuple[str, str]]
"""For the path of each definition, the page and the public path under which it is documented."""


def render_pages(api: PublicAPI) -> dict[str, str]:
    """Return the Markdown of each page by file name. ``README.md`` is the index."""
    locations: Locations = {}
    exports = [(module, *item) for module, members in api.items() for item in members.items()]
    for module, name, member in sorted(exports, key=_rank_export):
        page = f"{_get_package(module).name}.md"
        locations.setdefault(member.path, (page, f"{module.path}.{name}"))

    pages: dict[str, list[str]] = {}
    index_rows = ["| Package | Contents |", "|---|---|"]
    for module, members in api.items():
        package = _get_package(module)
        if (file_name := f"{package.name}.md") not in pages:
            pages[file_name] = [f"# `{package.path}`", *_render_docstring(package)]
            index_rows.append(f"| [`{package.path}`]({file_name}) | {_get_summary(package)} |")
        if module is not package:
            pages[file_name] += [_render_heading(2, module.path, module.path)]
            pages[file_name] += _render_docstring(module)
        pages[file_name].append(
            ", ".join(
                _render_link(name, member.path, locations) for name, member in members.items()
            )
        )
        for name, member in members.items():
            if locations[member.path][1] == (path := f"{module.path}.{name}"):
                pages[file_name] += _render_member(member, path, locations, 2 + (module != package))
    pages["README.md"] = [INTRODUCTION, "\n".join(index_rows)]
    return {name: "\n\n".join([NOTICE, *blocks]) + "\n" for name, blocks in pages.items()}


def _rank_export(export: tuple[griffe.Module, str, griffe.Object]) -> tuple[bool, bool, int]:
    """Prefer the shortest path below the top level, in the package that has the definition."""
    module, _, member = export
    return not module.parent, not member.path.startswith(f"{module.path}."), module.path.count(".")


def _get_package(module: Any) -> griffe.Module:
    """Return the package whose page has ``module``: the top level, or one of its children."""
    while module.parent and (module.parent.parent or not module.is_init_module):
        module = module.parent
    return module


def _get_summary(member: griffe.Object) -> str:
    return " ".join(" ".join(_render_docstring(member)[:1]).split("\n\n")[0].split())


def _render_heading(level: int, title: str, anchor: str) -> str:
    return f'<a id="{anchor}"></a>\n\n{"#" * level} `{title}`'


def _render_link(title: str, definition_path: str, locations: Locations) -> str:
    if definition_path not in locations:
        return f"`{title}`"
    return "[`{}`]({}#{})".format(title, *locations[definition_path])


def _render_member(member: Any, path: str, locations: Locations, level: int) -> Iterator[str]:
    title = f"{member.parent.name}.{member.name}" if member.parent.is_class else member.name
    yield _render_heading(level, title, path)
    yield f"```python\n{_render_signature(member)}\n```"
    yield from _render_docstring(member)
    if not member.is_class:
        return
    for base in member.resolved_bases:
        if not base.name.startswith("_"):
            yield f"Inherits the members of {_render_link(base.name, base.path, locations)}."
    for heading, is_class_variable in (("Class attributes", True), ("Fields", False)):
        fields = [
            field for field in list_fields(member) if _is_class_variable(field) == is_class_variable
        ]
        if fields:
            yield f"**{heading}**"
            yield "\n".join(map(_render_field, fields))
    for method in list_methods(member):
        yield from _render_member(method, f"{path}.{method.name}", locations, level + 1)


def _is_class_variable(field: Any) -> bool:
    return "class-attribute" in field.labels and "instance-attribute" not in field.labels


def _render_signature(member: Any) -> str:
    if member.is_class:
        bases = ", ".join(map(str, member.bases))
        return f"class {member.name}({bases})" if bases else f"class {member.name}"
    if member.is_type_alias:
        return f"type {member.name} = {member.value}"
    if "property" in member.labels:
        return f"property {member.name}: {member.annotation}"
    if member.is_attribute:
        declaration = _format_declaration(member.name, member.annotation, None)
        definition = _format_declaration(member.name, member.annotation, member.value)
        return definition if len(definition) <= MAX_LINE_LENGTH else f"{declaration} = ..."

    parameters, has_star = [], False
    for parameter in member.parameters:
        if member.parent.is_class and parameter.name in ("self", "cls"):
            continue
        if parameter.kind is griffe.ParameterKind.keyword_only and not has_star:
            parameters.append("*")
        prefix = PARAMETER_PREFIXES.get(parameter.kind, "")
        default = None if prefix else parameter.default
        parameters.append(
            _format_declaration(prefix + parameter.name, parameter.annotation, default)
        )
        has_star = has_star or prefix == "*" or "*" in parameters
    labels = sorted(member.labels & {"classmethod", "staticmethod"})
    name, returns = " ".join([*labels, member.name]), f" -> {member.returns}" * bool(member.returns)
    if len(signature := f"{name}({', '.join(parameters)}){returns}") <= MAX_LINE_LENGTH:
        return signature
    return "\n".join([f"{name}(", *(f"    {text}," for text in parameters), f"){returns}"])


def _format_declaration(name: str, annotation: object, default: object) -> str:
    text = name if annotation is None else f"{name}: {annotation}"
    return text if default is None else f"{text} = {default}"


def _render_field(field: griffe.Attribute) -> str:
    """Describe a field by its trailing comment and its docstring."""
    source = field.lines_collection[field.filepath]  # type: ignore[index]
    lines = source[(field.lineno or 1) - 1 : field.endlineno]
    comments = re.findall(r"  # (?!type:|noqa)(.*)", "\n".join(lines))
    text = " ".join(" ".join([*map(_convert_text, comments), *_render_docstring(field)]).split())
    declaration = _format_declaration(field.name, field.annotation, field.value)
    return f"- `{declaration}`: {text}" if text else f"- `{declaration}`"


def _render_docstring(member: griffe.Object) -> list[str]:
    """Convert a Google-style docstring to Markdown blocks."""
    if not member.docstring:
        return []
    sections: list[Any] = member.docstring.parse(
        "google", warnings=False, returns_multiple_items=False
    )
    blocks = []
    for section in sections:
        kind, value = section.kind.value, section.value
        if kind == "text":
            blocks.append(_convert_text(value))
        elif kind == "admonition":
            blocks += [f"**{section.title}**", _convert_text(value.contents)]
        elif kind == "examples":
            blocks += ["**Examples**", *(f"```python\n{code}\n```" for _, code in value)]
        else:
            title = SECTION_TITLES.get(kind, kind.capitalize())
            blocks += [f"**{title}**", "\n".join(_render_item(kind, item) for item in value)]
    return blocks


def _render_item(kind: str, item: Any) -> str:
    name = item.annotation if kind in ("raises", "warns") else item.name
    description = _convert_text(" ".join(item.description.split()))
    return f"- `{name}`: {description}" if name else description


def _convert_text(text: str) -> str:
    """Convert reStructuredText's literals and definition lists."""
    text = re.sub(r"``(?!`)(.+?)``", r"`\1`", text, flags=re.DOTALL).replace("::\n", ":\n")
    return re.sub(r"^(\w[\w ]*)\n {4}(?=\S)", r"- **\1.** ", text, flags=re.MULTILINE)


def main() -> None:
    """Replace the pages in ``OUTPUT_DIRECTORY``."""
    pages = render_pages(load_public_api(PACKAGE_DIRECTORY, PUBLIC_MODULES))
    OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    for path in OUTPUT_DIRECTORY.glob("*.md"):
        path.unlink()
    for name, text in pages.items():
        (OUTPUT_DIRECTORY / name).write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
