"""The guarantees that all subclasses of ``LabelFileFormat`` share."""

import json
import shutil

import numpy as np
import pytest

from benchmarks import readers
from benchmarks.label_writers import LABEL_WRITERS
from rcnn_jax import InputError
from rcnn_jax.data import DataError, list_splits, open_dataset
from rcnn_jax.data.formats.detection import resolve_source
from rcnn_jax.data.splits import find_split_ambiguity
from rcnn_jax.stages import open_for_training
from tests.data.exports import write_split
from tests.data.helpers import get_boxes, get_ids, get_kinds
from tests.data.writers import encode_image, make_coco_content, make_noise_image, write_file

BOX = [10, 5, 30, 20]
CSV_HEADER = "filename,class,xmin,ymin,xmax,ymax\n"

for_each_format = pytest.mark.parametrize("name", LABEL_WRITERS)


def write_image(path, seed=0, **options):
    return write_file(path, encode_image(make_noise_image(40, 60, seed), **options))


def write_labelled_images(directory, name, stems="ab", *, first_seed=0):
    for seed, stem in enumerate(stems, start=first_seed):
        write_image(directory / f"{stem}.jpg", seed)
    LABEL_WRITERS[name](directory, {f"{stem}.jpg": [BOX] for stem in stems}, (40, 60))
    return directory


def write_csv(path, *names, box="10,5,30,20"):
    return write_file(path, CSV_HEADER + "".join(f"{name},cat,{box}\n" for name in names))


@for_each_format
def test_images_in_other_directory(tmp_path, name):
    source = write_labelled_images(tmp_path / "export/set", name, ["a", "é b.c"])
    directory = tmp_path / "photos"
    for path in [*source.glob("*.jpg")]:
        write_file(directory / path.name.replace("é", "e\u0301"), path.read_bytes())
        path.unlink()
    with pytest.raises(InputError, match="--images"):
        open_dataset(source)
    for options in ({"image_folder": directory}, {"images": False}):
        dataset = open_dataset(source, **options)
        assert (get_ids(dataset), get_boxes(dataset)) == (["a", "é b.c"], [BOX] * 2)
        assert dataset.problems == ()


@for_each_format
def test_missing_image_never_gets_same_name_file_of_other_split(tmp_path, name):
    for first_seed, split in ((0, "train"), (9, "val")):
        write_labelled_images(tmp_path / split, name, "abc", first_seed=first_seed)
    (tmp_path / "train/a.jpg").unlink()
    write_file(tmp_path / "train/b.jpg", b"")
    write_image(tmp_path / "train/unlabelled.jpg")
    with pytest.raises(DataError) as raised:
        open_dataset(tmp_path, "train")
    assert len(raised.value.problems) == 2
    dataset = open_dataset(tmp_path, "train", skip_unreadable=True)
    assert get_ids(dataset) == ["c"]
    assert sorted(get_kinds(dataset)) == ["image_skipped"] * 2 + ["images_unannotated"]
    assert open_dataset(tmp_path, "val").problems == ()


@for_each_format
def test_converted_image_is_read(tmp_path, name):
    write_labelled_images(tmp_path, name)
    path = (tmp_path / "a.jpg").rename(tmp_path / "A.JPEG")
    assert open_dataset(tmp_path).records[0].path == path


@for_each_format
@pytest.mark.parametrize(
    ("size", "box", "expected"),
    [((60, 40), [5, 30, 20, 50], [5, 30, 20, 50]), ((40, 60), [30, 5, 50, 20], [20, 30, 35, 50])],
    ids=["upright", "stored"],
)
def test_exif_orientation(tmp_path, name, size, box, expected):
    write_image(tmp_path / "a.jpg", orientation=6)
    LABEL_WRITERS[name](tmp_path, {"a.jpg": [box]}, size)
    dataset = open_dataset(tmp_path)
    assert (get_boxes(dataset), get_kinds(dataset)) == ([expected], ["exif_rotation"])


@for_each_format
def test_corrupt_label_file_fails_only_its_split(tmp_path, name):
    for split in ("train", "val"):
        write_labelled_images(tmp_path / split, name, "a")
    (path,) = (path for path in (tmp_path / "val").rglob("*.*") if path.suffix != ".jpg")
    path.write_bytes(b"\xff corrupt")
    assert get_boxes(open_dataset(tmp_path, "train")) == [BOX]
    for split in ("val", None):
        with pytest.raises(InputError, match=path.name):
            open_dataset(tmp_path, split)


@for_each_format
@pytest.mark.parametrize("layout", ["voc lists", "coco", "yolo directories"])
def test_converted_labels_do_not_change_detected_format(tmp_path, name, layout):
    write_split(tmp_path, layout, "train", {"a": 0})
    (tmp_path / "x").mkdir()
    LABEL_WRITERS[name](tmp_path / "x", {"a.jpg": [BOX]}, (40, 60))
    assert resolve_source(tmp_path).data_format.name == layout.split()[0]


def test_masks_yield_to_other_formats_and_two_formats_need_prefix(tmp_path):
    write_labelled_images(tmp_path, "masks", "a")
    path = write_file(tmp_path / "set.json", json.dumps(make_coco_content({})))
    assert resolve_source(tmp_path).data_format.name == "coco"
    path.unlink()
    write_labelled_images(tmp_path, "labelme", "a")
    assert resolve_source(tmp_path).data_format.name == "labelme"
    write_labelled_images(tmp_path, "tfcsv", "a")
    with pytest.raises(InputError, match=r"labelme:.*tfcsv:"):
        open_dataset(tmp_path)
    assert get_boxes(open_dataset(f"tfcsv:{tmp_path}")) == [BOX]


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        (["train/cats", "train/test tubes", "Validation/cats"], ("Validation", "train")),
        (["labels/train", "labels/val", "labels"], ("default", "train", "val")),
        (["bus", "car", "train"], ("bus", "car", "train")),
        (["set", "set/more"], ()),
        ([f"sequence{index}" for index in range(21)], ()),
    ],
)
def test_splits_come_from_directories(tmp_path, directories, expected):
    for directory in directories:
        write_labelled_images(tmp_path / directory, "labelme", "a")
    assert list_splits(tmp_path) == expected
    assert len(open_dataset(tmp_path).records) == len(directories)


