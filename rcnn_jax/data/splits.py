"""Selection of the training, validation and test images of a source, without leaks between them."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, product
from pathlib import Path
from typing import Any

from rcnn_jax.data.evaluation_files import find_evaluation_directories
from rcnn_jax.data.formats.base import DataFormat
from rcnn_jax.data.formats.detection import DataSource, resolve_source
from rcnn_jax.data.holdout import select_held_out_images
from rcnn_jax.data.identity import ImageSet, remove_images, remove_shared_images
from rcnn_jax.data.problems import Problem, UnlabelledSplitError, get_error_problems, make_problem
from rcnn_jax.data.records import Dataset
from rcnn_jax.data.sources import list_splits, open_dataset
from rcnn_jax.data.split_roles import Role, get_split_role, includes_validation, is_plain_role_name
from rcnn_jax.errors import InputError

ALL_SPLITS = "all"

_IDENTITY_OPTIONS = {"images": False, "skip_unreadable": True}  # enough to compare images

type OpenSplitFn = Callable[..., Dataset]
type LogFn = Callable[[str], None]


def select_training_images(
    source: str | Path,
    split: str | None,
    val_split: str | None,
    log: LogFn,
    *,
    data_format: DataFormat | None = None,
    **options: Any,
) -> tuple[Dataset, Dataset | None]:
    """Open the training and validation images, which have the same classes and are disjoint.

    The training images include no image of a validation or test split, nor a copy of one, unless
    ``split`` requests that split.

    Args:
        source: as in ``open_dataset``.
        split: a split, several joined by ``+``, or ``all``. None selects by the splits' names.
        val_split: the validation split. None selects by name, or else holds out training images.
        log: called with one message for each decision.
        data_format: as in ``open_dataset``.
        options: further arguments of ``open_dataset``.

    Returns:
        The training set, and the validation set or None if there are too few images for one.
    """
    resolved = resolve_source(source, data_format)
    for problem in resolved.problems:
        log(str(problem))
    options["data_format"] = resolved.data_format
    open_split: OpenSplitFn = partial(open_dataset, source, **options)
    train = _open_training_split(resolved, split, open_split, log)
    held_out = open_split(val_split) if val_split else None
    train, held_out = _exclude_evaluation_images(
        resolved, split, val_split, train, held_out, open_split, log
    )
    held_out = held_out or select_held_out_images(train)
    if held_out is None:
        log("too few images to hold any out, so the model will not be evaluated")
        return train, None
    if not held_out.has_objects:
        raise InputError(f"{held_out.name}: has no objects to score")
    if not (remainder := remove_shared_images(train, held_out)).records:
        raise InputError(f"{train.name}: all its images are in {held_out.name}")
    _log_exclusion(train, remainder, "held out", log)
    classes = _merge_classes([remainder, held_out])
    return remainder.with_classes(classes), held_out.with_classes(classes)


def exclude_test_images(train: Dataset, test: Dataset, log: LogFn) -> Dataset:
    """Return ``train`` without the images of ``test`` and their copies, if that leaves objects."""
    remainder = remove_shared_images(train, test)
    if train.has_objects and not remainder.has_objects:
        log(f"{test.name} contains all training objects, so its score measures only the fit")
        return train
    _log_exclusion(train, remainder, f"in {test.name}", log)
    return remainder


def list_scoring_splits(source: str | Path, *, data_format: DataFormat | None = None) -> list[str]:
    """Return the default splits for evaluation in order of priority: test, then validation."""
    names = list_splits(source, data_format=data_format)
    return [*_filter_by_role(names, "test"), *_filter_by_role(names, "validation")]


def find_split_overlaps(source: str, datasets: Mapping[str, Dataset]) -> list[Problem]:
    """Return a problem for each pair of splits that have different roles and share images."""
    problems, names = [], [*datasets]
    fitting_names = [*_filter_by_role(names, "train"), *_filter_by_role(names, "validation")]
    for fitting_name, name in product(fitting_names, names):
        is_expected = get_split_role(name) in (None, "train") or _is_requested(fitting_name, name)
        if is_expected or _get_group(name) != _get_group(fitting_name):
            continue
        fitting_images = ImageSet.from_records(datasets[fitting_name].records)
        if shared := [record for record in datasets[name].records if record in fitting_images]:
            values = {"count": len(shared), "example": shared[0].id}
            values |= {"split": name, "other_split": fitting_name}
            problems.append(make_problem("splits_overlap", source, **values))
    return problems


def find_split_ambiguity(source: str, **options: Any) -> list[Problem]:
    """Return a problem if training requires ``--split``. ``options`` are ``open_dataset``'s."""
    resolved = resolve_source(source)
    open_split = partial(open_dataset, source, data_format=resolved.data_format, **options)
    try:
        _select_default_splits(resolved, open_split, lambda message: None)
    except InputError as error:
        return [make_problem("split_ambiguous", source, message=str(error))]
    return []


