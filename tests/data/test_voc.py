import unicodedata

import numpy as np
import pytest

from rcnn_jax.data import VOC_CLASSES, DataError, open_dataset
from rcnn_jax.errors import InputError
from tests.data.helpers import get_boxes, get_ids, get_kinds
from tests.data.writers import (
    add_image,
    add_split,
    encode_image,
    make_noise_image,
    make_object_xml,
    make_official_header,
    write_file,
)


def test_one_based_minima_are_converted(tmp_path):
    difficult = make_object_xml("ant", (1, 1, 60, 40), "<difficult>1</difficult>")
    add_image(tmp_path, "a", make_object_xml("cat", (11, 6, 30, 20)), difficult)
    dataset = open_dataset(tmp_path)
    truth = dataset.records[0].truth
    assert get_boxes(dataset) == [[10, 5, 30, 20], [0, 0, 60, 40]]
    assert (dataset.classes, truth.labels.tolist()) == (("ant", "cat"), [1, 0])
    assert truth.difficult.tolist() == [False, True]
    assert [field.dtype for field in truth] == [np.float32, np.int32, bool, bool]


def test_zero_minima_decimals_field_order_and_parts_are_accepted(tmp_path):
    part = make_object_xml("hand", (2, 2, 5, 5)).replace("object>", "part>")
    corners = "<ymax> 20.25 </ymax><xmax>3e1</xmax><ymin>2.5</ymin><xmin>0</xmin>"
    add_image(tmp_path, "a", f"<object>{part}<bndbox>{corners}</bndbox><name>cat</name></object>")
    dataset = open_dataset(tmp_path)
    assert get_boxes(dataset) == [[0, 1.5, 30, 20.25]]
    assert (dataset.classes, dataset.problems) == (("cat",), ())


@pytest.mark.parametrize("size", [None, (0, 0), (10, 10), ("", "nan")])
def test_size_and_format_come_from_the_image(tmp_path, size):
    png, header = encode_image(make_noise_image(40, 60), "PNG"), "<filename>other.jpg</filename>"
    add_image(tmp_path, "a", make_object_xml(), size=size, header=header, image=png, suffix=".JPG")
    dataset = open_dataset(tmp_path)
    assert (dataset.records[0].height, dataset.records[0].width) == (40, 60)
    assert get_boxes(dataset) == [[10, 5, 30, 20]]
    np.testing.assert_array_equal(dataset.records[0].load(), make_noise_image(40, 60))
    problem = dataset.problem_records[0]
    assert (problem.kind, problem.file) == ("size_mismatch", str(tmp_path / "Annotations/a.xml"))


def test_unusual_paths_and_list_formatting_are_accepted(tmp_path):
    root = tmp_path / "mes données [v1.2]"
    for id in ("img 1", "img.v2.final", unicodedata.normalize("NFD", "café"), "sub/x", "unlisted"):
        add_image(root, id, make_object_xml(), suffix=".png")
    for hidden_name in (
        "Annotations/._img 1.xml",
        "Annotations/.DS_Store",
        "JPEGImages/._img 1.png",
    ):
        write_file(root / hidden_name, b"\0\5")
    lines = "\ufeffimg.v2.final\r\n\r\n img 1 \r\ncafé\r\nC:\\JPEGImages\\sub\\x.png\r\nimg 1.png"
    add_split(root, "train", lines)
    dataset = open_dataset(root, "train")
    assert get_ids(dataset) == ["café", "img 1", "img.v2.final", "sub/x"]
    problem = dataset.problem_records[0]
    assert (problem.kind, problem.values) == ("image_repeated", {"image": "img 1", "count": 2})
    assert len(open_dataset(root).records) == 5


def test_invalid_boxes_are_clipped_or_dropped_and_reported(tmp_path):
    boxes = [(5, 5, 5, 9), (30, 5, 10, 9), (70, 5, 90, 9), (-4, 5, 99, 9), (2, 2, 3, 3)]
    add_image(tmp_path, "a", *(make_object_xml("cat", box) for box in boxes))
    dataset = open_dataset(tmp_path)
    assert get_boxes(dataset) == [[0, 4, 60, 9], [1, 1, 3, 3]]
    assert get_kinds(dataset) == ["box_empty", "box_empty", "box_outside", "box_clipped"]
    for number, message in enumerate(dataset.problems, start=1):
        assert f"a.xml: object {number} (cat" in message


