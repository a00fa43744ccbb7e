"""Irregular files that labelling tools, cameras and users produce."""

import io
import json

import cv2
import numpy as np
import pytest
from PIL import Image

from rcnn_jax import InputError
from rcnn_jax.data import list_splits, open_dataset, read_image
from rcnn_jax.data.problems import DataError
from tests.data.helpers import get_boxes, get_kinds
from tests.data.writers import (
    add_image,
    add_split,
    encode_image,
    make_noise_image,
    make_object_xml,
    write_coco,
    write_file,
)

ROW = "0 0.25 0.5 0.3 0.25\n"
ROW_BOX = [6, 15, 24, 25]


def write_yolo(root, directory="", rows=ROW):
    write_file(root / "images" / directory / "a.jpg", encode_image(make_noise_image(40, 60)))
    write_file(root / "labels" / directory / "a.txt", rows)


@pytest.mark.parametrize("degrees", [0, 30, 90, 180, 315])
def test_cvat_rotated_box_becomes_enclosing_box(tmp_path, degrees):
    corners = cv2.boxPoints(((30, 20), (20, 10), degrees))
    expected = [[*corners.min(axis=0), *corners.max(axis=0)]]
    entry = {"bbox": [20, 15, 20, 10], "segmentation": [], "attributes": {"rotation": degrees}}
    attribute = f"<attribute><name>rotation</name><value>{degrees}.0</value></attribute>"
    xml = make_object_xml(box=(21, 16, 40, 25), extra=f"<attributes>{attribute}</attributes>")
    add_image(tmp_path / "voc", "a", xml)
    for source in (write_coco(tmp_path / "coco", entry), tmp_path / "voc"):
        np.testing.assert_allclose(get_boxes(open_dataset(source)), expected, atol=2e-3)


def test_label_studio_boxes_are_upright_despite_stored_size(tmp_path):
    path = write_coco(tmp_path, {"segmentation": []}, info={"contributor": "Label Studio"})
    write_file(tmp_path / "a.jpg", encode_image(make_noise_image(40, 60), orientation=6))
    assert get_boxes(open_dataset(path)) == [[10, 5, 30, 20]]


def test_label_studio_repeated_image_is_merged(tmp_path):
    images = [{"id": id, "file_name": "a.jpg", "height": 40, "width": 60} for id in (7, 8)]
    later = [{"image_id": 8, "bbox": box} for box in ([11, 5, 20, 15], [40, 5, 9, 9])]
    path = write_coco(tmp_path, {}, *later, images=images, info={"contributor": "Label Studio"})
    dataset = open_dataset(path)
    assert len(dataset.records) == 1 and get_boxes(dataset) == [[10, 5, 30, 20], [40, 5, 49, 14]]
    assert "images_merged" in get_kinds(dataset)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("is_colour", [False, True])
@pytest.mark.parametrize("bit_depth", [8, 10, 12, 16])
def test_16_bit_file_of_any_depth_reads_as_its_8_bit_copy(tmp_path, suffix, is_colour, bit_depth):
    expected = (
        make_noise_image(20, 30)
        if is_colour
        else make_noise_image(20, 30)[..., :1].repeat(3, axis=2)
    )
    values = expected.astype(np.uint16) << (bit_depth - 8)
    cv2.imwrite(tmp_path / f"a{suffix}", values[..., ::-1] if is_colour else values[..., 0])
    np.testing.assert_array_equal(read_image(tmp_path / f"a{suffix}"), expected)


def test_hot_pixel_does_not_darken_a_12_bit_image(tmp_path):
    expected = make_noise_image(40, 60)
    values = expected[..., 0].astype(np.uint16) << 4
    values[0, 0] = 65535
    cv2.imwrite(tmp_path / "frame.png", values)
    np.testing.assert_array_equal(read_image(tmp_path / "frame.png")[1:, :, 0], expected[1:, :, 0])


def test_narrow_16_bit_range_is_stretched(tmp_path):
    cv2.imwrite(tmp_path / "thermal.png", np.uint16([[30_000, 30_100, 30_500]]))
    assert read_image(tmp_path / "thermal.png")[0, :, 0].tolist() == [0, 51, 255]


def test_truncated_jpeg_and_corrupt_exif_are_read_and_reported(tmp_path):
    content = encode_image(make_noise_image(40, 60))
    buffer = io.BytesIO()
    Image.fromarray(make_noise_image(40, 60)).save(
        buffer, "JPEG", exif=b"Exif\0\0II*\0", dpi=(72, 72)
    )
    add_image(tmp_path, "a", make_object_xml(), image=content[:-2])
    add_image(tmp_path, "b", make_object_xml(), image=buffer.getvalue())
    dataset = open_dataset(tmp_path)
    assert get_kinds(dataset) == ["image_truncated", "exif_damaged"]
    for record in dataset.records:
        np.testing.assert_array_equal(record.load(), Image.open(io.BytesIO(content)))


