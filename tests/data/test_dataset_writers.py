"""Written data sets are read back by this library, by pycocotools and by supervision."""

import io
import json
import os

import cv2
import numpy as np
import pycocotools.mask
import pytest
import supervision
from PIL import Image
from pycocotools.coco import COCO

from rcnn_jax.data import open_dataset, read_image
from rcnn_jax.data.formats.builtin import BUILTIN_FORMATS
from rcnn_jax.data.formats.writing import WritableFormat
from rcnn_jax.data.images import make_portable_image
from rcnn_jax.data.splits import select_training_images
from rcnn_jax.errors import InputError
from tests.data.writers import encode_image, make_noise_image, write_file
from tests.evaluation.helpers import make_detections

FORMATS = {format.name: format for format in BUILTIN_FORMATS if isinstance(format, WritableFormat)}
SHAPE = 37, 53
CLASSES = ("no", "010", "a: b # c", "<b>&'\"", "猫", "=1+1", "../up", "- [x]", "a\tb")
DESCRIPTION = "Model-labelled in a test."

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")
for_each_format = pytest.mark.parametrize("name", FORMATS)


def write_dataset(directory, name, images, classes=CLASSES):
    """Write ``images``, which are detections by file name."""
    with FORMATS[name].make_writer(directory, classes, DESCRIPTION) as writer:
        for seed, (file_name, detections) in enumerate(images.items()):
            encoded = encode_image(make_noise_image(*SHAPE, seed), "PNG")
            writer.add_image(file_name, encoded, SHAPE, detections)


def open_with_supervision(directory, name):
    reader = supervision.DetectionDataset
    open_format, *paths = {
        "voc": (reader.from_pascal_voc, "JPEGImages", "Annotations"),
        "coco": (reader.from_coco, "images", "annotations/instances_train.json"),
        "yolo": (reader.from_yolo, "images/train", "labels/train", "data.yaml"),
    }[name]
    return open_format(*(str(directory / path) for path in paths))


def make_masked_detections(masks):
    rles = pycocotools.mask.encode(np.asfortranarray(np.stack(masks, axis=2), np.uint8))
    rows = [([x, y, x + w, y + h], 0.5, 0) for x, y, w, h in pycocotools.mask.toBbox(rles)]
    rles = [rle | {"counts": rle["counts"].decode()} for rle in rles]
    return make_detections(*rows)._replace(masks=np.array(rles, object))


def make_random_mask(seed):
    """Return noise or blobs, with holes, islands in holes, and parts that touch at a corner."""
    random = np.random.default_rng(seed)
    noise = random.random(random.integers(3, 40, 2))
    return cv2.resize(noise, SHAPE[::-1], interpolation=seed % 2) > random.uniform(0.2, 0.6)


def decode_masks(record):
    return [pycocotools.mask.decode(rle) > 0 for rle in record.masks()]


def list_warnings(dataset):
    return [str(problem) for problem in dataset.problem_records if problem.severity != "info"]


@for_each_format
def test_boxes_and_class_names_are_read_back(tmp_path, name):
    corners = np.random.default_rng(0).uniform(0, 16, (len(CLASSES), 4))
    boxes = corners + np.array([0, 0, 20, 20])
    boxes[0] = 0, 0, 53, 37
    detections = make_detections(*((box, 0.5, label) for label, box in enumerate(boxes)))
    write_dataset(tmp_path, name, {"a.png": detections, "b.png": make_detections()})
    tolerance = 0.5 if name == "voc" else 2e-3

    dataset = open_dataset(tmp_path)
    (labelled, background), names = dataset.records, np.array(dataset.classes)
    np.testing.assert_allclose(labelled.truth.boxes, boxes, atol=tolerance)
    assert tuple(names[labelled.truth.labels]) == CLASSES and not len(background.truth.boxes)
    assert not list_warnings(dataset) and not dataset.has_masks

    reference = open_with_supervision(tmp_path, name)
    (_, _, labelled), (_, _, background) = reference
    np.testing.assert_allclose(labelled.xyxy, boxes, atol=tolerance)
    assert tuple(np.array(reference.classes)[labelled.class_id]) == CLASSES and not len(background)
    marked_files = [*tmp_path.rglob("*.xml"), *tmp_path.rglob("*.json"), *tmp_path.glob("*.yaml")]
    assert marked_files and all(DESCRIPTION in path.read_text() for path in marked_files)


