"""``rcnn-jax evaluate``: compute the metrics of a model or of saved detections."""

import csv
import logging
import shlex
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import rich

from rcnn_jax.cli.options.evaluate import Evaluate
from rcnn_jax.data import Dataset, list_splits, open_dataset
from rcnn_jax.data.formats.detection import resolve_source
from rcnn_jax.data.problems import UnlabelledSplitError, get_error_problems
from rcnn_jax.data.splits import ALL_SPLITS, list_scoring_splits
from rcnn_jax.errors import InputError
from rcnn_jax.evaluation import evaluate
from rcnn_jax.evaluation.diagnosis import check_class_groups
from rcnn_jax.evaluation.files import read_detection_file
from rcnn_jax.evaluation.masks import encode_dataset_masks
from rcnn_jax.proposals import read_proposals
from rcnn_jax.report import ap_table, write_report
from rcnn_jax.report.page import get_model_report_inputs
from rcnn_jax.report.summaries import describe_dataset, describe_scores, describe_training_overlap
from rcnn_jax.structs import Detections
from rcnn_jax.training.process import prepare_process
from rcnn_jax.training.progress import track_progress
from rcnn_jax.utils.disk_list import DiskBackedList
from rcnn_jax.utils.outputs import check_output_file, write_json

logger = logging.getLogger(__name__)


class _EvaluationInput(NamedTuple):
    """The detections to evaluate, from either ``--model`` or ``--detections``."""

    dataset: Dataset
    detections: Iterable[Detections]
    notes: list[str]  # caveats that are printed with the metrics
    json_fields: dict[str, Any]  # added to the --json output
    # Returns the dataset with loadable images, and keyword arguments for write_report.
    get_report_inputs: Callable[[], tuple[Dataset, dict[str, Any]]]
    heading: str = "AP"


def run_evaluate(command: Evaluate) -> None:
    """Print the metrics of a model or a detection file, and write ``--json`` and ``--report``."""
    _check_options(command)
    source = _run_model(command) if command.model else _read_detections(command)
    dataset, detections = source.dataset, source.detections
    source.notes.extend(
        str(problem) for problem in dataset.problem_records if problem.kind == "model_labelled"
    )
    similar = (
        None if command.similar is None else [*csv.reader(command.similar, skipinitialspace=True)]
    )
    check_class_groups(similar or (), dataset.classes)
    # The report needs a second pass over the detections, which a model only streams.
    stored = DiskBackedList(encode_dataset_masks(dataset, detections)) if command.report else None
    scores = evaluate(dataset, stored or detections, protocol=command.protocol, similar=similar)
    rich.print(ap_table({source.heading: scores.ap}, title=""))
    print(f"evaluated on {dataset.name}", describe_scores(scores), *source.notes, sep="\n")
    counts = ", ".join(f"{kind} {count}" for kind, count in scores.false_positives.items())
    print(f"false positives: {counts}")
    if command.json:
        write_json(command.json, scores.as_json() | source.json_fields)
    if command.report and stored:
        dataset_with_images, options = source.get_report_inputs()
        title = Path(command.model or command.detections or "").resolve().name
        options |= {"title": title, "similar": similar, "notes": source.notes}
        write_report(command.report, dataset_with_images, stored, scores, **options)
        logger.info(f"wrote {command.report}")


def _check_options(command: Evaluate) -> None:
    if command.report and command.report.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--report must be a file name that ends in .html; got {command.report}")
    if command.json and command.report and command.json.resolve() == command.report.resolve():
        raise InputError("--json and --report must be different paths")
    model_path = Path(command.model) if command.model else None
    inputs = [model_path, command.detections, command.proposals, Path(command.data)]
    if command.json:
        check_output_file(command.json, "scores", inputs)
    if command.report:
        check_output_file(command.report, "report", inputs)
    if bool(command.model) == bool(command.detections):
        raise InputError("exactly one of --model and --detections is required")
    if command.detections and (
        command.rounds or command.voting or command.flip or command.proposals
    ):
        raise InputError(
            "--rounds, --voting, --flip and --proposals require --model, not --detections"
        )


