"""The protocol that every data format implements."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from rcnn_jax.data.class_directories import read_class_directories
from rcnn_jax.data.formats.matching import FormatMatch, SourceFiles
from rcnn_jax.data.records import ClassificationSet, Dataset, Protocol


@dataclass(frozen=True)
class ReadOptions:
    """The arguments of ``open_dataset`` that a format receives."""

    classes: Sequence[str] | None = None
    """The class names in label order, or None for the format's own order."""
    decode_images: bool = True
    """If false, no image is decoded, and the image files need not exist."""
    image_directory: Path | None = None
    """The directory of the images, if it is not the format's default."""
    skip_unreadable: bool = False
    """Report a missing or undecodable image as a warning and skip it, instead of raising."""
    tfds_dir: Path | None = None
    """The data directory of tfds, if it is not the default."""
    archives: Path | None = None
    """A directory with the official archives of a data set that is otherwise downloaded."""


class DataFormat(ABC):
    """A data format: how to recognise it, which splits it has, and how to read their records.

    Only ``list_splits`` and ``read_split`` are required. Slices, the choice of the training and
    validation splits, and the exclusion of evaluation images are built on them. To read annotation
    files and have their images and boxes validated, subclass ``AnnotationFormat``.

    Each method's ``path`` is the source without its prefix: a file or directory that exists or,
    if ``is_local`` is false, a name.
    """

    name: str = "custom"
    """The prefix that selects a built-in format, as in ``yolo:PATH``."""
    description: str = ""
    """For messages that list the formats that users can export to, such as "COCO JSON"."""
    protocol: Protocol = "area"
    """The default evaluation protocol of the format's data sets."""
    default_split: str | None = None
    """The split to read if none is named. If None, ``read_split`` receives None."""
    is_local: bool = True
    """Whether a source is a file or directory, as opposed to generated or managed data."""
    has_disjoint_test_split: bool = False
    """Whether test images are known to be in no other split, so that training need not check."""

    @abstractmethod
    def list_splits(self, path: Path) -> Sequence[str]:
        """Return the names of the splits, which may be none, without reading any image."""

    @abstractmethod
    def read_split(self, path: Path, split: str | None, options: ReadOptions) -> Dataset:
        """Read and validate one split or, if ``split`` is None, all annotated images.

        Raises:
            InputError: if the split does not exist, or one of its files is unusable.
        """

    def parse_source(self, source: str) -> str | None:
        """Return ``source`` without its prefix if it selects this format, and otherwise None."""
        prefix = f"{self.name}:"
        return source.removeprefix(prefix) if source.startswith(prefix) else None

    def match(self, files: SourceFiles) -> FormatMatch | None:
        """Return the evidence that a source without a prefix has this format, if there is any.

        Only built-in formats are asked. A format that is passed as ``data_format`` is always used.
        """
        return None

    def list_covering_splits(self, path: Path) -> Sequence[str | None]:
        """Return splits that together contain every image: ``[None]`` if one read covers all."""
        return [None]

    def read_unlabelled_split(self, path: Path, split: str | None, options: ReadOptions) -> Dataset:
        """Read a test split whose annotations may be withheld."""
        return self.read_split(path, split, options)

    def read_classification_set(self, path: Path, options: ReadOptions) -> ClassificationSet:
        """Read images with one label each, by default from one subdirectory per class."""
        return read_class_directories(path)

    def get_image_root(self, path: Path) -> Path | None:
        """Return the directory in which to search for validation and test subdirectories.

        Their images are excluded from training even if they have no labels. None skips the search.
        """
        return path if self.is_local and path.is_dir() else None

    def find_sibling_splits(self, path: Path) -> Mapping[str, Path]:
        """Return the sources of the other splits by name, if ``path`` is a single split's file."""
        return {}

    def find_label_map_directory(self, path: Path, classes: Sequence[str]) -> Path | None:
        """Return the directory of semantic segmentation maps ``<id>.png``, if there is one.

        Their pixel values must be 0 for the background, 255 for void, and otherwise one more than
        the index in ``classes``.
        """
        return None
