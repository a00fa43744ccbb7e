"""The graph's resizing, against OpenCV's."""

import numpy as np
import pytest

from rcnn_jax.data.canvases import ImageSettings
from rcnn_jax.model.onnx.graph import GraphBuilder, Tensor, make_model, make_value_info
from rcnn_jax.model.onnx.preprocessing import add_preprocessing
from rcnn_jax.model.onnx.runtime import Session

EDGE_SHAPES = [(1, 1), (1, 900), (900, 2), (42, 56), (84, 112), (85, 113), (126, 168), (49, 49)]


def compare_with_opencv(settings, shapes):
    """Yield the absolute errors of the resized pixels, for a random image of each shape."""
    graph, rng = GraphBuilder(), np.random.default_rng(0)
    canvas = add_preprocessing(graph, Tensor("image"), settings, 14)
    outputs = [
        (make_value_info("pixels", np.float32, ["rows", "columns", 3]), canvas.pixels),
        (make_value_info("extent", np.int64, [2]), canvas.extent),
    ]
    inputs = [make_value_info("image", np.uint8, ["height", "width", 3])]
    session = Session(make_model(graph.build(inputs, outputs)).SerializeToString())
    for shape in shapes:
        image = rng.integers(0, 256, (*shape, 3), np.uint8)
        (pixels, extent), (expected, _) = (
            session.run(image=image).values(),
            settings.for_testing(image),
        )
        np.testing.assert_array_equal(extent, expected.extent)
        height, width = -(-extent // 14) * 14
        assert pixels.shape == (height, width, 3)
        yield np.abs(pixels - expected.pixels[:height, :width])


@pytest.mark.parametrize("antialias", [True, False])
def test_resizing_matches_opencv(antialias):
    settings = ImageSettings((30, 42), 56, antialias, multiple=14)
    shapes = [*EDGE_SHAPES, *np.random.default_rng(1).integers(1, 250, (100, 2)).tolist()]
    assert max(errors.max() for errors in compare_with_opencv(settings, shapes)) < 0.05


@pytest.mark.parametrize(("antialias", "max_fraction"), [(True, 0.001), (False, 0.2)])
def test_large_image_is_rounded_as_in_opencv(antialias, max_fraction):
    """OpenCV's bilinear filter of uint8 is fixed-point, so it can round to the other level."""
    settings = ImageSettings((42,), 56, antialias, multiple=14)
    (errors,) = compare_with_opencv(settings, [(1801, 2403)])
    assert set(np.unique(errors)) <= {0, 1} and errors.mean() < max_fraction
