"""Hierarchical grouping: merges the two most similar adjacent regions until one remains."""

import heapq
from typing import NamedTuple

import numba
import numpy as np

from rcnn_jax.proposals.appearance import SAMPLING_STRIDE, BinnedFeatures

HISTOGRAM_SUM = 30_000
"""The total of a normalised histogram. Two fit in 16 bits, and integer sums are associative."""


class Segments(NamedTuple):
    """The descriptors of N segments, from which grouping computes similarities."""

    boxes: np.ndarray  # int64 [N, 4]
    sizes: np.ndarray  # int64 [N], in pixels
    colour_histograms: np.ndarray  # uint16 [N, D]
    texture_histograms: np.ndarray  # uint16 [N, D]
    adjacent_pairs: np.ndarray  # int64 [M, 2]; sorted, with each pair in both orders


def describe_segments(
    labels: np.ndarray, colour: BinnedFeatures, texture: BinnedFeatures
) -> Segments:
    """Compute the descriptors of the segments in uint32 ``labels [H, W]``."""
    height, width = labels.shape
    segment_count = int(labels.max()) + 1
    boxes = np.tile([width, height, 0, 0], (segment_count, 1))
    sizes = np.zeros(segment_count, np.int64)
    adjacency = np.zeros((segment_count, segment_count), bool)
    _scan_labels(labels, boxes, sizes, adjacency)
    np.fill_diagonal(adjacency, False)
    adjacent_pairs = np.stack(np.divmod(np.flatnonzero(adjacency), segment_count), axis=1)
    sampled_labels = labels[::SAMPLING_STRIDE, ::SAMPLING_STRIDE].ravel()
    colour_histograms = _compute_histograms(sampled_labels, segment_count, colour)
    texture_histograms = _compute_histograms(sampled_labels, segment_count, texture)
    return Segments(boxes, sizes, colour_histograms, texture_histograms, adjacent_pairs)


def group_segments(segments: Segments, terms: str) -> tuple[np.ndarray, np.ndarray]:
    """Merge N segments greedily into one region.

    Args:
        segments: The initial regions.
        terms: The similarity terms to sum: C for colour, T for texture, S for size, F for fill.

    Returns:
        The boxes ``[2N - 1, 4]`` of the segments and then of each merged region, the last being
        the whole image; and the indices ``[N - 1, 2]`` of each merged region's two children.
    """
    segment_count = len(segments.sizes)
    histograms_by_term = {"C": segments.colour_histograms, "T": segments.texture_histograms}
    empty_histograms = np.zeros((segment_count, 0), np.uint16)
    histograms = np.hstack([histograms_by_term.get(term, empty_histograms) for term in terms])
    # Append N - 1 rows, which the merges overwrite.
    boxes, sizes, histograms = (
        np.concatenate([rows, rows[1:]]) for rows in (segments.boxes, segments.sizes, histograms)
    )
    pixel_count = int(segments.sizes.sum())
    weights = ("S" in terms) / pixel_count, ("F" in terms) / pixel_count
    offsets = np.searchsorted(segments.adjacent_pairs[:, 0], np.arange(2 * segment_count))
    neighbours = segments.adjacent_pairs[:, 1].copy()
    children = np.zeros((segment_count - 1, 2), np.int64)
    _merge_all_regions(boxes, sizes, histograms, weights, neighbours, offsets, children)
    return boxes, children


def _compute_histograms(
    labels: np.ndarray, segment_count: int, features: BinnedFeatures
) -> np.ndarray:
    feature_count = len(features.bin_indices)
    counts = np.zeros((feature_count, segment_count, features.bin_count), np.float32)
    _count_bins(labels, features.bin_indices.reshape(feature_count, -1), counts)
    histograms = counts.transpose(1, 0, 2).reshape(segment_count, -1)
    # A segment that is one pixel wide can contain no sampled pixel, so its total can be 0.
    totals = np.maximum(histograms.sum(1, keepdims=True), 1)
    return (histograms * (HISTOGRAM_SUM / totals)).astype(np.uint16)


@numba.njit(nogil=True, cache=True)
def _count_bins(labels: np.ndarray, bin_indices: np.ndarray, counts: np.ndarray) -> None:
    for pixel in range(len(labels)):
        for feature in range(len(bin_indices)):
            counts[feature, labels[pixel], bin_indices[feature, pixel]] += np.float32(1)


