"""Names on disk are independent of names in the code."""

import dataclasses
import json
import os
import runpy
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import chex
import numpy as np
import pytest

import rcnn_jax.segmentation  # noqa: F401 (declares its settings classes, and those of the stages)
from rcnn_jax import InputError, stored_names
from rcnn_jax.nets import Backbone
from rcnn_jax.stored_names import decode_settings, encode_settings, stored_as
from rcnn_jax.training.cache_keys import fingerprint, format_key_text
from rcnn_jax.training.checkpoints import LEAF_NAMES_FILE, load_tree, save_tree

# The repr of each default instance at commit d21b535, when cache keys hashed repr. Never update it.
RELEASED_KEY_TEXTS = json.loads(
    (Path(__file__).parent / "reference" / "settings_key_texts.json").read_text()
)


@pytest.mark.parametrize("type_name", RELEASED_KEY_TEXTS)
def test_default_settings_keep_their_released_key_text(type_name):
    classes = {schema.type_name: cls for cls, schema in stored_names._SCHEMAS.items()}
    settings = (classes | {"Backbone": Backbone})[type_name]()
    assert format_key_text(settings) == RELEASED_KEY_TEXTS[type_name]


@stored_as("Example", "size rate")
@dataclass(frozen=True)
class OriginalSettings:
    size: tuple[int, int] = (2, 3)
    rate: float = 0.5


@stored_as("Example", "size rate", size="grid_shape", rate="dropout_rate")
@dataclass(frozen=True)
class RenamedSettings:
    dropout_rate: float = 0.5
    grid_shape: tuple[int, int] = (2, 3)


@stored_as("Example", "size rate", added="depth", unkeyed="thread_count")
@dataclass(frozen=True)
class ExtendedSettings:
    size: tuple[int, int] = (2, 3)
    depth: int = 1
    thread_count: int = 1
    rate: float = 0.5


@stored_as("State", "weights moments")
class OriginalState(NamedTuple):
    weights: np.ndarray
    moments: np.ndarray


@stored_as("State", "weights moments", weights="params", moments="velocity")
class RenamedState(NamedTuple):
    velocity: np.ndarray
    params: np.ndarray


WEIGHTS, MOMENTS, ZEROS = np.float32([1, 2]), np.float32([3, 4]), np.zeros(2, np.float32)


def test_renamed_and_reordered_settings_keep_key_and_json():
    original, renamed = OriginalSettings((4, 5), 0.1), RenamedSettings(0.1, (4, 5))
    assert fingerprint(renamed) == fingerprint(original) != fingerprint(OriginalSettings())
    text = json.dumps(encode_settings(original))
    assert json.dumps(encode_settings(renamed)) == text == '{"size": [4, 5], "rate": 0.1}'
    assert decode_settings(RenamedSettings, json.loads(text)) == renamed


@pytest.mark.parametrize("has_leaf_names", [True, False], ids=["current", "release 0.1.0"])
def test_renamed_and_reordered_record_keeps_key_and_checkpoint(tmp_path, has_leaf_names):
    original, renamed = OriginalState(WEIGHTS, MOMENTS), RenamedState(MOMENTS, WEIGHTS)
    assert fingerprint(renamed) == fingerprint(original)
    save_tree(tmp_path / "original", original)
    save_tree(tmp_path / "renamed", renamed)
    for name in () if has_leaf_names else (LEAF_NAMES_FILE, "checksums.json"):
        for path in tmp_path.glob(f"*/{name}"):
            path.unlink()
    loaded = load_tree(tmp_path / "original", like=RenamedState(ZEROS, ZEROS))
    chex.assert_trees_all_equal(loaded, renamed)
    loaded = load_tree(tmp_path / "renamed", like=OriginalState(ZEROS, ZEROS))
    chex.assert_trees_all_equal(loaded, original)


@pytest.mark.parametrize("names", ["size", "size rate depth", "size size rate", "size speed"])
def test_incomplete_declaration_fails_at_class_definition(names):
    settings_class = dataclasses.make_dataclass("Settings", ["size", "rate"])
    with pytest.raises(TypeError, match="Settings"):
        stored_as("Settings", names)(settings_class)


def test_added_field_is_stored_only_when_it_is_not_the_default():
    assert fingerprint(ExtendedSettings()) == fingerprint(OriginalSettings())
    assert encode_settings(ExtendedSettings()) == (old_json := encode_settings(OriginalSettings()))
    assert decode_settings(ExtendedSettings, old_json) == ExtendedSettings()
    deeper = ExtendedSettings(depth=2)
    assert fingerprint(deeper) != fingerprint(OriginalSettings())
    assert decode_settings(ExtendedSettings, encode_settings(deeper)) == deeper


def test_unkeyed_field_is_stored_but_never_changes_the_key():
    settings = ExtendedSettings(thread_count=8)
    assert fingerprint(settings) == fingerprint(OriginalSettings())
    assert decode_settings(ExtendedSettings, encode_settings(settings)) == settings


