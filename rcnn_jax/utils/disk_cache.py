"""Caches derived bytes on disk. A missing, corrupt or unwritable entry is only a cache miss."""

import hashlib
import importlib.metadata
import os
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

from rcnn_jax.utils import IMPORT_TIME
from rcnn_jax.utils.outputs import write_atomically

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def get_cache_directory() -> Path:
    """Return this library's directory under ``XDG_CACHE_HOME``, or else under ``~/.cache``."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rcnn-jax"


def hash_sources(directory: Path) -> str:
    """Return a digest of the Python files in and below ``directory``.

    If a file has changed since this package was imported, it may differ from the code that is
    running, so the digest is then unique to this process.
    """
    paths = sorted(filter(Path.is_file, directory.rglob("*.py")))
    digest = hashlib.sha256(b"\0".join(map(Path.read_bytes, paths))).hexdigest()
    is_stale = any(IMPORT_TIME < path.stat().st_mtime <= time.time() for path in paths)
    return f"{digest} {os.getpid()} {IMPORT_TIME}" if is_stale else digest


@cache
def get_versions(*distributions: str) -> list[str]:
    """Return the installed version of each of ``distributions``."""
    return [*map(importlib.metadata.version, distributions)]


def make_entry_path(directory: Path, *key: object) -> Path:
    """Return the path of the entry for ``key``, whose ``repr`` must identify the content."""
    return directory / hashlib.sha256(repr(key).encode()).hexdigest()


def read_entry(path: Path) -> bytes | None:
    """Return the content that `write_entry` stored at ``path``, or None on a cache miss."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    content = stored[_CHECKSUM_BYTES:]
    return content if stored.startswith(_compute_checksum(path, content)) else None


def write_entry(path: Path, content: bytes) -> None:
    """Store ``content`` atomically, unless ``path`` is not writable."""
    with suppress(OSError), write_atomically(path, "wb") as file:
        file.write(_compute_checksum(path, content) + content)


def _compute_checksum(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()
