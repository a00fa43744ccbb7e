"""Pairing of the entries in label files with image files."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from rcnn_jax.data.files import normalize_unicode
from rcnn_jax.data.formats.label_files.entries import ImageEntry
from rcnn_jax.data.formats.label_files.image_index import ImageIndex
from rcnn_jax.data.formats.label_files.splits import Components, find_role_name
from rcnn_jax.data.image_names import normalize_image_name
from rcnn_jax.data.split_roles import get_split_role


class LocatedEntry(NamedTuple):
    """An entry, its label file, and the location of its image that those imply."""

    entry: ImageEntry
    label_file: Path
    splits: Sequence[str]
    label_directory: Components  # relative to the source
    image_directory: Components  # relative to label_directory
    filename: str  # of the image; without a suffix if it comes from the label file's name


class PairedEntry(NamedTuple):
    """An entry and the image files that fit it equally well, normally one."""

    located: LocatedEntry
    images: Sequence[Path]
    path: Path  # the first of images or, if there is none, the expected path of the image


def pair_with_images(
    entries: Sequence[LocatedEntry], index: ImageIndex, *, use_stated_paths: bool
) -> list[PairedEntry]:
    """Find the image of each of ``entries``, in their order.

    Args:
        entries: of all splits.
        index: the images to search.
        use_stated_paths: whether a path that exists as written takes precedence over ``index``.
    """
    groups = defaultdict(list)
    for position, located in enumerate(entries):
        groups[located.label_directory, located.image_directory].append(position)
    pairs: dict[int, PairedEntry] = {}
    for positions in groups.values():
        group = [entries[position] for position in positions]
        pairs.update(zip(positions, _pair_group(group, index, use_stated_paths), strict=True))
    return [pairs[position] for position in range(len(entries))]


def _pair_group(
    group: Sequence[LocatedEntry], index: ImageIndex, use_stated_paths: bool
) -> list[PairedEntry]:
    """Pair entries whose images are expected in one directory."""
    first = group[0]
    stated_paths = [_find_stated_path(located) if use_stated_paths else None for located in group]
    # A label file that was renamed together with its image still states the old name.
    is_current = [
        path is not None and normalize_image_name(path.name) == normalize_image_name(item.filename)
        for item, path in zip(group, stated_paths, strict=True)
    ]
    candidates = {}
    if not all(is_current):
        role = get_split_role(find_role_name(first.label_directory) or "")
        directory = first.label_directory + first.image_directory
        candidates = index.find_candidates(directory, [item.filename for item in group], role)
    images = []
    for located, stated_path, is_stated in zip(group, stated_paths, is_current, strict=True):
        paths = [] if is_stated else _select_exact_names(located, candidates.get(located.filename))
        if stated_path and (is_stated or not (paths or located.entry.read_embedded_image)):
            paths = [stated_path]
        images.append(paths)
    # The expected path gives a record without a file the id that it would have with one.
    parent = next((paths[0].parent for paths in images if paths), None)
    parent = parent or first.label_file.parent.joinpath(*first.image_directory)
    return [
        PairedEntry(located, paths, paths[0] if paths else parent / _add_suffix(located.filename))
        for located, paths in zip(group, images, strict=True)
    ]


def _find_stated_path(located: LocatedEntry) -> Path | None:
    if not located.entry.name:
        return None
    # os.path is several times faster than pathlib, and isfile accepts any string.
    name = located.entry.name.replace("\\", "/")
    path = os.path.normpath(os.path.join(located.label_file, os.pardir, name))  # noqa: PTH118
    return Path(path) if os.path.isfile(path) else None  # noqa: PTH113


def _select_exact_names(located: LocatedEntry, paths: list[Path] | None) -> list[Path]:
    if not paths or len(paths) == 1:
        return paths or []
    stated_name = normalize_unicode(located.entry.name.replace("\\", "/").rpartition("/")[2])
    same_name = [path for path in paths if normalize_unicode(path.name) == stated_name]
    return same_name or [path for path in paths if path.stem == located.filename] or paths


def _add_suffix(filename: str) -> str:
    has_suffix = normalize_image_name(filename) != normalize_unicode(filename).lower()
    return filename if has_suffix else f"{filename}.png"
