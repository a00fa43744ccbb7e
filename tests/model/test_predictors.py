import threading
from dataclasses import replace

import chex
import jax
import numpy as np
import pytest

from rcnn_jax import Detections, InputError
from rcnn_jax.data.canvases import ImageSettings
from rcnn_jax.detectors.base import Detector
from rcnn_jax.detectors.components.box_refiner import BoxRefinerSettings
from rcnn_jax.detectors.faster import FasterSettings
from rcnn_jax.model import ImageInput, Predictor
from rcnn_jax.model.batching import MAX_DELAY, group_into_batches, restore_order
from rcnn_jax.model.predictors import CanvasPredictor
from rcnn_jax.nets import plain_operators
from rcnn_jax.nets.precision import get_activation_dtype
from rcnn_jax.training.prefetch import prefetch
from rcnn_jax.training.sharding import make_device_mesh
from tests import tiny
from tests.detectors import narrow

pytestmark = pytest.mark.usefixtures("quick_compilation")


def make_mesh():
    return make_device_mesh(jax.devices()[:1])


def test_region_predictor_result_is_independent_of_batch():
    model, (dataset, proposals) = tiny.get_rcnn_with_heads(), tiny.get_examples()
    images = [record.load() for record in dataset.records[:4]]
    inputs = [
        ImageInput(image, boxes[: 7 * index])
        for index, (image, boxes) in enumerate(zip(images, proposals, strict=False))
    ]
    predictor = model.make_predictor(mesh=make_mesh())
    expected = [prediction for item in inputs for prediction in predictor([item])]
    assert [*expected[0]] == model.variants and len(expected[1]["svm"].scores)
    chex.assert_trees_all_equal([*predictor(inputs)], expected)
    chex.assert_trees_all_equal([*predictor.stream(inputs.__getitem__, range(4))], expected)


def test_canvas_predictor_result_is_independent_of_batch(get_model_with_heads):
    model = get_model_with_heads("faster")
    inputs = [ImageInput(record.load()) for record in tiny.get_examples()[0].records[:5]]
    arguments = model.backbone, model.settings, model.params, make_mesh()
    predictor = CanvasPredictor(*arguments, class_count=len(model.classes), max_batch_size=3)
    expected = [prediction for item in inputs for prediction in predictor([item])]
    chex.assert_trees_all_equal([*predictor.stream(inputs.__getitem__, range(5))], expected)
    chex.assert_trees_all_equal([*predictor(inputs[::-1])], expected[::-1])
    (unbatched,) = CanvasPredictor(*arguments, class_count=len(model.classes), max_batch_size=1)(
        inputs[4:]
    )
    assert len(unbatched["joint"].scores)
    tiny.assert_close(expected[4], unbatched)


def test_threshold_skips_work_without_changing_the_detections_above_it(sample_params):
    backbone, settings = narrow.DETECTORS["mask"]
    refiner = BoxRefinerSettings(grid=6, channels=4, depth=1)
    settings = settings.replace(box_refiner=refiner, decay_variance=0.3, min_score=0.0)
    params = sample_params(settings.build(backbone, num_classes=3).init)
    predictor = CanvasPredictor(backbone, settings, params, make_mesh(), class_count=3)
    for record in tiny.get_examples()[0].records[:3]:
        ((everything,),) = map(dict.values, predictor([ImageInput(record.load())]))
        for threshold in everything.scores[[0, 2, -2]]:
            ((actual,),) = map(dict.values, predictor([ImageInput(record.load(), None, threshold)]))
            assert len(actual.scores) < len(everything.scores)
            chex.assert_trees_all_equal(actual, everything.above(threshold))


def test_images_of_many_shapes_compile_once_per_canvas(get_model_with_heads, monkeypatch):
    model, traced_shapes = get_model_with_heads("faster"), []

    def predict(params, canvas, regions):
        traced_shapes.append(canvas.pixels.shape)
        return Detections(np.ones((4, 4)), np.ones(4), np.zeros(4, int), np.ones(4, bool))

    monkeypatch.setattr(FasterSettings, "build", lambda *_, **__: Detector(None, None, predict))
    settings = replace(model.settings, image=ImageSettings((96,), 192))
    predictor = CanvasPredictor(
        model.backbone,
        settings,
        model.params,
        make_mesh(),
        class_count=len(model.classes),
        max_batch_size=4,
    )
    shapes = np.random.default_rng(0).integers(1, 300, (100, 2))
    assert len([*predictor(ImageInput(np.zeros((*shape, 3), np.uint8)) for shape in shapes)]) == 100
    assert len(traced_shapes) == len(set(traced_shapes)) == 7


def test_stream_loads_ahead_of_its_consumer():
    model, (dataset, proposals) = tiny.get_rcnn_with_heads(), tiny.get_examples()
    later_load_started = threading.Event()

    def load_input(index):
        if index == 2:
            later_load_started.set()
        return ImageInput(dataset.records[index].load(), proposals[index])

    predictions = model.make_predictor(mesh=make_mesh()).stream(load_input, range(10))
    next(predictions)
    assert later_load_started.wait(timeout=60)
    predictions.close()


