"""Assembly of a validated ``Dataset`` from the labelled images that a reader produces."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Container, Mapping, Sequence
from pathlib import Path

from rcnn_jax.data.labelled import LabelledImage
from rcnn_jax.data.problems import Problem, make_problem
from rcnn_jax.data.records import Dataset, Protocol, Record
from rcnn_jax.data.validation import sanitize_annotations
from rcnn_jax.errors import InputError


def build_dataset(
    name: str,
    images: Sequence[LabelledImage],
    *,
    classes: Sequence[str],
    protocol: Protocol,
    problems: Sequence[Problem] = (),
    ids_without_masks: Container[str] = (),
) -> Dataset:
    """Convert class names to labels, sanitise the boxes and masks, and record every correction.

    Args:
        name: the name of the data set.
        images: in any order.
        classes: the class names in label order.
        protocol: the default evaluation protocol.
        problems: those that the reader found, which precede the new ones.
        ids_without_masks: images whose records get no masks, even if the others do.

    Raises:
        InputError: if ``classes`` lacks the class of an object, or a mask is unusable.
    """
    images = sorted(images, key=lambda image: image.id)
    first_origins = {
        labelled.class_name: str(image.origin)
        for image in reversed(images)
        for labelled in image.objects
    }
    check_classes(first_origins, classes)
    labels = {class_name: label for label, class_name in enumerate(classes)}
    records, problems = [], list(problems)
    has_mask = [
        labelled.mask is not None
        for image in images
        if image.id not in ids_without_masks
        for labelled in image.objects
    ]
    uses_masks = 2 * sum(has_mask) >= max(len(has_mask), 1)
    if any(has_mask) and not uses_masks:
        counts = {"count": sum(has_mask), "total": len(has_mask)}
        problems.append(make_problem("masks_too_few", name, **counts))
    for image in images:
        with_masks = uses_masks and image.id not in ids_without_masks
        record, image_problems = sanitize_annotations(image, labels, with_masks=with_masks)
        records.append(record)
        problems += image_problems
    problems += _find_similar_classes(name, first_origins)
    problems += _find_classes_without_objects(name, records, classes)
    return Dataset(name, tuple(classes), tuple(records), protocol, tuple(problems))


def deduplicate_class_names(path: Path, names: Sequence[str]) -> tuple[list[str], list[Problem]]:
    """Return the distinct ``names`` of the file ``path``, and a problem for each repeated one."""
    counts = Counter(names)
    return list(counts), [
        make_problem("class_repeated", path, name=name, count=count)
        for name, count in counts.items()
        if count > 1
    ]


def check_classes(origins: Mapping[str, str], classes: Sequence[str]) -> None:
    """Raise unless ``classes`` is distinct and includes the keys of ``origins``.

    ``origins`` maps each class name in the data to a file that uses it.
    """
    if len(set(classes)) < len(classes):
        raise InputError(f"classes contains a name more than once: {', '.join(classes)}")
    if unknown := sorted(origins.keys() - set(classes)):
        examples = ", ".join(f"{name!r} (in {origins[name]})" for name in unknown)
        raise InputError(
            f"the class lists disagree: the data has {examples}, "
            f"but the expected classes are {', '.join(classes)}"
        )


def _find_similar_classes(dataset_name: str, origins: Mapping[str, str]) -> list[Problem]:
    """Find names that differ only in case, separators, Unicode form or a plural s."""
    spellings = defaultdict(list)
    for name in sorted(origins):
        normalized = re.sub(r"[\s_-]", "", unicodedata.normalize("NFKC", name).casefold())
        spellings[normalized.removesuffix("s")].append(f"{name!r} (in {origins[name]})")
    return [
        make_problem("classes_similar", dataset_name, names=names)
        for names in spellings.values()
        if len(names) > 1
    ]


def _find_classes_without_objects(
    dataset_name: str, records: Sequence[Record], classes: Sequence[str]
) -> list[Problem]:
    present = {
        label
        for record in records
        for label in record.truth.labels[~record.truth.difficult].tolist()
    }
    absent = [class_name for label, class_name in enumerate(classes) if label not in present]
    return [make_problem("classes_without_objects", dataset_name, names=absent)] if absent else []
