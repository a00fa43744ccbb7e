"""Console output, with and without ``configure_logging``."""

import logging
import sys
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import numpy as np
import pytest

from rcnn_jax.training import hosts, progress
from rcnn_jax.training.checkpoints import load_arrays, save_arrays
from rcnn_jax.training.progress import configure_logging, log_to_console, track_progress

logger = logging.getLogger("rcnn_jax.example")
BAR_CHARACTER = "━"


@contextmanager
def reset_logging():
    """Remove all handlers, as in a new process. pytest adds its own after fixtures have run."""
    package_logger = logging.getLogger("rcnn_jax")
    levels = {item: item.level for item in (logging.root, package_logger)}
    with patch.object(logging.root, "handlers", []), patch.object(package_logger, "handlers", []):
        logging.root.setLevel(logging.WARNING)
        package_logger.setLevel(logging.NOTSET)
        try:
            yield
        finally:
            for item, level in levels.items():
                item.setLevel(level)


@pytest.fixture
def terminal(monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")


def log_and_track():
    logger.info("info-text")
    logger.warning("warning-text")
    assert [*track_progress(range(3), "stage-name", completed_count=0, total=3)] == [0, 1, 2]


def test_unconfigured_library_prints_only_warnings(terminal, capsys):
    with reset_logging():
        log_and_track()
    assert capsys.readouterr() == ("", "warning-text\n")


def test_user_logging_configuration_gets_progress_messages_and_no_bar(
    terminal, capsys, monkeypatch
):
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", -1)
    with reset_logging():
        logging.basicConfig(level=logging.INFO)
        log_and_track()
    output = capsys.readouterr().err
    assert "2/3" in output and BAR_CHARACTER not in output


def test_configured_terminal_shows_messages_and_bar(terminal, capsys):
    with reset_logging():
        configure_logging()
        log_and_track()
    output = capsys.readouterr().err
    assert BAR_CHARACTER in output and "info-text" in output and "warning-text" in output


@pytest.mark.parametrize("stream_name", ["stderr", "stdout"])
@pytest.mark.parametrize("is_basic_config_first", [True, False])
def test_basic_config_does_not_duplicate_messages(
    capsys, tmp_path, stream_name, is_basic_config_first
):
    file_handler = logging.FileHandler(tmp_path / "log")
    handlers = [logging.StreamHandler(getattr(sys, stream_name)), file_handler]
    with reset_logging():
        if is_basic_config_first:
            logging.basicConfig(handlers=handlers)
        configure_logging()
        configure_logging()
        logging.basicConfig(handlers=handlers)
        log_and_track()
        logging.getLogger("other_package").warning("other-text")
    file_handler.close()
    for output in ("".join(capsys.readouterr()), (tmp_path / "log").read_text()):
        assert [output.count(f"{name}-text") for name in ("info", "warning", "other")] == [1, 1, 1]


def test_overlapping_console_blocks_print_once_and_restore_the_logger(capsys):
    with reset_logging():
        first, second = ExitStack(), ExitStack()
        for stack in (first, second):
            stack.enter_context(log_to_console())
        for stack, name in ((first, "both"), (second, "second")):  # as two threads may end
            logger.info(name)
            stack.close()
        logger.info("neither")
        assert (logger.parent.level, logger.parent.handlers) == (logging.NOTSET, [])
        logger.parent.setLevel(logging.ERROR)
        with log_to_console():
            logger.warning("below the user's level")
    assert capsys.readouterr().err == "both\nsecond\n"


def test_checkpoints_leave_the_root_logger_unconfigured(tmp_path):
    with reset_logging():
        save_arrays(tmp_path / "arrays", {"a": np.ones(1)})
        load_arrays(tmp_path / "arrays")
        assert not logging.root.handlers


def test_caplog_receives_each_message_once(caplog):
    configure_logging()
    logger.info("info-text")
    assert caplog.messages == ["info-text"]


def test_other_hosts_print_nothing(terminal, capsys, monkeypatch):
    monkeypatch.setattr(hosts, "is_first", lambda: False)
    with reset_logging():
        logging.basicConfig()
        configure_logging()
        log_and_track()
    assert capsys.readouterr() == ("", "")
