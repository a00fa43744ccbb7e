"""The metrics files and the callback. TensorBoard's own reader checks the events."""

import csv
import math
import sys
from dataclasses import replace
from functools import partial
from types import ModuleType

import jax
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rcnn_jax import InputError
from rcnn_jax.training import losses
from rcnn_jax.training.loop import fit
from rcnn_jax.training.runs import open_run
from tests.training import toy_task

pytestmark = pytest.mark.usefixtures("quick_compilation")

SETTINGS = replace(toy_task.SETTINGS, steps=8, validates_start=True)
STEPS, VALIDATION_STEPS = [*range(1, 9)], [0, 4, 6, 8]
TIMED_COLUMNS = ("time", "examples_per_second")


@pytest.fixture(autouse=True)
def disable_tensorflow_import(monkeypatch):
    """Select TensorBoard's reader for installations without TensorFlow, which is slow to import."""
    monkeypatch.setitem(sys.modules, "tensorboard.compat.notf", ModuleType("notf"))


def compute_loss(params, points, keys):
    return toy_task.compute_noisy_loss(params, points, keys) | {'=x, "é"': points[:, 0]}


def validate(step, params):
    return {"ap": step / 10, "bias": params["head"]["bias"][0]}


def train(directory, callback=None, save_every=math.inf):
    options = {"devices": jax.devices("cpu")[:1], "save_every": save_every, "callback": callback}
    with open_run(directory, **options) as run:
        stage = run.stage("fit")
        task = compute_loss, toy_task.make_params(), toy_task.sample_batch
        fit(stage, run.mesh, *task, SETTINGS, validate)
    return stage.directory


def raise_at(phase, step, metrics):
    if (metrics.phase, metrics.step) == (phase, step):
        raise InterruptedError


def read_columns(path):
    with path.open(encoding="utf-8", newline="") as file:
        header, *rows = csv.reader(file)
    return dict(zip(header, np.array(rows, float).T.tolist(), strict=True))


def assert_events_match_tables(directory):
    # Without purging, the reader reports every event in the files, including any duplicate.
    events = EventAccumulator(str(directory), purge_orphaned_data=False).Reload()
    tags = []
    for path in directory.glob("*.csv"):
        columns = read_columns(path)
        steps, times = columns.pop("step"), columns.pop("time")
        for tag, values in columns.items():
            actual = [(event.step, event.wall_time, event.value) for event in events.Scalars(tag)]
            assert actual == [*zip(steps, times, np.float32(values), strict=True)]
        tags += columns
    assert tags and sorted(events.Tags()["scalars"]) == sorted(tags)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    received = []
    return train(tmp_path_factory.mktemp("uninterrupted"), received.append), received


def test_files_hold_losses_learning_rate_throughput_and_validation(reference):
    directory, _ = reference
    training = read_columns(directory / "training.csv")
    assert training["step"] == STEPS
    batch_means = [
        toy_task.sample_batch(np.random.default_rng([0, step]), 6, step, slice(None))[0].mean(0)[0]
        for step in range(8)
    ]
    np.testing.assert_allclose(training['loss/=x, "é"'], batch_means, atol=1e-6)
    expected_totals = np.add(training["loss/square"], batch_means)
    np.testing.assert_allclose(training["loss"], expected_totals, atol=1e-5)
    expected_rates = np.repeat([1e-2, 1e-3, 1e-4, 1e-5], 2)
    np.testing.assert_allclose(training["learning_rate"], expected_rates, rtol=1e-5)
    assert min(training["examples_per_second"]) > 0
    validation = read_columns(directory / "validation.csv")
    assert validation["step"] == VALIDATION_STEPS
    assert validation["validation/ap"] == [0, 0.4, 0.6, 0.8]
    assert_events_match_tables(directory)


def test_callback_receives_every_row_in_order(reference):
    directory, received = reference
    assert [metrics.step for metrics in received] == sorted(STEPS + VALIDATION_STEPS)
    assert {(metrics.stage, metrics.total_steps) for metrics in received} == {("fit", 8)}
    for phase in ("training", "validation"):
        rows = [metrics.values for metrics in received if metrics.phase == phase]
        columns = read_columns(directory / f"{phase}.csv")
        del columns["step"], columns["time"]
        assert {name: [row[name] for row in rows] for name in rows[0]} == columns


@pytest.mark.parametrize(("save_every", "partial_row"), [(0, "1"), (0, "\0\0"), (math.inf, "")])
def test_resuming_neither_duplicates_nor_loses_rows(tmp_path, reference, save_every, partial_row):
    for phase, step in [("training", 3), ("validation", 6)]:  # after their rows were written
        with pytest.raises(InterruptedError):
            train(tmp_path, partial(raise_at, phase, step), save_every)
        for path in [*tmp_path.rglob("*.csv"), *tmp_path.rglob("events.*")]:
            path.write_bytes(path.read_bytes() + partial_row.encode())  # as after SIGKILL
    directory = train(tmp_path)
    for name in ("training.csv", "validation.csv"):
        actual, expected = (read_columns(parent / name) for parent in (directory, reference[0]))
        assert actual.keys() == expected.keys()
        assert all(actual[key] == expected[key] for key in expected if key not in TIMED_COLUMNS)
    assert_events_match_tables(directory)


@pytest.mark.parametrize("content", [None, b"step;time\n1;0,5\n", b"\xff\xfe"])
def test_run_resumes_with_a_warning_if_its_table_is_unreadable(tmp_path, caplog, content):
    with pytest.raises(InterruptedError):
        train(tmp_path, partial(raise_at, "training", 3), save_every=0)
    (path,) = tmp_path.rglob("training.csv")
    path.unlink() if content is None else path.write_bytes(content)
    train(tmp_path)
    assert read_columns(path)["step"] == STEPS[2:] and str(path) in caplog.text


def test_reused_stage_keeps_its_files_and_does_not_call_back(reference):
    directory, _ = reference
    modification_times = {path: path.stat().st_mtime_ns for path in directory.iterdir()}
    train(directory.parents[1], pytest.fail)
    assert {path: path.stat().st_mtime_ns for path in directory.iterdir()} == modification_times


def test_rows_are_readable_during_training_and_lag_behind_the_dispatched_step(
    tmp_path, monkeypatch
):
    dispatched_steps, lags, add_report = [], {}, losses.LossMonitor.add_report

    def record_dispatch(monitor, step, *arguments):
        dispatched_steps.append(step)
        add_report(monitor, step, *arguments)

    def check_last_row(metrics):
        (path,) = tmp_path.rglob(f"{metrics.phase}.csv")
        assert read_columns(path)["step"][-1] == metrics.step
        if metrics.phase == "training":
            lags[metrics.step] = dispatched_steps[-1] - metrics.step
        else:
            assert EventAccumulator(str(path.parent)).Reload().Scalars("validation/ap")

    monkeypatch.setattr(losses.LossMonitor, "add_report", record_dispatch)
    train(tmp_path, check_last_row)
    # The host waits for the latest step only before a validation.
    assert [step for step, lag in lags.items() if lag == 0] == VALIDATION_STEPS[1:]


def test_callback_must_be_callable(tmp_path):
    with pytest.raises(InputError, match="callback"):
        train(tmp_path, [print])
