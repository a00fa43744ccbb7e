"""Compares whole training runs in bfloat16 and float32: ``python -m benchmarks.precision``."""

import json
import statistics
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import jax
import tyro

from benchmarks.hooks import replace_function
from experiments import voc07
from rcnn_jax import cli
from rcnn_jax.nets import plain_operators
from rcnn_jax.recipes import small_recipe
from rcnn_jax.stages import Recipe

type Task = Literal["demo", "small", "bccd"]
type Precision = Literal["bfloat16", "float32"]

SHORTENED_SMALL = (
    "small --train-split train1k[:150] --test-split val500[:100] --finetune.steps 150 "
    "--search.limit 100 --svm.regions-per-image 48 --scaling.images 10"
)


def score_experiment(arguments: list[str], directory: Path, seed: int) -> float:
    """Run ``experiments.voc07``, and return the mAP of its SVMs with box regression."""
    seeds = ["--pretrain.seed", str(seed), "--finetune.seed", str(seed)]
    voc07.main([*arguments, *seeds, "--no-estimate", "--run-dir", str(directory)])
    return json.loads((directory / "results.json").read_text())["map"]["svm_bbox"]


def score_default_training(data: Path, directory: Path, seed: int) -> float:
    """Run ``rcnn-jax train`` with ``seed``, and return its mAP on the split ``test``."""

    def make_seeded_recipe(*arguments: Any, **options: Any) -> Recipe:
        recipe = small_recipe(*arguments, **options)
        return replace(recipe, finetune=replace(recipe.finetune, seed=seed))

    model, scores = str(directory / "model"), directory / "scores.json"
    with replace_function(small_recipe, make_seeded_recipe):
        cli.main(["train", str(data), "--out", model])
    cli.main(["evaluate", str(data), "--split", "test", "--model", model, "--json", str(scores)])
    return json.loads(scores.read_text())["map"]


def compare_precisions(
    data: Path,
    tasks: tuple[Task, ...] = ("demo", "small", "bccd"),
    precisions: tuple[Precision, ...] = ("bfloat16", "float32"),
    seeds: tuple[int, ...] = (0, 1, 2),
    output_directory: Path = Path("runs/precision"),
) -> None:
    """Train each task in each precision for each seed, and print the mAPs. Runs resume.

    Args:
        data: A directory with VOC2007, which has the lists train1k and val500, and BCCD.
        tasks: The demo preset, a shortened small preset, or the default training on BCCD.
        precisions: On a CPU, bfloat16 runs the accelerators' program.
        seeds: The seeds of the new layers, the batches and dropout.
        output_directory: The parent of the run directories.
    """
    small = [*SHORTENED_SMALL.split(), "--data", str(data / "VOC2007")]
    score_fns: dict[Task, Callable[[Path, int], float]] = {
        "demo": lambda *run: score_experiment(["demo"], *run),
        "small": lambda *run: score_experiment(small, *run),
        "bccd": lambda *run: score_default_training(data / "BCCD", *run),
    }
    for task in tasks:
        for precision in precisions:
            directory = output_directory / f"{task}-{precision}"
            is_reduced = precision == "bfloat16"
            operators = plain_operators() if is_reduced else nullcontext()
            with jax.default_matmul_precision(precision if is_reduced else "highest"), operators:
                scores = [100 * score_fns[task](directory, seed) for seed in seeds]
            score_list = ", ".join(f"{score:.1f}" for score in scores)
            print(
                f"mAP of {task} in {precision}: mean {statistics.mean(scores):.1f} of {score_list}"
            )


if __name__ == "__main__":
    tyro.cli(compare_precisions)
