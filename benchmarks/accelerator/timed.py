"""Schedules the rows that are timed on a device: the ``paper`` preset, then the comparisons."""

import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import inputs
from benchmarks.accelerator import timeline
from benchmarks.accelerator.comparisons import COMPARISONS, Comparison
from benchmarks.accelerator.pool import Fields, Job, WorkerPool
from benchmarks.accelerator.sizes import Sizes
from benchmarks.accelerator.utilization import sample_utilization

EXPERIMENT = "paper preset"
EXPERIMENT_TIMEOUT_SECONDS = 330
"""Applies when other rows follow. Otherwise the experiment has the whole time limit."""
SHARED_DEVICE_ENVIRONMENT = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.25",
    "TORCHINDUCTOR_COMPILE_THREADS": "4",
    "OMP_NUM_THREADS": "4",
}

type SaveRow = Callable[[str, Fields], None]


@dataclass(frozen=True)
class TimedRun:
    """Runs the timed rows in ``pool``, and passes each result to ``save_row``."""

    pool: WorkerPool
    directory: Path  # temporary
    sizes: Sizes
    platform: str
    max_workers: int
    save_row: SaveRow

    def run_experiment(self, timeout_seconds: float) -> None:
        """Save the stage times, including those of the stages before a failure."""
        module, arguments = "benchmarks.accelerator.experiment", (self.directory, self.sizes)
        fields = self.pool.run(Job("generated VOC", f"{module}:write_inputs", arguments, 90))
        if "error" in fields:
            self.save_row(EXPERIMENT, fields)
            return
        event_path = self.directory / "events.jsonl"
        job = Job(
            EXPERIMENT,
            f"{module}:run_paper_preset",
            (*arguments, event_path),
            timeout_seconds,
            environment=self._make_cold_caches(EXPERIMENT),
        )
        with sample_utilization() as utilization:
            start: timeline.Event = {"kind": "stage", "name": "start-up", "time": time.time()}
            fields = self.pool.run(job)
            end = {"kind": "end", "time": time.time()}
        events = [start, *timeline.read_events(event_path), end]
        scale_factors = timeline.get_scale_factors(self.sizes)
        stages = timeline.summarize_stages(events, utilization, scale_factors)
        fields["stages"] = [stage._asdict() for stage in stages]
        # For diagnosis, in seconds from the start.
        fields["items"] = [
            (event["name"], event["index"], event["total"], round(event["time"] - start["time"], 3))
            for event in events
            if event["kind"] == "item"
        ]
        fields["utilization"] = [
            (round(timestamp - start["time"], 1), fraction) for timestamp, fraction in utilization
        ]
        self.save_row(EXPERIMENT, fields)

    def run_comparisons(self, names: Sequence[str], peer_python: Path) -> None:
        """Save each row whenever one of its sides finishes. The slowest jobs start first."""
        weights_path = self.directory / "mask_rcnn.pth"
        with ThreadPoolExecutor(self.max_workers) as threads:
            weights: Future[Fields] | None = None
            if any(COMPARISONS[name].needs_mask_weights for name in names):
                job = Job(
                    "Mask R-CNN weights",
                    "benchmarks.peers.accelerator:save_mask_weights",
                    (inputs.make_image(0), weights_path),
                    python=peer_python,
                    environment=SHARED_DEVICE_ENVIRONMENT | {"PEER_PLATFORM": self.platform},
                )
                weights = threads.submit(self.pool.run, job)

            def run_side(name: str, side: str) -> Fields:
                comparison = COMPARISONS[name]
                arguments = comparison.make_inputs(self.sizes)
                if weights and comparison.needs_mask_weights:
                    if error := weights.result().get("error"):
                        return {"error": f"cannot create the weights: {error}"}
                    arguments = weights_path, *arguments
                return self.pool.run(self._make_job(name, side, arguments, peer_python))

            futures = {
                threads.submit(run_side, name, side): (name, side)
                for name in sorted(names, key=lambda name: -COMPARISONS[name].timeout_seconds)
                for side in COMPARISONS[name].sides
            }
            rows: dict[str, dict[str, Fields]] = {name: {} for name in names}
            try:
                for future in as_completed(futures):
                    (name, side), error = futures[future], future.exception()
                    rows[name][side] = {"error": repr(error)} if error else future.result()
                    self.save_row(name, check_answers(COMPARISONS[name], rows[name]))
            except BaseException:
                self.pool.close()  # The executor waits for its threads.
                raise

    def _make_job(self, name: str, side: str, arguments: tuple[Any, ...], peer_python: Path) -> Job:
        comparison, job_name = COMPARISONS[name], f"{name} ({side})"
        environment = SHARED_DEVICE_ENVIRONMENT | self._make_cold_caches(job_name)
        arguments, timeout_seconds = (self.sizes, *arguments), comparison.timeout_seconds
        if side == "ours":
            target = f"benchmarks.accelerator.measurements:{comparison.function}"
            return Job(job_name, target, arguments, timeout_seconds, environment=environment)
        return Job(
            job_name,
            f"benchmarks.peers.accelerator:{comparison.function}",
            (*arguments, side == "compiled"),
            timeout_seconds,
            peer_python,
            environment | {"PEER_PLATFORM": self.platform},
        )

    def _make_cold_caches(self, job_name: str) -> dict[str, str]:
        """Return variables for empty caches, whose locks no suspended worker can hold."""
        directory = self.directory / "".join(filter(str.isalnum, job_name))
        names = "JAX_COMPILATION_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"
        return {name: str(directory / name.lower()) for name in names}


def check_answers(comparison: Comparison, sides: dict[str, Fields]) -> Fields:
    """Replace each side's arrays by the ``answer_error`` from the eager side's reference."""
    reference, checked = sides.get("eager", {}).get("reference"), {}
    for side, fields in sides.items():
        checked[side] = {k: v for k, v in fields.items() if k not in ("answer", "reference")}
        if reference is not None and "answer" in fields:
            try:
                answer_error = comparison.measure_error(fields["answer"], reference)
            except (IndexError, ValueError):  # The shapes are incompatible.
                answer_error = math.inf
            checked[side]["answer_error"] = answer_error
    library = checked.get("ours", {})
    if "answer_error" in library and not library["answer_error"] <= comparison.tolerance:
        library.setdefault("error", f"the answer's error exceeds {comparison.tolerance:g}")
    return {"sides": checked}
