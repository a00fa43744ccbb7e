"""The locations of VOC annotations, images and split lists, in the devkit and in tools' exports."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from rcnn_jax.data.files import (
    MAX_LIST_BYTES,
    list_files,
    list_path_tails,
    normalize_unicode,
    read_lines,
)
from rcnn_jax.data.images import IMAGE_DIRECTORY_NAMES, IMAGE_SUFFIXES, list_images
from rcnn_jax.data.problems import Origin, Problem, UnlabelledSplitError, make_problem
from rcnn_jax.data.split_roles import get_split_role
from rcnn_jax.errors import InputError, make_unknown_split_error

VOC_CLASSES = (
    "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow",
    "diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train",
    "tvmonitor",
)  # fmt: skip
"""The twenty class names of PASCAL VOC, in label order."""

_SUFFIXES = IMAGE_SUFFIXES | {".xml"}


class Layout(NamedTuple):
    """The directories of a VOC data set."""

    root: Path  # may contain ImageSets/ and SegmentationObject/
    annotations: Path
    images: Path

    @property
    def is_cvat_export(self) -> bool:
        """Whether the root has the label map that CVAT writes."""
        return (self.root / "labelmap.txt").is_file()


def find_layout(directory: Path, image_directory: Path | None) -> Layout:
    """Find the XML files, and the images in the same or a sibling directory unless given."""
    annotations = _find_annotation_directory(directory)
    parent = Path(os.path.normpath(annotations / os.pardir))
    if image_directory is None:
        siblings = filter(Path.is_dir, (parent / name for name in IMAGE_DIRECTORY_NAMES))
        has_images = annotations.name != "Annotations" and list_images(annotations)
        image_directory = annotations if has_images else next(siblings, None)
    if image_directory is None:
        # In a devkit tree, any other images are masks.
        images = [] if annotations.name == "Annotations" else list_images(directory)
        parents = [path.parent for path in images]
        image_directory = Path(os.path.commonpath(parents or [annotations]))
    root = parent if annotations.name == "Annotations" else directory
    return Layout(root, annotations, image_directory)


def find_split_layout(
    directory: Path, split: str | None, image_directory: Path | None
) -> tuple[Layout, bool]:
    """Return the layout that contains ``split``, and whether a list file selects its images."""
    if split and (directory / split).is_dir() and not _get_list_path(directory, split).exists():
        return find_layout(directory / split, image_directory), False
    layout = find_layout(directory, image_directory)
    root, annotations, images = layout
    if split and (annotations / split).is_dir() and not _get_list_path(root, split).exists():
        images = images / split if (images / split).is_dir() else images
        return Layout(root, annotations / split, images), False
    return layout, bool(split)


def _find_annotation_directory(directory: Path) -> Path:
    for pattern in ("Annotations", "*/Annotations", "VOCdevkit/*/Annotations"):
        candidates = sorted(filter(Path.is_dir, directory.glob(pattern)))
        if len(candidates) == 1:
            return candidates[0]
        if candidates:
            names = " or ".join(str(path.parent) for path in candidates)
            raise InputError(f"{directory}: contains several data sets; pass {names}")
    if files := list_files(directory, {".xml"}):
        return Path(os.path.commonpath([path.parent for path in files]))
    raise InputError(f"{directory}: not a VOC directory; it contains no .xml files")


def _get_list_path(root: Path, split: str) -> Path:
    """Return ``ImageSets/Main/val.txt`` for ``val``. ``Segmentation/val`` replaces ``Main``."""
    return root / "ImageSets" / ("" if "/" in split else "Main") / f"{split}.txt"


def list_voc_splits(directory: Path) -> list[str]:
    """Return the lists in ``ImageSets``, or else the subdirectories that contain XML files."""
    if splits := list_split_directories(directory):
        return splits
    layout = find_layout(directory, directory)
    tasks = ("Main",) if layout.is_cvat_export else ("Main", "Segmentation")
    files = (path for task in tasks for path in layout.root.glob(f"ImageSets/{task}/[!.]*.txt"))
    names = {f"{path.parent.name}/{path.stem}" for path in files if _is_split_list(path)}
    if names:
        return sorted({name.removeprefix("Main/") for name in names})
    subdirectories = layout.annotations.glob("[!.]*/")
    return sorted(path.name for path in subdirectories if list_files(path, {".xml"}))


def list_split_directories(directory: Path) -> list[str]:
    """Return the subdirectories with XML files, if all have images and no lists, as Roboflow's."""
    suffixes = defaultdict(set)
    for path in [] if (directory / "ImageSets").is_dir() else list_files(directory, _SUFFIXES):
        suffixes[path.relative_to(directory).parts[0]].add(path.suffix.lower())
    names = [name for name in suffixes if ".xml" in suffixes[name]]
    has_lists = any(directory.glob("*/ImageSets")) or any(directory.glob("VOCdevkit/*/ImageSets"))
    return [] if has_lists or any(len(suffixes[name]) == 1 for name in names) else names


def _is_split_list(path: Path) -> bool:
    """Exclude the per-class lists of ids and flags that the devkit, CVAT and VoTT also write."""
    with path.open("rb") as file:
        header = file.read(4096).strip()
    if not (id_and_flag := re.match(rb"(.*\S) +(-1|0|1)\s*(\n|$)", header)):
        return bool(header)
    # An id may end in a number too, as "img 1" does.
    is_image_name = Path(os.fsdecode(id_and_flag[1])).suffix.lower() in IMAGE_SUFFIXES
    return not ("_" in path.stem or is_image_name or get_split_role(path.stem) is None)


def read_split_list(
    layout: Layout, split: str, known_ids: Collection[str], file_kind: str = "XML"
) -> tuple[list[str], list[Problem]]:
    """Return the ``known_ids`` in a split's list, and problems, with an error for any other id.

    Raises:
        UnlabelledSplitError: if the list contains none of the ``known_ids``.
    """
    path = _get_list_path(layout.root, split)
    if not path.is_file():
        raise make_unknown_split_error(layout.root, split, list_voc_splits(layout.root))
    lines = enumerate(map(normalize_unicode, read_lines(path, limit=MAX_LIST_BYTES)), start=1)
    ids = {line_number: _parse_id(line, known_ids) for line_number, line in lines if line}
    if not ids:
        raise InputError(f"{path}: lists no images")
    values = {"file_kind": file_kind, "directory": layout.annotations}
    errors = [
        make_problem("unknown_id", Origin(str(path), f"line {line_number}"), id=id, **values)
        for line_number, id in ids.items()
        if id not in known_ids
    ]
    counts = Counter(id for id in ids.values() if id in known_ids)
    if not counts:
        message = f"{errors[0]}. None of its {len(ids)} lines has an {file_kind} file"
        raise UnlabelledSplitError(message)
    repeats = [
        make_problem("image_repeated", path, image=id, count=count)
        for id, count in counts.items()
        if count > 1
    ]
    return list(counts), repeats + errors


def _parse_id(line: str, known_ids: Collection[str]) -> str:
    """Return the id of a line, which is an id or the path of an image or annotation."""
    path = PureWindowsPath(line)  # accepts both kinds of slash
    if line not in known_ids and path.suffix.lower() in _SUFFIXES:
        tails = list_path_tails(line.removesuffix(path.suffix))
        return next((tail for tail in tails if tail in known_ids), line)
    return line


def get_record_id(path: Path, directory: Path) -> str:
    """Return the id of an XML, image or mask file: its path in ``directory`` without the suffix."""
    return normalize_unicode(path.relative_to(directory).with_suffix("").as_posix())
