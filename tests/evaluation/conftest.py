import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tests.evaluation.helpers import make_dataset, make_detections


@pytest.fixture
def make_random_problem():
    """A factory of a data set and detections in which exact IoU thresholds and ties are common."""

    def make_problem(seed, **dataset_options):
        rng = np.random.default_rng(seed)

        def sample_box():
            corner = rng.integers(0, 4, 2)
            return [*corner, *(corner + rng.integers(2, 6, 2))]

        images, detections = [], []
        for _ in range(12):
            object_count = rng.integers(7)
            images.append(
                [(sample_box(), rng.integers(4), rng.random() < 0.2) for _ in range(object_count)]
            )
            rows = [
                (sample_box(), round(rng.normal(), 1), rng.integers(4))
                for _ in range(rng.integers(25))
            ]
            detections.append(make_detections(*rows)._replace(valid=rng.random(len(rows)) < 0.9))
        return make_dataset(*images, **dataset_options), detections

    return make_problem


@pytest.fixture
def run_pycocotools():
    """A function that returns pycocotools' twelve metrics."""

    def compute_metrics(annotation_path, results, iou_type):
        truth = COCO(annotation_path)
        evaluator = COCOeval(truth, truth.loadRes(results), iou_type)
        evaluator.evaluate()
        evaluator.accumulate()
        evaluator.summarize()
        return evaluator.stats

    return compute_metrics
