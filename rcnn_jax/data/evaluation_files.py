"""Validation and test images that only their directory identifies, labelled or not."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from rcnn_jax.data.identity import ImageSet
from rcnn_jax.data.images import inspect_file, list_images
from rcnn_jax.data.records import Record
from rcnn_jax.data.split_roles import get_split_role
from rcnn_jax.errors import InputError


def find_evaluation_directories(
    root: Path, records: Sequence[Record]
) -> Iterator[tuple[str, ImageSet]]:
    """Yield the name and the images of each validation or test directory below ``root``.

    An image belongs to the innermost directory whose name has a role. A file is hashed only if one
    of ``records`` has the same file size, since it cannot otherwise be a copy of one.
    """
    paths_by_directory = defaultdict(list)
    for path in list_images(root):
        paths_by_directory[path.parent.relative_to(root).parts].append(path)
    paths_by_split = defaultdict[str, list[Path]](list)
    for parts, paths in paths_by_directory.items():
        name = next(filter(get_split_role, reversed(parts)), None)
        if name and get_split_role(name) != "train":
            paths_by_split[name] += paths
    sizes = {record.path.stat().st_size for record in records if paths_by_split and record.path}
    for name, paths in paths_by_split.items():
        yield name, ImageSet.from_names((path.stem, _read_digest(path, sizes)) for path in paths)


def _read_digest(path: Path, file_sizes: set[int]) -> str:
    with suppress(InputError, OSError):  # An unreadable file is not a copy of a training image.
        if path.stat().st_size in file_sizes:
            return inspect_file(path, decode=False).digest
    return ""
