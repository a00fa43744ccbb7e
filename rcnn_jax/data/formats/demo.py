"""The source ``demo``: generated scenes for detection and generated portraits for pre-training."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rcnn_jax.data.dataset_builder import check_classes
from rcnn_jax.data.formats.base import DataFormat, ReadOptions
from rcnn_jax.data.records import ClassificationSet, Dataset
from rcnn_jax.data.scenes import SCENE_CLASSES, portraits, scenes
from rcnn_jax.errors import make_unknown_split_error

_SCENE_COUNTS_AND_SEEDS = {"train": (300, 0), "val": (100, 1), "test": (100, 2)}
_PORTRAIT_COUNT = 100_000


class DemoFormat(DataFormat):
    """Generated images of five shapes."""

    name = "demo"
    default_split = "train"
    is_local = False
    has_disjoint_test_split = True

    def parse_source(self, source: str) -> str | None:
        """Accept the name alone."""
        return source if source == self.name else None

    def list_splits(self, path: Path) -> Sequence[str]:
        """Return ``train``, ``val`` and ``test``."""
        return [*_SCENE_COUNTS_AND_SEEDS]

    def list_covering_splits(self, path: Path) -> Sequence[str | None]:
        """Return all splits, since they are disjoint."""
        return self.list_splits(path)

    def read_split(self, path: Path, split: str | None, options: ReadOptions) -> Dataset:
        """Generate the scenes of a split."""
        if split not in _SCENE_COUNTS_AND_SEEDS:
            raise make_unknown_split_error(self.name, split, _SCENE_COUNTS_AND_SEEDS)
        classes = SCENE_CLASSES if options.classes is None else options.classes
        check_classes(dict.fromkeys(SCENE_CLASSES, self.name), classes)
        count, seed = _SCENE_COUNTS_AND_SEEDS[split]
        return replace(scenes(count, seed=seed).with_classes(classes), name=f"{self.name} {split}")

    def read_classification_set(self, path: Path, options: ReadOptions) -> ClassificationSet:
        """Return portraits, which are generated as they are loaded."""
        return portraits(_PORTRAIT_COUNT, seed=0)
