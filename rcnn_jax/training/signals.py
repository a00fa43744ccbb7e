"""Defers SIGINT and SIGTERM until the current work has been saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

STOP_SIGNALS = signal.SIGINT, signal.SIGTERM


@dataclass
class StopRequest:
    """The state of a ``defer_stop_signals`` block."""

    signal_number: int = 0
    """The deferred signal, or 0 if there is none."""


@contextmanager
def defer_stop_signals() -> Iterator[StopRequest]:
    """Record the first SIGINT or SIGTERM in the yielded request, and raise it after the block.

    A second signal takes effect immediately. Outside the main thread nothing is deferred.
    """
    request, is_main_thread = StopRequest(), threading.current_thread() is threading.main_thread()
    previous_handlers = {
        signal_number: handler
        for signal_number in STOP_SIGNALS
        if is_main_thread
        and (handler := signal.getsignal(signal_number)) not in (None, signal.SIG_IGN)
    }

    def restore_handlers() -> None:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)

    def record_signal(signal_number: int, frame: FrameType | None) -> None:
        request.signal_number = signal_number
        restore_handlers()

    for signal_number in previous_handlers:
        signal.signal(signal_number, record_signal)
    try:
        yield request
    finally:
        restore_handlers()
    if request.signal_number:
        signal.raise_signal(request.signal_number)
