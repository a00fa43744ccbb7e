"""ResNet-34, -101 and -152, as tests/reference/record_resnets.py recorded them."""

import jax
import pytest

from rcnn_jax.nets import Backbone, load_weights, plain_operators
from tests.nets.compare import assert_matches
from tests.reference.network_inputs import make_crops

pytestmark = pytest.mark.usefixtures("quick_compilation")


@pytest.mark.parametrize("name", ["resnet34", "resnet101", "resnet152"])
def test_depth_is_inferred_and_features_match_torchvision(
    name, load_reference, make_state_dict, write_state_dict
):
    reference = load_reference("resnets")
    backbone, params = load_weights(write_state_dict(make_state_dict(reference[f"{name}/shapes"])))
    assert backbone == Backbone(name, 1 / 16, backbone.mean, backbone.std)
    with plain_operators():  # compiles faster; test_weights.py runs the blocks on the CPU kernels
        features = jax.jit(backbone.apply)(params, make_crops(64))
    assert_matches(features["pooled"], reference[f"{name}/pooled"])


def test_pretrained_resnet34_matches_timm(real_data, load_reference):
    backbone, params = load_weights("resnet34")
    features = jax.jit(backbone.apply)(params, make_crops(224))
    assert_matches(features["pooled"], load_reference("resnets")["pretrained/pooled"])
