"""The argument and the result of ``DataFormat.match``."""

from collections import defaultdict
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from rcnn_jax.data.files import list_files, normalize_unicode
from rcnn_jax.data.formats.unsupported import has_known_signature
from rcnn_jax.data.images import IMAGE_SUFFIXES


class MatchStrength(IntEnum):
    """How strongly a source indicates a format. The strongest match is chosen."""

    SUFFIX = 1
    """Only a file suffix fits, and other programs use it too."""
    HINT = 2
    """A file that is typical of the format exists, but was not paired with an image."""
    DERIVED = 3
    """Files exist that are often generated from labels in another format, as masks are."""
    SIGNATURE = 4
    """A file starts as the format's do. Two such matches are an error, unless one is stronger."""
    LABELS = 5
    """A label file in the format exists. Two such matches are an error."""
    LAYOUT = 6
    """The format's standard directory tree exists."""
    EXCLUSIVE = 7
    """The tree of an official data set exists, so no further format is tried."""


class FormatMatch(NamedTuple):
    """Evidence that a source has a format."""

    strength: MatchStrength
    """How conclusive the evidence is."""
    example: Path
    """The file or directory that is the evidence."""


class SourceFiles:
    """The visible files of a source, listed on first use and shared by all formats."""

    def __init__(self, path: Path) -> None:
        self.path = path
        """The source: a directory, which is listed recursively, or a single file."""

    def get_paths(self, suffix: str) -> list[Path]:
        """Return the sorted files with a lower-case ``suffix``, such as ``".xml"``."""
        return self._paths_by_suffix.get(suffix, [])

    def list_label_files(self, suffix: str) -> list[Path]:
        """Return the files with ``suffix`` and the stem of an image."""
        paths = self.get_paths(suffix)
        return [path for path in paths if normalize_unicode(path.stem) in self.image_stems]

    def find_label_file(self, suffix: str) -> Path | None:
        """Return the first file with ``suffix`` and the stem of an image.

        Returns None if the first non-empty such file has the signature of another format.
        """
        paths = self.list_label_files(suffix)
        non_empty = next((path for path in paths if path.is_file() and path.stat().st_size), None)
        if non_empty and has_known_signature(non_empty):
            return None
        return next(iter(paths), None)

    @cached_property
    def _paths_by_suffix(self) -> dict[str, list[Path]]:
        paths = defaultdict(list)
        for path in list_files(self.path) if self.path.is_dir() else [self.path]:
            paths[path.suffix.lower()].append(path)
        return paths

    @cached_property
    def image_stems(self) -> set[str]:
        """The names of the image files without their suffixes, in Unicode's NFC form."""
        images = (path for suffix in IMAGE_SUFFIXES for path in self.get_paths(suffix))
        return {normalize_unicode(path.stem) for path in images}