def _open_evaluation_split(command: Evaluate, **options: Any) -> tuple[Dataset, str | None]:
    """Open the requested split, or else the first test or validation split that has objects."""
    open_split: Callable[..., Dataset] = partial(
        open_dataset, command.data, **command.dataset_options, **options
    )
    if (
        command.split == ALL_SPLITS
        and ALL_SPLITS not in list_splits(command.data)
        and resolve_source(command.data).data_format.default_split is None
    ):
        return open_split(None), None
    if command.split:
        return open_split(command.split), command.split
    for name in list_scoring_splits(command.data):
        with suppress(UnlabelledSplitError):
            if (dataset := open_split(name)).has_objects:
                return dataset, name
        logger.warning(f"{command.data}: skipping split {name!r}, which has no annotated objects")
    return open_split(None), None


def _read_detections(command: Evaluate) -> _EvaluationInput:
    assert command.detections
    dataset, split = _open_evaluation_split(command, images=False)
    logger.info(describe_dataset(dataset))
    file = read_detection_file(command.detections, dataset)
    detections, threshold, heading = file.detections, file.threshold, "AP"
    detected_count = sum(len(image_detections.scores) > 0 for image_detections in detections)
    notes = [
        f"the file has detections in {detected_count} of the {len(detections)} images; it does "
        "not record which of them the model was trained on",
        *file.notes,
        *file.describe_skipped_rows(dataset),
    ]
    if threshold is not None:
        heading = f"AP for scores >= {threshold:.3g}"
        arguments = ["rcnn-jax", "evaluate", command.data, *(["--split", split] if split else [])]
        notes.append(
            f"this is not the model's AP: {command.detections} was filtered at score "
            f"{threshold:.3g}. For the model's AP, run {shlex.join(arguments)} --model MODEL, or "
            "run detect with --threshold=-inf"
        )
    open_data = partial(open_dataset, command.data, split, **command.dataset_options)
    skipped_count = file.skipped_count + sum(file.skipped_classes.values())
    json_fields = {"detection_threshold": threshold, "skipped_detections": skipped_count}
    return _EvaluationInput(
        dataset,
        detections,
        notes,
        json_fields,
        lambda: (_attach_image_loaders(dataset, open_data), {}),
        heading,
    )


def _attach_image_loaders(dataset: Dataset, open_data: Callable[..., Dataset]) -> Dataset:
    """Return ``dataset``, which was opened without images, with loaders for the readable ones."""
    try:
        loaders = {record.id: record.load for record in open_data(skip_unreadable=True).records}
    except InputError as error:
        first_problem = get_error_problems(error, dataset.name)[0]
        logger.warning(f"the report has no visualizations: {first_problem}")
        return dataset
    records = [
        replace(record, load=loaders.get(record.id, record.load)) for record in dataset.records
    ]
    return replace(dataset, records=records)


def _run_model(command: Evaluate) -> _EvaluationInput:
    # Imported lazily, because evaluating a file does not need Flax.
    from rcnn_jax.cli.model_loading import load_requested_model
    from rcnn_jax.model import ImageInput

    prepare_process()
    model = load_requested_model(command)
    dataset, split = _open_evaluation_split(command, classes=model.classes)
    logger.info(describe_dataset(dataset))
    training_images = model.training_images
    if training_images and not (split or command.split):
        unseen = [record for record in dataset.records if record not in training_images]
        if len(unseen) < len(dataset.records) and replace(dataset, records=unseen).has_objects:
            logger.warning(f"excluding the {len(dataset.records) - len(unseen)} training images")
            dataset = replace(
                dataset, name=f"{dataset.name}, without training images", records=unseen
            )
    records, proposals = dataset.records, None
    if command.proposals:
        imported = read_proposals(command.proposals, [record.id for record in records])
        proposals = [boxes[: model.search.limit] for boxes in imported]

    def load_input(index: int) -> ImageInput:
        return ImageInput(records[index].load(), proposals[index] if proposals else None)

    def get_report_inputs() -> tuple[Dataset, dict[str, Any]]:
        return dataset, get_model_report_inputs(model, dataset, proposals)

    predictor = model.add_tiling(model.make_predictor(model.variants[-1:]))
    predictions = predictor.stream(load_input, range(len(records)))
    detections = (prediction[model.variants[-1]] for prediction in predictions)
    training_image_count = training_images and training_images.count_records(records)
    return _EvaluationInput(
        dataset,
        track_progress(detections, "detect", completed_count=0, total=len(records)),
        [describe_training_overlap(dataset, training_images)],
        {"images": len(records), "training_images": training_image_count},
        get_report_inputs,
    )
