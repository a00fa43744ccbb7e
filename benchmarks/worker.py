"""The entry point of a benchmark subprocess, which calls one function and reports its fields.

It imports the standard library only, so that it also runs in the peers' environment.
"""

import importlib
import os
import pickle
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

MIN_ROUNDS, MAX_ROUNDS = 3, 50
TIME_BUDGET_SECONDS = 1.0
WARM_UP_ROUNDS = 2


class Channel:
    """A worker's connection to its ``WorkerPool``."""

    def __init__(self, requests: BinaryIO, replies: BinaryIO) -> None:
        self._requests, self._replies = requests, replies

    def report(self, **fields: Any) -> None:
        """Add ``fields`` to the job's result. They are kept even if the worker fails later."""
        self._send("report", fields)

    def acquire_machine(self) -> None:
        """Block until every other worker is suspended."""
        self._send("acquire")
        pickle.load(self._requests)

    def release_machine(self) -> None:
        """Resume the other workers."""
        self._send("release")

    @contextmanager
    def hold_machine(self) -> Iterator[None]:
        """Keep the other workers suspended while the context is open."""
        self.acquire_machine()
        yield
        self.release_machine()

    def _send(self, kind: str, fields: dict[str, Any] | None = None) -> None:
        pickle.dump((kind, fields), self._replies)
        self._replies.flush()


def time_calls[Result](
    channel: Channel,
    call: Callable[[], Result],
    synchronize: Callable[[Result], object],
    calls_per_round: int,
) -> Result:
    """Report the median ``seconds`` per call, and return the last call's result.

    A round is ``calls_per_round`` consecutive calls followed by one ``synchronize``.
    """

    def run_round() -> tuple[float, Result]:
        start = time.perf_counter()
        for _ in range(calls_per_round):
            result = call()
        synchronize(result)
        return time.perf_counter() - start, result

    for _ in range(WARM_UP_ROUNDS):
        run_round()
    durations: list[float] = []
    with channel.hold_machine():
        while len(durations) < MIN_ROUNDS or (
            len(durations) < MAX_ROUNDS and sum(durations) < TIME_BUDGET_SECONDS
        ):
            duration, result = run_round()
            durations.append(duration)
    channel.report(seconds=statistics.median(durations) / calls_per_round)
    return result


def main() -> None:
    """Run the job that arrives on stdin, and report any exception as its ``error``."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Library output goes to the log, not into the pickle stream.
    target, arguments = pickle.load(sys.stdin.buffer)
    module, function = target.split(":")
    channel = Channel(sys.stdin.buffer, replies)
    try:
        getattr(importlib.import_module(module), function)(channel, *arguments)
    except (Exception, SystemExit) as error:
        summary = f"{type(error).__name__}: {error}".splitlines()[0][:200]
        sys.excepthook(type(error), error, error.__traceback__)
        sys.stderr.flush()
        channel.report(error=summary)
    sys.stdout.flush()
    channel._send("done")


if __name__ == "__main__":
    main()
