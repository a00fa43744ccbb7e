import json
import math
import subprocess
import sys

import chex
import jax
import numpy as np
import pytest

import rcnn_jax
from rcnn_jax import Canvas, InputError, Regions
from rcnn_jax.detectors.rcnn import rcnn
from rcnn_jax.model.regions import RegionRunner, pad_to_canvas
from rcnn_jax.training.sharding import make_device_mesh
from rcnn_jax.utils.padding import pad_rows
from tests import tiny

pytestmark = pytest.mark.usefixtures("quick_compilation")


def test_reloaded_model_gives_identical_detections(tmp_path):
    model, image = tiny.get_rcnn_with_heads(), tiny.get_examples()[0].records[0].load()
    rcnn_jax.save(tiny.get_rcnn_without_heads(), tmp_path / "model")
    rcnn_jax.save(model, tmp_path / "model")
    detections = rcnn_jax.load(tmp_path / "model")(image)
    chex.assert_trees_all_equal(detections, model(image))
    assert len(detections.scores) and (detections.scores >= model.threshold).all()
    assert (np.diff(detections.scores) <= 0).all()
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_vmapped_predict_without_padding_or_chunks_matches_model():
    model, (dataset, proposals) = tiny.get_rcnn_with_heads(), tiny.get_examples()
    image, boxes = dataset.records[1].load(), proposals[1]
    predict = rcnn(model.backbone, model.settings, num_classes=len(model.classes)).predict
    regions = pad_rows(Regions(boxes, np.ones(len(boxes), bool)), 30)
    canvas = Canvas(image, np.array(image.shape[:2]))
    batch = jax.tree.map(lambda leaf: np.stack([leaf, leaf]), (canvas, regions))
    detections = jax.jit(jax.vmap(predict, (None, 0, 0)))(model.params, *batch)
    second = jax.tree.map(lambda leaf: leaf[1], detections).trimmed()
    tiny.assert_close(second, model(image, boxes, threshold=-math.inf))


@pytest.mark.parametrize("shape", [(1, 1), (100, 1000)])
def test_boxes_lie_inside_an_image_of_any_shape(shape):
    image = np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)
    boxes = tiny.get_rcnn_with_heads()(image, threshold=-math.inf).boxes
    assert len(boxes) and (boxes >= 0).all() and (boxes[:, 2:] <= shape[::-1]).all()


def test_boxes_with_a_score_column_are_rejected():
    with pytest.raises(InputError, match=r"boxes.*\(4, 5\)"):
        tiny.get_rcnn_with_heads()(np.zeros((9, 9, 3), np.uint8), np.ones((4, 5)))


def test_region_runner_compiles_once_per_chunk_size():
    traced_shapes = []

    def compute_rows(params, canvas, boxes):
        traced_shapes.append(boxes.shape)
        return params * boxes[:, 2] + canvas.extent[1]

    runner = RegionRunner(compute_rows, 2.0, make_device_mesh(jax.devices("cpu")), 64)
    rng = np.random.default_rng(0)
    for box_count in [0, 1, *rng.integers(900, size=20)]:
        image = np.zeros((*rng.integers(1, 513, size=2), 3), np.uint8)
        boxes = rng.random((box_count, 4), np.float32)
        np.testing.assert_allclose(
            runner(pad_to_canvas(image), boxes), 2 * boxes[:, 2] + image.shape[1], rtol=1e-6
        )
    assert sorted(traced_shapes) == [(8, 4), (16, 4), (32, 4), (64, 4)]


@pytest.mark.parametrize(
    ("change", "named_value"),
    [
        ({"classes": ["cat"]}, r"params.* 1 class"),
        ({"format": 2}, r"format.* 2"),
        ({"settings": None}, ""),
        ({"backbone": {"width": 2}}, r"params.*backbone"),
    ],
)
def test_invalid_metadata_raises_an_error_that_names_the_file(tmp_path, change, named_value):
    rcnn_jax.save(tiny.get_rcnn_with_heads(), tmp_path / "model")
    path = tmp_path / "model" / "model.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(InputError, match=rf"model\.json.*{named_value}"):
        rcnn_jax.load(path.parent)


def test_save_does_not_overwrite_other_files(tmp_path):
    (tmp_path / "notes.txt").write_text("user data")
    with pytest.raises(InputError, match=r"notes\.txt"):
        rcnn_jax.save(tiny.get_rcnn_without_heads(), tmp_path)
    assert (tmp_path / "notes.txt").read_text() == "user data"


def test_public_names_resolve_and_operators_import_no_heavy_dependency():
    assert all(getattr(rcnn_jax, name).__name__ == name for name in rcnn_jax.__all__)
    code = "import sys; from rcnn_jax import nms; print(*sys.modules)"
    loaded_modules = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded_modules & {"flax", "cv2", "numba", "orbax.checkpoint", "tensorflow_datasets"}


@pytest.mark.parametrize(("method", "tile"), [("rcnn", None), ("mask", None), ("mask", 96)])
def test_predict_gives_the_detections_of_calling_the_model(get_model_with_heads, method, tile):
    model, options = get_model_with_heads(method), {"threshold": -math.inf, "tile": tile}
    images = [record.load() for record in tiny.get_examples()[0].records[:2]]
    for result, image in zip(model.predict(images, **options), images, strict=True):
        assert len(result) and (result.masks is None) == (method == "rcnn")
        chex.assert_trees_all_equal(result.detections, model(image, **options))
