"""Check the StableHLO programs for accelerators, which can be lowered without one."""

import math
import re
from functools import partial
from itertools import filterfalse

import jax
import numpy as np
import optax
import pytest

import rcnn_jax
from rcnn_jax import linear, ops
from rcnn_jax.detectors.components.refinement import VOTING
from rcnn_jax.detectors.methods import METHODS
from rcnn_jax.nets import plain_operators
from rcnn_jax.stages.examples import example_batches
from rcnn_jax.training.loop import initial_state, train_step
from tests import tiny
from tests.detectors import narrow

pytestmark = pytest.mark.usefixtures("quick_compilation")

PLATFORMS = ["cuda", "tpu"]
PRODUCT_PATTERN = re.compile(
    r"stablehlo\.(?:dot_general|convolution).*: \(tensor<(\S*)f32>, tensor<(\S*)f32>"
)


def list_low_precision_products(program):
    """List the operand shapes of float32 products that would be rounded to TF32 or bfloat16."""
    matches = (PRODUCT_PATTERN.search(line) for line in program.splitlines())
    return [match.groups() for match in matches if match and "HIGHEST" not in match.string]


def is_nms_product(shapes):
    """Recognise NMS's product of zeros and ones, which is exact in any precision."""
    rows, square = (shape.strip("x").split("x") for shape in shapes)
    return square == rows + rows[-1:]


def lower_to_text(function, *arguments):
    with plain_operators():
        return jax.export.export(jax.jit(function), platforms=PLATFORMS)(*arguments).mlir_module()


@pytest.fixture
def mixed_precision():
    with jax.default_matmul_precision("bfloat16"):
        yield


def make_batch(method):
    if method == "rcnn":
        return np.zeros((2, 67, 67, 3), np.uint8), np.zeros(2, np.int32)
    options = {"masks": method == "mask", "pixel_labels": method == "ion"}
    return example_batches(*tiny.get_examples(), narrow.IMAGE, **options)(
        np.random.default_rng(0), 2, 0
    )[0]


@pytest.mark.parametrize("method", METHODS)
def test_only_network_layers_are_lowered_to_bfloat16(method, get_model_with_heads):
    model, optimizer = get_model_with_heads(method).refined(voting=VOTING["voc"]), optax.sgd(0.1)
    step = partial(train_step, loss=model.detector.loss, optimizer=optimizer)
    with jax.default_matmul_precision("bfloat16"):
        training = lower_to_text(step, initial_state(model.params, optimizer), make_batch(method))
        regions = 40 if model.needs_proposals else None
        inference = rcnn_jax.export(model, (96, 128), regions=regions, platforms=PLATFORMS)
    for program in (training, inference.mlir_module()):
        assert "bf16" in program and "HIGHEST" in program
        assert [*filterfalse(is_nms_product, list_low_precision_products(program))] == []


@pytest.mark.usefixtures("mixed_precision")
def test_solvers_and_mask_pasting_keep_full_precision():
    rows, targets, valid = np.ones((9, 5), "f"), np.ones((9, 4), "f"), np.ones(9, bool)
    positive_control = lower_to_text(jax.numpy.matmul, rows.T, targets)
    assert list_low_precision_products(positive_control)

    def run_operators(rows, targets, valid):
        return (
            linear.fit_svms(rows, targets),
            linear.solve_ridge(linear.ridge_sums(rows, targets, valid)),
            linear.solve_ridge_of_few(rows, targets, valid),
            ops.paste_masks(rows[:, None] * rows[..., None], targets, (7, 8)),
        )

    assert list_low_precision_products(lower_to_text(run_operators, rows, targets, valid)) == []


def test_exported_program_matches_model(get_model_with_heads):
    model, image = get_model_with_heads("faster"), tiny.get_examples()[0].records[0].load()
    canvas, factors = model.settings.image.fit(image.astype(np.float32), 128)
    serialized = rcnn_jax.export(model, canvas.pixels.shape[:2]).serialize()
    detections = rcnn_jax.Detections(**jax.export.deserialize(serialized).call(*canvas)).trimmed()
    expected = model(image, threshold=-math.inf)
    assert len(expected.boxes)
    tiny.assert_close(detections._replace(boxes=detections.boxes / factors), expected)


@pytest.mark.parametrize("regions", [None, 0])
def test_export_requires_a_region_count_if_the_model_needs_proposals(regions):
    with pytest.raises(rcnn_jax.InputError, match="regions"):
        rcnn_jax.export(tiny.get_rcnn_with_heads(), (96, 128), regions=regions)


def test_export_rejects_a_model_without_heads():
    with pytest.raises(rcnn_jax.InputError):
        rcnn_jax.export(tiny.get_rcnn_without_heads(), (96, 128), regions=8)
