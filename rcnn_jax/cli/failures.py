"""Error handling for entry points: invalid input and signals become a message and exit status."""

import io
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NoReturn

from rcnn_jax.errors import DivergenceError, InputError

SIGNAL_EXIT_STATUS_BASE = 128
"""A process stopped by a signal exits with this plus the signal number, as in a shell."""


class SigtermInterrupt(KeyboardInterrupt):
    """Raised on SIGTERM, so that the stack unwinds as it does on Ctrl-C."""


@contextmanager
def report_failures() -> Iterator[None]:
    """Convert input errors, divergence and stop signals to a message and a non-zero exit status.

    Any other exception is a bug, and keeps its traceback.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    previous_handler = signal.signal(signal.SIGTERM, _handle_sigterm) if is_main_thread else None
    if isinstance(sys.stdout, io.TextIOWrapper):  # The encoding may not cover every class name.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    except BrokenPipeError:
        # The reader, such as `head`, has exited. Flushing stdout at exit would raise again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        _exit_process(SIGNAL_EXIT_STATUS_BASE + signal.SIGPIPE)
    except (InputError, DivergenceError, OSError) as error:
        _exit_process(f"error: {error}")
    except KeyboardInterrupt as interrupt:
        print("interrupted", file=sys.stderr)
        signal_number = signal.SIGTERM if isinstance(interrupt, SigtermInterrupt) else signal.SIGINT
        _exit_process(SIGNAL_EXIT_STATUS_BASE + signal_number)
    except Exception as error:
        if not _is_multi_host():
            raise
        if any(library in str(error) for library in ("Gloo", "NCCL")):
            _exit_process(f"error: lost the connection to another host ({error})")
        _exit_process(traceback.format_exc())
    finally:
        if previous_handler is not None:
            signal.signal(signal.SIGTERM, previous_handler)


def _handle_sigterm(signal_number: int, frame: FrameType | None) -> NoReturn:
    raise SigtermInterrupt


def _exit_process(status: int | str) -> NoReturn:
    """Exit like ``sys.exit``: a string is printed to stderr, and gives exit status 1."""
    if not _is_multi_host():
        sys.exit(status)
    # A normal exit would deadlock: it waits for the other hosts, which wait in a collective.
    print(status if isinstance(status, str) else "", file=sys.stderr, flush=True)
    sys.stdout.flush()
    os._exit(1 if isinstance(status, str) else status)


def _is_multi_host() -> bool:
    return "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized()
