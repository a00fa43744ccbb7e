"""Each step of selective search, compared with a direct implementation of its paper."""

import itertools

import numpy as np
import pytest

from rcnn_jax.proposals.appearance import (
    SAMPLING_STRIDE,
    blur_planes,
    convert_colour_space,
    quantize_colours,
    quantize_gradients,
)
from rcnn_jax.proposals.grouping import HISTOGRAM_SUM, describe_segments, group_segments
from rcnn_jax.proposals.ranking import DEMOTION_IOU, DUPLICATE_IOU, diversify_boxes, rank_regions
from rcnn_jax.proposals.segmentation import WEIGHT_SCALE, build_pixel_graph, segment_graph


def make_noise_planes(seed):
    rng = np.random.default_rng(seed)
    return rng.integers(0, 256, (3, *rng.integers(14, 28, 2)), np.uint8)


def list_adjacent_pixels(height, width):
    index = np.arange(height * width).reshape(height, width)
    horizontal_pairs = zip(index[:, :-1].flat, index[:, 1:].flat, strict=True)
    return [*horizontal_pairs, *zip(index[:-1].flat, index[1:].flat, strict=True)]


def run_reference_segmentation(planes, k, min_size):
    colours = planes.reshape(len(planes), -1).T.astype(float)
    edges = [
        (int(np.linalg.norm(colours[a] - colours[b]) * WEIGHT_SCALE) / WEIGHT_SCALE, a, b)
        for a, b in list_adjacent_pixels(*planes.shape[1:])
    ]
    edges.sort(key=lambda edge: edge[0])
    labels, internal_differences = np.arange(len(colours)), np.zeros(len(colours))
    for weight, a, b in edges:
        endpoints = labels[[a, b]]
        if endpoints[0] != endpoints[1] and all(
            weight <= internal_differences[label] + k / np.sum(labels == label)
            for label in endpoints
        ):
            labels[labels == endpoints[1]] = endpoints[0]
            internal_differences[endpoints[0]] = weight
    for _, a, b in edges:
        if min(np.sum(labels == labels[a]), np.sum(labels == labels[b])) < min_size:
            labels[labels == labels[b]] = labels[a]
    order = list(dict.fromkeys(labels))
    return np.reshape([order.index(label) for label in labels], planes.shape[1:])


def compute_bounding_box(mask):
    ys, xs = np.nonzero(mask)
    return [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]


def compute_area(box):
    return (box[2] - box[0]) * (box[3] - box[1])


def compute_iou(a, b):
    intersection = np.prod(np.clip(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0, None))
    return intersection / (compute_area(a) + compute_area(b) - intersection)


def make_segments(seed):
    planes = make_noise_planes(seed)
    labels = segment_graph(build_pixel_graph(planes.astype(np.float32)), k=100, min_size=12)
    return (
        planes,
        labels,
        describe_segments(
            labels, quantize_colours(planes), quantize_gradients(blur_planes(planes, 1))
        ),
    )


@pytest.mark.parametrize(("seed", "k", "min_size"), [(0, 50, 1), (1, 300, 5), (2, 150, 20)])
def test_segmentation_matches_reference(seed, k, min_size):
    planes = make_noise_planes(seed).astype(np.float32)
    labels = segment_graph(build_pixel_graph(planes), k=k, min_size=min_size)
    assert labels.max() > 2
    np.testing.assert_array_equal(labels, run_reference_segmentation(planes, k, min_size))


@pytest.mark.parametrize("seed", range(3))
def test_segment_descriptors_match_reference(seed):
    planes, labels, segments = make_segments(seed)
    pairs = {(labels.flat[a], labels.flat[b]) for a, b in list_adjacent_pixels(*labels.shape)}
    pairs = {pair for a, b in pairs if a != b for pair in ((a, b), (b, a))}
    assert list(map(tuple, segments.adjacent_pairs)) == sorted(pairs)
    for label in range(labels.max() + 1):
        mask = labels == label
        assert segments.boxes[label].tolist() == compute_bounding_box(mask)
        assert segments.sizes[label] == mask.sum()
        sample = planes[:, ::SAMPLING_STRIDE, ::SAMPLING_STRIDE][
            :, mask[::SAMPLING_STRIDE, ::SAMPLING_STRIDE]
        ]
        counts = np.concatenate([np.histogram(levels, 25, (0, 256))[0] for levels in sample])
        expected = counts / max(counts.sum(), 1)
        np.testing.assert_allclose(
            segments.colour_histograms[label] / HISTOGRAM_SUM, expected, atol=1.01 / HISTOGRAM_SUM
        )


