import io
import json
import subprocess
import sys

import numpy as np
import pycocotools.mask
import pytest
from PIL import Image, ImageOps

from rcnn_jax.data import DataError, boxed_masks, open_dataset
from rcnn_jax.errors import InputError
from tests.data.helpers import get_kinds
from tests.data.writers import (
    encode_image,
    make_coco_content,
    make_noise_image,
    write_coco,
    write_file,
)

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")

BAND = np.zeros((40, 60), np.uint8, order="F")
BAND[:, 10:30] = 1
BAND_COUNTS = pycocotools.mask.encode(BAND)["counts"].decode()
IMAGE = make_coco_content()["images"][0]


def decode_masks(record):
    return [pycocotools.mask.decode(mask) for mask in record.masks()]


def test_polygons_run_lengths_and_crowds_are_read(tmp_path):
    halves = [[x, 0, x + 10, 0, x + 10, 40, x, 40] for x in (10, 20)]
    path = write_coco(
        tmp_path,
        {"segmentation": [[1, 1, 2, 2], *halves]},
        {"segmentation": {"size": [40, 60], "counts": BAND_COUNTS}, "bbox": [], "area": 77},
        {"segmentation": {"size": [40.0, "60"], "counts": [400.0, "800", 1200]}, "iscrowd": 1},
    )
    dataset = open_dataset(path)
    (record,) = dataset.records
    assert (dataset.classes, dataset.protocol, dataset.has_masks) == (("cat", "dog"), "coco", True)
    assert (record.id, record.coco_id, record.areas.tolist()) == ("a", 7, [300, 77, 300])
    assert record.truth.boxes[:2].tolist() == [[10, 5, 30, 20], [10, 0, 30, 40]]
    assert record.truth.difficult.tolist() == [False, False, True]
    np.testing.assert_array_equal(decode_masks(record), [BAND] * 3)


def test_masks_stay_aligned_with_boxes_after_validation(tmp_path):
    outside = {"bbox": [70, 0, 5, 5]}
    line = {"bbox": [50, 30, 20, 5], "segmentation": [[50, 30, 70, 35]], "category_id": 9}
    dataset = open_dataset(write_coco(tmp_path, outside, {"bbox": [3, 3, 0, 4]}, line, {}))
    (record,) = dataset.records
    assert record.truth.boxes.tolist() == [[50, 30, 60, 35], [10, 5, 30, 20]]
    np.testing.assert_allclose(boxed_masks(record, size=5).mean(axis=(1, 2)), [1, 0.5], atol=0.03)
    problem = dataset.problem_records[0]
    assert problem.file == str(tmp_path / "set.json")
    expected_values = {"location": "image a.jpg", "object": "annotation 0", "name": "cat"}
    assert expected_values.items() <= problem.values.items()
    assert get_kinds(dataset) == ["box_outside", "box_empty", "box_clipped", "mask_missing"]


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_masks_follow_exif_orientation(tmp_path, orientation):
    path = write_coco(tmp_path, {})
    before = open_dataset(path).records[0]
    rotated = encode_image(decode_masks(before)[0], "PNG", orientation)
    write_file(tmp_path / "a.jpg", rotated)
    after = open_dataset(path).records[0]
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(rotated)))
    np.testing.assert_array_equal(decode_masks(after)[0], expected)
    assert boxed_masks(after, size=4).sum() == pytest.approx(boxed_masks(before, size=4).sum())
    assert after.masks_digest != before.masks_digest


def test_masks_digest_depends_only_on_masks(tmp_path):
    changes = [{}, {"id": 5}, {"segmentation": [[10, 5, 30, 5, 10, 20]]}]
    first, same, other = (
        open_dataset(write_coco(tmp_path, change)).records[0].masks_digest for change in changes
    )
    assert first == same != other


def test_masks_digest_matches_stored_cache_keys(tmp_path):
    path = write_coco(tmp_path, {})
    write_file(tmp_path / "a.jpg", encode_image(make_noise_image(40, 60), orientation=6))
    assert open_dataset(path).records[0].masks_digest.startswith("d237e534dcf81186")


def test_has_masks_with_missing_masks_and_empty_images(tmp_path):
    images = [IMAGE, IMAGE | {"id": 0, "file_name": "b.jpg"}]
    boxes_only = [{"segmentation": []}, {"segmentation": None}, {"segmentation": [[]]}]
    boxes_only = [entry | {"bbox": [index, 5, 20, 15]} for index, entry in enumerate(boxes_only)]
    dataset = open_dataset(write_coco(tmp_path, *boxes_only, images=images), images=False)
    assert [len(record.truth.boxes) for record in dataset.records] == [3, 0]
    assert not dataset.has_masks
    dataset = open_dataset(write_coco(tmp_path, *boxes_only, {}))
    assert not dataset.has_masks
    problem = dataset.problem_records[0]
    assert (problem.kind, problem.values) == ("masks_too_few", {"count": 1, "total": 4})
    dataset = open_dataset(write_coco(tmp_path, {}, images=images), images=False)
    assert dataset.has_masks
    assert boxed_masks(dataset.records[1], size=4).shape == (0, 4, 4)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_irregular_values_are_normalized(tmp_path, encoding):
    clean = open_dataset(write_coco(tmp_path, {})).records[0]
    irregular = {
        "image_id": "007",
        "category_id": 3.0,
        "bbox": ["10", "5", "20.0", "15"],
        "segmentation": [10, 5, 30, 5, 30, 20],
        "iscrowd": False,
    }
    image = IMAGE | {"file_name": "C:\\Users\\José\\a.jpg ", "height": "40"}
    content = make_coco_content(irregular, {"image_id": 8}, images=[image])
    dataset = open_dataset(write_file(tmp_path / "set.json", json.dumps(content).encode(encoding)))
    (record,) = dataset.records
    assert (record.id, record.masks(), record.digest) == (clean.id, clean.masks(), clean.digest)
    np.testing.assert_equal(record.truth, clean.truth)
    problem = dataset.problem_records[0]
    assert (problem.kind, problem.values["count"]) == ("annotations_orphaned", 1)
    assert "annotation 1" in problem.values["example"]


