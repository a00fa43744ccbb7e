"""Sources that have labels in several formats, or labels that a model wrote."""

import json
import shutil

import numpy as np
import pytest

from benchmarks.label_writers import LABEL_WRITERS
from rcnn_jax import InputError
from rcnn_jax.cli import main
from rcnn_jax.data import open_dataset
from rcnn_jax.data.formats.builtin import get_builtin_format
from rcnn_jax.data.formats.model_labels import MODEL_LABEL_MARK
from rcnn_jax.stages import open_for_training
from rcnn_jax.structs import Detections
from tests.data.helpers import get_boxes, get_ids, get_kinds
from tests.data.test_label_files import BOX, write_image, write_labelled_images
from tests.data.writers import encode_image, make_noise_image, make_object_xml, write_file

for_each_writable_format = pytest.mark.parametrize("name", ["voc", "coco", "yolo"])


def write_dataset(directory, name, stems="uv", description=MODEL_LABEL_MARK):
    """Write a data set as ``detect --labels`` does, and return its image directory."""
    detections = Detections(np.float32([BOX]), np.ones(1), np.zeros(1, int), np.ones(1, bool))
    with get_builtin_format(name).make_writer(directory, ["cat"], description) as writer:
        for stem in stems:
            encoded = encode_image(make_noise_image(40, 60, ord(stem)))
            writer.add_image(f"{stem}.jpg", encoded, (40, 60), detections)
    return directory / writer.image_directory


@for_each_writable_format
@pytest.mark.parametrize("subdirectory", ["", "more"])
@pytest.mark.parametrize("other", ["labelme", "via"])
def test_other_images_in_other_format_are_rejected(tmp_path, name, subdirectory, other):
    write_dataset(tmp_path / subdirectory, name, description="")
    write_labelled_images(tmp_path, other)
    with pytest.raises(InputError) as raised:
        open_dataset(tmp_path)
    assert f"{name}:{tmp_path}" in str(raised.value) and f"{other}:{tmp_path}" in str(raised.value)
    assert {"a", "b"} <= {*get_ids(open_dataset(f"{other}:{tmp_path}"))}


def test_one_voc_file_among_labelme_files_is_rejected(tmp_path):
    write_labelled_images(tmp_path, "labelme")
    write_image(tmp_path / "x.jpg")
    write_file(tmp_path / "x.xml", f"<annotation>{make_object_xml()}</annotation>")
    with pytest.raises(InputError, match=r"voc:.*labelme:"):
        open_dataset(tmp_path)


def test_model_labelled_subdirectory_of_coco_is_rejected(tmp_path):
    write_dataset(tmp_path, "coco", "ab", description="")
    write_dataset(tmp_path / "more", "coco")
    with pytest.raises(InputError, match="more/annotations"):
        open_dataset(tmp_path)


@for_each_writable_format
def test_corrections_of_model_labels_are_not_ignored(tmp_path, name):
    LABEL_WRITERS["labelme"](write_dataset(tmp_path, name), {"u.jpg": [[1, 2, 3, 4]]}, (40, 60))
    with pytest.raises(InputError, match=rf"{name}:.*labelme:"):
        open_dataset(tmp_path)
    assert get_boxes(open_dataset(f"labelme:{tmp_path}")) == [[1, 2, 3, 4]]


@for_each_writable_format
def test_converted_empty_and_stray_files_are_reported(tmp_path, name, caplog):
    image_directory = write_dataset(tmp_path, name, description="")
    write_image(image_directory / "background.jpg")
    labels = {"u.jpg": [BOX], "background.jpg": [], "absent.jpg": [BOX]}
    LABEL_WRITERS["labelme"](image_directory, labels, (40, 60))
    dataset = open_dataset(tmp_path)
    assert (get_boxes(dataset), get_kinds(dataset)[0]) == ([BOX] * 2, "labels_ignored")
    open_for_training(tmp_path)
    assert dataset.problems[0] in caplog.text


@for_each_writable_format
def test_model_labels_are_reported(tmp_path, name, capsys):
    write_dataset(source := tmp_path / "data", name)
    assert get_kinds(open_dataset(source)) == ["model_labelled"]
    (message,) = open_for_training(source)[0].problems
    row = {"image_id": "u", "category_id": 1, "bbox": [10, 5, 20, 15], "score": 1}
    row |= {"image_id": 1} if name == "coco" else {}
    detection_file = write_file(tmp_path / "results.json", json.dumps([row]))
    for command in (["check"], ["evaluate", "--detections", str(detection_file)]):
        main([*command, str(source)])
        assert MODEL_LABEL_MARK in message and message in capsys.readouterr().out


def test_documented_merge_of_voc_labels(tmp_path):
    for stems in ("ab", "uv"):
        write_dataset(tmp_path / stems, "voc", stems)
        for name in ("JPEGImages", "Annotations"):
            shutil.copytree(tmp_path / stems / name, tmp_path / "data", dirs_exist_ok=True)
    assert get_ids(open_for_training(tmp_path / "data")[0]) == [*"abuv"]


def test_documented_merge_of_coco_labels(tmp_path):
    source, added = tmp_path / "data", tmp_path / "prelabelled"
    image_directory = write_dataset(source, "coco", "ab", description="")
    shutil.copytree(write_dataset(added, "coco"), image_directory, dirs_exist_ok=True)
    shutil.copy(
        added / "annotations/instances_train.json", source / "annotations/instances_train_2.json"
    )
    assert get_ids(open_for_training(source, "train+train_2")[0]) == [*"abuv"]