@pytest.mark.parametrize("seed", range(5))
def test_batches_share_a_key_and_have_bounded_delay(seed):
    rng, consumed = np.random.default_rng(seed), []
    keys = rng.choice([1, 3, 8, 50], 500, p=[0.1, 0.4, 0.48, 0.02]).tolist()  # also batch sizes

    def check_batches():
        items = (consumed.append(key) or key for key in keys)
        for batch in group_into_batches(items, lambda key: (key, key)):
            (key,) = set(batch.values())
            assert len(batch) <= key and len(consumed) - min(batch) <= MAX_DELAY + 1
            yield batch

    assert [*restore_order(check_batches())] == keys


def test_threads_inherit_precision_and_operators():
    with plain_operators(), jax.default_matmul_precision("bfloat16"):
        assert [*prefetch(lambda _: get_activation_dtype().name, range(3))] == ["bfloat16"] * 3
    assert [*prefetch(lambda _: get_activation_dtype().name, range(3))] == ["float32"] * 3


def test_call_in_bfloat16_leaves_float32_results_unchanged():
    model, (dataset, proposals) = tiny.get_rcnn_with_heads(), tiny.get_examples()
    arguments, new_model = (dataset.records[0].load(), proposals[0]), replace(model)
    with plain_operators(), jax.default_matmul_precision("bfloat16"):
        rounded = new_model.features(*arguments)
    assert not np.array_equal(rounded, model.features(*arguments))
    tiny.assert_close(rounded, model.features(*arguments), 0.05)
    np.testing.assert_array_equal(new_model.features(*arguments), model.features(*arguments))


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU has two sets of operators")
def test_predictor_built_with_plain_operators_is_not_reused_outside_them():
    model = replace(tiny.get_rcnn_with_heads())
    with plain_operators():
        plain_predictor = model._get_predictor(None)
    assert model._get_predictor(None) is model._get_predictor(None) is not plain_predictor


def test_invalid_inputs_and_variants_are_rejected():
    model, image = tiny.get_rcnn_with_heads(), np.zeros((8, 8, 3), np.uint8)
    with pytest.raises(InputError, match=r"variants.*svm_bbox.*joint"):
        model.make_predictor(["joint"])
    predictor = model.make_predictor()
    with pytest.raises(InputError, match=r"ImageInput.*ndarray"):
        next(predictor([image]))
    with pytest.raises(InputError, match=r"image.*float32"):
        next(predictor.stream(ImageInput, [image.astype(np.float32)]))


def test_invalid_extractor_arguments_are_rejected():
    extractor, boxes = tiny.get_rcnn_with_heads().make_region_extractor(), [[0, 0, 5, 5]] * 3
    image = extractor.upload_image(np.zeros((8, 8, 3), np.uint8))
    with pytest.raises(InputError, match=r"image.*\(8, 8\)"):
        extractor.upload_image(np.zeros((8, 8), np.uint8))
    with pytest.raises(InputError, match="fc9"):
        extractor.compute_features(image, boxes, ["fc9"])
    with pytest.raises(InputError, match=r"capacity.* 2"):
        extractor.compute_features(image, boxes, ["fc7"], capacity=2)
    with pytest.raises(InputError, match="boxes"):
        extractor.compute_features(image, [[0, 0, 5, np.nan]], ["fc7"])


def test_predictor_keeps_the_precision_of_its_construction():
    model, (dataset, proposals) = tiny.get_rcnn_with_heads(), tiny.get_examples()
    inputs = [ImageInput(dataset.records[0].load(), proposals[0])]
    with plain_operators(), jax.default_matmul_precision("bfloat16"):
        predictor = model.make_predictor(["svm"], make_mesh())
        expected = [*predictor(inputs)]
    chex.assert_trees_all_equal([*predictor(inputs)], expected)


class SizePredictor(Predictor):
    """A predictor whose prediction is the image's height, in batches of four."""

    def _prepare_input(self, image_input):
        return len(image_input.image)

    def _get_batch_spec(self, height):
        return height % 2, 4

    def _predict_batch(self, batch):
        return batch


def test_stream_skips_none_and_raises_after_the_earlier_predictions():
    def load_input(height):
        if height == 6:
            raise OSError("unreadable")
        return None if height == 3 else ImageInput(np.zeros((height, 1, 3), np.uint8))

    def generate_heights():
        yield from range(1, 6)
        raise OSError("unlisted")

    for heights in (range(1, 30), generate_heights()):
        predictions = []
        with pytest.raises(OSError):
            predictions.extend(SizePredictor(make_mesh(), []).stream(load_input, heights))
        assert predictions == [1, 2, 4, 5]
