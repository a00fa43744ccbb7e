"""The result of ``Model.predict`` for one image, and its conversions."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from rcnn_jax.data.rle import RLE, crop_mask
from rcnn_jax.evaluation import detections_as_json, encode_masks
from rcnn_jax.model.drawing import draw_detections
from rcnn_jax.model.sources import SourceImage
from rcnn_jax.structs import Detections

if TYPE_CHECKING:
    import supervision


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """The detections in one image or video frame, best first, as NumPy arrays.

    ``len(result)`` counts the detections. A boolean mask, a slice, an index or an index array
    selects some of them as another ``Result``: ``result[result.scores > 0.5]``.
    """

    detections: Detections
    """The same detections as ``model(image)`` returns them, with each mask within its box."""
    classes: tuple[str, ...]
    """All of the model's class names, which ``labels`` index."""
    image_shape: tuple[int, int]
    """The height and width of the upright image."""
    source: SourceImage
    """The image's origin, and the function that decodes it."""

    @property
    def boxes(self) -> np.ndarray:
        """float32 ``[N, 4]``: ``x1, y1, x2, y2`` in pixels of the upright image."""
        return np.asarray(self.detections.boxes)

    @property
    def scores(self) -> np.ndarray:
        """float32 ``[N]``."""
        return np.asarray(self.detections.scores)

    @property
    def labels(self) -> np.ndarray:
        """int32 ``[N]``, indices into ``classes``."""
        return np.asarray(self.detections.labels)

    @property
    def class_names(self) -> np.ndarray:
        """The class name of each detection, as a string array ``[N]``."""
        return np.array(self.classes)[self.labels]

    @cached_property
    def masks(self) -> np.ndarray | None:
        """bool ``[N, H, W]``, computed on first use, or None if the model predicts no masks."""
        if (rle_masks := self.rle_masks) is None:
            return None
        masks = np.zeros((len(self), *self.image_shape), bool)
        for mask, (top, left, patch) in zip(masks, map(crop_mask, rle_masks), strict=True):
            mask[top : top + patch.shape[0], left : left + patch.shape[1]] = patch
        return masks

    @property
    def rle_masks(self) -> list[RLE] | None:
        """The masks in COCO's run-length encoding, which is compact, or None."""
        masks = self._encoded_detections.masks
        return None if masks is None else masks[self._score_ranks].tolist()

    @cached_property
    def image(self) -> np.ndarray:
        """The upright uint8 RGB pixels ``[H, W, 3]``. An image file is read again on first use."""
        return self.source.load()

    @property
    def path(self) -> Path | None:
        """The image or video file, or None for an image in memory."""
        return self.source.path

    @property
    def frame_index(self) -> int | None:
        """The zero-based index of a video frame, or None for an image."""
        return self.source.frame_index

    @property
    def timestamp(self) -> float | None:
        """The time of a video frame in seconds from the first frame, or None for an image."""
        return self.source.timestamp

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: slice | ArrayLike) -> "Result":
        rows = np.atleast_1d(np.arange(len(self))[index])  # type: ignore[index]
        if rows.ndim != 1:
            raise IndexError(f"index must select along one axis; got {index!r}")
        return replace(self, detections=jax.tree.map(itemgetter(rows), self.detections))

    def __iter__(self) -> Iterator["Result"]:
        return (self[row] for row in range(len(self)))

    def __repr__(self) -> str:
        names, counts = np.unique(self.class_names, return_counts=True)
        fields = {
            "path": self.path and str(self.path),
            "frame_index": self.frame_index,
            "image_shape": self.image_shape,
            "counts": dict(zip(names.tolist(), counts.tolist(), strict=True)),
        }
        pairs = (f"{name}={value!r}" for name, value in fields.items() if value is not None)
        return f"Result({', '.join(pairs)})"

    def to_records(self) -> list[dict[str, Any]]:
        """Return one dictionary of JSON values per detection, as ``detect --json`` writes them.

        The keys are ``image`` (the path, or None), ``label`` (the class name), ``score`` and
        ``box``; ``mask``, a COCO RLE, if there are masks; and ``frame_index`` and ``timestamp``
        for a video frame.
        """
        records = detections_as_json(
            "", self._encoded_detections, self.classes, shape=self.image_shape
        )
        origin: dict[str, Any] = {"image": self.path and str(self.path)}
        if self.frame_index is not None:
            origin |= {"frame_index": self.frame_index, "timestamp": self.timestamp}
        return [records[rank] | origin for rank in self._score_ranks]

    def draw(self) -> np.ndarray:
        """Return a uint8 RGB copy of the image with the boxes, captions and masks drawn on it."""
        return draw_detections(self.source.load(), self._encoded_detections, self.classes)

    def to_supervision(self) -> "supervision.Detections":
        """Convert to ``supervision.Detections``, with the class names in ``data["class_name"]``.

        Raises:
            ImportError: if supervision, which the extra of that name installs, is missing.
        """
        try:
            import supervision
        except ImportError as error:
            raise ImportError("to_supervision needs an extra: pip install supervision") from error
        return supervision.Detections(
            xyxy=self.boxes.copy(),
            mask=self.masks,
            confidence=self.scores.copy(),
            class_id=self.labels.astype(int),
            data={"class_name": self.class_names},
        )

    @cached_property
    def _encoded_detections(self) -> Detections:
        """The detections by descending score, with RLE masks."""
        return encode_masks(self.detections, self.image_shape)

    @property
    def _score_ranks(self) -> np.ndarray:
        """Each detection's row in ``_encoded_detections``. Indexing may have reordered them."""
        return np.argsort(np.argsort(-self.scores, kind="stable"))
