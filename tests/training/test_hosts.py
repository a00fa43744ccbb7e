"""Real processes and signals. The hosts connect over loopback and share no run directory."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest

from rcnn_jax import InputError, stages
from rcnn_jax.cli.failures import report_failures
from rcnn_jax.training import hosts
from tests import tiny
from tests.training import jobs

pytestmark = pytest.mark.usefixtures("quick_compilation")

TIMEOUT_SECONDS = 600


@pytest.fixture
def launch_two_hosts(tmp_path):
    processes = []

    def launch(job_name):
        with socket.create_server(("127.0.0.1", 0)) as server:
            address = f"127.0.0.1:{server.getsockname()[1]}"
        environment = os.environ | {
            hosts.HOST_COUNT_VARIABLE: "2",
            hosts.COORDINATOR_VARIABLE: address,
        }
        environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
        options = {"cwd": Path(__file__).parents[2], "stderr": subprocess.PIPE, "text": True}
        for index in "01":
            command = [sys.executable, "-m", jobs.__name__, job_name, tmp_path / f"host{index}"]
            processes.append(
                subprocess.Popen(
                    command, env=environment | {hosts.HOST_INDEX_VARIABLE: index}, **options
                )
            )
        return processes[-2:]

    yield launch
    for process in processes:
        process.kill()


def wait_for_exit(processes):
    outputs = [process.communicate(timeout=TIMEOUT_SECONDS)[1] for process in processes]
    return [process.returncode for process in processes], outputs


def wait_for_file(path, processes):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not path.exists():
        assert time.monotonic() < deadline
        assert all(process.poll() is None for process in processes), wait_for_exit(processes)
        time.sleep(0.01)


def test_two_hosts_shard_every_stage_and_match_one_host(launch_two_hosts, tmp_path):
    processes = launch_two_hosts("stages")
    with stages.open_run(tmp_path / "one host", devices=jax.devices("cpu")[:1]) as run:
        expected, _ = jobs.run_all_stages(run)
    statuses, outputs = wait_for_exit(processes)
    assert statuses == [0, 0], outputs
    assert "proposals" in outputs[0] and "proposals" not in outputs[1]

    first, second = (dict(np.load(tmp_path / f"host{index}.npz")) for index in (0, 1))
    assert [len(arrays.pop("searched_ids")) for arrays in (first, second)] == [3, 2]
    tiny.assert_close(second, first, tolerance=0)
    actual = jax.tree.unflatten(jax.tree.structure(expected), first.values())
    tiny.assert_close(actual["exact"], expected["exact"])
    tiny.assert_close(actual["solved"], expected["solved"], 0.05)  # 1% solver tolerance
    assert not (tmp_path / "host1").exists()
    (table,) = tmp_path.glob("host0/stages/toy-*/training.csv")
    assert np.genfromtxt(table, delimiter=",", names=True)["step"].tolist() == [1, 2, 3, 4, 5, 6]


def test_job_resumes_after_sigterm_host_failure_and_sigint(launch_two_hosts, tmp_path):
    def get_saved_count():
        (checkpoint,) = tmp_path.glob("host0/stages/squares-*/*")
        return int(checkpoint.name)

    processes = launch_two_hosts("squares")
    wait_for_file(tmp_path / "item-41", processes)
    processes[1].send_signal(signal.SIGTERM)
    statuses, outputs = wait_for_exit(processes)
    assert statuses == [143, 143], outputs
    saved_count = get_saved_count()
    assert 0 < saved_count < jobs.SQUARE_COUNT // 2

    for path in tmp_path.glob("item-*"):
        path.unlink()
    processes = launch_two_hosts("squares")
    wait_for_file(tmp_path / f"item-{saved_count + 41}", processes)
    processes[1].kill()
    statuses, outputs = wait_for_exit(processes)
    assert statuses == [1, -signal.SIGKILL]
    assert "error: " in outputs[0] and "Traceback" not in outputs[0]
    assert min(int(path.name[5:]) for path in tmp_path.glob("item-*")) == saved_count

    def send_sigint(index):
        if index == 300:
            os.kill(os.getpid(), signal.SIGINT)

    # One host, which is this process, continues. A background shell starts it with SIGINT ignored.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with stages.open_run(tmp_path / "host0") as run:
            with pytest.raises(SystemExit) as exit_info, report_failures():
                jobs.sum_squares(run, send_sigint)
            assert exit_info.value.code == 130 and 250 < get_saved_count() < jobs.SQUARE_COUNT
            expected = sum(index**2 for index in range(jobs.SQUARE_COUNT))
            assert jobs.sum_squares(run, lambda index: None) == expected
    finally:
        signal.signal(signal.SIGINT, previous_handler)


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        (hosts.HOST_COUNT_VARIABLE, "two"),
        (hosts.HOST_COUNT_VARIABLE, "0"),
        (hosts.HOST_INDEX_VARIABLE, "2"),
        (hosts.COORDINATOR_VARIABLE, "127.0.0.1"),
    ],
)
def test_invalid_environment_variable_is_named(monkeypatch, variable, value):
    monkeypatch.setattr(jax.distributed, "initialize", pytest.fail)
    valid = {
        hosts.HOST_COUNT_VARIABLE: "2",
        hosts.HOST_INDEX_VARIABLE: "0",
        hosts.COORDINATOR_VARIABLE: "127.0.0.1:1",
    }
    for name, text in (valid | {variable: value}).items():
        monkeypatch.setenv(name, text)
    with pytest.raises(InputError, match=rf"{variable}\b"):
        hosts.join()
