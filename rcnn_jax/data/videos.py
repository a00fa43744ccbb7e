"""Decodes local video files with PyAV, which is imported on first use."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from rcnn_jax.data.files import list_files
from rcnn_jax.data.images import MAX_PIXELS, ExifTransform, transform_pixels
from rcnn_jax.errors import InputError

if TYPE_CHECKING:
    import av
    from av.container import InputContainer

VIDEO_SUFFIXES = frozenset({
    ".3gp", ".asf", ".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg",
    ".mts", ".ogv", ".ts", ".webm", ".wmv",
})  # fmt: skip
"""The lower-case suffixes of the files that are read as videos."""
VIDEO_VISUALIZATION_SUFFIX = ".detections.mp4"
"""The suffix of videos with detections drawn on them, which ``list_videos`` skips."""
MAX_MISSING_SECONDS = 0.5
"""A file whose data ends earlier than this before its declared duration is truncated."""

# FFmpeg selects a demuxer by content. These open no other file or URL, as playlists would.
_OPEN_OPTIONS = {
    "format_whitelist": "mov,matroska,avi,mpegts,mpeg,mpegvideo,h264,hevc,m4v,asf,flv,ogg",
    "protocol_whitelist": "file",
    "max_pixels": str(MAX_PIXELS),
    "fflags": "-genpts",  # The times that it generates for an AVI's B-frames are out of order.
}
_DEFAULT_FRAME_RATE = Fraction(25)  # FFmpeg's


class VideoFrame(NamedTuple):
    """One decoded frame."""

    frame_index: int  # among the frames that could be decoded
    timestamp: float  # in seconds from the first frame
    load: Callable[[], np.ndarray]  # converts it to upright uint8 RGB; thread-safe


class VideoInfo(NamedTuple):
    """The properties of a video stream that a copy of it keeps."""

    frame_rate: Fraction
    time_base: Fraction  # the unit of its timestamps, in seconds
    pixel_aspect_ratio: Fraction  # of an upright pixel's width to its height


def is_video(path: Path) -> bool:
    """Return whether ``path`` has the suffix of a video."""
    return path.suffix.lower() in VIDEO_SUFFIXES


def list_videos(directory: Path) -> list[Path]:
    """List the visible videos in ``directory`` recursively, sorted and without visualisations."""
    paths = list_files(directory, VIDEO_SUFFIXES)
    return [path for path in paths if not path.name.endswith(VIDEO_VISUALIZATION_SUFFIX)]


def read_frames(path: Path) -> Iterator[VideoFrame]:
    """Yield the frames of a video in presentation order.

    Raises:
        InputError: if the file is not a video. If it is truncated or partly corrupt, this is
            raised after all frames that can be decoded.
    """
    with _open_video(path) as (container, stream):
        frame_seconds, tick_seconds = float(1 / _get_frame_rate(stream)), float(stream.time_base)
        timestamp, previous_time, offset = -frame_seconds, 0.0, 0.0
        for frame_index, frame in enumerate(_decode_frames(path, container, stream)):
            if frame_index == 0:
                transform = _read_display_transform(frame)
            ticks = frame.best_effort_timestamp  # Raw streams have none.
            time = previous_time + frame_seconds if ticks is None else ticks * tick_seconds
            if frame_index == 0 or time <= previous_time:  # Concatenated recordings restart.
                offset = timestamp + frame_seconds - time
            timestamp, previous_time = time + offset, time
            load = partial(_convert_frame, path, frame, transform)
            yield VideoFrame(frame_index, round(timestamp, 6), load)


def read_video_info(path: Path) -> VideoInfo:
    """Read a video's header and its first frame, which has the rotation."""
    with _open_video(path) as (container, stream):
        ratio = _make_fraction(stream.sample_aspect_ratio) or Fraction(1)
        transform = _read_display_transform(next(_decode_frames(path, container, stream)))
        return VideoInfo(
            _get_frame_rate(stream),
            _make_fraction(stream.time_base),
            1 / ratio if transform.transpose else ratio,
        )


def estimate_frame_count(path: Path) -> int:
    """Return the frame count in a video's header, or else its packet count. Nothing is decoded."""
    with _open_video(path) as (container, stream):
        return stream.frames or sum(packet.size > 0 for packet in container.demux(stream))


