"""Validates the destinations of output files, and writes the files atomically."""

import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, Literal

from rcnn_jax.errors import InputError

type OutputKind = Literal["detections", "COCO results", "scores", "check results", "report"]

MAX_NAME_BYTES = 255
_MAX_HEADER_BYTES = 1 << 16
_LABEL_SUFFIXES = (".txt", ".xml")  # An empty label file marks an image without objects.
_SIGNATURES: dict[OutputKind, bytes] = {
    "detections": rb'\s*\[\s*(\]\s*$|\{\s*"image": [^\n]*\s*"label": [^\n]*\s*"score": '
    rb'|\{"image_id": [^\n]*"category_name": )',
    "COCO results": rb'\s*\[\s*(\]\s*$|\{"image_id": [^{}]*"category_id": [^{}]*"score": )',
    "scores": rb'\{\s*"protocol": "\w+",\s*"map": ',
    "check results": rb'\{\s*"images": \d+,\s*"objects": \{',
    "report": rb"<!doctype html>.*?default-src 'none'; img-src data:; style-src 'unsafe-inline'",
}
"""For each kind of output, a regular expression that matches the start of its files."""


def detect_output_kinds(path: Path) -> list[OutputKind]:
    """Return the kinds of output whose signature matches the start of the file at ``path``."""
    if not path.is_file():
        return []
    with path.open("rb") as file:
        header = file.read(_MAX_HEADER_BYTES)
    return [kind for kind, signature in _SIGNATURES.items() if re.match(signature, header, re.S)]


def check_output_file(path: Path, kind: OutputKind, inputs: Iterable[Path | None] = ()) -> None:
    """Check that writing a file of this ``kind`` at ``path`` is possible and destroys no data.

    Raises:
        InputError: if ``path`` is not writable, is one of the ``inputs``, or is an existing file of
            another kind.
    """
    if path.is_dir():
        raise InputError(f"{path}: is a directory; name a file for the {kind}")
    if path.is_file():
        if any(other.is_file() and path.samefile(other) for other in filter(None, inputs)):
            raise InputError(f"{path}: is among the inputs; name another file for the {kind}")
        has_content = path.stat().st_size or path.suffix.lower() in _LABEL_SUFFIXES
        if has_content and kind not in detect_output_kinds(path):
            raise InputError(
                f"{path}: exists, and is not a file of {kind} from rcnn-jax. "
                "Name another file, or delete it first"
            )
    if len(os.fsencode(path.name)) > MAX_NAME_BYTES:
        raise InputError(f"{path}: its name is longer than {MAX_NAME_BYTES} bytes")
    if not _is_stream(path):
        check_writable_directory(path.resolve().parent)


def check_empty_directory(directory: Path) -> None:
    """Raise ``InputError`` unless ``directory`` is writable, and is new or has no visible file."""
    check_writable_directory(directory)
    if entry := next(directory.glob("[!.]*"), None):
        raise InputError(
            f"{directory}: is not empty (it contains {entry.name!r}); name a new or empty directory"
        )


def check_writable_directory(directory: Path) -> None:
    """Raise ``InputError`` unless ``directory``, or its nearest existing parent, is writable."""
    existing = next(path for path in (directory, *directory.absolute().parents) if path.exists())
    if not existing.is_dir():
        raise InputError(f"{existing}: is a file, but the output needs a directory")
    try:
        (probe := _make_temporary_path(existing)).touch(exist_ok=False)
        probe.unlink()
    except OSError as error:
        raise InputError(f"{existing}: cannot be written to ({error.strerror})") from error


@contextmanager
def write_atomically(path: str | Path, mode: Literal["w", "wb"] = "w") -> Iterator[IO[Any]]:
    """Yield a file that replaces ``path`` once it is complete, and never after an exception."""
    options: Any = {"encoding": "utf-8", "errors": "backslashreplace"} if mode == "w" else {}
    if _is_stream(Path(path)):
        with Path(path).open(mode, **options) as stream:
            yield stream
        return
    with replace_atomically(path) as temporary_path, temporary_path.open(mode, **options) as file:
        yield file


@contextmanager
def replace_atomically(path: str | Path) -> Iterator[Path]:
    """Yield a temporary path, whose file replaces ``path`` unless the block raises."""
    path = Path(path).resolve()  # so that a symbolic link is not replaced
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = _make_temporary_path(path.parent)
    try:
        yield temporary_path
        with suppress(FileNotFoundError):
            temporary_path.chmod(path.stat().st_mode)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    """Write ``value`` atomically as indented JSON. Unsupported types become strings."""
    with write_atomically(path) as file:
        file.write(json.dumps(value, indent=2, default=str) + "\n")


class JsonListWriter:
    """Streams a JSON list to ``file``, one entry per line."""

    def __init__(self, file: IO[str]) -> None:
        self._file, self._separator = file, "["

    def extend(self, entries: Iterable[Any]) -> None:
        """Write ``entries`` at the end of the list."""
        for entry in entries:
            self._file.write(self._separator + json.dumps(entry))
            self._separator = ",\n"

    def finish(self) -> None:
        """Write the closing bracket."""
        self._file.write("[]\n" if self._separator == "[" else "]\n")


@contextmanager
def stream_json_list(path: Path, report: Callable[[Path], None]) -> Iterator[JsonListWriter]:
    """Yield a writer of a JSON list at ``path``, which keeps its entries after an exception.

    Args:
        path: the destination. An existing list is replaced only by a complete one, so a partial
            list is then written to a new file beside it.
        report: is called with the path of the partial list before the exception propagates.
    """
    destination = path
    if path.is_file() and path.stat().st_size:
        name = f"{path.stem:.50}.partial-{uuid.uuid4().hex[:6]}.json"
        destination = path.resolve().with_name(name)
    failure = None
    with write_atomically(destination) as file:
        writer = JsonListWriter(file)
        try:
            yield writer
        except BaseException as error:
            failure = error
        writer.finish()
    if failure:
        report(destination)
        raise failure
    if destination != path:
        shutil.copymode(path, destination)
        destination.replace(path.resolve())


def _is_stream(path: Path) -> bool:
    """Return whether ``path`` is a pipe or a device, such as ``/dev/stdout``."""
    return path.exists() and not (path.is_file() or path.is_dir())


def _make_temporary_path(directory: Path) -> Path:
    return directory / f".rcnn-jax-{uuid.uuid4().hex}.part"