@for_each_format
def test_masks_with_holes_and_parts_are_read_back_exactly(tmp_path, name):
    masks = [*map(make_random_mask, range(30)), np.ones(SHAPE, bool), np.eye(*SHAPE, dtype=bool)]
    images = {f"{index:02}.png": make_masked_detections([mask]) for index, mask in enumerate(masks)}
    images["background.png"] = make_detections()._replace(masks=np.array([], object))
    write_dataset(tmp_path, name, images)
    dataset = open_dataset(tmp_path)
    assert dataset.has_masks and not list_warnings(dataset)
    np.testing.assert_equal(
        [*map(decode_masks, dataset.records)], [[mask] for mask in masks] + [[]]
    )
    training, validation = select_training_images(tmp_path, None, None, log=print)
    assert training.has_masks and len(training.records) + len(validation.records) == 33


def make_ring_and_parts():
    ring, parts = np.zeros((2, *SHAPE), bool)
    ring[2:35, 2:50], ring[12:24, 15:35] = True, False
    parts[4:30, 4:20] = parts[4:30, 30:46] = True
    return [ring, parts]


@pytest.mark.parametrize("name", ["coco", "yolo"])
def test_supervision_reads_overlapping_masks(tmp_path, name):
    masks = make_ring_and_parts()
    write_dataset(tmp_path, name, {"a.png": make_masked_detections(masks)})
    np.testing.assert_equal(decode_masks(open_dataset(tmp_path).records[0]), masks)
    ((_, _, detections),) = open_with_supervision(tmp_path, name)
    for actual, expected in zip(detections.mask, masks, strict=True):
        # Its rasteriser rounds the vertices, and also fills the pixels that an edge touches.
        interior = cv2.erode(expected.astype(np.uint8), np.ones((3, 3)))
        assert (actual >= interior).all() and (actual != expected).sum() < 0.15 * expected.sum()


def test_pycocotools_reads_polygons_and_run_lengths(tmp_path):
    masks = make_ring_and_parts()
    write_dataset(tmp_path, "coco", {"a.png": make_masked_detections(masks)})
    coco = COCO(tmp_path / "annotations/instances_train.json")
    ring, parts = annotations = coco.loadAnns(coco.getAnnIds(imgIds=[1], iscrowd=False))
    np.testing.assert_equal([*map(coco.annToMask, annotations)], masks)
    assert [entry["area"] for entry in annotations] == [mask.sum() for mask in masks]
    assert "counts" in ring["segmentation"] and len(parts["segmentation"]) == 2


def test_voc_keeps_the_smaller_of_overlapping_masks_and_warns(tmp_path, caplog):
    ring, parts = make_ring_and_parts()
    write_dataset(tmp_path, "voc", {"a.png": make_masked_detections([parts, ring])})
    np.testing.assert_equal(decode_masks(open_dataset(tmp_path).records[0]), [parts, ring & ~parts])
    assert "1 masks" in caplog.text
    palette = Image.open(tmp_path / "SegmentationObject/a.png").getpalette()
    assert palette[:9] + palette[-3:] == [0, 0, 0, 128, 0, 0, 0, 128, 0, 224, 224, 192]


def test_voc_reports_masks_beyond_its_limit(tmp_path, caplog):
    cells = np.kron(np.arange(18 * 26).reshape(18, 26), np.ones((2, 2), int))
    masks = [np.pad(cells == index, (0, 1)) for index in range(260)]
    write_dataset(tmp_path, "voc", {"a.png": make_masked_detections(masks)})
    np.testing.assert_equal(decode_masks(open_dataset(tmp_path).records[0]), masks)  # as boxes
    assert "6 masks" in caplog.text


@for_each_format
def test_thin_boxes_and_empty_masks_give_valid_objects(tmp_path, name):
    boxes = [5, 5, 5, 9], [0, 0, 0.3, 0.3], [52.6, 30, 60, 40], [10, 10, 20, 20]
    empty_masks = make_masked_detections(np.zeros((4, *SHAPE))).masks
    detections = make_detections(*((box, 0.5, 0) for box in boxes))
    for directory, masks in (tmp_path / "boxes", None), (tmp_path / "masks", empty_masks):
        write_dataset(directory, name, {"a.png": detections._replace(masks=masks)})
        dataset = open_dataset(directory)
        assert len(dataset.records[0].truth.boxes) == 3 and not list_warnings(dataset)
    assert [mask.sum() for mask in decode_masks(dataset.records[0])] == [1, 7, 100]


