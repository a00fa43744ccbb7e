"""The reader of COCO instance annotations and their images."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace
from itertools import chain, takewhile
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from rcnn_jax.data.dataset_builder import build_dataset, deduplicate_class_names
from rcnn_jax.data.files import (
    ImageError,
    find_path,
    normalize_unicode,
    read_in_parallel,
    read_json,
)
from rcnn_jax.data.formats.base import ReadOptions
from rcnn_jax.data.formats.coco.annotations import (
    get_id_sort_key,
    is_cvat_brush_mask,
    normalize_id,
    parse_object,
)
from rcnn_jax.data.formats.coco.layout import (
    find_split_file,
    get_split_name,
    list_image_directories,
)
from rcnn_jax.data.formats.model_labels import find_model_label_problems
from rcnn_jax.data.image_names import find_images
from rcnn_jax.data.images import IMAGE_SUFFIXES, MAX_PIXELS
from rcnn_jax.data.labelled import (
    LabelledImage,
    LabelledObject,
    check_pixel_coordinates,
    parse_class_name,
    parse_image_size,
    read_labelled_image,
)
from rcnn_jax.data.problems import Origin, Problem, make_problem
from rcnn_jax.data.records import Dataset, Protocol
from rcnn_jax.errors import InputError, add_error_context
from rcnn_jax.ops.host_boxes import compute_paired_iou

type _EntriesById = dict[str, dict[str, Any]]  # keyed and sorted by normalised id

MIN_REPEATED_OBJECT_IOU = 0.5
"""Two annotators' boxes of one class are the same object if their IoU is at least this."""


def read_coco(source: Path, split: str | None, options: ReadOptions, protocol: Protocol) -> Dataset:
    """Read a COCO file, or the file of one split in a directory."""
    path = find_split_file(source, split)
    content = read_json(path)
    entries = _index_section(path, content, "images")
    categories = _index_section(path, content, "categories")
    class_names = {key: _parse_category_name(path, entry) for key, entry in categories.items()}
    objects, used_keys, problems = _read_objects(path, content, entries, class_names)
    if brush_count := sum(map(is_cvat_brush_mask, _get_section(path, content, "annotations"))):
        problems.append(make_problem("crowds_painted", path, count=brush_count))
    filenames = {key: str(entry.get("file_name") or key).strip() for key, entry in entries.items()}
    info = content.get("info")
    is_label_studio = isinstance(info, dict) and info.get("contributor") == "Label Studio"
    if is_label_studio:
        problems += _merge_repeated_images(path, filenames, objects)
    record_ids, files = _make_record_ids(path, filenames), dict[str, Path]()
    with suppress(*() if options.decode_images else (InputError,)):
        files, name_problems = _find_image_files(path, filenames, options.image_directory)
        problems += name_problems

    def read_image(key: str) -> LabelledImage:
        entry, origin = entries[key], Origin(str(path), f"image {filenames[key]}")
        if options.decode_images and key not in files:
            cause = "no such image file" if entry.get("file_name") else "has no file_name"
            raise ImageError(f"{origin}: {cause}")
        image = read_labelled_image(
            record_ids[key],
            origin,
            files.get(key),
            objects[key],
            size=parse_image_size(entry.get("height"), entry.get("width")),
            decode=options.decode_images,
            # Label Studio exports the stored size, but displays the upright image.
            is_displayed_size=not is_label_studio,
        )
        if image.info.height * image.info.width > MAX_PIXELS:
            raise InputError(f"{origin}: exceeds the limit of {MAX_PIXELS:,} pixels")
        return image._replace(coco_id=entry["id"])

    class_keys = _drop_unused_supercategories(categories, used_keys)
    classes, class_problems = deduplicate_class_names(path, [class_names[k] for k in class_keys])
    images = read_in_parallel(
        read_image,
        list(filenames),
        problems=problems,
        get_file=lambda key: files.get(key, path),
        skip_unreadable=options.skip_unreadable,
    )
    dataset = build_dataset(
        f"{source.resolve().name} {get_split_name(path)}" if source.is_dir() else source.name,
        images,
        classes=classes if options.classes is None else options.classes,
        protocol=protocol,
        problems=find_model_label_problems(path) + problems + class_problems,
    )
    # Results are written with the first id of a name, so the unused supercategories come last.
    names_by_id = {categories[key]["id"]: class_names[key] for key in (*class_keys, *categories)}
    return replace(dataset, coco_categories=names_by_id)


def _get_section(path: Path, content: Any, name: str) -> list[dict[str, Any]]:
    if not isinstance(content, dict):
        raise InputError(
            f"{path}: expected COCO annotations, an object with images, annotations and categories"
        )
    entries = content.get(name) or []
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise InputError(f"{path}: {name!r} is not a list of objects")
    return entries


def _index_section(path: Path, content: Any, section: str) -> _EntriesById:
    entries: _EntriesById = {}
    for number, entry in enumerate(_get_section(path, content, section), start=1):
        with add_error_context(f"{path}: entry {number} of {section!r}"):
            if entries.setdefault(normalize_id(entry.get("id")), entry) != entry:
                raise ValueError(f"duplicate id {entry['id']!r}")
    if not entries:
        raise InputError(f"{path}: the required COCO section {section!r} is missing or empty")
    return {key: entries[key] for key in sorted(entries, key=get_id_sort_key)}


