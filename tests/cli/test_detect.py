"""``rcnn-jax detect`` with a fake model, which detects the non-black pixels of an image."""

import json
import os
import shutil
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from rcnn_jax.cli import detect, model_loading
from rcnn_jax.data import open_dataset, read_image
from rcnn_jax.data.videos import read_frames
from tests.data.video_files import make_frames, write_video_file
from tests.data.writers import encode_image
from tests.model.fakes import FakeModel

BOXES = {"a.png": [10, 20, 50, 60], "sub/a.png": [30, 5, 70, 25], "café 2.png": [0, 0, 40, 40]}


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    """Install the fake model, and write photos/ and truth.json, whose ids are in another order."""
    model = FakeModel()
    monkeypatch.setattr(model_loading, "load", lambda path: model.paths.append(path) or model)
    monkeypatch.chdir(tmp_path)
    Path("photos/sub").mkdir(parents=True)
    coco = {"info": {}, "images": [], "annotations": []}
    for image_id, (name, (x1, y1, x2, y2)) in zip((3, 1, 2), BOXES.items(), strict=True):
        pixels = np.zeros((64, 80, 3), np.uint8)
        pixels[y1:y2, x1:x2] = 200
        Image.fromarray(pixels).save(Path("photos", name))
        coco["images"].append({"id": image_id, "file_name": name, "height": 64, "width": 80})
        coco["annotations"].append(
            {"id": image_id, "image_id": image_id, "category_id": 2, "iscrowd": 0, "area": 900}
            | {
                "bbox": [x1, y1, x2 - x1, y2 - y1],
                "segmentation": [[x1, y1, x2, y1, x2, y2, x1, y2]],
            }
        )
    coco["categories"] = [{"id": 2, "name": "cell"}, {"id": 1, "name": "dust"}]
    Path("truth.json").write_text(json.dumps(coco))
    return model


def read_json(path):
    return json.loads(Path(path).read_text())


def read_all_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_default_model_is_packaged_and_default_output_is_stdout(model, run_command, capsys):
    run_command("detect photos/a.png")
    assert "photos/a.png\tcell\t0.900\t10.0 20.0 50.0 60.0\n" in capsys.readouterr().out
    run_command("detect photos/a.png --model m --threshold=-inf --tile 64")
    assert model.paths == [None, "m"]
    assert model.tiles == [None, 64]


@pytest.mark.parametrize(("options", "expected_count"), [("", 1), ("--threshold=-inf", 2)])
def test_threshold_defaults_to_model_threshold(model, run_command, options, expected_count):
    model.threshold = 0.7
    run_command(f"detect photos/a.png --json out.json {options}")
    assert len(read_json("out.json")) == expected_count


def test_coco_results_are_accepted_by_evaluate_and_pycocotools(run_command, pop_warnings, capsys):
    shutil.copy("photos/a.png", "photos/unlisted.png")
    run_command("detect photos --coco coco.json --annotations truth.json --json out.json")
    image_warning, class_warning = pop_warnings()
    assert "photos/unlisted.png" in image_warning and "unicorn" in class_warning
    assert (len(read_json("coco.json")), len(read_json("out.json"))) == (3, 8)
    assert capsys.readouterr().out == ""
    run_command("evaluate truth.json --detections coco.json --json scores.json")
    assert read_json("scores.json")["map"] == pytest.approx(1)
    ground_truth = COCO("truth.json")
    for iou_type in ("bbox", "segm"):
        evaluator = COCOeval(ground_truth, ground_truth.loadRes("coco.json"), iou_type)
        evaluator.evaluate(), evaluator.accumulate(), evaluator.summarize()
        assert evaluator.stats[2] == pytest.approx(1)  # AP75, because pasting rounds the corners


