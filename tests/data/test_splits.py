"""Split roles, image identity, and the exclusion of evaluation images from training."""

import json
import shutil

import numpy as np
import pytest

from rcnn_jax import InputError
from rcnn_jax.cli import main
from rcnn_jax.data import list_splits, open_dataset
from rcnn_jax.data.identity import ImageSet
from rcnn_jax.data.split_roles import get_split_role
from rcnn_jax.data.splits import exclude_test_images, select_training_images
from rcnn_jax.data.tiles import make_tiled_dataset
from tests.data.exports import YOLO_ROW, write_split
from tests.data.writers import make_noise_image, write_file

NAMES_BY_ROLE = {
    "train": [
        "train",
        "Train",
        "training",
        "custom_train",
        "TRAIN-2024",
        "myTrainSet",
        "train_without_val",
    ],
    "validation": ["val", "valid", "Validation", "custom_val", "dev", "val2017"],
    "test": ["test", "Test", "testing", "custom_test", "my_test", "holdout", "test-dev"],
    None: ["bus", "latest", "valves", "contest", "trains", "default", "2024"],
}


def select_images(root, split=None):
    return select_training_images(root, split, None, lambda message: None)


def list_pixels(dataset):
    return sorted(record.load().tobytes() for record in dataset.records)


@pytest.mark.parametrize("role", NAMES_BY_ROLE)
def test_role_is_inferred_from_word_in_name(role):
    assert {get_split_role(name) for name in NAMES_BY_ROLE[role]} == {role}


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(
    "layout",
    [
        "voc directories",
        "voc subdirectories",
        "voc lists",
        "coco",
        "yolo directories",
        "yolo lists",
    ],
)
def test_no_evaluation_image_or_copy_is_trained_on(tmp_path, layout, seed):
    rng = np.random.default_rng([seed, len(layout)])
    names = {role: str(rng.choice(NAMES_BY_ROLE[role])) for role in ("train", "validation", "test")}
    unique_images = {f"{index:04}": index for index in range(4)}  # Splits reuse file names.
    copies = {"renamed": 100, "0009": 200, "shelf_jpg.rf.0a1b": 10, "aisle_aug2": 11}
    validation = {"0000": 100, "0001": 101, "shelf_jpg.rf.ffee": 102}
    write_split(tmp_path, layout, names["train"], unique_images | copies)
    write_split(tmp_path, layout, names["validation"], validation)
    write_split(tmp_path, layout, names["test"], {"0000": 200, "aisle": 201})
    train, held_out = select_images(tmp_path, names["train"] if rng.random() < 0.5 else None)
    assert list_pixels(train) == sorted(
        make_noise_image(40, 60, n).tobytes() for n in unique_images.values()
    )
    if names["validation"] != "val2017":
        assert list_pixels(held_out) == sorted(
            make_noise_image(40, 60, n).tobytes() for n in range(100, 103)
        )


@pytest.mark.parametrize("split", [None, "all"])
@pytest.mark.parametrize("layout", ["voc directories", "yolo directories"])
def test_nested_directories_keep_their_roles(tmp_path, layout, split):
    write_split(tmp_path, layout, "export/train", {"a": 0, "copy": 2})
    write_split(tmp_path, layout, "export/valid", {"b": 1})
    write_split(tmp_path, layout, "export/Test", {"c": 2})
    assert list_pixels(select_images(tmp_path, split)[0]) == [make_noise_image(40, 60, 0).tobytes()]


@pytest.mark.parametrize("defect", ["no labels", "unknown class"])
def test_copies_of_test_images_are_excluded_without_their_labels(tmp_path, defect):
    write_split(tmp_path, "yolo directories", "train", {"a": 0, "copy": 1})
    write_split(tmp_path, "yolo directories", "test", {"b": 1})
    write_file(tmp_path / "labels/test/b.txt", "7" + YOLO_ROW[1:])
    if defect == "no labels":
        shutil.rmtree(tmp_path / "labels/test")
    assert [record.id for record in select_images(tmp_path)[0].records] == ["a"]


@pytest.mark.parametrize("split", [None, "all", "[:3]"])
def test_list_with_a_stale_id_still_excludes_its_images(tmp_path, split):
    write_split(tmp_path, "voc subdirectories", "photos", {"a": 0, "b": 1, "c": 2})
    write_file(tmp_path / "ImageSets/Main/test.txt", "photos/b\nphotos/deleted\n")
    assert [record.id[-1] for record in select_images(tmp_path, split)[0].records] == ["a", "c"]


