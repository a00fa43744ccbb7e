"""The ILSVRC2013 and VOC 2012 challenges, on small datasets in their devkits' layouts."""

import json
import tarfile
from collections import Counter
from itertools import chain, compress

import numpy as np
import onnx
import pytest
import scipy.io

import rcnn_jax
from experiments import ilsvrc13, voc07
from rcnn_jax.data import SCENE_CLASSES, open_dataset, scenes
from rcnn_jax.data.formats.ilsvrc import select_balanced_half
from rcnn_jax.errors import InputError
from rcnn_jax.evaluation import evaluate, read_detections
from tests import tiny
from tests.data.writers import add_image, add_split, encode_image, make_object_xml, write_file
from tests.reference.network_inputs import make_tensor, make_zoo_caffenet

pytestmark = pytest.mark.usefixtures("quick_compilation", "single_device")

RECORDS = scenes(14, seed=3).records
WNIDS = [f"n0{label}" for label in range(5)]
LIST_DIRECTORY = "ILSVRC2013_devkit/data/det_lists"
# The backbone of test_voc07.py, so that both modules share compiled programs.
TINY_OPTIONS = (
    "--pretrain-data demo --pretrain.steps 0 --backbone.width 0.125 "
    "--backbone.mean 128 128 128 --backbone.std 64 64 64 --backbone.dropout 0.1 "
    "--detector.crop.size 67 --detector.crop.context 6 --search.mode single --search.limit 8 "
    "--finetune.batch-size 8 --no-estimate"
)


def make_object_xmls(record, names, origin):
    rows = zip(
        record.truth.boxes + origin - np.array([0, 0, 1, 1]), record.truth.labels, strict=True
    )
    return [make_object_xml(names[label], box) for box, label in rows]


@pytest.fixture
def root(tmp_path):
    def add_record(part, id, record):
        write_file(tmp_path / f"ILSVRC2013_DET_{part}/{id}.JPEG", encode_image(record.load()))
        size = f"<size><width>{record.width}</width><height>{record.height}</height></size>"
        xml = f"<annotation>{size}{''.join(make_object_xmls(record, WNIDS, 0))}</annotation>"
        if part != "test":
            write_file(tmp_path / f"ILSVRC2013_DET_bbox_{part}/{id}.xml", xml)

    for part, records in (("val", RECORDS[:8]), ("test", RECORDS[:2])):
        write_file(
            tmp_path / LIST_DIRECTORY / f"{part}.txt",
            "".join(f"{part}_{n} {n}\n" for n in range(1, len(records) + 1)),
        )
        for number, record in enumerate(records, 1):
            add_record(part, f"{part}_{number}", record)
    for index, record in enumerate(RECORDS[8:]):
        add_record("train", f"n09/n09_{index}", record)
    for label in range(5):
        ids = [
            f"n09_{index}"
            for index, record in enumerate(RECORDS[8:])
            if label in record.truth.labels
        ]
        write_file(tmp_path / LIST_DIRECTORY / f"train_pos_{label + 1}.txt", "\n".join(ids))
    synsets = np.array(
        [*zip(WNIDS, SCENE_CLASSES, strict=True)], [("WNID", object), ("name", object)]
    )
    scipy.io.savemat(tmp_path / "ILSVRC2013_devkit/data/meta_det.mat", {"synsets": synsets})
    write_file(
        tmp_path / "ILSVRC2013_devkit/data/ILSVRC2013_det_validation_blacklist.txt", "2 n01\n"
    )
    return tmp_path


def list_ids(dataset):
    return [record.id for record in dataset.records]


def test_val_has_devkit_classes_zero_based_boxes_and_no_blacklisted_images(root):
    val = open_dataset(root)
    assert (val.classes, val.protocol) == (SCENE_CLASSES, "ilsvrc")
    assert list_ids(val) == [f"val_{number}" for number in (1, 3, 4, 5, 6, 7, 8)]
    np.testing.assert_array_equal(val.records[1].truth.boxes, RECORDS[2].truth.boxes)
    assert sorted(
        list_ids(open_dataset(root, "val1")) + list_ids(open_dataset(root, "val2"))
    ) == list_ids(val)
    write_file(root / LIST_DIRECTORY / "val2.txt", "val_2 2\nval_5 5\n")
    assert list_ids(open_dataset(root, "val2")) == ["val_5"]
    assert list_ids(open_dataset(root, "val1")) == [id for id in list_ids(val) if id != "val_5"]
    write_file(root / LIST_DIRECTORY / "val2.txt", "val_5.JPEG\n")
    with pytest.raises(InputError, match=r"val2\.txt"):
        open_dataset(root, "val1")