def test_coco_ids_without_annotations_are_sequential(run_command, run_failing_command):
    run_command("detect photos --coco coco.json")
    entries = read_json("coco.json")
    images = {(entry["image_id"], entry["file_name"]) for entry in entries}
    assert images == set(enumerate(sorted(f"photos/{name}" for name in BOXES), start=1))
    categories = {(entry["category_id"], entry["category_name"]) for entry in entries}
    assert categories == {(1, "unicorn"), (2, "cell")}
    # These ids exist in truth.json too, where they mean other images.
    assert "--annotations" in run_failing_command("evaluate truth.json --detections coco.json")


def test_unreadable_image_is_reported_and_others_are_processed(run_failing_command, pop_warnings):
    Path("photos/broken.jpg").write_text("not an image")
    for _ in range(2):  # The second run must skip the visualizations of the first.
        run_failing_command("detect photos --coco coco.json --draw photos")
        (warning,) = pop_warnings()
        assert "broken.jpg" in warning and len(read_json("coco.json")) == 6
    assert all(Path("photos", f"{name}.detections.jpg").is_file() for name in BOXES)


@pytest.mark.parametrize(
    ("arguments", "expected_name"),
    [
        ("photos --threshold nan", "--threshold"),
        ("photos --threshold 50", "--threshold"),
        ("photos --tile 0", "tile"),
        ("photos --annotations truth.json", "--coco"),
        ("photos --coco x.json --annotations missing.json", "missing.json"),
        ("photos --coco truth.json --annotations truth.json", "truth.json"),
        ("photos --coco truth.json", "truth.json"),
        ("photos --coco photos/a.png", "photos/a.png"),
        ("photos --coco new.png", "new.png"),
        ("photos --coco x.json --json photos/../x.json", "--json"),
        ("photos --json classes.txt", "classes.txt"),
        ("photos --json classes.txt/out.json", "classes.txt"),
        ("photos --json /proc/out.json", "/proc"),
        ("photos --draw truth.json", "truth.json"),
        ("photos --draw out.mp4", "out.mp4"),
        ("photos --rounds 2", "--rounds"),
        ("photos --classes cell dog", "dog"),
        ("photos --frame-stride 0", "--frame-stride"),
        ("photos --json new.mp4", "new.mp4"),
        ("photos --labels photos", "photos"),
        ("photos --labels . --label-format yolo", "not empty"),
        ("photos --labels truth.json", "truth.json"),
        ("photos --label-format voc", "--labels"),
        ("photos --labels out --json out/data.yaml", "--labels"),
        ("a.mp4 a.mp4.detections.mp4 --draw .", "a.mp4.detections.mp4"),
        ("scan --json scan", "scan"),
        ("scan --coco x.json --annotations truth.json", "scan"),
        ("a.jpg a.jpg.detections.jpg --draw .", "a.jpg.detections.jpg"),
        ("a.jpg photos/a.png --coco x.json --annotations truth.json", "a.jpg"),
    ],
)
def test_invalid_options_fail_before_inference(
    model, run_failing_command, arguments, expected_name
):
    for name in ("scan", "a.jpg", "a.jpg.detections.jpg", "a.mp4", "a.mp4.detections.mp4"):
        shutil.copy("photos/a.png", name)
    Path("classes.txt").write_text("cell\n")
    original_files = read_all_files()
    assert expected_name in run_failing_command(f"detect {arguments}")
    assert read_all_files() == original_files and not model.images


def test_overlong_output_name_fails_before_inference(model, run_command):
    name, original_files = f"{'x' * 300}.json", read_all_files()
    with pytest.raises(SystemExit, match=name):  # InputError or OSError, by Python version
        run_command(f"detect photos --json {name}")
    assert read_all_files() == original_files and not model.images


def test_refinement_options_are_passed_to_model(model, run_command):
    model.params["bbox"] = {}
    run_command("detect photos --rounds 2 --voting coco --flip off")
    assert model.refinements == {"rounds": 2, "voting": "coco", "flip": False}


def interrupt_after_two_images(results, *arguments, **options):
    yield from islice(results, 2)
    raise KeyboardInterrupt