def _open_training_split(
    source: DataSource, split: str | None, open_split: OpenSplitFn, log: LogFn
) -> Dataset:
    if not split:
        return _join_splits([*map(open_split, _select_default_splits(source, open_split, log))])
    names = source.list_splits()
    if split == ALL_SPLITS and split not in names:
        return _join_splits([*map(open_split, source.list_covering_splits())])
    return _join_splits([*map(open_split, [split] if split in names else split.split("+"))])


def _select_default_splits(
    source: DataSource, open_split: OpenSplitFn, log: LogFn
) -> Sequence[str | None]:
    """Return the splits to train on, or raise ``InputError`` if their names are ambiguous."""
    names = source.list_splits()
    names = tuple(filter(_is_ungrouped, names)) or names
    training_names = _filter_by_role(names, "train")
    roleless_names = [name for name in names if get_split_role(name) is None]
    # Next to directories named bus and car, one named train is a class and not a split.
    has_evaluation = len(training_names) + len(roleless_names) < len(names)
    if training_names and roleless_names:
        is_ambiguous = not has_evaluation or _outnumbers_training_images(names, open_split)
    else:
        is_ambiguous = len(roleless_names) > 1
    if is_ambiguous:
        cause = f"cannot infer the roles of the splits {', '.join(roleless_names)} from their names"
        raise _make_split_choice_error(source, names, cause)
    if training_names:
        selected = training_names[:1] if is_plain_role_name(training_names[0]) else training_names
        if unused := [name for name in (*training_names, *roleless_names) if name not in selected]:
            log(f"not using the splits {', '.join(unused)}; --split joins names with +")
        return selected
    if (covering_splits := source.list_covering_splits()) != (None,) and roleless_names:
        return roleless_names[:1]
    return covering_splits


def _outnumbers_training_images(names: Sequence[str], open_split: OpenSplitFn) -> bool:
    """Return whether more images are only in splits without a role than are in training splits."""
    images: dict[Role | None, set[str]] = defaultdict(set)
    for name in names:
        with suppress(InputError):  # Training reports the errors of the splits that it requires.
            records = open_split(name, **_IDENTITY_OPTIONS).records
            images[get_split_role(name)].update(record.digest or record.id for record in records)
    roleless_images = images.pop(None, set()).difference(*images.values())
    return len(roleless_images) > len(images["train"]) > 0


def _exclude_evaluation_images(
    source: DataSource,
    split: str | None,
    val_split: str | None,
    train: Dataset,
    held_out: Dataset | None,
    open_split: OpenSplitFn,
    log: LogFn,
) -> tuple[Dataset, Dataset | None]:
    """Return ``train`` without evaluation images, and ``held_out`` or a validation split."""
    names = source.list_splits()
    # Without a training split, training uses what the other splits leave, so all must be readable.
    is_complement = not (get_split_role(split) if split else _filter_by_role(names, "train"))
    test_images = ImageSet()
    for name, open_evaluation in _list_evaluation_splits(source, split, open_split).items():
        is_candidate = held_out is None and name in names and _is_default_validation_name(name)
        try:
            evaluation = open_evaluation(**({} if is_candidate else _IDENTITY_OPTIONS))
        except InputError as error:
            is_required = is_candidate or (is_complement and name in names)
            if is_required and not isinstance(error, UnlabelledSplitError):
                raise
            cause = get_error_problems(error, name)[0]
            log(f"{name} cannot be read, so its list is not compared with {train.name}: {cause}")
            continue
        if _is_requested(split, name) and _has_majority_overlap(train, evaluation):
            continue
        if not (remainder := remove_shared_images(train, evaluation)).records:
            if is_complement and split in (None, ALL_SPLITS) and len(names) > 1:
                raise _make_split_choice_error(source, names, "there is no training split")
            log(f"{name} contains every image of {train.name}, so it cannot evaluate the model")
            continue
        _log_exclusion(train, remainder, f"in {name}", log)
        train = remainder
        held_out = evaluation if is_candidate and evaluation.has_objects else held_out
        if get_split_role(name) == "test" and name != val_split:
            test_images |= ImageSet.from_records(evaluation.records)
            log(f"reserved for testing: {name}")
    train = _exclude_evaluation_directories(source, split, train, log)
    if held_out and not val_split:
        remainder = remove_images(held_out, test_images)
        if remainder.has_objects:
            if count := len(held_out.records) - len(remainder.records):
                log(f"not validating on the {count} images that are also test images")
            held_out = remainder
    return train, held_out