def test_splits_come_from_file_names_and_siblings_are_excluded(tmp_path):
    names = [write_image(tmp_path / f"images/{seed}.jpg", seed).name for seed in range(4)]
    write_csv(tmp_path / "data/raccoon_labels.csv", *names)
    train_file = write_csv(tmp_path / "data/train_labels.csv", *names[:3])
    write_csv(tmp_path / "data/test_labels.csv", *names[2:])
    assert list_splits(tmp_path) == ("raccoon", "test", "train")
    dataset = open_dataset(tmp_path)
    assert (get_boxes(dataset), dataset.problems) == ([BOX] * 4, ())
    for source in (tmp_path, train_file):
        assert get_ids(open_for_training(source)[0]) == ["0", "1"]
    write_csv(train_file, *names[:3], box="1,1,9,9")
    assert get_kinds(open_dataset(tmp_path)) == ["images_relabelled"]


def test_splits_come_from_image_paths_and_cvat_subsets(tmp_path):
    subsets = "Train", "Validation", "default"
    for seed, subset in enumerate(subsets):
        write_image(tmp_path / f"images/{subset}/a.jpg", seed)
    box = '<box label="cat" xtl="10" ytl="5" xbr="30" ybr="20"/>'
    images = "".join(f'<image name="a.jpg" subset="{name}">{box}</image>' for name in subsets)
    write_file(tmp_path / "annotations.xml", f"<annotations>{images}</annotations>")
    write_csv(tmp_path / "all.csv", *(f"/home/test/images/{name}/a.jpg" for name in subsets))
    for source in (f"cvat:{tmp_path}", f"tfcsv:{tmp_path}"):
        assert list_splits(source) == subsets
        train, held_out = open_for_training(source)
        assert [data.records[0].path.parent.name for data in (train, held_out)] == [*subsets[:2]]


@pytest.mark.parametrize("name", ["tfcsv", "cvat", "labelme"])
@pytest.mark.parametrize(
    "counts",
    [
        {"bus": 1, "car": 1, "train": 1},
        {"default": 3, "Train": 2, "Validation": 1},
        {"": 3, "train": 2, "val": 1},
        {"train": 1} | {f"class{index}": 1 for index in range(21)},
    ],
    ids=["classes", "subsets", "top level", "many classes"],
)
def test_images_beside_training_split_require_split_option(tmp_path, name, counts):
    names = [f"{key}/{key}{n}.jpg".lstrip("/") for key in counts for n in range(counts[key])]
    for seed, image_name in enumerate(names):
        path = write_image(tmp_path / image_name, seed)
        if name == "labelme":
            LABEL_WRITERS[name](path.parent, {path.name: [BOX]}, (40, 60))
    if name != "labelme":
        LABEL_WRITERS[name](tmp_path, {key: [BOX] for key in names}, (40, 60))
    with pytest.raises(InputError, match="--split"):
        open_for_training(tmp_path)
    assert [problem.kind for problem in find_split_ambiguity(str(tmp_path))] == ["split_ambiguous"]
    datasets = filter(None, open_for_training(tmp_path, "all"))
    assert sum(len(dataset.records) for dataset in datasets) == len(names)


@pytest.mark.parametrize(
    ("name", "labelled", "expected"),
    [
        ("via", "a", "a"),
        ("via", "ab", "abcd"),
        ("cvat", "a", "a"),
        ("cvat", "ab", "abcd"),
        ("cvat", "", None),
    ],
)
def test_unfinished_images_are_not_background(tmp_path, name, labelled, expected):
    write_labelled_images(tmp_path, name, "abcd")
    labels = {f"{stem}.jpg": [BOX] * (stem in labelled) for stem in "abcd"}
    LABEL_WRITERS[name](tmp_path, labels, (40, 60))
    if expected is None:
        with pytest.raises(InputError, match="none of the 4 images"):
            open_dataset(tmp_path)
        return
    dataset = open_dataset(tmp_path)
    assert (get_ids(dataset), get_kinds(dataset)) == ([*expected], ["images_without_objects"])
    assert dataset.problem_records[0].values["count"] == 4 - len(labelled)


def test_ambiguous_image_names_are_rejected(tmp_path):
    first, second = (write_image(tmp_path / f"{name}/a.jpg") for name in ("day", "night"))
    write_csv(tmp_path / "labels.csv", "a.jpg")
    with pytest.raises(InputError, match=f"{first}.*{second}"):
        open_dataset(tmp_path)
    shutil.rmtree(second.parent)
    write_csv(tmp_path / "labels.csv", "x/a.jpg", "y/a.jpg")
    with pytest.raises(InputError, match=r"x/a\.jpg.*y/a\.jpg"):
        open_dataset(tmp_path)


@pytest.mark.parametrize("name", sorted(LABEL_WRITERS.keys() - {"masks"}))
def test_benchmark_data_is_read_exactly(tmp_path, name):
    labels = readers.write_dataset(tmp_path, name, image_count=3, object_count=4)
    expected = np.concatenate([*labels.values()])
    np.testing.assert_array_equal(get_boxes(open_dataset(tmp_path)), expected)