@pytest.mark.parametrize("names", ["weights velocity", "weights", "weights moments step"])
def test_checkpoint_with_other_stored_names_raises(tmp_path, names):
    save_tree(tmp_path / "checkpoint", OriginalState(WEIGHTS, MOMENTS))
    with pytest.raises(InputError, match="checkpoint"):
        load_tree(tmp_path / "checkpoint", like=dict.fromkeys(names.split(), ZEROS))


@pytest.mark.parametrize("like", [[ZEROS], [ZEROS, ZEROS, np.array(0)]], ids=["fewer", "more"])
def test_checkpoint_without_leaf_names_raises_for_another_structure(tmp_path, like):
    save_tree(tmp_path / "checkpoint", [WEIGHTS, MOMENTS])
    for name in (LEAF_NAMES_FILE, "checksums.json"):
        (tmp_path / "checkpoint" / name).unlink()
    with pytest.raises(InputError, match="checkpoint"):
        load_tree(tmp_path / "checkpoint", like=like)


USER_MODULE = """
import dataclasses, functools, threading
import jax, numpy as np
from rcnn_jax.stored_names import stored_as
from rcnn_jax.training.cache_keys import fingerprint

WEIGHTS = np.float32([1, 1000])
CONFIG = {"offsets": [9000]}

def scale(x):
    return WEIGHTS * x + CONFIG["offsets"][0] + 2000 * (x in {"a", "b", "c"})

def compute_loss(x, options=None):
    return sum(scale(item) for item in x) + 3000

class Network:
    def __init__(self):
        self.gains, self._lock = [4000], threading.Lock()
    def __call__(self, x):
        return self.gains[0] * x + 5000
    def embed(self, x):
        return x + 6000

network = Network()

@stored_as("Base", "rate")
@dataclasses.dataclass(frozen=True)
class BaseSettings:
    rate: float = 0.5

@dataclasses.dataclass(frozen=True)
class UserSettings(BaseSettings):
    gamma: int = 7000
    loss: object = scale
    def compute_weight(self):
        return 8000 * self.gamma

KEYS = {
    "function": fingerprint(compute_loss),
    "jit": fingerprint(jax.jit(compute_loss)),
    "partial": fingerprint(functools.partial(compute_loss, options={"scale": scale})),
    "instance": fingerprint(network),
    "method": fingerprint(network.embed),
    "global instance": fingerprint(lambda x: network(x)),
    "settings": fingerprint(UserSettings()),
}
"""
FUNCTION_KEYS = {"function", "jit", "partial"}
INSTANCE_KEYS = {"instance", "method", "global instance"}


@pytest.mark.parametrize(
    "definition",
    [
        "LOSS = functools.partial(optax.sigmoid_focal_loss, gamma=VALUE)",
        "LOSS = functools.partial(lambda x, scale: VALUE * x, scale=1)",
        "LOSS = {2: optax.l2_loss, 3: optax.huber_loss}[VALUE]",
        "LOSS = flax.linen.Dense(VALUE)",
        "LOSS = numpy.float32(VALUE)",
        "class LOSS:\n def __init__(self): self.scale = VALUE",
        "class LOSS:\n @classmethod\n def get_scale(cls): return VALUE",
        "class LOSS:\n @functools.cached_property\n def scale(self): return VALUE",
    ],
)
def test_key_covers_each_kind_of_global_that_a_function_reads(tmp_path, definition):
    source = (
        "import flax.linen, functools, numpy, optax\n"
        "from rcnn_jax.training.cache_keys import fingerprint\n"
        f"{definition}\nKEYS = fingerprint(lambda x: LOSS(x))"
    )
    keys = [
        compute_user_keys(tmp_path / "user.py", source.replace("VALUE", value)) for value in "223"
    ]
    assert keys[0] == keys[1] != keys[2]


def compute_user_keys(path, source):
    path.write_text(source)
    return runpy.run_path(path, run_name="__main__")["KEYS"]


def test_keys_of_user_code_are_equal_in_another_process(tmp_path):
    keys = compute_user_keys(tmp_path / "first.py", USER_MODULE)
    # The file name, the line numbers, the addresses and the order of sets differ.
    script = f"# A comment.\n{USER_MODULE}\nimport json; print(json.dumps(KEYS))"
    output = subprocess.check_output(
        [sys.executable, "-c", script],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"PYTHONHASHSEED": "1"},
    )
    assert json.loads(output) == keys


@pytest.mark.parametrize(
    ("constant", "expected"),
    [
        ("1000", FUNCTION_KEYS | {"settings"}),
        ("2000", FUNCTION_KEYS | {"settings"}),
        ("3000", FUNCTION_KEYS),
        ("4000", INSTANCE_KEYS),
        ("5000", INSTANCE_KEYS),
        ("6000", INSTANCE_KEYS),
        ("7000", {"settings"}),
        ("8000", {"settings"}),
        ("9000", FUNCTION_KEYS | {"settings"}),
    ],
)
def test_editing_user_code_changes_exactly_the_dependent_keys(tmp_path, constant, expected):
    keys = compute_user_keys(tmp_path / "original.py", USER_MODULE)
    edited_keys = compute_user_keys(tmp_path / "edited.py", USER_MODULE.replace(constant, "999"))
    assert {name for name in keys if keys[name] != edited_keys[name]} == expected