def _parse_category_name(path: Path, category: dict[str, Any]) -> str:
    name = category.get("name")
    if not isinstance(name, str | int) or not str(name).strip():
        raise InputError(f"{path}: category {category['id']} has no name")
    return parse_class_name(f"{path}: category {category['id']}", str(name))


def _drop_unused_supercategories(categories: _EntriesById, used_keys: set[str]) -> list[str]:
    """Return the keys of the classes. Roboflow lists the project as a supercategory of them all."""
    parents = {key: str(entry.get("supercategory") or "") for key, entry in categories.items()}
    child_counts = Counter(parents.values())
    return [
        key
        for key, category in categories.items()
        for name in [str(category["name"])]
        # A category may be its own supercategory, as COCO's person is.
        if key in used_keys or child_counts[name] == (parents[key] == name)
    ]


def _read_objects(
    path: Path, content: Any, images: _EntriesById, class_names: dict[str, str]
) -> tuple[dict[str, list[LabelledObject]], set[str], list[Problem]]:
    """Return each image's objects in file order, the keys of the used categories, and problems."""
    objects: dict[str, list[LabelledObject]] = {key: [] for key in images}
    used_keys, orphans = set(), []
    for number, entry in enumerate(_get_section(path, content, "annotations"), start=1):
        location = f"annotation {entry['id']}" if "id" in entry else f"annotation number {number}"
        with add_error_context(f"{path}: {location}"):
            image_key = _parse_reference(entry, "image_id")
            category_key = _parse_reference(entry, "category_id")
            if category_key not in class_names:
                raise ValueError(f"category_id {category_key} is not in 'categories'")
            used_keys.add(category_key)
            if image_key in objects:
                objects[image_key].append(parse_object(entry, class_names[category_key], location))
            else:
                orphans.append(f"{location}, of image {image_key}")
    check_pixel_coordinates(path, [*chain.from_iterable(objects.values())])
    if not orphans:
        return objects, used_keys, []
    problem = make_problem("annotations_orphaned", path, count=len(orphans), example=orphans[0])
    return objects, used_keys, [problem]


def _parse_reference(entry: dict[str, Any], field: str) -> str:
    if entry.get(field) is None:
        raise ValueError(f"{field} is missing")
    return normalize_id(entry[field])


def _merge_repeated_images(
    path: Path, filenames: dict[str, str], objects: dict[str, list[LabelledObject]]
) -> list[Problem]:
    """Move the objects of an image's later entries to its first, and remove those entries."""
    first_keys, merged_keys, duplicate_count = dict[str, str](), set(), 0
    for key, filename in [*filenames.items()]:
        if (first_key := first_keys.setdefault(filename, key)) != key:
            new_objects = [
                labelled
                for labelled in objects[key]
                if not _is_repeat(labelled, objects[first_key])
            ]
            duplicate_count += len(objects[key]) - len(new_objects)
            objects[first_key] += new_objects
            merged_keys.add(first_key)
            del filenames[key]
    counts = {"count": len(merged_keys), "duplicate_count": duplicate_count}
    return [make_problem("images_merged", path, **counts)] if merged_keys else []


def _is_repeat(candidate: LabelledObject, earlier: list[LabelledObject]) -> bool:
    boxes = [labelled.box for labelled in earlier if labelled.class_name == candidate.class_name]
    overlaps = compute_paired_iou(np.reshape(boxes, (-1, 4)), np.array(candidate.box))
    return bool((overlaps >= MIN_REPEATED_OBJECT_IOU).any())


def _make_record_ids(path: Path, filenames: dict[str, str]) -> dict[str, str]:
    """Strip the common directories from the file names, and the suffixes if that is unambiguous."""
    files = {key: PureWindowsPath(normalize_unicode(name)) for key, name in filenames.items()}
    levels = map(set, zip(*(file.parts[:-1] for file in files.values()), strict=False))
    common_depth = len(list(takewhile(lambda directories: len(directories) == 1, levels)))
    names = {key: "/".join(file.parts[common_depth:]) for key, file in files.items()}
    if repeated := [name for name, count in Counter(names.values()).items() if count > 1]:
        raise InputError(f"{path}: the file_name {repeated[0]} has several ids; keep one")
    stems = {
        key: name.removesuffix(suffix) if suffix.lower() in IMAGE_SUFFIXES else name
        for key, name in names.items()
        for suffix in [files[key].suffix]
    }
    stem_counts = Counter(stems.values())
    return {key: stem if stem_counts[stem] == 1 else names[key] for key, stem in stems.items()}


def _find_image_files(
    path: Path, filenames: dict[str, str], image_directory: Path | None
) -> tuple[dict[str, Path], list[Problem]]:
    directories = list_image_directories(path, image_directory)
    files_by_name, problems = find_images(path, filenames.values(), directories, find_path)
    files = {key: files_by_name[name] for key, name in filenames.items() if name in files_by_name}
    advice = "Pass the image directory (--images)"
    if not files:
        examples = ", ".join([*filenames.values()][:10])
        raise InputError(
            f"{path}: none of its {len(filenames)} images ({examples}) is in "
            f"{' or '.join(map(str, directories))}. {advice}"
        )
    if repeated := [file for file, count in Counter(files.values()).items() if count > 1]:
        raise InputError(f"{path}: several file names resolve to {repeated[0]}. {advice}")
    return files, problems
