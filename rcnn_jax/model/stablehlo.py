"""A trained detector as a StableHLO program, which needs neither this package nor Python."""

from collections.abc import Sequence
from functools import partial

import jax
import numpy as np

from rcnn_jax.errors import InputError
from rcnn_jax.model.model import Model
from rcnn_jax.nets import plain_operators
from rcnn_jax.structs import Array, Canvas, Regions


def export(
    model: Model,
    canvas: tuple[int, int],
    *,
    regions: int | None = None,
    platforms: Sequence[str] | None = None,
) -> jax.export.Exported:
    """Export the model's ``predict`` for one canvas shape, with its parameters embedded.

    The program takes float32 ``pixels [H, W, 3]`` and int32 ``extent [2]``, and if ``regions`` is
    given also float32 ``boxes [N, 4]`` and bool ``valid [N]``. It returns the fields of
    ``Detections`` in a dictionary. All coordinates are the canvas's.

    Args:
        model: a trained model.
        canvas: the canvas's height and width.
        regions: the capacity for proposals. It is required if ``model.needs_proposals``.
        platforms: such as ``cpu``, ``cuda`` and ``tpu``; by default the current one.

    Raises:
        InputError: if the model has no heads, if ``regions`` is missing or less than 1, or if a
            side of ``canvas`` is less than 1.
    """
    if not model.variants:
        raise InputError("cannot export a model that has no trained heads")
    if model.needs_proposals if regions is None else regions < 1:
        raise InputError(
            f"regions must be an integer >= 1 for method {model.method!r}; got {regions}"
        )
    if min(canvas) < 1:
        raise InputError(f"the sides of canvas must be >= 1; got {canvas}")
    predict = partial(model.detector.predict, model.params)

    def run_detector(pixels: Array, extent: Array, *proposals: Array) -> dict[str, Array]:
        detections = predict(Canvas(pixels, extent), Regions(*proposals) if proposals else None)
        return {name: field for name, field in detections._asdict().items() if field is not None}

    inputs = [((*canvas, 3), np.float32), ((2,), np.int32)]
    inputs += [((regions, 4), np.float32), ((regions,), np.bool_)] if regions else []  # type: ignore[list-item]
    with plain_operators(per_platform=True):
        shapes = (jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in inputs)
        return jax.export.export(jax.jit(run_detector), platforms=platforms)(*shapes)
