"""Models on the Hugging Face hub, against a stand-in server that ``HF_ENDPOINT`` names."""

import hashlib
import importlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import chex
import pytest
from safetensors.numpy import save as encode_safetensors

import rcnn_jax
from rcnn_jax import InputError
from rcnn_jax.cli import main
from rcnn_jax.nets import load_weights
from rcnn_jax.nets.importers.hub import read_tensors
from tests.detectors import narrow
from tests.model.hub_server import run_hub_server

pytestmark = pytest.mark.usefixtures("quick_compilation")

ROOT = Path(__file__).parents[2]
STORED_MODEL = ROOT / "tests/reference/format1/model"
WEIGHTS = ROOT / "tests/reference/resnet18_zip.pth"


def list_client_modules():
    return [name for name in sys.modules if name.partition(".")[0] == "huggingface_hub"]


@pytest.fixture(scope="module")
def hub_server(tmp_path_factory):
    """Import the hub's client afresh, since it reads the environment only on import."""
    with run_hub_server() as server, pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if re.match("HF_|HUGGING|TRANSFORMERS_", name)]:
            patch.delenv(name)
        patch.setenv("HF_ENDPOINT", server.endpoint)
        patch.setenv("HF_HOME", str(tmp_path_factory.mktemp("hub")))
        for feature in ("UPDATE_CHECK", "TELEMETRY", "XET", "PROGRESS_BARS"):
            patch.setenv(f"HF_HUB_DISABLE_{feature}", "1")
        for name in list_client_modules():
            patch.delitem(sys.modules, name)
        assert server.endpoint == importlib.import_module("huggingface_hub.constants").ENDPOINT
        yield server
        for name in list_client_modules():
            del sys.modules[name]


