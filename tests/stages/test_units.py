import sys

import flax.linen as nn
import jax
import numpy as np
import pytest

from rcnn_jax import stages
from rcnn_jax.nets import Backbone, plain_operators
from rcnn_jax.stages.units import Unit, get_receptive_field, top_regions
from tests import tiny
from tests.ops.helpers import compute_reference_iou

pytestmark = pytest.mark.usefixtures("quick_compilation")


@pytest.mark.parametrize("architecture", ["caffenet", "alexnet", "vgg16", "resnet18", "resnet50"])
def test_receptive_field_equals_gradient_support(monkeypatch, architecture):
    def apply_average_pool(maps, size, padding=(0, 0)):
        return nn.avg_pool(maps, (size, size), (2, 2), (padding, padding))

    backbone = Backbone(architecture, width=1 / 32)
    monkeypatch.setattr(
        sys.modules[type(backbone.trunk).__module__], "max_pool", apply_average_pool
    )
    unit = Unit(0, 8, 0)
    images = np.ones((1, 67, 512, 3), "f")
    with plain_operators():
        shapes = jax.eval_shape(backbone.trunk.init, jax.random.key(0), images)
        params = jax.tree.map(
            lambda leaf: np.full(leaf.shape, leaf.shape[-1] / leaf.size, "f"), shapes
        )
        gradient = jax.jit(
            jax.grad(lambda images, params: backbone.trunk.apply(params, images)[0, *unit])
        )
        support = np.flatnonzero(np.asarray(gradient(images, params)).any(axis=(0, 1, 3)))
    assert get_receptive_field(backbone, unit, 512)[::2].tolist() == [support[0], support[-1] + 1]


def test_streamed_ranking_matches_global_ranking(tmp_path):
    (dataset, proposals), model, channel = tiny.get_examples(), tiny.get_rcnn_without_heads(), 3
    with stages.open_run(tmp_path) as run:
        top = top_regions(run, model, dataset, proposals, [Unit(0, 0, 0), Unit(0, 0, channel)], 5)
    candidates = []
    for image, (record, boxes) in enumerate(zip(dataset.records, proposals, strict=True)):
        values, selected_boxes = model.features(record.load(), boxes, "pool5")[:, channel], []
        for row in np.argsort(-values, kind="stable"):
            if all(compute_reference_iou(boxes[row], other) <= 0.1 for other in selected_boxes):
                selected_boxes.append(boxes[row])
                candidates.append((values[row], image, boxes[row]))
    values, images, boxes = zip(
        *sorted(candidates, key=lambda candidate: -candidate[0])[:5], strict=True
    )
    assert values[-1] > 0
    tiny.assert_close(top.activations[1], np.array(values))
    assert (top.images[1].tolist(), top.boxes[1].tolist()) == (
        list(images),
        np.array(boxes).tolist(),
    )
