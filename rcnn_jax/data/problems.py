"""Data problems as structured records. Messages are formatted from them, and never parsed."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from rcnn_jax.errors import InputError

type Severity = Literal["error", "warning", "info"]
"""An ``error`` makes the data unusable; a ``warning`` is a change to it; an ``info`` is neither."""

_OBJECT = "{object} ({name} at {box})"
_MESSAGE_TEMPLATES: dict[Severity, dict[str, str]] = {
    "error": {
        "unusable_file": "{message}",
        "unknown_id": "{id!r:.200} has no {file_kind} in {directory}; "
        "a line must contain one id and nothing else",
        "missing_image": "lists {image}, which does not exist",
        "no_objects": "has no objects to learn from or to score",
    },
    "warning": {
        "box_empty": f"{_OBJECT} has a width or height <= 0: dropped",
        "box_outside": f"{_OBJECT} is outside the {{width}} x {{height}} image: dropped",
        "box_clipped": f"{_OBJECT} crosses the edge of the {{width}} x {{height}} image: clipped",
        "box_duplicate": f"{_OBJECT} duplicates an earlier object: dropped",
        "box_rotated": "{count} boxes are rotated: read as the boxes that enclose them",
        "mask_missing": f"{_OBJECT} has no usable mask: using its box as the mask",
        "mask_without_object": "has the index {number}, but its XML has no such object: skipped",
        "mask_outside_box": "the mask of object {number} is mostly outside its box: skipped",
        "masks_too_few": "only {count} of the {total} objects have masks: read as boxes",
        "masks_unlinked": "CVAT's masks cannot be matched to the XML's boxes: skipped. "
        "Export as COCO to keep them",
        "size_mismatch": "the stated size is {claimed}: using the image's {width} x {height}",
        "image_skipped": "{message}: skipped",
        "image_truncated": "{image} lacks the last bytes of a JPEG: decoded anyway",
        "exif_damaged": "the EXIF data of {image} is corrupt: read without rotation",
        "image_repeated": "lists {image} {count} times: read once",
        "images_merged": "lists {count} images once for each of their annotations: merged, "
        "without {duplicate_count} repeated objects",
        "images_unannotated": "{count} images have no annotation file, such as {example}: skipped",
        "images_outside_splits": "{count} images are in no split, such as {example}: skipped",
        "images_unlabelled": "{count} of the {total} images, such as {example}, "
        "have no label file: {action}",
        "images_without_objects": "{count} of the {total} images, such as {example}, "
        "have no objects: {action}",
        "labels_ignored": "has labels as {format}, which are not read, because the source also has "
        "{selected_format}. The prefix {prefix}: selects them",
        "model_labelled": "a model wrote these labels, so a score on them measures agreement with "
        "that model, not accuracy. Once they are corrected, remove the text {mark!r}",
        "split_ambiguous": "{message}",
        "images_relabelled": "{count} images, such as {example}, have other labels in "
        "{other_file}: read from this file only",
        "shapes_skipped": "{count} shapes, such as this {shape}, have no area: skipped",
        "regions_ignored": "{count} regions, such as this one, are DontCare: used as background",
        "annotations_orphaned": "{count} annotations have no listed image, such as {example}: "
        "skipped",
        "label_orphaned": "no image has the same stem: skipped",
        "columns_ignored": "{count} files have extra columns (a confidence, a track id or "
        "keypoints): ignored",
        "class_repeated": "{count} categories are named {name!r}: read as one",
        "classes_unlisted": "skipped the objects of {count} unlisted classes, such as {example}",
        "split_missing": "{split} is {path}, which does not exist: skipped",
        "splits_missing": "none of its split paths exists: using the subdirectories as splits",
        "split_unlabelled": "contains no labelled images: skipped",
        "split_unusable": "{message}",
        "splits_overlap": "{count} images of {split} are also in {other_split}, or have a copy "
        "there, such as {example}",
        "tiles_capped": "its {total:,} tiles exceed the limit: {count:,} are kept",
    },
    "info": {
        "exif_rotation": "{image} has an EXIF orientation; the boxes are {action}",
        "image_name_mismatch": "{count} of its images have another case or suffix on disk: "
        "{found} is read for {example}",
        "crowds_painted": "CVAT marks its {count} brush masks as crowds: read as objects",
        "masks_disconnected": "{count} objects, such as this one, consist of separate regions: "
        "each value is read as one object, not as a class",
        "masks_binary": "{count} masks, such as this one, have several regions of the only "
        "foreground value: each region is read as one object",
        "masks_background": "the value {value} covers the border of most masks: read as background",
        "class_attribute": "{count} regions have several attributes: {name!r} is read as the class",
        "classes_similar": "{names} have similar names: kept as separate classes",
        "classes_without_objects": "these classes have no non-difficult objects: {names}",
        "classes_external": "its classes are taken from {path}",
        "classes_unnamed": "has no class names: using the class indices. To name the classes, "
        "add a classes.txt with one name per line, or 'names:' in data.yaml",
    },
}
_SEVERITIES = {kind: severity for severity, kinds in _MESSAGE_TEMPLATES.items() for kind in kinds}


class Origin(NamedTuple):
    """A file, and optionally a location in it."""

    file: str
    location: str = ""  # such as "line 3" or "image a.jpg"

    def __str__(self) -> str:
        separator = ", " if self.location.startswith("line ") else ": "
        return separator.join(filter(None, self))


@dataclass(frozen=True)
class Problem:
    """An error in a data set, a correction that was made to it, or a notice about it."""

    kind: str
    """A stable identifier, such as ``box_clipped``. Match on this, and not on the message."""
    file: str
    """The file, directory or data set that has the problem."""
    values: Mapping[str, Any]
    """The details as JSON values. The key ``location``, if present, is a position in the file."""

    @property
    def severity(self) -> Severity:
        """``error``: the data is unusable. ``warning``: it was changed. ``info``: neither."""
        return _SEVERITIES[self.kind]

    def as_json(self) -> dict[str, Any]:
        """Return ``kind``, ``file``, ``values`` and ``severity`` as a JSON object."""
        fields = {"kind": self.kind, "file": self.file, "values": dict(self.values)}
        return fields | {"severity": self.severity}

    def __hash__(self) -> int:
        return hash((self.kind, self.file, *map(repr, self.values.values())))

    def __str__(self) -> str:
        values = {name: _format_value(value) for name, value in self.values.items()}
        text = _MESSAGE_TEMPLATES[self.severity][self.kind].format_map(values)
        origin = Origin(self.file, self.values.get("location", ""))
        return text if "message" in values else f"{origin}: {text}"  # A message includes its file.


def make_problem(kind: str, origin: Origin | Path | str, **values: Any) -> Problem:
    """Build a problem from the ``values`` that the message template of ``kind`` uses."""
    file, location = origin if isinstance(origin, Origin) else (str(origin), "")
    values = {key: str(item) if isinstance(item, Path) else item for key, item in values.items()}
    return Problem(kind, file, values | ({"location": location} if location else {}))


def _format_value(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    return ", ".join(f"{item:g}" if isinstance(item, float) else item for item in value)


class DataError(InputError):
    """An ``InputError`` whose attribute ``problems`` has one ``Problem`` per unusable file."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        # Many images may share one unusable file.
        self.problems = tuple({str(problem): problem for problem in problems}.values())
        heading = [f"{len(self.problems)} files cannot be used:"] * (len(self.problems) > 1)
        super().__init__("\n  ".join([*heading, *map(str, self.problems)]))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.problems,)


class UnlabelledSplitError(InputError):
    """A split's list contains no annotated image, as when a challenge withholds the labels."""


def raise_if_errors(problems: Iterable[Problem]) -> None:
    """Raise ``DataError`` with the ``problems`` of severity ``error``, if there are any."""
    if errors := [problem for problem in problems if problem.severity == "error"]:
        raise DataError(errors)


def get_error_problems(error: InputError, file: Path | str) -> tuple[Problem, ...]:
    """Return the problems of a ``DataError``, or any other error as one problem of ``file``."""
    if isinstance(error, DataError):
        return error.problems
    return (make_problem("unusable_file", file, message=str(error)),)