def test_interruption_keeps_finished_images(run_command, monkeypatch):
    monkeypatch.setattr(detect, "track_progress", interrupt_after_two_images)
    with pytest.raises(SystemExit, match="130"):
        run_command("detect photos --json out.json")
    images = {entry["image"] for entry in read_json("out.json")}
    assert images == {"photos/a.png", "photos/café 2.png"}
    assert not [*Path().glob(".*")]

    previous_content = Path("out.json").read_text()
    with pytest.raises(SystemExit, match="130"):
        run_command("detect photos/sub photos/a.png --json out.json")
    (partial_path,) = Path().glob("out.partial-*.json")
    assert Path("out.json").read_text() == previous_content and len(read_json(partial_path)) == 4


def test_only_previous_outputs_are_overwritten(run_command, run_failing_command):
    results = [{"image_id": 1, "category_id": 1, "bbox": [0, 0, 1, 1], "score": 1}]
    for name, content in {"other_tool.json": json.dumps(results), "empty_label.txt": ""}.items():
        Path(name).write_text(content)
        assert name in run_failing_command(f"detect photos --coco {name}")
        assert Path(name).read_text() == content
    for _ in range(2):
        run_command("detect photos --coco coco.json --json out.json")
    assert len(read_json("coco.json")) == len(read_json("out.json")) == 6


def test_long_and_non_utf8_file_names_are_supported(run_command, capsys):
    Path("inputs").mkdir()
    for name in ("x" * 250 + ".png", "x" * 249 + "y.png", os.fsdecode(b"caf\xe9.png")):
        shutil.copy("photos/a.png", Path("inputs", name))
    run_command("detect inputs --draw drawn")
    assert len(capsys.readouterr().out.splitlines()) == 6 and len([*Path("drawn").iterdir()]) == 3


def test_every_image_in_directory_is_read_or_reported(run_failing_command, pop_warnings):
    for suffix in ("gif", "jp2", "avif"):
        Image.open("photos/a.png").save(f"photos/b.{suffix}")
    for name in ("phone.heic", "a.heic"):  # a.heic is skipped, because a.png is its conversion.
        Path("photos", name).write_bytes(b"\0\0\0\x18ftypheic")
    run_failing_command("detect photos --json out.json")
    (warning,) = pop_warnings()
    assert "phone.heic" in warning
    assert len({entry["image"] for entry in read_json("out.json")}) == 6


def test_evaluate_flags_detections_filtered_by_threshold(model, run_command, capsys):
    model.classes, suggested_command = ("dust", "cell"), "rcnn-jax evaluate truth.json --model"
    for threshold, expected_threshold in (("0.4", 0.4), ("-inf", None)):
        run_command(f"detect photos --json out.json --threshold={threshold}")
        run_command("evaluate truth.json --detections out.json --json scores.json")
        assert read_json("scores.json")["detection_threshold"] == expected_threshold
        assert (suggested_command in capsys.readouterr().out) == (expected_threshold is not None)


def test_classes_option_filters_detections(run_command):
    run_command("detect photos --json out.json --classes unicorn")
    assert [entry["label"] for entry in read_json("out.json")] == ["unicorn"] * 3


def test_video_frames_are_listed_and_drawn(run_command, capsys):
    frames = make_frames(6)
    write_video_file("photos/sub/clip.mov", frames, rate=10)
    for _ in range(2):  # The second run must skip the video that the first one drew.
        run_command("detect photos --json out.json --coco coco.json --draw photos --frame-stride 2")
    entries = [entry for entry in read_json("out.json") if entry["image"].endswith(".mov")]
    times = [(entry["frame_index"], entry["timestamp"]) for entry in entries[::2]]
    assert times == [(0, 0), (2, 0.2), (4, 0.4)] and len(read_json("out.json")) == 12
    ids = {entry["image_id"]: entry.get("frame_index") for entry in read_json("coco.json")}
    assert ids == {1: None, 2: None, 3: None, 4: 0, 5: 2, 6: 4}
    drawn_frames = [*read_frames(Path("photos/sub/clip.mov.detections.mp4"))]
    assert [frame.timestamp for frame in drawn_frames] == [0, 0.2, 0.4]
    assert np.ptp(drawn_frames[0].load(), axis=2).max() > 50  # The input is grey.

    run_command("detect photos/sub/clip.mov --classes cell")
    assert capsys.readouterr().out.splitlines()[-1].split("\t")[4:] == ["5", "0.5"]


