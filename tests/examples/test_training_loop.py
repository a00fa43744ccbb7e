import re
import runpy
import sys
from pathlib import Path

import pytest

from rcnn_jax.data import SCENE_CLASSES

pytestmark = pytest.mark.usefixtures("quick_compilation")

SCRIPT = Path(__file__).parents[2] / "examples" / "training_loop.py"


def test_loss_decreases_and_detections_are_printed(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [SCRIPT.name, "--steps", "11"])
    runpy.run_path(SCRIPT, run_name="__main__")
    output = capsys.readouterr().out
    first_loss, last_loss = map(float, re.findall(r"loss (\S+)", output))
    assert 0 < last_loss < 0.8 * first_loss
    class_names = re.findall(r"^(.+): score", output, re.MULTILINE)
    assert class_names and set(class_names) <= set(SCENE_CLASSES)
