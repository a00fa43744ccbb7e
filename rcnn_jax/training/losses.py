"""Checks a training run's losses for divergence, and stores them for the loss curves."""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import compress
from statistics import fmean
from typing import NamedTuple
from zipfile import BadZipFile

import jax
import numpy as np

from rcnn_jax.errors import DivergenceError
from rcnn_jax.structs import Array
from rcnn_jax.training import hosts
from rcnn_jax.training.checkpoints import sync_to_disk
from rcnn_jax.training.stage import Stage

HISTORY_FILE = "losses.npz"
MAX_PENDING_STEPS = 4
"""The number of steps that the host may dispatch before it reads the first one's losses."""
STATUS_WINDOW_STEPS = 50
MAX_CURVE_POINTS = 100

type LossCurves = dict[str, list[float]]
"""Each loss term's means over equal intervals of steps. ``step`` holds each interval's end."""


class StepReport(NamedTuple):
    """The metrics of one training step."""

    losses: dict[str, Array]
    """Each loss term for each example, ``[B]``."""
    gradient_norm: Array
    """The gradient's global L2 norm, before any clipping."""


class LossMonitor:
    """Records each step's losses, and raises ``DivergenceError`` if one is not finite.

    A report is read ``MAX_PENDING_STEPS`` steps late, so the devices never wait for the host.

    Args:
        stage: holds the loss history.
        on_losses: is called with the step and each term's mean, once a report has been checked.
    """

    def __init__(self, stage: Stage, on_losses: Callable[[int, dict[str, float]], None]) -> None:
        self._on_losses = on_losses
        self._pending: deque[tuple[int, StepReport, Sequence[str]]] = deque()
        self._stage, self._history = stage, defaultdict(list, _load_history(stage))

    def add_report(self, step: int, report: StepReport, image_ids: Sequence[str]) -> None:
        """Queue the ``report`` of the one-based ``step``, whose batch holds ``image_ids``."""
        self._pending.append((step, jax.copy_to_host_async(report), image_ids))
        if len(self._pending) > MAX_PENDING_STEPS:
            self._read_report(*self._pending.popleft())

    def read_pending_reports(self) -> None:
        """Wait for all queued reports, and check them."""
        while self._pending:
            self._read_report(*self._pending.popleft())

    def save_history(self) -> None:
        """Write the losses. Call it before each checkpoint, so that they cover all its steps."""
        self.read_pending_reports()
        temporary_path = self._stage.directory / "part.npz"
        np.savez(temporary_path, allow_pickle=False, **self._history)
        sync_to_disk(temporary_path)
        temporary_path.replace(self._stage.directory / HISTORY_FILE)

    def format_status(self) -> str:
        """Format the mean total loss of the last ``STATUS_WINDOW_STEPS`` steps."""
        means = [fmean(losses[-STATUS_WINDOW_STEPS:]) for losses in self._history.values()]
        return f"loss {sum(means):.3f}" if means else ""

    def _read_report(self, step: int, report: StepReport, image_ids: Sequence[str]) -> None:
        report, batch_size = jax.device_get(report), len(image_ids)
        terms = {f"{name} loss": losses[:batch_size] for name, losses in report.losses.items()}
        for term, values in {
            **terms,
            "gradient": np.full(batch_size, report.gradient_norm),
        }.items():
            if failed_ids := sorted(set(compress(image_ids, ~np.isfinite(values)))):
                raise DivergenceError(
                    f"step {step}: the {term} is not finite on images {', '.join(failed_ids)}. "
                    "The last valid checkpoint is kept. Try a lower learning rate."
                )
        means = {name: float(losses[:batch_size].mean()) for name, losses in report.losses.items()}
        for name, mean in means.items():
            self._history[f"{name} loss"].append(mean)
        self._on_losses(step, means)


def load_loss_curves(stage: Stage, earlier: LossCurves | None = None) -> LossCurves:
    """Load the loss curves of the steps that ``fit`` has saved in ``stage``.

    Args:
        stage: a training stage. Only the first host has its losses.
        earlier: the curves of a preceding stage, which are prepended if they have the same terms.
    """
    curves: LossCurves = {}
    for term, losses in _load_history(stage).items():
        intervals = np.array_split(losses, min(MAX_CURVE_POINTS, len(losses)))
        curves["step"] = np.cumsum([*map(len, intervals)]).tolist()
        curves[term] = [float(f"{interval.mean():.4g}") for interval in intervals]
    if not earlier or earlier.keys() != curves.keys():
        return curves
    curves["step"] = [earlier["step"][-1] + step for step in curves["step"]]
    return {term: earlier[term] + curves[term] for term in curves}


def _load_history(stage: Stage) -> dict[str, list[float]]:
    path, step_count = stage.directory / HISTORY_FILE, stage.completed_count
    if step_count and hosts.is_first():
        with suppress(OSError, EOFError, ValueError, BadZipFile), np.load(path) as history:
            return {term: losses[:step_count].tolist() for term, losses in history.items()}
    return {}  # Training can resume without its loss history.
