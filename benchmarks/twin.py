"""Trains and scores torchvision's Faster R-CNN with the small recipe's settings and batches.

This baseline keeps torchvision's initialisation, its RoIAlign without the half-pixel shift, and
its losses, which average over a batch's boxes where this library averages per image.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tyro

from benchmarks.harness import BenchmarkContext
from rcnn_jax.data import Dataset, open_dataset
from rcnn_jax.evaluation import evaluate
from rcnn_jax.nets.importers.hub import locate_weights, read_tensors
from rcnn_jax.recipes import SMALL, SMALL_WEIGHTS
from rcnn_jax.stages import Recipe
from rcnn_jax.stages.examples import example_batches
from rcnn_jax.stored_names import encode_settings
from rcnn_jax.structs import Detections
from rcnn_jax.training.cache_keys import fingerprint
from rcnn_jax.training.optimizers import make_schedule

PROBE_IMAGE = np.array([[[0] * 3, [255] * 3]] * 2, np.uint8)
"""Black on the left and white on the right, so its canvas reveals the sampled scale and flip."""


def make_training_inputs(recipe: Recipe, dataset: Dataset, weights: str) -> dict[str, Any]:
    """Return the settings, weights, examples and step schedule that ``peers.twin`` trains on."""
    image_settings = recipe.detector.get_image_settings()
    seed, steps = recipe.finetune.seed, recipe.finetune.steps
    probes = [replace(record, load=PROBE_IMAGE.copy) for record in dataset.records]
    batches = example_batches(replace(dataset, records=probes), None, image_settings, seed=seed)
    index_by_id = {record.id: index for index, record in enumerate(dataset.records)}

    def describe_batch(step: int) -> tuple[list[int], np.ndarray, int]:
        batch, ids = batches(np.random.default_rng([seed, step]), recipe.finetune.batch_size, step)
        pixels, extents = batch.canvas
        return [index_by_id[image_id] for image_id in ids], pixels[:, 0, 0, 0] > 0, extents[0, 0]

    indices, flips, sides = map(np.array, zip(*map(describe_batch, range(steps)), strict=True))
    examples = {}
    for index in np.unique(indices).tolist():
        record = dataset.records[index]
        truth, is_used = record.truth, ~record.truth.difficult
        examples[str(index)] = record.load(), truth.boxes[is_used], truth.labels[is_used]
    return {
        "detector": encode_settings(recipe.detector),
        "training": encode_settings(recipe.finetune),
        "class_count": len(dataset.classes),
        "weights": read_tensors(locate_weights(weights)),
        "examples": examples,
        "image_indices": indices,
        "flips": flips,
        "short_sides": sides,
        "learning_rates": np.asarray(jax.vmap(make_schedule(recipe.finetune))(np.arange(steps))),
    }


def _convert_detections(output: dict[str, np.ndarray]) -> Detections:
    labels = output["labels"].astype(np.int32)
    return Detections(output["boxes"], output["scores"], labels - 1, labels > 0)


def main(
    peer_python: Path,
    data: Path,
    train_split: str = "train1k",
    test_split: str = "val500",
    weights: str = SMALL_WEIGHTS,
    steps: int = SMALL["faster"].finetune.steps,
    run_dir: Path = Path("runs/twin"),
) -> None:
    """Train torchvision's Faster R-CNN, and print its mAP.

    Args:
        peer_python: An interpreter with torchvision.
        data: The data set's directory.
        train_split: The split to train on.
        test_split: The split to score on.
        weights: ResNet-18 weights, as a Hugging Face name or a file.
        steps: The number of training steps, which is also the length of the schedule.
        run_dir: The directory of the checkpoint, from which the same command resumes.
    """
    recipe = SMALL["faster"]
    if recipe.finetune.optimizer != "adamw" or "norms" not in recipe.finetune.frozen:
        raise SystemExit("the torchvision baseline supports only AdamW with frozen batch norms")
    recipe = replace(recipe, finetune=replace(recipe.finetune, steps=steps))
    train_set = open_dataset(data, train_split)
    test_set = open_dataset(data, test_split, classes=train_set.classes)
    training_inputs = make_training_inputs(recipe, train_set, weights)
    run_dir.mkdir(parents=True, exist_ok=True)
    checkpoint_path = (run_dir / f"{fingerprint(training_inputs)}.pth").resolve()
    test_images = [record.load() for record in test_set.records]
    outputs = BenchmarkContext(peer_python.absolute(), data, run_dir).call_peer(
        "twin.train_and_detect", training_inputs, test_images, checkpoint_path
    )
    scores = evaluate(test_set, map(_convert_detections, outputs))
    conditions = f"{scores.protocol}, {test_set.name}"
    print(f"torchvision after {steps} steps: mAP {scores.map:.4f} ({conditions})")


if __name__ == "__main__":
    tyro.cli(main)
