"""The records that all data formats are read into."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np

from rcnn_jax.data.problems import Problem
from rcnn_jax.data.rle import RLE
from rcnn_jax.structs import Truth

type Protocol = Literal["voc07", "area", "coco", "ilsvrc"]
"""An evaluation protocol: VOC 2007's 11-point AP, AP by area under the curve, COCO or ILSVRC."""

type CocoId = int | str


@dataclass(frozen=True, eq=False)
class Record:
    """One labelled image. Its pixels are not read until ``load`` is called."""

    id: str
    """Unique within the data set: usually the file name without its suffix."""
    height: int
    """The height of the upright image in pixels."""
    width: int
    """The width of the upright image in pixels."""
    truth: Truth
    """The ground truth as NumPy arrays, without padding."""
    digest: str
    """A hash of the encoded image, which is the cache key of anything computed from its pixels."""
    load: Callable[[], np.ndarray] = field(repr=False)
    """Returns the upright pixels as uint8 ``[H, W, 3]``. Thread-safe."""
    masks: Callable[[], list[RLE]] | None = field(default=None, repr=False)
    """Returns an image-sized mask for each row of ``truth``. Thread-safe. None without masks."""
    masks_digest: str = ""
    """A hash of the masks."""
    coco_id: CocoId | None = None
    """The image's id in a COCO file. If it is set, difficult objects are crowds."""
    areas: np.ndarray | None = field(default=None, repr=False)
    """``[G]``: the objects' areas from a COCO file."""
    number: int | None = None
    """The image's number in ILSVRC's list, which identifies it in result files."""
    path: Path | None = field(default=None, repr=False)
    """The image file, if there is one."""
    parent: "Record | None" = field(default=None, repr=False)
    """For a tile, the record of the full image."""

    @property
    def objects(self) -> Truth:
        """The ground truth without crowds, whose boxes contain many objects."""
        is_single = ~self.truth.difficult | (self.coco_id is None)
        return Truth(*(column[is_single] for column in self.truth))


@dataclass(frozen=True, eq=False)
class Dataset:
    """One split of a detection data set."""

    name: str
    """Identifies the source and the split in messages and reports."""
    classes: tuple[str, ...]
    """The class names. A label is an index into them."""
    records: Sequence[Record] = field(repr=False)
    """The images, sorted by id."""
    protocol: Protocol
    """The default evaluation protocol."""
    problem_records: tuple[Problem, ...] = ()
    """What was corrected during reading, or may need attention."""
    coco_categories: Mapping[CocoId, str] = field(default_factory=dict, repr=False)
    """The category names of a COCO file, by id."""

    @property
    def problems(self) -> tuple[str, ...]:
        """The message of each of the ``problem_records``, which names its file."""
        return tuple(map(str, self.problem_records))

    @property
    def has_objects(self) -> bool:
        """Whether there is at least one object that is not difficult."""
        return not all(record.truth.difficult.all() for record in self.records)

    @property
    def has_masks(self) -> bool:
        """Whether every record has masks, and there is at least one object."""
        all_have_masks = all(record.masks is not None for record in self.records)
        return all_have_masks and any(len(record.truth.labels) for record in self.records)

    def with_classes(self, classes: Sequence[str]) -> "Dataset":
        """Return a copy whose labels index ``classes``, a superset of the current classes."""
        new_labels = np.array([classes.index(name) for name in self.classes], np.int32)
        records = tuple(
            replace(record, truth=record.truth._replace(labels=new_labels[record.truth.labels]))
            for record in self.records
        )
        return replace(self, classes=tuple(classes), records=records)


@dataclass(frozen=True, eq=False)
class ClassificationSet:
    """Images with one label each, for pre-training."""

    name: str
    """Identifies the source in messages."""
    classes: tuple[str, ...]
    """The class names. A label is an index into them."""
    size: int
    """The number of images."""
    digest: str
    """A hash of the content."""
    load: Callable[[int], tuple[np.ndarray, int]] = field(repr=False)
    """Returns the uint8 pixels ``[H, W, 3]`` and the label at an index. Thread-safe."""
