"""The table of built-in detectors, for the command line and for stored models."""

from rcnn_jax.detectors.fast import FastSettings
from rcnn_jax.detectors.faster import FasterSettings
from rcnn_jax.detectors.ion import IONSettings
from rcnn_jax.detectors.mask import MaskSettings
from rcnn_jax.detectors.rcnn import RCNNSettings
from rcnn_jax.detectors.spec import DetectorSpec
from rcnn_jax.detectors.sppnet import SPPSettings
from rcnn_jax.errors import InputError

METHODS: dict[str, type[DetectorSpec]] = {
    spec_type.method: spec_type
    for spec_type in (
        RCNNSettings,
        SPPSettings,
        FastSettings,
        FasterSettings,
        MaskSettings,
        IONSettings,
    )
}
"""The settings class of each built-in detector, by its ``method`` name."""


def get_spec_type(method: str | type[DetectorSpec]) -> type[DetectorSpec]:
    """Return the settings class of a built-in ``method``. A class is returned as it is.

    Raises:
        InputError: if ``method`` is neither.
    """
    if isinstance(method, type) and issubclass(method, DetectorSpec):
        return method
    if not isinstance(method, str) or method not in METHODS:
        raise InputError(
            f"method must be one of {', '.join(METHODS)}, or in Python a settings class; "
            f"got {method!r:.60}"
        )
    return METHODS[method]
