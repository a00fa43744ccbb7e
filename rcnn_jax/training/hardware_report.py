"""Logs the devices and the precision that a command uses, and warns about an unused GPU."""

import logging
import os
import shutil
import subprocess

import jax

from rcnn_jax.nets.precision import describe_precision
from rcnn_jax.ops.platforms import get_default_device
from rcnn_jax.training import hosts

logger = logging.getLogger(__name__)

MIN_CUDA13_DRIVER_VERSION, MIN_CUDA13_COMPUTE_CAPABILITY = 580, 7.5
QUERY_TIMEOUT_SECONDS = 10


def report_hardware() -> None:
    """Log the devices and the precision, and warn about an NVIDIA GPU that JAX cannot use."""
    device = get_default_device()
    devices = f"{jax.device_count(device.platform)} x {device.device_kind}"
    hosts_text = f", on {hosts.get_host_count()} hosts" if hosts.get_host_count() > 1 else ""
    logger.info("devices: %s%s; precision: %s", devices, hosts_text, describe_precision())
    if jax.default_backend() == "cpu" and (advice := describe_unused_gpu()):
        logger.warning(advice)


def describe_unused_gpu() -> str | None:
    """Return installation advice for ``nvidia-smi``'s GPU, unless the user selected the CPU."""
    hides_gpus = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if hides_gpus or jax.config.values["jax_platforms"] == "cpu" or not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader"]
    try:
        output = subprocess.check_output(query, text=True, timeout=QUERY_TIMEOUT_SECONDS)
        name, driver_version, compute_capability = output.partition("\n")[0].rsplit(", ", 2)
        supports_cuda13 = (
            int(driver_version.partition(".")[0]) >= MIN_CUDA13_DRIVER_VERSION
            and float(compute_capability) >= MIN_CUDA13_COMPUTE_CAPABILITY
        )
    except (OSError, subprocess.SubprocessError, ValueError):  # no GPU, or no working driver
        return None
    extra = "cuda" if supports_cuda13 else "cuda12"
    return (
        f"JAX cannot see this machine's {name} (driver {driver_version}). To use it, run "
        f"pip install '.[{extra}]' in the rcnn-jax checkout; JAX_PLATFORMS=cpu hides this message"
    )