@for_each_format
def test_any_file_names_give_distinct_labelled_images(tmp_path, name):
    stems = ["img 1", "a", "A", "a.png", "café", "cafe\u0301", "../../up", "b\\c", "d\ne", " f "]
    stems += ["", ".g", "README", "classes", "classes.txt", "c:", os.fsdecode(b"\xe9")]
    file_names = ["a.jpg", "é" * 200 + ".png", *(f"{stem}.png" for stem in stems)][::-1]
    file_names += ["h.detections.jpg"]
    images = {
        file_name: make_detections(([index, 0, index + 5, 5], 0.5, 0))
        for index, file_name in enumerate(file_names)
    }
    write_dataset(tmp_path / "out", name, images)
    dataset = open_dataset(tmp_path / "out", "train")
    assert not list_warnings(dataset) and [*tmp_path.iterdir()] == [tmp_path / "out"]
    assert len({record.id.casefold() for record in dataset.records}) == len(images)
    for record in dataset.records:
        seed = round(float(record.truth.boxes[0, 0]))
        np.testing.assert_array_equal(record.load(), make_noise_image(*SHAPE, seed))


@for_each_format
def test_existing_files_and_invalid_classes_are_refused(tmp_path, name):
    for classes in ["a\nb"], ["a", " "]:
        with pytest.raises(InputError, match="class"):
            write_dataset(tmp_path, name, {"a.png": make_detections()}, classes)
    label_file = write_file(tmp_path / "a.json", json.dumps({}))
    with pytest.raises(InputError, match=label_file.name):
        write_dataset(tmp_path, name, {"a.png": make_detections()})
    assert [*tmp_path.iterdir()] == [label_file]


@pytest.mark.parametrize("name", ["voc", "yolo"])
def test_failed_write_leaves_a_dataset_of_the_earlier_images(tmp_path, name):
    detections, encoded = (
        make_detections(([1, 1, 9, 9], 0.5, 0)),
        encode_image(make_noise_image(*SHAPE)),
    )
    with pytest.raises(OSError), FORMATS[name].make_writer(tmp_path, CLASSES, "") as writer:
        writer.add_image("a.jpg", encoded, SHAPE, detections)
        (label_file,) = {*tmp_path.rglob("a.*")} - {*tmp_path.rglob("a.jpg")}
        label_file.with_stem("b").mkdir()
        writer.add_image("b.jpg", encoded, SHAPE, detections)
    assert [record.id for record in open_dataset(tmp_path).records] == ["a"]
    assert not [*tmp_path.rglob("b.jpg")]


@pytest.mark.parametrize(
    ("mode", "image_format", "orientation", "is_copied"),
    [
        ("RGB", "JPEG", None, True),
        ("L", "PNG", 1, True),
        ("RGB", "JPEG", 6, False),
        ("CMYK", "JPEG", None, False),
        ("RGBA", "PNG", None, False),
        ("I;16", "PNG", None, False),
        ("RGB", "TIFF", None, False),
    ],
)
def test_portable_image_needs_no_decoding_policy(
    tmp_path, mode, image_format, orientation, is_copied
):
    image, exif = Image.radial_gradient("L").crop((60, 90, 120, 130)), Image.Exif()
    exif.update({0x0112: orientation} if orientation else {})
    converted, path = image.convert(mode), tmp_path / "a.gif"
    if mode == "RGBA":
        converted.putalpha(image)
    converted.save(path, image_format, exif=exif)
    suffix, encoded = make_portable_image(path)
    assert (encoded == path.read_bytes()) == is_copied
    assert suffix == (".jpg" if image_format == "JPEG" else ".png")
    opencv_pixels = cv2.imdecode(np.frombuffer(encoded, np.uint8), cv2.IMREAD_COLOR_RGB)
    for pixels in opencv_pixels, np.array(Image.open(io.BytesIO(encoded)).convert("RGB")):
        np.testing.assert_allclose(pixels, read_image(path), atol=3 * (suffix == ".jpg"))