def test_random_boxes_are_inside_image_or_reported(tmp_path):
    corners = np.random.default_rng(0).integers(-20, 80, (3000, 4))
    add_image(tmp_path, "a", *(make_object_xml("cat", box) for box in corners))
    dataset = open_dataset(tmp_path)
    boxes = dataset.records[0].truth.boxes
    assert len(boxes) + sum(kind != "box_clipped" for kind in get_kinds(dataset)) == 3000
    assert len(boxes) and (boxes[:, 2:] > boxes[:, :2]).all()
    assert (boxes >= 0).all() and (boxes[:, 2:] <= [60, 40]).all()


def test_3000_small_objects_in_wide_image_are_kept(tmp_path):
    corners = [(x + 1, y + 1, x + 25, y + 25) for x in range(0, 5000, 50) for y in range(30)]
    image = encode_image(np.zeros((100, 5000), np.uint8))
    add_image(tmp_path, "a", *(make_object_xml("cat", box) for box in corners), image=image)
    np.testing.assert_array_equal(
        get_boxes(open_dataset(tmp_path)), np.subtract(corners, [1, 1, 0, 0])
    )


def test_class_names_are_preserved_and_similar_ones_reported(tmp_path):
    add_image(tmp_path, "a", *map(make_object_xml, ["\n Red Cell ", "red_cells", "猫", "R&amp;D"]))
    dataset = open_dataset(tmp_path)
    assert dataset.classes == ("R&D", "Red Cell", "red_cells", "猫")
    assert get_kinds(dataset) == ["classes_similar"]
    (problem,) = dataset.problems
    assert "'Red Cell'" in problem and "'red_cells'" in problem


def test_classes_argument_sets_labels_and_must_cover_data(tmp_path):
    add_image(tmp_path, "a", make_object_xml("cat"))
    add_image(tmp_path, "empty")
    dataset = open_dataset(tmp_path, classes=["dog", "cat"])
    assert [record.truth.labels.tolist() for record in dataset.records] == [[1], []]
    assert dataset.records[1].truth.boxes.shape == (0, 4)
    problem = dataset.problem_records[0]
    assert (problem.kind, problem.values) == ("classes_without_objects", {"names": ["dog"]})
    with pytest.raises(InputError, match=r"'cat'.*a\.xml"):
        open_dataset(tmp_path, classes=["dog"])


@pytest.mark.parametrize(
    ("header", "name", "classes", "protocol"),
    [
        (make_official_header(2007), "cat", VOC_CLASSES, "voc07"),
        (make_official_header(2012), "cat", VOC_CLASSES, "area"),
        (make_official_header(2007), "helmet", ("helmet",), "area"),
        ("", "cat", ("cat",), "area"),
    ],
)
def test_only_official_data_gets_voc_classes_and_protocol(
    tmp_path, header, name, classes, protocol
):
    root = tmp_path / "VOCdevkit" / "VOC2007"
    add_image(root, "a", make_object_xml(name), header=header)
    for source in (root, root.parent, str(tmp_path)):
        dataset = open_dataset(source)
        assert (dataset.classes, dataset.protocol) == (classes, protocol)


def compute_foreground_box(pixels):
    rows, columns = np.nonzero(pixels[..., 0])
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("tool", ["honours EXIF", "ignores EXIF"])
def test_boxes_follow_exif_orientation(tmp_path, orientation, tool):
    stored = np.zeros((40, 60, 3), np.uint8)
    stored[5:15, 10:35] = 255
    image = encode_image(stored, "PNG", orientation)
    add_image(tmp_path, "a", image=image)
    upright = open_dataset(tmp_path).records[0].load()
    displayed = upright if tool == "honours EXIF" else stored
    # If the orientation preserves the size, only the official header implies that it was ignored.
    header = make_official_header(2007) if displayed is stored and orientation < 5 else ""
    annotation = make_object_xml("cat", np.add(compute_foreground_box(displayed), [1, 1, 0, 0]))
    add_image(tmp_path, "a", annotation, size=displayed.shape, header=header, image=image)
    assert get_boxes(open_dataset(tmp_path)) == [compute_foreground_box(upright)]


def test_one_error_lists_all_unusable_files(tmp_path):
    add_image(tmp_path, "valid", make_object_xml())
    add_image(tmp_path, "truncated", image=encode_image(make_noise_image(40, 60))[:-300])
    add_image(tmp_path, "blank", image=b"")
    add_image(tmp_path, "missing", suffix=".txt")
    with pytest.raises(DataError, match=r"(?s)blank\.jpg.*missing\.xml.*truncated\.jpg") as raised:
        open_dataset(tmp_path)
    assert len(raised.value.problems) == 3


