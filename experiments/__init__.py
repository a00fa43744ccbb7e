"""The papers' experiments: presets and the order of stages. They are not in the wheel."""

from rcnn_jax.cli.failures import report_failures
from rcnn_jax.utils.precision_option import check_precision_variable

with report_failures():  # Every experiment's module imports JAX before its `main` runs.
    check_precision_variable()
