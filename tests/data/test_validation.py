"""The validation of images and boxes, which is the same for VOC, COCO and YOLO."""

import io
import os

import numpy as np
import pytest
from PIL import Image

from rcnn_jax.data import DataError, open_dataset
from rcnn_jax.errors import InputError
from tests.data.exports import JPEG_BYTES, write_export
from tests.data.helpers import get_kinds
from tests.data.writers import encode_image, make_noise_image, write_file

BOX = [10, 5, 30, 20]
# The image path of each export that refers to its image by name, in a list or in the labels.
IMAGE_PATHS = {
    "CVAT VOC": "JPEGImages/a.jpg",
    "CVAT COCO": "images/a.jpg",
    "CVAT YOLO": "obj_train_data/a.jpg",
}

every_format = pytest.mark.parametrize("format", ["voc", "coco", "yolo"])
every_export = pytest.mark.parametrize("name", IMAGE_PATHS)


def read_boxes(root):
    (record,) = open_dataset(root).records
    return record.truth.boxes.tolist()


@every_export
@pytest.mark.parametrize("suffix", [".JPG", ".png"])
def test_image_with_changed_suffix_is_found(tmp_path, name, suffix):
    image = write_export(tmp_path, name) / IMAGE_PATHS[name]
    image.rename(image.with_suffix(suffix))
    for directory in [path for path in tmp_path.rglob("*") if path.is_dir()]:
        for hidden_name in (
            ".DS_Store",
            "._a.jpg",
            "._a.xml",
            "._a.txt",
            "._instances_default.json",
        ):
            write_file(directory / hidden_name, b"\0\5")
    assert read_boxes(tmp_path) == [BOX]


@pytest.mark.parametrize("name", ["CVAT COCO", "CVAT YOLO"])
def test_changed_suffix_is_reported_and_ambiguous_suffix_is_rejected(tmp_path, name):
    image = write_export(tmp_path, name) / IMAGE_PATHS[name]
    image.rename(image.with_suffix(".png"))
    problem = open_dataset(tmp_path).problem_records[0]
    assert (problem.kind, problem.values["found"]) == ("image_name_mismatch", "a.png")
    write_file(image.with_suffix(".bmp"), JPEG_BYTES)
    with pytest.raises(InputError, match="--images"):
        open_dataset(tmp_path)


@every_export
@pytest.mark.parametrize(
    ("mode", "kind"), [("L", "JPEG"), ("CMYK", "JPEG"), ("RGBA", "PNG"), ("I;16", "PNG")]
)
def test_all_colour_modes_are_read(tmp_path, name, mode, kind):
    Image.new(mode, (60, 40)).save(buffer := io.BytesIO(), kind)
    write_file(write_export(tmp_path, name) / IMAGE_PATHS[name], buffer.getvalue())
    (record,) = open_dataset(tmp_path).records
    assert (record.load().shape, record.truth.boxes.tolist()) == ((40, 60, 3), [BOX])


@every_export
def test_boxes_on_upright_image_are_unchanged(tmp_path, name):
    write_file(
        write_export(tmp_path, name) / IMAGE_PATHS[name],
        encode_image(make_noise_image(60, 40), orientation=6),
    )
    assert read_boxes(tmp_path) == [BOX]


@every_export
def test_truncated_image_or_fifo_error_names_file(tmp_path, name):
    image = write_file(write_export(tmp_path, name) / IMAGE_PATHS[name], JPEG_BYTES[:700])
    with pytest.raises(DataError, match=r"a\.jpg: "):
        open_dataset(tmp_path)
    image.unlink()
    os.mkfifo(image)
    with pytest.raises(InputError, match=r"a\.jpg"):
        open_dataset(tmp_path)


@every_format
@pytest.mark.parametrize(("height", "width"), [(100, 1000), (1000, 100), (2, 2)])
def test_full_image_box_is_kept_for_extreme_shapes(tmp_path, write_boxes, format, height, width):
    write_boxes(format, np.array([[0, 0, width, height]]), height=height, width=width)
    assert read_boxes(tmp_path) == [[0, 0, width, height]]


@every_format
def test_invalid_boxes_are_corrected_and_reported(tmp_path, write_boxes, format):
    boxes = np.array([[5, 5, 5, 9], [20, 5, 10, 9], [70, 5, 80, 9], [50, 30, 70, 50]])
    write_boxes(format, boxes, height=40, width=60)
    assert read_boxes(tmp_path) == [[50, 30, 60, 40]]
    dataset = open_dataset(tmp_path)
    kinds = [kind for kind in get_kinds(dataset) if kind.startswith("box_")]
    assert kinds == ["box_empty", "box_empty", "box_outside", "box_clipped"]
    for problem in dataset.problem_records:
        if problem.kind in kinds:
            assert problem.file.startswith(str(tmp_path)) and problem.values["name"] == "cat"


@pytest.mark.parametrize(
    ("name", "path", "content", "named"),
    [
        ("CVAT YOLO", "train.txt", "\n", "train.txt: "),
        ("CVAT YOLO", "obj.names", "cat".encode("utf-16-le"), r"obj.names: .*c\\x00a"),
        (
            "CVAT VOC",
            "ImageSets/Main/train.txt",
            "b/" * 10**5 + "b.jpg",
            "train.txt, line 1: 'b/b/",
        ),
        (
            "CVAT VOC",
            "Annotations/a.xml",
            '<!DOCTYPE annotation [<!ATTLIST a b CDATA "c">]><annotation><a/></annotation>',
            "a.xml: ",
        ),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_file_error_names_file(tmp_path, name, path, content, named):
    write_file(write_export(tmp_path, name) / path, content)
    with pytest.raises(InputError, match=named):
        open_dataset(tmp_path, "train" if path.endswith(".txt") else None)
