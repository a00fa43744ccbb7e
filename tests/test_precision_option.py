"""Values of JAX's matmul precision that the networks do not support."""

import os
import subprocess
import sys

import jax
import pytest

from rcnn_jax.training.runs import open_run
from rcnn_jax.utils.precision_option import PRECISION_VALUES, check_precision_variable

RUN_COMMAND = "from rcnn_jax.cli import main; main()"


@pytest.mark.parametrize(
    ("arguments", "value"),
    [
        (["-c", RUN_COMMAND, "detect", "photo.jpg"], "int8"),
        (["-c", RUN_COMMAND, "train", "data", "--out", "model"], "TF32_TF32_F32"),
        (["-m", "experiments.voc07", "demo"], ""),
    ],
)
def test_commands_reject_an_unsupported_value_without_a_traceback(arguments, value):
    environment = os.environ | {"JAX_DEFAULT_MATMUL_PRECISION": value}
    command = [sys.executable, *arguments]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    (message,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert message.startswith("error: JAX_DEFAULT_MATMUL_PRECISION") and repr(value) in message


@pytest.mark.parametrize("value", PRECISION_VALUES)
def test_jax_accepts_every_supported_value(value, monkeypatch):
    monkeypatch.setenv("JAX_DEFAULT_MATMUL_PRECISION", value)
    check_precision_variable()
    with jax.default_matmul_precision(value):
        assert jax.config.values["jax_default_matmul_precision"] == value


def test_algorithm_presets_have_their_own_cache_keys(tmp_path):
    directories = set()
    with open_run(tmp_path) as run:
        for precision in ("highest", "F16_F16_F32", "BF16_BF16_F32"):
            with jax.default_matmul_precision(precision):
                directories.add(run.stage("maps", 1).directory)
    assert len(directories) == 3
