"""Trains the packaged detector: ``python -m experiments.packaged``."""

import sys
from dataclasses import dataclass, replace
from pathlib import Path

from experiments.launch import launch_experiment
from rcnn_jax import stages
from rcnn_jax.data import open_dataset
from rcnn_jax.data.holdout import select_held_out_images
from rcnn_jax.data.identity import remove_shared_images
from rcnn_jax.evaluation import best_operating_point
from rcnn_jax.model import save, transfer_model
from rcnn_jax.recipes import FROZEN, plan_training
from rcnn_jax.training import hosts


@dataclass(frozen=True)
class Packaged:
    """Train Faster R-CNN from random heads, and then a mask head alone. Save the heads."""

    data: str = "VOCdevkit/VOC2007"
    """The data set."""
    box_split: str = "train2k"
    """The split with boxes. A sample of it is held out, and selects the score threshold."""
    mask_split: str = "Segmentation/train"
    """The split with instance masks."""
    box_steps: int = 6000
    """The number of steps on box_split."""
    mask_steps: int = 1000
    """The number of steps on mask_split."""
    run_dir: Path = Path("runs/packaged")
    """The run directory. The model is its subdirectory named model."""


def train_packaged_detector(run: stages.Run, settings: Packaged) -> None:
    """Train both stages, and save the model without its backbone."""
    dataset = open_dataset(settings.data, settings.box_split)
    held_out = select_held_out_images(dataset)  # not from val, which stays unseen for evaluation
    training_set = remove_shared_images(dataset, held_out) if held_out else dataset
    plan = plan_training(
        training_set, method="faster", packaged_start=False, steps=settings.box_steps
    )
    model, detections = stages.train_and_validate(
        run, plan.model, plan.dataset, plan.recipe, held_out
    )
    if held_out and (point := best_operating_point(held_out, detections)):
        model = replace(model, threshold=point.threshold)

    mask_recipe = FROZEN["mask"]
    detector = mask_recipe.detector.replace(**vars(model.settings))
    model = transfer_model(model, model.classes, detector)
    # The refiner has learnt to separate objects from ten times as many images as have masks.
    encoder = {name: model.params["refiner"][name] for name in model.params["mask_encoder"]}
    model = model.with_params(mask_encoder=encoder)
    training = replace(
        mask_recipe.finetune,
        steps=settings.mask_steps,
        learning_rate=3e-3,
        clip_norm=2.0,
        trained_parts=("mask_encoder", "mask"),
    )
    masks = open_dataset(settings.data, settings.mask_split, classes=model.classes)
    model = stages.finetune(run, model, masks, None, training, name="mask head")
    if hosts.is_first():
        save(model, settings.run_dir / "model", backbone=plan.weights)


def main(arguments: list[str]) -> None:
    """Run the experiment with command-line ``arguments``."""
    launch_experiment("packaged", {"voc": Packaged()}, train_packaged_detector, arguments)


if __name__ == "__main__":
    main(sys.argv[1:])
