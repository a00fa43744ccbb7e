"""Test-time options of every detector that regresses boxes: a second round, voting and flips."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from rcnn_jax.errors import InputError, require_fraction, require_positive
from rcnn_jax.ops import mirror_boxes
from rcnn_jax.stored_names import stored_as
from rcnn_jax.structs import Array, Canvas, Regions

VOTING = {"voc": (0.3, 0.5), "coco": (0.443, 0.854)}
"""ION's voting thresholds for each data set. VOC's shift boxes too far for COCO's higher IoUs."""


@stored_as("Refinement", "rounds revisited voting flip", revisited="second_round_regions")
@dataclass(frozen=True)
class Refinement:
    """Test-time options, as in Gidaris and Komodakis (2015) and ION. None affects training."""

    rounds: Literal[1, 2] = 1
    """A second round scores and regresses the regressed boxes. Both rounds' boxes enter NMS."""
    second_round_regions: int = 512
    """The number of top-scoring regions that enter the second round."""
    voting: tuple[float, float] | None = None
    """Box voting: the IoU threshold of NMS, which replaces the detector's own, and the minimum IoU
    of the boxes whose weighted mean replaces a kept box. 0.3 0.5 suit VOC, and 0.443 0.854 COCO."""
    flip: bool = False
    """Whether each region's scores and boxes are averaged with those in the mirror image."""

    def __post_init__(self) -> None:
        is_pair = isinstance(self.voting, tuple) and len(self.voting) == 2
        if not (is_pair or self.voting is None):
            raise InputError(f"voting must be None or a tuple of two IoUs; got {self.voting!r}")
        if not isinstance(self.flip, bool):
            raise InputError(f"flip must be True or False; got {self.flip!r}")
        require_positive(self, "second_round_regions", "voting")
        require_fraction(self, "voting")
        if self.rounds not in (1, 2):
            raise InputError(f"rounds must be 1 or 2; got {self.rounds!r}")

    @property
    def has_extra_passes(self) -> bool:
        """Whether the network runs more than once on any region."""
        return self.flip or self.rounds > 1

    def get_nms_options(self, nms_threshold: float) -> dict[str, Any]:
        """Return the thresholds for ``postprocess``, given the detector's own NMS threshold."""
        names = "iou_threshold", "vote_threshold"
        return dict(zip(names, self.voting or (nms_threshold,), strict=False))


class Candidates(NamedTuple):
    """Each region's score and box for each class, before NMS."""

    boxes: jax.Array
    """``[N, K, 4]``, or ``[N, 4]`` without box regression."""
    scores: jax.Array
    """``[N, K]``."""

    def select_best_boxes(self) -> jax.Array:
        """Return each region's box ``[N, 4]`` for its top-scoring class."""
        return self.boxes[jnp.arange(len(self.boxes)), self.scores.argmax(axis=1)]


type RunHeadsFn = Callable[[Regions, bool], Candidates]
"""``run_heads(regions, mirrored)`` runs the heads on regions of an image or its mirror image."""


class RefinedCandidates(NamedTuple):
    """The candidates of all rounds."""

    candidates: Candidates
    valid: Array  # [N]
    proposal_indices: Array  # [N]; the proposal that each candidate came from


def refine_candidates(
    settings: Refinement, run_heads: RunHeadsFn, regions: Regions, extent: Array
) -> RefinedCandidates:
    """Run the heads on ``regions``, with any flip and second round.

    ``run_heads`` may be pure, or may call its own compiled functions on concrete boxes.
    """

    def run_round(regions: Regions) -> Candidates:
        candidates = run_heads(regions, False)
        if not settings.flip:
            return candidates
        mirrored = regions._replace(boxes=mirror_boxes(regions.boxes, extent[1]))
        return _average_with_mirror(candidates, run_heads(mirrored, True), extent)

    first = RefinedCandidates(run_round(regions), regions.valid, jnp.arange(len(regions.valid)))
    if settings.rounds == 1:
        return first
    count = min(settings.second_round_regions, len(regions.valid))
    regressed, indices = _select_top_regions(first, count)
    return concatenate_rows(
        first, RefinedCandidates(run_round(regressed), regressed.valid, indices)
    )


def concatenate_rows[Rows](first: Rows, second: Rows) -> Rows:
    """Concatenate each field of two records of the same type."""
    return jax.tree.map(lambda *fields: jnp.concatenate(fields), first, second)


def mirror_canvas(canvas: Canvas) -> Canvas:
    """Flip the image horizontally, keeping it in the canvas's top left corner."""
    columns, width = jnp.arange(canvas.pixels.shape[1]), canvas.extent[1]
    return canvas._replace(pixels=jnp.asarray(canvas.pixels)[:, (width - 1 - columns).clip(0)])


@jax.jit
def _average_with_mirror(original: Candidates, mirrored: Candidates, extent: Array) -> Candidates:
    boxes = (original.boxes + mirror_boxes(mirrored.boxes, extent[1])) / 2
    return Candidates(boxes, (original.scores + mirrored.scores) / 2)


@partial(jax.jit, static_argnums=1)
def _select_top_regions(first: RefinedCandidates, count: int) -> tuple[Regions, jax.Array]:
    scores = jnp.where(first.valid, first.candidates.scores.max(axis=1), -jnp.inf)
    scores, indices = jax.lax.top_k(scores, count)
    valid = scores > -jnp.inf
    boxes = first.candidates.select_best_boxes()[indices]
    return Regions(jnp.where(valid[:, None], boxes, 0), valid), indices
