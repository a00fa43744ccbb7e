from dataclasses import replace

import jax
import numpy as np
import pytest

from rcnn_jax import InputError
from rcnn_jax.data import scenes
from rcnn_jax.data.canvases import ImageSettings
from rcnn_jax.detectors.components.roi_features import MapSettings, RoIFeatureExtractor
from rcnn_jax.stages import TrainingSettings
from rcnn_jax.stages.examples import example_batches
from rcnn_jax.training import sharding
from rcnn_jax.training.loop import compile_step, initial_state
from rcnn_jax.training.optimizers import make_optimizer
from rcnn_jax.utils.padding import pad_rows
from tests import tiny
from tests.detectors import narrow

pytestmark = pytest.mark.usefixtures("quick_compilation")


@pytest.mark.parametrize("architecture", ["caffenet", "alexnet", "vgg16"])
def test_feature_map_has_stride_16_and_ignores_padding(architecture, sample_params, pad_with_noise):
    network = RoIFeatureExtractor(
        replace(tiny.BACKBONE, architecture=architecture), MapSettings(grid=1)
    )
    params, image = sample_params(network.init), scenes(1, seed=0).records[0].load()
    tight, padded = (
        jax.jit(network.compute_image_maps)(
            params, pad_with_noise(image[:50, :90], shape, seed)
        ).maps[0]
        for seed, shape in enumerate([(64, 96), (96, 160)])
    )
    assert tight.shape[:2] == (4, 6) and tight.any()
    tiny.assert_close(padded, np.pad(tight, ((0, 2), (0, 4), (0, 0))))


def test_detections_are_independent_of_padding_and_batch(get_model_with_heads, pad_with_noise):
    model = get_model_with_heads("mask")
    first, second = (record.load() for record in scenes(2, seed=0).records)
    params, predict = model.params, model.detector.predict
    unbatched = jax.jit(predict)(params, pad_with_noise(first[:70, :90], (96, 96), 0))
    pair = (
        pad_with_noise(second[:128, :160], (128, 160), 1),
        pad_with_noise(first[:70, :90], (128, 160), 2),
    )
    batched = jax.jit(jax.vmap(predict, (None, 0)))(params, jax.tree.map(stack_leaves, *pair))
    assert unbatched.valid.all()
    tiny.assert_close(jax.tree.map(lambda leaf: leaf[1], batched), unbatched)


def stack_leaves(*leaves):
    return np.stack(leaves)


def make_batch(method, batch_size):
    dataset, proposals = tiny.get_examples()
    proposals = None if method in ("faster", "mask") else proposals
    batches = example_batches(dataset, proposals, narrow.IMAGE, masks=method == "mask")
    return batches(np.random.default_rng(0), batch_size, 0)[0]


@pytest.mark.parametrize("method", ["fast", "faster"])
def test_images_without_objects_supply_negatives(method, get_model_with_heads):
    model, batch = get_model_with_heads(method), make_batch(method, 2)
    batch = batch._replace(truth=jax.tree.map(np.zeros_like, batch.truth))
    heads = {part: model.params[part] for part in model.params.keys() & {"softmax", "rpn"}}
    params = model.params | jax.tree.map(np.zeros_like, heads)
    losses = jax.jit(model.detector.loss)(params, batch, jax.random.split(jax.random.key(0)))
    # Zero heads predict uniformly: over five classes and the background, and for each anchor.
    expected = {"class": np.log(6), "objectness": np.log(2), "box": 0, "anchor box": 0}
    assert losses.keys() == (expected.keys() if method == "faster" else {"class", "box"})
    for term, values in losses.items():
        np.testing.assert_allclose(values, expected[term], rtol=1e-5)


def test_step_on_four_devices_matches_one_with_padding_and_an_empty_image(get_model_with_heads):
    model, batch = get_model_with_heads("faster"), make_batch("faster", 3)
    batch.truth.valid[1] = False
    settings = TrainingSettings(batch_size=3, learning_rate=1.0, head_rate=1.0, weight_decay=0)

    def compute_update(device_count):
        mesh = sharding.make_device_mesh(jax.devices("cpu")[:device_count])
        state = initial_state(jax.tree.map(np.array, model.params), make_optimizer(settings))
        rows = pad_rows((batch, np.ones(3, bool)), max(3, device_count))
        state, _ = compile_step(model.detector.loss, settings, mesh)(state, rows)
        return jax.tree.map(np.subtract, jax.device_get(state.params), model.params)

    expected = compute_update(1)
    assert all(np.isfinite(leaf).all() and leaf.any() for leaf in jax.tree.leaves(expected))
    tiny.assert_close(compute_update(4), expected)


def test_spatial_pyramid_initially_matches_the_pretrained_classifier(roi_boxes):
    image = scenes(1, seed=0).records[0].load()
    spp, fast = (
        narrow.get_model_without_heads(method).extractor(["fc7"]) for method in ("sppnet", "fast")
    )
    tiny.assert_close(spp(image, roi_boxes), fast(image, roi_boxes))


def test_sppnet_pools_each_region_from_its_nearest_scale(roi_boxes):
    image, model = (
        scenes(1, seed=0).records[0].load()[:160, :160],
        narrow.get_model_without_heads("sppnet"),
    )

    def compute_features(*sides):
        settings = replace(model.settings, image=ImageSettings(sides, 256), region_side=60)
        return replace(model, settings=settings).extractor(["pool5"])(image, roi_boxes)["pool5"]

    is_large = np.array([True, False, True, False])[:, None]
    expected = np.where(is_large, compute_features(64), compute_features(256))
    tiny.assert_close(compute_features(64, 256), expected)


def test_truncation_keeps_the_largest_singular_values(roi_boxes):
    model, image = narrow.get_model_without_heads("fast"), scenes(1, seed=0).records[0].load()

    def approximate_layer(name, rank):
        layer = model.params["dense"][name]
        left, values, right = np.linalg.svd(layer["kernel"].astype(float), full_matrices=False)
        return layer | {"kernel": (left[:, :rank] * values[:rank] @ right[:rank]).astype("f4")}

    dense = {"fc6": approximate_layer("fc6", 64), "fc7": approximate_layer("fc7", 32)}
    expected = model.with_params(dense=dense).extractor(["fc7"])(image, roi_boxes)
    tiny.assert_close(model.truncated(64, 32).extractor(["fc7"])(image, roi_boxes), expected, 1e-3)


def test_inconsistent_params_and_settings_are_rejected(get_model_with_heads):
    model = get_model_with_heads("faster")
    with pytest.raises(InputError, match=r"params.*rpn"):
        replace(model, params={part: model.params[part] for part in model.params.keys() - {"rpn"}})
    with pytest.raises(InputError, match=r"pyramid.*alexnet"):
        RoIFeatureExtractor(narrow.ALEXNET, MapSettings(pyramid=4, pooling="align"))
    with pytest.raises(InputError, match=r"fc6.*9999"):
        model.truncated(9999, 8)