@pytest.fixture(autouse=True)
def hub(hub_server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    hub_server.requested_paths.clear()
    return hub_server


def read_files(directory, **metadata):
    """Return a model's files by their relative paths, with ``metadata`` set in ``model.json``."""
    paths = [path for path in Path(directory).rglob("*") if path.is_file()]
    files = {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}
    return files | {"model.json": json.dumps(json.loads(files["model.json"]) | metadata).encode()}


def test_documented_upload_can_be_repeated_and_loaded(hub):
    (command,) = re.findall(r"^hf upload .*", (ROOT / "docs/sharing.md").read_text(), re.M)
    _, *arguments = shlex.split(command.replace("OWNER/NAME", "acme/uploaded"), comments=True)
    hub.add_commit("acme/uploaded", read_files(STORED_MODEL) | {"LICENSE": b"text"})
    model = replace(rcnn_jax.load(STORED_MODEL), threshold=0.25)
    rcnn_jax.save(model, "my-model")
    subprocess.run([sys.executable, "-m", "huggingface_hub.cli.hf", *arguments], check=True)
    _, files = hub.revisions["acme/uploaded"]["main"]
    assert files.keys() == {*read_files("my-model"), "LICENSE"} and "README.md" in files
    loaded = rcnn_jax.load("acme/uploaded")
    chex.assert_trees_all_equal(loaded.params, model.params)
    assert (loaded.classes, loaded.threshold) == (model.classes, 0.25)


def test_only_the_model_files_are_downloaded(hub):
    extra_files = {"model.py": b"raise SystemExit", "data/model.json": b"{}", "model.pth": b""}
    hub.add_commit("acme/extras", read_files(STORED_MODEL) | extra_files)
    assert rcnn_jax.load("acme/extras").method == "rcnn"
    assert not [path for path in hub.requested_paths if path.endswith(tuple(extra_files))]


def test_revision_selects_a_branch_or_a_commit(hub):
    first_commit = hub.add_commit("acme/versions", read_files(STORED_MODEL, threshold=0.1))
    assert rcnn_jax.load("acme/versions").threshold == 0.1
    hub.add_commit("acme/versions", read_files(STORED_MODEL, threshold=0.2))
    hub.add_commit("acme/versions", read_files(STORED_MODEL, threshold=0.3), "refs/pr/1")
    assert rcnn_jax.load("acme/versions").threshold == 0.2
    assert rcnn_jax.load("acme/versions", revision=first_commit).threshold == 0.1
    assert rcnn_jax.load("acme/versions@refs/pr/1").threshold == 0.3
    with pytest.raises(InputError, match="acme/versions@v9"):
        rcnn_jax.load("acme/versions", revision="v9")
    for source in (STORED_MODEL, None, "acme/versions@main"):
        with pytest.raises(InputError, match="revision"):
            rcnn_jax.load(source, revision="main")


def test_cached_model_loads_when_the_hub_is_unavailable_or_in_offline_mode(hub, monkeypatch):
    hub.add_commit("acme/cached", read_files(STORED_MODEL))
    expected = rcnn_jax.load("acme/cached").params
    monkeypatch.setattr(hub, "is_available", False)
    chex.assert_trees_all_equal(rcnn_jax.load("acme/cached").params, expected)
    hub.requested_paths.clear()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    chex.assert_trees_all_equal(rcnn_jax.load("acme/cached").params, expected)
    with pytest.raises(InputError, match="acme/uncached"):
        rcnn_jax.load("acme/uncached")
    assert not hub.requested_paths


def test_local_path_wins_unless_the_name_has_the_scheme(hub):
    hub.add_commit("acme/both", read_files(STORED_MODEL, threshold=0.9))
    shutil.copytree(STORED_MODEL, "acme/both")
    assert rcnn_jax.load("acme/both").threshold != 0.9 and not hub.requested_paths
    assert rcnn_jax.load("hf://acme/both").threshold == 0.9


@pytest.mark.parametrize(
    "path",
    [
        "runs/modle",
        "modle",
        "./rnus/model",
        "../model",
        "a/b/c",
        "/a/b",
        "a/b.pth",
        "a/b/",
        Path("a/b"),
    ],
)
def test_mistyped_local_path_is_not_sent_to_the_hub(hub, path):
    Path("runs").mkdir()
    with pytest.raises(InputError, match=re.escape(str(Path(path)))):
        rcnn_jax.load(path)
    assert not hub.requested_paths


def test_commands_name_a_missing_repository_and_one_without_a_model(hub):
    hub.add_commit("acme/other", {"config.json": b"{}"})
    for command in ("detect photo.jpg --model", "train demo --out model --initial-model"):
        Path("photo.jpg").touch()
        with pytest.raises(SystemExit, match=r"acme/missing.*hub"):
            main([*command.split(), "acme/missing"])
        with pytest.raises(SystemExit, match=r"acme/other.*model\.json"):
            main([*command.split(), "acme/other"])


def save_heads_only_model(weights):
    model = rcnn_jax.Model.start(("a",), *load_weights(weights), narrow.DETECTORS["mask"][1])
    rcnn_jax.save(model, "heads", backbone=weights)
    return model


def test_heads_only_model_gets_its_backbone_from_the_hub(hub):
    tensors = encode_safetensors(read_tensors(WEIGHTS))
    hub.add_commit("acme/backbone", {"model.safetensors": tensors})
    model = save_heads_only_model("acme/backbone")
    shutil.rmtree(Path(os.environ["HF_HOME"], "hub"))  # as on another machine
    hub.add_commit("acme/heads", read_files("heads"))
    chex.assert_trees_all_equal(rcnn_jax.load("acme/heads").params, model.params)


def test_downloaded_model_reads_backbone_files_only_from_the_weights_cache(hub):
    model = save_heads_only_model(str(WEIGHTS))
    shutil.rmtree("cache")
    entry = {"name": str(WEIGHTS), "sha256": hashlib.sha256(WEIGHTS.read_bytes()).hexdigest()}
    files = read_files("heads", weights=entry)
    Path("heads/model.json").write_bytes(files["model.json"])
    assert rcnn_jax.load("heads").classes == ("a",)  # as release 0.1.0 saved a local model
    hub.add_commit("acme/path", files)
    with pytest.raises(InputError, match=WEIGHTS.name) as error:
        rcnn_jax.load("acme/path")
    destination = Path(str(error.value).rpartition(" ")[2])
    assert destination.is_relative_to(Path("cache").absolute())
    destination.parent.mkdir(parents=True)
    shutil.copy(WEIGHTS, destination)
    chex.assert_trees_all_equal(rcnn_jax.load("acme/path").params, model.params)

    hub.add_commit("acme/path", read_files("heads", weights=entry | {"sha256": "../.."}))
    with pytest.raises(InputError, match="sha256"):
        rcnn_jax.load("acme/path")


@pytest.mark.parametrize("name", ["/elsewhere", "../elsewhere"])
@pytest.mark.parametrize("file_name", ["checksums.json", "_METADATA"])
def test_names_in_the_arrays_files_cannot_leave_the_model(hub, file_name, name):
    files = read_files(STORED_MODEL)
    metadata = json.loads(files["params/_METADATA"])
    next(iter(metadata["tree_metadata"].values()))["key_metadata"][0]["key"] = name
    content = metadata | {"use_ocdbt": False} if file_name == "_METADATA" else {name: 0}
    hub.add_commit("acme/names", files | {f"params/{file_name}": json.dumps(content).encode()})
    with pytest.raises(InputError, match=r"elsewhere.*outside"):
        rcnn_jax.load("acme/names")