@pytest.mark.parametrize("parent", ["pets", "cat"])
def test_unused_supercategory_is_not_a_class(tmp_path, parent):
    categories = [{"id": 0, "name": parent}, {"id": 3, "name": " cat ", "supercategory": parent}]
    dataset = open_dataset(write_coco(tmp_path, {}, categories=categories))
    assert (dataset.classes, dataset.problems) == (("cat",), ())
    assert next(iter(dataset.coco_categories)) == 3


def test_classes_argument_need_only_cover_used_categories(tmp_path):
    path = write_coco(tmp_path, {})
    assert open_dataset(path, classes=["yak", "cat"]).records[0].truth.labels.tolist() == [1]
    with pytest.raises(InputError, match=r"'cat'.*set\.json"):
        open_dataset(path, classes=["dog"])


@pytest.mark.parametrize(
    ("annotations", "image"),
    [
        ("annotations/instances_val.json", "val/a.jpg"),
        ("annotations/instances_val.json", "images/a.jpg"),
        ("annotations/instances_val.json", "images/val/a.jpg"),
        ("annotations/val.json", "images/a.jpg"),
        ("val/_annotations.coco.json", "val/a.jpg"),
    ],
)
def test_standard_layouts_are_found(tmp_path, annotations, image):
    path = write_file(tmp_path / annotations, json.dumps(make_coco_content({})))
    write_file(tmp_path / image, encode_image(make_noise_image(40, 60)))
    for source, split in [(tmp_path, "val[:1]"), (tmp_path, None), (path, None), (path, "[:1]")]:
        assert open_dataset(source, split).records[0].load().shape == (40, 60, 3)
    write_file(tmp_path / annotations.replace("val", "train"), "")
    with pytest.raises(InputError, match=r"train, val$"):
        open_dataset(tmp_path)


def test_image_folder_locates_images(tmp_path):
    path = write_file(tmp_path / "set.json", json.dumps(make_coco_content({})))
    image = write_file(tmp_path / "far/a.jpg", encode_image(make_noise_image(40, 60)))
    assert open_dataset(path, image_folder=image.parent).records[0].digest
    with pytest.raises(InputError, match=r"set\.json: .*a\.jpg"):
        open_dataset(path)
    write_file(image, image.read_bytes()[:700])
    with pytest.raises(DataError, match=r"far/a\.jpg: "):
        open_dataset(path, image_folder=image.parent)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"category_id": 4}, "category_id 4"),
        ({"image_id": None}, "image_id"),
        ({"bbox": [1, 2, 3]}, "bbox"),
        ({"bbox": [1, 2, 3, float("nan")]}, "bbox"),
        ({"bbox": None, "segmentation": []}, "bbox"),
        ({"iscrowd": "perhaps"}, "iscrowd"),
        ({"segmentation": [[1, 2, 3, 4, 5, 6, 7]]}, "segmentation"),
        ({"segmentation": [[1, 2, 3, 4, 5, 1e12]]}, "segmentation"),
        ({"segmentation": {"size": [40, 60], "counts": [5, 5]}}, "counts"),
        ({"segmentation": {"size": [60, 40], "counts": [2400]}}, "40 x 60"),
    ],
)
def test_invalid_annotation_error_names_annotation_and_field(tmp_path, change, named):
    with pytest.raises(InputError, match=rf"set\.json.*annotation 1.*{named}"):
        open_dataset(write_coco(tmp_path, {}, change))


@pytest.mark.parametrize(
    ("content", "named"),
    [
        ([], "images, annotations"),
        ({"version": 1}, "'images'"),
        (make_coco_content(images=[IMAGE, IMAGE | {"file_name": "b.jpg"}]), "id 7"),
        (make_coco_content(images=[IMAGE, IMAGE | {"id": 8}]), "a.jpg"),
        (make_coco_content(images=[IMAGE | {"width": 10**7}]), "80,000,000"),
        (make_coco_content(categories=[{"id": 1}]), "category 1"),
        (make_coco_content({"bbox": [0.1, 0.2, 0.5, 0.5]}), "pixels"),
    ],
)
def test_invalid_file_error_names_file(tmp_path, content, named):
    with pytest.raises(InputError, match=rf"set\.json.*{named}"):
        open_dataset(write_file(tmp_path / "set.json", json.dumps(content)), images=False)


def test_oversized_json_is_rejected(tmp_path):
    with (tmp_path / "set.json").open("wb") as file:
        file.truncate(2**30 + 1)
    with pytest.raises(InputError, match=r"set\.json.*1,024 MiB"):
        open_dataset(tmp_path / "set.json")


def test_import_does_not_load_matplotlib():
    code = "import sys, rcnn_jax.data; sys.exit('matplotlib' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_real_masks_match_pycocotools(real_data):
    from pycocotools.coco import COCO

    dataset = open_dataset(real_data / "tiny-coco")
    coco = COCO(real_data / "tiny-coco/annotations/instances_val2017.json")
    assert (len(dataset.records), len(dataset.classes)) == (50, 80)
    for record in dataset.records:
        expected = [
            coco.annToRLE(entry)["counts"].decode() for entry in coco.imgToAnns[record.coco_id]
        ]
        assert [mask["counts"] for mask in record.masks()] == expected
