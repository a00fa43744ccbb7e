"""The contract of ``DataFormat``, for all built-in formats and for a custom one."""

import csv
import json
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pycocotools.mask
import pytest
import scipy.io

from benchmarks.label_writers import LABEL_WRITERS
from rcnn_jax import InputError
from rcnn_jax.data import (
    AnnotationFormat,
    DataError,
    DataFormat,
    FormatMatch,
    ImageAnnotation,
    LabelledObject,
    MatchStrength,
    list_splits,
    open_dataset,
    open_unlabelled,
    scenes,
)
from rcnn_jax.data.formats.builtin import BUILTIN_FORMATS
from rcnn_jax.data.formats.detection import resolve_source
from rcnn_jax.data.sources import list_covering_splits
from rcnn_jax.stages import open_for_training
from tests.data.exports import write_split
from tests.data.helpers import get_boxes, get_ids, get_kinds
from tests.data.writers import encode_image, make_noise_image, make_object_xml, write_file

# File stems and the seeds of their pixels. The training image "leaked" copies a test image.
SPLITS = {
    "train": {"a": 0, "b": 1, "c": 2, "leaked": 6},
    "val": {"d": 3, "e": 4, "f": 5},
    "test": {"g": 6, "h": 7},
}
BOX = [10, 5, 30, 20]


class CsvFormat(AnnotationFormat):
    """One ``SPLIT.csv`` per split, with the rows ``image,class,x1,y1,x2,y2``."""

    def list_splits(self, path):
        return sorted(file.stem for file in path.glob("*.csv"))

    def read_annotations(self, path, split):
        label_file = path / f"{split}.csv"
        with label_file.open(newline="") as file:
            for image, class_name, *box in csv.reader(file):
                objects = [LabelledObject(class_name, [*map(float, box)])] if class_name else []
                yield ImageAnnotation(path / image, objects, label_file=label_file)


class ListFormat(AnnotationFormat):
    """Yields the annotations that it is constructed with, and has no splits."""

    def __init__(self, *annotations):
        self.annotations = annotations

    def read_annotations(self, path, split):
        assert split is None
        return self.annotations


open_csv = partial(open_dataset, data_format=CsvFormat())


def write_image(path, seed=0):
    return write_file(path, encode_image(make_noise_image(40, 60, seed), "PNG"))


def write_csv(root, splits):
    for split, images in splits.items():
        for stem, seed in images.items():
            write_image(root / f"images/{stem}.png", seed)
        rows = (f"images/{stem}.png,cat,10,5,30,20\n" for stem in images)
        write_file(root / f"{split}.csv", "".join(rows))
    return root


def write_ilsvrc(root):
    data_directory = root / "ILSVRC2013_devkit/data"
    stems = {"val": [*"abcdef"], "test": [*"gh"], "train": ["n1/n1_0"]}
    for subset_index, (subset, names) in enumerate(stems.items()):
        for index, name in enumerate(names):
            write_image(root / f"ILSVRC2013_DET_{subset}/{name}.JPEG", 10 * subset_index + index)
            xml = f"<annotation>{make_object_xml('n1')}</annotation>"
            write_file(root / f"ILSVRC2013_DET_bbox_{subset}/{name}.xml", xml)
        list_name = "train_pos_1" if subset == "train" else subset
        write_file(data_directory / f"det_lists/{list_name}.txt", "\n".join(names))
    write_file(data_directory / "ILSVRC2013_det_validation_blacklist.txt", "")
    synsets = np.array([("n1", "cat")], [("WNID", object), ("name", object)])
    scipy.io.savemat(data_directory / "meta_det.mat", {"synsets": synsets})


class Example(NamedTuple):
    source: str | Path
    options: dict
    protocol: str

    @property
    def format_options(self):
        return {"data_format": self.options.get("data_format")}

    def open_split(self, split, **options):
        return open_dataset(self.source, split, **self.options, **options)


