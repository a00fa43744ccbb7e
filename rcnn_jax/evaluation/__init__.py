"""Metrics for detections and proposals, and readers and writers of result files, in NumPy."""

from rcnn_jax.evaluation.coco_results import write_coco_results
from rcnn_jax.evaluation.files import read_detections
from rcnn_jax.evaluation.json_results import detections_as_json
from rcnn_jax.evaluation.masks import encode_masks
from rcnn_jax.evaluation.recall import ProposalQuality, proposal_quality
from rcnn_jax.evaluation.scores import Scores, evaluate
from rcnn_jax.evaluation.thresholds import OperatingPoint, best_operating_point
from rcnn_jax.evaluation.voc_results import write_devkit_results

__all__ = [
    "OperatingPoint",
    "ProposalQuality",
    "Scores",
    "best_operating_point",
    "detections_as_json",
    "encode_masks",
    "evaluate",
    "proposal_quality",
    "read_detections",
    "write_coco_results",
    "write_devkit_results",
]
