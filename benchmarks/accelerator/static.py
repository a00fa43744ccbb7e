"""Schedules the rows that need no accelerator: compiled programs' costs, and the host's costs."""

import os
import subprocess
from collections.abc import Callable, Sequence

from benchmarks.accelerator.pool import Fields, Job, WorkerPool
from benchmarks.accelerator.programs import PROGRAMS
from benchmarks.environments import install_cuda_plugin

HOST_COSTS = {"Host in mining, 2,300 regions": "mining", "Host in testing, 2,300 regions": "test"}
NAMES = [*PROGRAMS, *HOST_COSTS]
TIMEOUT_SECONDS = 240


def run_static_jobs(
    pool: WorkerPool,
    names: Sequence[str],
    jax_version: str,
    save_row: Callable[[str, Fields], None],
) -> None:
    """Run the rows in ``names`` one at a time, and pass each result to ``save_row``."""
    environment, install_error = {"JAX_PLATFORMS": "cpu"}, None
    if PROGRAMS.keys() & set(names):
        try:
            with pool.pause_time_limit():
                paths = [str(install_cuda_plugin(jax_version)), os.environ.get("PYTHONPATH")]
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        except subprocess.CalledProcessError:
            install_error = f"pip cannot install the CUDA plugin for JAX {jax_version}"
    for name in names:
        if name in HOST_COSTS:
            target = "benchmarks.accelerator.host_cost:measure_host_cost"
            save_row(name, pool.run(Job(name, target, (HOST_COSTS[name],), TIMEOUT_SECONDS)))
        elif install_error:
            save_row(name, {"error": install_error})
        else:
            target = "benchmarks.accelerator.programs:count_program_costs"
            job = Job(name, target, (name,), TIMEOUT_SECONDS, environment=environment)
            save_row(name, pool.run(job))
