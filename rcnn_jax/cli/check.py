"""``rcnn-jax check``: validate a dataset and count its objects."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import rich
from rich import box
from rich.table import Table
from rich.text import Text

from rcnn_jax.cli.options.check import Check
from rcnn_jax.data import Dataset, list_splits, open_dataset
from rcnn_jax.data.problems import Problem, get_error_problems, make_problem, raise_if_errors
from rcnn_jax.data.sources import is_local_source, list_covering_splits
from rcnn_jax.data.split_roles import is_plain_role_name
from rcnn_jax.data.splits import find_split_ambiguity, find_split_overlaps
from rcnn_jax.errors import InputError
from rcnn_jax.utils.outputs import check_output_file, write_json


def run_check(command: Check) -> None:
    """Print a dataset's object counts and problems, and write them to ``--json``.

    Raises:
        InputError: If the dataset cannot be used. ``--json`` is written first.
    """
    if command.json:
        check_output_file(command.json, "check results", [Path(command.data)])
    try:
        splits = list_splits(command.data)
        checked_splits = (command.split,) if command.split else list_covering_splits(command.data)
    except InputError as error:
        if command.json:
            _write_results(command.json, 0, {}, (), get_error_problems(error, command.data))
        raise
    datasets, split_errors = _open_splits(command, checked_splits, images=True)
    checked_datasets = list(datasets.values())
    # The named splits are subsets of the images just read, so only their lists need checking.
    if checked_splits == (None,) and is_local_source(command.data):
        subsets, subset_errors = _open_splits(command, splits, images=False)
        datasets, split_errors = datasets | subsets, split_errors | subset_errors

    warnings = [problem for dataset in checked_datasets for problem in dataset.problem_records]
    named_datasets = {split: dataset for split, dataset in datasets.items() if split}
    warnings += find_split_overlaps(command.data, named_datasets)
    if splits and not command.split:
        warnings += find_split_ambiguity(command.data, **command.dataset_options)
    errors: list[Problem] = []
    for split, split_error in split_errors.items():
        problems = get_error_problems(split_error, command.data)
        if split in checked_splits or is_plain_role_name(split or ""):
            errors += problems
        else:  # Training does not need this split.
            warnings += [
                make_problem("split_unusable", problem.file, message=str(problem))
                for problem in problems
            ]
    object_counts = _count_objects(checked_datasets)
    if not errors and not any(object_counts.values()):
        errors.append(make_problem("no_objects", command.data))
    errors, warnings = list(dict.fromkeys(errors)), list(dict.fromkeys(warnings))

    image_count = sum(len(dataset.records) for dataset in checked_datasets)
    if checked_datasets:
        has_masks = any(dataset.has_masks for dataset in checked_datasets)
        summary = f"{command.data}: {image_count} images, {sum(object_counts.values())} objects"
        print(f"{summary} with masks" if has_masks else summary)
        rich.print(_make_count_table(datasets))
    print(f"splits: {', '.join(splits) or 'none'}")
    if warnings or not errors:
        print(f"corrections and warnings: {len(warnings) or 'none'}", *warnings, sep="\n  ")
    if command.json:
        _write_results(command.json, image_count, object_counts, splits, [*errors, *warnings])
    raise_if_errors(errors)


def _write_results(
    path: Path,
    image_count: int,
    object_counts: dict[str, int],
    splits: tuple[str, ...],
    problems: Sequence[Problem],
) -> None:
    results = {
        "images": image_count,
        "objects": object_counts,
        "problems": [str(problem) for problem in problems],
        "problem_records": [problem.as_json() for problem in problems],
        "splits": splits,
        "usable": all(problem.severity != "error" for problem in problems),
    }
    write_json(path, results)


def _open_splits(
    command: Check, splits: Iterable[str | None], *, images: bool
) -> tuple[dict[str | None, Dataset], dict[str | None, InputError]]:
    """Return the datasets of the splits that can be opened, and the errors of the others."""
    datasets, errors = {}, {}
    for split in splits:
        try:
            datasets[split] = open_dataset(
                command.data, split, images=images, **command.dataset_options
            )
        except InputError as error:
            errors[split] = error
    return datasets, errors


def _count_objects(datasets: Iterable[Dataset]) -> dict[str, int]:
    """Count the objects of each class, including difficult objects and crowds."""
    counts: Counter[str] = Counter()
    for dataset in datasets:
        counts.update(dict.fromkeys(dataset.classes, 0))
        for record in dataset.records:
            counts.update(dataset.classes[label] for label in record.truth.labels)
    return dict(counts)


def _make_count_table(datasets: Mapping[str | None, Dataset]) -> Table:
    # Names are Text objects, because rich would parse a string such as "[red]" as markup.
    table = Table(box=box.SIMPLE, show_footer=True)
    table.add_column("class", footer="images", overflow="fold")
    for split, dataset in datasets.items():
        image_count = str(len(dataset.records))
        table.add_column(Text(split or "all"), footer=image_count, justify="right", overflow="fold")
    columns = [_count_objects([dataset]) for dataset in datasets.values()]
    for name in dict.fromkeys(name for column in columns for name in column):
        table.add_row(Text(name), *(str(column.get(name, 0)) for column in columns))
    return table
