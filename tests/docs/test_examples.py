"""Every Python example in the docs runs, on tiny files with the names that it uses."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import scipy.io
from safetensors.numpy import save_file

from rcnn_jax.nets.importers.hub import read_tensors
from tests.data.writers import (
    add_image,
    add_split,
    encode_image,
    make_noise_image,
    make_object_xml,
    write_file,
)
from tests.docs import run_examples
from tests.docs.run_examples import ROOT, list_examples

REFERENCE = ROOT / "tests" / "reference"
PAGES = [
    page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if list_examples(page)
]


def write_data(directory):
    write_file(directory / "photo.jpg", encode_image(make_noise_image(60, 80)))
    voc, indices = directory / "VOCdevkit" / "VOC2007", np.zeros((40, 60), np.uint8)
    indices[5:20, 10:30] = 1
    add_image(voc, "000001", make_object_xml("cat"))
    for split in ("trainval", "test"):
        add_split(voc, split, "000001\n")
    write_file(voc / "ImageSets/Segmentation/train.txt", "000001\n")
    write_file(voc / "SegmentationObject/000001.png", encode_image(indices, "PNG"))
    write_file(directory / "results/VOC2007/Main/comp4_det_test_cat.txt", "000001 0.9 11 6 30 20\n")

    boxes, cells = np.array([[1.0, 1, 20, 30]]), np.empty((2, 2), object)
    cells[0], cells[1] = [boxes, boxes], ["000001", "000002"]
    scipy.io.savemat(directory / "voc_2007_test.mat", {"boxes": cells[0], "images": cells[1]})
    (directory / "mcg").mkdir()
    scipy.io.savemat(directory / "mcg/000001.mat", {"boxes": boxes})


def write_models(directory):
    shutil.copytree(REFERENCE / "format1/methods/faster", directory / "my-model")
    shutil.copytree(REFERENCE / "format1/methods/rcnn", directory / "runs/demo/model")
    for name in ("maskrcnn_resnet50_fpn_coco-bf2d0c1e.pth", "mine.pth"):
        shutil.copy(REFERENCE / "mask_resnet18.pth", directory / name)
    cached_weights = directory / "rcnn-jax/weights/timm/resnet18.a1_in1k/model.safetensors"
    cached_weights.parent.mkdir(parents=True)
    save_file(read_tensors(REFERENCE / "resnet18_zip.pth"), cached_weights)


@pytest.fixture(scope="module")
def tracebacks(tmp_path_factory, quick_compilation):
    directory = tmp_path_factory.mktemp("examples")
    write_data(directory)
    write_models(directory)
    search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = {"PYTHONPATH": search_path, "XDG_CACHE_HOME": str(directory)}
    process = subprocess.run(
        [sys.executable, run_examples.__file__, *map(str, PAGES)],
        cwd=directory,
        env=os.environ | environment | {"HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_without_extras(tracebacks, page):
    assert tracebacks[str(page)] is None, tracebacks[str(page)]