def test_numbered_train_split_limits_boxes_per_class(root):
    total_counts = Counter(label for record in RECORDS[8:] for label in record.truth.labels)
    selected_counts = Counter(
        label for record in open_dataset(root, "train2").records for label in record.truth.labels
    )
    assert (
        selected_counts
        == {label: min(count, 2) for label, count in total_counts.items()}
        != total_counts
    )


@pytest.mark.parametrize(
    "name", ["meta_det.mat", "det_lists/val.txt", "ILSVRC2013_det_validation_blacklist.txt"]
)
def test_error_names_corrupt_devkit_file(root, name):
    write_file(root / "ILSVRC2013_devkit/data" / name, "no such\n")
    with pytest.raises(InputError, match=name):
        open_dataset(root)


def test_validation_halves_are_class_balanced():
    rng = np.random.default_rng(0)
    frequencies = 1 / np.arange(1, 41) / (1 / np.arange(1, 41)).sum()
    labels = [rng.choice(40, rng.integers(5), p=frequencies).tolist() for _ in range(2000)]
    is_selected = select_balanced_half(labels)
    first_counts, second_counts = (
        np.bincount([*chain.from_iterable(compress(labels, mask))])
        for mask in (is_selected, np.logical_not(is_selected))
    )
    assert (np.abs(first_counts - second_counts) / (first_counts + second_counts)).max() <= 0.11
    assert abs(is_selected.mean() - 0.5) < 0.02


def test_experiment_trains_and_writes_submission(root):
    options = f"{TINY_OPTIONS} --finetune.steps 2 --extra-positives 2 --mined-images 2"
    ilsvrc13.main([*options.split(), "--data", str(root), "--run-dir", str(root / "run")])
    assert json.loads((root / "run/results.json").read_text())["protocol"] == "ilsvrc"
    rows = np.loadtxt(root / "run/submission.txt")
    assert {f"val_{number:.0f}" for number in rows[:, 0]} == set(
        list_ids(open_dataset(root, "val2"))
    )
    assert set(rows[:, 1]) == {1, 2, 3, 4, 5} and rows[:, 3:].min() == 0
    val2, results = open_dataset(root, "val2"), json.loads((root / "run/results.json").read_text())
    scores = evaluate(val2, read_detections(root / "run/submission.txt", val2))
    assert scores.ap == pytest.approx(results["ap"]["svm_bbox"]) and scores.map > 0


def test_published_detector_imports_last_layer_as_svms(tmp_path):
    onnx.save(make_zoo_caffenet(), tmp_path / "rcnn.onnx")
    model, image = rcnn_jax.load(tmp_path / "rcnn.onnx"), RECORDS[0].load()
    box = [[10, 20, 90, 120]]
    expected = model.features(image, box, "fc7") @ make_tensor(
        "fc8_w_0", (10, 512)
    ).T + make_tensor("fc8_b_0", (10,))
    detections = model(image, box, threshold=-np.inf)
    assert (model.variants, model.classes[-1]) == (["svm"], "class 10")
    tiny.assert_close(detections.scores, expected[0, detections.labels])
    with pytest.raises(InputError, match=r"rcnn\.onnx"):
        rcnn_jax.load(tmp_path / "rcnn.onnx", classes=["a", "b"])


def test_voc12_preset_writes_submission_for_unlabelled_test_split(tmp_path):
    for index, record in enumerate(RECORDS[:6]):
        shape, objects = (record.height, record.width), make_object_xmls(record, SCENE_CLASSES, 1)
        xml = add_image(
            tmp_path, str(index), *objects, size=shape, image=encode_image(record.load())
        )
    xml.unlink()
    add_split(tmp_path, "trainval", "0\n1\n2\n3\n4\n")
    add_split(tmp_path, "test", "5\n")
    voc07.main(
        [
            "voc12",
            *TINY_OPTIONS.split(),
            *f"--data {tmp_path} --run-dir {tmp_path / 'run'} --finetune.steps 0".split(),
            "--test-split=test[:1]",
        ]
    )
    with tarfile.open(tmp_path / "run/submission.tar.gz") as archive:
        lines = archive.extractfile("results/VOC2012/Main/comp4_det_test_disc.txt").readlines()
    assert lines and all(line.startswith(b"5 ") for line in lines)
    assert not (tmp_path / "run/results.json").exists()