def make_example(name, request):
    root = request.getfixturevalue("tmp_path")
    if name == "demo":
        request.getfixturevalue("monkeypatch").setattr(
            "rcnn_jax.data.formats.demo.scenes", lambda count, seed: scenes(4, seed=seed)
        )
        return Example("demo", {}, "area")
    if name == "tfds":
        request.getfixturevalue("offline_tfds")
        tfds_directory = request.getfixturevalue("prepared_directory") / "tfds"
        return Example("tfds:voc/2007", {"tfds_dir": tfds_directory}, "voc07")
    if name == "ilsvrc":
        write_ilsvrc(root)
        return Example(root, {}, "ilsvrc")
    if name == "custom":
        return Example(write_csv(root, SPLITS), {"data_format": CsvFormat()}, "area")
    if name in LABEL_WRITERS:
        for split, images in SPLITS.items():
            labels = {
                write_image(root / split / f"{stem}.png", seed).name: [BOX]
                for stem, seed in images.items()
            }
            LABEL_WRITERS[name](root / split, labels, (40, 60))
        return Example(root, {}, "area")
    layout = {"voc": "voc lists", "coco": "coco", "yolo": "yolo directories"}[name]
    for split, images in SPLITS.items():
        write_split(root, layout, split, images)
    return Example(root, {}, "coco" if name == "coco" else "area")


# A new row in BUILTIN_FORMATS fails here until make_example can write its data.
@pytest.mark.parametrize("name", [*(row.name for row in BUILTIN_FORMATS), "custom"])
def test_format_contract(name, request):
    example = make_example(name, request)
    assert resolve_source(example.source, **example.format_options).data_format.name == name
    splits = list_splits(example.source, **example.format_options)
    assert {"val", "test"} <= set(splits)
    datasets = {split: example.open_split(split) for split in splits}
    for dataset in datasets.values():
        assert (dataset.protocol, dataset.classes) == (example.protocol, datasets["val"].classes)
        assert get_ids(dataset) == sorted(set(get_ids(dataset))) != []
        for record in dataset.records:
            pixels, (boxes, labels, _, valid) = record.load(), record.truth
            assert (pixels.shape, pixels.dtype) == ((record.height, record.width, 3), np.uint8)
            assert [field.dtype for field in record.truth] == [np.float32, np.int32, bool, bool]
            assert (boxes >= 0).all() and (boxes[:, 2:] <= [record.width, record.height]).all()
            assert (boxes[:, :2] < boxes[:, 2:]).all() and valid.all()
            assert set(labels) <= set(range(len(dataset.classes))) and record.digest

    val = datasets["val"]
    assert get_ids(example.open_split("val[1:3]")) == get_ids(val)[1:3]
    assert get_boxes(example.open_split("val", images=False)) == get_boxes(val) != []
    reordered = example.open_split("val", classes=["other", *val.classes])
    for record, original in zip(reordered.records, val.records, strict=True):
        np.testing.assert_array_equal(record.truth.labels, original.truth.labels + 1)
    unlabelled = open_unlabelled(example.source, "test[:1]", val.classes, **example.options)
    assert get_ids(unlabelled) == get_ids(datasets["test"])[:1]
    for split, options in [("absent", {}), ("val[99:]", {}), ("val", {"classes": ["other"]})]:
        with pytest.raises(InputError):
            example.open_split(split, **options)

    def get_digests(*datasets):
        return {record.digest for dataset in datasets for record in dataset.records}

    covering_splits = list_covering_splits(example.source, **example.format_options)
    assert get_digests(val) <= get_digests(*map(example.open_split, covering_splits))
    training_split = "val1" if name == "ilsvrc" else None  # as R-CNN trains on it
    train, held_out = open_for_training(
        example.source, training_split, training_split and "val2", **example.options
    )
    assert train.records and held_out.records and train.classes == held_out.classes
    assert not get_digests(train) & get_digests(held_out, datasets["test"])


def test_builtin_format_names_are_distinct():
    assert len({row.name for row in BUILTIN_FORMATS}) == len(BUILTIN_FORMATS)


