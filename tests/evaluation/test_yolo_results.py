"""Detections as Ultralytics saves them."""

import numpy as np
import pycocotools.mask
import pytest

from rcnn_jax import InputError
from rcnn_jax.data import open_dataset
from rcnn_jax.evaluation import evaluate, read_detections
from rcnn_jax.evaluation.files import read_detection_file
from tests.data.writers import add_image, make_object_xml, write_file

BOX_ROW = "0.333333 0.3125 0.333333 0.375"  # 10, 5, 30, 20 in a 40 x 60 image


@pytest.fixture
def dataset(tmp_path):
    for id, name in {"day/a.1": "cat", "day/b": "dog", "night/b": "dog"}.items():
        add_image(tmp_path / "voc", id, make_object_xml(name))
    return open_dataset(tmp_path / "voc", images=False)


def test_boxes_are_matched_by_stem_or_id(tmp_path, dataset):
    write_file(tmp_path / "predict/labels/a.1.txt", f"0 {BOX_ROW} 0.9\r\n\r\n")
    write_file(tmp_path / "predict/labels/night/b.txt", f"1 {BOX_ROW} 0.3\n")
    write_file(tmp_path / "predict/labels/other.txt", f"1 {BOX_ROW} 0.3\n" * 2)
    file = read_detection_file(tmp_path / "predict", dataset)
    assert [image.scores.tolist() for image in file.detections] == [[0.9], [], [0.3]]
    np.testing.assert_allclose(file.detections[0].boxes, [[10, 5, 30, 20]], atol=1e-4)
    assert evaluate(dataset, file.detections).ap == {"cat": 1, "dog": 0.5}
    assert file.skipped_count == 2
    assert "1 = dog" in file.notes[0] and "0.3" in file.notes[1]


def test_class_list_names_the_indices(tmp_path, dataset):
    write_file(tmp_path / "out/a.1.txt", f"2 {BOX_ROW} 0.9\n0 {BOX_ROW} 0.8\n")
    write_file(tmp_path / "out/classes.txt", "person\ndog\ncat\n")
    file = read_detection_file(tmp_path / "out", dataset)
    assert file.detections[0].labels.tolist() == [0]
    assert (file.skipped_classes, file.skipped_count) == ({"person": 1}, 0)
    write_file(tmp_path / "out/classes.txt", "x\ny\nz\n")
    with pytest.raises(InputError, match="'z'"):
        read_detections(tmp_path / "out", dataset)


def test_segments_give_masks(tmp_path, dataset):
    write_file(tmp_path / "out/a.1.txt", "0 0.5 0.25 1 0.25 1 0.5 0.5 0.5 0.9\n0 0.4\n")
    detections = read_detections(tmp_path / "out", dataset)[0]
    assert detections.boxes[0].tolist() == [30, 10, 60, 20]
    assert pycocotools.mask.area([*detections.masks]).tolist() == [300, 0]


@pytest.mark.parametrize(
    ("name", "row", "named"),
    [
        ("a.1.txt", f"0 {BOX_ROW}", "line 1.*save_conf"),
        ("a.1.txt", f"0 {BOX_ROW} 7", "line 1.*confidence"),
        ("a.1.txt", f"2 {BOX_ROW} 0.5", "line 1.*index 2"),
        ("a.1.txt", "0 20 12 20 15 0.5", "line 1.*normalised"),
        ("b.txt", f"0 {BOX_ROW} 0.5", "day/b.*night/b"),
        ("unknown.txt", f"0 {BOX_ROW} 0.5", "YOLO"),
    ],
)
def test_unusable_file_error_names_file_and_cause(tmp_path, dataset, name, row, named):
    write_file(tmp_path / "out" / name, row)
    with pytest.raises(InputError, match=f"{name}.*{named}"):
        read_detections(tmp_path / "out", dataset)


def test_unknown_image_size_is_rejected(tmp_path):
    add_image(tmp_path / "voc", "a", make_object_xml(), size=None)
    (tmp_path / "voc/JPEGImages/a.jpg").unlink()
    write_file(tmp_path / "out/a.txt", f"0 {BOX_ROW} 0.9")
    with pytest.raises(InputError, match="--images"):
        read_detections(tmp_path / "out", open_dataset(tmp_path / "voc", images=False))


def test_devkit_file_named_as_an_image_is_not_yolo(tmp_path):
    add_image(tmp_path / "voc", "cat", make_object_xml("cat"))
    write_file(tmp_path / "out/cat.txt", "cat 0.9 11 6 30 20")
    (detections,) = read_detections(tmp_path / "out", open_dataset(tmp_path / "voc"))
    assert detections.boxes.tolist() == [[10, 5, 30, 20]]
