import numpy as np
import pycocotools.mask
import pytest

from rcnn_jax.data import open_dataset
from rcnn_jax.errors import InputError
from tests.data.helpers import get_kinds
from tests.data.writers import (
    add_image,
    add_split,
    encode_image,
    make_noise_image,
    make_object_xml,
    write_file,
)

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")

DOG_XML = make_object_xml("dog", (41, 21, 50, 30))


def write_segmented_image(root, *objects, cat=1, dog=2):
    indices = np.zeros((40, 60), np.uint8)
    indices[5:20, 10:30], indices[7:18, 12:28], indices[22:28, 42:48] = 255, cat, dog
    add_image(root, "a", *objects)
    write_file(root / "SegmentationObject/a.png", encode_image(indices, "PNG"))
    write_file(root / "ImageSets/Segmentation/val.txt", "a\n")
    return indices


@pytest.mark.parametrize("images", [True, False])
def test_mask_index_is_object_position_in_xml(tmp_path, images):
    empty_object = make_object_xml(box=(5, 5, 5, 9))
    indices = write_segmented_image(
        tmp_path, empty_object, make_object_xml(), DOG_XML, cat=2, dog=3
    )
    add_image(tmp_path, "b", DOG_XML)
    add_split(tmp_path, "all", "a\nb")
    (record,) = open_dataset(tmp_path, "Segmentation/val[:5]", images=images).records
    expected = np.dstack([indices == 2, indices == 3])
    np.testing.assert_array_equal(pycocotools.mask.decode(record.masks()), expected)
    partly_masked = open_dataset(tmp_path, "all")
    assert not partly_masked.has_masks
    assert (partly_masked.records[0].masks(), partly_masked.records[1].masks) == (
        record.masks(),
        None,
    )
    with pytest.raises(InputError, match=r": Segmentation/val, all$"):
        open_dataset(tmp_path, "val")


@pytest.mark.parametrize(("dog", "kind"), [(3, "mask_without_object"), (0, "mask_missing")])
def test_object_without_mask_gets_filled_box(tmp_path, dog, kind):
    write_segmented_image(tmp_path, make_object_xml(), DOG_XML, dog=dog)
    dataset = open_dataset(tmp_path, "Segmentation/val")
    assert pycocotools.mask.area(dataset.records[0].masks()).tolist() == [11 * 16, 100]
    assert get_kinds(dataset)[0] == kind


def test_masks_outside_their_boxes_are_dropped(tmp_path):
    write_segmented_image(tmp_path, DOG_XML, make_object_xml())
    dataset = open_dataset(tmp_path, "Segmentation/val")
    assert not dataset.has_masks
    problem = dataset.problem_records[0]
    assert (problem.kind, problem.values) == ("mask_outside_box", {"number": 1})
    assert problem.file.endswith("a.png")


def test_unusable_mask_error_names_file(tmp_path):
    indices = write_segmented_image(tmp_path, make_object_xml(), DOG_XML)
    for pixels, named in [(indices[:9], "60 x 9"), (make_noise_image(40, 60), "RGB")]:
        path = write_file(tmp_path / "SegmentationObject/a.png", encode_image(pixels, "PNG"))
        with pytest.raises(InputError, match=rf"a\.png.*{named}"):
            open_dataset(tmp_path, "Segmentation/val")
    path.unlink()
    with pytest.raises(InputError, match=r"SegmentationObject: .*\(a\)"):
        open_dataset(tmp_path, "Segmentation/val")


@pytest.mark.parametrize(
    ("xml", "image", "source", "split"),
    [
        ("", "", "", None),
        ("labels", "images", "", None),
        ("annotations", "images", "annotations", None),
        ("Annotations", "JPEGImages", "Annotations", None),
        ("train", "train", "", "train"),
        ("train/annotations", "train/images", "", "train"),
    ],
)
def test_labelling_tool_layouts_are_found(tmp_path, xml, image, source, split):
    write_file(tmp_path / xml / "a b.xml", f"<annotation>{make_object_xml()}</annotation>")
    write_file(tmp_path / image / "a b.PNG", encode_image(make_noise_image(40, 60), "PNG"))
    (record,) = open_dataset(tmp_path / source, split).records
    assert (record.id, record.truth.boxes.tolist()) == ("a b", [[10, 5, 30, 20]])
    np.testing.assert_array_equal(record.load(), make_noise_image(40, 60))


def test_image_folder_locates_images(tmp_path):
    write_file(tmp_path / "xml/a.xml", "<annotation/>")
    write_file(tmp_path / "far/a.jpg", encode_image(make_noise_image(40, 60)))
    assert open_dataset(tmp_path / "xml", image_folder=tmp_path / "far").records[0].width == 60
    with pytest.raises(InputError, match=r"a\.xml: .*--images"):
        open_dataset(tmp_path / "xml")


def test_real_masks_have_no_problems(real_data):
    dataset = open_dataset(real_data / "VOC2007", "Segmentation/val", images=False)
    assert (len(dataset.records), dataset.has_masks, dataset.problems) == (213, True, ())
    assert sum(len(record.masks()) for record in dataset.records) == 582
