"""``Model.predict``: its sources, options and results."""

import gc
import io
import json
import math
import subprocess
import sys
import weakref
from itertools import count, islice
from pathlib import Path

import cv2
import jax.numpy as jnp
import numpy as np
import pycocotools.mask
import pytest
import supervision
from PIL import ExifTags, Image, ImageOps, ImageSequence

from rcnn_jax import InputError, paste_masks, read_image
from rcnn_jax.model import Result
from rcnn_jax.model.sources import SourceImage
from rcnn_jax.report import draw_detections
from tests.data.video_files import make_frames, write_video_file
from tests.data.writers import encode_image, make_noise_image, write_file
from tests.evaluation.helpers import make_detections
from tests.model.fakes import FakeModel

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")

PIXELS = make_noise_image(24, 32)


@pytest.fixture
def model():
    return FakeModel()


@pytest.fixture
def result():
    rows = ([1, 2, 20, 15], 0.9, 1), ([10, 3, 30, 22], 0.6, 0), ([0, 8, 9, 24], 0.3, 1)
    masks = np.random.default_rng(0).random((3, 6, 6), np.float32)
    source = SourceImage(lambda: PIXELS, Path("clip.mp4"), 5, 0.2)
    return Result(make_detections(*rows)._replace(masks=masks), ("cat", "dog"), (24, 32), source)


def predict_pixels(model, source):
    (result,) = model.predict(source)
    np.testing.assert_array_equal(result.image, model.images[-1])
    return result.image


def list_left_edges(results):
    return [result.boxes[0, 0] for result in results]


def test_mixed_sources_yield_results_in_order(model, tmp_path):
    frames = make_frames(12)
    write_file(tmp_path / "a.png", encode_image(frames[0], "PNG"))
    write_video_file(tmp_path / "b.mp4", frames[1:4], rate=10)
    write_file(tmp_path / "sub/c.png", encode_image(frames[4, :30], "PNG"))
    write_file(tmp_path / "sub/notes.txt", "")
    last_path = write_file(tmp_path / ".d.png", encode_image(frames[11], "PNG"))
    sources = tmp_path, Image.fromarray(frames[5]), frames[6, :40], frames[7:10]
    results = [*model.predict(iter([*sources, jnp.asarray(frames[10]), str(last_path)]))]
    assert list_left_edges(results) == [*range(2, 14)]
    origins = [(result.path, result.frame_index, result.timestamp) for result in results]
    assert origins[:2] == [(tmp_path / "a.png", None, None), (tmp_path / "b.mp4", 0, 0)]
    assert origins[3] == (tmp_path / "b.mp4", 2, 0.2) and origins[5] == (None, None, None)
    assert [result.image_shape[0] for result in results[3:8]] == [48, 30, 48, 40, 48]
    assert list_left_edges(model.predict(np.array([str(last_path)] * 2))) == [13, 13]
    strided = model.predict(tmp_path / "b.mp4", frame_stride=2)
    assert [(result.frame_index, result.boxes[0, 0]) for result in strided] == [(0, 3), (2, 5)]


@pytest.mark.parametrize("is_loaded", [False, True])
@pytest.mark.parametrize(
    ("mode", "suffix"),
    [
        *((mode, "png") for mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")),
        *(("RGB", suffix) for suffix in ("jpg", "webp", "tif", "avif")),
        *(("CMYK", "jpg"), ("LAB", "tif"), ("PA", "tif"), ("I", "tif"), ("P", "gif")),
    ],
)
def test_pillow_image_gives_the_pixels_of_its_file(model, tmp_path, mode, suffix, is_loaded):
    image = Image.fromarray(np.dstack([PIXELS, PIXELS[::-1, :, 0]]))
    if mode.startswith("I"):
        image = Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 16)
    path, exif = tmp_path / f"a.{suffix}", Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image.convert("RGB" if mode == "LAB" else image.mode).convert(mode).save(path, exif=exif)
    with Image.open(path) as image:
        if is_loaded:
            image.load()
        for _ in range(2):
            np.testing.assert_array_equal(predict_pixels(model, image), read_image(path))
        assert next(model.predict(image)).path == path


