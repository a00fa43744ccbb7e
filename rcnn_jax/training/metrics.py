"""Writes a training stage's metrics as CSV and as TensorBoard events, and calls its callback."""

import csv
import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import IO, Literal, NamedTuple, get_args

from rcnn_jax.utils.outputs import write_atomically

logger = logging.getLogger(__name__)

EVENT_FILE_PREFIX = "events.out.tfevents."
SYNC_INTERVAL_SECONDS = 5
"""The minimum time between the flushes that make new events visible to TensorBoard."""

Phase = Literal["training", "validation"]
type _Row = Mapping[str, float]  # step, time, and the metrics


class Metrics(NamedTuple):
    """The metrics of one training step or of one validation, as a callback receives them."""

    stage: str
    """The stage's name, such as ``fine-tune``."""
    phase: Phase
    """Whether the values are those of the step's batch, or of the held-out images after it."""
    step: int
    """The number of steps that the stage has completed."""
    total_steps: int
    """The number of steps in the stage."""
    values: dict[str, float]
    """The values by name, such as ``loss``, ``loss/class`` or ``validation/ap``."""


type MetricsCallback = Callable[[Metrics], object]
"""Is called with each step's and each validation's ``Metrics``. Its result is ignored."""


class MetricsWriter:
    """Appends rows to a CSV file for each phase, and to one event file."""

    def __init__(self, tables: Mapping[Phase, "_Table"], events: "_EventFile") -> None:
        self._tables, self._events, self._next_sync_time = tables, events, 0.0

    def write_metrics(self, metrics: Metrics) -> None:
        """Append ``metrics``, with the current time."""
        row = {"step": metrics.step, "time": round(time.time(), 3), **metrics.values}
        self._tables[metrics.phase].write_row(row)
        self._events.write_row(row)
        if metrics.phase == "validation" or time.monotonic() >= self._next_sync_time:
            self.sync_files()

    def sync_files(self) -> None:
        """Write all rows through to the disk."""
        for table in self._tables.values():
            os.fsync(table.file.fileno())
        self._events.records.flush()
        self._next_sync_time = time.monotonic() + SYNC_INTERVAL_SECONDS


@contextmanager
def open_metrics_writer(directory: Path, completed_steps: int) -> Iterator[MetricsWriter]:
    """Open the metrics files in ``directory``, to continue after ``completed_steps`` steps.

    The rows of later steps are removed, since training repeats those steps. The event file is
    rebuilt from the CSV files, so it has each step once for any reader.
    """
    for stale_path in directory.glob(f"{EVENT_FILE_PREFIX}*"):
        stale_path.unlink()
    with ExitStack() as stack:
        events = _EventFile(directory / f"{EVENT_FILE_PREFIX}{time.time():.6f}")
        stack.enter_context(closing(events.records))
        tables, earlier_rows = {}, []
        for phase in get_args(Phase):
            path = directory / f"{phase}.csv"
            rows = _read_rows(path, completed_steps) if completed_steps else []
            with write_atomically(path) as file:
                table = _Table(file)
                for row in rows:
                    table.write_row(row)
                os.fsync(file.fileno())
            file = stack.enter_context(path.open("a", encoding="utf-8"))
            tables[phase] = _Table(file, table.columns)
            earlier_rows += rows
        for row in sorted(earlier_rows, key=lambda row: row["step"]):
            events.write_row(row)
        yield MetricsWriter(tables, events)


class _Table:
    """A CSV file whose header is written with its first row, unless ``columns`` are given."""

    def __init__(self, file: IO[str], columns: tuple[str, ...] = ()) -> None:
        self.file, self.columns = file, columns
        self._writer = csv.writer(file, lineterminator="\n")

    def write_row(self, row: _Row) -> None:
        if not self.columns:
            self.columns = tuple(row)
            self._writer.writerow(self.columns)
        self._writer.writerow(map(row.get, self.columns))
        self.file.flush()


class _EventFile:
    """A TensorBoard event file. ``SummaryWriter`` would add a thread and the host's name."""

    def __init__(self, path: Path) -> None:
        from tensorboardX import RecordWriter
        from tensorboardX.proto.event_pb2 import Event

        # tensorboardX would take a relative path that starts with "s3:" or "gs:" for a URL.
        self.records, self._make_event = RecordWriter(str(path.absolute())), Event
        header = Event(wall_time=time.time(), file_version="brain.Event:2")
        self.records.write(header.SerializeToString())

    def write_row(self, row: _Row) -> None:
        event = self._make_event(step=int(row["step"]), wall_time=row["time"])
        for name, value in row.items():
            if name not in ("step", "time"):
                event.summary.value.add(tag=name, simple_value=value)
        self.records.write(event.SerializeToString())


def _read_rows(path: Path, last_step: int) -> list[_Row]:
    """Read the rows up to ``last_step``. Training can resume without those that are damaged."""
    rows: list[_Row] = []
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            for row in csv.DictReader(file):
                if None in row.values() or int(row["step"]) > last_step:  # truncated, or later
                    break
                values = {name: float(text) for name, text in row.items()}
                rows.append(values | {"step": int(row["step"]), "time": values["time"]})
    except (FileNotFoundError, KeyError, TypeError, ValueError, csv.Error) as error:
        logger.warning(f"{path}: only {len(rows)} earlier rows are readable ({error})")
    return rows
