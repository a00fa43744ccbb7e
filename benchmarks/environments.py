"""Installs what the benchmarks need outside the project's environment, in ignored directories."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def install_peers() -> Path:
    """Return the interpreter of a virtual environment that has the peers."""
    python = ROOT / ".venv-peers/bin/python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", python.parents[1]], check=True)
    requirements = ROOT / "benchmarks/peers/requirements.txt"
    subprocess.run([python, "-m", "pip", "install", "-q", "-r", requirements], check=True)
    return python


def install_cuda_plugin(jax_version: str) -> Path:
    """Return a directory for ``PYTHONPATH`` that has JAX's CUDA plugin at ``jax_version``.

    In the project's environment, the plugin could crash JAX on a machine without a driver.
    """
    directory = ROOT / ".cuda-plugin" / f"{sys.implementation.cache_tag}-{jax_version}"
    if not directory.exists():
        packages = [f"jax-cuda13-{part}=={jax_version}" for part in ("plugin", "pjrt")]
        staging = directory.with_name("incomplete")
        options = ["-q", "--no-deps", "--upgrade", "--target", str(staging)]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, *packages], check=True)
        staging.rename(directory)
    return directory
