"""The reader of a classification set with one subdirectory of images per class."""

import hashlib
from pathlib import Path

import numpy as np

from rcnn_jax.data.files import read_in_parallel
from rcnn_jax.data.images import inspect_file, list_images, read_image
from rcnn_jax.data.records import ClassificationSet
from rcnn_jax.errors import InputError


def read_class_directories(directory: Path) -> ClassificationSet:
    """Decode and hash every image. The classes are the sorted names of the subdirectories."""
    paths = list_images(directory)
    path_parts = [path.relative_to(directory).parts for path in paths]
    if unlabelled := [path for path in paths if path.parent == directory]:
        raise InputError(f"{unlabelled[0]}: is not in a class subdirectory, so it has no label")
    classes = tuple(sorted({parts[0] for parts in path_parts}))
    if "train" in classes and all(len(parts) > 2 for parts in path_parts if parts[0] == "train"):
        raise InputError(f"{directory}: contains splits, not classes; pass {directory / 'train'}")
    if len(classes) < 2:
        raise InputError(
            f"{directory}: requires at least 2 subdirectories of images, one per class"
        )

    labels_by_name = {name: label for label, name in enumerate(classes)}
    labels = [labels_by_name[parts[0]] for parts in path_parts]
    digest = hashlib.sha256(ascii(classes).encode())
    for label, info in zip(labels, read_in_parallel(inspect_file, paths), strict=True):
        digest.update(f"{label} {info.digest}".encode())

    def load_example(index: int) -> tuple[np.ndarray, int]:
        return read_image(paths[index]), labels[index]

    name = directory.resolve().name
    return ClassificationSet(name, classes, len(paths), digest.hexdigest(), load_example)
