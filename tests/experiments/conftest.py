from functools import partial

import jax
import pytest

from rcnn_jax import stages


@pytest.fixture(scope="module")
def single_device():
    """Run the module's experiments on one of the four simulated devices, which is much faster."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stages, "open_run", partial(stages.open_run, devices=jax.devices()[:1]))
        yield