def test_undecodable_image_is_an_error_unless_skipped(tmp_path):
    add_image(tmp_path, "a", make_object_xml())
    add_image(tmp_path, "b", make_object_xml(), image=encode_image(make_noise_image(40, 60))[:1000])
    with pytest.raises(DataError, match=r"b\.jpg") as raised:
        open_dataset(tmp_path)
    assert [problem.severity for problem in raised.value.problems] == ["error"]
    dataset = open_dataset(tmp_path, skip_unreadable=True)
    assert len(dataset.records) == 1 and get_kinds(dataset) == ["image_skipped"]


@pytest.mark.parametrize("suffix", ["avif", "gif", "jp2", "ppm"])
def test_other_image_formats_are_read(tmp_path, suffix):
    path = write_coco(tmp_path, {}, images=[{"id": 7, "file_name": f"b.{suffix}"}])
    Image.new("RGB", (60, 40), (200, 100, 0)).save(tmp_path / f"b.{suffix}")
    pixels = open_dataset(path).records[0].load()
    np.testing.assert_allclose(pixels, np.full((40, 60, 3), (200, 100, 0)), atol=3)


def test_duplicate_and_empty_boxes_are_dropped_and_reported(tmp_path):
    write_yolo(tmp_path / "yolo", rows=ROW * 2)
    write_file(tmp_path / "yolo/classes.txt", "cat")
    add_image(tmp_path / "voc", "a", make_object_xml(), make_object_xml())
    coco = write_coco(tmp_path / "coco", {}, {}, {"bbox": [], "segmentation": []})
    for source in (tmp_path / "yolo", tmp_path / "voc", coco):
        dataset = open_dataset(source)
        assert len(get_boxes(dataset)) == 1 and "box_duplicate" in get_kinds(dataset)
    assert "box_empty" in get_kinds(dataset)


@pytest.mark.parametrize(
    ("config", "splits", "classes"),
    [
        ("train: [images/one/a.jpg]\nnames: [cat]", ("train",), ("cat",)),
        ("train: ../gone/train\nval: ../gone/valid\nnames: [cat]", ("one",), ("cat",)),
        ("train: images/one\nnc: 2", ("train",), ("0", "1")),
        (
            "validation: images/one\nminival: images/one\nnames: [cat]",
            ("validation", "minival"),
            ("cat",),
        ),
        ("path: .\nnight: ./images/one/\nauthor: images\nnames: [cat]", ("night",), ("cat",)),
        (None, ("one",), ("0",)),
    ],
)
def test_yolo_config_determines_splits_and_classes(tmp_path, config, splits, classes):
    write_yolo(tmp_path / "a/b/set", "one")
    if config:
        write_file(tmp_path / "a/b/set/data.yaml", config)
    dataset = open_dataset(tmp_path / "a/b/set", splits[0])
    assert (list_splits(tmp_path / "a/b/set"), dataset.classes) == (splits, classes)
    assert get_boxes(dataset) == [ROW_BOX]


def test_visualizations_are_not_background_images(tmp_path):
    write_yolo(tmp_path)
    write_file(tmp_path / "classes.txt", "cat")
    write_file(
        tmp_path / "images/drawn/a.jpg.detections.jpg", encode_image(make_noise_image(40, 60, 1))
    )
    assert [record.id for record in open_dataset(tmp_path).records] == ["a"]


def test_per_class_lists_are_not_splits(tmp_path):
    add_image(tmp_path, "a", make_object_xml())
    for name in ("cat", "train", "cat_val"):  # train is a class here
        add_split(tmp_path, name, "a.jpg 1\n")
    assert list_splits(tmp_path) == ()


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (
            f"<annotation>{make_object_xml(box=(0.1, 0.2, 0.5, 0.9))}</annotation>".encode(),
            "pixels",
        ),
        (f"<annotation>{make_object_xml('狗')}</annotation>".encode("gbk"), "UTF-8"),
        (b'<?xml version="1.0" encoding="GBK"?><annotation/>', "UTF-8"),
        (b"<annotation>" + b"<a>" * 5000 + b"</a>" * 5000 + b"</annotation>", "XML"),
    ],
    ids=["fractions", "GBK", "declared GBK", "nested"],
)
def test_unusable_xml_error_names_file(tmp_path, content, named):
    add_image(tmp_path, "a").write_bytes(content)
    with pytest.raises(InputError, match=rf"a\.xml.*{named}"):
        open_dataset(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "format_name"),
    [
        ("labelTxt/a.txt", "6 8 40 8 40 30 6 30 plane 0\n", "DOTA"),
        ("labelTxt/a.txt", "imagesource:GoogleEarth\ngsd:0.1\n", "DOTA"),
        ("Annotation/a.txt", "# Compatible with PASCAL Annotation Version 1.00\n", "PASCAL 1.0"),
        ("via.json", json.dumps({"project": {"vid_list": ["1"]}}), "VIA 3"),
        ("labels.csv", "image,x1,y1,x2,y2\n", "CSV"),
        ("results.csv", "filename,class,score,xmin,ymin,xmax,ymax\n", "CSV"),
    ],
)
def test_unsupported_format_error_names_format(tmp_path, name, content, format_name):
    write_file(tmp_path / "images/a.jpg", encode_image(make_noise_image(40, 60)))
    path = write_file(tmp_path / name, content)
    for source in (tmp_path, path):
        with pytest.raises(InputError, match=f"{name}: .*{format_name}"):
            open_dataset(source)