@numba.njit(nogil=True, cache=True)
def _scan_labels(
    labels: np.ndarray, boxes: np.ndarray, sizes: np.ndarray, adjacency: np.ndarray
) -> None:
    """Accumulate each segment's box, size and adjacency in place, one run of a label at a time."""
    height, width = labels.shape
    for y in range(height):
        run_start = 0
        for x in range(width):
            label, upper_label = labels[y, x], labels[max(y - 1, 0), x]
            adjacency[label, upper_label] = adjacency[upper_label, label] = True
            if x + 1 < width:
                right_label = labels[y, x + 1]
                if right_label == label:
                    continue
                adjacency[label, right_label] = adjacency[right_label, label] = True
            boxes[label, 0] = min(boxes[label, 0], run_start)
            boxes[label, 1] = min(boxes[label, 1], y)
            boxes[label, 2] = max(boxes[label, 2], x + 1)
            boxes[label, 3] = y + 1
            sizes[label] += x + 1 - run_start
            run_start = x + 1


@numba.njit(nogil=True, cache=True)
def _compute_merge_cost(
    a: int,
    b: int,
    boxes: np.ndarray,
    sizes: np.ndarray,
    histograms: np.ndarray,
    weights: tuple[float, float],
) -> float:
    """Compute the negative similarity of regions ``a`` and ``b``, without its constant terms."""
    intersection = np.uint16(0)
    for i in range(histograms.shape[1]):
        intersection = np.uint16(intersection + min(histograms[a, i], histograms[b, i]))
    width = max(boxes[a, 2], boxes[b, 2]) - min(boxes[a, 0], boxes[b, 0])
    height = max(boxes[a, 3], boxes[b, 3]) - min(boxes[a, 1], boxes[b, 1])
    size = sizes[a] + sizes[b]
    size_weight, fill_weight = weights
    return size_weight * size + fill_weight * (width * height - size) - intersection / HISTOGRAM_SUM


@numba.njit(nogil=True, cache=True)
def _merge_descriptors(
    a: int, b: int, merged: int, boxes: np.ndarray, sizes: np.ndarray, histograms: np.ndarray
) -> None:
    """Write the box, size and histogram of the union of ``a`` and ``b`` to row ``merged``."""
    for i in range(2):
        boxes[merged, i] = min(boxes[a, i], boxes[b, i])
        boxes[merged, i + 2] = max(boxes[a, i + 2], boxes[b, i + 2])
    sizes[merged] = sizes[a] + sizes[b]
    weight_b = np.float32(sizes[b] / sizes[merged])
    histogram_a, histogram_b, merged_histogram = histograms[a], histograms[b], histograms[merged]
    for i in range(len(merged_histogram)):
        value_a, value_b = np.float32(histogram_a[i]), np.float32(histogram_b[i])
        merged_histogram[i] = value_a + weight_b * (value_b - value_a) + np.float32(0.5)


@numba.njit(nogil=True, cache=True)
def _merge_all_regions(
    boxes: np.ndarray,
    sizes: np.ndarray,
    histograms: np.ndarray,
    weights: tuple[float, float],
    initial_neighbours: np.ndarray,
    offsets: np.ndarray,
    children: np.ndarray,
) -> None:
    """Fill the rows after the first N in place, one for each merge.

    ``neighbours[offsets[r]:offsets[r + 1]]`` lists the regions that were adjacent to region r when
    it was created. Entries of these lists and of the priority queue are never updated. Instead,
    the union-find forest ``parent`` maps a merged region to the region that now contains it.
    """
    segment_count = (len(sizes) + 1) // 2
    neighbours = list(initial_neighbours)
    parent = list(range(len(sizes)))
    last_visited_by = [0] * len(sizes)
    queue = [
        (_compute_merge_cost(a, b, boxes, sizes, histograms, weights), a, b)
        for a in range(segment_count)
        for b in initial_neighbours[offsets[a] : offsets[a + 1]]
        if a < b
    ]
    heapq.heapify(queue)
    for merged in range(segment_count, len(sizes)):
        _, a, b = heapq.heappop(queue)
        while parent[a] != a or parent[b] != b:
            _, a, b = heapq.heappop(queue)
        _merge_descriptors(a, b, merged, boxes, sizes, histograms)
        children[merged - segment_count, 0], children[merged - segment_count, 1] = a, b
        parent[a] = parent[b] = last_visited_by[merged] = merged
        for child in (a, b):
            for index in range(offsets[child], offsets[child + 1]):
                neighbour = neighbours[index]
                while parent[neighbour] != neighbour:
                    parent[neighbour] = parent[parent[neighbour]]
                    neighbour = parent[neighbour]
                if last_visited_by[neighbour] != merged:
                    last_visited_by[neighbour] = merged
                    neighbours.append(neighbour)
                    cost = _compute_merge_cost(neighbour, merged, boxes, sizes, histograms, weights)
                    heapq.heappush(queue, (cost, neighbour, merged))
        offsets[merged + 1] = len(neighbours)
