"""The file that names a YOLO data set's classes: ``data.yaml``, ``obj.data`` or a plain list."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from rcnn_jax.data.files import find_path, read_bytes, read_lines
from rcnn_jax.data.formats.yolo.annotations import MAX_UNNAMED_CLASSES
from rcnn_jax.data.labelled import parse_class_name
from rcnn_jax.data.split_roles import get_split_role
from rcnn_jax.errors import InputError

MAX_CONFIG_BYTES = 256 * 2**10
CONFIG_SUFFIXES = frozenset({".yaml", ".yml", ".data", ".names", ".labels"})
CLASS_LIST_NAME = "classes.txt"

_PATTERNS = ("data.y*ml", "*.y*ml", "*.data", CLASS_LIST_NAME, "*.names", "_darknet.labels")
_NON_SPLIT_KEYS = ("names", "path", "download", "backup", "yaml_file", "masks_dir")
_NAMES_KEY = re.compile(rb"(^|\r|\xef\xbb\xbf)[\"']?(names|nc)\b", re.MULTILINE)


class Config(NamedTuple):
    """The content of a configuration file."""

    path: Path
    class_names: dict[int, str]  # by class index; empty if no file names the classes
    splits: dict[str, list[str]]  # each split's image directories or list files, as written
    base_directory: str = "."  # that the paths in splits are relative to
    has_keypoints: bool = False


def find_config(directory: Path) -> Config | None:
    """Find and read the configuration in ``directory``, its subdirectories, or its parents."""
    parent = directory.parent
    locations = [(directory, ""), (directory, "*/"), (directory, "*/*/")]
    for location, prefix in [*locations, (parent, ""), (parent, "labels/"), (parent.parent, "")]:
        for pattern in _PATTERNS:
            paths = filter(_is_class_config, sorted(location.glob(prefix + pattern)))
            visible = [path for path in paths if "/." not in f"/{path.relative_to(location)}"]
            if visible:
                return _select_consistent_config([read_config(path) for path in visible])
    return None


def read_config(path: Path) -> Config:
    """Read a YAML file, a Darknet ``.data`` file or a class list, according to the suffix."""
    if path.suffix.lower() in (".yaml", ".yml"):
        return _read_yaml_config(path)
    if path.suffix.lower() == ".data":
        return _read_darknet_config(path)
    return Config(path, _read_class_list(path), splits={})


def _is_class_config(path: Path) -> bool:
    """Exclude the YAML files in which other programs store their settings."""
    if not path.is_file():
        return False
    if path.stem == "data" or path.suffix not in (".yaml", ".yml", ".data"):
        return True
    with path.open("rb") as file:
        return bool(_NAMES_KEY.search(file.read(MAX_CONFIG_BYTES)))


def _select_consistent_config(configs: Sequence[Config]) -> Config:
    """Return the one with most classes. labelImg appends to its list, so others may be prefixes."""
    longest = max(configs, key=lambda config: len(config.class_names))
    for config in configs:
        is_separate = config.splits and config.path.parent != longest.path.parent
        conflicts = config.class_names.items() - longest.class_names.items()
        if is_separate or conflicts or config.splits != longest.splits:
            raise InputError(
                f"{longest.path} and {config.path} describe different data sets; pass one of them"
            )
    return longest


def _read_class_list(path: Path) -> dict[int, str]:
    lines = "\n".join(read_lines(path, limit=MAX_CONFIG_BYTES)).strip().split("\n")
    if "" in lines:
        cause = "has a blank line, so the class indices are ambiguous" if lines[0] else "is empty"
        raise InputError(f"{path}: {cause}; expected one class name per line")
    return {index: parse_class_name(str(path), line) for index, line in enumerate(lines)}


def _read_darknet_config(path: Path) -> Config:
    lines = read_lines(path, limit=MAX_CONFIG_BYTES)
    assignments = (line.partition("#")[0].partition("=") for line in lines)
    settings = {key.strip(): value.strip() for key, _, value in assignments}
    names_path = find_path(settings.get("names", ""), [path.parent])
    if names_path is None:
        raise InputError(f"{path}: requires a line such as 'names = obj.names', and that file")
    return _make_config(path, _read_class_list(names_path), settings, settings.get("classes"))


def _read_yaml_config(path: Path) -> Config:
    content = read_bytes(path, limit=MAX_CONFIG_BYTES)
    try:
        document = yaml.compose(content, yaml.SafeLoader)  # does not expand aliases
        if any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(content)):
            raise InputError(f"{path}: YAML aliases (*name) are not accepted")
        settings = yaml.safe_load(content)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        advice = "; replace its no-break spaces" if "\u00a0".encode() in content else ""
        raise InputError(
            f"{path}{line}: cannot be read as YAML ({error.problem}){advice}"
        ) from error
    except yaml.YAMLError as error:
        raise InputError(f"{path}: not plain UTF-8 text; save it as UTF-8") from error
    except InputError:
        raise
    # PyYAML raises built-in exceptions for a value that does not fit its tag.
    except (ValueError, LookupError, AttributeError, OverflowError, RecursionError) as error:
        raise InputError(f"{path}: cannot be read as YAML ({error})") from error
    nodes = {key.value: value for key, value in document.value} if type(settings) is dict else {}
    if "names" not in nodes and (count := str(nodes and settings.get("nc"))).isdecimal():
        if not 0 < int(count[:9]) <= MAX_UNNAMED_CLASSES:
            raise InputError(f"{path}: nc must be from 1 to {MAX_UNNAMED_CLASSES}; got {count:.20}")
        return _make_config(path, {i: str(i) for i in range(int(count))}, settings, count)
    if not isinstance(nodes.get("names"), yaml.CollectionNode):
        raise InputError(f"{path}: requires 'names:', a list of classes or a mapping from indices")
    return _make_config(path, _parse_names(path, nodes["names"]), settings, settings.get("nc"))


def _parse_names(path: Path, node: yaml.Node) -> dict[int, str]:
    """Take the names from the syntax tree: loading converts ``no`` to false and ``010`` to 8."""
    names: dict[int, str] = {}
    for index, item in enumerate(node.value):
        key, name = (str(item[0].value), item[1]) if isinstance(item, tuple) else (str(index), item)
        context = f"{path}, line {name.start_mark.line + 1}"
        if not isinstance(name.value, str) or not name.value.strip() or not key.isdecimal():
            raise InputError(f"{context}: expected a class as '0: name' or '- name'")
        if int(key[:9]) in names:
            raise InputError(f"{context}: duplicate class index {key}")
        names[int(key[:9])] = parse_class_name(context, name.value)
    if not names:
        raise InputError(f"{path}: 'names:' is empty")
    return dict(sorted(names.items()))


def _make_config(
    path: Path, class_names: dict[int, str], settings: dict[Any, Any], class_count: Any
) -> Config:
    if class_count and str(class_count).strip().removesuffix(".0") != str(len(class_names)):
        raise InputError(f"{path}: declares {class_count} classes, but names {len(class_names)}")
    splits = {}
    for key, value in settings.items():
        locations = value if isinstance(value, list) else [value]
        is_paths = value and all(isinstance(location, str) for location in locations)
        if is_paths and key not in _NON_SPLIT_KEYS and _is_split_key(path, str(key), locations):
            splits[str(key)] = [location.strip() for location in locations]
    base_directory = str(settings.get("path") or ".")
    return Config(path, class_names, splits, base_directory, "kpt_shape" in settings)


def _is_split_key(config_path: Path, key: str, paths: Sequence[str]) -> bool:
    """Accept any key with list files or directories, since CVAT and FiftyOne allow any name."""
    if get_split_role(key) or all(path.endswith(".txt") for path in paths):
        return key != "eval"  # In Darknet, this key selects an evaluation protocol.
    directories = (find_path(path, [config_path.parent], exists=os.path.isdir) for path in paths)
    return all(directories) and all("/" in path.replace("\\", "/") for path in paths)
