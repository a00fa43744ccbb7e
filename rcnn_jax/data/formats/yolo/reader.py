"""The reader of YOLO text labels and their images."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from rcnn_jax.data.dataset_builder import build_dataset, deduplicate_class_names
from rcnn_jax.data.files import read_in_parallel
from rcnn_jax.data.formats.base import ReadOptions
from rcnn_jax.data.formats.model_labels import find_model_label_problems
from rcnn_jax.data.formats.yolo.annotations import read_labels
from rcnn_jax.data.formats.yolo.config import CLASS_LIST_NAME
from rcnn_jax.data.formats.yolo.layout import (
    Layout,
    collect_images,
    find_image_directories,
    find_labels,
    find_labels_by_stem,
    find_layout,
    list_label_files,
    list_labelled_splits,
)
from rcnn_jax.data.image_names import make_record_ids
from rcnn_jax.data.images import inspect_file
from rcnn_jax.data.labelled import LabelledImage, LabelledObject, make_labelled_image
from rcnn_jax.data.problems import Origin, Problem, make_problem
from rcnn_jax.data.records import Dataset, Protocol
from rcnn_jax.errors import InputError, make_unknown_split_error


def read_yolo(source: Path, split: str | None, options: ReadOptions, protocol: Protocol) -> Dataset:
    """Read one split, or all splits that have labels."""
    image_directory = options.image_directory and options.image_directory.absolute()
    layout = find_layout(source, image_directory)
    config = layout.config
    locations = _list_locations(layout, split, image_directory)
    paths, list_problems = collect_images(layout, locations)
    label_files = _pair_label_files(layout, paths, image_directory)
    problems = [*layout.problems, *list_problems, *_find_orphaned_labels(locations, label_files)]
    problems += [
        make_problem("split_unlabelled", split_locations[0])
        for split_locations in layout.splits.values()
        if not split and split_locations[0] not in locations and list_labelled_splits(layout)
    ]
    if unlabelled := [path for path in paths if path not in label_files]:
        # A background image needs no label file, but labelImg writes none for pending images.
        is_unfinished = config.path.name == CLASS_LIST_NAME and len(unlabelled) > len(label_files)
        values = {"count": len(unlabelled), "total": len(paths), "example": unlabelled[0].name}
        action = "skipped" if is_unfinished else "used as background images"
        problems.append(make_problem("images_unlabelled", layout.root, action=action, **values))
        paths = list(label_files) if is_unfinished else paths
    record_ids = make_record_ids(paths)

    def read_image(path: Path) -> tuple[LabelledImage, bool]:
        info = inspect_file(path, decode=options.decode_images)
        objects, has_extra_columns = list[LabelledObject](), False
        if path in label_files:
            objects, has_extra_columns = read_labels(
                label_files[path],
                config.class_names or None,
                size=info.size,
                has_keypoints=config.has_keypoints,
            )
        origin = Origin(str(label_files.get(path, path)))
        return make_labelled_image(record_ids[path], origin, path, info, objects), has_extra_columns

    results = read_in_parallel(
        read_image,
        paths,
        problems=problems,
        get_file=lambda path: label_files.get(path, path),
        skip_unreadable=options.skip_unreadable,
    )
    if origins := [image.origin for image, has_extra_columns in results if has_extra_columns]:
        problems.append(make_problem("columns_ignored", origins[0], count=len(origins)))
    class_names = [*config.class_names.values()] or _list_class_indices(layout, image_directory)
    classes, class_problems = deduplicate_class_names(config.path, class_names)
    return build_dataset(
        f"{layout.root.name} {split or 'all'}",
        [image for image, _ in results],
        classes=classes if options.classes is None else options.classes,
        protocol=protocol,
        problems=find_model_label_problems(config.path) + problems + class_problems,
    )


def _list_class_indices(layout: Layout, image_directory: Path | None) -> list[str]:
    """Return the indices that any split's labels use, so that all splits have the same classes."""
    paths, _ = collect_images(layout, _list_locations(layout, None, image_directory))
    indices: set[str] = set()
    for path in _pair_label_files(layout, paths, image_directory).values():
        with suppress(InputError):  # An unusable file is reported when its split is read.
            objects, _ = read_labels(path, None, size=(1, 1), has_keypoints=False)
            indices.update(labelled.class_name for labelled in objects)
    return sorted(indices, key=int)


def _list_locations(layout: Layout, split: str | None, image_directory: Path | None) -> list[Path]:
    if split in layout.splits:
        return layout.splits[split]
    splits = list_labelled_splits(layout)
    if split:
        raise make_unknown_split_error(layout.root, split, splits)
    if locations := [location for name in splits for location in layout.splits[name]]:
        return locations
    return [image_directory] if image_directory else find_image_directories(layout.root)


def _pair_label_files(
    layout: Layout, images: Sequence[Path], image_directory: Path | None
) -> dict[Path, Path]:
    """Return the label files by image. Raise if there are none, or two images share one."""
    if not images:
        raise InputError(f"{layout.root}: contains no images. Pass the image directory (--images)")
    label_files, config = find_labels(images), layout.config
    # Matching by stem alone is a fallback, since different splits often reuse file names.
    if not label_files and image_directory:
        label_files = find_labels_by_stem(images, layout.root)
    elif not label_files and not config.splits and not list_labelled_splits(layout):
        # labelImg saves its class list in the label directory.
        directory = config.path.parent if config.class_names else layout.root
        label_files = find_labels_by_stem(images, directory)
    if not label_files:
        raise InputError(
            f"{images[0].parent}: none of the {len(images)} images has a label file. "
            f"{images[0].name} requires {images[0].stem}.txt in its directory, or in labels/ next "
            "to images/"
        )
    images_by_label: dict[Path, Path] = {}
    for image, label_file in label_files.items():
        if (first_image := images_by_label.setdefault(label_file, image)) != image:
            raise InputError(f"{label_file}: matches {first_image} and {image}; keep one image")
    return label_files


def _find_orphaned_labels(
    locations: Sequence[Path], label_files: dict[Path, Path]
) -> list[Problem]:
    if not all(map(Path.is_dir, locations)):  # A list file selects from a shared directory.
        return []
    used_files = set(label_files.values())
    return [
        make_problem("label_orphaned", path)
        for directory in sorted({path.parent for path in used_files})
        for path in list_label_files(directory)
        if path not in used_files
    ]
