"""The ``DataFormat`` of YOLO."""

from collections.abc import Sequence
from pathlib import Path

from rcnn_jax.data.formats.base import ReadOptions
from rcnn_jax.data.formats.matching import FormatMatch, MatchStrength, SourceFiles
from rcnn_jax.data.formats.writing import WritableFormat
from rcnn_jax.data.formats.yolo.config import CLASS_LIST_NAME, CONFIG_SUFFIXES
from rcnn_jax.data.formats.yolo.layout import find_layout, list_labelled_splits
from rcnn_jax.data.formats.yolo.reader import read_yolo
from rcnn_jax.data.formats.yolo.writer import YoloWriter
from rcnn_jax.data.records import Dataset

_CONFIG_NAMES = {CLASS_LIST_NAME, "data.yaml", "data.yml", "obj.names", "_darknet.labels"}


class YoloFormat(WritableFormat):
    """One text file per image. A source is a directory, or the file that names the classes."""

    name = "yolo"
    description = "YOLO text"

    def match(self, files: SourceFiles) -> FormatMatch | None:
        """Recognise text files with the stems of images, or a configuration file."""
        path = files.path
        if not path.is_dir():
            has_hint = path.suffix.lower() in CONFIG_SUFFIXES or path.name == CLASS_LIST_NAME
        elif label_file := files.find_label_file(".txt"):
            return FormatMatch(MatchStrength.LABELS, label_file)
        else:
            names = {
                file.name
                for suffix in (".txt", *CONFIG_SUFFIXES)
                for file in files.get_paths(suffix)
            }
            is_label_directory = path.name == "labels" and files.get_paths(".txt")
            has_hint = bool(names & _CONFIG_NAMES or files.get_paths(".yaml") or is_label_directory)
        return FormatMatch(MatchStrength.HINT, path) if has_hint else None

    def list_splits(self, path: Path) -> Sequence[str]:
        """Return the splits of the configuration, or else the subdirectories, that have labels."""
        return list_labelled_splits(find_layout(path))

    def read_split(self, path: Path, split: str | None, options: ReadOptions) -> Dataset:
        """Read one split, or all splits that have labels."""
        return read_yolo(path, split, options, self.protocol)

    def get_image_root(self, path: Path) -> Path | None:
        """Return the source directory, or the directory of the configuration file."""
        return path if path.is_dir() else path.parent

    def make_writer(self, directory: Path, classes: Sequence[str], description: str) -> YoloWriter:
        """Return a writer of ``data.yaml``, ``images/train`` and ``labels/train``."""
        return YoloWriter(directory, classes, description)
