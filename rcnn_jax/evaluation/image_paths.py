"""Matches the image paths in a result file to a data set's records."""

import filecmp
import os
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from itertools import takewhile
from pathlib import Path, PurePath, PureWindowsPath

from rcnn_jax.data.files import normalize_unicode
from rcnn_jax.data.records import Dataset, Record
from rcnn_jax.data.split_roles import Role, get_split_role
from rcnn_jax.data.videos import is_video

_MAX_SPLIT_DEPTH = 2  # the number of directories above an image's id that can name its split


def match_image_paths(dataset: Dataset, paths: Iterable[str]) -> dict[str, int]:
    """Map each path to the index of its record, omitting the paths that match no record.

    A path matches a record if it ends in the record's id. If several paths do, the one that shares
    the longest suffix with the path of the record's image file is selected. A video matches none.

    Raises:
        ValueError: If two different paths match one record equally well.
    """
    record_indices = {record.id: index for index, record in enumerate(dataset.records)}
    candidates = defaultdict(list)
    for path in dict.fromkeys(paths):
        index = record_indices.get(_find_record_id(path, record_indices))
        if index is None or is_video(Path(path)):
            continue
        if not is_in_other_split(path, dataset.records[index]):
            candidates[index].append(path)
    matches: dict[str, int] = {}
    for index, candidate_paths in candidates.items():
        record_parts = _split_path(dataset.records[index].path or "")
        lengths = {
            path: _count_shared_directories(_split_path(path), record_parts)
            for path in candidate_paths
        }
        max_length = max(lengths.values())
        best_paths = [path for path, length in lengths.items() if length == max_length]
        if len(set(map(_split_path, best_paths))) > 1:
            raise ValueError(f"{best_paths[0]} and {best_paths[-1]} match the same image")
        matches |= dict.fromkeys(best_paths, index)
    return matches


def is_in_other_split(path: str, record: Record) -> bool:
    """Return whether ``path``, which ends in the record's id, is an image of another split."""
    if record.path is None:
        return False
    if os.path.isfile(path):  # noqa: PTH113 - unlike Path.is_file, it accepts any string
        parts = _split_path(os.path.realpath(path))
        record_parts = _split_path(os.path.realpath(record.path))
        if parts == record_parts:
            return False
        differs_in_one_directory = (
            len(parts) == len(record_parts)
            and parts[-1] == record_parts[-1]
            and sum(map(str.__ne__, parts, record_parts)) == 1
        )
        if differs_in_one_directory and not filecmp.cmp(path, record.path, shallow=False):
            return True
    id_depth = record.id.count("/") + 1
    roles = {_find_role(_split_path(image_path)[:-id_depth]) for image_path in (path, record.path)}
    return len(roles - {None}) > 1


def _find_record_id(path: str, record_ids: Container[str]) -> str:
    """Return the longest suffix of ``path`` that is a record id, or ``path`` if there is none.

    Suffixes without the file extension are tried first.
    """
    *directories, file_name = _split_path(path) or ("",)
    suffixes = (
        "/".join((*directories[start:], name))
        for name in (PureWindowsPath(file_name).stem, file_name)
        for start in range(len(directories) + 1)
    )
    return next((suffix for suffix in suffixes if suffix in record_ids), path)


def _find_role(directories: Sequence[str]) -> Role | None:
    """Return the role of the innermost directory that is named after a split."""
    roles = map(get_split_role, reversed(directories[-_MAX_SPLIT_DEPTH:]))
    return next(filter(None, roles), None)


def _split_path(path: str | PurePath) -> tuple[str, ...]:
    """Split ``path`` at both forward slashes and backslashes."""
    return PureWindowsPath(normalize_unicode(str(path))).parts


def _count_shared_directories(parts: Sequence[str], other_parts: Sequence[str]) -> int:
    """Count the consecutive equal directories of two paths, starting from the innermost."""
    pairs = zip(parts[-2::-1], other_parts[-2::-1], strict=False)
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
