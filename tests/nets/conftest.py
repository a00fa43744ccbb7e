import json
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.reference.network_inputs import make_tensor


@pytest.fixture(scope="session")
def load_reference():
    """A function from a name to the arrays of tests/reference/NAME.npz."""
    return cache(lambda name: dict(np.load(Path(__file__).parents[1] / f"reference/{name}.npz")))


@pytest.fixture(scope="session")
def make_state_dict():
    """A function from recorded shapes to the seeded tensors that the recording script used."""
    return lambda shapes: {
        key: make_tensor(key, shape) for key, shape in json.loads(shapes.item()).items()
    }


@pytest.fixture
def write_state_dict(tmp_path):
    """A function that writes tensors to a .safetensors file, and returns its path."""

    def write_tensors(tensors):
        save_file(tensors, tmp_path / "model.safetensors")
        return tmp_path / "model.safetensors"

    return write_tensors
