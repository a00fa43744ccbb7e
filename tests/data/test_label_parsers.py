"""What is particular to LabelMe, CVAT, VIA, TensorFlow CSV, KITTI, Hugging Face and PNG masks."""

import json

import numpy as np
import pytest

from rcnn_jax import InputError
from rcnn_jax.data import list_splits, open_dataset
from rcnn_jax.data.label_maps import decode_object_masks, write_label_map
from rcnn_jax.stages import open_for_training
from tests.data.helpers import get_boxes, get_ids, get_kinds
from tests.data.shape_files import BITMAP, SHAPE_FILES, encode_base64, make_labelme_json
from tests.data.writers import encode_image, make_noise_image, write_file

BOX = [10, 5, 30, 20]
CSV_HEADER = "filename,width,height,class,xmin,ymin,xmax,ymax\n"
KITTI_ROW = "{} 0.00 0 -1.5 10 5 30 20 1.5 1.6 3.9 1 2 30 -1.5"
VIA_RECTANGLE = {"name": "rect", "x": 10, "y": 5, "width": 20, "height": 15}


@pytest.fixture
def open_text(tmp_path):
    """Write the label file ``name`` beside a 40 x 60 image ``a.jpg``, and open the directory."""

    def open_label_file(name, text):
        write_file(tmp_path / "a.jpg", encode_image(make_noise_image(40, 60)))
        write_file(tmp_path / name, text)
        return open_dataset(tmp_path)

    return open_label_file


def get_class_names(dataset):
    return [dataset.classes[label] for record in dataset.records for label in record.truth.labels]


def make_via_json(*attributes, shape=VIA_RECTANGLE):
    regions = [{"shape_attributes": shape, "region_attributes": item} for item in attributes]
    return json.dumps({"a9": {"filename": "a.jpg", "regions": regions}})


def make_cvat_xml(shape, size='width="60" height="40"'):
    return f'<annotations><image name="a.jpg" {size}>{shape}</image></annotations>'


def make_metadata(objects):
    return json.dumps({"file_name": "a.jpg", "objects": objects})


def make_expected_masks():
    """Test each pixel's centre against the definition of the shape."""
    y, x = np.mgrid[:40, :60] + 0.5
    cosine, sine = np.cos(np.pi / 6), np.sin(np.pi / 6)  # clockwise, since y points down
    along, across = (x - 30) * cosine + (y - 20) * sine, (y - 20) * cosine - (x - 30) * sine
    bitmap = np.pad(BITMAP, ((10, 27), (20, 36))) > 0
    return {
        "box": (abs(x - 20) < 10) & (abs(y - 12.5) < 7.5),
        "triangle": (x > 10) & (y > 5) & ((x - 10) / 40 + (y - 5) / 30 < 1),
        "circle": np.hypot(x - 30, y - 20) < 15,
        "ellipse": np.hypot(along / 20, across / 8) < 1,
        "rotated": (abs(along) < 15) & (abs(across) < 5),
        "bitmap": bitmap,
        "group": bitmap | (abs(x - 5) < 3) & (abs(y - 33) < 3),
    }


@pytest.mark.parametrize("name", SHAPE_FILES)
def test_shapes_give_masks_and_enclosing_boxes(open_text, name):
    dataset, expected_masks = open_text(name, SHAPE_FILES[name]), make_expected_masks()
    (record,), class_names = dataset.records, get_class_names(dataset)
    expected_counts = {"a.json": 5, "annotations.xml": 6}
    assert len(class_names) == len(set(class_names)) == expected_counts.get(name, 4)
    assert "shapes_skipped" in get_kinds(dataset)
    masks = decode_object_masks(record)
    for class_name, box, mask in zip(class_names, record.truth.boxes, masks, strict=True):
        expected = expected_masks[class_name]
        assert (mask != expected).sum() <= 0.04 * expected.sum(), class_name
        rows, columns = np.nonzero(expected)
        extent = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
        np.testing.assert_allclose(box, extent, atol=1, err_msg=class_name)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", make_labelme_json(("cat", "rectangle", [[10, 5], [30, 5], [30, 20], [10, 20]]))),
        ("a.json", make_labelme_json(("cat", "rectangle", [BOX[:2], BOX[2:]])).encode("utf-16")),
        ("via.json", make_via_json({"animal": {"cat": True, "dog": False}})),
        ("via.json", make_via_json({"name": "Tom", "Type": "cat"})),
        ("via.json", make_via_json({"animal": " cat ", "note": ""})),
        (
            "l.csv",
            '\ufeffClass;XMin;YMin;XMax;YMax;Image\r\n\r\n"cat";10;5;30;20.0;a.jpg\r\n;;;\r\n',
        ),
        ("l.csv", "\tfilename\tlabel\tx_min\ty_min\tx_max\ty_max\n0\ta.jpg\tcat\t10\t5\t30\t20"),
        ("l.csv", CSV_HEADER + r"C:\data\a.jpg,60,40,cat,10,5,30,20"),
        ("a.txt", KITTI_ROW.format("cat") + " 0.9\r\n\r\n" + KITTI_ROW.format("DontCare")),
        ("metadata.jsonl", make_metadata({"bbox": [[10, 5, 20, 15]], "categories": ["cat"]})),
        ("metadata.jsonl", make_metadata([{"bbox": [10, 5, 20, 15], "label": "cat"}])),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_spellings_give_same_object(open_text, name, text):
    dataset = open_text(name, text)
    assert (dataset.classes, get_boxes(dataset), get_ids(dataset)) == (("cat",), [BOX], ["a"])
    assert not dataset.has_masks


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", make_labelme_json()),
        ("l.csv", CSV_HEADER + "a.jpg,60,40,,,,,"),
        ("metadata.jsonl", make_metadata({"bbox": [], "category": []})),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_image_without_objects_is_background(open_text, name, text):
    dataset = open_text(name, text)
    assert (get_ids(dataset), get_boxes(dataset)) == (["a"], [])


