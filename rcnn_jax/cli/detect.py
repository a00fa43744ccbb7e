"""``rcnn-jax detect``: run a model on image and video files."""

import logging
import math
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rcnn_jax.cli.detect_labels import LabelledFile, make_label_writer, make_labelled_file
from rcnn_jax.cli.detect_outputs import (
    Entry,
    check_outputs,
    get_coco_ids,
    make_relative_paths,
    make_visualization_paths,
    open_outputs,
)
from rcnn_jax.cli.model_loading import load_requested_model
from rcnn_jax.cli.options.detect import Detect
from rcnn_jax.data.videos import estimate_frame_count, is_video, read_video_info
from rcnn_jax.errors import InputError
from rcnn_jax.model import Result
from rcnn_jax.model.selection import check_threshold
from rcnn_jax.model.sources import list_media_files
from rcnn_jax.report.files import write_visualization
from rcnn_jax.report.videos import write_video
from rcnn_jax.training.prefetch import prefetch
from rcnn_jax.training.process import prepare_process
from rcnn_jax.training.progress import track_progress
from rcnn_jax.training.signals import defer_stop_signals

logger = logging.getLogger(__name__)


class _Outputs(NamedTuple):
    """What a worker thread prepares from one result, to be written in order."""

    path: Path
    timestamp: float | None
    entries: list[Entry]
    drawn_frame: np.ndarray | None = None
    labelled_file: LabelledFile | None = None
    error_message: str | None = None


def run_detect(command: Detect) -> None:
    """Detect objects in ``command.inputs``, and print, write or draw the detections.

    Raises:
        InputError: Before any inference, if an option is invalid; or after all other files are
            processed, if a file cannot be read or drawn.
    """
    prepare_process()
    _check_options(command)
    paths = _list_input_files(command.inputs)
    relative_paths = make_relative_paths(paths)
    drawn_paths = make_visualization_paths(relative_paths, command.draw) if command.draw else {}
    check_outputs(command, paths, drawn_paths)
    model = load_requested_model(command)
    threshold = model.threshold if command.threshold is None else command.threshold
    check_threshold("--threshold", threshold, has_svm_scores=model.has_svm_scores)
    is_filtered = threshold > (-math.inf if model.has_svm_scores else 0)
    coco_ids = get_coco_ids(command.annotations, paths, model.classes)
    label_writer = make_label_writer(command, model, threshold)
    detection_count = image_count = error_count = 0

    def report_error(error: InputError | str) -> None:
        nonlocal error_count
        logger.warning(f"error: {error}")
        error_count += 1

    results = model.predict(
        paths,
        threshold=threshold,
        classes=command.classes or None,
        tile=command.tile,
        frame_stride=command.frame_stride,
        on_error=report_error,
    )
    prepare = partial(_prepare_outputs, drawn_paths, relative_paths if label_writer else {})
    total = sum(_count_images(path, command.frame_stride) for path in paths)
    progress = track_progress(prefetch(prepare, results), "detect", completed_count=0, total=total)
    with ExitStack() as stack:
        write_entries = stack.enter_context(
            open_outputs(command, *coco_ids, threshold if is_filtered else None)
        )
        if label_writer:
            stack.enter_context(label_writer)
        drawn_outputs = _write_videos(progress, drawn_paths, command.frame_stride)
        stack.callback(drawn_outputs.close)  # After an error, this deletes an incomplete video.
        for outputs in drawn_outputs:
            if outputs.error_message:
                report_error(outputs.error_message)
            write_entries(outputs.entries)
            if label_writer and outputs.labelled_file:
                with defer_stop_signals():
                    label_writer.add_image(*outputs.labelled_file)
            detection_count, image_count = detection_count + len(outputs.entries), image_count + 1
    unit = "images and frames" if any(map(is_video, paths)) else "images"
    logger.info(f"{detection_count} detections in {image_count} {unit}")
    if error_count:
        raise InputError(f"{error_count} errors in reading or drawing the {len(paths)} files")


def _check_options(command: Detect) -> None:
    if command.frame_stride < 1:
        raise InputError(f"--frame-stride must be at least 1; got {command.frame_stride}")
    if command.annotations and not command.coco:
        raise InputError("--annotations supplies the ids for COCO results, so it requires --coco")
    if command.label_format and not command.labels:
        raise InputError("--label-format is the format of --labels, so it requires that option")


def _list_input_files(inputs: Sequence[Path]) -> list[Path]:
    """Expand directories, without earlier visualizations, and drop duplicates."""
    if not inputs:
        raise InputError(
            "at least one image, video or directory is required; "
            "put it before --classes, which takes all arguments after it"
        )
    return list(dict.fromkeys(file for path in inputs for file in list_media_files(path)))


def _count_images(path: Path, frame_stride: int) -> int:
    with suppress(InputError):  # An unusable video is reported when it is decoded.
        return math.ceil(estimate_frame_count(path) / frame_stride) if is_video(path) else 1
    return 0


def _prepare_outputs(
    drawn_paths: Mapping[Path, Path], label_names: Mapping[Path, Path], result: Result
) -> _Outputs:
    """Encode and draw ``result``. A drawn image is written here, since its order is irrelevant."""
    path = result.path
    assert path
    outputs = _Outputs(path, result.timestamp, result.to_records())
    try:
        if label_names:
            outputs = outputs._replace(labelled_file=make_labelled_file(result, label_names[path]))
        if drawn_paths and is_video(path):
            outputs = outputs._replace(drawn_frame=result.draw())
        elif drawn_paths:
            write_visualization(drawn_paths[path], result.draw())
    except InputError as error:
        return outputs._replace(error_message=str(error))
    except OSError as error:
        return outputs._replace(error_message=f"{drawn_paths[path]}: {error.strerror}")
    return outputs


def _write_videos(
    all_outputs: Iterable[_Outputs], drawn_paths: Mapping[Path, Path], frame_stride: int
) -> Generator[_Outputs, None, None]:
    """Yield ``all_outputs``, and write the drawn frames of each video to one file."""
    for path, file_outputs in groupby(all_outputs, lambda outputs: outputs.path):
        if not (drawn_paths and is_video(path)):
            yield from file_outputs
            continue
        info = read_video_info(path)
        info = info._replace(frame_rate=info.frame_rate / frame_stride)
        with write_video(drawn_paths[path], info) as write_frame:
            for outputs in file_outputs:
                if outputs.drawn_frame is not None and outputs.timestamp is not None:
                    write_frame(outputs.drawn_frame, outputs.timestamp)
                yield outputs
