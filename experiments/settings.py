"""The settings of a detection experiment: a recipe, a dataset and the backbone's weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rcnn_jax.errors import InputError
from rcnn_jax.nets import Backbone
from rcnn_jax.proposals import Layout
from rcnn_jax.recipes import SMALL, SMALL_WEIGHTS
from rcnn_jax.stages import Recipe, TrainingSettings


@dataclass(frozen=True)
class Experiment(Recipe):
    """Train and evaluate a detector. The defaults shown are those of the selected preset."""

    data: str = "tfds:voc/2007"
    """The dataset: a VOC or COCO directory, tfds:voc/2007, tfds:voc/2012 or demo."""
    train_split: str = "trainval"
    """The training split. Append a slice, as in trainval[:10], to use only part of it."""
    test_split: str = "test"
    """The split to evaluate on. It also accepts a slice."""
    submission: str | None = None
    """A challenge such as VOC2012: write an archive for its evaluation server, and no metrics."""
    run_dir: Path = Path("runs/paper")
    """The directory for checkpoints and results. Repeating the command resumes from it."""
    weights: str | None = "caffenet"
    """Pretrained weights: a backbone name, a hub repository, or a .safetensors/.onnx/.pth file."""
    pretrain_data: str | None = None
    """Instead of --weights, pre-train on tfds:imagenet2012, demo, or one subdirectory per class."""
    tfds_dir: Path | None = None
    """The directory of prepared tfds data, if it is not the default one."""
    archives: Path | None = None
    """A directory with the official tar archives, to prepare tfds data without downloading."""
    train_proposals: Path | None = None
    """A .mat or .npz file of proposals for the training split, instead of selective search."""
    test_proposals: Path | None = None
    """A .mat or .npz file of proposals for the test split, instead of selective search."""
    proposal_layout: Layout | None = None
    """The box format of those files. By default, yxyx1 (one-based) for .mat and xyxy for .npz."""
    estimate: bool = True
    """For R-CNN, print an estimate of the run time and disk usage before training."""
    compare_with_paper: bool = False
    """Also print the R-CNN paper's per-class AP."""
    visualization_count: int = 24
    """The number of test images to draw detections on."""
    backbone: Backbone = Backbone()
    """The architecture that --pretrain-data trains. With --weights, the weights determine it."""
    pretrain: TrainingSettings = TrainingSettings(
        steps=450_000, batch_size=256, learning_rate=0.01, drop_every=100_000, head_rate=1.0
    )
    """The schedule of pre-training on --pretrain-data."""

    def reject_options(self, *names: str) -> None:
        """Raise ``InputError`` if a field that the experiment ignores differs from its default."""
        for name in names:
            if getattr(self, name) != getattr(Experiment, name):
                raise InputError(f"this experiment does not support --{name.replace('_', '-')}")


def make_small_preset(method: str, **overrides: Any) -> Experiment:
    """Make an experiment from the method's ``SMALL`` recipe, which is sized for two CPU cores."""
    return Experiment(**{**vars(SMALL[method]), "weights": SMALL_WEIGHTS, **overrides})