def test_filename_selects_among_images_with_same_stem(tmp_path):
    add_image(tmp_path, "a", suffix=".png", image=encode_image(make_noise_image(8, 8), "PNG"))
    add_image(tmp_path, "a")
    with pytest.raises(InputError, match=r"a\.xml.*a\.jpg.*a\.png"):
        open_dataset(tmp_path)
    add_image(tmp_path, "a", header="<filename>a.png</filename>")
    assert open_dataset(tmp_path).records[0].width == 8


def test_digest_depends_only_on_image(tmp_path):
    add_image(tmp_path, "a", make_object_xml())
    add_image(tmp_path, "b")
    add_image(tmp_path, "c", image=encode_image(make_noise_image(40, 60, seed=1)))
    a, b, c = open_dataset(tmp_path).records
    assert a.digest == b.digest != c.digest


@pytest.mark.parametrize("size", [(40, 60), (0, 0)])
def test_scoring_needs_no_images(tmp_path, size):
    add_image(tmp_path, "a", make_object_xml(), size=size, image=b"")
    dataset = open_dataset(tmp_path, images=False)
    assert get_boxes(dataset) == [[10, 5, 30, 20]]
    with pytest.raises(InputError, match="images=False"):
        dataset.records[0].load()


@pytest.mark.parametrize(
    ("xml", "named"),
    [
        ("", "XML"),
        ("<annotation><object>", "XML"),
        ("<?xml version='1.0' encoding='GBK'?><annotation/>", "XML"),
        ("<!DOCTYPE a [<!ENTITY x 'y'>]><annotation>&x;</annotation>", "entity"),
        ("<annotations/>", "<annotations>"),
        (f"<annotation>{make_object_xml(' ')}</annotation>", "object 1.*<name>"),
        ("<annotation><object><name>cat</name></object></annotation>", "<bndbox>"),
        (f"<annotation>{make_object_xml(box=(1, 1, '2,5', 9))}</annotation>", "<xmax>.*'2,5'"),
        (f"<annotation>{make_object_xml(box=(1, 'nan', 9, 9))}</annotation>", "<ymin>.*'nan'"),
        (
            f"<annotation>{make_object_xml(extra='<difficult>2</difficult>')}</annotation>",
            "<difficult>.*'2'",
        ),
    ],
)
def test_invalid_annotation_error_names_file_and_field(tmp_path, xml, named):
    add_image(tmp_path, "a").write_text(xml)
    with pytest.raises(InputError, match=rf"a\.xml.*{named}"):
        open_dataset(tmp_path)


def test_oversized_annotation_is_rejected(tmp_path):
    add_image(tmp_path, "a", " " * 2**24)
    with pytest.raises(InputError, match=r"a\.xml: .*16 MiB"):
        open_dataset(tmp_path)


@pytest.mark.parametrize(
    ("content", "named"),
    [("a\nb\n", "line 2: 'b'"), ("a -1", "line 1: 'a -1'"), ("\n", ""), (b"\xe9", "UTF-8")],
)
def test_invalid_split_list_error_names_file(tmp_path, content, named):
    add_image(tmp_path, "a")
    add_split(tmp_path, "train", content)
    with pytest.raises(InputError, match=rf"train\.txt.*{named}"):
        open_dataset(tmp_path, "train")


def test_invalid_directory_or_split_error_lists_alternatives(tmp_path):
    with pytest.raises(InputError, match=f"{tmp_path}: "):
        open_dataset(tmp_path)
    for year in ("VOC2007", "VOC2012"):
        add_image(tmp_path / year, "a")
        for split in ("train", "train_small", "cat_train"):
            add_split(tmp_path / year, split, "a -1" if "cat" in split else "a")
    with pytest.raises(InputError, match=r"VOC2007 .*VOC2012"):
        open_dataset(tmp_path)
    with pytest.raises(InputError, match=r": train, train_small$"):
        open_dataset(tmp_path / "VOC2007", "test")


def test_real_voc_and_bccd(real_data):
    voc = open_dataset(real_data / "VOC2007", "val500")
    assert (len(voc.records), voc.protocol, voc.problems) == (500, "voc07", ())
    assert voc.records[0].truth.boxes[0].tolist() == [262, 210, 324, 339]  # 000005's first chair
    bccd = open_dataset(real_data / "BCCD")
    assert (len(bccd.records), bccd.protocol) == (364, "area")
    assert bccd.classes == ("Platelets", "RBC", "WBC")
    assert get_kinds(bccd) == ["box_empty"] * 2
