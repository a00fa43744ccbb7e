"""Samples the fraction of time in which the GPU runs a kernel, with ``nvidia-smi``."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime

SAMPLE_INTERVAL_MS = 100


@contextmanager
def sample_utilization() -> Iterator[list[tuple[float, float]]]:
    """Yield a list that receives the samples on exit, and stays empty without ``nvidia-smi``."""
    samples: list[tuple[float, float]] = []
    if not shutil.which("nvidia-smi"):
        yield samples
        return
    command = [
        "nvidia-smi",
        f"--id={os.environ.get('CUDA_VISIBLE_DEVICES', '').partition(',')[0] or 0}",
        "--query-gpu=timestamp,utilization.gpu",
        "--format=csv,noheader,nounits",
        "-lms",
        str(SAMPLE_INTERVAL_MS),
    ]
    if shutil.which("stdbuf"):  # so that termination loses no buffered samples
        command = ["stdbuf", "-oL", *command]
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(command, stdout=output)
        try:
            yield samples
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(2)
            process.kill()
        output.seek(0)
        samples += parse_samples(output.read())


def parse_samples(text: str) -> list[tuple[float, float]]:
    """Return the Unix time and the utilisation from 0 to 1 of each well-formed line."""
    samples = []
    for line in text.splitlines():
        with suppress(ValueError):
            timestamp, percent = line.split(",")
            time = datetime.strptime(timestamp, "%Y/%m/%d %H:%M:%S.%f").timestamp()
            samples.append((time, float(percent) / 100))
    return samples
