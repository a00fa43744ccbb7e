"""Expands the source of ``Model.predict`` into single images, which are decoded on demand."""

import io
import os
import reprlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple, NoReturn

import numpy as np
from PIL import Image

from rcnn_jax.data.images import list_images, make_pillow_loader, read_image
from rcnn_jax.data.pixels import convert_array_to_rgb
from rcnn_jax.data.videos import is_video, list_videos, read_frames
from rcnn_jax.errors import InputError, add_error_context

type Source = str | os.PathLike[str] | Image.Image | np.ndarray
"""The path of an image, video or directory; a Pillow image; or an array of one or more images."""


class SourceImage(NamedTuple):
    """One image or video frame of a source."""

    load: Callable[[], np.ndarray]
    """Returns upright uint8 RGB ``[H, W, 3]``, or raises ``InputError``. Thread-safe."""
    path: Path | None = None
    """The image or video file, if there is one."""
    frame_index: int | None = None
    """The zero-based index of a video frame."""
    timestamp: float | None = None
    """The presentation time of a video frame, in seconds from the first frame."""


def iterate_images(source: Source | Iterable[Source], frame_stride: int) -> Iterator[SourceImage]:
    """Iterate lazily over the images of ``source``. An unusable input's ``load`` raises its error.

    Raises:
        InputError: if ``frame_stride`` is not a positive integer.
    """
    if not isinstance(frame_stride, int | np.integer) or frame_stride < 1:
        raise InputError(f"frame_stride must be an integer >= 1; got {frame_stride!r}")
    is_one_item = isinstance(source, str | bytes | io.IOBase) or _is_pixels(source)
    if is_one_item or not isinstance(source, Iterable):
        return _expand_item(source, "source", frame_stride)
    return (
        image
        for index, item in enumerate(source)
        for image in _expand_item(item, f"source[{index}]", frame_stride)
    )


def list_media_files(path: Path) -> list[Path]:
    """Return the sorted images and videos in a directory and below it, or else ``[path]``.

    Raises:
        InputError: if a directory contains neither.
    """
    paths = sorted(list_images(path) + list_videos(path)) if path.is_dir() else [path]
    if not paths:
        raise InputError(f"{path}: the directory contains no images or videos")
    return paths


def _expand_item(item: object, name: str, frame_stride: int) -> Iterator[SourceImage]:
    """Yield the images of one item, copying pixels that the caller might overwrite meanwhile."""
    try:
        if isinstance(item, str | os.PathLike):
            for path in list_media_files(_parse_path(item, name)):
                yield from _expand_file(path, frame_stride)
        elif isinstance(item, Image.Image):
            filename = os.fsdecode(getattr(item, "filename", ""))
            load = make_pillow_loader(item, name=filename or name)
            yield SourceImage(load, Path(filename) if filename else None)
        elif _is_pixels(item):
            array = np.asarray(item)
            for pixels in array if array.ndim == 4 else [array]:
                with add_error_context(name):
                    rgb = convert_array_to_rgb(pixels)
                yield SourceImage(partial(np.asarray, rgb))
        elif isinstance(item, bytes | io.IOBase):
            raise InputError(f"{name} is an open file or its bytes; pass PIL.Image.open(file)")
        else:
            raise InputError(
                f"{name} must be a path, a Pillow image or an array; got {reprlib.repr(item)}"
            )
    except InputError as error:
        yield SourceImage(partial(_raise_input_error, str(error)))


def _expand_file(path: Path, frame_stride: int) -> Iterator[SourceImage]:
    if not is_video(path):
        yield SourceImage(partial(read_image, path), path)
        return
    try:
        for frame in read_frames(path):
            if frame.frame_index % frame_stride == 0:
                yield SourceImage(frame.load, path, frame.frame_index, frame.timestamp)
    except InputError as error:  # The other files of a directory are still expanded.
        yield SourceImage(partial(_raise_input_error, str(error)), path)


def _parse_path(item: str | os.PathLike[str], name: str) -> Path:
    if not (text := os.fspath(item)):  # Path("") is the working directory.
        raise InputError(f"{name} is an empty path")
    if "://" in text and not Path(text).exists():
        raise InputError(f"{name} is a URL, but only local files are read; download it first")
    return Path(text)


def _is_pixels(item: object) -> bool:
    """Return whether ``item`` is a numeric array of any library, as opposed to one of paths."""
    return hasattr(item, "__array__") and np.asarray(item).dtype.kind not in "OUT"


def _raise_input_error(message: str) -> NoReturn:
    raise InputError(message)
