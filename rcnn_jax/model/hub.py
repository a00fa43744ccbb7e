"""Recognises the name of a model on the Hugging Face hub, and downloads its files."""

import re
from pathlib import Path
from typing import NamedTuple

from rcnn_jax.errors import InputError
from rcnn_jax.nets.importers.hub import REPOSITORY_PATTERN, SUFFIXES

_NAME_PATTERN = re.compile(rf"(hf://)?({REPOSITORY_PATTERN})(?:@(.+))?", re.ASCII)


class HubModel(NamedTuple):
    """A model repository on the hub."""

    repository: str
    """``OWNER/NAME``."""
    revision: str | None
    """A branch, tag or commit. None is the default branch."""

    def __str__(self) -> str:
        return f"{self.repository}@{self.revision}" if self.revision else self.repository


def parse_hub_name(source: str | Path, revision: str | None = None) -> HubModel | None:
    """Parse ``[hf://]OWNER/NAME[@REVISION]``, or return None if ``source`` is a local path.

    Without the scheme or ``revision``, it is local if it is a ``Path``, if ``OWNER`` exists in the
    current directory, or if it has a weights file's suffix. Such a path is never sent to the hub.

    Raises:
        InputError: if ``revision`` is given, and ``source`` is not a repository without a revision.
    """
    match = _NAME_PATTERN.fullmatch(str(source))
    if revision is not None and (not match or match[3]):
        raise InputError(f"revision {revision!r} needs a name OWNER/NAME; got {str(source)!r}")
    if not match:
        return None
    scheme, repository, inline_revision = match.groups()
    has_local_owner = Path(repository).parent.exists()
    is_local = isinstance(source, Path) or has_local_owner or Path(source).suffix in SUFFIXES
    if is_local and not scheme and revision is None:
        return None
    return HubModel(repository, revision or inline_revision)


def download_model(model: HubModel, file_patterns: list[str]) -> Path:
    """Return the directory in the hub's cache with the files of ``model`` that match the patterns.

    If the hub is unreachable or ``HF_HUB_OFFLINE`` is set, an earlier download is used.

    Raises:
        InputError: if the download fails, and the cache does not have the files.
    """
    import huggingface_hub as hub  # it reads its environment on import

    try:
        return Path(
            hub.snapshot_download(
                model.repository, revision=model.revision, allow_patterns=file_patterns
            )
        )
    except Exception as error:  # the hub's own errors, and those of its HTTP client
        raise InputError(
            f"{model}: is not a local model, and cannot be downloaded from the Hugging Face hub "
            "(check the name, the revision and the connection; a private model needs "
            f"'hf auth login'). {type(error).__name__}: {' '.join(str(error).split()):.300}"
        ) from error
