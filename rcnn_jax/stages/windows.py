"""R-CNN's training batches: warped windows, sampled from across the whole data set."""

import tempfile
from collections.abc import Iterable
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from rcnn_jax.data import Dataset
from rcnn_jax.detectors.rcnn import CropSettings
from rcnn_jax.errors import InputError
from rcnn_jax.nets import Backbone
from rcnn_jax.ops import context_boxes, match
from rcnn_jax.stages.cropping import make_crop_fn
from rcnn_jax.stages.inputs import Proposals, jit_with_truth
from rcnn_jax.stored_names import stored_as
from rcnn_jax.structs import Array, Tree, Truth
from rcnn_jax.training.loop import ALL_ROWS, Batches
from rcnn_jax.training.prefetch import prefetch
from rcnn_jax.utils.disk_list import report_tmpdir_errors

WINDOW_DTYPE = np.dtype([("box", np.float32, 4), ("label", np.int32), ("image", np.int32)])


@stored_as("WindowSettings", "foreground_iou foreground_fraction mirror")
@dataclass(frozen=True)
class WindowSettings:
    """How R-CNN's fine-tuning samples its windows. The defaults are the paper's."""

    foreground_iou: float = 0.5
    """A window with at least this IoU with an object has its class. All others are background."""
    foreground_fraction: float = 0.25
    """The fraction of each batch that is foreground."""
    mirror: bool = True
    """Whether each window is flipped horizontally with probability 0.5."""

    def __post_init__(self) -> None:
        if not 0 < (iou := self.foreground_iou) <= 1:
            raise InputError(f"WindowSettings: foreground_iou must be in (0, 1]; got {iou}")
        if not 0 < (value := self.foreground_fraction) < 1:
            raise InputError(f"WindowSettings: foreground_fraction must be in (0, 1); got {value}")


def make_window_batches(
    dataset: Dataset,
    proposals: Proposals,
    backbone: Backbone,
    crop: CropSettings,
    settings: WindowSettings,
) -> Batches:
    """Create a source of ``(crops, labels)``, sampled with replacement from all images' windows.

    Raises:
        InputError: if no proposal is background.
    """
    records, background = dataset.records, len(dataset.classes)

    @jit_with_truth
    def label_windows(boxes: Array, truth: Truth) -> tuple[Array, Array]:
        matches = match(boxes, truth, foreground=settings.foreground_iou)
        windows = context_boxes(boxes, size=crop.size, context=crop.context, square=crop.square)
        return windows, jnp.where(matches.foreground, truth.labels[matches.index], background)

    def list_windows(index: int) -> np.ndarray:
        objects = records[index].objects
        boxes, labels = label_windows(np.concatenate([objects.boxes, proposals[index]]), objects)
        return np.rec.fromarrays([boxes, labels, np.full(len(boxes), index)], WINDOW_DTYPE)

    image_windows = prefetch(list_windows, range(len(records)))
    backgrounds, foregrounds = _partition_windows(image_windows, background)
    if not len(backgrounds):
        threshold = f"foreground_iou={settings.foreground_iou}"
        raise InputError(f"{dataset.name}: no proposal is background at {threshold}")

    crop_windows = make_crop_fn(records, size=crop.size, fill=backbone.mean)

    def sample_batch(
        rng: np.random.Generator, batch_size: int, step: int, rows: slice = ALL_ROWS
    ) -> tuple[Tree, list[str]]:
        foreground_count = round(batch_size * settings.foreground_fraction)
        background_sample = rng.choice(backgrounds, batch_size - foreground_count)
        windows = np.concatenate([background_sample, rng.choice(foregrounds, foreground_count)])
        indices, is_flipped = windows["image"], (rng.random(batch_size) < 0.5) & settings.mirror
        crops = crop_windows(indices[rows], windows["box"][rows], is_flipped[rows])
        return (crops, windows["label"][rows]), [records[index].id for index in indices.tolist()]

    return sample_batch


def _partition_windows(image_windows: Iterable[np.ndarray], background: int) -> list[np.ndarray]:
    """Return the background and the foreground windows, memory-mapped since they can take GBs."""
    with (
        report_tmpdir_errors(),
        tempfile.TemporaryFile() as background_file,
        tempfile.TemporaryFile() as foreground_file,
    ):
        for windows in image_windows:
            background_file.write(windows[windows["label"] == background].tobytes())
            foreground_file.write(windows[windows["label"] != background].tobytes())
        return [
            np.memmap(file, WINDOW_DTYPE, "r") if file.tell() else np.zeros(0)
            for file in (background_file, foreground_file)
        ]
