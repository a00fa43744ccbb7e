"""The locations of YOLO images and labels in labelImg, CVAT, Roboflow and Ultralytics exports."""

import os
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from itertools import dropwhile
from pathlib import Path
from typing import NamedTuple

from rcnn_jax.data.files import MAX_LIST_BYTES, find_path, list_files, normalize_unicode, read_lines
from rcnn_jax.data.formats.yolo.config import CLASS_LIST_NAME, Config, find_config, read_config
from rcnn_jax.data.image_names import find_images
from rcnn_jax.data.images import IMAGE_DIRECTORY_NAMES, IMAGE_SUFFIXES, list_images
from rcnn_jax.data.problems import Problem, make_problem
from rcnn_jax.data.split_roles import get_split_role
from rcnn_jax.errors import InputError


class Layout(NamedTuple):
    """The configuration of a YOLO data set, with its paths resolved."""

    root: Path
    config: Config
    splits: dict[str, list[Path]]  # each split's image directories, list files or images
    base_directories: list[Path]  # that the paths in a list file may be relative to
    problems: list[Problem]


def find_layout(source: Path, image_directory: Path | None = None) -> Layout:
    """Find the splits of ``source``, a directory or the file that names the classes."""
    source = Path(os.path.normpath(source.absolute()))  # Resolving a symlink would lose its labels.
    root = source if source.is_dir() else source.parent
    config = find_config(source) if source.is_dir() else read_config(source)
    if config is None:
        config, problems = Config(root, {}, {}), [make_problem("classes_unnamed", root)]
        return _find_layout_of_directories(root, config, problems)
    if not (is_inside := config.path.is_relative_to(root)) or not config.splits:
        problems = [] if is_inside else [make_problem("classes_external", root, path=config.path)]
        return _find_layout_of_directories(root, config, problems)

    root = config.path.parent
    bases = [*filter(None, (image_directory, _resolve_path(config.base_directory, [root]), root))]
    resolved_splits = {
        name: [_resolve_path(text, bases) for text in texts]
        for name, texts in config.splits.items()
    }
    if not any(map(any, resolved_splits.values())) and find_labels(list_images(root)):
        problems = [make_problem("splits_missing", config.path)]
        return _find_layout_of_directories(root, config._replace(splits={}), problems)
    splits, problems = {}, []
    for name, locations in resolved_splits.items():
        if all(locations):
            splits[name] = list(filter(None, locations))
            continue
        missing = config.splits[name][locations.index(None)]
        if get_split_role(name) == "train" or any(locations):
            raise InputError(f"{config.path}: the path {missing} of split {name!r} does not exist")
        # Roboflow lists all three splits, even those that do not exist.
        problems.append(make_problem("split_missing", config.path, split=name, path=missing))
    return Layout(root, config, splits, bases, problems)


def _find_layout_of_directories(root: Path, config: Config, problems: list[Problem]) -> Layout:
    """Treat ``images/SPLIT``, ``SPLIT/images`` or ``SPLIT`` as the splits.

    If labelled images are next to those directories, there are no splits, unless a directory's
    name has a role.
    """
    for parent in find_image_directories(root):
        images = list_images(parent)
        top_level = [path for path in images if path.parent == parent]
        entry_names = {path.relative_to(parent).parts[0] for path in images}
        names = sorted(entry_names - {path.name for path in top_level})
        if not names or (find_labels(top_level) and not any(map(get_split_role, names))):
            break
        if top_level:
            values = {"count": len(top_level), "example": top_level[0].name}
            problems = [*problems, make_problem("images_outside_splits", parent, **values)]
        return Layout(root, config, {name: [parent / name] for name in names}, [root], problems)
    return Layout(root, config, {}, [root], problems)


def list_labelled_splits(layout: Layout) -> list[str]:
    """Return the splits that have labels, which test images often lack."""
    return [
        name
        for name, locations in layout.splits.items()
        if any(location.is_file() or find_labels(list_images(location)) for location in locations)
    ]


