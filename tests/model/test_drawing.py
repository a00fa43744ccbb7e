import numpy as np
import pytest

from rcnn_jax.model import drawing
from rcnn_jax.report import draw_detections
from rcnn_jax.structs import Detections
from tests.evaluation.helpers import make_detections


def test_outlines_match_boxes_with_one_colour_per_class():
    image = np.zeros((200, 300, 3), np.uint8)
    detections = make_detections(([10, 50, 60, 90], 1, 0), ([110, 50, 160, 90], 1, 1))
    annotated = draw_detections(image, detections, ("cat", "dog"))
    assert np.flatnonzero(annotated[70].any(axis=1)).tolist() == [10, 59, 110, 159]
    assert tuple(annotated[70, 10]) == tuple(annotated[89, 30]) != tuple(annotated[70, 110])
    assert annotated[42:50, 10:40].any()  # the caption
    assert not image.any()


def test_padding_is_not_drawn():
    image = np.full((50, 50, 3), 7.0)
    detections = make_detections(([np.nan] * 4, 1, 99))._replace(valid=np.array([False]))
    np.testing.assert_array_equal(draw_detections(image, detections, ("cat",)), image)


@pytest.mark.parametrize("shape", [(1, 1, 3), (100, 1000, 3), (1500, 1000, 3)])
def test_drawing_accepts_any_image_size_box_and_script(shape):
    boxes = [[-1e9, -5, 1e9, 1e9], [30, 30, 10, 10], [5, 5, 5, 5]]
    detections = make_detections(*((box, -1, label) for label, box in enumerate(boxes)))
    annotated = draw_detections(np.zeros(shape, np.uint8), detections, ("猫", "قطة 🐈", ""))
    assert (annotated.shape, annotated.dtype) == (shape, np.uint8)
    assert annotated.any()


def test_mask_overlay_changes_only_mask_pixels():
    image = np.full((120, 120, 3), 40, np.uint8)
    masks = np.zeros((2, 8, 8), np.float32)  # the second is empty
    masks[0, :, :4] = 1
    boxes = np.float32([[20, 30, 100, 110]] * 2)
    detections = Detections(boxes, np.ones(2), np.zeros(2, int), np.ones(2, bool), masks)
    without_masks = draw_detections(image, detections._replace(masks=None), ["cat"])
    changed = (draw_detections(image, detections, ["cat"]) != without_masks).any(axis=2)
    assert changed[50:100, 25:55].all()
    assert not changed[:, 63:].any()


def draw_rows(*rows, classes=("cat", "dog"), shape=(200, 300), background=0):
    image = np.full((*shape, 3), background, np.uint8)
    return draw_detections(image, make_detections(*rows), classes)


def test_class_name_without_font_falls_back_to_label_index(monkeypatch):
    monkeypatch.setattr(drawing, "_SYSTEM_FONTS", ("no-such-font.ttf",))
    names = ["???", "кот", "кит", "קטן", "قطة", "ñúß", "#0", "赤血球"]
    renderings = [draw_rows(([9, 50, 60, 90], 1, 0), classes=[name]).tobytes() for name in names]
    assert len(set(renderings)) == len(names) - 1 and renderings[-1] == renderings[-2]


@pytest.mark.parametrize("corner", [(0, 0), (290, 0), (0, 190), (290, 190)])
def test_caption_in_image_corner_is_not_clipped_and_does_not_cover_box(corner):
    centred, (x, y) = draw_rows(([100, 100, 110, 110], 1, 0)), corner
    annotated = draw_rows(([x, y, x + 10, y + 10], 1, 0))
    assert annotated.sum() == centred.sum()
    np.testing.assert_array_equal(annotated[y : y + 10, x : x + 10], centred[100:110, 100:110])


def test_top_caption_of_each_class_is_not_covered_by_other_captions():
    box = [100, 100, 120, 120]
    top_rows = [(box, 0.9, 0), (box, 0.1, 1)]
    np.testing.assert_array_equal(draw_rows(*top_rows, *[(box, 0.5, 0)] * 30), draw_rows(*top_rows))


def test_caption_does_not_cover_small_box():
    small_row = ([102, 88, 112, 98], 0.5, 1)
    annotated = draw_rows(([100, 100, 120, 120], 0.9, 0), small_row)
    np.testing.assert_array_equal(annotated[88:98, 102:112], draw_rows(small_row)[88:98, 102:112])


def test_outline_is_visible_on_same_colour_and_thin_for_small_objects():
    row = ([1000, 1000, 1025, 1025], 1, 0)
    colour = draw_rows(row, shape=(3000, 4000))[1012, 1000]
    annotated = draw_rows(row, shape=(3000, 4000), background=colour)
    changed = (annotated[1012, 1000:1025] != colour).any(axis=1)
    assert changed.any() and not changed[5:20].any()


def test_only_neighbouring_boxes_of_one_class_differ_in_colour():
    boxes = [10, 50, 60, 90], [60, 50, 110, 90], [200, 50, 250, 90]
    left, touching, distant = draw_rows(*[(box, 1, 0) for box in boxes])[89, [30, 80, 220]]
    assert (left == distant).all() and np.abs(left.astype(int) - touching).max() > 60


def test_caption_is_not_drawn_inside_the_box_above():
    upper_row, lower_row = ([50, 20, 150, 100], 0.9, 0), ([50, 100, 150, 180], 0.8, 1)
    np.testing.assert_array_equal(draw_rows(upper_row, lower_row)[:100], draw_rows(upper_row)[:100])