def test_custom_format_gives_same_records_and_problems_as_coco(tmp_path):
    boxes = [BOX, BOX, [5, 5, 5, 9], [70, 5, 80, 9], [50, 30, 70, 50]]
    write_image(tmp_path / "a.png")
    write_file(
        tmp_path / "train.csv", "".join("a.png,cat,{},{},{},{}\n".format(*box) for box in boxes)
    )
    content = {
        "images": [{"id": 1, "file_name": "a.png", "height": 40, "width": 60}],
        "categories": [{"id": 1, "name": "cat"}],
        "annotations": [
            {"image_id": 1, "category_id": 1, "bbox": [x1, y1, x2 - x1, y2 - y1]}
            for x1, y1, x2, y2 in boxes
        ],
    }
    expected = open_dataset(write_file(tmp_path / "coco.json", json.dumps(content)))
    dataset = open_csv(tmp_path, "train")
    assert get_boxes(dataset) == get_boxes(expected) == [BOX, [50, 30, 60, 40]]
    assert get_kinds(dataset) == get_kinds(expected)
    assert get_kinds(dataset) == ["box_duplicate", "box_empty", "box_outside", "box_clipped"]
    assert {problem.file for problem in dataset.problem_records} == {str(tmp_path / "train.csv")}
    assert dataset.records[0].digest == expected.records[0].digest


def test_custom_format_excludes_copies_of_evaluation_images_from_training(tmp_path):
    write_csv(tmp_path, SPLITS)
    write_image(tmp_path / "holdout/unlabelled.png", SPLITS["train"]["c"])
    train, held_out = open_for_training(tmp_path, data_format=CsvFormat())
    assert (get_ids(train), get_ids(held_out)) == (["a", "b"], ["d", "e", "f"])


def test_custom_format_without_splits_holds_out_images(tmp_path):
    paths = [write_image(tmp_path / f"{seed}.png", seed) for seed in range(10)]
    data_format = ListFormat(*(ImageAnnotation(p, [LabelledObject("cat", BOX)]) for p in paths))
    assert list_splits(tmp_path, data_format=data_format) == ()
    train, held_out = open_for_training(tmp_path, data_format=data_format)
    assert (len(train.records), len(held_out.records)) == (8, 2)


def test_custom_format_without_split_reads_each_image_once(tmp_path):
    write_csv(tmp_path, {"train": {"a": 0}, "trainval": {"a": 0, "b": 1}})
    dataset = open_csv(tmp_path)
    assert (get_ids(dataset), get_boxes(dataset), dataset.problems) == (["a", "b"], [BOX] * 2, ())


def test_custom_format_takes_classes_from_all_readable_splits(tmp_path):
    write_csv(tmp_path, SPLITS)
    write_file(tmp_path / "val.csv", "images/d.png, ant ,1,1,9,9\nimages/e.png,\n")
    write_file(tmp_path / "test.csv", "images/g.png,dog,one,1,9,9\n")
    assert open_csv(tmp_path, "train").classes == ("ant", "cat")
    assert [len(record.truth.boxes) for record in open_csv(tmp_path, "valid").records] == [1, 0]
    with pytest.raises(InputError, match=r"'test'.*'one'"):
        open_csv(tmp_path, "test")


def test_custom_format_reports_or_skips_all_unreadable_images(tmp_path):
    write_csv(tmp_path, SPLITS)
    (tmp_path / "images/a.png").unlink()
    write_file(tmp_path / "images/b.png", b"")
    with pytest.raises(DataError, match=r"(?s)a\.png.*b\.png") as raised:
        open_csv(tmp_path, "train")
    assert [problem.kind for problem in raised.value.problems] == ["unusable_file"] * 2
    dataset = open_csv(tmp_path, "train", skip_unreadable=True)
    assert (get_ids(dataset), get_kinds(dataset)) == (["c", "leaked"], ["image_skipped"] * 2)


def test_custom_format_finds_images_in_image_folder(tmp_path):
    write_csv(tmp_path / "labels", SPLITS)
    directory = (tmp_path / "labels/images").rename(tmp_path / "moved")
    dataset = open_csv(tmp_path / "labels", "test", image_folder=directory)
    assert [record.path for record in dataset.records] == [directory / "g.png", directory / "h.png"]