MASK_XML = '<mask label="a" rle="{}" left="0" top="0" width="{}" height="{}"/>'


@pytest.mark.parametrize(
    ("name", "text", "named"),
    [
        ("a.json", make_labelme_json(("cat", "cuboid", [])), "shape 1.*cuboid"),
        ("a.json", make_labelme_json(("", "polygon", [])), "shape 1.*label"),
        ("a.json", make_labelme_json(("cat", "circle", [[1, 2]])), "shape 1.*points"),
        ("a.json", make_labelme_json(*[("cat", "point", [])] * 10_001), "10,000"),
        ("annotations.xml", '<annotations><track label="a"/></annotations>', "CVAT for images"),
        ("annotations.xml", make_cvat_xml('<box label="a" xtl="1"/>'), r"a\.jpg: shape 1.*ytl"),
        ("annotations.xml", make_cvat_xml(MASK_XML.format("1, 2", 2, 2)), "rle"),
        ("annotations.xml", make_cvat_xml(MASK_XML.format(10**10, 10**5, 10**5)), "80,000,000"),
        ("annotations.xml", make_cvat_xml(MASK_XML.format("0, 4", 2, 2), ""), "size"),
        ("annotations.xml", '<!DOCTYPE a [<!ENTITY b "c">]><annotations></annotations>', "entity"),
        ("via.json", make_via_json({"colour": "red", "size": "big"}), "colour, size"),
        ("via.json", make_via_json({"animal": "cat"}, {}), "region 2.*animal"),
        ("via.json", make_via_json({"animal": {"cat": True, "dog": True}}), "cat.*dog"),
        ("l.csv", CSV_HEADER + "a.jpg,60,40,cat,10,5,5,30,20", "line 2"),
        ("l.csv", CSV_HEADER + 'a.jpg,60,40,cat,"10,5",5,30,20', "line 2.*10,5"),
        ("l.csv", "Export\n" + CSV_HEADER, "line 1.*filename"),
        ("l.csv", CSV_HEADER.encode("utf-16"), "UTF-8"),
        ("a.txt", KITTI_ROW.format("cat") + "\ncat 1 2 3", "line 2"),
        ("metadata.jsonl", make_metadata({"bbox": [BOX], "category": [0, 1]}), "line 1.*bbox"),
        ("metadata.jsonl", make_metadata({"bbox": [BOX]}), "line 1.*category"),
        ("metadata.jsonl", make_metadata({"boxes": [BOX]}), "line 1.*bbox"),
        ("a_mask.png", encode_image(np.ones((20, 30), np.uint8), "PNG"), "30 x 20"),
        ("a_mask.png", encode_image(make_noise_image(200, 200), "PNG"), "10,000"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_unusable_file_error_names_file_and_cause(open_text, name, text, named):
    with pytest.raises(InputError, match=f"{name}.*{named}"):
        open_text(name, text)


def test_fractional_boxes_are_rejected(open_text):
    with pytest.raises(InputError, match="fractions"):
        open_text("l.csv", CSV_HEADER + "a.jpg,60,40,cat,0.1,0.1,0.5,0.5")


def test_bitmap_beyond_image_is_clipped(open_text):
    shape = "cat", "mask", [[-1, 38], [2, 40]], {"mask": encode_base64(BITMAP)}
    (record,) = open_text("a.json", make_labelme_json(shape)).records
    expected = np.pad(BITMAP[:2, 1:], ((38, 0), (0, 57)))
    np.testing.assert_array_equal(decode_object_masks(record), [expected])


def test_grouped_rectangles_stay_separate(open_text):
    shapes = [("cat", "rectangle", [[x, 5], [x + 9, 20]], {"group_id": 1}) for x in (1, 20)]
    assert len(get_boxes(open_text("a.json", make_labelme_json(*shapes)))) == 2


def test_labelme_reads_embedded_image(tmp_path):
    pixels, shape = make_noise_image(40, 60), ("cat", "rectangle", [BOX[:2], BOX[2:]])
    write_file(tmp_path / "a.json", make_labelme_json(shape, imageData=encode_base64(pixels)))
    (record,) = open_dataset(tmp_path).records
    assert (record.id, record.path, record.truth.boxes.tolist()) == ("a", None, [BOX])
    np.testing.assert_array_equal(record.load(), pixels)


def test_labelme_prefers_own_stem_to_stale_image_path(open_text, tmp_path):
    for name in ("b.jpg", "raw/c.jpg"):
        write_file(tmp_path / name, encode_image(make_noise_image(40, 60)))
    write_file(tmp_path / "json/saved as.json", make_labelme_json(imagePath=r"..\raw\c.jpg"))
    dataset = open_text("a.json", make_labelme_json(imagePath="b.jpg"))
    assert get_ids(dataset) == ["a", "raw/c"]


def test_via_regions_without_attributes_have_one_class(open_text):
    assert open_text("via.json", make_via_json({})).classes == ("object",)


def test_hugging_face_indices_are_named_by_class_list(open_text, tmp_path):
    polygons = [[[10, 5, 30, 5, 30, 20]], [[1, 1, 9, 1, 9, 9]]]
    objects = {
        "bbox": [[10, 5, 20, 15], [1, 1, 8, 8]],
        "category": [10, 2],
        "segmentation": polygons,
    }
    dataset = open_text("metadata.jsonl", make_metadata(objects))
    assert dataset.classes == ("2", "10") and dataset.has_masks
    write_file(tmp_path / "classes.txt", "\n".join("zyxwvutsrqp"))
    dataset = open_dataset(tmp_path)
    assert (dataset.classes, get_class_names(dataset)) == (tuple("zyxwvutsrqp"), ["p", "x"])


def test_kitti_benchmark_layout_with_split_lists(tmp_path):
    directories = "training/image_2", "training/image_3", "testing/image_2"
    for index in range(3):
        for seed, directory in enumerate(directories):
            image = encode_image(make_noise_image(40, 60, 3 * index + seed), "PNG")
            write_file(tmp_path / directory / f"00{index}.png", image)
        write_file(tmp_path / f"training/calib/00{index}.txt", "P0: 7.07e+02 0.0\n")
        text = KITTI_ROW.format("traffic light") if index else ""
        write_file(tmp_path / f"training/label_2/00{index}.txt", text)
    dataset = open_dataset(tmp_path)
    assert (list_splits(tmp_path), dataset.classes) == (("training",), ("traffic light",))
    assert {record.path.parent for record in dataset.records} == {tmp_path / directories[0]}
    for split, ids in {"train": "000\n001", "val": "002", "test": "000\n001\n002"}.items():
        write_file(tmp_path / f"ImageSets/{split}.txt", ids)
    assert [*map(get_ids, open_for_training(tmp_path))] == [["000", "001"], ["002"]]
    for directory in directories[:2]:
        (tmp_path / directory).rename(tmp_path / f"training/.{directory[-1]}")
    with pytest.raises(InputError, match="--images"):
        open_dataset(tmp_path)


@pytest.mark.parametrize("seed", range(6))
def test_masks_equal_pixels_of_each_value(open_text, seed):
    random = np.random.default_rng(seed)
    indices = random.permutation([1, 2, 3, 4, *[seed % 2] * 2]).reshape(2, 3)
    indices = indices.repeat(20, 0).repeat(20, 1)
    values = [
        np.uint8([0, 1, 2, 254, 255]),
        np.uint16([0, 1, 257, 26_001, 65_535]),
        np.uint8([[0, 0, 0], [1, 0, 0], [0, 1, 0], [9, 9, 9], [255, 255, 255]]),
    ][seed % 3]
    (record,) = open_text("masks/a.png", encode_image(values[indices], "PNG")).records
    expected = [indices == index for index in np.unique(indices) if index]
    np.testing.assert_array_equal(decode_object_masks(record), expected)
    extents = [(*np.argwhere(mask.T).min(0), *np.argwhere(mask.T).max(0) + 1) for mask in expected]
    np.testing.assert_array_equal(record.truth.boxes, extents)


def test_via_csv_row_without_shape_is_image_without_objects(open_text):
    with pytest.raises(InputError, match="none of the 1 images"):
        open_text("via.csv", "filename,region_shape_attributes,region_attributes\na.jpg,{},{}")


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("PNGImages/a.png", "PedMasks/a_mask.png"),
        ("images/train/a.jpg", "masks/train/a.png"),
        ("train_images/a.jpg", "train_masks/mask_a.png"),
        ("a.png", "a_instance_mask.png"),
        ("images/a_seg.png", "masks/a_seg.png"),
        ("photos/a.b.jpg", "instances/a.b.jpg.png"),
    ],
)
def test_mask_layouts(tmp_path, image, mask):
    write_file(tmp_path / image, encode_image(make_noise_image(40, 60)))
    indices = np.pad(np.pad(np.ones((15, 20)), 1, constant_values=255), ((4, 19), (9, 29)))
    write_label_map(tmp_path / mask, indices)  # with VOC's void border
    write_file(tmp_path / "Annotation/a.txt", "# Compatible with PASCAL Annotation Version 1.00\n")
    write_file(tmp_path / "classes.txt", "person\n")
    dataset = open_dataset(tmp_path)
    assert (dataset.classes, get_boxes(dataset), dataset.problems) == (("person",), [BOX], ())
    assert dataset.records[0].path == tmp_path / image
