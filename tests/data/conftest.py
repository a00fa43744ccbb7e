import json
import os
import subprocess
import sys

import filelock
import numpy as np
import pytest

from tests.data.tfds_archives import disable_tfds_network
from tests.data.writers import encode_image, make_coco_content, make_object_xml, write_file


@pytest.fixture
def write_boxes(tmp_path):
    def write_dataset(format, boxes, *, height, width):
        """Write one image with the zero-based ``boxes``."""
        write_file(tmp_path / "a.png", encode_image(np.zeros((height, width), np.uint8), "PNG"))
        starts, sizes = boxes[:, :2], boxes[:, 2:] - boxes[:, :2]
        if format == "voc":
            objects = "".join(make_object_xml("cat", box) for box in np.add(boxes, [1, 1, 0, 0]))
            write_file(tmp_path / "a.xml", f"<annotation>{objects}</annotation>")
        elif format == "coco":
            rows = np.hstack([starts, sizes]).tolist()
            annotations = ({"bbox": row, "segmentation": []} for row in rows)
            content = make_coco_content(*annotations, images=[{"id": 7, "file_name": "a.png"}])
            write_file(tmp_path / "set.json", json.dumps(content))
        else:
            rows = np.hstack([starts + sizes / 2, sizes]) / [width, height, width, height]
            write_file(tmp_path / "a.txt", "".join("0 {} {} {} {}\n".format(*row) for row in rows))
            write_file(tmp_path / "classes.txt", "cat")

    return write_dataset


@pytest.fixture
def offline_tfds(monkeypatch):
    """Keep tfds off the network, and check that reading does not import TensorFlow."""
    was_imported = "tensorflow" in sys.modules
    disable_tfds_network(monkeypatch)
    yield
    assert ("tensorflow" in sys.modules) == was_imported


@pytest.fixture(scope="session")
def prepared_directory(tmp_path_factory, pytestconfig):
    """A directory with ``VOCdevkit`` and ``tfds``, prepared once for all xdist workers."""
    base = tmp_path_factory.getbasetemp()
    directory = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "prepared_tfds"
    with filelock.FileLock(directory.with_suffix(".lock")):
        if not (directory / "complete").exists():
            directory.mkdir()
            command = [sys.executable, "-m", "tests.data.tfds_archives", directory]
            process = subprocess.run(
                command, cwd=pytestconfig.rootpath, capture_output=True, text=True
            )
            assert process.returncode == 0, process.stderr[-4000:]
            (directory / "complete").touch()
    return directory
