"""The ILSVRC2013 detection set, with its archives extracted into one directory."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import compress, islice
from pathlib import Path

import numpy as np

from rcnn_jax.data.dataset_builder import build_dataset
from rcnn_jax.data.files import MAX_LIST_BYTES, read_in_parallel, read_lines
from rcnn_jax.data.formats.base import DataFormat, ReadOptions
from rcnn_jax.data.formats.matching import FormatMatch, MatchStrength, SourceFiles
from rcnn_jax.data.formats.voc.annotations import read_annotation
from rcnn_jax.data.labelled import LabelledImage, LabelledObject, read_labelled_image
from rcnn_jax.data.problems import Origin, Problem, make_problem
from rcnn_jax.data.records import Dataset
from rcnn_jax.errors import InputError, make_unknown_split_error
from rcnn_jax.proposals.files import read_mat

_DEVKIT = "ILSVRC2013_devkit"
_SPLITS = ("val", "val1", "val2", "test", "train1000")
_CLASS_COUNT = 200  # The devkit's later synsets are subcategories.
_BALANCING_PASS_COUNT = 5


class IlsvrcFormat(DataFormat):
    """The devkit, images and boxes of ILSVRC2013."""

    name = "ilsvrc"
    protocol = "ilsvrc"
    default_split = "val"

    def match(self, files: SourceFiles) -> FormatMatch | None:
        """Recognise the directory of the devkit."""
        devkit = files.path / _DEVKIT
        return FormatMatch(MatchStrength.EXCLUSIVE, devkit) if devkit.is_dir() else None

    def list_splits(self, path: Path) -> Sequence[str]:
        """Return the splits. Any ``trainN`` is valid too: at most N boxes per class."""
        return _SPLITS

    def get_image_root(self, path: Path) -> Path | None:
        """Return None, because R-CNN trains on val1, which is in the validation directory."""
        return None

    def read_split(self, path: Path, split: str | None, options: ReadOptions) -> Dataset:
        """Read one split, without the blacklisted images."""
        if split is None or (split not in _SPLITS and not re.fullmatch(r"train[1-9]\d*", split)):
            raise make_unknown_split_error(path, split, _SPLITS)
        subset = "test" if split == "test" else "train" if split.startswith("train") else "val"
        labels = _LabelReader(path / f"ILSVRC2013_DET_bbox_{subset}", _read_class_names(path))
        if subset != "test" and not labels.directory.is_dir():
            raise InputError(f"{labels.directory}: no such directory; extract its tar in {path}")
        if subset == "train":
            selected_rows = _sample_training_objects(path, labels, int(split.removeprefix("train")))
            ids = list(selected_rows)
        else:
            selected_rows, ids = {}, _list_image_ids(path, labels, split)
        if not ids:
            raise InputError(f"{path}: split {split!r} has no images")
        image_directory = options.image_directory or path / f"ILSVRC2013_DET_{subset}"

        def read_image(id: str) -> LabelledImage:
            size, objects = (None, []) if subset == "test" else labels.read_objects(id)
            if selected_rows:
                objects = [objects[row] for row in sorted(selected_rows[id])]
            image = read_labelled_image(
                id,
                Origin(str(labels.get_path(id))),
                image_directory / f"{id}.JPEG",
                objects,
                size=size,
                ignores_exif=True,
                decode=options.decode_images,
            )
            return image._replace(is_one_based=True)

        problems: list[Problem] = []
        images = read_in_parallel(
            read_image,
            ids,
            problems=problems,
            get_file=labels.get_path,
            skip_unreadable=options.skip_unreadable,
        )
        classes = options.classes or [*labels.class_names.values()]
        name = f"ILSVRC2013 {split}"
        dataset = build_dataset(name, images, classes=classes, protocol=self.protocol)
        numbers = {} if subset == "train" else _read_image_numbers(path, subset)
        records = [replace(record, number=numbers.get(record.id)) for record in dataset.records]
        problems += () if subset == "test" else dataset.problem_records
        if unlisted := sorted(labels.unlisted_synsets):
            values = {"count": len(unlisted), "example": unlisted[0]}
            problems.append(make_problem("classes_unlisted", labels.directory, **values))
        return replace(dataset, records=tuple(records), problem_records=tuple(problems))


@dataclass(frozen=True)
class _LabelReader:
    """Reads a directory of XML files, which identify classes by WordNet synset ids."""

    directory: Path
    class_names: dict[str, str]  # by synset id
    unlisted_synsets: set[str] = field(default_factory=set)  # read so far, and not classes

    def get_path(self, id: str) -> Path:
        return self.directory / f"{id}.xml"

    def read_objects(self, id: str) -> tuple[tuple[int, int] | None, list[LabelledObject]]:
        """Return the image size and the objects, with zero-based pixel indices made one-based."""
        _, size, objects, *_ = read_annotation(self.get_path(id))
        synsets = {labelled.class_name for labelled in objects}
        self.unlisted_synsets.update(synsets - self.class_names.keys())
        return size, [
            labelled._replace(class_name=class_name, box=tuple(np.add(labelled.box, 1)))
            for labelled in objects
            if (class_name := self.class_names.get(labelled.class_name)) is not None
        ]

    def read_object_classes(self, id: str) -> list[str]:
        return [labelled.class_name for labelled in self.read_objects(id)[1]]


def _list_image_ids(root: Path, labels: _LabelReader, split: str) -> list[str]:
    if split == "test":
        return list(_read_image_numbers(root, split))
    blacklist = _read_blacklist(root)
    val_numbers = _read_image_numbers(root, "val")
    ids = [id for id, number in val_numbers.items() if number not in blacklist]
    if split == "val":
        return ids
    # If only one half has a list, the other half is its complement.
    for half in sorted(("val1", "val2"), key=split.__ne__):
        if (path := _get_list_path(root, half)).exists():
            half_ids = _read_image_numbers(root, half).keys()
            if unknown := sorted(half_ids - val_numbers.keys()):
                raise InputError(
                    f"{path}: {len(unknown)} ids are not in val.txt, such as {unknown[0]!r}"
                )
            return [id for id in ids if (id in half_ids) == (half == split)]
    is_val1 = select_balanced_half(read_in_parallel(labels.read_object_classes, ids))
    return list(compress(ids, is_val1 == (split == "val1")))


def _sample_training_objects(
    root: Path, labels: _LabelReader, max_per_class: int
) -> dict[str, set[int]]:
    """Return the indices of the selected objects by image id."""
    selected_rows: dict[str, set[int]] = {}
    for class_number, class_name in enumerate(labels.class_names.values(), start=1):
        objects = (
            (id, row)
            for id in _list_positive_images(root, class_number)
            for row, object_class in enumerate(labels.read_object_classes(id))
            if object_class == class_name
        )
        for id, row in islice(objects, max_per_class):
            selected_rows.setdefault(id, set()).add(row)
    return selected_rows


def _read_class_names(root: Path) -> dict[str, str]:
    """Return the class names by synset id, in the devkit's order."""
    path = root / _DEVKIT / "data/meta_det.mat"
    synsets = read_mat(path, "synsets").get("synsets", np.zeros(0)).ravel()
    if not {"WNID", "name"} <= set(synsets.dtype.names or ()):
        raise InputError(f"{path}: has no variable 'synsets' with the fields WNID and name")
    return {str(row["WNID"].item()): str(row["name"].item()) for row in synsets[:_CLASS_COUNT]}


