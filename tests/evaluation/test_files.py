import json
import re

import numpy as np
import pytest

from rcnn_jax.data import open_dataset
from rcnn_jax.errors import InputError
from rcnn_jax.evaluation import detections_as_json, evaluate, read_detections, write_devkit_results
from rcnn_jax.evaluation.files import read_detection_file
from tests.data.writers import encode_image, make_noise_image, make_object_xml, write_file
from tests.evaluation.helpers import make_dataset, make_detections

EDGE_CASE_NAMES = {
    "classes": ("light", "test_light", "../50%2F: a/b", "猫 é."),
    "ids": ["a b", "a.b", "é", "x/1", "y/1", "1", *"abcdef"],
}
ENTRY = {"image": "000.jpg", "label": "cat", "score": 1, "box": [0, 0, 1, 1]}


def assert_same_detections(dataset, actual, expected):
    def sort_rows(detections):
        return sorted(np.column_stack(detections.trimmed()[:4]).astype(np.float32).tolist())

    assert [*map(sort_rows, actual)] == [*map(sort_rows, expected)]
    assert evaluate(dataset, actual) == evaluate(dataset, expected)


@pytest.mark.parametrize("split", ["test", "my_split/1"])
def test_devkit_files_round_trip(make_random_problem, tmp_path, split):
    dataset, detections = make_random_problem(0, **EDGE_CASE_NAMES)
    write_devkit_results(tmp_path / "new", dataset, detections, split=split)
    assert len(list(tmp_path.glob("new/*.txt"))) == 4
    assert_same_detections(dataset, read_detections(tmp_path / "new", dataset), detections)


def test_json_round_trips(make_random_problem, tmp_path):
    dataset, detections = make_random_problem(1, **EDGE_CASE_NAMES)
    entries = []
    for record, image_detections in zip(dataset.records, detections, strict=True):
        entries += detections_as_json(f"/photos/{record.id}.JPG", image_detections, dataset.classes)
    assert entries[0].keys() == ENTRY.keys()
    path = write_file(tmp_path / "results.json", json.dumps(entries))
    assert_same_detections(dataset, read_detections(path, dataset), detections)


def test_rows_of_video_with_image_stem_are_skipped(tmp_path):
    entries = [ENTRY, ENTRY | {"image": "000.mp4", "score": 0.5, "frame_index": 0}]
    path = write_file(tmp_path / "results.json", json.dumps(entries))
    results = read_detection_file(path, make_dataset([]))
    assert results.detections[0].scores.tolist() == [1]
    assert results.skipped_count == 1


def test_devkit_boxes_are_one_based(tmp_path):
    detections = [make_detections(([0, 0, 10, 20], -0.5, 0))]
    write_devkit_results(tmp_path, make_dataset([]), detections, split="test")
    assert (tmp_path / "comp4_det_test_cat.txt").read_text() == "000 -0.5 1 1 10 20\n"
    assert (tmp_path / "comp4_det_test_bird.txt").read_text() == ""


def test_devkit_reader_accepts_other_prefixes_whitespace_and_hidden_files(tmp_path):
    (tmp_path / "comp4_0a1b_det_test_bird.txt").write_bytes(b"\r\n 001\t1e-2 1 1 5 5\r\n\r\n")
    (tmp_path / "._cat.txt").write_bytes(b"\xff")
    empty, detections = read_detections(tmp_path, make_dataset([], []))
    assert empty.boxes.shape == (0, 4)
    assert (detections.boxes.tolist(), detections.labels.tolist()) == ([[0, 0, 5, 5]], [1])


@pytest.mark.parametrize(
    ("files", "location"),
    [
        ({}, ": "),
        ({"cat.txt": "\n000 1 1 1 5"}, r".cat\.txt, line 2"),
        ({"cat.txt": "000 high 1 1 5 5"}, r".cat\.txt, line 1.*'high'"),
        ({"cat.txt": "000 nan 1 1 5 5"}, r".cat\.txt, line 1.*nan"),
        ({"cat.txt": "007 1 1 1 5 5"}, r".cat\.txt, line 1.*'007'"),
        ({"bobcat.txt": ""}, r".bobcat\.txt"),
        ({"a_cat.txt": "", "b_cat.txt": ""}, r".b_cat\.txt.*a_cat\.txt"),
    ],
)
def test_invalid_devkit_files_raise_error_naming_location(tmp_path, files, location):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=re.escape(str(tmp_path)) + location):
        read_detections(tmp_path, make_dataset([]))


@pytest.mark.parametrize(
    ("text", "location"),
    [
        (None, ""),
        ("[\n{", "line 2"),
        ("{}", "dict"),
        (json.dumps([ENTRY, ENTRY | {"box": [1]}]), "entry 2"),
        (json.dumps([ENTRY | {"score": None}]), "entry 1"),
        (json.dumps([ENTRY | {"label": "yak"}]), "entry 1.*'yak'"),
        (json.dumps([ENTRY | {"image": "a/7.png"}]), "'a/7.png'"),
    ],
)
def test_invalid_json_raises_error_naming_location(tmp_path, text, location):
    if text is not None:
        (tmp_path / "results.json").write_text(text)
    with pytest.raises(InputError, match=rf"results\.json.*{location}"):
        read_detections(tmp_path / "results.json", make_dataset([]))


@pytest.mark.parametrize("splits", [("valid", "train"), ("tuesday", "monday")])
@pytest.mark.parametrize("has_matching_row", [True, False])
def test_rows_for_same_file_name_in_other_split_are_skipped(tmp_path, splits, has_matching_row):
    for seed, (split, stem) in enumerate((s, stem) for s in splits for stem in ("0001", "0002")):
        write_file(
            tmp_path / split / f"{stem}.png", encode_image(make_noise_image(40, 60, seed), "PNG")
        )
        write_file(
            tmp_path / split / f"{stem}.xml", f"<annotation>{make_object_xml()}</annotation>"
        )
    images = [(splits[0], "0002"), (splits[1], "0001"), *[(splits[0], "0001")] * has_matching_row]
    entries = [
        ENTRY | {"image": str(tmp_path / split / f"{stem}.png"), "score": score}
        for score, (split, stem) in enumerate(images)
    ]
    path = write_file(tmp_path / "results.json", json.dumps(entries))
    detection_file = read_detection_file(path, open_dataset(tmp_path, splits[0], images=False))
    scores = [detections.scores.tolist() for detections in detection_file.detections]
    assert scores == [[2] * has_matching_row, [0]]
    assert detection_file.skipped_count == 1


def test_skipped_rows_and_score_threshold_are_logged_as_warnings(tmp_path, caplog):
    entries = [ENTRY | {"threshold": 0.25}, ENTRY | {"image": "7.jpg"}, ENTRY | {"label": "yak"}]
    path = write_file(tmp_path / "results.json", json.dumps(entries))
    (detections,) = read_detections(path, make_dataset([]))
    assert len(detections.scores) == 1
    assert [record.levelname for record in caplog.records] == ["WARNING"] * 3
    assert "'yak'" in caplog.text and "0.25" in caplog.text
