"""Mask proposals: from selective search's hierarchies, or from CPMC's and MCG's files."""

from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from rcnn_jax.errors import InputError
from rcnn_jax.proposals.files import read_mat
from rcnn_jax.proposals.search import (
    STRATEGIES,
    Hierarchy,
    SearchSettings,
    build_hierarchies,
    downscale_image,
)

DUPLICATE_IOU = 0.9
"""A mask whose IoU with a higher-ranked mask exceeds this is dropped."""
IOU_SAMPLE_PIXELS = 2500
"""The number of evenly spaced pixels on which that IoU is estimated."""
CANDIDATES_PER_REGION = 3
"""How many regions are considered, before duplicates are dropped, for each one requested."""


class Partition(NamedTuple):
    """N possibly overlapping regions, stored as unions of C disjoint cells of an image."""

    cells: np.ndarray  # int32 [H, W]; each pixel's cell
    members: np.ndarray  # bool [N, C]; which cells each region contains

    def get_mask(self, region_index: int) -> np.ndarray:
        """Return one region's boolean mask ``[H, W]``."""
        return self.members[region_index][self.cells]

    def count_label_pixels(self, labels: np.ndarray, label_count: int) -> np.ndarray:
        """Count each region's pixels by their value in ``labels [H, W]``: ``[N, label_count]``."""
        cell_count = self.members.shape[1]
        flat_indices = (self.cells * np.int64(label_count) + labels).ravel()
        counts = np.bincount(flat_indices, minlength=cell_count * label_count)
        counts_by_cell = counts.reshape(cell_count, label_count).astype(np.float32)
        return self.members.astype(np.float32) @ counts_by_cell

    def compute_ious(self, masks: np.ndarray) -> np.ndarray:
        """Compute the IoU ``[N, G]`` of each region with each of ``masks [G, H, W]``."""
        cell_count = self.members.shape[1]
        # The last entry is the whole image, whose intersection with a region is the region's area.
        pixel_cells = [*(self.cells[mask] for mask in masks), self.cells.ravel()]
        counts = np.array(
            [np.bincount(cells, minlength=cell_count) for cells in pixel_cells], np.float32
        )
        intersections, areas = np.split(self.members.astype(np.float32) @ counts.T, [-1], axis=1)
        return intersections / np.maximum(areas + counts[:-1].sum(axis=1) - intersections, 1)

    def compute_boxes(self) -> np.ndarray:
        """Compute the bounding boxes ``[N, 4]`` of the regions, which must not be empty."""
        from scipy.ndimage import find_objects  # slow to import

        cell_boxes = np.tile(
            np.array([np.inf, np.inf, -np.inf, -np.inf], np.float32), (self.members.shape[1], 1)
        )
        for cell, slices in enumerate(find_objects(self.cells + 1, self.members.shape[1])):
            if slices:
                rows, columns = slices
                cell_boxes[cell] = columns.start, rows.start, columns.stop, rows.stop
        member_boxes = (cell_boxes[is_member] for is_member in self.members)
        corners = [(*boxes[:, :2].min(axis=0), *boxes[:, 2:].max(axis=0)) for boxes in member_boxes]
        return np.array(corners, np.float32).reshape(-1, 4)

    def concatenate(self, other: "Partition") -> "Partition":
        """Return a partition with these regions followed by those of ``other``."""
        pair_codes = self.cells * np.int64(other.members.shape[1]) + other.cells
        unique_codes, cells = np.unique(pair_codes, return_inverse=True)
        self_cells, other_cells = np.divmod(unique_codes, other.members.shape[1])
        members = np.vstack([self.members[:, self_cells], other.members[:, other_cells]])
        return Partition(cells.reshape(pair_codes.shape).astype(np.int32), members)


def make_partition(masks: np.ndarray) -> Partition:
    """Convert boolean ``masks [N, H, W]`` to a partition with one region per mask."""
    # Pixels share a cell if they are in the same masks. The padding supports N = 0.
    bits = np.packbits(np.pad(masks, ((0, 1), (0, 0), (0, 0))), axis=0)
    bits = bits.reshape(len(bits), -1)
    pixel_codes = np.ascontiguousarray(bits.T).view(f"V{len(bits)}").ravel()
    _, first_pixels, cells = np.unique(pixel_codes, return_index=True, return_inverse=True)
    members = masks.reshape(len(masks), len(pixel_codes))[:, first_pixels]
    return Partition(cells.reshape(masks.shape[1:]).astype(np.int32), members)


