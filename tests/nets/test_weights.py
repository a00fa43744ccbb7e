import pickle
import re
import tracemalloc
from pathlib import Path

import chex
import jax
import onnx
import pytest
from safetensors.numpy import save_file

from rcnn_jax.errors import InputError
from rcnn_jax.nets import load_weights
from tests.nets.compare import assert_matches
from tests.reference.network_inputs import make_crops, make_zoo_caffenet

pytestmark = pytest.mark.usefixtures("quick_compilation")

REFERENCE_DIRECTORY = Path(__file__).parents[1] / "reference"


@pytest.fixture
def reference(load_reference):
    return load_reference("networks")


@pytest.fixture
def resnet18_tensors(reference, make_state_dict):
    return make_state_dict(reference["resnet18/shapes"])


def assert_features_match(path, architecture, crop_size, reference):
    backbone, params = load_weights(path)
    assert backbone.architecture == architecture
    features = jax.jit(backbone.apply)(params, make_crops(crop_size))
    for layer in backbone.layers:
        assert_matches(features[layer], reference[f"{architecture}/{layer}"])


@pytest.mark.parametrize(
    ("name", "crop_size"), [("alexnet", 227), ("vgg16", 224), ("resnet18", 96), ("resnet50", 64)]
)
def test_state_dict_features_match_torchvision(
    name, crop_size, reference, make_state_dict, write_state_dict
):
    path = write_state_dict(make_state_dict(reference[f"{name}/shapes"]))
    assert_features_match(path, name, crop_size, reference)


def test_onnx_caffenet_features_match_onnx_runtime(tmp_path, reference):
    onnx.save(make_zoo_caffenet(), tmp_path / "model.onnx")
    assert_features_match(tmp_path / "model.onnx", "caffenet", 227, reference)


@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "resnet50.a1_in1k", "vgg16.tv_in1k"])
def test_pretrained_weights_match_timm(real_data, reference, name):
    backbone, params = load_weights(f"timm/{name}")
    features = jax.jit(backbone.apply)(params, make_crops(224))
    assert_matches(features[backbone.layers[-1]], reference[f"{name}/last"])


@pytest.mark.parametrize("name", ["resnet18_zip.pth", "resnet18_legacy.pth"])
def test_torch_file_equals_safetensors_file(name, resnet18_tensors, write_state_dict):
    _, expected = load_weights(write_state_dict(resnet18_tensors))
    chex.assert_trees_all_equal(load_weights(REFERENCE_DIRECTORY / name)[1], expected)


def test_code_in_a_pickle_is_not_executed(tmp_path):
    class FileCreator:
        def __reduce__(self):
            return Path.touch, (tmp_path / "created",)

    (tmp_path / "model.pth").write_bytes(pickle.dumps(FileCreator()))
    with pytest.raises(InputError, match=r"model\.pth.*pathlib"):
        load_weights(tmp_path / "model.pth")
    assert not (tmp_path / "created").exists()


@pytest.mark.parametrize("suffix", [".pth", ".onnx", ".safetensors"])
@pytest.mark.parametrize("byte_count", [0, 40_000])
def test_corrupt_file_raises_error_that_names_it(tmp_path, suffix, byte_count):
    path = tmp_path / f"corrupt{suffix}"
    path.write_bytes((REFERENCE_DIRECTORY / "resnet18_legacy.pth").read_bytes()[:byte_count])
    with pytest.raises(InputError, match=path.name):
        load_weights(path)


def test_onnx_graph_with_another_node_order_is_rejected(tmp_path):
    onnx.save(make_zoo_caffenet(block=("LRN", "MaxPool")), tmp_path / "bvlc_alexnet.onnx")
    with pytest.raises(InputError, match=r"bvlc_alexnet\.onnx.*Conv LRN MaxPool"):
        load_weights(tmp_path / "bvlc_alexnet.onnx")


def test_resnet_of_unknown_depth_is_rejected(resnet18_tensors, write_state_dict):
    extra_block = {
        key.replace("layer1.1", "layer1.2"): value for key, value in resnet18_tensors.items()
    }
    with pytest.raises(InputError, match=r"model\.safetensors"):
        load_weights(write_state_dict(resnet18_tensors | extra_block))


def test_tensor_of_wrong_shape_is_rejected(resnet18_tensors, write_state_dict):
    key = "layer2.1.conv1.weight"
    grouped_kernel = resnet18_tensors[key][:, :1].copy()
    with pytest.raises(InputError, match="layer2/block1/conv1/kernel"):
        load_weights(write_state_dict(resnet18_tensors | {key: grouped_kernel}))


@pytest.mark.parametrize("name", ["a/b.pth", "resnet19"])
def test_unknown_name_raises_error_that_names_it(name):
    with pytest.raises(InputError, match=name):
        load_weights(name)


def test_failed_download_names_the_path_for_a_manual_copy(monkeypatch, tmp_path, resnet18_tensors):
    def fail_download(*args, **kwargs):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.hf_hub_download", fail_download)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    manual_path = tmp_path / "rcnn-jax/weights/someone/network/model.safetensors"
    with pytest.raises(InputError, match=re.escape(str(manual_path))) as error:
        load_weights("someone/network")
    assert isinstance(error.value.__cause__, ConnectionError)
    manual_path.parent.mkdir(parents=True)
    save_file(resnet18_tensors, manual_path)
    assert load_weights("someone/network")[0].architecture == "resnet18"


def test_large_pickle_memo_index_allocates_no_memory(tmp_path):
    (path := tmp_path / "corrupt.pth").write_bytes(b"\x80\x02Nr\x00\x00\x00\x01.")  # index 2 ** 24
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=path.name):
            load_weights(path)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 2**24
