"""The text format of KITTI's object benchmark, which NVIDIA TAO and labelling tools also use."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from rcnn_jax.data.files import MAX_LIST_BYTES, read_lines
from rcnn_jax.data.formats.label_files.entries import (
    PARSE_ERRORS,
    ImageEntry,
    make_parse_error,
    parse_name,
)
from rcnn_jax.data.formats.label_files.format import LabelFileFormat, SplitsByFile
from rcnn_jax.data.formats.label_files.shapes import parse_coordinates
from rcnn_jax.data.formats.signatures import KITTI_TEXT
from rcnn_jax.data.formats.yolo.annotations import MAX_LABEL_BYTES
from rcnn_jax.data.image_names import normalize_image_name
from rcnn_jax.data.labelled import LabelledObject, check_object_count
from rcnn_jax.data.problems import Origin, make_problem
from rcnn_jax.data.split_roles import get_split_role

_CLASS_NAME = re.compile(r"\S+(?:\s+[^\s\d+.-]\S*)*")  # It may have several words.


class KittiFormat(LabelFileFormat):
    """One text file per image, whose rows have a class, three numbers, a box and 3D fields."""

    name = "kitti"
    description = "KITTI text"
    signatures = (KITTI_TEXT,)
    has_file_per_image = True

    def parse_file(self, path: Path) -> Iterator[ImageEntry]:
        """Parse each row's class and 2D box."""
        lines = enumerate(read_lines(path, limit=MAX_LABEL_BYTES), start=1)
        rows = {f"line {line_number}": line for line_number, line in lines if line}
        check_object_count(str(path), len(rows))
        objects, problems = [], []
        for location, row in rows.items():
            try:
                class_name, box = _parse_row(row)
            except PARSE_ERRORS as error:
                raise make_parse_error(path, location, error) from error
            if class_name.lower() == "dontcare":
                problems.append(
                    make_problem("regions_ignored", Origin(str(path), location), count=1)
                )
            else:
                objects.append(LabelledObject(class_name, box, location=location))
        yield ImageEntry("", objects, problems=problems)

    def assign_splits(self, source: Path, label_files: Sequence[Path]) -> SplitsByFile:
        """Use the lists of ids in ``ImageSets`` if there are any, and otherwise the directories."""
        # The benchmark's unlabelled test images reuse the ids of its training images.
        has_test_directory = (source / "testing").is_dir()
        ids_by_split = {
            path.stem: {*map(normalize_image_name, read_lines(path, limit=MAX_LIST_BYTES))}
            for path in sorted(source.glob("ImageSets/[!.]*.txt"))
            if not (has_test_directory and get_split_role(path.stem) == "test")
        }
        splits_by_file = super().assign_splits(source, label_files)
        for path, splits in splits_by_file.items() if ids_by_split else ():
            if not splits or get_split_role(splits[0]) == "train":
                splits_by_file[path] = [
                    key
                    for key, ids in ids_by_split.items()
                    if normalize_image_name(path.stem) in ids
                ]
        return splits_by_file


def _parse_row(row: str) -> tuple[str, list[float]]:
    class_name = match[0] if (match := _CLASS_NAME.match(row)) else ""
    fields = row.removeprefix(class_name).split()
    if len(fields) not in (14, 15):
        raise ValueError(
            f"has {len(fields)} fields after the class {class_name!r:.60}; "
            "expected 14 numbers, or 15 with a score"
        )
    return parse_name(class_name, "class"), parse_coordinates(fields[3:7])