def collect_images(layout: Layout, locations: Sequence[Path]) -> tuple[list[Path], list[Problem]]:
    """Return the images in directories and list files, and an error for each missing one."""
    images: list[Path] = []
    problems = []
    for location in locations:
        if location.is_dir() or location.suffix.lower() in IMAGE_SUFFIXES:
            images += list_images(location) if location.is_dir() else [location]
            continue
        lines = list(filter(None, read_lines(location, limit=MAX_LIST_BYTES)))
        if not lines:
            raise InputError(f"{location}: lists no images")
        bases = [location.parent, *layout.base_directories]
        files, name_problems = find_images(location, lines, bases, _resolve_path)
        if not files:
            raise InputError(
                f"{location}: none of the {len(lines)} listed images exists. "
                "Export the images too, or pass the image directory (--images)"
            )
        images += files.values()
        missing = (line for line in lines if line not in files)
        problems += name_problems
        problems += [make_problem("missing_image", location, image=line) for line in missing]
    return list(dict.fromkeys(images)), problems


def find_image_directories(root: Path) -> list[Path]:
    """Return the image directory, if any, of ``root``, which may be the label directory."""
    children = [root / name for name in IMAGE_DIRECTORY_NAMES if (root / name).is_dir()]
    if children or list_images(root):
        return children[:1] or [root]
    return [*filter(Path.is_dir, (root.parent / name for name in IMAGE_DIRECTORY_NAMES))][:1]


def find_labels(images: Sequence[Path]) -> dict[Path, Path]:
    """Return the label files by image: in ``labels`` instead of ``images``, or in its directory."""

    @cache
    def index_labels(image_directory: Path) -> dict[str, Path]:
        directories = filter(Path.is_dir, reversed(_list_label_directories(image_directory)))
        paths = (path for directory in directories for path in list_label_files(directory))
        return {normalize_unicode(path.stem): path for path in paths}

    return {
        image: path
        for image in images
        if (path := index_labels(image.parent).get(normalize_unicode(image.stem)))
    }


def find_labels_by_stem(images: Sequence[Path], directory: Path) -> dict[Path, Path]:
    """Return the label files by image, searching all of ``directory`` for the image's stem."""
    files = defaultdict(list)
    for path in list_files(directory, {".txt"}):
        files[normalize_unicode(path.stem)].append(path)
    candidates = {image: files[normalize_unicode(image.stem)] for image in images}
    for image, paths in candidates.items():
        if len(paths) > 1:
            raise InputError(f"{image}: matches {paths[0]} and {paths[1]}; keep one label file")
    return {image: paths[0] for image, paths in candidates.items() if paths}


def list_label_files(directory: Path) -> list[Path]:
    """Return the text files directly in ``directory``, except tools' READMEs and class lists."""
    paths = (path for path in sorted(directory.iterdir()) if path.suffix.lower() == ".txt")
    return [path for path in paths if not path.name.startswith((".", "README", CLASS_LIST_NAME))]


def _list_label_directories(image_directory: Path) -> list[Path]:
    """Return the candidates in order of priority."""
    parts = image_directory.parts
    levels = [level for level, name in enumerate(parts) if name in IMAGE_DIRECTORY_NAMES][-1:]
    parallel_directories = [
        Path(*parts[:level], name, *parts[level + 1 :])
        for level in levels
        for name in ("labels", "Labels", "annotations", "Annotations")
    ]
    return [*parallel_directories, image_directory, image_directory / "labels"]


def _resolve_path(text: str, bases: Sequence[Path]) -> Path | None:
    """Find a path as written or, if it is from another machine or directory, its longest tail."""
    path = Path(text.replace("\\", "/"))
    stripped = Path(*dropwhile(os.pardir.__eq__, path.parts))  # Roboflow adds a spurious "..".
    candidates = (base / relative for base in bases for relative in (stripped, path))
    if match := next(filter(os.path.exists, candidates), None):
        return Path(os.path.normpath(match))
    match = find_path(text, bases, exists=os.path.exists)
    # The tail "images" of valid/images would be the directory of another split.
    split = path.parent.name
    lost_split = match and get_split_role(split) and match.parent.name != split
    return None if lost_split and path.name in IMAGE_DIRECTORY_NAMES else match
