"""Console output: the log handler of the commands, and progress with the remaining time."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from rcnn_jax.training import hosts

logger = logging.getLogger(__name__)

LOG_INTERVAL_SECONDS = 30
"""The time between progress messages when no progress bar is shown."""


class _ConsoleHandler(logging.Handler):
    """Writes each message as plain text to the first host's standard error.

    Records still propagate, so the root logger's other handlers, such as files, receive them. Its
    console handlers would print them a second time, so they get a filter. That happens for each
    record because ``logging.basicConfig`` may run at any time.
    """

    def emit(self, record: logging.LogRecord) -> None:
        record.is_printed_by_rcnn_jax = True
        for handler in filter(_writes_to_console, logging.root.handlers):
            handler.addFilter(_is_unprinted)
        try:
            message = self.format(record)
        except Exception:
            return self.handleError(record)
        _make_console().print(message, markup=False, highlight=False, emoji=False, soft_wrap=True)


_HANDLER = _ConsoleHandler()
_CONSOLE_LOCK = threading.Lock()
_saved_states: list[tuple[int, bool]] = []
"""For each active ``log_to_console`` block: the logger's level, and whether it had the handler."""


def configure_logging() -> None:
    """Print the ``rcnn_jax`` logger's messages from level INFO up, and enable progress bars."""
    package_logger = logging.getLogger("rcnn_jax")
    package_logger.addHandler(_HANDLER)
    package_logger.setLevel(logging.INFO)


@contextmanager
def log_to_console() -> Iterator[None]:
    """Apply ``configure_logging`` within the block, but keep any level that the logger was given.

    Blocks may overlap, as in threads. The last to end restores the state before the first.
    """
    package_logger = logging.getLogger("rcnn_jax")
    with _CONSOLE_LOCK:
        _saved_states.append((package_logger.level, _HANDLER in package_logger.handlers))
        package_logger.addHandler(_HANDLER)
        package_logger.setLevel(package_logger.level or logging.INFO)
    try:
        yield
    finally:
        with _CONSOLE_LOCK:
            level, had_handler = _saved_states.pop()
            package_logger.setLevel(level)
            if not had_handler:
                package_logger.removeHandler(_HANDLER)


@contextmanager
def preserve_root_handlers() -> Iterator[None]:
    """Keep Orbax from calling ``logging.basicConfig``, which would disable the user's later call.

    It does so, through absl, on import and on use, if the root logger has no handler.
    """
    handler = None if logging.root.handlers else logging.lastResort
    if handler:
        logging.root.addHandler(handler)
    try:
        yield
    finally:
        if handler:
            logging.root.removeHandler(handler)


def _is_unprinted(record: logging.LogRecord) -> bool:
    return not hasattr(record, "is_printed_by_rcnn_jax")


def _writes_to_console(handler: logging.Handler) -> bool:
    if not isinstance(handler, logging.StreamHandler):
        return False
    streams = handler.stream, sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__
    # While a progress bar is shown, rich replaces the standard streams by proxies.
    stream, *console_streams = (getattr(item, "rich_proxied_file", item) for item in streams)
    return stream in console_streams


def _make_console() -> Console:
    return Console(stderr=True, quiet=not hosts.is_first())


def format_duration(seconds: float) -> str:
    """Format ``seconds`` as ``H:MM:SS``."""
    return str(timedelta(seconds=round(seconds)))


def track_progress[Item](
    items: Iterable[Item],
    name: str,
    *,
    completed_count: int,
    total: int,
    format_status: Callable[[], str] = str,
) -> Iterator[Item]:
    """Yield ``items``, and report progress whenever the consumer has processed one.

    After ``configure_logging``, a terminal shows a progress bar. Otherwise progress is logged at
    level INFO every ``LOG_INTERVAL_SECONDS``.

    Args:
        items: the remaining items.
        name: the label of the messages and of the bar.
        completed_count: the number of items that an earlier run completed.
        total: the number of all items, including the completed ones.
        format_status: returns text to append to each message, such as the current loss.
    """
    console = _make_console()
    is_configured = _HANDLER in logging.getLogger("rcnn_jax").handlers
    shows_bar = is_configured and logger.isEnabledFor(logging.INFO) and console.is_terminal
    columns = TextColumn(name, markup=False), BarColumn(), TextColumn("{task.description}")
    logger.info(
        "%s: %s", name, f"resuming at {completed_count}/{total}" if completed_count else "starting"
    )
    start_time = last_log_time = warmup_end_time = time.monotonic()
    with Progress(*columns, console=console, transient=True, disable=not shows_bar) as bar:
        task = bar.add_task("", total=total, completed=completed_count)
        for index, item in enumerate(items):
            yield item
            item_count, now = completed_count + index + 1, time.monotonic()
            if index == 0:  # The first item includes compilation, so the estimate excludes it.
                warmup_end_time = now
                continue
            remaining_time = format_duration((now - warmup_end_time) / index * (total - item_count))
            line = f"{item_count}/{total}, {remaining_time} left  {format_status()}".rstrip()
            bar.update(task, completed=item_count, description=line)
            if not shows_bar and now - last_log_time > LOG_INTERVAL_SECONDS:
                logger.info("%s: %s", name, line)
                last_log_time = now
    elapsed_time = format_duration(time.monotonic() - start_time)
    logger.info("%s: %s", name, f"{total}/{total} in {elapsed_time}  {format_status()}".rstrip())
