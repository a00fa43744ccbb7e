"""Collects the metrics of a training stage on the first host, without waiting for a device."""

import logging
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import jax
import numpy as np

from rcnn_jax.training import hosts
from rcnn_jax.training.metrics import Metrics, MetricsWriter, Phase, open_metrics_writer
from rcnn_jax.training.optimizers import TrainingSettings, make_schedule
from rcnn_jax.training.stage import Stage

logger = logging.getLogger(__name__)

THROUGHPUT_WINDOW_STEPS = 50
"""Losses reach the host in bursts, so a single step's interval does not measure its duration."""


class MetricsTracker:
    """Passes metrics to the stage's files and callback. It does nothing outside ``open_files``."""

    def __init__(self, stage: Stage, settings: TrainingSettings) -> None:
        self._stage, self._settings = stage, settings
        self._writer: MetricsWriter | None = None
        self._timestamps: deque[float] = deque(maxlen=THROUGHPUT_WINDOW_STEPS + 1)

    @contextmanager
    def open_files(self) -> Iterator[None]:
        """Open the files, if this is the first host and steps remain. All hosts must call it."""
        stage, settings = self._stage, self._settings
        if (completed_steps := stage.completed_count) == settings.steps or not hosts.is_first():
            yield
            return
        compute_rates = jax.jit(jax.vmap(make_schedule(settings)))
        self._learning_rates = np.asarray(compute_rates(np.arange(settings.steps)))
        with open_metrics_writer(stage.directory, completed_steps) as self._writer:
            logger.info("%s: writing CSV and TensorBoard logs to %s", stage.name, stage.directory)
            self._timestamps.append(time.perf_counter())
            yield

    def record_losses(self, step: int, losses: Mapping[str, float]) -> None:
        """Record the mean of each loss term in the one-based ``step``, and the current rates."""
        if self._writer:
            self._timestamps.append(now := time.perf_counter())
            example_count = (len(self._timestamps) - 1) * self._settings.batch_size
            values = {
                "loss": sum(losses.values()),
                **{f"loss/{name}": value for name, value in losses.items()},
                "learning_rate": self._learning_rates[step - 1],
                "examples_per_second": example_count / (now - self._timestamps[0]),
            }
            self._record_values("training", step, values)

    def record_validation(self, step: int, metrics: Mapping[str, float]) -> None:
        """Record the ``metrics`` of the parameters after ``step`` steps."""
        values = {f"validation/{name}": value for name, value in metrics.items()}
        self._record_values("validation", step, values)

    def sync_files(self) -> None:
        """Make the recorded rows durable. Call it before each checkpoint."""
        if self._writer:
            self._writer.sync_files()

    def _record_values(self, phase: Phase, step: int, values: Mapping[str, float]) -> None:
        if self._writer:
            values = {name: float(f"{float(value):.7g}") for name, value in values.items()}
            metrics = Metrics(self._stage.name, phase, step, self._settings.steps, values)
            self._writer.write_metrics(metrics)
            if self._stage.callback:
                self._stage.callback(metrics)