@pytest.mark.parametrize("mode", sorted(set(Image.MODES) - {"F"}))
def test_every_pillow_mode_is_accepted(model, mode):
    assert predict_pixels(model, Image.new(mode, (5, 4))).shape == (4, 5, 3)


def test_pillow_image_is_rotated_once_and_keeps_its_frame_and_draft(model):
    image = Image.open(io.BytesIO(encode_image(PIXELS, "PNG", orientation=6)))
    expected = np.rot90(PIXELS, -1)
    for converted in ImageOps.exif_transpose(image), image.convert("RGB"):
        np.testing.assert_array_equal(predict_pixels(model, converted), expected)

    (first, *others), buffer = map(Image.fromarray, make_frames(3)), io.BytesIO()
    first.save(buffer, "TIFF", save_all=True, append_images=others)
    assert list_left_edges(model.predict(ImageSequence.Iterator(Image.open(buffer)))) == [2, 3, 4]

    image = Image.open(io.BytesIO(encode_image(PIXELS)))
    image.draft("RGB", (16, 12))
    assert predict_pixels(model, image).shape == (12, 16, 3)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("channels", [0, [0], [0, 1, 2], [0, 1, 2, 0]])
def test_array_gives_the_pixels_of_its_png(model, tmp_path, dtype, channels):
    array, path = PIXELS[..., channels].astype(dtype), tmp_path / "a.png"
    array *= 16 if dtype == np.uint16 else 1  # 12 bits, which Pillow would read as nearly black
    is_colour = np.size(channels) > 1
    cv2.imwrite(str(path), array[..., [2, 1, 0, 3][: len(channels)]] if is_colour else array)
    with Image.open(path) as image:
        for source in array, image:
            np.testing.assert_array_equal(predict_pixels(model, source), read_image(path))


def test_generator_may_reuse_its_buffer_and_close_its_images(model):
    def generate_images():
        buffer = np.empty((48, 64, 3), np.uint8)
        for buffer[:] in make_frames(4):
            yield buffer
            with Image.open(io.BytesIO(encode_image(buffer, "PNG"))) as image:
                yield image

    assert list_left_edges(model.predict(generate_images())) == [2, 2, 3, 3, 4, 4, 5, 5]


def test_endless_source_is_streamed_without_retaining_images(model):
    counter, references = count(), []
    gc.disable()  # Reference cycles would delay the release of large arrays.
    try:
        results = model.predict(PIXELS for _ in counter)
        for result in islice(results, 400):
            model.images.clear()
            references.append(weakref.ref(result.image))
        assert not any(reference() is not None for reference in references[:-150])
    finally:
        gc.enable()
    results.close()
    assert next(counter) < 400 + 150


def test_open_file_is_one_invalid_source(model):
    errors = []
    assert not [*model.predict(io.BytesIO(b"a\nb\n"), on_error=errors.append)]
    assert len(errors) == 1 and "Image.open" in str(errors[0])


def test_unfinished_stream_prints_nothing_at_exit():
    script = (
        "from rcnn_jax.training.prefetch import prefetch\n"
        "results = prefetch(str, range(99)); next(results)"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).stderr == b""


def test_unreadable_input_raises_after_earlier_results_or_calls_on_error(model, tmp_path):
    names = "a.jpg", "b.png", "c.mp4", "d.png", "e.png"
    for name in names:
        write_file(tmp_path / name, encode_image(PIXELS) if name[0] in "bd" else "corrupt")
    events = []
    with pytest.raises(InputError, match=r"c\.mp4"):
        events.extend(model.predict([tmp_path / name for name in names[1:]]))
    assert [result.path.name for result in events] == ["b.png"]
    events.clear()
    for result in model.predict(tmp_path, on_error=lambda error: events.append(str(error))):
        events.append(str(result.path))
    assert all(name in event for name, event in zip(names, events, strict=True))


def make_closed_image():
    with Image.open(io.BytesIO(encode_image(PIXELS))) as image:
        return image


