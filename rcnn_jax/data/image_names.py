"""Conversions between the image names in annotation files, files on disk, and record ids."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from rcnn_jax.data.files import list_path_tails, normalize_unicode
from rcnn_jax.data.images import IMAGE_SUFFIXES, list_images
from rcnn_jax.data.problems import Problem, make_problem


def find_images(
    origin: Path,
    names: Iterable[str],
    directories: Sequence[Path],
    resolve_name: Callable[[str, Sequence[Path]], Path | None],
) -> tuple[dict[str, Path], list[Problem]]:
    """Find the image files that the file ``origin`` names.

    Windows and macOS ignore case, and users convert images after labelling them. So a name that
    ``resolve_name`` does not find in ``directories`` gets the image that differs from it only in
    case or suffix, if there is exactly one and no other name has it.

    Returns:
        The files by name, without missing ones, and a problem if any name was matched inexactly.
    """
    exact_matches = {name: resolve_name(name, directories) for name in names}
    files = {name: path for name, path in exact_matches.items() if path}
    if len(files) == len(exact_matches):
        return files, []
    indexes = [*map(_index_images, dict.fromkeys(filter(Path.is_dir, directories)))]
    used_files, inexact_names = set(files.values()), []
    for name in (name for name in exact_matches if name not in files):
        keys = map(normalize_image_name, list_path_tails(name))
        candidates = (index.get(key) for key in keys for index in indexes)
        match next(filter(None, candidates), []):
            case [path] if path not in used_files:
                files[name] = path
                used_files.add(path)
                inexact_names.append(name)
    if not inexact_names:
        return files, []
    example = {"example": inexact_names[0], "found": files[inexact_names[0]].name}
    return files, [make_problem("image_name_mismatch", origin, count=len(inexact_names), **example)]


def make_record_ids(paths: Sequence[Path]) -> dict[Path, str]:
    """Strip the common directories from ``paths``, and the suffixes if that is unambiguous."""
    parents = {os.path.dirname(path) for path in paths}  # noqa: PTH120 - faster than Path.parent
    depth = len(Path(os.path.commonpath(parents)).parts)
    names = {path: "/".join(path.parts[depth:]) for path in paths}
    stems = {path: name.removesuffix(path.suffix) for path, name in names.items()}
    stem_counts = Counter(stems.values())
    return {
        path: normalize_unicode(names[path] if stem_counts[stem] > 1 else stem)
        for path, stem in stems.items()
    }


def normalize_image_name(name: str) -> str:
    """Return ``name`` in lower case and Unicode's NFC form, without any image suffix."""
    name = normalize_unicode(name).lower()
    stem, separator, suffix = name.rpartition(".")
    return stem if separator + suffix in IMAGE_SUFFIXES else name


def _index_images(directory: Path) -> dict[str, list[Path]]:
    index = defaultdict(list)
    for path in list_images(directory):
        index[normalize_image_name(path.relative_to(directory).as_posix())].append(path)
    return dict(index)
