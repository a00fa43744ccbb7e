"""An experiment's event log, and each stage's time, GPU utilisation and projected time."""

import json
import threading
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.accelerator.sizes import PAPER_STEPS, VOC_TEST_IMAGES, VOC_TRAIN_IMAGES, Sizes

RESOLUTION_SECONDS = 0.001

type Event = dict[str, Any]


class EventLog:
    """A line-buffered JSON Lines file, so that the events survive a killed process."""

    def __init__(self, path: Path) -> None:
        self._file, self._lock = path.open("a", buffering=1), threading.Lock()

    def add_event(self, kind: str, **fields: Any) -> None:
        """Append one event. This is thread-safe."""
        with self._lock:
            self._file.write(json.dumps({"kind": kind, **fields}) + "\n")


def read_events(path: Path) -> list[Event]:
    """Return the complete events in ``path``, or none if it does not exist."""
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


class StageTime(NamedTuple):
    """One stage's measured time, and its projection to all of VOC 2007."""

    name: str
    seconds: float
    compile_seconds: float
    fixed_seconds: float  # includes compile_seconds
    busy_seconds: float | None
    projected_seconds: float
    projected_busy_seconds: float | None


def get_scale_factors(sizes: Sizes) -> dict[str, float]:
    """Return the ratio of each stage's work on all of VOC 2007 to its work at ``sizes``."""
    train, test = VOC_TRAIN_IMAGES / sizes.train_images, VOC_TEST_IMAGES / sizes.test_images
    both = (VOC_TRAIN_IMAGES + VOC_TEST_IMAGES) / (sizes.train_images + sizes.test_images)
    return {
        "start-up": 1,
        "opening": both,
        "estimate": 1,
        "proposals": both,
        "fine-tune": PAPER_STEPS / sizes.finetune_steps,
        "feature scale": 1,  # It samples 200 images of any data set.
        "positives": train,
        "mining": train,
        "regression": train,
        "test": test,
        "scoring and report": test,
    }


def summarize_stages(
    events: Sequence[Event],
    utilization: Sequence[tuple[float, float]],
    scale_factors: dict[str, float],
) -> list[StageTime]:
    """Return the time of each stage up to the first ``end`` event.

    Args:
        events: in the order of their logging. ``compile`` and ``fixed`` intervals may overlap,
            and the projection counts their union once.
        utilization: samples of the time and the GPU's utilisation. It may be empty.
        scale_factors: for each stage name, the multiplier of its remaining time.
    """
    starts = [event for event in events if event["kind"] == "stage"]
    end = next(event for event in events if event["kind"] == "end")
    times = np.arange(starts[0]["time"] + RESOLUTION_SECONDS / 2, end["time"], RESOLUTION_SECONDS)

    def make_mask(*kinds: str) -> np.ndarray:
        mask = np.zeros(len(times), bool)
        for event in events:
            if event["kind"] in kinds:
                mask[slice(*np.searchsorted(times, [event["start"], event["end"]]))] = True
        return mask

    stage_masks: dict[str, np.ndarray] = {}
    for start, following in pairwise([*starts, end]):
        mask = (start["time"] <= times) & (times < following["time"])
        stage_masks[start["name"]] = stage_masks.get(start["name"], False) | mask
    is_compiling, is_fixed = make_mask("compile"), make_mask("compile", "fixed")
    samples = np.array(utilization)
    busy = np.interp(times, samples[:, 0], samples[:, 1]) if utilization else None

    def summarize_stage(name: str, mask: np.ndarray) -> StageTime:
        measured = RESOLUTION_SECONDS * mask
        projected = measured * np.where(is_fixed, 1, scale_factors[name])
        return StageTime(
            name,
            float(measured.sum()),
            float(measured[is_compiling].sum()),
            float(measured[is_fixed].sum()),
            None if busy is None else float(measured @ busy),
            float(projected.sum()),
            None if busy is None else float(projected @ busy),
        )

    return [summarize_stage(name, mask) for name, mask in stage_masks.items()]
