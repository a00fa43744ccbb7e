import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rcnn_jax import InputError
from rcnn_jax.ops import clip_boxes, convert_boxes, decode_boxes, encode_boxes, iou
from tests.ops.helpers import compute_reference_iou, make_random_boxes


def test_iou_matches_reference():
    rng = np.random.default_rng(0)
    boxes, others = make_random_boxes(rng, 30), make_random_boxes(rng, 20)
    boxes[:2] = [[5, 5, 5, 30], [40, 40, 10, 10]]  # zero width, inverted
    expected = [[compute_reference_iou(box, other) for other in others] for box in boxes]
    np.testing.assert_allclose(jax.jit(iou)(boxes, others), expected, atol=1e-6)


def test_iou_of_half_precision_boxes_does_not_overflow():
    boxes = np.array([[0, 0, 1024, 1024], [0, 0, 1024, 512]], np.float16)
    overlaps = jax.jit(iou)(boxes, boxes)
    assert overlaps.dtype == np.float32
    np.testing.assert_allclose(overlaps, [[1, 0.5], [0.5, 1]])


def test_clipping_takes_height_then_width():
    clipped = clip_boxes(np.array([[[-3, -1, 50, 50]]]), (10, 20))
    np.testing.assert_array_equal(clipped, [[[0, 0, 20, 10]]])


def test_box_coder_matches_known_deltas():
    box, target = np.array([0, 0, 10, 20]), np.array([0, 10, 20, 20])
    deltas = np.array([0.5, 0.25, np.log(2), np.log(0.5)])
    np.testing.assert_allclose(jax.jit(encode_boxes)(box, target), deltas, atol=1e-6)
    np.testing.assert_allclose(jax.jit(decode_boxes)(box, deltas), target, atol=1e-5)


def test_decoding_inverts_encoding_and_broadcasts():
    rng = np.random.default_rng(1)
    boxes, targets = make_random_boxes(rng, 9)[:, None], make_random_boxes(rng, 45).reshape(9, 5, 4)
    round_trip = jax.jit(lambda: decode_boxes(boxes, encode_boxes(boxes, targets)))
    np.testing.assert_allclose(round_trip(), targets, atol=1e-4)


def test_decoded_scale_is_clamped():
    decoded = jax.jit(decode_boxes)(np.array([-8, -8, 8, 8]), np.array([0, 0, 1e4, 1e4]))
    np.testing.assert_allclose(decoded, [-500, -500, 500, 500], rtol=1e-5)


@pytest.mark.parametrize("operator", [iou, encode_boxes, decode_boxes])
def test_padding_has_finite_values_and_gradients(operator):
    boxes = jnp.array([[0, 0, 0, 0], [9, 9, 1, 1], [0, 0, 1e3, 1e3], [0, 0, 0, 0]])
    value_and_grad_fn = jax.value_and_grad(lambda a, b: operator(a, b).sum(), argnums=(0, 1))
    results = jax.jit(value_and_grad_fn)(boxes, boxes[::-1])
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(results))


@pytest.mark.parametrize("operator", [iou, encode_boxes, decode_boxes, clip_boxes])
def test_wrong_shapes_raise_assertion_error(operator):
    with pytest.raises(AssertionError):
        operator(np.zeros((4, 5)), np.zeros((4, 4)))


BOX_BY_FORMAT = {"xyxy": [10, 20, 15, 60], "xywh": [10, 20, 5, 40], "cxcywh": [12.5, 40, 5, 40]}


@pytest.mark.parametrize("input_format", BOX_BY_FORMAT)
@pytest.mark.parametrize("output_format", BOX_BY_FORMAT)
def test_convert_boxes_between_all_formats(input_format, output_format):
    boxes = np.tile(np.float16(BOX_BY_FORMAT[input_format]), (2, 3, 1))
    converted = convert_boxes(boxes, input_format, output_format)
    expected = np.tile(np.float32(BOX_BY_FORMAT[output_format]), (2, 3, 1))
    np.testing.assert_array_equal(converted, expected, strict=True)


def test_convert_boxes_does_not_round_the_size_of_a_distant_box():
    box = np.float32([1e6, 1e6, 0.01, 0.02])
    for formats in (("xywh", "cxcywh"), ("cxcywh", "xywh")):
        np.testing.assert_array_equal(convert_boxes(box, *formats)[2:], box[2:])


def test_convert_boxes_names_an_unknown_format():
    with pytest.raises(InputError, match=r"output_format.*'yxyx'"):
        convert_boxes(np.zeros(4), "xyxy", "yxyx")
