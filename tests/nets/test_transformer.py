"""DINOv2 against transformers, as tests/reference/record_transformers.py recorded it."""

import jax
import numpy as np
import pytest

from rcnn_jax.nets import Backbone, load_weights
from tests.nets.compare import assert_matches
from tests.reference.network_inputs import DINOV2_IMAGE_SHAPES, make_image

pytestmark = pytest.mark.usefixtures("quick_compilation")


def assert_tokens_match(backbone, params, shape, expected):
    def compute_tokens(params, images):
        return backbone.trunk.apply({"params": params}, backbone.normalise(images))

    class_token, patches = jax.device_get(jax.jit(compute_tokens)(params, make_image(*shape)[None]))
    assert_matches(np.vstack([class_token, patches.reshape(-1, class_token.shape[1])]), expected)


@pytest.mark.parametrize("name", ["dinov2-small", "dinov2-large", "dinov2-giant"])
def test_narrow_network_matches_transformers(
    name, load_reference, make_state_dict, write_state_dict
):
    reference = load_reference("transformers")
    backbone, params = load_weights(write_state_dict(make_state_dict(reference[f"{name}/shapes"])))
    assert backbone.architecture == name
    for shape in DINOV2_IMAGE_SHAPES:
        assert_tokens_match(backbone, params, shape, reference["{}/{}x{}".format(name, *shape)])


@pytest.mark.parametrize("shape", DINOV2_IMAGE_SHAPES)
def test_pretrained_weights_match_transformers(real_data, load_reference, shape):
    expected = load_reference("transformers")["published/{}x{}".format(*shape)]
    assert_tokens_match(*load_weights("dinov2-small"), shape, expected)


def test_feature_map_does_not_depend_on_pixels_beyond_the_frame():
    backbone = Backbone("dinov2-small", width=1 / 16, std=(64, 64, 64))
    params, image = backbone.init(jax.random.key(0), 28), make_image(70, 112)

    @jax.jit
    def compute_map_in_frame(params, image):
        images, frames = backbone.normalise(image[None]), np.array([[42, 56]])
        return backbone.compute_feature_maps(params, images, (14,), frames)[0][:, :3, :4]

    assert_matches(
        compute_map_in_frame(params, image), compute_map_in_frame(params, image[:42, :56])
    )
