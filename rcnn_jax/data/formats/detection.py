"""Resolution of a source, as a user writes it, to a data format and a path."""

from pathlib import Path
from typing import NamedTuple

from rcnn_jax.data.formats.base import DataFormat
from rcnn_jax.data.formats.builtin import BUILTIN_FORMATS
from rcnn_jax.data.formats.conflicts import check_other_formats
from rcnn_jax.data.formats.matching import FormatMatch, MatchStrength, SourceFiles
from rcnn_jax.data.formats.unsupported import UNSUPPORTED_LABEL_SUFFIXES, detect_unsupported_format
from rcnn_jax.data.problems import Problem
from rcnn_jax.errors import InputError

_MAX_INSPECTED_FILES_PER_SUFFIX = 20


class DataSource(NamedTuple):
    """A source with its format."""

    text: str
    """The source as the user wrote it, for messages."""
    data_format: DataFormat
    path: Path
    """The argument for the format's methods."""
    problems: tuple[Problem, ...] = ()
    """Warnings about the labels in other formats, if the format was detected."""

    def list_splits(self) -> tuple[str, ...]:
        """Return the names of the splits."""
        return tuple(self.data_format.list_splits(self.path))

    def list_covering_splits(self) -> tuple[str | None, ...]:
        """Return splits that together contain every image."""
        return tuple(self.data_format.list_covering_splits(self.path))


def resolve_source(source: str | Path, data_format: DataFormat | None = None) -> DataSource:
    """Determine the format of ``source``: ``data_format``, or else by prefix, or else by content.

    Raises:
        InputError: if the path does not exist, matches no format, or has labels in several
            formats of which some would be lost.
        TypeError: if ``data_format`` is not an instance of ``DataFormat``.
    """
    if data_format is not None and not isinstance(data_format, DataFormat):
        raise TypeError(f"data_format must be an instance of DataFormat; got {data_format!r}")
    data_format, path = parse_source(source, data_format)
    if (data_format is None or data_format.is_local) and not path.exists():
        raise InputError(f"{path}: no such file or directory")
    if data_format:
        return DataSource(str(source), data_format, path)
    files = SourceFiles(path)
    matches = _match_formats(files)
    data_format = _select_format(files, matches)
    problems = check_other_formats(files, data_format, matches)
    return DataSource(str(source), data_format, path, tuple(problems))


def parse_source(
    source: str | Path, data_format: DataFormat | None = None
) -> tuple[DataFormat | None, Path]:
    """Return ``data_format`` or the built-in format that a prefix selects, and the path."""
    for candidate in [data_format] if data_format else BUILTIN_FORMATS:
        if (path := candidate.parse_source(str(source))) is not None:
            return candidate, Path(path).expanduser()
    return data_format, Path(source).expanduser()


def _match_formats(files: SourceFiles) -> dict[DataFormat, FormatMatch]:
    matches = {}
    for data_format in BUILTIN_FORMATS:
        if match := data_format.match(files):
            matches[data_format] = match
            if match.strength == MatchStrength.EXCLUSIVE:
                break
    return matches


def _select_format(files: SourceFiles, matches: dict[DataFormat, FormatMatch]) -> DataFormat:
    strength = max((match.strength for match in matches.values()), default=MatchStrength.SUFFIX)
    label_files = {
        data_format.name: match.example
        for data_format, match in matches.items()
        if match.strength == strength >= MatchStrength.DERIVED
    }
    if len(label_files) > 1:
        examples = " and ".join(f"{name.upper()} ({path})" for name, path in label_files.items())
        choices = " or ".join(f"{name}:{files.path}" for name in label_files)
        raise InputError(f"{files.path}: contains labels as {examples}. Select one with {choices}")
    if not label_files:
        _check_supported(files)
    if not matches:
        is_archive = files.path.suffix.lower() in (".zip", ".tar")
        advice = "Extract it" if is_archive else "Pass the directory with the images and labels"
        raise InputError(f"{files.path}: contains no labels as {_describe_formats()}. {advice}")
    return max(matches, key=lambda data_format: matches[data_format].strength)


def _check_supported(files: SourceFiles) -> None:
    for suffix in UNSUPPORTED_LABEL_SUFFIXES:
        for path in files.get_paths(suffix)[:_MAX_INSPECTED_FILES_PER_SUFFIX]:
            if name := detect_unsupported_format(path):
                raise InputError(
                    f"{path}: holds labels as {name}, which is not supported. "
                    f"Export or convert them to {_describe_formats()}"
                )


def _describe_formats() -> str:
    descriptions = [
        data_format.description for data_format in BUILTIN_FORMATS if data_format.description
    ]
    return f"{', '.join(descriptions[:-1])} or {descriptions[-1]}"
