"""Listing, finding and reading files, with errors that name the file."""

import json
import os
import re
import stat
import unicodedata
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from operator import attrgetter
from pathlib import Path, PureWindowsPath
from typing import Any, NoReturn

from rcnn_jax.data.problems import Problem, get_error_problems, make_problem, raise_if_errors
from rcnn_jax.errors import InputError

MAX_JSON_BYTES = 2**30
MAX_LIST_BYTES = 256 * 2**20
_MAX_PATH_COMPONENTS = 32
_MAX_PENDING_READS = 4096  # One future per ImageNet file would take gigabytes.


class ImageError(InputError):
    """An image file that cannot be read or decoded."""


def list_files(directory: Path, suffixes: Collection[str] | None = None) -> list[Path]:
    """List the visible files in ``directory`` recursively, sorted.

    If lower-case ``suffixes`` are given, only files that have one, in any case, are listed.
    """
    if not directory.is_dir():
        raise InputError(f"{directory}: no such directory")
    files: list[Path] = []
    for parent, children, names in os.walk(directory, onerror=_raise_walk_error, followlinks=True):
        # Subsets are often directories of symlinks. A link to an ancestor would be a cycle.
        current = Path(os.path.normpath(Path(parent).absolute()))
        ancestors = {path.resolve() for path in (current, *current.parents)}
        visible = (name for name in children if not name.startswith("."))
        children[:] = [name for name in visible if Path(parent, name).resolve() not in ancestors]
        paths = (Path(parent, name) for name in names if not name.startswith("."))
        files += (path for path in paths if suffixes is None or path.suffix.lower() in suffixes)
    return sorted(files, key=attrgetter("parts"))  # Comparing paths directly is much slower.


def _raise_walk_error(error: OSError) -> NoReturn:
    raise InputError(f"{error.filename}: {error.strerror}") from error


def list_path_tails(name: str) -> list[str]:
    """Return ``a/b/c``, ``b/c`` and ``c`` for ``/a/b/c``, a path that may be another machine's."""
    path = PureWindowsPath(name)  # accepts both kinds of slash
    parts = path.parts[bool(path.anchor) :][-_MAX_PATH_COMPONENTS:]
    return ["/".join(parts[start:]) for start in range(len(parts))]


def find_path(
    name: str, directories: Sequence[Path], *, exists: Callable[[Path], bool] = os.path.isfile
) -> Path | None:
    """Return the longest tail of the path ``name`` that exists in one of ``directories``."""
    candidates = (
        directory / unicodedata.normalize(form, tail)
        for tail in list_path_tails(name)
        for directory in directories
        for form in ("NFC", "NFD")
    )
    return next(filter(exists, candidates), None)


def read_bytes(path: Path, *, limit: int) -> bytes:
    """Read a regular file of at most ``limit`` bytes."""
    try:
        status = path.stat()
        if status.st_size > limit:
            size = f"{limit // 2**20:,} MiB" if limit >= 2**20 else f"{limit // 2**10} KiB"
            raise InputError(f"{path}: exceeds the limit of {size}")
        if stat.S_ISFIFO(status.st_mode) or stat.S_ISCHR(status.st_mode):  # These may never end.
            raise InputError(f"{path}: is a pipe or a device; expected a regular file")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error


def read_text(path: Path, *, limit: int) -> str:
    """Read a UTF-8 file of up to ``limit`` bytes."""
    try:
        return read_bytes(path, limit=limit).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8") from error


def read_lines(path: Path, *, limit: int) -> list[str]:
    """Return the stripped lines, including blank ones, of a UTF-8 file of up to ``limit`` bytes."""
    return [line.strip() for line in re.split(r"\r{0,2}\n|\r", read_text(path, limit=limit))]


def read_json(path: Path) -> Any:
    """Parse a JSON file of at most ``MAX_JSON_BYTES``, in UTF-8 or UTF-16."""
    content = read_bytes(path, limit=MAX_JSON_BYTES)
    try:
        return json.loads(content)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not JSON ({error.msg})") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: cannot be read as JSON ({error})") from error


def normalize_unicode(name: str) -> str:
    """Return the NFC form. macOS decomposes accents in file names, but not in file contents."""
    return unicodedata.normalize("NFC", name)


def read_in_parallel[Item, Result](
    read_item: Callable[[Item], Result],
    items: Sequence[Item],
    *,
    problems: list[Problem] | None = None,
    get_file: Callable[[Item], Path | str] = str,
    skip_unreadable: bool = False,
) -> list[Result]:
    """Call ``read_item`` on every item in a thread pool, and collect the errors of all items.

    Args:
        read_item: may raise ``InputError``.
        items: in the order of the results.
        problems: the problems so far. Those of each item that fails are appended.
        get_file: returns the file to name in an item's problem.
        skip_unreadable: turns an ``ImageError``, whose item then has no result, into a warning.
            The same applies to ``problems`` about listed images that do not exist.

    Raises:
        DataError: with all ``problems`` of severity ``error``.
        InputError: if every item is skipped.
    """

    def try_read_item(item: Item) -> tuple[list[Result], Sequence[Problem]]:
        try:
            return [read_item(item)], ()
        except InputError as error:
            if skip_unreadable and isinstance(error, ImageError):
                return [], [make_problem("image_skipped", get_file(item), message=str(error))]
            return [], get_error_problems(error, get_file(item))

    results, problems = list[Result](), [] if problems is None else problems
    for index, problem in enumerate(problems if skip_unreadable else ()):
        if problem.kind in ("unknown_id", "missing_image"):
            problems[index] = make_problem("image_skipped", problem.file, message=str(problem))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for start in range(0, len(items), _MAX_PENDING_READS):
            for result, new_problems in pool.map(
                try_read_item, items[start : start + _MAX_PENDING_READS]
            ):
                results += result
                problems += new_problems
    raise_if_errors(problems)
    if items and not results:
        raise InputError(f"{problems[-1]}. All {len(items)} images are unreadable")
    return results