def _read_image_numbers(root: Path, split: str) -> dict[str, int]:
    """Return, by image id, the numbers that result files and the blacklist use."""
    path = _get_list_path(root, split)
    rows = [line.split() for line in read_lines(path, limit=MAX_LIST_BYTES) if line]
    return {
        fields[0]: _parse_image_number(path, fields[1]) if fields[1:] else row_number
        for row_number, fields in enumerate(rows, 1)
    }


def select_balanced_half(labels: Sequence[Sequence[str]]) -> np.ndarray:
    """Split images deterministically into two halves with similar object counts per class.

    Args:
        labels: for each image, the class name of each object.

    Returns:
        bool ``[len(labels)]``, true for the images of the first half.
    """
    object_counts = Counter(name for image_labels in labels for name in image_labels)
    columns = {name: column for column, name in enumerate(object_counts)}
    image_count = len(labels)
    fractions = np.zeros((image_count, len(object_counts) + 1), np.float32)
    fractions[:, -1] = 10 / max(image_count, 1)  # This column balances the image counts.
    for row, names in zip(fractions, labels, strict=True):
        for name in names:
            row[columns[name]] += 1 / object_counts[name]
    rng = np.random.default_rng(0)
    signs, imbalance = np.zeros(image_count), np.zeros(fractions.shape[1])
    for _ in range(_BALANCING_PASS_COUNT):
        for index in rng.permutation(image_count):
            imbalance -= signs[index] * fractions[index]
            signs[index] = -1 if imbalance @ fractions[index] > 0 else 1
            imbalance += signs[index] * fractions[index]
    return signs > 0


def _list_positive_images(root: Path, class_number: int) -> list[str]:
    """Return the training images in which a class is exhaustively labelled, in a seeded order."""
    ids = _read_image_numbers(root, f"train_pos_{class_number}")
    paths = [id if "/" in id else f"{id.partition('_')[0]}/{id}" for id in ids]
    return [paths[index] for index in np.random.default_rng(class_number).permutation(len(paths))]


def _read_blacklist(root: Path) -> set[int]:
    path = root / _DEVKIT / "data/ILSVRC2013_det_validation_blacklist.txt"
    lines = filter(None, read_lines(path, limit=MAX_LIST_BYTES))
    return {_parse_image_number(path, line.split()[0]) for line in lines}


def _parse_image_number(path: Path, text: str) -> int:
    if not text.isdecimal():
        raise InputError(f"{path}: expected an image number; got {text!r:.60}")
    return int(text)


def _get_list_path(root: Path, split: str) -> Path:
    return root / _DEVKIT / "data/det_lists" / f"{split}.txt"
