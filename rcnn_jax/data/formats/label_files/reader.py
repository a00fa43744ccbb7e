"""Assembly of a data set from label files' entries that are paired with their images."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from rcnn_jax.data.files import ImageError, normalize_unicode, read_in_parallel
from rcnn_jax.data.formats.base import ReadOptions
from rcnn_jax.data.formats.label_files.entries import ImageEntry
from rcnn_jax.data.formats.label_files.pairing import PairedEntry
from rcnn_jax.data.image_names import make_record_ids
from rcnn_jax.data.images import MAX_PIXELS
from rcnn_jax.data.labelled import LabelledImage, read_labelled_image
from rcnn_jax.data.problems import Origin, Problem, UnlabelledSplitError, make_problem
from rcnn_jax.errors import InputError

type LoadEntryFn = Callable[[ImageEntry, Path], ImageEntry]


def read_paired_images(
    pairs: Sequence[PairedEntry],
    options: ReadOptions,
    problems: list[Problem],
    load_entry: LoadEntryFn,
) -> list[LabelledImage]:
    """Inspect the image of each of ``pairs`` in a thread pool, reading a repeated image once.

    Args:
        pairs: one or more.
        options: as ``DataFormat.read_split`` receives them.
        problems: the problems so far, to which new ones are appended.
        load_entry: completes an entry, given its label file.

    Raises:
        InputError: naming every unusable file.
    """
    has_image = (pair.images or pair.located.entry.read_embedded_image for pair in pairs)
    if options.decode_images and not any(has_image):
        first = pairs[0].located
        raise InputError(
            f"{first.label_file}: there is no image named {first.filename}, nor one for any other "
            "annotation. Pass the image directory (--images)"
        )
    pairs, counted_problems = _remove_repeated_images(pairs)
    record_ids = make_record_ids([pair.path for pair in pairs])

    def read_image(pair: PairedEntry) -> tuple[LabelledImage, Sequence[Problem]]:
        located, label_file = pair.located, pair.located.label_file
        origin = Origin(str(label_file), f"image {located.entry.name or located.filename}")
        if len(pair.images) > 1:
            raise InputError(
                f"{origin}: matches {pair.images[0]} and {pair.images[1]}; keep one image, or "
                "pass the image directory (--images)"
            )
        read_encoded = None if pair.images else located.entry.read_embedded_image
        if options.decode_images and not (pair.images or read_encoded):
            raise ImageError(f"{origin}: no such image file")
        entry = load_entry(located.entry, label_file)
        image = read_labelled_image(
            record_ids[pair.path],
            origin,
            pair.path if pair.images else label_file if read_encoded else None,
            entry.objects,
            size=entry.size,
            decode=options.decode_images,
            requires_size=False,
            read_encoded=read_encoded,
        )
        if image.info.height * image.info.width > MAX_PIXELS:
            raise InputError(f"{origin}: exceeds the limit of {MAX_PIXELS:,} pixels")
        return image, entry.problems

    results = read_in_parallel(
        read_image,
        pairs,
        problems=problems,
        get_file=lambda pair: pair.located.label_file,
        skip_unreadable=options.skip_unreadable,
    )
    counted_problems += (problem for _, entry_problems in results for problem in entry_problems)
    problems += _sum_counts([*counted_problems, *_find_name_mismatches(pairs)])
    return [image for image, _ in results]


def rename_classes(image: LabelledImage, class_names: Mapping[str, str]) -> LabelledImage:
    """Replace the class names of an image's objects that are keys of ``class_names``."""
    objects = [
        labelled._replace(class_name=class_names.get(labelled.class_name, labelled.class_name))
        for labelled in image.objects
    ]
    return image._replace(objects=objects)


def find_unannotated_images(
    source: Path, images: Iterable[Path], pairs: Iterable[PairedEntry]
) -> list[Problem]:
    """Return a problem if some of ``images`` are in none of ``pairs``."""
    annotated = {path for pair in pairs for path in pair.images}
    if not (unannotated := [path for path in images if path not in annotated]):
        return []
    values = {"count": len(unannotated), "example": unannotated[0].name}
    return [make_problem("images_unannotated", source, **values)]


def remove_unfinished_entries(
    pairs: Sequence[PairedEntry], problems: list[Problem]
) -> list[PairedEntry]:
    """Remove the entries without shapes if they are the majority in their label file and split.

    Other entries without shapes are background images. Both cases are appended to ``problems``.

    Raises:
        UnlabelledSplitError: if none of ``pairs`` has a shape.
    """
    groups = defaultdict(list)
    for pair in pairs:
        groups[pair.located.label_file, *pair.located.splits].append(pair)
    remaining: list[PairedEntry] = []
    for group in groups.values():
        empty = [pair.located for pair in group if not _has_shapes(pair)]
        is_unfinished = 2 * len(empty) > len(group)
        remaining += filter(_has_shapes, group) if is_unfinished else group
        if empty:
            values = {"count": len(empty), "total": len(group), "example": empty[0].filename}
            values["action"] = "skipped" if is_unfinished else "used as background images"
            problems.append(make_problem("images_without_objects", empty[0].label_file, **values))
    if not remaining:
        raise UnlabelledSplitError(
            f"{pairs[0].located.label_file}: none of the {len(pairs)} images has an object"
        )
    return remaining


def _has_shapes(pair: PairedEntry) -> bool:
    """Count skipped shapes too, which are the entry's problems."""
    return bool(pair.located.entry.objects or pair.located.entry.problems)


def _remove_repeated_images(
    pairs: Sequence[PairedEntry],
) -> tuple[list[PairedEntry], list[Problem]]:
    """Keep the first entry of an image that several files label, as a split and its subset do."""
    first_pairs, problems = dict[Path, PairedEntry](), []
    for pair in pairs:
        if (first_pair := first_pairs.setdefault(pair.path, pair)) is pair:
            continue
        first, repeated = first_pair.located, pair.located
        if first.label_file == repeated.label_file:
            raise InputError(
                f"{first.label_file}: {first.entry.name} and {repeated.entry.name} both resolve "
                f"to {pair.path}. Keep one name, or pass the image directory (--images)"
            )
        first_boxes, repeated_boxes = (
            {(labelled.class_name, *labelled.box) for labelled in located.entry.objects}
            for located in (first, repeated)
        )
        is_deferred = not (first.entry.name or first_boxes)  # Its objects are not yet loaded.
        if first_boxes != repeated_boxes or is_deferred:
            values = {"count": 1, "example": pair.path.name, "other_file": repeated.label_file}
            problems.append(make_problem("images_relabelled", first.label_file, **values))
    return [*first_pairs.values()], problems


def _find_name_mismatches(pairs: Sequence[PairedEntry]) -> list[Problem]:
    return [
        make_problem("image_name_mismatch", item.label_file, count=1, example=name, found=path.name)
        for item, images, path in pairs
        for name in [item.filename]
        if images and normalize_unicode(name) not in map(normalize_unicode, (path.name, path.stem))
    ]


def _sum_counts(problems: Iterable[Problem]) -> list[Problem]:
    """Return the first problem of each kind, with the sum of that kind's counts."""
    first_problems, counts = dict[str, Problem](), dict[str, int]()
    for problem in problems:
        first_problems.setdefault(problem.kind, problem)
        counts[problem.kind] = counts.get(problem.kind, 0) + problem.values["count"]
    return [
        replace(problem, values={**problem.values, "count": counts[kind]})
        for kind, problem in first_problems.items()
    ]
