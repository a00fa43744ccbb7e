"""CSV files with a header row."""

import csv
import io
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from rcnn_jax.data.files import MAX_LIST_BYTES, read_text
from rcnn_jax.errors import InputError


def read_csv(
    path: Path, columns: Mapping[str, str], optional_columns: Mapping[str, str] = {}
) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the selected, stripped fields of each row that is not blank.

    Args:
        path: a UTF-8 file whose fields are separated by commas, semicolons or tabs.
        columns: for each column's name in messages, a pattern that matches its lower-case header.
        optional_columns: the same for the last fields, which are empty if the column is absent.
    """
    text = read_text(path, limit=MAX_LIST_BYTES)
    delimiter = match[0] if (match := re.search("[,;\t]", text)) else ","
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    rows = (fields for row in reader if any(fields := [field.strip() for field in row]))
    try:
        header = [name.lower() for name in next(rows, [])]
        indices = []
        for name, pattern in {**columns, **optional_columns}.items():
            matches = [index for index, title in enumerate(header) if re.fullmatch(pattern, title)]
            matches = [index for index in matches if header[index] == name] or matches
            if len(matches) > 1 or (not matches and name in columns):
                raise csv.Error(
                    f"the header has {len(matches)} columns for {name!r}; "
                    f"expected a first row with {', '.join(columns)}"
                )
            indices.append(matches[0] if matches else None)
        min_length = max(index or 0 for index in indices) + 1
        for fields in rows:
            if len(fields) < min_length or any(fields[len(header) :]):
                raise csv.Error(f"has {len(fields)} fields, but the header has {len(header)}")
            yield reader.line_num, ["" if index is None else fields[index] for index in indices]
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}") from error
