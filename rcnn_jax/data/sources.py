"""The functions that open a source, in whichever format it has."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rcnn_jax.data.class_directories import read_class_directories
from rcnn_jax.data.formats.base import DataFormat, ReadOptions
from rcnn_jax.data.formats.detection import DataSource, parse_source, resolve_source
from rcnn_jax.data.records import ClassificationSet, Dataset
from rcnn_jax.errors import InputError

_SLICE = re.compile(r"(.*)\[(\d*):(\d*)\]")
_SPLIT_SYNONYMS = {"val": "valid", "valid": "val"}  # Roboflow uses both for the same split.


def open_dataset(
    source: str | Path,
    split: str | None = None,
    *,
    classes: Sequence[str] | None = None,
    images: bool = True,
    image_folder: str | Path | None = None,
    tfds_dir: Path | None = None,
    archives: Path | None = None,
    skip_unreadable: bool = False,
    data_format: DataFormat | None = None,
) -> Dataset:
    """Open one split of a detection data set, and validate every image and box in it.

    Args:
        source: a directory in VOC, COCO, YOLO, ILSVRC2013, LabelMe, CVAT, VIA, TensorFlow CSV,
            KITTI or Hugging Face format, or with PNG instance masks; one annotation file; a YOLO
            ``data.yaml``; ``tfds:voc/2007``, ``tfds:voc/2012`` or ``demo``. A prefix such as
            ``voc:`` or ``labelme:`` selects a format in a directory that contains several.
        split: such as ``trainval`` or ``Segmentation/val``. None opens all annotated images, or
            the format's default split. A slice selects records in the order of their ids:
            ``train[:1000]``, or ``[:1000]`` for all images.
        classes: the class names in label order, such as a model's. The default is VOC's twenty for
            the official VOC data, the list in a COCO or YOLO data set, or else the sorted names.
        images: if false, no image is decoded or required, which suffices for scoring results.
        image_folder: the directory of the images, if it is not the format's default.
        tfds_dir: the data directory of tfds, if it is not the default.
        archives: a directory with the official tars, to prepare tfds data without downloading.
        skip_unreadable: skip missing or undecodable images and record a problem for each, instead
            of raising.
        data_format: reads ``source``, instead of the built-in format that would be detected.

    Raises:
        InputError: naming every unusable file, or the class names that ``classes`` lacks.
    """
    options = _make_options(classes, images, image_folder, tfds_dir, archives, skip_unreadable)
    resolved = resolve_source(source, data_format)
    dataset = _read_slice(resolved, split, resolved.data_format.read_split, options)
    return replace(dataset, problem_records=(*resolved.problems, *dataset.problem_records))


def open_unlabelled(
    source: str | Path,
    split: str,
    classes: Sequence[str],
    *,
    data_format: DataFormat | None = None,
    **options: Any,
) -> Dataset:
    """Open a test split whose annotations may be withheld. See ``open_dataset`` for arguments."""
    resolved = resolve_source(source, data_format)
    read_split = resolved.data_format.read_unlabelled_split
    return _read_slice(resolved, split, read_split, _make_options(classes, **options))


def open_classification_set(
    source: str | Path, *, tfds_dir: Path | None = None, archives: Path | None = None
) -> ClassificationSet:
    """Open images with one label each, for pre-training.

    Args:
        source: a directory with one subdirectory per class, ``tfds:imagenet2012`` or ``demo``.
        tfds_dir: the data directory of tfds, if it is not the default.
        archives: a directory with the official tars, from which tfds prepares its data.
    """
    data_format, path = parse_source(source)
    if data_format is None:
        return read_class_directories(path)
    options = ReadOptions(tfds_dir=tfds_dir, archives=archives)
    return data_format.read_classification_set(path, options)


def list_splits(source: str | Path, *, data_format: DataFormat | None = None) -> tuple[str, ...]:
    """Return the split names that ``open_dataset`` accepts for ``source``. No image is read."""
    return resolve_source(source, data_format).list_splits()


def list_covering_splits(
    source: str | Path, *, data_format: DataFormat | None = None
) -> tuple[str | None, ...]:
    """Return splits that together contain every image: ``(None,)`` if one read covers all."""
    return resolve_source(source, data_format).list_covering_splits()


def is_local_source(source: str | Path) -> bool:
    """Return whether ``source`` is a file or directory, as opposed to generated or tfds data."""
    data_format, _ = parse_source(source)
    return data_format is None or data_format.is_local


def _make_options(
    classes: Sequence[str] | None,
    images: bool = True,
    image_folder: str | Path | None = None,
    tfds_dir: Path | None = None,
    archives: Path | None = None,
    skip_unreadable: bool = False,
) -> ReadOptions:
    image_directory = None if image_folder is None else Path(image_folder).expanduser()
    return ReadOptions(classes, images, image_directory, skip_unreadable, tfds_dir, archives)


def _read_slice(
    source: DataSource,
    split: str | None,
    read_split: Callable[[Path, str | None, ReadOptions], Dataset],
    options: ReadOptions,
) -> Dataset:
    """Resolve the name of ``split``, read it, and apply the slice that it may end in."""
    if split and (match := _SLICE.fullmatch(split)):
        name, *bounds = match.groups()
        dataset = _read_slice(source, name, read_split, options)
        records = dataset.records[slice(*(int(bound) if bound else None for bound in bounds))]
        if not records:
            raise InputError(
                f"{source.text}: the slice {split} is empty; "
                f"{name or 'the data set'} has {len(dataset.records)} images"
            )
        return replace(dataset, name=dataset.name + split.removeprefix(name), records=records)
    if split in _SPLIT_SYNONYMS and split not in (splits := source.list_splits()):
        split = _SPLIT_SYNONYMS[split] if _SPLIT_SYNONYMS[split] in splits else split
    return read_split(source.path, split or source.data_format.default_split, options)
