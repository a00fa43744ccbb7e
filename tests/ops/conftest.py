from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from rcnn_jax.ops.platforms import plain_operators


@pytest.fixture(params=[nullcontext, plain_operators], ids=["native", "accelerator"])
def platform_implementation(request):
    """Run a test with this platform's implementation, and again with the accelerators'."""
    with request.param():
        yield


@pytest.fixture(scope="session")
def recorded():
    """Load the inputs and torchvision's results written by tests/reference/record_operators.py."""
    with np.load(Path(__file__).parents[1] / "reference" / "operators.npz") as arrays:
        return SimpleNamespace(**arrays)
