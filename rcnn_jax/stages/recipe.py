"""The training stages of any method, in order."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rcnn_jax.data import Dataset
from rcnn_jax.data.tiles import make_tiled_dataset
from rcnn_jax.detectors.rcnn import RCNNSettings
from rcnn_jax.detectors.spec import DetectorSpec
from rcnn_jax.model import Model
from rcnn_jax.nets import Backbone
from rcnn_jax.proposals import SearchSettings
from rcnn_jax.stages.estimate import estimate_run_cost
from rcnn_jax.stages.finetune import finetune
from rcnn_jax.stages.inputs import Proposals
from rcnn_jax.stages.proposals import find_proposals
from rcnn_jax.stages.regress import RegressionSettings, train_regressors
from rcnn_jax.stages.scale import ScaleSettings
from rcnn_jax.stages.svms import SVMSettings, train_svms
from rcnn_jax.stages.validation import HeldOut, validate
from rcnn_jax.stages.windows import WindowSettings
from rcnn_jax.structs import Detections, Tree
from rcnn_jax.training.optimizers import TrainingSettings
from rcnn_jax.training.runs import Run

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Recipe:
    """How a pretrained backbone becomes a detector. The defaults are R-CNN's."""

    detector: DetectorSpec = RCNNSettings()
    """The detector's settings."""
    finetune: TrainingSettings = TrainingSettings()
    """The network's training. For R-CNN and SPPnet, 0 steps disable it."""
    search: SearchSettings = SearchSettings()
    """The selective search, for the detectors that need proposals."""
    threshold: float = 0.0
    """The saved model's default minimum score."""
    tile: int | None = None
    """The side of the tiles that the model searches large images in."""
    first_stage: TrainingSettings = TrainingSettings(steps=0)
    """An optional training stage before ``finetune``. ION trains only its new layers in it."""
    windows: WindowSettings = WindowSettings()
    """How R-CNN samples crops for fine-tuning."""
    scaling: ScaleSettings = ScaleSettings()
    """How R-CNN and SPPnet scale features for the SVMs and the regressors."""
    svm: SVMSettings = SVMSettings()
    """The SVMs of R-CNN and SPPnet."""
    regression: RegressionSettings = RegressionSettings()
    """The box regressors of R-CNN and SPPnet."""

    @property
    def steps(self) -> int:
        """The number of steps of both training stages."""
        return self.first_stage.steps + self.finetune.steps

    def with_steps(self, steps: int) -> "Recipe":
        """Return the recipe with this many steps in all, divided in the same proportion."""
        first = steps * self.first_stage.steps // max(self.steps, 1)
        return replace(
            self,
            first_stage=replace(self.first_stage, steps=first),
            finetune=replace(self.finetune, steps=steps - first),
        )

    def start(self, classes: tuple[str, ...], backbone: Backbone, pretrained: Tree) -> Model:
        """Create the model that ``train`` takes, from the backbone's ``pretrained`` parameters."""
        self.first_stage.resolve_frozen(backbone, pretrained)
        if self.finetune.steps:
            self.finetune.resolve_frozen(backbone, pretrained)
        elif not self.first_stage.steps:
            self.detector.check_untuned(backbone)
        return Model.start(
            classes,
            backbone,
            pretrained,
            self.detector,
            seed=self.finetune.seed,
            search=self.search,
            threshold=self.threshold,
            tile=self.tile,
        )


def train(
    run: Run,
    model: Model,
    dataset: Dataset,
    proposals: Proposals | None,
    recipe: Recipe,
    held_out: HeldOut | None = None,
) -> Model:
    """Fine-tune the network, and then fit any SVMs and box regressors.

    Args:
        run: from ``open_run``.
        model: from ``recipe.start``.
        dataset: the training images.
        proposals: each image's boxes, or None if ``model.needs_proposals`` is false.
        recipe: the settings of every stage.
        held_out: validation images, on which a detector without SVMs selects its checkpoint.
    """
    if recipe.first_stage.steps:
        settings = recipe.first_stage
        model = finetune(
            run, model, dataset, proposals, settings, recipe.windows, name="first stage"
        )
    model = finetune(run, model, dataset, proposals, recipe.finetune, recipe.windows, held_out)
    if model.settings.has_svm_heads and proposals is not None:
        model = train_svms(run, model, dataset, proposals, recipe.svm, recipe.scaling)
        model = train_regressors(run, model, dataset, proposals, recipe.regression, recipe.scaling)
    return model


def train_and_validate(
    run: Run, model: Model, dataset: Dataset, recipe: Recipe, held_out: Dataset | None = None
) -> tuple[Model, Sequence[Detections]]:
    """Find any proposals, ``train``, and detect in the ``held_out`` images.

    Returns:
        The trained model, and its detections in each held-out image, if there are any.
    """

    def get_proposals(dataset: Dataset) -> Proposals | None:
        return find_proposals(run, dataset, model.search) if model.needs_proposals else None

    if model.settings.crop:
        crops = recipe.finetune.steps * recipe.finetune.batch_size
        logger.info(
            str(estimate_run_cost(run, model, dataset, held_out, crops=crops, svm=recipe.svm))
        )
    if held_out is None:
        return train(run, model, dataset, get_proposals(dataset), recipe), []
    full_images = HeldOut(held_out, get_proposals(held_out))
    validation = HeldOut(make_tiled_dataset(held_out, recipe.tile)) if recipe.tile else full_images
    model = train(run, model, dataset, get_proposals(dataset), recipe, validation)
    return model, validate(run, model, full_images, recipe.finetune)
