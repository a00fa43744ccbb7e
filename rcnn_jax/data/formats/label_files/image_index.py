"""Lookup of the image files that label files refer to."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from pathlib import Path

from rcnn_jax.data.formats.label_files.splits import (
    Components,
    find_role_name,
    remove_generic_words,
)
from rcnn_jax.data.image_names import normalize_image_name
from rcnn_jax.data.split_roles import Role, get_split_role

type _ImagesByStem = dict[str, list[tuple[Path, Role | None]]]


class ImageIndex:
    """The images in a directory by their stem and directory, listed on first use.

    Directories are compared without generic words, so ``labels/val`` matches ``val/images``.
    """

    def __init__(self, list_images: Callable[[], tuple[Path, Sequence[Path]]]) -> None:
        """Take a function that returns the directory and the images in it."""
        self._list_images = list_images

    @cached_property
    def _listing(self) -> tuple[Path, Sequence[Path]]:
        return self._list_images()

    @property
    def paths(self) -> Sequence[Path]:
        """All images."""
        return self._listing[1]

    def has_stem(self, stem: str) -> bool:
        """Return whether any image has ``stem``, ignoring case."""
        return normalize_image_name(stem) in self._tables[1].get((), ())

    def find_candidates(
        self, directory: Components, filenames: Collection[str], role: Role | None
    ) -> dict[str, list[Path]]:
        """Return the images with the stem of each of ``filenames``, ignoring case.

        All names are looked up in the same directories: ``directory`` itself, or else those that
        end in its longest tail. A missing image thus never gets a file with the same name from
        elsewhere.

        Args:
            directory: where the labels imply that the images are, relative to the source.
            filenames: with or without an image suffix.
            role: if not None, excludes the directories of splits with other roles.
        """
        key = tuple(map(str.lower, remove_generic_words(directory)))
        by_directory, by_tail = self._tables
        tails = (by_tail.get(key[start:]) for start in range(len(key) + 1))
        stems = {name: normalize_image_name(name) for name in filenames}
        for table in filter(None, (by_directory.get(key), *tails)):
            candidates = {
                name: [path for path, other in table[stem] if not (role and other) or role == other]
                for name, stem in stems.items()
                if stem in table
            }
            if any(candidates.values()):
                return candidates
        return {}

    @cached_property
    def _tables(self) -> tuple[dict[Components, _ImagesByStem], dict[Components, _ImagesByStem]]:
        """The images by their directory, and by each tail of it."""
        root, images = self._listing
        depth, images_by_parent = len(root.parts), defaultdict(list)
        for path in images:
            images_by_parent[path.parts[depth:-1]].append(path)
        by_directory: dict[Components, _ImagesByStem] = defaultdict(dict)
        by_tail: dict[Components, _ImagesByStem] = defaultdict(dict)
        for parent, paths in images_by_parent.items():
            key = tuple(map(str.lower, remove_generic_words(parent, keep_label_words=True)))
            role = get_split_role(find_role_name(parent) or "")
            tables = [by_directory[key], *(by_tail[key[start:]] for start in range(len(key) + 1))]
            for path in paths:
                stem = normalize_image_name(path.name)
                for table in tables:
                    table.setdefault(stem, []).append((path, role))
        return by_directory, by_tail
