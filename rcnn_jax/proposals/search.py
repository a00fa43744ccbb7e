"""Selective search (Uijlings, van de Sande, Gevers and Smeulders, 2013).

The modules that use numba are imported inside functions, because numba is slow to import and a
detector with a region proposal network never needs it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import cv2
import numpy as np

from rcnn_jax.errors import InputError
from rcnn_jax.proposals.appearance import (
    ColourSpace,
    blur_planes,
    convert_colour_space,
    quantize_colours,
    quantize_gradients,
)
from rcnn_jax.stored_names import stored_as

type Mode = Literal["single", "fast", "quality"]
"""The preset of selective search, which builds 1, 12 or 80 region hierarchies respectively."""

MAX_PIXELS = 400 * 300
"""A larger image is downscaled to this area for the search."""
BLUR_SIGMA = 0.7
"""The standard deviation, in pixels, of the blur that precedes segmentation and gradients."""


class Strategies(NamedTuple):
    """The diversification strategies of a mode. One hierarchy is built for each combination."""

    colour_spaces: tuple[ColourSpace, ...]
    segmentation_scales: tuple[int, ...]  # the paper's k
    similarity_terms: tuple[str, ...]


class Hierarchy(NamedTuple):
    """N segments, followed by the N - 1 regions that result from merging them."""

    labels: np.ndarray  # [H, W]; each pixel's segment
    boxes: np.ndarray  # [2N - 1, 4]
    children: np.ndarray  # [N - 1, 2]; row i holds the two regions that region N + i merges


STRATEGIES: dict[Mode, Strategies] = {
    "single": Strategies(("HSV",), (100,), ("CTSF",)),
    "fast": Strategies(("HSV", "Lab"), (70, 150), ("CTSF", "TSF", "F")),
    "quality": Strategies(
        ("HSV", "Lab", "rgI", "H", "I"), (50, 100, 150, 300), ("CTSF", "TSF", "F", "S")
    ),
}


@stored_as("SearchSettings", "mode seed min_side limit")
@dataclass(frozen=True)
class SearchSettings:
    """The parameters of selective search. With the pixels, they determine the proposals."""

    mode: Mode = "fast"
    """``single``, ``fast`` or ``quality``, which build 1, 12 or 80 region hierarchies."""
    seed: int = 0
    """The seed for the random part of the ranking."""
    min_side: int = 16
    """The minimum width and height of a box, in pixels."""
    limit: int | None = None
    """The maximum number of boxes per image; None keeps all."""

    def __post_init__(self) -> None:
        if self.mode not in STRATEGIES:
            raise InputError(
                f"SearchSettings: mode must be one of {', '.join(STRATEGIES)}; got {self.mode!r}"
            )
        for name, minimum in (("seed", 0), ("min_side", 0), ("limit", 1)):
            value = getattr(self, name)
            if value is not None and value < minimum:
                raise InputError(f"SearchSettings: {name} must be >= {minimum}; got {value}")


def selective_search(
    image: np.ndarray, *, mode: Mode = "fast", seed: int = 0, min_side: int = 16
) -> np.ndarray:
    """Propose boxes that are likely to contain objects, by selective search.

    The search releases the GIL, so several threads can process images in parallel.

    Args:
        image: uint8 RGB ``[H, W, 3]``.
        mode: ``"single"``, ``"fast"`` or ``"quality"``, in order of increasing time and number of
            boxes.
        seed: The seed for the random part of the ranking.
        min_side: The minimum width and height of a box, in pixels.

    Returns:
        Distinct float32 boxes ``[N, 4]``, best first. The first is always the whole image, even if
        that is smaller than ``min_side``.

    Raises:
        InputError: If ``image`` has another dtype or shape, or an option is out of range.
    """
    return propose(image, SearchSettings(mode, seed, min_side))


def propose(image: np.ndarray, settings: SearchSettings) -> np.ndarray:
    """Run ``selective_search`` with ``settings``, and keep the first ``settings.limit`` boxes.

    Args:
        image: uint8 RGB ``[H, W, 3]``.
        settings: The search's parameters, such as a trained model's ``search``.

    Returns:
        Distinct float32 boxes ``[N, 4]``, best first.

    Raises:
        InputError: If ``image`` has another dtype or shape, or is empty.
    """
    from rcnn_jax.proposals.ranking import diversify_boxes, rank_regions

    image = np.asarray(image)
    if image.dtype != np.uint8 or image.shape[2:] != (3,) or image.size == 0:
        raise InputError(
            f"`image` must be non-empty uint8 [H, W, 3]; got {image.dtype} {list(image.shape)}"
        )
    downscaled = downscale_image(image)
    hierarchies = build_hierarchies(downscaled, STRATEGIES[settings.mode])
    boxes_by_hierarchy = [hierarchy.boxes for hierarchy in hierarchies]
    order = rank_regions([*map(len, boxes_by_hierarchy)], settings.seed)
    height, width, _ = image.shape
    scales = (width / downscaled.shape[1], height / downscaled.shape[0]) * 2
    boxes = np.rint(np.concatenate(boxes_by_hierarchy)[order] * scales)
    boxes = boxes[(boxes[:, 2:] - boxes[:, :2] >= settings.min_side).all(axis=1)]
    boxes = np.vstack([(0, 0, width, height), boxes], dtype=np.float32)
    return diversify_boxes(boxes)[: settings.limit]


def downscale_image(image: np.ndarray) -> np.ndarray:
    """Resize ``image [H, W, 3]`` to an area of about ``MAX_PIXELS`` if it is larger."""
    height, width, _ = image.shape
    scale = min((MAX_PIXELS / (height * width)) ** 0.5, 1)
    size = [min(max(round(side * scale), 1), MAX_PIXELS) for side in (width, height)]
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA)


def build_hierarchies(image: np.ndarray, strategies: Strategies) -> Iterator[Hierarchy]:
    """Yield a hierarchy of ``image [H, W, 3]`` for each combination of ``strategies``."""
    from rcnn_jax.proposals.grouping import describe_segments, group_segments
    from rcnn_jax.proposals.segmentation import build_pixel_graph, segment_graph

    for colour_space in strategies.colour_spaces:
        planes = convert_colour_space(image, colour_space)
        blurred_planes = blur_planes(planes, BLUR_SIGMA)
        graph = build_pixel_graph(blurred_planes)
        colour, texture = quantize_colours(planes), quantize_gradients(blurred_planes)
        for k in strategies.segmentation_scales:
            labels = segment_graph(graph, k=k, min_size=k // 2)
            segments = describe_segments(labels, colour, texture)
            for terms in strategies.similarity_terms:
                yield Hierarchy(labels, *group_segments(segments, terms))
