"""The outputs of ``rcnn-jax detect``: their paths, COCO ids and writers."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from rcnn_jax.cli.options.detect import Detect
from rcnn_jax.data import IMAGE_SUFFIXES, open_dataset
from rcnn_jax.data.records import CocoId
from rcnn_jax.data.videos import VIDEO_SUFFIXES, is_video
from rcnn_jax.errors import InputError, add_error_context
from rcnn_jax.evaluation.coco_results import get_category_ids, get_image_id, make_coco_result
from rcnn_jax.evaluation.files import THRESHOLD_KEY
from rcnn_jax.evaluation.image_paths import match_image_paths
from rcnn_jax.report.files import make_visualization_name
from rcnn_jax.training.signals import defer_stop_signals
from rcnn_jax.utils.outputs import (
    JsonListWriter,
    check_empty_directory,
    check_output_file,
    check_writable_directory,
    stream_json_list,
)

logger = logging.getLogger(__name__)

type Entry = dict[str, Any]
"""One detection, as ``--json`` stores it."""
type IdsByName = dict[str, CocoId]

MAX_LISTED_NAMES = 5
FRAME_KEYS = ("frame_index", "timestamp")


def make_relative_paths(paths: Sequence[Path]) -> dict[Path, Path]:
    """Map each input to its path in the deepest directory that contains all of them."""
    absolute_paths = {path: Path(os.path.normpath(path.absolute())) for path in paths}
    root = os.path.commonpath([path.parent for path in absolute_paths.values()])
    return {path: absolute.relative_to(root) for path, absolute in absolute_paths.items()}


def make_visualization_paths(
    relative_paths: Mapping[Path, Path], output_directory: Path
) -> dict[Path, Path]:
    """Map each input to a unique output path, which keeps its subdirectories and its suffix."""
    return {
        path: output_directory
        / relative.parent
        / make_visualization_name(relative.name, is_video=is_video(path))
        for path, relative in relative_paths.items()
    }


def check_outputs(
    command: Detect, paths: Sequence[Path], visualization_paths: Mapping[Path, Path]
) -> None:
    """Raise ``InputError`` unless all outputs are writable, distinct and overwrite no input."""
    output_files = [path for path in (command.json, command.coco) if path]
    output_paths = [path.resolve() for path in (*output_files, command.draw) if path]
    if len(set(output_paths)) < len(output_paths):
        raise InputError("--json, --coco and --draw must be different paths")
    for path in output_files:
        if path.suffix.lower() in IMAGE_SUFFIXES | VIDEO_SUFFIXES:
            raise InputError(
                f"{path}: has an image or video suffix; write the detections to a .json file"
            )
        model_path = Path(command.model) if command.model else None
        check_output_file(path, "detections", [model_path, command.annotations, *paths])
    if command.labels:
        check_empty_directory(command.labels)
        if any(path.is_relative_to(command.labels.resolve()) for path in output_paths):
            raise InputError(f"--json, --coco and --draw must be outside --labels {command.labels}")
    if command.draw:
        has_file_suffix = command.draw.suffix.lower() in IMAGE_SUFFIXES | VIDEO_SUFFIXES
        if has_file_suffix and not command.draw.is_dir():
            raise InputError(f"--draw takes a directory, not a file's name; got {command.draw}")
        input_paths = {path.resolve() for path in paths}
        for path in visualization_paths.values():
            if path.resolve() in input_paths:
                raise InputError(
                    f"{path}: --draw would overwrite this input; use another directory"
                )
        for directory in {command.draw, *(path.parent for path in visualization_paths.values())}:
            check_writable_directory(directory)


def get_coco_ids(
    annotations: Path | None, paths: Sequence[Path], classes: Sequence[str]
) -> tuple[IdsByName, IdsByName]:
    """Return the COCO ids of the images and of the classes.

    The ids come from ``annotations``, and images or classes that it lacks are omitted with a
    warning. Without ``annotations``, they count from 1. A video has no id.

    Raises:
        InputError: If ``annotations`` lacks all of the images or all of the classes.
    """
    image_names, image_paths = list(map(str, paths)), [path for path in paths if not is_video(path)]
    if annotations is None:
        return _make_sequential_ids([*map(str, image_paths)]), _make_sequential_ids(classes)
    dataset = open_dataset(annotations, images=False)
    names_by_absolute_path = {os.path.normpath(path.absolute()): str(path) for path in image_paths}
    with add_error_context(dataset.name):
        record_indices = match_image_paths(dataset, names_by_absolute_path)
    image_ids = {
        names_by_absolute_path[path]: get_image_id(dataset.records[index])
        for path, index in record_indices.items()
    }
    category_ids = get_category_ids(dataset)
    for kind, names, ids in (
        ("images", image_names, image_ids),
        ("classes", classes, category_ids),
    ):
        if missing := [name for name in names if name not in ids]:
            examples = ", ".join(missing[:MAX_LISTED_NAMES])
            examples += ", ..." if len(missing) > MAX_LISTED_NAMES else ""
            message = f"{annotations}: lacks {len(missing)} of the {len(names)} {kind} ({examples})"
            if len(missing) == len(names):
                raise InputError(message)
            logger.warning(f"{message}; they are omitted from the COCO results")
    return image_ids, category_ids


def _make_sequential_ids(names: Sequence[str]) -> IdsByName:
    return {name: number for number, name in enumerate(names, start=1)}


@contextmanager
def open_outputs(
    command: Detect, image_ids: IdsByName, category_ids: IdsByName, threshold: float | None
) -> Iterator[Callable[[list[Entry]], None]]:
    """Yield a function that streams one image's entries to ``--json`` and ``--coco``, or stdout.

    The files are opened at the first image, and are valid JSON even after an error or interruption.
    ``threshold`` is recorded in every entry, unless it is None because nothing was filtered.
    Without ``--annotations``, the COCO ids of video frames follow those in ``image_ids``.
    """
    writers: dict[str, JsonListWriter] = {}
    paths = {name: path for name, path in (("json", command.json), ("coco", command.coco)) if path}
    threshold_field = {} if threshold is None else {THRESHOLD_KEY: threshold}
    frame_ids, image_count = count(len(image_ids) + 1), 0

    def convert_to_coco(entries: list[Entry]) -> Iterator[Entry]:
        is_frame = entries and FRAME_KEYS[0] in entries[0] and not command.annotations
        frame_id = next(frame_ids) if is_frame else None
        for entry in entries:
            file_name, class_name = entry["image"], entry["label"]
            image_id = image_ids.get(file_name, frame_id)
            if image_id is not None and class_name in category_ids:
                ids = image_id, category_ids[class_name]
                result = make_coco_result(*ids, entry["box"], entry["score"], entry.get("mask"))
                result |= {"file_name": file_name, "category_name": class_name}
                yield result | {key: entry[key] for key in FRAME_KEYS if key in entry}

    def write_entries(entries: list[Entry]) -> None:
        nonlocal image_count
        rows = {"json": entries, "coco": convert_to_coco(entries)}
        with defer_stop_signals():  # A file must contain all of an image's entries, or none.
            for name, path in paths.items():
                if name not in writers:
                    writers[name] = stack.enter_context(stream_json_list(path, report_partial_file))
                writers[name].extend(row | threshold_field for row in rows[name])
            image_count += 1
        if not paths and not command.labels:
            for entry in entries:
                box = " ".join(f"{coordinate:.1f}" for coordinate in entry["box"])
                columns = entry["image"], entry["label"], f"{entry['score']:.3f}", box
                print(*columns, *(entry[key] for key in FRAME_KEYS if key in entry), sep="\t")

    def report_partial_file(path: Path) -> None:
        logger.warning(f"the detections of the first {image_count} images are saved in {path}")

    with ExitStack() as stack:
        yield write_entries
