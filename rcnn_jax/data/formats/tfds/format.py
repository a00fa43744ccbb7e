"""The sources ``tfds:NAME``. Importing tfds takes seconds, so only reading imports it."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from rcnn_jax.data.formats.base import DataFormat, ReadOptions
from rcnn_jax.data.records import ClassificationSet, Dataset
from rcnn_jax.errors import InputError

VOC_SPLITS = {
    "train": "train",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "trainval": "train+validation",
    "test": "test",
}
"""Maps each accepted split name to the split expression of tfds."""


class TfdsFormat(DataFormat):
    """``tfds:voc/2007``, ``tfds:voc/2012`` and ``tfds:imagenet2012``."""

    name = "tfds"
    is_local = False
    has_disjoint_test_split = True

    def list_splits(self, path: Path) -> Sequence[str]:
        """Return the splits of VOC."""
        return [*VOC_SPLITS]

    def read_split(self, path: Path, split: str | None, options: ReadOptions) -> Dataset:
        """Read a split of VOC, after preparing the data if necessary."""
        _check_installed(path)
        from rcnn_jax.data.formats.tfds.reader import read_voc

        return read_voc(path.as_posix(), split, VOC_SPLITS, options)

    def read_classification_set(self, path: Path, options: ReadOptions) -> ClassificationSet:
        """Read the training split of ImageNet, after preparing the data if necessary."""
        _check_installed(path)
        from rcnn_jax.data.formats.tfds.reader import read_imagenet

        return read_imagenet(path.as_posix(), options)


def _check_installed(path: Path) -> None:
    if find_spec("tensorflow_datasets") is None:
        raise InputError(
            f"tfds:{path.as_posix()}: requires tensorflow-datasets, which is installed only on "
            "Python 3.14, since its dependencies have no later builds. Use that Python, or pass "
            "the directory of the data"
        )
