import runpy
from pathlib import Path

import jax
import numpy as np
import pytest

pytestmark = pytest.mark.usefixtures("quick_compilation")

SCRIPT = Path(__file__).parents[2] / "examples" / "custom_backbone.py"


def test_custom_backbone_trains_saves_and_loads(tmp_path):
    model = runpy.run_path(SCRIPT)["main"](tmp_path, steps=2)
    assert (model.backbone.name, model.variants) == ("SmallNet", ["joint"])
    initial = model.backbone.init(jax.random.key(0), 64)
    is_unchanged = jax.tree.map(np.array_equal, model.params["backbone"], initial)
    assert not any(jax.tree.leaves(is_unchanged))
