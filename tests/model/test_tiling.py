import chex
import numpy as np
import pytest
from scipy import ndimage

from rcnn_jax.model import tiling
from tests.evaluation.helpers import make_detections

pytestmark = pytest.mark.usefixtures("quick_compilation")


def detect_in_tiles(detect_view, image, side):
    return tiling.detect_in_tiles(lambda views: map(detect_view, views), image, side)


def make_instance_map(boxes, shape):
    """Make an image whose pixel values are the one-based indices of ``boxes``."""
    image = np.zeros((*shape, 3), np.uint8)
    for instance_id, (x1, y1, x2, y2) in enumerate(boxes, start=1):
        image[y1:y2, x1:x2] = instance_id
    return image


def detect_instances(image, *, get_score=lambda image: -1.0, min_side_fraction=1 / 20):
    """Detect each instance that is not too small for the view. A mask holds the instance's id."""
    rows, instance_ids = [], []
    for instance_id, slices in enumerate(ndimage.find_objects(image[..., 0]), start=1):
        if slices and max(image[slices].shape[:2]) >= min_side_fraction * max(image.shape):
            ys, xs = slices
            rows.append(([xs.start, ys.start, xs.stop, ys.stop], get_score(image), instance_id % 2))
            instance_ids.append(instance_id)
    masks = np.float32(instance_ids)[:, None, None] * np.ones((2, 2), np.float32)
    return make_detections(*rows)._replace(masks=masks).trimmed()


def test_image_within_the_tile_size_is_detected_in_one_pass():
    results = [object()]
    expected = results[0]
    assert detect_in_tiles(lambda _: results.pop(), np.zeros((9, 64, 3)), 64) is expected


@pytest.mark.parametrize("seed", range(4))
def test_every_object_gets_one_complete_box(seed):
    rng = np.random.default_rng(seed)
    boxes = [[20, 310, 380, 395], [394, 0, 400, 6], [0, 394, 6, 400]]
    for corner in np.mgrid[0:350:50, 0:300:50].reshape(2, -1).T:
        start = corner + rng.integers(0, 15, 2)
        boxes.append([*start, *(start + rng.integers(6, 35, 2))])
    detections = detect_in_tiles(detect_instances, make_instance_map(boxes, (400, 400)), 100)
    order = np.argsort(detections.masks[:, 0, 0])
    assert detections.boxes[order].tolist() == boxes
    assert detections.labels[order].tolist() == [(row + 1) % 2 for row in range(len(boxes))]
    assert detections.valid.all() and detections.boxes.dtype == np.float32


def test_complete_box_inherits_the_higher_score_of_its_fragments():
    def detect_view(image):
        return detect_instances(image, get_score=lambda view: 0.9 if view.shape[1] == 100 else 0.1)

    detections = detect_in_tiles(
        detect_view, make_instance_map([[30, 10, 290, 60]], (80, 300)), 100
    )
    assert detections.boxes.tolist() == [[30, 10, 290, 60]]
    assert detections.scores == pytest.approx([0.9])


def test_fragment_is_kept_if_no_view_detects_the_complete_object():
    enclosing, other_class = ([0, 0, 175, 90], 0.5, 0), ([90, 10, 120, 30], 0.7, 1)
    fragment = ([90, 10, 100, 30], 0.6, 0)
    views = [make_detections(other_class, enclosing), make_detections(fragment), make_detections()]
    detections = detect_in_tiles(lambda _: views.pop(0), np.zeros((90, 175, 3)), 100)
    chex.assert_trees_all_equal(detections, make_detections(other_class, fragment, enclosing))


def test_empty_result_keeps_its_trailing_dimensions():
    detections = detect_in_tiles(detect_instances, make_instance_map([], (50, 300)), 100)
    assert (detections.boxes.shape, detections.masks.shape) == ((0, 4), (0, 2, 2))


def test_many_boxes_and_classes_compile_once():
    rng = np.random.default_rng(0)

    def detect_view(image):
        corners = rng.uniform(0, 90, (200, 2))
        rows = np.hstack([corners, corners + 10]), rng.normal(size=200), rng.integers(60, size=200)
        return make_detections(*zip(*rows, strict=True)).trimmed()

    initial_cache_size = tiling._apply_nms._cache_size()
    detections = detect_in_tiles(detect_view, np.zeros((775, 775, 3), np.uint8), 100)
    assert len(detections.scores) > 19_000 and (np.diff(detections.scores) <= 0).all()
    assert tiling._apply_nms._cache_size() <= initial_cache_size + 1
