"""Training from a data set's files to a saved model, for Python and for ``rcnn-jax train``."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Literal

import rich

from rcnn_jax import stages
from rcnn_jax.data import DataFormat, Dataset
from rcnn_jax.detectors.spec import DetectorSpec
from rcnn_jax.errors import InputError
from rcnn_jax.evaluation import OperatingPoint, Scores, best_operating_point, evaluate
from rcnn_jax.model import Model, load, save
from rcnn_jax.model.serialization import METADATA_FILE, check_replaceable
from rcnn_jax.nets import Backbone
from rcnn_jax.recipes import TrainingPlan, plan_training
from rcnn_jax.recipes.planning import Quality
from rcnn_jax.report import ap_table
from rcnn_jax.report.summaries import describe_dataset, describe_scores, describe_training_overlap
from rcnn_jax.structs import Detections, Tree
from rcnn_jax.training import hosts
from rcnn_jax.training.hardware_report import report_hardware
from rcnn_jax.training.metrics import MetricsCallback
from rcnn_jax.training.progress import log_to_console
from rcnn_jax.training.runs import check_run_directory

logger = logging.getLogger(__name__)

PACKAGED_MODEL = "packaged"
_MIRROR_CHOICES = {"auto": None, "on": True, "off": False, True: True, False: False}


def train(
    data: str | Path,
    output_directory: str | Path,
    *,
    split: str | None = None,
    val_split: str | None = None,
    method: str | type[DetectorSpec] | None = None,
    backbone: str | Path | Backbone | tuple[Backbone, Tree] | None = None,
    quality: Quality = "fast",
    initial_model: str | Path | Model | None = None,
    random_heads: bool = False,
    steps: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    short_side: int | None = None,
    mirror: Literal["auto", "on", "off"] | bool = "auto",
    seed: int = 0,
    heads_only: bool = False,
    images: str | Path | None = None,
    tfds_dir: Path | None = None,
    archives: Path | None = None,
    skip_unreadable: bool = False,
    data_format: DataFormat | None = None,
    callback: MetricsCallback | None = None,
    verbose: bool = True,
) -> Model:
    """Train a detector on a data set, save it and return it, as ``rcnn-jax train`` does.

    Each option of that command is a keyword argument with the same name and default. Only those
    that accept more than the command does are described here. Repeat the call to resume.

    Args:
        data: a data set's path or name, as in ``open_dataset``.
        output_directory: for the model. Checkpoints and metrics go to its sibling ``NAME.run``.
        method: a built-in detector's name, or a settings class.
        backbone: a name, a weights file or a ``Backbone``, as in ``recipes.plan_training``.
        initial_model: a ``Model`` to continue from, anything that ``load`` opens, or ``packaged``.
        mirror: whether training flips images, also as True or False.
        data_format: reads ``data``, instead of the built-in format that would be detected.
        callback: is called with the ``stages.Metrics`` of each step and of each validation.
        verbose: whether to print progress and the final scores. Messages go to the ``rcnn_jax``
            logger in either case.

    Returns:
        The trained model with its score threshold, on every host. Only the first host saves it.

    Raises:
        InputError: if an argument or the data set is invalid, or the directory holds other files.
        DivergenceError: if a loss is not finite.
    """
    model_directory = Path(output_directory).resolve()
    if mirror not in _MIRROR_CHOICES:
        raise InputError(f"mirror must be 'auto', 'on', 'off' or a bool; got {mirror!r}")
    if heads_only and initial_model:
        raise InputError("heads_only cannot be combined with initial_model")
    hosts.join()
    with log_to_console() if verbose else nullcontext():
        report_hardware()
        run_directory = _check_directories(model_directory)
        starting_model = _load_initial_model(initial_model, model_directory)
        training_set, held_out = stages.open_for_training(
            data,
            split,
            val_split,
            image_folder=images,
            tfds_dir=tfds_dir,
            archives=archives,
            skip_unreadable=skip_unreadable,
            data_format=data_format,
        )
        for dataset in filter(None, (training_set, held_out)):
            logger.info(describe_dataset(dataset))
        plan = plan_training(
            training_set,
            method=method,
            backbone=str(backbone) if isinstance(backbone, Path) else backbone,
            quality=quality,
            initial_model=starting_model,
            packaged_start=not random_heads,
            steps=steps,
            batch_size=batch_size,
            learning_rate=learning_rate,
            short_side=short_side,
            mirror=_MIRROR_CHOICES[mirror],
            seed=seed,
        )
        if heads_only and not plan.keeps_pretrained_backbone:
            raise InputError(
                "heads_only needs a frozen backbone with a name or a file; "
                f"got {plan.weights or plan.model.backbone.name}"
            )
        logger.info(plan.describe())
        _warn_about_overlap(plan, held_out, has_initial_model=starting_model is not None)

        with stages.open_run(run_directory, callback=callback) as run:
            model, detections = stages.train_and_validate(
                run, plan.model, plan.dataset, plan.recipe, held_out
            )
            point = best_operating_point(held_out, detections) if held_out else None
            model = replace(model, threshold=point.threshold) if point else model
            if not hosts.is_first():
                return model
            scores = _compute_scores(held_out, detections) if held_out else None
            omitted = plan.weights if heads_only else None
            save(model, model_directory, backbone=omitted, scores=scores, pretrained=plan.weights)
        if verbose:
            _print_results(model, held_out, scores, point)
        logger.info(f"saved the model in {output_directory}")
        logger.info(
            f"{run_directory} ({run.get_disk_usage() / 1e9:.1f} GB) holds the training logs and "
            "speeds up further training; the model does not need it"
        )
    return model


def _check_directories(model_directory: Path) -> Path:
    """Check that the model and its run can be written, and return the run's directory."""
    check_replaceable(model_directory)
    run_directory = model_directory.with_name(f"{model_directory.name}.run")
    check_run_directory(run_directory)
    if (model_directory / METADATA_FILE).exists():
        logger.info(f"{model_directory} contains a model, which will be replaced after training")
    return run_directory


