"""Worker jobs that run the ``paper`` preset and log when each of its stages starts."""

import json
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

import jax
import numpy as np
from numba.core import event as numba_event

from benchmarks import caffenet_weights
from benchmarks.accelerator import synthetic_voc
from benchmarks.accelerator.sizes import Sizes
from benchmarks.accelerator.timeline import EventLog
from benchmarks.hooks import observe_passes, replace_function
from benchmarks.worker import Channel
from experiments import voc07
from rcnn_jax import stages
from rcnn_jax.training.checkpoints import save_tree

STAGE_OF_FUNCTION: dict[Callable[..., Any], str] = {
    voc07.open_splits: "opening",
    voc07.make_initial_model: "estimate",
    voc07.load_proposals: "proposals",
    stages.finetune: "fine-tune",
    stages.train_svms: "feature scale",
    stages.train_regressors: "regression",
    stages.detect: "test",
    voc07.write_outputs: "scoring and report",
}
STAGE_OF_RUN_STAGE = {"positives": "positives", "mine negatives": "mining"}
"""The stages that start inside ``train_svms``, by the name that ``Run.stage`` receives."""


def write_inputs(_: Channel, directory: Path, sizes: Sizes) -> None:
    """Write random CaffeNet weights and a generated VOC data set under ``directory``."""
    caffenet_weights.write_onnx(directory / "caffenet.onnx", sizes.caffenet_width)
    synthetic_voc.write_dataset(directory / "VOC2007", sizes.train_images, sizes.test_images)


def run_paper_preset(channel: Channel, directory: Path, sizes: Sizes, event_path: Path) -> None:
    """Run the experiment's command on the files of ``write_inputs``."""
    log, find_proposals = EventLog(event_path), stages.find_proposals

    def count_proposals(*arguments: Any) -> Any:
        proposals = find_proposals(*arguments)
        channel.report(proposals_per_image=float(np.mean([*map(len, proposals)])))
        return proposals

    with ExitStack() as hooks:
        _log_stages(log, hooks)
        _log_fixed_costs(log, hooks)
        _log_passes(log, hooks)
        hooks.enter_context(replace_function(find_proposals, count_proposals))
        voc07.main(
            [
                "paper",
                f"--data={directory / 'VOC2007'}",
                f"--weights={directory / 'caffenet.onnx'}",
                f"--run-dir={directory / 'run'}",
                f"--finetune.steps={sizes.finetune_steps}",
                *sizes.experiment_options,
            ]
        )
    log.add_event("end", time=time.time())
    channel.report(map=json.loads((directory / "run/results.json").read_text())["map"])
    memory = jax.local_devices()[0].memory_stats() or {}
    channel.report(peak_device_bytes=memory.get("peak_bytes_in_use"))


def _log_stages(log: EventLog, hooks: ExitStack) -> None:
    def wrap_stage(function: Callable[..., Any], name: str) -> Callable[..., Any]:
        def start_stage(*arguments: Any, **options: Any) -> Any:
            log.add_event("stage", name=name, time=time.time())
            return function(*arguments, **options)

        return start_stage

    for function, name in STAGE_OF_FUNCTION.items():
        hooks.enter_context(replace_function(function, wrap_stage(function, name)))
    open_stage = stages.Run.stage

    def open_and_log_stage(run: stages.Run, name: str, *inputs: Any, **options: Any) -> Any:
        if name in STAGE_OF_RUN_STAGE:
            log.add_event("stage", name=STAGE_OF_RUN_STAGE[name], time=time.time())
        return open_stage(run, name, *inputs, **options)

    hooks.enter_context(patch.object(stages.Run, "stage", open_and_log_stage))


def _log_fixed_costs(log: EventLog, hooks: ExitStack) -> None:
    """Log compilation, the hashing of weights into stage keys, and checkpoint writes."""

    def on_jax_event(event: str, start_time: float, end_time: float, **_: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            log.add_event("compile", start=start_time, end=end_time)

    jax.monitoring.register_event_time_span_listener(on_jax_event)
    hooks.enter_context(numba_event.install_listener("numba:compiler_lock", _NumbaListener(log)))

    def wrap_fixed_cost(function: Callable[..., Any]) -> Callable[..., Any]:
        def call_and_log(*arguments: Any, **options: Any) -> Any:
            start, result = time.time(), function(*arguments, **options)
            if threading.current_thread() is threading.main_thread():
                log.add_event("fixed", start=start, end=time.time())
            return result

        return call_and_log

    hooks.enter_context(patch.object(stages.Run, "stage", wrap_fixed_cost(stages.Run.stage)))
    hooks.enter_context(replace_function(save_tree, wrap_fixed_cost(save_tree)))


def _log_passes(log: EventLog, hooks: ExitStack) -> None:
    """Log the time at each tenth of a pass, which shows its rate apart from its setup."""

    def on_item(name: str, index: int, total: int) -> None:
        if index % max(1, total // 10) == 0 or index == total - 1:
            log.add_event("item", name=name, index=index, total=total, time=time.time())

    def on_start(name: str) -> None:
        if name == "proposals":  # The test images' pass follows training on an accelerator.
            log.add_event("stage", name=name, time=time.time())

    hooks.enter_context(observe_passes(on_item, on_start))


class _NumbaListener(numba_event.Listener):
    """Logs the intervals in which any thread holds or waits for numba's compiler lock."""

    def __init__(self, log: EventLog) -> None:
        self._log, self._lock = log, threading.Lock()
        self._depth, self._start = 0, 0.0

    def on_start(self, event: Any) -> None:
        with self._lock:
            self._start = self._start if self._depth else time.time()
            self._depth += 1

    def on_end(self, event: Any) -> None:
        with self._lock:
            self._depth -= 1
            if not self._depth:
                self._log.add_event("compile", start=self._start, end=time.time())
