import re

from rcnn_jax.evaluation import Scores
from rcnn_jax.evaluation.coco import COCO_METRICS
from rcnn_jax.report.summaries import describe_scores


def test_summary_has_one_line_per_available_iou_type():
    metrics = dict.fromkeys(COCO_METRICS, 0.25) | {"ap": 0.125, "ap_small": None}
    assert "\n" not in describe_scores(Scores("area", {}, {}))
    protocol_line, mask_line = describe_scores(Scores("voc07", {}, {}, mask=metrics)).split("\n")
    assert "voc07" in protocol_line and mask_line.startswith("mask")
    assert re.findall(r"(\S+)(?:,|$)", mask_line) == ["12.5", "25.0", "25.0", "-", *["25.0"] * 3]
    assert "\nbox" in describe_scores(Scores("coco", {}, {}, box=metrics))
