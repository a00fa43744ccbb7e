"""Ground truth scores an mAP of 1 through both the command line and the Python API."""

import json

import numpy as np
import pytest

from rcnn_jax.cli import main
from rcnn_jax.data import open_dataset
from rcnn_jax.evaluation import detections_as_json, evaluate
from rcnn_jax.structs import Detections
from tests.data.writers import encode_image, make_object_xml, write_file

HEIGHT, WIDTH = 120, 200  # before the EXIF orientation is applied


def make_grid_boxes(count):
    corners = np.column_stack(np.divmod(np.arange(count), 18)) * 6.0
    return np.hstack([corners, corners + 5])


def write_image_with_boxes(root, format_name, boxes, orientation):
    """VOC and COCO files declare the stored size, so their boxes are rotated with the image."""
    write_file(
        root / "a.jpg",
        encode_image(np.zeros((HEIGHT, WIDTH, 3), np.uint8), orientation=orientation),
    )
    if format_name == "voc":
        size = f"<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"
        objects = "".join(make_object_xml(box=np.add(box, [1, 1, 0, 0])) for box in boxes)
        write_file(root / "a.xml", f"<annotation>{size}{objects}</annotation>")
    elif format_name == "coco":
        entries = [{"image_id": 1, "category_id": 1, "bbox": [*box[:2], 5, 5]} for box in boxes]
        image = {"id": 1, "file_name": "a.jpg", "height": HEIGHT, "width": WIDTH}
        content = {"images": [image], "categories": [{"id": 1, "name": "cat"}]}
        write_file(root / "result.json", json.dumps(content | {"annotations": entries}))
    else:
        write_file(root / "classes.txt", "cat")
        lines = (f"0 {x / 120} {y / 120} 0.04 0.04\n" for x, y in boxes[:, 2:])
        write_file(root / "a.txt", "".join(lines))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("format_name", ["voc", "coco", "yolo"])
def test_ground_truth_scores_one_in_cli_and_api(tmp_path, format_name, orientation):
    count = int(np.random.default_rng([orientation, len(format_name)]).choice([1, 40, 101, 300]))
    write_image_with_boxes(tmp_path / "data", format_name, make_grid_boxes(count), orientation)
    dataset = open_dataset(tmp_path / "data")
    boxes, labels, _, valid = dataset.records[0].truth
    detections = Detections(boxes, np.linspace(1, 0.5, count), labels, valid)
    entries = detections_as_json(str(tmp_path / "data/a.jpg"), detections, dataset.classes)
    detections_path = write_file(tmp_path / "detections.json", json.dumps(entries))
    scores_path = tmp_path / "scores.json"
    for protocol in ("area", "coco"):
        options = ["--detections", detections_path, "--json", scores_path, "--protocol", protocol]
        main(["evaluate", *map(str, [tmp_path / "data", *options])])
        scores = evaluate(dataset, [detections], protocol=protocol)
        assert json.loads(scores_path.read_text())["map"] == scores.map == pytest.approx(1)
    assert scores.max_detections == max(count, 100)
