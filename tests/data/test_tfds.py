import io
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from operator import attrgetter

import numpy as np
import pytest
from PIL import Image

from rcnn_jax.data import VOC_CLASSES, open_classification_set, open_dataset
from rcnn_jax.errors import InputError
from tests.data.helpers import get_kinds
from tests.data.tfds_archives import IMAGENET_LABELS, make_imagenet_image

pytestmark = pytest.mark.usefixtures("offline_tfds")


@pytest.mark.parametrize(
    ("year", "split", "count"),
    [
        (2007, "train", 6),
        (2007, "val", 3),
        (2007, "trainval", 9),
        (2007, "test", 3),
        (2007, None, 12),
        (2012, "trainval", 9),
    ],
)
def test_tfds_and_directory_give_identical_records(prepared_directory, year, split, count):
    from_tfds = open_dataset(f"tfds:voc/{year}", split, tfds_dir=prepared_directory / "tfds")
    from_directory = open_dataset(prepared_directory / "VOCdevkit" / f"VOC{year}", split)
    assert from_tfds.classes == from_directory.classes == VOC_CLASSES
    assert from_tfds.protocol == from_directory.protocol == {2007: "voc07", 2012: "area"}[year]
    assert len(from_tfds.records) == count
    get_header = attrgetter("id", "height", "width", "digest")
    with ThreadPoolExecutor(4) as pool:
        pixels = list(pool.map(lambda record: record.load(), from_tfds.records))
    for actual, expected, image in zip(
        from_tfds.records, from_directory.records, pixels, strict=True
    ):
        assert get_header(actual) == get_header(expected)
        np.testing.assert_array_equal(image, expected.load())
        for field, expected_field in zip(actual.truth, expected.truth, strict=True):
            np.testing.assert_array_equal(field, expected_field, strict=True)


def test_2012_test_split_reports_no_objects(prepared_directory):
    dataset = open_dataset("tfds:voc/2012", "test", tfds_dir=prepared_directory / "tfds")
    assert [record.truth.boxes.shape for record in dataset.records] == [(0, 4)] * 3
    assert get_kinds(dataset)[0] == "classes_without_objects"


def test_imagenet_pairs_each_image_with_its_label(prepared_directory):
    imagenet = open_classification_set("tfds:imagenet2012", tfds_dir=prepared_directory / "tfds")
    assert (imagenet.size, len(imagenet.classes)) == (6, 1000)
    examples = [imagenet.load(index) for index in np.arange(6)]
    assert sorted(label for _, label in examples) == [0, 0, 1, 1, 999, 999]
    for image, label in examples:
        assert IMAGENET_LABELS[imagenet.classes[label]] == label
        expected = Image.open(io.BytesIO(make_imagenet_image(label, image.shape[1] - 40)))
        np.testing.assert_array_equal(image, expected)


def test_missing_tar_raises_without_download(tmp_path):
    (tmp_path / "VOCtrainval_06-Nov-2007.tar").touch()
    with pytest.raises(InputError, match=r"VOCtest_06-Nov-2007\.tar"):
        open_dataset("tfds:voc/2007", tfds_dir=tmp_path, archives=tmp_path)
    with pytest.raises(InputError, match=r"manual: .*ILSVRC2012_img_train\.tar"):
        open_classification_set("tfds:imagenet2012", tfds_dir=tmp_path)


def test_preparing_without_tensorflow_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setattr("rcnn_jax.data.formats.tfds.builders.find_spec", lambda name: None)
    for name in ("VOCtrainval_06-Nov-2007.tar", "VOCtest_06-Nov-2007.tar"):
        (tmp_path / name).touch()
    with pytest.raises(InputError, match=r"\.\[prepare\]"):
        open_dataset("tfds:voc/2007", tfds_dir=tmp_path, archives=tmp_path)


def test_tfrecord_data_is_rejected(prepared_directory, tmp_path):
    shutil.copytree(prepared_directory / "tfds" / "voc", tmp_path / "voc")
    (info,) = tmp_path.glob("voc/2007/*/dataset_info.json")
    info.write_text(json.dumps(json.loads(info.read_text()) | {"fileFormat": "tfrecord"}))
    with pytest.raises(InputError, match=r"voc/2007.*ArrayRecord"):
        open_dataset("tfds:voc/2007", tfds_dir=tmp_path)


def test_corrupt_shard_error_names_directory(prepared_directory, tmp_path):
    shutil.copytree(prepared_directory / "tfds" / "voc", tmp_path / "voc")
    (shard,) = tmp_path.glob("voc/2007/*/voc-test.array_record*")
    shard.write_bytes(shard.read_bytes()[:1000])
    with pytest.raises(InputError, match=r"voc/2007/[\d.]+: "):
        open_dataset("tfds:voc/2007", "test", tfds_dir=tmp_path)


def test_unknown_name_or_split_error_lists_valid_ones(tmp_path):
    with pytest.raises(InputError, match=r"tfds:voc/2007.*tfds:voc/2012"):
        open_dataset("tfds:voc", tfds_dir=tmp_path)
    with pytest.raises(InputError, match="trainval"):
        open_dataset("tfds:voc/2007", "training", tfds_dir=tmp_path)
    with pytest.raises(InputError, match="tfds:imagenet2012"):
        open_classification_set("tfds:mnist", tfds_dir=tmp_path)