def _exclude_evaluation_directories(
    source: DataSource, split: str | None, train: Dataset, log: LogFn
) -> Dataset:
    root = source.data_format.get_image_root(source.path)
    for name, images in find_evaluation_directories(root, train.records) if root else ():
        remainder = remove_images(train, images)
        if remainder.records and not _is_requested(split, name):
            _log_exclusion(train, remainder, f"in a directory {name}", log)
            train = remainder
    return train


def _make_split_choice_error(source: DataSource, names: Sequence[str], cause: str) -> InputError:
    return InputError(
        f"{source.text}: {cause}. Select the training data with --split: one of "
        f"{', '.join(names)}, several joined by +, or {ALL_SPLITS}"
    )


def _list_evaluation_splits(
    source: DataSource, training_split: str | None, open_split: OpenSplitFn
) -> dict[str, OpenSplitFn]:
    """Return functions that open the splits to exclude from training, validation splits first."""
    data_format, names = source.data_format, source.list_splits()
    evaluation_names = _filter_by_role(names, "validation")
    if data_format.has_disjoint_test_split:
        evaluation_names = evaluation_names[:1]
    else:
        evaluation_names += _filter_by_role(names, "test")
        if any(map(_is_ungrouped, names)):
            groups = {"", _get_group(training_split or "")}
            evaluation_names = [name for name in evaluation_names if _get_group(name) in groups]
    if evaluation_names:
        return {name: partial(open_split, name) for name in evaluation_names}
    return {
        name: partial(open_dataset, path, data_format=data_format)
        for name, path in data_format.find_sibling_splits(source.path).items()
        if get_split_role(name) in ("validation", "test")
    }


def _is_default_validation_name(name: str) -> bool:
    """Exclude numbered splits, such as val500, which are subsets reserved for reporting."""
    is_numbered = any(map(str.isdigit, name))
    return get_split_role(name) == "validation" and _is_ungrouped(name) and not is_numbered


def _is_requested(training_split: str | None, name: str) -> bool:
    """Return whether ``training_split`` requests images with the role of the split ``name``."""
    role = get_split_role(name)
    return any(
        get_split_role(part) == role or (role == "validation" and includes_validation(part))
        for part in (training_split or "").split("+")
    )


def _has_majority_overlap(first: Dataset, second: Dataset) -> bool:
    shared_count = ImageSet.from_records(first.records).count_records(second.records)
    return 2 * shared_count > min(len(first.records), len(second.records))


def _log_exclusion(train: Dataset, remainder: Dataset, reason: str, log: LogFn) -> None:
    if count := len(train.records) - len(remainder.records):
        log(f"not training on the {count} images that are {reason}, or are copies of those")


def _filter_by_role(names: Sequence[str], role: Role) -> list[str]:
    """Return the ``names`` that have ``role``, starting with plain names such as ``train``."""
    matching = [name for name in names if get_split_role(name) == role]
    return sorted(matching, key=lambda name: (not is_plain_role_name(name), _get_group(name)))


def _get_group(name: str) -> str:
    """Return the prefix of a name such as ``Segmentation/val``. Each group is its own partition."""
    return name.rpartition("/")[0]


def _is_ungrouped(name: str) -> bool:
    return not _get_group(name)


def _join_splits(datasets: Sequence[Dataset]) -> Dataset:
    """Concatenate splits, keeping one record of an image that several contain."""
    if len(datasets) == 1:
        return datasets[0]
    classes = _merge_classes(datasets)
    records = chain.from_iterable(dataset.with_classes(classes).records for dataset in datasets)
    problems = chain.from_iterable(dataset.problem_records for dataset in datasets)
    return replace(
        datasets[0],
        name=" and ".join(dataset.name for dataset in datasets),
        classes=classes,
        records=[*{(record.id, record.digest): record for record in records}.values()],
        problem_records=tuple(dict.fromkeys(problems)),
    )


def _merge_classes(datasets: Sequence[Dataset]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for dataset in datasets for name in dataset.classes))
