"""The directories that labelling tools export, as VOC, COCO and YOLO."""

import numpy as np
import pytest

from rcnn_jax.data import MAX_OBJECTS, list_splits, open_dataset
from rcnn_jax.errors import InputError
from tests.data.exports import EXPORTS, JPEG_BYTES, VOC_XML, YOLO_TEXT, write_export
from tests.data.helpers import get_kinds
from tests.data.writers import write_coco, write_file


@pytest.mark.parametrize("name", EXPORTS)
def test_export_opens_without_options(tmp_path, name):
    root = write_export(tmp_path / "mes données [1]", name)
    splits = list_splits(root)
    assert " ".join(splits) == EXPORTS[name][0]
    for split in splits or [None]:
        dataset = open_dataset(root, split)
        (record,) = dataset.records
        assert (record.id, dataset.classes[record.truth.labels[0]]) == ("a", "cat")
        assert record.truth.boxes.tolist() == [[10, 5, 30, 20]]
    if "COCO" not in name:
        assert len(open_dataset(root).records) == max(len(splits), 1)
    with pytest.raises(InputError, match=f"'other'.*: {', '.join(splits) or 'none'}$"):
        open_dataset(root, "other")


def test_non_local_sources_list_splits():
    assert list_splits("demo") == ("train", "val", "test")
    assert {"train", "val", "trainval", "test"} <= set(list_splits("tfds:voc/2007"))


def test_yolo_opens_from_config_parent_or_split_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(write_export(tmp_path / "pets", "Roboflow YOLO"))
    for source, split in [("data.yaml", "valid"), ("..", "val"), ("valid", None)]:
        assert [record.id for record in open_dataset(source, split).records] == ["a"]


def test_yolo_export_without_images_needs_image_folder(tmp_path):
    root = write_export(tmp_path / "task", "CVAT YOLO")
    (root / "obj_train_data/a.jpg").unlink()
    with pytest.raises(InputError, match=r"train\.txt: .*--images"):
        open_dataset(root, "train")
    directory = write_file(tmp_path / "far/a.jpg", JPEG_BYTES).parent
    assert len(open_dataset(root, "train", image_folder=directory).records[0].truth.boxes) == 1


def test_voc_classes_are_union_of_all_splits(tmp_path):
    write_file(
        write_export(tmp_path, "Roboflow VOC") / "valid/a.xml", VOC_XML.replace("cat", "ant")
    )
    write_file(tmp_path / "test/a.xml", "corrupt")
    assert open_dataset(tmp_path, "train").classes == ("ant", "cat")


def test_cvat_brush_masks_are_not_crowds(tmp_path):
    mask = {"segmentation": {"size": [40, 60], "counts": [400, 800, 1200]}, "iscrowd": 1}
    dataset = open_dataset(write_coco(tmp_path, mask, mask | {"attributes": {"occluded": False}}))
    assert dataset.records[0].truth.difficult.tolist() == [True, False]
    assert get_kinds(dataset)[0] == "crowds_painted"


def test_two_formats_in_one_directory_require_prefix(tmp_path):
    write_file(write_export(tmp_path, "labelImg VOC") / "a.txt", YOLO_TEXT + "0 0.5 0.5 0.1 0.1\n")
    with pytest.raises(InputError, match=r"a\.xml.*a\.txt.*voc:.*yolo:"):
        open_dataset(tmp_path)
    for prefix, count in [("voc", 1), ("yolo", 2)]:
        assert len(open_dataset(f"{prefix}:{tmp_path}").records[0].truth.boxes) == count


@pytest.mark.parametrize("format", ["coco", "yolo"])
def test_3000_small_objects_in_wide_image_are_kept(tmp_path, write_boxes, format):
    boxes = np.array([(x, y, x + 25, y + 25) for x in range(0, 5000, 50) for y in range(30)])
    write_boxes(format, boxes, height=100, width=5000)
    np.testing.assert_array_equal(open_dataset(tmp_path).records[0].truth.boxes, boxes)


@pytest.mark.parametrize("format", ["voc", "coco", "yolo"])
def test_too_many_objects_are_rejected(tmp_path, write_boxes, format):
    write_boxes(format, np.tile([0, 0, 2, 2], (MAX_OBJECTS + 1, 1)), height=4, width=4)
    with pytest.raises(InputError, match=r"10,001.*10,000"):
        open_dataset(tmp_path)


def test_excessive_polygon_perimeter_is_rejected(tmp_path):
    with pytest.raises(InputError, match=r"annotation 0 .*10,000,000"):
        open_dataset(write_coco(tmp_path, {"segmentation": [[0, 0, 10**6, 9] * 10]}))
