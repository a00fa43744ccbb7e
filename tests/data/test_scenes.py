import importlib

import numpy as np
import pytest

from rcnn_jax.data import SCENE_CLASSES, open_classification_set, open_dataset, scenes
from rcnn_jax.errors import InputError


def get_digests(dataset):
    return [record.digest for record in dataset.records]


def test_scene_depends_only_on_seed_and_index():
    assert get_digests(scenes(3, seed=4)) == get_digests(scenes(5, seed=4))[:3]
    assert len({*get_digests(scenes(5, seed=4)), *get_digests(scenes(5, seed=5))}) == 10


def test_load_returns_copy():
    (record,) = scenes(1, seed=0).records
    record.load()[:] = 0
    assert record.load().any()


def test_demo_is_varied_and_splits_are_disjoint():
    train, val, test = (open_dataset("demo", split) for split in ("train", "val", "test"))
    assert (len(train.records), len(test.records)) == (300, 100)
    assert len({*get_digests(train), *get_digests(val), *get_digests(test)}) == 500
    assert {len(record.truth.boxes) for record in train.records} == {1, 2, 3, 4}
    labels = np.concatenate([record.truth.labels for record in train.records])
    assert np.bincount(labels).min() > 0.15 * len(labels)
    overlap_count = 0
    for record in train.records:
        boxes = record.truth.boxes
        assert record.load().shape == (record.height, record.width, 3)
        assert (boxes >= 0).all() and (boxes[:, 2:] <= [record.width, record.height]).all()
        sides = (boxes[:, 2:] - boxes[:, :2]).max(axis=1)
        assert (sides >= 25).all() and (sides <= 112).all()
        starts_before = (boxes[:, None, :2] < boxes[:, 2:]).all(axis=2)
        overlap_count += (starts_before & starts_before.T).sum() > len(boxes)
    assert overlap_count > 50


def test_boxes_tightly_enclose_shapes(monkeypatch):
    def make_black_background(rng, height, width):
        return np.zeros((height, width, 3), np.uint8)

    monkeypatch.setattr(
        importlib.import_module("rcnn_jax.data.scenes"),
        "_generate_background",
        make_black_background,
    )
    single_object_records = [
        record for record in scenes(80, seed=7).records if len(record.truth.boxes) == 1
    ]
    assert len(single_object_records) > 10
    for record in single_object_records:
        rows, columns = np.nonzero(record.load().any(axis=2))
        expected_box = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        assert record.truth.boxes.tolist() == [expected_box]


def test_demo_follows_classes_argument():
    default_order = open_dataset("demo", "val")
    reversed_order = open_dataset("demo", "val", classes=SCENE_CLASSES[::-1])
    for record, reversed_record in zip(default_order.records, reversed_order.records, strict=True):
        expected = len(SCENE_CLASSES) - 1 - record.truth.labels
        np.testing.assert_array_equal(reversed_record.truth.labels, expected)
    with pytest.raises(InputError, match=r"'cross'.*cat"):
        open_dataset("demo", classes=["cat"])
    with pytest.raises(InputError, match="train, val, test"):
        open_dataset("demo", "trainval")


def test_demo_portraits_are_balanced_and_deterministic():
    first, second = open_classification_set("demo"), open_classification_set("demo")
    assert first.digest == second.digest
    examples = [first.load(index) for index in np.arange(20)]
    assert np.bincount([label for _, label in examples]).tolist() == [4] * 5
    assert len({image.tobytes() for image, _ in examples}) == 20
    np.testing.assert_array_equal(examples[13][0], second.load(13)[0])
