"""``rcnn-jax export``: write a model as an ONNX or StableHLO file."""

import re
from dataclasses import replace
from pathlib import Path

from rcnn_jax.cli.options.export import Export
from rcnn_jax.data import list_images, read_image
from rcnn_jax.errors import InputError
from rcnn_jax.model import Model, export, load
from rcnn_jax.model.onnx import export_onnx
from rcnn_jax.model.serialization import METADATA_FILE
from rcnn_jax.training.process import prepare_process
from rcnn_jax.utils.outputs import check_writable_directory, write_atomically

_FORMAT_OPTIONS = {
    "onnx": ("threshold", "check_images"),
    "stablehlo": ("canvas", "regions", "platforms"),
}
_EXPORT_SIGNATURE = re.compile(rb"\x08.\x12\x08rcnn-jax|.*\x0c\0\0\0run_detector\0", re.S)
"""Matches an ONNX file's producer name, or a serialised program's function name."""


def run_export(command: Export) -> None:
    """Export ``command.model`` to the file of ``--onnx`` or ``--stablehlo``.

    Raises:
        InputError: If an option is invalid, or the model cannot be exported. No file then changes.
    """
    prepare_process()
    path = _check_options(command)
    image_paths = [file for source in command.check_images for file in _list_image_files(source)]
    model = load(command.model)
    if model.tile and not command.without_tiles:
        raise InputError(
            f"{command.model}: the model searches tiles of {model.tile} pixels, which an exported "
            "file does not. To cut the tiles in your own code, add --without-tiles"
        )
    model = replace(model, tile=None)
    if command.stablehlo:
        _write_stablehlo(command, model, path)
        return
    images = map(read_image, image_paths) if image_paths else None
    agreement = export_onnx(model, path, threshold=command.threshold, check_images=images)
    print(
        f"wrote {path}; ONNX Runtime matches {agreement.matched_count} of the model's "
        f"{agreement.expected_count} detections in the check images"
    )


def _check_options(command: Export) -> Path:
    """Validate the options, and return the destination."""
    path = command.onnx or command.stablehlo
    if path is None or (command.onnx and command.stablehlo):
        raise InputError("exactly one of --onnx FILE and --stablehlo FILE is required")
    other_format = "stablehlo" if command.onnx else "onnx"
    for name in _FORMAT_OPTIONS[other_format]:
        if getattr(command, name) not in (None, ()):
            raise InputError(f"--{name.replace('_', '-')} applies only to --{other_format}")
    if path.is_dir():
        raise InputError(f"{path}: is a directory; name a file for the exported model")
    if path.is_file() and path.stat().st_size and not _EXPORT_SIGNATURE.match(path.read_bytes()):
        raise InputError(
            f"{path}: exists, and is not a model that rcnn-jax exported. "
            "Name another file, or delete it first"
        )
    if (path.parent / METADATA_FILE).is_file() and (path.parent / "params").is_dir():
        raise InputError(f"{path}: is in a model's directory, which 'train' replaces as a whole")
    check_writable_directory(path.resolve().parent)
    return path


def _list_image_files(path: Path) -> list[Path]:
    if not path.exists():
        raise InputError(f"{path}: no such file or directory")
    if not (paths := list_images(path) if path.is_dir() else [path]):
        raise InputError(f"{path}: the directory contains no images")
    return paths


def _write_stablehlo(command: Export, model: Model, path: Path) -> None:
    canvas, sizes = command.canvas, model.settings.image
    if canvas is None:
        if sizes is None:
            raise InputError(f"--canvas is required, since method {model.method!r} does not resize")
        canvas = sizes.compute_canvas_shape((3, 4), sizes.short_sides[-1])
    program = export(model, canvas, regions=command.regions, platforms=command.platforms or None)
    with write_atomically(path, "wb") as file:
        file.write(program.serialize())
    print(f"wrote {path} for a {canvas[0]} x {canvas[1]} canvas on {', '.join(program.platforms)}")
