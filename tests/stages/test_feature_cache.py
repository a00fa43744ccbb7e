"""Training on a frozen backbone's cached feature maps."""

from collections import Counter
from dataclasses import replace

import chex
import jax
import numpy as np
import pytest

from rcnn_jax import open_dataset, roi_align, stages
from rcnn_jax.data.canvases import ImageSettings
from rcnn_jax.errors import InputError
from rcnn_jax.nets import Backbone
from rcnn_jax.recipes import FROZEN
from rcnn_jax.stages import feature_cache
from rcnn_jax.stages.examples import example_batches, make_training_example
from rcnn_jax.structs import Canvas
from tests.data.writers import make_noise_image
from tests.evaluation.helpers import make_dataset
from tests.nets.compare import assert_matches

pytestmark = pytest.mark.usefixtures("quick_compilation")

BACKBONE = Backbone("dinov2-small", 1 / 32, (128, 128, 128), (64, 64, 64))


@pytest.fixture(scope="module")
def dataset():
    return open_dataset("demo", "test[:3]")


@pytest.fixture(scope="module")
def model(dataset):
    defaults = FROZEN["faster"].detector
    network = replace(defaults.network, channels=8, dense_width=8)
    settings = replace(defaults, image=ImageSettings((56,), 56, multiple=14), network=network)
    return stages.Recipe(settings).start(
        dataset.classes, BACKBONE, BACKBONE.init(jax.random.key(0), 14)
    )


@pytest.fixture
def run(tmp_path):
    with stages.open_run(tmp_path, devices=jax.devices()[:2]) as run:
        yield run


def test_cached_map_matches_computed_map(run, model, dataset):
    record, network = dataset.records[0], model.settings.make_network(BACKBONE)
    canvas, _ = model.settings.image.fit(record.load() * 1.0, 56)
    cached = feature_cache.FeatureCache(run, model).read(record, False)
    expected, actual = (
        jax.jit(network.compute_image_maps)(model.params, source)
        for source in (Canvas(*canvas), cached)
    )
    assert_matches(actual.maps[0], expected.maps[0], tolerance=2e-3)  # they are stored in float16
    np.testing.assert_allclose(actual.pixels, expected.pixels, atol=0.501)  # and these in uint8
    assert tuple(actual.extent) == tuple(expected.extent)


def test_mirrored_box_pools_mirrored_cells(run, model, dataset):
    record = replace(dataset.records[0], height=56, width=37, load=lambda: make_noise_image(56, 37))
    record = replace(record, truth=make_dataset([([14, 14, 28, 42], 0, False)]).records[0].truth)
    cache, image_settings = feature_cache.FeatureCache(run, model), model.settings.image

    def pool_box(mirror):
        example = make_training_example(
            record, None, image_settings, 56, masks=False, mirror=mirror, maps=cache
        )
        pool = {"output_size": 2, "spatial_scale": 1 / 14}
        return roi_align(example.canvas.maps[0].astype("f"), example.truth.boxes, **pool)

    assert_matches(pool_box(True)[:, :, ::-1], pool_box(False))


def test_each_image_is_encoded_once_unless_its_file_is_truncated(run, model, dataset):
    load_counts = Counter()

    def add_load_counter(record):
        return replace(record, load=lambda: load_counts.update([record.id]) or record.load())

    records, cache = (
        list(map(add_load_counter, dataset.records)),
        feature_cache.FeatureCache(run, model),
    )
    for _ in range(2):
        cache.fill([(record, False) for record in records * 2])
    original = cache.read(records[0], False)
    assert list(load_counts.values()) == [1, 1, 1]

    (file,) = run.directory.rglob(f"{records[0].digest}*")
    file.write_bytes(file.read_bytes()[:200])
    assert_matches(cache.read(records[0], False).maps[0], original.maps[0], tolerance=0)


def test_maps_that_fit_stay_on_the_device(run, model, dataset, monkeypatch):
    def sample_batch(cache):
        batches = example_batches(dataset, None, model.settings.image, maps=cache)
        return batches(np.random.default_rng(0), 6, 0)[0]

    monkeypatch.setattr(feature_cache.sharding, "get_memory_limit", lambda mesh: None)
    expected = sample_batch(feature_cache.FeatureCache(run, model))
    entry_bytes = sum(level[0].nbytes for level in expected.canvas.maps)
    memory_limit = 2.5 * entry_bytes / feature_cache.DEVICE_MEMORY_FRACTION
    monkeypatch.setattr(feature_cache.sharding, "get_memory_limit", lambda mesh: memory_limit)
    cache = feature_cache.FeatureCache(run, model)
    levels = [cache.read(record, False).maps[0] for record in dataset.records]
    assert [isinstance(level, jax.Array) for level in levels] == [True, True, False]
    assert cache.read(dataset.records[0], False).maps[0] is levels[0]
    batch = sample_batch(cache)
    assert isinstance(batch.canvas.maps[0], jax.Array)
    chex.assert_trees_all_equal(batch, expected)


def test_insufficient_disk_space_raises_error_that_names_the_directory(
    run, model, dataset, monkeypatch
):
    usage = feature_cache.shutil.disk_usage(run.directory)._replace(free=1000)
    monkeypatch.setattr(feature_cache.shutil, "disk_usage", lambda _: usage)
    with pytest.raises(InputError, match="stages/maps-"):
        feature_cache.FeatureCache(run, model).fill(feature_cache.list_cache_entries(dataset))
