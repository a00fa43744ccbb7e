"""``rcnn-jax check``."""

import io
import json
import sys

import pytest

from rcnn_jax.cli import main
from tests.data.writers import (
    add_image,
    add_split,
    encode_image,
    make_coco_content,
    make_noise_image,
    make_object_xml,
    write_file,
)

JPEG = encode_image(make_noise_image(40, 60))
TRUNCATED_JPEG = JPEG[:700]
VOC_XML = f"<annotation>{make_object_xml()}</annotation>"
YOLO_ROW = "0 0.333333 0.3125 0.333333 0.375\n"
COCO_JSON = json.dumps(make_coco_content({}))
COCO_IMAGES = [{"id": 7, "file_name": "a.jpg"}, {"id": 8, "file_name": "missing.jpg"}]


def repeat_for_splits(files):
    return {
        path.format(split): content for split in ("train", "val") for path, content in files.items()
    }


DATASETS = {
    "coco": repeat_for_splits({"{}/a.jpg": JPEG, "{}/_annotations.coco.json": COCO_JSON}),
    "voc": repeat_for_splits({"images/{}/a.jpg": JPEG, "annotations/{}/a.xml": VOC_XML}),
    "yolo": repeat_for_splits({"{}/images/a.jpg": JPEG, "{}/labels/a.txt": YOLO_ROW})
    | {"data.yaml": "train: ../train/images\nval: ../val/images\nnames: ['cat']"},
}


@pytest.fixture
def data_directory(tmp_path):
    return tmp_path / "data"


def write_files(directory, files):
    for path, content in files.items():
        write_file(directory / path, content)


def run_check(data_directory, *options):
    """Return the JSON output, and the error message, which is None for exit status 0."""
    json_path, message = data_directory.parent / "check.json", None
    try:
        main(["check", str(data_directory), "--json", str(json_path), *options])
    except SystemExit as error:
        message = error.code
    return json.loads(json_path.read_text()), message


def test_usable_dataset_reports_counts_and_corrections(data_directory, capsys):
    add_image(data_directory, "a", make_object_xml("[red]"), make_object_xml(box=(5, 5, 5, 9)))
    add_image(data_directory, "b", make_object_xml(), make_object_xml(box=(1, 1, 9, 9)))
    for split, ids in [("train", "a"), ("trainval", "a\nb"), ("old", "a\nmissing")]:
        add_split(data_directory, split, ids)
    results, message = run_check(data_directory)
    assert message is None and results["usable"]
    assert (results["images"], results["objects"]) == (2, {"[red]": 1, "cat": 2})
    assert results["splits"] == ["old", "train", "trainval"]
    empty_box, ambiguity, stale_split = results["problem_records"]
    assert ambiguity["kind"] == "split_ambiguous" and "--split" in ambiguity["values"]["message"]
    assert empty_box["kind"] == "box_empty" and empty_box["file"].endswith("a.xml")
    assert stale_split["kind"] == "split_unusable" and stale_split["file"].endswith("old.txt")
    stdout = capsys.readouterr().out
    assert all(text in stdout for text in ("[red]", "old, train, trainval", *results["problems"]))
    assert run_check(data_directory, "--split", "train")[0]["objects"] == {"[red]": 1, "cat": 0}


@pytest.mark.parametrize("data_format", DATASETS)
def test_all_splits_are_checked(data_directory, data_format):
    write_files(data_directory, DATASETS[data_format])
    results, message = run_check(data_directory)
    assert (results["images"], results["objects"]["cat"], message) == (2, 2, None)


def test_class_name_outside_stdout_encoding_is_accepted(data_directory, monkeypatch):
    add_image(data_directory, "a", make_object_xml("猫"))
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert run_check(data_directory)[0]["objects"] == {"猫": 1}


@pytest.mark.parametrize(
    ("files", "expected_names"),
    [
        (
            repeat_for_splits({"{}/a.jpg": JPEG, "{}/a.xml": VOC_XML})
            | {"train/a.jpg": TRUNCATED_JPEG, "val/a.xml": "<"},
            ["a.jpg", "a.xml"],
        ),
        (
            {
                "JPEGImages/a.jpg": JPEG,
                "Annotations/a.xml": VOC_XML,
                "Annotations/b.xml": VOC_XML,
                "ImageSets/Main/train.txt": "a\nmissing",
            },
            ["b.xml", "train.txt"],
        ),
        (
            {
                "annotations/instances_default.json": json.dumps(
                    make_coco_content({}, images=COCO_IMAGES)
                ),
                "images/a.jpg": b"",
            },
            ["a.jpg", "missing.jpg"],
        ),
        (
            {
                "data.yaml": "val: val.txt\nnames:\n  0: cat\npath: .\ntrain: train.txt",
                "train.txt": "images/train/a.jpg\nimages/train/missing.jpg",
                "val.txt": "./images/val/a.jpg",
                "images/train/a.jpg": JPEG,
                "images/val/a.jpg": TRUNCATED_JPEG,
                "labels/train/a.txt": YOLO_ROW + "7 1 1 1 1",
                "labels/val/a.txt": YOLO_ROW,
            },
            ["missing.jpg", "a.jpg", "a.txt"],
        ),
        (DATASETS["yolo"] | {"data.yaml": "names: ["}, ["data.yaml"]),
    ],
    ids=["voc directories", "voc lists", "coco", "yolo lists", "yolo config"],
)
def test_unusable_dataset_reports_every_invalid_file(data_directory, files, expected_names):
    write_files(data_directory, files)
    results, message = run_check(data_directory)
    assert not results["usable"] and len(results["problems"]) >= len(expected_names)
    for name, problem in zip(expected_names, results["problems"], strict=False):
        assert name in problem and problem in message


def test_dataset_without_objects_is_unusable(data_directory):
    write_files(data_directory, {"a.jpg": JPEG, "a.txt": "", "classes.txt": "cat"})
    results, message = run_check(data_directory)
    assert results["problem_records"][0]["kind"] == "no_objects"
    assert not results["usable"] and results["problems"][0] in message