def test_video_is_omitted_from_coco_results_with_annotations(run_command, pop_warnings):
    write_video_file("photos/a.mp4", make_frames(2))
    run_command("detect photos --coco coco.json --annotations truth.json")
    assert "a.mp4" in pop_warnings()[0] and len(read_json("coco.json")) == 3


def test_damaged_videos_are_reported_and_other_frames_are_kept(run_failing_command, pop_warnings):
    content = write_video_file("photos/b.mkv", make_frames(40), rate=5).read_bytes()
    Path("photos/b.mkv").write_bytes(content[: len(content) * 3 // 4])
    Path("photos/c.mp4").write_text("not a video")
    run_failing_command("detect photos --json out.json --draw drawn --classes cell")
    truncation_warning, format_warning = pop_warnings()
    assert "b.mkv" in truncation_warning and "c.mp4" in format_warning
    frame_count = len(read_json("out.json")) - len(BOXES)
    assert 0 < frame_count == len([*read_frames(Path("drawn/b.mkv.detections.mp4"))]) < 40
    assert not Path("drawn/c.mp4.detections.mp4").exists()


def test_interruption_keeps_labels_and_leaves_no_partial_video(run_command, monkeypatch):
    write_video_file("clip.mp4", make_frames(6))
    monkeypatch.setattr(detect, "track_progress", interrupt_after_two_images)
    with pytest.raises(SystemExit, match="130"):
        run_command("detect clip.mp4 --draw drawn --labels labels")
    assert not [*Path("drawn").iterdir()]
    assert [record.id for record in open_dataset("labels").records] == [
        "clip_000000",
        "clip_000001",
    ]


@pytest.mark.parametrize("label_format", ["voc", "coco", "yolo"])
def test_labels_are_read_back_and_never_replaced(
    run_command, run_failing_command, capsys, label_format
):
    pixels = read_image("photos/a.png")
    Path("photos/a.webp").write_bytes(encode_image(np.zeros_like(pixels), "WEBP"))
    Path("photos/phone.png").write_bytes(encode_image(np.rot90(pixels), "PNG", orientation=6))
    write_video_file("photos/clip.mp4", make_frames(2))
    command = f"detect photos --labels out --label-format {label_format} --classes cell"
    run_command(command)
    assert capsys.readouterr().out == ""

    dataset = open_dataset("out")
    records = {record.id: record for record in dataset.records}
    assert [*records] == ["a", "a_2", "café 2", "clip_000000", "clip_000001", "phone", "sub_a"]
    assert dataset.has_masks and not len(records["a_2"].truth.boxes)
    assert {problem.kind for problem in dataset.problem_records} - {"classes_without_objects"} == {
        "model_labelled"
    }
    assert records["a"].path.read_bytes() == Path("photos/a.png").read_bytes()
    for record in records["a"], records["phone"]:
        np.testing.assert_array_equal(Image.open(record.path), pixels)  # which ignores EXIF
        np.testing.assert_allclose(record.truth.boxes, [BOXES["a.png"]], atol=1.001)
        assert dataset.classes[record.truth.labels[0]] == "cell"
    assert "Model-labelled" in Path("out/README.md").read_text()
    run_command("check out")

    original_files = read_all_files()
    assert "out" in run_failing_command(command)
    assert read_all_files() == original_files