def test_coco_file_is_compared_with_sibling_test_file(tmp_path):
    write_split(tmp_path, "coco", "train", {"a": 0, "copy": 1})
    write_split(tmp_path, "coco", "test", {"b": 1})
    train, _ = select_images(tmp_path / "annotations/instances_train.json")
    assert [record.id for record in train.records] == ["a"]


@pytest.mark.parametrize("layout", ["voc directories", "coco", "yolo directories"])
def test_missing_training_split_requires_split_option(tmp_path, layout):
    write_split(tmp_path, layout, "valid", {"a": 0})
    write_split(tmp_path, layout, "test", {"b": 1})
    with pytest.raises(InputError, match="--split"):
        select_images(tmp_path)
    assert [record.id for record in select_images(tmp_path, "valid")[0].records] == ["a"]


def test_test_images_are_excluded_from_validation_and_experiments(tmp_path):
    for name, images in {"train": {"a": 0}, "val": {"b": 1, "c": 2}, "test": {"d": 2}}.items():
        write_split(tmp_path, "coco", name, images)
    assert [record.id for record in select_images(tmp_path)[1].records] == ["b"]
    val, test = (open_dataset(tmp_path, name) for name in ("val", "test"))
    assert [record.id for record in exclude_test_images(val, test, print).records] == ["b"]
    assert exclude_test_images(test, test, print) is test


def test_dates_in_august_are_not_augmented_copies(tmp_path):
    write_split(tmp_path, "coco", "train", {"field-aug-01": 0, "cam_Aug01": 1})
    write_split(tmp_path, "coco", "test", {"field-aug-02": 2, "cam_Aug02": 3})
    assert len(select_images(tmp_path)[0].records) == 2


def test_held_out_sample_keeps_augmented_copies_together(tmp_path):
    images = {f"part{index // 3}_jpg.rf.{index:032x}": index for index in range(30)}
    write_split(tmp_path, "yolo directories", "train", images)
    train, held_out = select_images(tmp_path)
    sources = [
        {record.id.partition("_")[0] for record in dataset.records} for dataset in (train, held_out)
    ]
    assert (len(train.records), len(held_out.records)) == (24, 6) and not set.intersection(*sources)


@pytest.mark.parametrize("names", [("bus", "car", "train"), ("monday", "tuesday")])
def test_splits_without_roles_require_split_option(tmp_path, names):
    for index, name in enumerate(names):
        write_split(tmp_path, "voc directories", name, {"a": index})
    with pytest.raises(InputError, match="--split"):
        select_images(tmp_path)
    assert len(select_images(tmp_path, "all")[0].records) == len(names)
    assert len(select_images(tmp_path, "+".join(names[:2]))[0].records) == 2


def test_validation_split_equal_to_training_split_is_ignored(tmp_path):
    for name in ("train", "val"):
        write_split(tmp_path, "yolo directories", name, {f"{n}": n for n in range(10)})
    train, held_out = select_images(tmp_path)
    assert (len(train.records), len(held_out.records)) == (8, 2)


def test_image_outside_splits_is_skipped_and_reported(tmp_path):
    for index, name in enumerate(("train", "val")):
        write_split(tmp_path, "yolo directories", name, {"a": index})
    shutil.copy(tmp_path / "images/val/a.png", tmp_path / "images/preview.png")
    assert list_splits(tmp_path) == ("train", "val")
    (problem,) = open_dataset(tmp_path, "train").problem_records
    assert (problem.kind, problem.values["example"]) == ("images_outside_splits", "preview.png")


@pytest.mark.parametrize("layout", ["voc lists", "coco", "yolo directories"])
def test_check_reports_an_image_in_two_splits(tmp_path, layout):
    write_split(tmp_path / "data", layout, "train", {"a": 0, "b": 1})
    write_split(tmp_path / "data", layout, "test", {"c": 1, "d": 2})
    main(["check", str(tmp_path / "data"), "--json", str(tmp_path / "check.json")])
    records = json.loads((tmp_path / "check.json").read_text())["problem_records"]
    (overlap,) = (record for record in records if record["kind"] == "splits_overlap")
    assert (overlap["severity"], overlap["values"]["count"]) == ("warning", 1)


def test_image_set_of_tiles_contains_parents_and_no_file_names(tmp_path):
    write_split(tmp_path, "voc directories", "train", {"private": 0})
    dataset = open_dataset(tmp_path)
    stored = ImageSet.from_records(make_tiled_dataset(dataset, 32).records).as_json()
    assert dataset.records[0] in ImageSet.from_json(stored) and "private" not in str(stored)
