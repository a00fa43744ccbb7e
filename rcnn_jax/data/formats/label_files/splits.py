"""Inference of splits from the paths of label files, and from the image paths inside them."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache

from rcnn_jax.data.split_roles import get_split_role

MAX_ROLELESS_SPLITS = 20
"""More directories than this are sequences or batches, not splits, if no name has a role."""
DEFAULT_SPLIT = "default"
"""The split of the files that are beside the directories or files of splits with roles."""

type Components = tuple[str, ...]
"""The names in a relative path."""

_IMAGE_WORDS = "(?:png|jpe?g)?(?:images?|imgs?)(?:_2)?"
_LABEL_WORDS = "labels?(?:_2)?|annotations?|masks?|metadata|json"
_IMAGE_AFFIX, _GENERIC_AFFIX = (
    re.compile(rf"(?i)^[_ -]*(?:{words})(?:[_ -]+|$)|[_ -]+(?:{words})$")
    for words in (_IMAGE_WORDS, f"{_IMAGE_WORDS}|{_LABEL_WORDS}")
)


@lru_cache(maxsize=1024)
def remove_generic_words(components: Components, *, keep_label_words: bool = False) -> Components:
    """Remove words such as ``images`` and ``labels``: ``labels/val_masks`` becomes ``val``."""
    affix = _IMAGE_AFFIX if keep_label_words else _GENERIC_AFFIX
    return tuple(filter(None, (affix.sub("", name) for name in components)))


def find_role_name(components: Sequence[str]) -> str | None:
    """Return the first of ``components`` that is the name of a split with a role."""
    return next(filter(get_split_role, components), None)


def infer_label_splits(locations: Collection[Components]) -> dict[Components, str | None]:
    """Return the split of each location of label files, or None if it is in no split.

    The split is the outermost name with a role that the locations do not all share, or else the
    innermost shared one, or else the first name in which the locations differ.
    """
    names = {location: remove_generic_words(location) for location in locations}
    depth = _count_shared_components(names.values())
    splits = {
        location: find_role_name([*parts[depth:], *reversed(parts[:depth])])
        for location, parts in names.items()
    }
    if any(splits.values()):
        return _name_roleless_splits(splits, names, depth)
    roleless_names = {
        location: next(iter(parts[depth:]), None) for location, parts in names.items()
    }
    distinct_names = set(roleless_names.values())
    if None in distinct_names or len(distinct_names) > MAX_ROLELESS_SPLITS:
        return splits
    return roleless_names


def infer_image_splits(directories: Collection[Components]) -> dict[Components, str | None]:
    """Return the split of each image directory in one label file, ignoring their shared prefix.

    There are no splits unless the name of a directory has a role.
    """
    depth = _count_shared_components(directories)
    names = {parts: remove_generic_words(parts[depth:]) for parts in directories}
    splits = {directory: find_role_name(parts) for directory, parts in names.items()}
    return _name_roleless_splits(splits, names, 0) if any(splits.values()) else splits


def _name_roleless_splits(
    splits: Mapping[Components, str | None], names: Mapping[Components, Components], depth: int
) -> dict[Components, str | None]:
    """Give every location a split, so that training cannot overlook one beside ``train``."""
    return {
        location: split or next(iter(names[location][depth:]), DEFAULT_SPLIT)
        for location, split in splits.items()
    }


def _count_shared_components(paths: Collection[Components]) -> int:
    return len(os.path.commonprefix([*paths]))  # noqa: RUF071 - it compares whole components
