import numpy as np
import pycocotools.mask
import pytest

from rcnn_jax.data import open_dataset
from rcnn_jax.errors import InputError
from tests.data.helpers import get_kinds
from tests.data.writers import encode_image, make_noise_image, write_file

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")

ROW = "1 0.25 0.5 0.3 0.25"
BOX = [6, 15, 24, 25]  # in 60 x 40: 15 +- 9 and 20 +- 5


def write_yolo_image(root, rows=ROW, id="a", image=None, names="cat\ndog\n"):
    write_file(root / "classes.txt", names)
    write_file(
        root / f"{id}.jpg", encode_image(make_noise_image(40, 60)) if image is None else image
    )
    if rows is not None:
        write_file(root / f"{id}.txt", rows)
    return root


def get_boxes_by_image(dataset):
    return [record.truth.boxes.tolist() for record in dataset.records]


@pytest.mark.parametrize(
    "rows",
    [
        ROW,
        f"\ufeff{ROW}\r\n",
        f"\r\r\n  {ROW} \r\r\n\r",
        f"# by hand\n{ROW} # a dog",
        "1.0e+00\t.25  5e-1\u00a00.3 0.250",
        "1 0,25 0,5 0,3 0,25",
        "1,0.25,0.5,0.3,0.25",
        "1, 0.25, 0.5, 0.3, 0.25,",
        "1;0,25;0,5;0,3;0,25",
    ],
)
def test_row_formatting_variants_are_accepted(tmp_path, rows):
    dataset = open_dataset(write_yolo_image(tmp_path, rows, names="\ufeff Red Cell \r\n猫\r\n\r\n"))
    assert (dataset.classes, dataset.protocol) == (("Red Cell", "猫"), "area")
    assert (get_boxes_by_image(dataset), dataset.records[0].truth.labels.tolist()) == ([[BOX]], [1])
    (problem,) = dataset.problem_records
    assert (problem.kind, problem.values) == ("classes_without_objects", {"names": ["Red Cell"]})


@pytest.mark.parametrize("extra_column", ["", " 0.87", " 12"])
def test_polygons_are_masks_and_extra_column_is_ignored(tmp_path, extra_column):
    rows = f"0 0.5 0 1 0 1 0.5 0.75 0.5 0.75 0.25 0.5 0.25{extra_column}\n{ROW}{extra_column}"
    dataset = open_dataset(write_yolo_image(tmp_path, rows))
    expected = np.zeros((40, 60, 2), np.uint8)
    expected[:10, 30:, 0] = expected[:20, 45:, 0] = expected[15:25, 6:24, 1] = 1
    assert get_boxes_by_image(dataset) == [[[30, 0, 60, 20], BOX]]
    np.testing.assert_array_equal(pycocotools.mask.decode(dataset.records[0].masks()), expected)
    assert ("columns_ignored" in get_kinds(dataset)) == bool(extra_column)


def test_keypoints_are_not_polygons(tmp_path):
    write_yolo_image(tmp_path, f"{ROW} 0.1 0.1 0.2 0.2")
    write_file(tmp_path / "data.yaml", "names: [cat, dog]\nkpt_shape: [2, 2]")
    dataset = open_dataset(tmp_path)
    assert (get_boxes_by_image(dataset), dataset.has_masks) == ([[BOX]], False)


def test_invalid_boxes_are_reported_but_rounding_errors_are_not(tmp_path):
    rows = "0 .5 .5 0 .1\n\n0 .5 .5 -.1 .1\n0 2.5 .5 .1 .1\n0 1 .5 .5 .5\n1 .8334 .5 .3334 1.0001"
    dataset = open_dataset(write_yolo_image(tmp_path, rows))
    np.testing.assert_allclose(
        get_boxes_by_image(dataset), [[[45, 10, 60, 30], [40, 0, 60, 40]]], atol=0.01
    )
    assert get_kinds(dataset) == ["box_empty", "box_empty", "box_outside", "box_clipped"]
    for message, line_number in zip(dataset.problems, [1, 3, 4, 5], strict=True):
        assert f"a.txt: line {line_number} (cat" in message


def test_empty_missing_and_orphaned_label_files(tmp_path):
    for id, rows in [("a.v2", ROW), ("café 1", ""), ("c", None)]:
        write_yolo_image(tmp_path, rows, id)
    for extra_name in ("._a.v2.txt", "._c.jpg", ".DS_Store", "README.roboflow.txt", "orphan.txt"):
        write_file(tmp_path / extra_name, b"\0\5")
    dataset = open_dataset(tmp_path)
    assert [record.id for record in dataset.records] == ["a.v2", "c", "café 1"]
    assert get_boxes_by_image(dataset) == [[BOX], [], []]
    orphaned, unlabelled = dataset.problem_records[:2]
    assert (orphaned.kind, orphaned.file) == ("label_orphaned", str(tmp_path / "orphan.txt"))
    assert (unlabelled.kind, unlabelled.values["example"]) == ("images_unlabelled", "c.jpg")
    for id in "de":
        write_yolo_image(tmp_path, None, id)
    dataset = open_dataset(tmp_path)
    assert len(dataset.records) == 2 and get_kinds(dataset)[1] == "images_unlabelled"


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize("images", [True, False])
def test_coordinates_are_relative_to_upright_image(tmp_path, format, images):
    write_yolo_image(tmp_path, image=encode_image(make_noise_image(60, 40), format, orientation=6))
    dataset = open_dataset(tmp_path, images=images)
    assert (get_boxes_by_image(dataset), dataset.records[0].load().shape) == ([[BOX]], (40, 60, 3))


