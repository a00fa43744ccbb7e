"""Selects the accelerator benchmark's rows, runs them, and writes the results as they arrive."""

import importlib.util
import json
import math
import signal
import sys
import tempfile
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from benchmarks.accelerator import static, tables, timed
from benchmarks.accelerator.comparisons import COMPARISONS
from benchmarks.accelerator.pool import Fields, Job, WorkerPool
from benchmarks.accelerator.sizes import Sizes
from benchmarks.environments import install_peers
from benchmarks.selection import select_names
from rcnn_jax.kernels import get_core_count

TIME_LIMIT_SECONDS = 560
"""Leaves a margin within ten minutes for the start-up and the report."""
MAX_WORKERS = 12


def run_accelerator_benchmark(
    output_directory: Path,
    only: Sequence[str] = (),
    peer_python: Path | None = None,
    time_limit_seconds: float = TIME_LIMIT_SECONDS,
    *,
    dry_run_sizes: Sizes | None = None,
) -> None:
    """Write ``table.md``, ``results.json`` and ``log.txt``, and exit with an error on a failure.

    With ``dry_run_sizes``, the timed rows run at those sizes even on a CPU.
    """
    output_directory.mkdir(parents=True, exist_ok=True)
    log_path = output_directory / "log.txt"
    log_path.write_text("")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))  # so that workers are killed
    pool = WorkerPool(log_path, time_limit_seconds=time_limit_seconds)
    rows: dict[str, Fields] = {}
    with tempfile.TemporaryDirectory() as directory, closing(pool):
        host = pool.run(Job("device", "benchmarks.accelerator.measurements:describe_device"))
        if "error" in host:
            raise SystemExit(f"cannot start JAX: {host['error']}; see {log_path}")
        is_static = host["platform"] == "cpu" and not dry_run_sizes
        host |= {"is_static": is_static, "core_count": get_core_count()}
        all_names = static.NAMES if is_static else [timed.EXPERIMENT, *COMPARISONS]
        names = select_names(all_names, only) if only else all_names

        def save_row(name: str, fields: Fields) -> None:
            rows[name] = fields
            ordered = {name: rows[name] for name in names if name in rows}
            results = json.dumps({"host": host, "rows": ordered})
            (output_directory / "results.json").write_text(results + "\n")
            (output_directory / "table.md").write_text(tables.format_report(host, ordered))

        if is_static:
            static.run_static_jobs(pool, names, host["jax"], save_row)
        else:
            max_workers = min(MAX_WORKERS, max(1, get_core_count() * 3 // 4))
            sizes = dry_run_sizes or Sizes()
            run = timed.TimedRun(
                pool, Path(directory), sizes, host["platform"], max_workers, save_row
            )
            comparisons = [name for name in names if name in COMPARISONS]
            if timed.EXPERIMENT in names:
                run.run_experiment(timed.EXPERIMENT_TIMEOUT_SECONDS if comparisons else math.inf)
            if comparisons:
                with pool.pause_time_limit():
                    peer_python = peer_python or _find_peer_python()
                run.run_comparisons(comparisons, peer_python.absolute())
    print((output_directory / "table.md").read_text())
    if failures := tables.list_failures(rows):
        raise SystemExit(f"{len(failures)} job(s) failed; see {log_path}")


def _find_peer_python() -> Path:
    has_peers = all(map(importlib.util.find_spec, ("torch", "torchvision")))
    return Path(sys.executable) if has_peers else install_peers()
