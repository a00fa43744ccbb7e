import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from rcnn_jax import Truth
from rcnn_jax.data import Dataset, Record, scenes
from rcnn_jax.data.canvases import ImageSettings
from rcnn_jax.stages.examples import example_batches, make_training_example
from rcnn_jax.stages.object_sizes import describe_small_objects
from rcnn_jax.stages.regress import find_pairs

IMAGE_SETTINGS = ImageSettings((96,), 192)


def make_white_box_record(index, height, width):
    image = np.zeros((height, width, 3), np.uint8)
    image[10:30, 4:24] = 255
    truth = Truth(np.float32([[4, 10, 24, 30]]), np.int32([0]), np.bool([0]), np.bool([1]))
    return Record(str(index), height, width, truth, "", image.copy)


def load_batches(records, batch_size, steps):
    batches = example_batches(Dataset("", ("box",), records, "area"), None, IMAGE_SETTINGS)
    return [batches(np.random.default_rng(step), batch_size, step) for step in steps]


def test_all_image_shapes_fit_seven_canvases():
    shapes = [(1, 1), (1, 9000), *np.random.default_rng(0).integers(1, 5000, (500, 2))]
    canvases = [IMAGE_SETTINGS.compute_canvas_shape(shape, 96) for shape in shapes]
    assert len(set(canvases)) == 7
    assert (
        np.array([IMAGE_SETTINGS.compute_scaled_shape(shape, 96) for shape in shapes]) <= canvases
    ).all()


def test_epoch_covers_every_image_and_boxes_match_pixels():
    records = [make_white_box_record(index, *[(48, 64), (64, 48)][index % 2]) for index in range(8)]
    batches = load_batches(records, 2, range(8))
    first, second = (
        [name for _, ids in epoch for name in ids] for epoch in (batches[:4], batches[4:])
    )
    assert sorted(first) == sorted(second) == list("01234567") and first != second
    left_edges = set()
    for batch, _ in batches:
        assert batch.canvas.pixels.shape[1:3] == tuple(batch.canvas.extent[0])
        for pixels, boxes in zip(batch.canvas.pixels, batch.truth.boxes, strict=True):
            rows, columns = np.nonzero(pixels[..., 0] > 127)
            white_box = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
            np.testing.assert_array_equal(boxes[0], white_box)
            left_edges.add(white_box[0])
    assert left_edges == {8, 48, 80}  # unflipped, and flipped at both image widths


def test_crowded_image_keeps_all_objects_except_difficult_ones():
    record = make_white_box_record(0, 48, 64)
    truth = Truth(*(field.repeat(3000, axis=0) for field in record.truth))
    truth.difficult[:10] = True
    ((batch, _),) = load_batches([replace(record, truth=truth)], 1, [0])
    assert batch.truth.valid.sum() == 2990


def test_large_image_is_downscaled_by_area_averaging():
    stripes = np.zeros((960, 1280, 3), np.uint8)
    stripes[::10] = 250
    assert (IMAGE_SETTINGS.fit(stripes, 96)[0].pixels == 25).all()


def test_objects_that_become_too_small_are_reported():
    large, regular = (
        Dataset("", ("box",), [make_white_box_record(0, side, side)], "area") for side in (960, 96)
    )
    assert "100%" in describe_small_objects(large, IMAGE_SETTINGS)
    assert not describe_small_objects(regular, IMAGE_SETTINGS)


def test_crowds_are_not_regression_targets():
    record = make_white_box_record(0, 48, 64)
    record.truth.difficult[:] = True
    voc, coco = (
        Dataset("", ("box",), [replace(record, coco_id=coco_id)], "area") for coco_id in (None, 0)
    )
    assert set(find_pairs(voc, [record.truth.boxes], 0.6).image_indices) == {0}
    assert len(find_pairs(coco, [record.truth.boxes], 0.6).labels) == 0


def test_masks_and_proposals_are_mirrored_with_the_image():
    record = scenes(1, seed=3).records[0]
    original, mirrored = (
        make_training_example(
            record, record.truth.boxes, IMAGE_SETTINGS, 96, masks=True, mirror=mirror
        )
        for mirror in (False, True)
    )
    np.testing.assert_array_equal(mirrored.regions.boxes, mirrored.truth.boxes)
    np.testing.assert_array_equal(mirrored.masks, original.masks[..., ::-1])
    assert (mirrored.masks != original.masks).any()


def test_very_large_image_is_scaled_without_a_float32_copy():
    image = np.full((2000, 3000, 3), 7, np.uint8)
    tracemalloc.start()
    canvas, _ = ImageSettings((64,), 96).for_testing(image)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < image.nbytes and canvas.pixels.dtype == np.float32
    assert (canvas.pixels == 7).all()


@pytest.mark.parametrize(
    ("difficult", "fields", "expected_count"),
    [
        (False, {}, 0),
        (True, {}, 1),
        (True, {"coco_id": 7}, 0),
        (True, {"parent": make_white_box_record(1, 96, 96)}, 0),
    ],
)
def test_difficult_objects_are_optional_but_never_crowds_or_cut(difficult, fields, expected_count):
    record = make_white_box_record(0, 48, 64)
    record = replace(record, truth=record.truth._replace(difficult=np.bool([1])), **fields)
    dataset = Dataset("", ("box",), [record], "area")
    batches = example_batches(dataset, None, IMAGE_SETTINGS, includes_difficult=difficult)
    assert batches(np.random.default_rng(0), 1, 0)[0].truth.valid.sum() == expected_count
