"""The ``DataFormat`` of PASCAL VOC."""

from collections.abc import Sequence
from pathlib import Path

from rcnn_jax.data.formats.base import ReadOptions
from rcnn_jax.data.formats.matching import FormatMatch, MatchStrength, SourceFiles
from rcnn_jax.data.formats.voc.layout import (
    VOC_CLASSES,
    find_layout,
    list_split_directories,
    list_voc_splits,
)
from rcnn_jax.data.formats.voc.reader import read_voc, read_voc_images
from rcnn_jax.data.formats.voc.writer import VocWriter
from rcnn_jax.data.formats.writing import WritableFormat
from rcnn_jax.data.records import Dataset


class VocFormat(WritableFormat):
    """One XML file per image, in the devkit's tree or a labelling tool's."""

    name = "voc"
    description = "VOC XML"

    def match(self, files: SourceFiles) -> FormatMatch | None:
        """Recognise the devkit's tree, or a directory with XML files."""
        path = files.path
        if not path.is_dir():
            return None
        # A devkit tree is VOC even if a converter has left labels of another format in it.
        if (path / "JPEGImages").is_dir() and any(path.glob("Annotations/*.xml")):
            return FormatMatch(MatchStrength.LAYOUT, path / "Annotations")
        if label_file := files.find_label_file(".xml"):
            return FormatMatch(MatchStrength.LABELS, label_file)
        xml_files = files.get_paths(".xml")
        return FormatMatch(MatchStrength.HINT, xml_files[0]) if xml_files else None

    def list_splits(self, path: Path) -> Sequence[str]:
        """Return the lists in ``ImageSets``, or else the subdirectories with XML files."""
        return list_voc_splits(path)

    def list_covering_splits(self, path: Path) -> Sequence[str | None]:
        """Return the subdirectories, if each is a complete data set."""
        return list_split_directories(path) or [None]

    def read_split(self, path: Path, split: str | None, options: ReadOptions) -> Dataset:
        """Read one split, or all annotations."""
        return read_voc(path, split, options, self.protocol)

    def read_unlabelled_split(self, path: Path, split: str | None, options: ReadOptions) -> Dataset:
        """Read the images of a split's list, which need no XML files."""
        if split is None:
            return self.read_split(path, split, options)
        return read_voc_images(path, split, options.classes or (), self.protocol)

    def find_label_map_directory(self, path: Path, classes: Sequence[str]) -> Path | None:
        """Return ``SegmentationClass``, whose indices are those of VOC's twenty classes."""
        if tuple(classes) != VOC_CLASSES:
            return None
        directory = find_layout(path, None).root / "SegmentationClass"
        return directory if directory.is_dir() else None

    def make_writer(self, directory: Path, classes: Sequence[str], description: str) -> VocWriter:
        """Return a writer of the devkit's tree."""
        return VocWriter(directory, classes, description)
