import json
from html.parser import HTMLParser

import numpy as np
import pytest

from rcnn_jax.cli import main
from rcnn_jax.data import boxed_masks, scenes
from rcnn_jax.evaluation import evaluate
from rcnn_jax.report import write_report
from rcnn_jax.structs import Detections
from tests.data.writers import add_image, make_object_xml
from tests.evaluation.helpers import make_detections

MARKUP_CLASS_NAME = "<b>x</b>"


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.links = set(), [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("href", "src")]

    def handle_data(self, text):
        self.texts.append(text.strip())


@pytest.fixture
def arguments(tmp_path):
    escaped = MARKUP_CLASS_NAME.replace("<", "&lt;")
    add_image(
        tmp_path / "data", "<i>", make_object_xml(escaped), make_object_xml("猫", (35, 5, 55, 35))
    )
    boxes = [10, 5, 30, 20], [34, 4, 55, 35], [-50, -50, 900, 900]
    entries = [
        {"image": "<i>", "label": MARKUP_CLASS_NAME, "score": 1 - i / 9, "box": box}
        for i, box in enumerate(boxes)
    ]
    (tmp_path / "detections.json").write_text(json.dumps(entries))
    paths = "--detections", tmp_path / "detections.json", "--report", tmp_path / "report.html"
    return ["evaluate", *map(str, (tmp_path / "data", *paths))]


def test_report_is_self_contained_and_escapes_names(tmp_path, arguments):
    main([*arguments, "--similar", f"{MARKUP_CLASS_NAME},猫"])
    page = ParsedPage(tmp_path / "report.html")
    assert not page.tags & {"b", "i", "script", "link"}
    assert {MARKUP_CLASS_NAME, "猫", "<i>", "mAP 50.0", f"Sim: {MARKUP_CLASS_NAME} 0.89"} <= set(
        page.texts
    )
    assert len(page.links) == 4 and all(link.startswith("data:image/jpeg") for link in page.links)


def test_report_omits_thumbnails_if_images_are_missing(tmp_path, arguments, capsys):
    next(tmp_path.glob("data/JPEGImages/*")).unlink()
    main(arguments)
    page = ParsedPage(tmp_path / "report.html")
    assert "mAP 50.0" in page.texts and not page.links
    # The warning names the annotation or image that could not be loaded.
    assert "<i>" in capsys.readouterr().err


def test_report_path_without_html_extension_is_rejected(tmp_path, arguments):
    path = tmp_path / "notes.txt"
    path.write_text("unrelated")
    with pytest.raises(SystemExit, match=path.name):
        main([*arguments[:-1], str(path)])
    assert path.read_text() == "unrelated"


def test_report_renders_without_detections_or_proposals(tmp_path):
    dataset = scenes(10, seed=5)
    detections, boxes = [make_detections()] * 10, [np.zeros((0, 4))] * 10
    write_report(
        tmp_path / "page.html", dataset, detections, evaluate(dataset, detections), proposals=boxes
    )
    assert "mAP 0.0" in ParsedPage(tmp_path / "page.html").texts
    assert "nan" not in (tmp_path / "page.html").read_text().partition("base64")[0]


def test_masks_are_shown_in_thumbnails_and_in_the_localisation_chart(tmp_path):
    dataset = scenes(1, seed=0)
    (record,), pages = dataset.records, []
    boxes, labels, _, valid = record.truth
    for masks in (None, boxed_masks(record, size=28)):
        detections = [Detections(boxes, np.ones(len(boxes)), labels, valid, masks)]
        write_report(tmp_path / "report.html", dataset, detections, evaluate(dataset, detections))
        pages.append(ParsedPage(tmp_path / "report.html"))
    assert ["mask" in page.texts for page in pages] == [False, True]
    assert len(pages[0].links) == len(pages[1].links) == len(boxes)
    assert not set(pages[0].links) & set(pages[1].links)
