"""The ``rcnn-jax`` command."""

import gc
import importlib
import sys
from collections.abc import Callable
from typing import Any

import tyro

from rcnn_jax import __version__
from rcnn_jax.cli.failures import report_failures
from rcnn_jax.cli.options.check import Check
from rcnn_jax.cli.options.detect import Detect
from rcnn_jax.cli.options.evaluate import Evaluate
from rcnn_jax.cli.options.export import Export
from rcnn_jax.cli.options.train import Train
from rcnn_jax.utils.precision_option import check_precision_variable

DESCRIPTION = (
    "Train, run, evaluate and export object detectors of the R-CNN family. "
    "Run 'rcnn-jax COMMAND --help' for the options of a command, "
    "and 'rcnn-jax --version' for the version."
)


def main(arguments: list[str] | None = None) -> None:
    """Parse ``arguments`` (by default ``sys.argv[1:]``) and run the subcommand.

    Raises:
        SystemExit: With a non-zero status, after invalid input or an interruption.
    """
    arguments = sys.argv[1:] if arguments is None else arguments
    with report_failures():
        if arguments[:1] == ["--version"]:
            print(f"rcnn-jax {__version__}")
            return
        command = tyro.cli(  # type: ignore[call-overload]
            Check | Train | Detect | Evaluate | Export,
            prog="rcnn-jax",
            description=DESCRIPTION,
            args=arguments,
        )
        check_precision_variable()
        _import_subcommand(type(command).__name__.lower())(command)


def _import_subcommand(name: str) -> Callable[[Any], None]:
    """Import the function that runs the subcommand ``name``, which ``--help`` does not need.

    Imports create many permanent objects, so the garbage collector does not scan them, either
    now or at exit.
    """
    if is_new_process := "jax" not in sys.modules:
        gc.disable()
    module = importlib.import_module(f"{__name__}.{name}")
    if is_new_process:
        gc.freeze()
        gc.enable()
    return getattr(module, f"run_{name}")