def _load_initial_model(source: str | Path | Model | None, model_directory: Path) -> Model | None:
    if source is None or isinstance(source, Model):
        return source
    if Path(source).resolve() == model_directory:  # Repeating the call would train it further.
        raise InputError(f"the output directory must differ from initial_model; both are {source}")
    return load(None if str(source) == PACKAGED_MODEL and not Path(source).exists() else source)


def _warn_about_overlap(
    plan: TrainingPlan, held_out: Dataset | None, *, has_initial_model: bool
) -> None:
    images = plan.model.training_images
    if held_out and images and images.count_records(held_out.records):
        packaged_parts = "the packaged parts, which random_heads omits"
        source = "initial_model" if has_initial_model else packaged_parts
        logger.warning(f"{source}: {describe_training_overlap(held_out, images)}")


def _compute_scores(held_out: Dataset, detections: Sequence[Detections]) -> Scores:
    """Evaluate by the data set's protocol, and add COCO's box metrics under any protocol."""
    scores = evaluate(held_out, detections)
    if scores.box is not None:
        return scores
    boxes = (result._replace(masks=None) for result in detections)
    coco_scores = evaluate(held_out, boxes, protocol="coco")
    return replace(scores, box=coco_scores.box, max_detections=coco_scores.max_detections)


def _print_results(
    model: Model, held_out: Dataset | None, scores: Scores | None, point: OperatingPoint | None
) -> None:
    if held_out and scores:
        columns = {"precision": point.precision, "recall": point.recall} if point else {}
        rich.print(ap_table({"AP": scores.ap, **columns}, title=held_out.name))
        print(describe_scores(scores))
    reason = "no held-out object was detected" if held_out else "no image was held out"
    choice = "where F1 peaks on the held-out images" if point else f"the default, as {reason}"
    print(f"threshold: {model.threshold:.3f}, {choice}")
