"""Seeded corruption of each kind of input file gives either a result or an ``InputError``."""

import io
import json
import os
import re
import shutil
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import scipy.io

import rcnn_jax
from benchmarks.label_writers import LABEL_WRITERS
from rcnn_jax import InputError, open_dataset, stages
from rcnn_jax.data.label_maps import write_label_map
from rcnn_jax.data.rle import encode_patch
from rcnn_jax.evaluation import evaluate, read_detections
from rcnn_jax.nets import load_weights
from rcnn_jax.proposals import read_proposals
from rcnn_jax.proposals.masks import read_masks
from tests.data.shape_files import SHAPE_FILES
from tests.data.writers import (
    add_image,
    add_split,
    encode_image,
    make_noise_image,
    make_object_xml,
    write_coco,
    write_file,
)

ROUND_COUNT = int(os.environ.get("RCNN_JAX_FUZZ_ROUNDS", 25))
REFERENCE = Path(__file__).parent / "reference"
TOKEN = re.compile(rb'"[^"]*"|\[[^][]*\]|[\w.-]+')
EDGE_TOKENS = [
    *(b"null", b"true", b"[]", b"{}", b'""', b'"x"', b"[[]]", b"[1]", b"-1", b"0", b"0.5"),
    *(b"1e39", b"1e999", b"NaN", b"9999999999", b"1e-50", b"\xff", b"\0", b""),
]
RLE = encode_patch(np.ones((15, 20), bool), top=5, left=10, shape=(40, 60))


def corrupt_bytes(content, rng):
    if content.isascii() and rng.random() < 0.8:
        start, end = rng.choice([match.span() for match in TOKEN.finditer(content)])
        return content[:start] + EDGE_TOKENS[rng.integers(len(EDGE_TOKENS))] + content[end:]
    start = int(len(content) * rng.random() ** 3)  # biased towards the header
    end = rng.choice([start, start + 1, start + 4, len(content)])
    return content[:start] + rng.bytes(rng.choice([0, 1, 4])) + content[end:]


def check_dataset(root, split=None):
    for record in open_dataset(root, split).records:
        assert record.load().shape == (record.height, record.width, 3)
        assert np.isfinite(record.truth.boxes).all()
        assert not record.masks or len(record.masks()) == len(record.truth.boxes)


# Each case returns the files to corrupt, and a function that reads the file that it is given.
def make_voc_case(root):
    xml = add_image(root, "a", make_object_xml(extra="<difficult>0</difficult>"))
    indices = np.pad(np.ones((15, 20)), ((5, 20), (10, 30)))
    write_label_map(mask := root / "SegmentationObject/a.png", indices)
    files = xml, mask, add_split(root, "val", "a\n"), root / "JPEGImages/a.jpg"
    return files, lambda _: check_dataset(root, "val")


def make_coco_case(root):
    path = write_coco(root, {"area": 9, "iscrowd": 0}, {"segmentation": RLE})
    return [path], lambda _: check_dataset(root)


def make_yolo_case(root):
    files = (
        write_file(root / "data.yaml", "train: images/train\nnc: 2\nnames: [cat, dog]\n"),
        write_file(root / "labels/train/a.txt", "0 0.5 0.5 0.2 0.2\n1 0.1 0.1 0.5 0.1 0.5 0.6\n"),
        write_file(
            root / "images/train/a.png",
            encode_image(make_noise_image(40, 60), "PNG", orientation=6),
        ),
    )
    return files, lambda _: check_dataset(root)


def make_label_files_case(root, name):
    image = write_file(root / "a.jpg", encode_image(make_noise_image(40, 60)))
    LABEL_WRITERS[name](root, {"a.jpg": [(10, 5, 30, 20)]}, (40, 60))
    files = [path for path in sorted(root.rglob("*.*")) if path != image]
    return files, lambda _: check_dataset(f"{name}:{root}")


def make_shapes_case(root):
    files = [write_file(root / name / name, text) for name, text in SHAPE_FILES.items()]
    for path in files:
        write_file(path.with_name("a.jpg"), encode_image(make_noise_image(40, 60)))
    return files, lambda path: check_dataset(path.parent)


def make_results_case(root):
    dataset = open_dataset(write_coco(root, {}))
    native_row = {
        "image": "a.jpg",
        "label": "cat",
        "score": 0.5,
        "box": [1, 2, 30, 20],
        "mask": RLE,
    }
    coco_row = {"image_id": 7, "category_id": 3, "score": 0.5, "bbox": [1, 2, 30, 20]}
    files = (
        write_file(root / "native.json", json.dumps([native_row])),
        write_file(root / "coco.json", json.dumps([coco_row | {"segmentation": RLE}])),
        write_file(root / "devkit/comp4_det_val_cat.txt", "a 0.5 1 2 30 20\n"),
        write_file(root / "boxes/a.txt", "0 0.5 0.5 0.2 0.2 0.9\n"),
        write_file(root / "segments/a.txt", "1 0.1 0.1 0.5 0.1 0.5 0.6 0.9\n"),
    )
    paths = *files[:2], root / "devkit", root / "boxes", root / "segments"
    return files, lambda _: [evaluate(dataset, read_detections(path, dataset)) for path in paths]


def make_proposals_case(root):
    def write_mat(name, **variables):
        scipy.io.savemat(file := io.BytesIO(), variables, do_compression=True)
        return write_file(root / name, file.getvalue())

    boxes, cells = np.float32([[1, 1, 9, 9], [2, 2, 5, 5]]), np.empty((2, 1), object)
    cells[0, 0], cells[1, 0] = boxes, "a"
    np.savez(root / "a.npz", a=boxes)
    files = root / "a.npz", write_mat("a.mat", boxes=cells[0], images=cells[1])
    masks = write_mat("masks.mat", masks=make_noise_image(6, 8) > 99)
    return [*files, masks], lambda _: (
        [read_proposals(path, ["a"]) for path in files],
        read_masks(masks, (6, 8), None),
    )


def make_weights_case(root):
    files = [Path(shutil.copy(path, root)) for path in sorted(REFERENCE.glob("resnet18_*.pth"))]
    return files, load_weights


def make_saved_state_case(root):
    def read_file(_):
        with stages.open_run(root / "run"):
            rcnn_jax.load(root / "model")

    shutil.copytree(REFERENCE / "format1", root, dirs_exist_ok=True)
    return [root / "model/model.json", root / "run/run.json"], read_file


@pytest.mark.parametrize(
    "make_case",
    [
        make_voc_case,
        make_coco_case,
        make_yolo_case,
        *(
            pytest.param(partial(make_label_files_case, name=name), id=name)
            for name in LABEL_WRITERS
        ),
        make_shapes_case,
        make_results_case,
        make_proposals_case,
        make_weights_case,
        make_saved_state_case,
    ],
)
def test_corrupt_input_raises_only_input_error(make_case, tmp_path):
    files, read_file = make_case(tmp_path)
    for path in files:
        read_file(path)
        original = path.read_bytes()
        for seed in range(ROUND_COUNT):
            path.write_bytes(content := corrupt_bytes(original, np.random.default_rng(seed)))
            try:
                with suppress(InputError):
                    read_file(path)
            except Exception as error:
                raise AssertionError(f"{path.name}, seed {seed}: {content[:2000]!r}") from error
        path.write_bytes(original)