def search_masks(image: np.ndarray, settings: SearchSettings) -> Partition:
    """Return up to ``settings.limit`` distinct regions of selective search, best first."""
    from rcnn_jax.proposals.ranking import rank_regions  # numba is slow to import

    downscaled = downscale_image(image)
    hierarchies = list(build_hierarchies(downscaled, STRATEGIES[settings.mode]))
    order = rank_regions([len(hierarchy.boxes) for hierarchy in hierarchies], settings.seed)
    boxes = np.concatenate([hierarchy.boxes for hierarchy in hierarchies])[order]
    short_sides = (boxes[:, 2:] - boxes[:, :2]).min(axis=1) * len(image) / len(downscaled)
    is_large = short_sides >= settings.min_side
    max_candidates = settings.limit and CANDIDATES_PER_REGION * settings.limit
    order = order[is_large | ~is_large.any()][:max_candidates]

    # The cells are the intersections of the segments of all distinct segmentations.
    cells = np.zeros(downscaled.shape[:2], np.int64)
    for labels in {id(hierarchy.labels): hierarchy.labels for hierarchy in hierarchies}.values():
        pair_codes = cells.ravel() * labels.size + labels.ravel()
        _, first_pixels, cells = np.unique(pair_codes, return_index=True, return_inverse=True)
    members = np.vstack(
        [
            _compute_segment_membership(hierarchy)[:, hierarchy.labels.ravel()[first_pixels]]
            for hierarchy in hierarchies
        ]
    )[order]
    sampled_cells = cells[np.linspace(0, len(cells) - 1, IOU_SAMPLE_PIXELS).astype(int)]
    members = members[_select_distinct_masks(members[:, sampled_cells])][: settings.limit]
    cells = cells.reshape(downscaled.shape[:2]).astype(np.int32)
    upscaled_cells = cv2.resize(cells, image.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT)
    return Partition(upscaled_cells, members)


def read_masks(path: Path, shape: tuple[int, int], limit: int | None) -> Partition:
    """Read one image's mask proposals, sorted by descending score, without the empty ones.

    Args:
        path: A MATLAB file with CPMC's ``masks``, or MCG's ``superpixels`` and ``labels``, and
            optionally ``scores``.
        shape: The image's height and width.
        limit: The maximum number of regions; None keeps all.

    Raises:
        InputError: If the file is unreadable, lacks those variables or has another image size.
    """
    variables = read_mat(path, "masks", "superpixels", "labels", "scores")
    try:
        if "masks" in variables:
            masks = np.moveaxis(np.atleast_3d(variables["masks"]), 2, 0) > 0
            cells, members = make_partition(masks)
        else:
            superpixel_ids, cells = np.unique(variables["superpixels"], return_inverse=True)
            rows = [np.isin(superpixel_ids, ids) for ids in variables["labels"].ravel()]
            members = np.array(rows, bool).reshape(-1, len(superpixel_ids))
        scores = variables.get("scores", np.zeros(len(members))).ravel().astype(float)
        members = members[np.argsort(-scores.reshape(len(members)), kind="stable")]
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{path}: expected CPMC's 'masks', or MCG's 'superpixels' and 'labels', and "
            "optionally 'scores' with one value per region"
        ) from error
    if cells.shape != shape:
        raise InputError(
            f"{path}: the masks must have the image's height and width, {shape}; got {cells.shape}"
        )
    return Partition(cells.astype(np.int32), members[members.any(axis=1)][:limit])


def _compute_segment_membership(hierarchy: Hierarchy) -> np.ndarray:
    """Return a boolean matrix ``[2N - 1, N]`` of the segments that each region contains."""
    segment_count = len(hierarchy.children) + 1
    membership = np.eye(len(hierarchy.boxes), segment_count, dtype=bool)
    for region, (left_child, right_child) in enumerate(hierarchy.children.tolist(), segment_count):
        membership[region] = membership[left_child] | membership[right_child]
    return membership


def _select_distinct_masks(masks: np.ndarray) -> np.ndarray:
    """Return which of the ranked, flattened ``masks [N, pixels]`` greedy NMS selects."""
    masks = masks.astype(np.float32)
    intersections = masks @ masks.T
    areas, is_selected = intersections.diagonal(), np.ones(len(masks), bool)
    is_duplicate = intersections > DUPLICATE_IOU * (areas[:, None] + areas - intersections)
    for row in range(len(masks)):
        if is_selected[row]:
            is_selected[row + 1 :] &= ~is_duplicate[row, row + 1 :]
    return is_selected