@pytest.mark.parametrize(
    ("rows", "named"),
    [
        (f"{ROW}\n2 .5 .5 .1 .1", "line 2: .*index 2"),
        ("0.5 .5 .5 .1 .1", "index 0.5"),
        ("dog .5 .5 .1 .1", "'dog'"),
        ("0 .5 nan .1 .1", "'nan'"),
        ("0 .5 .5 .1", "line 1: .*4"),
        ("0 15 20 18 10", "line 1: 18"),
        ("0 1 1 30 1 30 20", "line 1: 30"),
        (ROW.encode("utf-16"), "UTF-8"),
    ],
)
def test_invalid_row_error_names_file_and_value(tmp_path, rows, named):
    with pytest.raises(InputError, match=rf"a\.txt.*{named}"):
        open_dataset(write_yolo_image(tmp_path, rows))


@pytest.mark.parametrize(
    "names", ["names: [no, 010]", "nc: 2\nnames:\n- no\n- '010'", "names: {1: 010, '0': no}"]
)
def test_yaml_names_are_kept_as_written(tmp_path, names):
    dataset = open_dataset(write_file(write_yolo_image(tmp_path) / "pets.yml", names))
    assert (dataset.classes, dataset.records[0].truth.labels.tolist()) == (("no", "010"), [1])
    assert open_dataset(tmp_path, classes=["010"]).records[0].truth.labels.tolist() == [0]


@pytest.mark.parametrize("key", ["\ufeffnames", '"names"'])
def test_yaml_with_any_name_is_found_by_names_key(tmp_path, key):
    write_file(write_yolo_image(tmp_path) / "pets.yaml", f"{key}: [ant, bee]")
    assert open_dataset(tmp_path).classes == ("ant", "bee")


def test_repeated_and_similar_class_names_are_reported(tmp_path):
    dataset = open_dataset(write_yolo_image(tmp_path, f"{ROW}\n2{ROW[1:]}", names="dog\nDogs\ndog"))
    assert dataset.records[0].truth.labels.tolist() == [1, 0]
    assert get_kinds(dataset)[:2] == ["class_repeated", "classes_similar"]


ALIAS_BOMB = "a0: &a0 {x: 1}\n" + "".join(
    f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n}, ' * 9}]}}\n" for n in range(12)
)


@pytest.mark.parametrize(
    ("name", "content", "named"),
    [
        ("data.yaml", ALIAS_BOMB + "names: [a, b]", "aliases"),
        ("data.yaml", "names: " + "[" * 600, "YAML"),
        ("data.yaml", "names: !!python/tuple [a, b]", "line 1: .*YAML"),
        ("data.yaml", b"names: [caf\xe9]", "UTF-8"),
        ("data.yaml", " " * 2**19, "256 KiB"),
        ("data.yaml", "names: [a, b]\nnc: !!bool two", "YAML"),
        ("data.yaml", "names: [a, b]\nday: !!timestamp x", "YAML"),
        ("data.yaml", "<<: {names: [a, b]}", "'names:'"),
        ("data.yaml", "nc:\u00a02\nnames: [a, b]", "no-break spaces"),
        ("data.yaml", "", "'names:'"),
        ("data.yaml", "nc: 2\nnames: [cat dog]", ": .*2.*1"),
        ("data.yaml", "names: {cat: 0}", "line 1"),
        ("data.yaml", "names: {0: a, 0: b}", "line 1: .*index 0"),
        ("data.yaml", "names: [a, b]\ntrain: elsewhere\nval: .", "elsewhere.*'train'"),
        ("obj.data", "names = obj.names", "obj.names"),
        ("classes.txt", "cat\n\ndog", ": "),
        ("classes.txt", "", ": "),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_config_error_names_file(tmp_path, name, content, named):
    write_file(write_yolo_image(tmp_path) / name, content)
    with pytest.raises(InputError, match=rf"{name}.*{named}"):
        open_dataset(tmp_path)


def test_ambiguous_label_files_and_configs_are_rejected(tmp_path):
    root = write_yolo_image(tmp_path / "x" / "y")
    image = write_file(root / "a.png", encode_image(make_noise_image(4, 4), "PNG"))
    with pytest.raises(InputError, match=r"a\.txt: .*a\.jpg.*a\.png"):
        open_dataset(root)
    image.unlink()
    (root / "classes.txt").unlink()
    write_yolo_image(root / "monday"), write_yolo_image(root / "tuesday", names="dog\ncat")
    with pytest.raises(InputError, match=r"monday.*tuesday"):
        open_dataset(root)
