import runpy
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.usefixtures("quick_compilation")

SCRIPT = Path(__file__).parents[2] / "examples" / "custom_detector.py"


def test_custom_detector_trains_saves_and_loads(tmp_path):
    model = runpy.run_path(SCRIPT)["main"](tmp_path, steps=4)
    assert model.method == "CosineFaster" and model.losses["step"] == [1, 2, 3, 4]
    assert 0 < min(model.losses["box loss"]) <= max(model.losses["box loss"]) < 2  # 1 - GIoU
    # The cosine classifier reads no bias, so that alone of the box head stays at its initial zero.
    assert not np.any(model.params["softmax"]["bias"]) and np.any(model.params["bbox"]["bias"])