def test_custom_format_reads_masks_flags_and_stated_sizes(tmp_path):
    polygon = [10, 5, 30, 5, 30, 20, 10, 20]
    objects = [LabelledObject("cat", BOX, mask=[polygon]), LabelledObject("cat", BOX, True)]
    annotation = ImageAnnotation(write_image(tmp_path / "a.png"), objects, size=(4, 6))
    dataset = open_dataset(tmp_path, data_format=ListFormat(annotation))
    (record,) = dataset.records
    assert pycocotools.mask.area(record.masks()).tolist() == [300, 300]
    assert record.truth.difficult.tolist() == [False, True]
    assert get_kinds(dataset) == ["size_mismatch", "mask_missing"]


@pytest.mark.parametrize(
    ("labelled", "named"),
    [
        (LabelledObject("cat", [1, 2, 3]), r"a\.png: object 1.*box"),
        (LabelledObject("cat", [1, 2, 3, np.nan]), r"a\.png: object 1.*box"),
        (LabelledObject(" ", BOX, location="line 4"), r"a\.png: line 4.*class_name"),
        (LabelledObject("c\0a\0t", BOX), r"a\.png: object 1"),
        (LabelledObject("cat", BOX, mask=np.ones((40, 60))), r"a\.png: object 1.*mask"),
        (LabelledObject("cat", BOX, mask={"size": [4, 5], "counts": [20]}), r"a\.png.*5 x 4"),
        (LabelledObject("cat", [0.1, 0.1, 0.5, 0.5]), "normalized"),
        (LabelledObject("cat", (1, 1, 9, 9), difficult="0"), "difficult"),
        (LabelledObject("cat", (1, 1, 9, 9), mask=[[1, 1], [9, 1], [9, 9]]), "mask"),
    ],
)
def test_custom_format_rejects_invalid_object(tmp_path, labelled, named):
    root = tmp_path / "normalized"
    annotation = ImageAnnotation(write_image(root / "a.png"), [labelled])
    with pytest.raises(InputError, match=named):
        open_dataset(root, data_format=ListFormat(annotation))


def test_custom_format_rejects_empty_split_and_missing_source(tmp_path):
    write_file(tmp_path / "train.csv", "")
    with pytest.raises(InputError, match="'train'"):
        open_csv(tmp_path, "train")
    with pytest.raises(InputError, match="absent"):
        open_csv(tmp_path / "absent")


def test_data_format_must_be_an_instance(tmp_path):
    with pytest.raises(TypeError, match="data_format"):
        open_dataset(tmp_path, data_format=CsvFormat)


def test_custom_format_may_produce_records_without_files():
    class GeneratedFormat(DataFormat):
        is_local = False

        def list_splits(self, path):
            return ["train", "val"]

        def read_split(self, path, split, options):
            return scenes({"train": 5, "val": 2}[split], seed=int(path.name))

    train, held_out = open_for_training("7", data_format=GeneratedFormat())
    assert (get_ids(train)[0], len(train.records), len(held_out.records)) == ("7-000002", 3, 2)


def test_one_table_row_makes_a_format_detectable(tmp_path, monkeypatch):
    class DetectedCsvFormat(CsvFormat):
        name = "csv"

        def match(self, files):
            paths = files.get_paths(".csv")
            return FormatMatch(MatchStrength.LABELS, paths[0]) if paths else None

    write_csv(tmp_path, SPLITS)
    with pytest.raises(InputError):
        list_splits(tmp_path)
    formats = (*BUILTIN_FORMATS, DetectedCsvFormat())
    monkeypatch.setattr("rcnn_jax.data.formats.detection.BUILTIN_FORMATS", formats)
    assert get_ids(open_dataset(tmp_path, "test")) == ["g", "h"]
    write_file(tmp_path / "images/a.xml", "<annotation/>")
    with pytest.raises(InputError, match=r"voc:.*csv:"):
        open_dataset(tmp_path, "test")
    assert get_ids(open_dataset(f"csv:{tmp_path}", "test")) == ["g", "h"]
