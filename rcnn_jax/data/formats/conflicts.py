"""Comparison of a source's labels in the detected format with its labels in other formats.

Images are compared by their stems, because converters copy images to other directories. No label
file is parsed unless the source has a second format.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from rcnn_jax.data.files import read_bytes, read_json
from rcnn_jax.data.formats.base import DataFormat
from rcnn_jax.data.formats.builtin import BUILTIN_FORMATS
from rcnn_jax.data.formats.coco.annotations import normalize_id
from rcnn_jax.data.formats.coco.layout import find_all_coco_files, find_split_files
from rcnn_jax.data.formats.label_files.entries import PARSE_ERRORS
from rcnn_jax.data.formats.label_files.format import LabelFileFormat
from rcnn_jax.data.formats.matching import FormatMatch, MatchStrength, SourceFiles
from rcnn_jax.data.formats.model_labels import has_model_label_mark
from rcnn_jax.data.formats.signatures import NUMBER_PATTERN
from rcnn_jax.data.formats.voc.annotations import MAX_XML_BYTES
from rcnn_jax.data.formats.writing import WritableFormat
from rcnn_jax.data.image_names import normalize_image_name
from rcnn_jax.data.images import IMAGE_SUFFIXES
from rcnn_jax.data.problems import Problem, make_problem
from rcnn_jax.errors import InputError

_OBJECT_PATTERNS = {
    "voc": (".xml", rb"<bndbox>"),
    "yolo": (".txt", rb"(?m)^[ \t]*\d+(?:[ \t,;]+%s){4}" % NUMBER_PATTERN),
}
"""The suffix of a format's label files, and a regular expression that matches an object in one."""


def check_other_formats(
    files: SourceFiles, selected: DataFormat, matches: Mapping[DataFormat, FormatMatch]
) -> list[Problem]:
    """Return a warning for each other format of ``matches``, whose labels are not read.

    Raises:
        InputError: if another format has objects in an image that ``selected`` does not label, or
            in any image if ``selected`` is model-labelled.
    """
    match = matches[selected]
    if not (
        MatchStrength.DERIVED <= match.strength <= MatchStrength.LAYOUT and files.path.is_dir()
    ):
        return []
    if not (other_labels := [*_find_other_labels(files, selected, matches)]):
        return []
    own_files = _list_label_files(files, selected)
    marked_files = [files.path / "data.yaml"] if selected.name == "yolo" else own_files
    is_writable = isinstance(selected, WritableFormat)
    is_model_labelled = is_writable and any(map(has_model_label_mark, marked_files))
    mask_files = {path for other, paths in other_labels if other.name == "masks" for path in paths}
    images = (path for suffix in IMAGE_SUFFIXES for path in files.get_paths(suffix))
    stems = {normalize_image_name(path.name) for path in images if path not in mask_files}
    unlabelled_stems = stems - {
        stem for path in own_files for stem in _list_stems(selected, path, require_objects=False)
    }
    problems = []
    for other, paths in other_labels:
        is_derived = other.name == "masks"
        overrides_model = is_model_labelled and other is not selected and not is_derived
        conflicting_stems = stems if overrides_model else unlabelled_stems
        for path in paths if conflicting_stems else ():
            if stem := _find_labelled_stem(other, path, conflicting_stems):
                cause = "no labels" if stem in unlabelled_stems else "a model's labels"
                other_source = path if other.name == "coco" else files.path
                raise InputError(
                    f"{files.path}: contains labels as {selected.description} ({match.example}) "
                    f"and as {other.description} ({path}), but only one set can be read. The "
                    f"second labels the image {stem!r}, for which the first has {cause}. Select "
                    f"one with {selected.name}:{files.path} or {other.name}:{other_source}. To use "
                    "both, convert one to the other's format and remove its old label files"
                )
        if not is_derived:
            values = {"format": other.description, "selected_format": selected.description}
            problems.append(make_problem("labels_ignored", paths[0], prefix=other.name, **values))
    return problems


def _find_other_labels(
    files: SourceFiles, selected: DataFormat, matches: Mapping[DataFormat, FormatMatch]
) -> Iterator[tuple[DataFormat, Sequence[Path]]]:
    """Yield each format that has label files that ``selected`` does not read, and those files."""
    for other in BUILTIN_FORMATS:
        paths, match = [], matches.get(other)
        if other.name == "coco":
            paths = find_all_coco_files(files)
            if other is selected:  # Other files are usually captions, keypoints or subsets.
                split_files = find_split_files(files.path).values()
                paths = [p for p in paths if p not in split_files and has_model_label_mark(p)]
        elif other.name == "masks" and not isinstance(selected, LabelFileFormat):
            continue  # VOC, COCO and YOLO data sets often include semantic label maps.
        elif other is not selected and match and match.strength >= MatchStrength.DERIVED:
            paths = _list_label_files(files, other)
        if paths:
            yield other, paths


def _list_label_files(files: SourceFiles, data_format: DataFormat) -> list[Path]:
    if isinstance(data_format, LabelFileFormat):
        return data_format.find_label_files(files)
    if data_format.name == "coco":
        return [*find_split_files(files.path).values()]
    return files.list_label_files(_OBJECT_PATTERNS[data_format.name][0])


def _find_labelled_stem(data_format: DataFormat, path: Path, stems: set[str]) -> str | None:
    """Return one of ``stems`` whose image has an object in the label file ``path``."""
    is_per_image = data_format.name in _OBJECT_PATTERNS or (
        isinstance(data_format, LabelFileFormat) and data_format.has_file_per_image
    )
    if is_per_image and stems.isdisjoint(_list_stems(data_format, path, require_objects=False)):
        return None
    return min(
        stems.intersection(_list_stems(data_format, path, require_objects=True)), default=None
    )


def _list_stems(data_format: DataFormat, path: Path, *, require_objects: bool) -> Collection[str]:
    """Return the normalised stems of the images of a label file, or none if it is unusable."""
    with suppress(InputError, *PARSE_ERRORS):
        if isinstance(data_format, LabelFileFormat):
            names = data_format.list_image_names(path, require_objects=require_objects)
        elif data_format.name == "coco":
            names = _list_coco_image_names(path, require_objects)
        else:
            _, pattern = _OBJECT_PATTERNS[data_format.name]
            if require_objects and not re.search(pattern, read_bytes(path, limit=MAX_XML_BYTES)):
                return ()
            names = [path.stem]
        return [normalize_image_name(re.split(r"[/\\]", name)[-1].strip()) for name in names]
    return ()


def _list_coco_image_names(path: Path, require_objects: bool) -> list[str]:
    content = read_json(path)
    labelled_ids = {
        normalize_id(entry.get("image_id")) for entry in content.get("annotations") or ()
    }
    return [
        str(image.get("file_name"))
        for image in content["images"]
        if not require_objects or normalize_id(image.get("id")) in labelled_ids
    ]
