"""Runs jobs in subprocesses that compile concurrently and are timed one at a time."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.environments import ROOT

DRAIN_SECONDS = 0.2
"""The time allowed for the queued kernels of suspended workers to finish."""

type Fields = dict[str, Any]


@dataclass(frozen=True)
class Job:
    """A call of ``module:function(channel, *arguments)`` in a new process."""

    name: str
    target: str
    arguments: tuple[Any, ...] = ()
    timeout_seconds: float = 120
    python: str | Path = sys.executable
    environment: Mapping[str, str] = field(default_factory=dict)


class WorkerPool:
    """Runs jobs from several threads. Each worker process leads its own process group."""

    def __init__(
        self, log_path: Path, *, time_limit_seconds: float, timing_timeout_seconds: float = 30
    ) -> None:
        self._log_path = log_path
        self._deadline = time.monotonic() + time_limit_seconds
        self._timing_timeout_seconds = timing_timeout_seconds
        self._machine_lock = threading.Lock()
        self._processes: set[subprocess.Popen] = set()

    def run(self, job: Job) -> Fields:
        """Return the fields that ``job`` reported, with ``error`` if it failed or timed out."""
        start = time.monotonic()
        fields: Fields = {}
        with tempfile.TemporaryFile() as log:
            with self._machine_lock:  # No process starts while another is being timed.
                timeout_seconds = min(job.timeout_seconds, self._deadline - time.monotonic())
                if timeout_seconds <= 0:
                    return {"error": "not started within the time limit"}
                process: Any = subprocess.Popen(
                    [job.python, "-m", "benchmarks.worker"],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    cwd=ROOT,
                    env={**os.environ, **job.environment},
                    process_group=0,
                )
                self._processes.add(process)
            try:
                with _kill_after(process, timeout_seconds, fields):
                    self._serve_requests(process, job, fields)
            except (EOFError, BrokenPipeError, pickle.UnpicklingError):
                with suppress(subprocess.TimeoutExpired):
                    process.wait(1)
                fields.setdefault("error", f"the process exited with status {process.returncode}")
            finally:
                _send_signal(process, signal.SIGKILL)
                self._processes.discard(process)
                with suppress(BrokenPipeError):
                    process.stdin.close()
                process.stdout.close()
                process.wait()
            fields["wall_seconds"] = time.monotonic() - start
            status = f"{job.name}: {fields.get('error', 'done')} ({fields['wall_seconds']:.0f} s)"
            print(status, file=sys.stderr, flush=True)
            log.seek(0)
            with self._log_path.open("ab") as combined_log:
                combined_log.write(f"\n==== {status}\n".encode() + log.read())
        return fields

    @contextmanager
    def pause_time_limit(self) -> Iterator[None]:
        """Exclude the enclosed block, such as an installation, from the time limit."""
        start = time.monotonic()
        yield
        self._deadline += time.monotonic() - start

    def close(self) -> None:
        """Kill the running workers, and start no more."""
        self._deadline = 0
        for process in self._processes.copy():
            _send_signal(process, signal.SIGKILL)

    def _serve_requests(self, process: Any, job: Job, fields: Fields) -> None:
        def send_message(message: object) -> None:
            pickle.dump(message, process.stdin)
            process.stdin.flush()

        send_message((job.target, job.arguments))
        with ExitStack() as timing:
            while True:
                match pickle.load(process.stdout):
                    case "report", reported:
                        fields.update(reported)
                    case "acquire", _:
                        timing.enter_context(self._suspend_others(process))
                        timeout_seconds = self._timing_timeout_seconds
                        timing.enter_context(_kill_after(process, timeout_seconds, fields))
                        send_message(None)
                    case "release", _:
                        timing.close()
                    case "done", _:
                        return

    @contextmanager
    def _suspend_others(self, process: subprocess.Popen) -> Iterator[None]:
        with self._machine_lock:
            others = self._processes - {process}
            try:
                for other in others:
                    _send_signal(other, signal.SIGSTOP)
                time.sleep(DRAIN_SECONDS if others else 0)
                yield
            finally:
                for other in others:
                    _send_signal(other, signal.SIGCONT)


@contextmanager
def _kill_after(process: subprocess.Popen, seconds: float, fields: Fields) -> Iterator[None]:
    def kill_process() -> None:
        fields["error"] = f"timed out after {seconds:.0f} s"
        _send_signal(process, signal.SIGKILL)

    timer = threading.Timer(seconds, kill_process)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _send_signal(process: subprocess.Popen, number: signal.Signals) -> None:
    """Signal the worker and its children, such as compiler processes."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, number)