@pytest.mark.parametrize("terms", ["CTSF", "TSF", "C", "F", "S"])
@pytest.mark.parametrize("seed", range(2))
def test_grouping_merges_most_similar_neighbours_first(seed, terms):
    _, labels, segments = make_segments(seed)
    regions = [
        {"mask": labels == label, "C": colour / HISTOGRAM_SUM, "T": texture / HISTOGRAM_SUM}
        for label, (colour, texture) in enumerate(
            zip(segments.colour_histograms, segments.texture_histograms, strict=True)
        )
    ]
    sources, targets = np.transpose(list_adjacent_pixels(*labels.shape))

    def compute_similarity(pair):
        a, b = (regions[index] for index in pair)
        x, y = a["mask"].ravel(), b["mask"].ravel()
        if not (x[sources] & y[targets] | y[sources] & x[targets]).any():
            return -np.inf
        mask = a["mask"] | b["mask"]
        values = {term: np.minimum(a[term], b[term]).sum() for term in "CT"}
        values |= {
            "S": 1 - mask.mean(),
            "F": 1 - (compute_area(compute_bounding_box(mask)) - mask.sum()) / mask.size,
        }
        return sum(values[term] for term in terms)

    active_regions = list(range(len(regions)))
    while len(active_regions) > 1:
        pair = max(itertools.combinations(active_regions, 2), key=compute_similarity)
        a, b = (regions[index] for index in pair)
        sizes = a["mask"].sum(), b["mask"].sum()
        merged = {term: np.average([a[term], b[term]], 0, sizes) for term in "CT"}
        active_regions = [index for index in active_regions if index not in pair] + [len(regions)]
        regions.append({"mask": a["mask"] | b["mask"], **merged})
    boxes, children = group_segments(segments, terms)
    assert boxes.tolist() == [compute_bounding_box(region["mask"]) for region in regions]
    for (a, b), merged in zip(children, regions[len(children) + 1 :], strict=True):
        np.testing.assert_array_equal(regions[a]["mask"] | regions[b]["mask"], merged["mask"])


def test_texture_bins_distinguish_gradient_sign():
    ramp = np.tile(np.arange(16, dtype=np.float32) * 10, (1, 16, 1))
    flat, rising, falling = (
        quantize_gradients(x).bin_indices[:, 3, 3] for x in (0 * ramp, ramp, -ramp)
    )
    assert rising[0] > flat[0] > falling[0]
    assert rising[1] == flat[1] == falling[1]


def test_colour_spaces_convert_pure_green():
    green = np.uint8([[[0, 255, 0]]])
    # Hue is 120 of 360 degrees, luma 0.587, and CIELAB (87.7, -86.2, 83.2).
    expected = {"HSV": [85, 255, 255], "Lab": [224, 42, 211], "rgI": [0, 255, 150]}
    for colour_space, levels in (expected | {"H": [85], "I": [150]}).items():
        np.testing.assert_allclose(
            convert_colour_space(green, colour_space).ravel(), levels, atol=1
        )


def test_later_merges_rank_higher_on_average():
    order = rank_regions([1000, 1000], seed=0) % 1000
    assert sorted(order) == sorted([*range(1000)] * 2)
    assert order[:200].mean() > 700 > 300 > order[-200:].mean()


@pytest.mark.parametrize("seed", range(3))
def test_duplicates_are_dropped_and_near_duplicates_demoted(seed):
    def run_reference_nms(boxes, threshold):
        selected = []
        for box in boxes:
            if all(compute_iou(box, other) <= threshold for other in selected):
                selected.append(box)
        return [box.tolist() for box in selected]

    corners = np.random.default_rng(seed).uniform(0, 30, (100, 4))
    boxes = np.float32(np.vstack([corners, corners[:20]]) + np.array([0, 0, 60, 60]))
    distinct = run_reference_nms(boxes, DUPLICATE_IOU)
    leading = run_reference_nms(np.array(distinct), DEMOTION_IOU)
    assert diversify_boxes(boxes).tolist() == leading + [
        box for box in distinct if box not in leading
    ]
