"""The ``DataFormat`` of COCO."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from rcnn_jax.data.formats.base import ReadOptions
from rcnn_jax.data.formats.coco.layout import ROBOFLOW_FILE_NAME, find_split_files
from rcnn_jax.data.formats.coco.reader import read_coco
from rcnn_jax.data.formats.coco.writer import CocoWriter
from rcnn_jax.data.formats.matching import FormatMatch, MatchStrength, SourceFiles
from rcnn_jax.data.formats.writing import WritableFormat
from rcnn_jax.data.records import Dataset


class CocoFormat(WritableFormat):
    """A COCO instances file, or a directory with one for each split."""

    name = "coco"
    description = "COCO JSON"
    protocol = "coco"

    def match(self, files: SourceFiles) -> FormatMatch | None:
        """Recognise a JSON file in a standard location or, failing that, any JSON file."""
        path = files.path
        if not path.is_dir():
            return FormatMatch(MatchStrength.SUFFIX, path) if files.get_paths(".json") else None
        if split_files := find_split_files(path, standard_only=True):
            return FormatMatch(MatchStrength.LABELS, next(iter(split_files.values())))
        return FormatMatch(MatchStrength.SUFFIX, path) if find_split_files(path) else None

    def list_splits(self, path: Path) -> Sequence[str]:
        """Return one split for each annotation file."""
        return [*find_split_files(path)]

    def list_covering_splits(self, path: Path) -> Sequence[str | None]:
        """Return all splits, since one read covers only one file."""
        return self.list_splits(path) or [None]

    def read_split(self, path: Path, split: str | None, options: ReadOptions) -> Dataset:
        """Read the file of ``split``, which may be None if there is only one file."""
        return read_coco(path, split, options, self.protocol)

    def find_sibling_splits(self, path: Path) -> Mapping[str, Path]:
        """Return the other annotation files of the data set that the file ``path`` belongs to."""
        if path.is_dir():
            return {}
        path = path.absolute()
        split_files = find_split_files(path.parents[1 if path.name == ROBOFLOW_FILE_NAME else 0])
        return {split: file for split, file in split_files.items() if file != path}

    def make_writer(self, directory: Path, classes: Sequence[str], description: str) -> CocoWriter:
        """Return a writer of ``images/`` and ``annotations/instances_train.json``."""
        return CocoWriter(directory, classes, description)
