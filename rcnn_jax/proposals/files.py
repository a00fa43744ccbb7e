"""Reads proposals that another program computed, from MATLAB and NumPy files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, get_args

import numpy as np
from numpy.lib.npyio import NpzFile

from rcnn_jax.errors import InputError

type Layout = Literal["xyxy", "xyxy1", "yxyx1", "xywh", "xywh1"]
"""The column order of a proposal file. The suffix 1 means one-based, inclusive coordinates."""


def read_proposals(
    path: str | Path, ids: Sequence[str], *, layout: Layout | None = None
) -> list[np.ndarray]:
    """Read the proposals of the given images from a ``.mat`` or ``.npz`` file.

    Each image's array is ``[N, 4]``, best first, or ``[N, 5]`` with a score in the last column,
    which is then sorted by descending score. Boxes with zero area are dropped.

    Args:
        path: A ``.mat`` file with the cell arrays ``boxes`` and ``images``, as R-CNN's authors
            publish them, or an ``.npz`` file with one array per image, named by the image's id.
        ids: The ids of the images to read.
        layout: The file's column order and coordinate convention. The default is ``"yxyx1"`` for
            ``.mat`` and ``"xyxy"`` for ``.npz``.

    Returns:
        For each of ``ids``, float32 boxes ``[N, 4]`` as zero-based ``x1, y1, x2, y2``.

    Raises:
        InputError: If the file is unreadable, an image is missing, or a box is inverted or not
            finite.
    """
    path = Path(path)
    if layout is not None and layout not in (layouts := get_args(Layout.__value__)):
        raise InputError(f"{path}: `layout` must be one of {', '.join(layouts)}; got {layout!r}")
    match path.suffix.lower():
        case ".mat":
            tables, layout = _read_cell_arrays(path), layout or "yxyx1"
        case ".npz":
            tables, layout = _read_npz(path, ids), layout or "xyxy"
        case _:
            raise InputError(f"{path}: a proposal file must have the extension .mat or .npz")
    if missing_ids := [image_id for image_id in ids if image_id not in tables]:
        raise InputError(
            f"{path}: no proposals for {len(missing_ids)} of {len(ids)} images, "
            f"such as {missing_ids[0]!r}"
        )
    return [
        _convert_boxes(tables[image_id], layout, f"{path}, image {image_id!r}") for image_id in ids
    ]


def read_mat(path: Path, *names: str) -> dict[str, np.ndarray]:
    """Read the variables ``names`` from a MATLAB file, omitting those that it does not have.

    Raises:
        InputError: If the file is missing, corrupt, or in the v7.3 (HDF5) format.
    """
    import scipy.io  # slow to import, and rarely needed

    try:
        with path.open("rb") as file:
            return scipy.io.loadmat(file, variable_names=names)
    except NotImplementedError as error:
        raise InputError(f"{path}: MATLAB's v7.3 format is not supported; save with -v7") from error
    except Exception as error:  # SciPy raises many different exception types for corrupt files
        raise InputError(f"{path}: not a readable .mat file ({error})") from error


def _read_cell_arrays(path: Path) -> dict[str, np.ndarray]:
    variables = read_mat(path, "boxes", "images")
    for name in ("boxes", "images"):
        if name not in variables or variables[name].dtype != object:
            raise InputError(f"{path}: there is no cell array named {name!r}")
    tables, id_cells = variables["boxes"].ravel(), variables["images"].ravel()
    if len(tables) != len(id_cells):
        raise InputError(
            f"{path}: 'boxes' and 'images' must have the same length; "
            f"got {len(tables)} and {len(id_cells)}"
        )
    if any(cell.dtype.kind != "U" or cell.size != 1 for cell in id_cells):
        raise InputError(f"{path}: each cell of 'images' must contain one id, as a string")
    tables_by_id = {cell.item(): table for cell, table in zip(id_cells, tables, strict=True)}
    if len(tables_by_id) != len(id_cells):
        raise InputError(f"{path}: 'images' contains a duplicate id")
    return tables_by_id


def _read_npz(path: Path, ids: Sequence[str]) -> dict[str, np.ndarray]:
    try:
        with path.open("rb") as file, NpzFile(file, allow_pickle=False) as archive:
            return {name: archive[name] for name in set(ids).intersection(archive.files)}
    except Exception as error:  # from zipfile, zlib or NumPy's header parser
        raise InputError(f"{path}: not a readable .npz file of numeric arrays ({error})") from error


def _convert_boxes(table: np.ndarray, layout: Layout, location: str) -> np.ndarray:
    """Validate one image's array and convert it to boxes. Errors start with ``location``."""
    table = np.asarray(table)
    if table.size == 0:
        return np.zeros((0, 4), np.float32)
    if table.dtype.kind not in "iuf" or table.shape[1:] not in ((4,), (5,)):
        raise InputError(
            f"{location}: expected a numeric array [N, 4] or [N, 5]; "
            f"got {table.dtype} {list(table.shape)}"
        )
    table = table.astype(np.float64)
    if not (np.abs(table) <= np.finfo(np.float32).max).all():
        raise InputError(f"{location}: some values are NaN or infinite in float32")
    boxes = table[:, [1, 0, 3, 2] if layout == "yxyx1" else [0, 1, 2, 3]]
    if layout.endswith("1"):
        boxes[:, :2] -= 1
    if layout.startswith("xywh"):
        boxes[:, 2:] += boxes[:, :2]
    if (boxes[:, 2:] < boxes[:, :2]).any():
        raise InputError(
            f"{location}: some boxes have a negative width or height in layout {layout!r}; "
            "check the layout"
        )
    if table.shape[1] == 5:
        boxes = boxes[np.argsort(-table[:, 4], kind="stable")]
    return np.ascontiguousarray(boxes[(boxes[:, 2:] > boxes[:, :2]).all(axis=1)], np.float32)
