"""The command line's options, and what parsing them imports."""

import re
import subprocess
import sys

import pytest

from rcnn_jax import __version__
from rcnn_jax.detectors.methods import METHODS

IMPORT_CHECK = """
import contextlib, sys
from rcnn_jax.cli import main
with contextlib.suppress(SystemExit):
    main(["train", "--help"])
main(["--version"])
assert "jax" not in sys.modules
import rcnn_jax.cli.check
assert not {"flax", "numba"} & set(sys.modules)
"""


def test_help_imports_no_jax_and_check_imports_no_networks():
    subprocess.run([sys.executable, "-c", IMPORT_CHECK], check=True)


def test_train_help_lists_every_method(run_command, capsys):
    with pytest.raises(SystemExit, match="0"):
        run_command("train --help")
    method_help = re.search(r"--method(.*?)--backbone", capsys.readouterr().out, re.S)[1]
    assert set(METHODS) <= set(re.findall(r"\w+", method_help))


def test_version_is_printed(run_command, capsys):
    run_command("--version")
    assert capsys.readouterr().out == f"rcnn-jax {__version__}\n"


def test_help_of_every_subcommand_names_its_arguments(run_command, capsys):
    def get_help(subcommand):
        with pytest.raises(SystemExit, match="0"):
            run_command(f"{subcommand} --help")
        return capsys.readouterr().out

    subcommands = re.search(r"\{([\w,]+)\}", get_help(""))[1].split(",")
    assert {"check", "train", "detect", "evaluate", "export"} <= set(subcommands)
    for subcommand in subcommands:
        assert not re.findall(r"\b(?:None|STR)\b", get_help(subcommand)), subcommand
