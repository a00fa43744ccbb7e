"""Implements the option ``--only``."""

from collections.abc import Sequence


def select_names(names: Sequence[str], substrings: Sequence[str]) -> list[str]:
    """Return the ``names`` that contain any of ``substrings``, ignoring case."""
    selected_names = set()
    for substring in substrings:
        if not (matches := [name for name in names if substring.lower() in name.lower()]):
            raise SystemExit(f"--only {substring!r} matches none of: {'; '.join(names)}")
        selected_names.update(matches)
    return [name for name in names if name in selected_names]