@contextmanager
def convert_video_errors(path: Path, failure: str) -> Iterator[None]:
    """Re-raise FFmpeg's errors as an ``InputError`` with ``path`` and the ``failure``."""
    import av

    try:
        yield
    except av.FFmpegError as error:
        raise InputError(f"{path}: {failure} ({error.strerror})") from error


@contextmanager
def _open_video(path: Path) -> Iterator[tuple["InputContainer", "av.VideoStream"]]:
    import av

    if not path.is_file():  # Reading a pipe or a device might never end.
        raise InputError(f"{path}: {'not a regular file' if path.exists() else 'no such file'}")
    with (
        convert_video_errors(path, "is not a supported video file, or is truncated or corrupt"),
        av.open(path, "r", options=_OPEN_OPTIONS) as container,
    ):
        stream = container.streams.best("video")
        if not isinstance(stream, av.VideoStream) or not stream.cctx:
            raise InputError(f"{path}: has no video stream with a supported codec")
        if stream.cctx.width * stream.cctx.height > MAX_PIXELS:
            raise InputError(f"{path}: its frames exceed the limit of {MAX_PIXELS:,} pixels")
        stream.cctx.thread_type = "AUTO"
        yield container, stream


def _decode_frames(
    path: Path, container: "InputContainer", stream: "av.VideoStream"
) -> Iterator["av.VideoFrame"]:
    """Yield all decodable frames, at least one, and then raise if data was missing or corrupt."""
    import av

    frame_count, end_seconds, is_corrupt = 0, 0.0, False
    for packet in container.demux():  # The declared duration may be that of an audio stream.
        if (ticks := packet.pts or packet.dts) is not None:
            end_time = (ticks + (packet.duration or 0)) * float(packet.time_base)
            end_seconds = max(end_seconds, end_time)
        if packet.stream is not stream:
            continue
        try:
            frames = stream.decode(packet)
        except av.FFmpegError:  # Decoding recovers at the next key frame.
            frames, is_corrupt = [], True
        is_corrupt |= packet.is_corrupt or any(frame.is_corrupt for frame in frames)
        frame_count += len(frames)
        yield from frames
    is_declared = container.duration_estimation_method == "stream"
    duration = (container.duration or 0) / av.time_base if is_declared else 0
    if duration - end_seconds > MAX_MISSING_SECONDS + 1 / _get_frame_rate(stream):
        raise InputError(
            f"{path}: is truncated at {end_seconds:.1f} of {duration:.1f} seconds; "
            f"{frame_count} frames were decoded"
        )
    if is_corrupt or not frame_count:
        raise InputError(f"{path}: has corrupt or missing data; {frame_count} frames were decoded")


def _read_display_transform(frame: "av.VideoFrame") -> ExifTransform:
    """Return the transform of the display matrix, to the nearest multiple of 90 degrees."""
    if (side_data := frame.side_data.get("DISPLAYMATRIX")) is None:
        return ExifTransform()
    # A stored pixel (x, y) is displayed at (a x + c y, b x + d y).
    (a, b), (c, d) = np.frombuffer(bytes(side_data), np.int32).reshape(3, 3)[:2, :2].tolist()
    if abs(b) > abs(a):
        return ExifTransform(transpose=True, flip_x=c < 0, flip_y=b < 0)
    return ExifTransform(flip_x=a < 0, flip_y=d < 0)


def _convert_frame(path: Path, frame: "av.VideoFrame", transform: ExifTransform) -> np.ndarray:
    from av.video.reformatter import VideoReformatter

    with convert_video_errors(path, "a frame cannot be converted to RGB"):
        # A frame would retain its own reformatter, which is large and not thread-safe.
        rgb = VideoReformatter().reformat(frame, format="rgb24", threads=1).to_ndarray()
    return np.ascontiguousarray(transform_pixels(rgb, transform))


def _get_frame_rate(stream: "av.VideoStream") -> Fraction:
    return _make_fraction(stream.guessed_rate or stream.average_rate) or _DEFAULT_FRAME_RATE


def _make_fraction(ratio: "av.AVRational") -> Fraction:
    return Fraction(ratio.num, ratio.den) if ratio.den else Fraction(0)
