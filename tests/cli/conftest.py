import logging
import shlex

import pytest

from rcnn_jax.cli import main
from rcnn_jax.errors import InputError


@pytest.fixture
def run_command():
    """Return a function that runs ``rcnn-jax`` in this process, with a line of arguments."""
    return lambda line: main(shlex.split(line))


@pytest.fixture
def run_failing_command(run_command):
    """Like ``run_command``, but the function expects an ``InputError`` and returns its message."""

    def run_and_get_message(line):
        with pytest.raises(SystemExit) as exit_info:
            run_command(line)
        assert isinstance(exit_info.value.__context__, InputError)
        assert isinstance(exit_info.value.code, str)  # which Python prints, exiting with status 1
        return exit_info.value.code

    return run_and_get_message


@pytest.fixture
def pop_warnings(caplog):
    """Return a function that returns the warnings of ``rcnn_jax.cli`` since its last call."""

    def pop_messages():
        messages = [
            record.getMessage()
            for record in caplog.records
            if record.levelno == logging.WARNING and record.name.startswith("rcnn_jax.cli")
        ]
        caplog.clear()
        return messages

    return pop_messages
