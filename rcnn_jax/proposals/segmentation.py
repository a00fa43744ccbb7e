"""Graph-based segmentation (Felzenszwalb and Huttenlocher, 2004): the search's initial regions."""

from typing import NamedTuple

import numba
import numpy as np

WEIGHT_SCALE = 16
"""Colour distances are multiplied by this and truncated, so that a counting sort applies."""


class PixelGraph(NamedTuple):
    """The E edges from each pixel to its right and lower neighbours, by ascending weight."""

    sources: np.ndarray  # uint32 [E]; row-major pixel indices
    targets: np.ndarray  # uint32 [E]
    weights: np.ndarray  # uint16 [E]; colour distance times WEIGHT_SCALE
    shape: tuple[int, int]  # the image's height and width


def build_pixel_graph(planes: np.ndarray) -> PixelGraph:
    """Build the graph of float32 ``planes [C, H, W]``, which can be reused for any ``k``."""
    _, height, width = planes.shape
    horizontal_weights = _compute_edge_weights(planes[:, :, :-1], planes[:, :, 1:])
    vertical_weights = _compute_edge_weights(planes[:, :-1], planes[:, 1:])
    counts = np.bincount(np.concatenate([horizontal_weights.ravel(), vertical_weights.ravel()]))
    sources, targets = np.empty((2, counts.sum()), np.uint32)
    offsets = np.cumsum(counts) - counts
    _scatter_edges(horizontal_weights, width, 1, offsets, sources, targets)
    _scatter_edges(vertical_weights, width, width, offsets, sources, targets)
    weights = np.repeat(np.arange(len(counts), dtype=np.uint16), counts)
    return PixelGraph(sources, targets, weights, (height, width))


def segment_graph(graph: PixelGraph, *, k: float, min_size: int) -> np.ndarray:
    """Partition the graph's pixels into segments.

    Args:
        graph: The result of ``build_pixel_graph``.
        k: The paper's scale parameter. A larger value gives larger segments.
        min_size: Segments with fewer pixels are merged with a neighbour.

    Returns:
        uint32 labels ``[H, W]``, numbered from 0 in row-major order of first occurrence.
    """
    height, width = graph.shape
    parent = np.arange(height * width, dtype=np.uint32)
    sizes = np.ones(height * width, np.uint32)
    thresholds = np.full(height * width, k * WEIGHT_SCALE, np.float32)
    boundary_edges = np.empty((len(graph.weights), 2), np.uint32)
    boundary_count = _merge_similar_segments(
        *graph[:3], np.float32(k * WEIGHT_SCALE), parent, sizes, thresholds, boundary_edges
    )
    _merge_small_segments(boundary_edges[:boundary_count], min_size, parent, sizes)
    _relabel_segments(parent)
    return parent.reshape(height, width)


def _compute_edge_weights(source_planes: np.ndarray, target_planes: np.ndarray) -> np.ndarray:
    difference = source_planes - target_planes
    distances = np.sqrt(np.einsum("chw,chw->hw", difference, difference))
    return (distances * WEIGHT_SCALE).astype(np.uint16)


@numba.njit(nogil=True, cache=True)
def _scatter_edges(
    weights: np.ndarray,
    width: int,
    stride: int,
    offsets: np.ndarray,
    sources: np.ndarray,
    targets: np.ndarray,
) -> None:
    """Run a counting sort's scatter step. ``offsets`` holds each weight's next output index."""
    for y in range(weights.shape[0]):
        for x in range(weights.shape[1]):
            index = np.uint32(offsets[weights[y, x]])
            offsets[weights[y, x]] = index + 1
            sources[index] = y * width + x
            targets[index] = y * width + x + stride


@numba.njit(nogil=True, cache=True, inline="always")
def _find_root(parent: np.ndarray, pixel: int) -> int:
    root = parent[parent[pixel]]  # nearly always the root already, so the branch is predictable
    while parent[root] != root:
        root = parent[root]
    parent[pixel] = root
    return root


@numba.njit(nogil=True, cache=True)
def _merge_similar_segments(
    sources: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    k: np.float32,
    parent: np.ndarray,
    sizes: np.ndarray,
    thresholds: np.ndarray,
    boundary_edges: np.ndarray,
) -> int:
    """Merge across each edge whose weight is within both segments' thresholds.

    The other edges between segments are written to ``boundary_edges``, and their count returned.
    """
    boundary_count = 0
    for edge in range(len(weights)):
        a, b = _find_root(parent, sources[edge]), _find_root(parent, targets[edge])
        if a == b:
            continue
        weight = np.float32(weights[edge])
        if weight <= min(thresholds[a], thresholds[b]):
            a, b = (a, b) if sizes[a] >= sizes[b] else (b, a)
            parent[b] = a
            sizes[a] += sizes[b]
            thresholds[a] = weight + k / np.float32(sizes[a])
        else:
            boundary_edges[boundary_count, 0], boundary_edges[boundary_count, 1] = a, b
            boundary_count += 1
    return boundary_count


@numba.njit(nogil=True, cache=True)
def _merge_small_segments(
    edges: np.ndarray, min_size: int, parent: np.ndarray, sizes: np.ndarray
) -> None:
    for edge in range(len(edges)):
        a, b = _find_root(parent, edges[edge, 0]), _find_root(parent, edges[edge, 1])
        if a != b and min(sizes[a], sizes[b]) < min_size:
            a, b = (a, b) if sizes[a] >= sizes[b] else (b, a)
            parent[b] = a
            sizes[a] += sizes[b]


@numba.njit(nogil=True, cache=True)
def _relabel_segments(parent: np.ndarray) -> None:
    """Replace each pixel's parent in place with the consecutive label of its segment."""
    for pixel in range(len(parent)):
        _find_root(parent, pixel)
    root_labels = np.zeros(len(parent), np.uint32)  # one-based; 0 means not yet assigned
    segment_count = 0
    for pixel in range(len(parent)):
        if root_labels[parent[pixel]] == 0:
            segment_count += 1
            root_labels[parent[pixel]] = segment_count
        parent[pixel] = root_labels[parent[pixel]] - 1