@pytest.mark.parametrize(
    ("source", "expected_text"),
    [
        ("missing.jpg", "missing.jpg"),
        (".", "no images"),
        ("", "empty"),
        ("rtsp://camera.invalid/a.mp4", "URL"),
        (0, "got 0"),
        (b"bytes", "bytes"),
        ([PIXELS, None], r"source\[1\]"),
        (PIXELS / 255, "float64"),
        (PIXELS.transpose(2, 0, 1), r"\(3, 24, 32\)"),
        (PIXELS[:0], r"\(0, 32, 3\)"),
        (Image.new("F", (4, 4)), "32-bit"),
        (make_closed_image(), "closed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_source_is_named(model, tmp_path, monkeypatch, source, expected_text):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=expected_text):
        list(model.predict(source))


@pytest.mark.parametrize(
    ("options", "expected_labels"),
    [
        ({}, [1]),
        ({"threshold": 0.5}, [1, 0]),
        ({"threshold": 0, "classes": "unicorn"}, [0]),
        ({"threshold": 0, "classes": np.int32(0)}, [0]),
        ({"threshold": 0, "classes": iter(["cell", 0])}, [1, 0]),
        ({"classes": []}, []),
    ],
)
def test_options_select_detections(model, options, expected_labels):
    model.threshold = 0.7
    assert next(model.predict(PIXELS, **options)).labels.tolist() == expected_labels


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("classes", value) for value in ("dog", 2, -1)),
        *(("threshold", value) for value in (math.nan, 50)),
        *(("frame_stride", value) for value in (0, 1.5)),
        ("tile", 8),
    ],
)
def test_invalid_option_raises_before_iteration(model, name, value):
    with pytest.raises(InputError, match=f"{name}.*{value}|{value}.*{name}"):
        model.predict(PIXELS, **{name: value})


@pytest.mark.parametrize(
    ("index", "rows"),
    [
        (np.array([True, False, True]), [0, 2]),
        (jnp.array([False, True, True]), [1, 2]),
        (slice(None, None, -1), [2, 1, 0]),
        ([1, 2, 0, 1], [1, 2, 0, 1]),
        (-1, [2]),
        ([], []),
    ],
)
def test_indexing_keeps_all_fields_and_conversions_aligned(result, index, rows):
    masks = np.asarray(paste_masks(result.detections.masks, result.boxes, (24, 32)) >= 0.5)[rows]
    names = [["dog", "cat", "dog"][row] for row in rows]
    subset = result[index]
    assert len(subset) == len(rows) and subset.class_names.tolist() == names
    np.testing.assert_array_equal(subset.boxes, result.boxes[rows])
    np.testing.assert_array_equal(subset.masks, masks, strict=True)

    records = json.loads(json.dumps(subset.to_records()))
    for record, row, name, mask in zip(records, rows, names, masks, strict=True):
        np.testing.assert_array_equal(pycocotools.mask.decode(record.pop("mask")), mask)
        expected = {"image": "clip.mp4", "frame_index": 5, "timestamp": 0.2, "label": name}
        assert record == expected | {"score": result.scores[row], "box": [*result.boxes[row]]}

    converted = subset.to_supervision()
    arrays = converted.xyxy, converted.confidence, converted.class_id, converted.mask
    np.testing.assert_equal(arrays, (subset.boxes, subset.scores, subset.labels, masks))
    assert converted["class_name"].tolist() == names
    for annotator in supervision.MaskAnnotator(), supervision.LabelAnnotator():
        annotator.annotate(PIXELS.copy(), converted)


def test_result_iterates_draws_and_describes_itself(result):
    assert [single.scores.tolist() for single in result] == result.scores[:, None].tolist()
    assert len(result[result.class_names == "dog"]) == 2 and "'dog': 2" in repr(result)
    expected = draw_detections(PIXELS, result.detections, result.classes)
    np.testing.assert_array_equal(result.draw(), expected)
    np.testing.assert_array_equal(result[:0].draw(), make_noise_image(24, 32))
    for index in (3, [True, False], None):
        with pytest.raises(IndexError):
            result[index]
