"""Conversion of the examples of tfds's VOC and ImageNet builders to data sets."""

import hashlib
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from tensorflow_datasets.datasets.imagenet2012 import imagenet2012_dataset_builder
from tensorflow_datasets.object_detection.voc import Voc

from rcnn_jax.data.dataset_builder import build_dataset
from rcnn_jax.data.files import read_in_parallel
from rcnn_jax.data.formats.base import ReadOptions
from rcnn_jax.data.formats.tfds.builders import ExampleSource, get_prepared_builder
from rcnn_jax.data.images import decode_image, inspect_image
from rcnn_jax.data.labelled import LabelledImage, LabelledObject
from rcnn_jax.data.problems import Origin
from rcnn_jax.data.records import ClassificationSet, Dataset
from rcnn_jax.errors import InputError, make_unknown_split_error

_IMAGENET_TARS = ("ILSVRC2012_img_train.tar", "ILSVRC2012_img_val.tar")
_DIGEST_SAMPLE_COUNT = 64  # Hashing all of ImageNet would read 140 GB at every start.


def read_voc(
    name: str, split: str | None, tfds_splits: Mapping[str, str], options: ReadOptions
) -> Dataset:
    """Read one of ``tfds_splits`` of ``voc/2007`` or ``voc/2012``, or all annotated images."""
    if name not in ("voc/2007", "voc/2012"):
        raise InputError(f"tfds:{name}: the detection sets are tfds:voc/2007 and tfds:voc/2012")
    if split is not None and split not in tfds_splits:
        raise make_unknown_split_error(f"tfds:{name}", split, tfds_splits)
    make_builder = partial(Voc, config=name.removeprefix("voc/"), data_dir=options.tfds_dir)
    config = make_builder().builder_config
    tar_names = list(config.filenames.values())
    builder = get_prepared_builder(make_builder, options.archives, tar_names=tar_names)
    annotated_splits = "all" if config.has_test_annotations else "train+validation"
    examples = ExampleSource(builder, tfds_splits[split] if split else annotated_splits)
    class_names = builder.info.features["objects"]["label"].names
    read_example = partial(_read_voc_example, name, examples, class_names)
    return build_dataset(
        f"tfds:{name} {split or 'all'}",
        read_in_parallel(read_example, range(len(examples))),
        classes=class_names if options.classes is None else options.classes,
        protocol="voc07" if config.year == "2007" else "area",
    )


def _read_voc_example(
    name: str, examples: ExampleSource, class_names: Sequence[str], index: int
) -> LabelledImage:
    example = examples[index]
    filename = example["image/filename"].decode()
    origin = f"tfds:{name} {filename}"
    info = inspect_image(example["image"], name=origin)
    height, width = info.stored_size
    fields = example["objects"]
    # tfds stores the XML's one-based ymin, xmin, ymax, xmax divided by the image size.
    boxes = np.reshape(fields["bbox"], (-1, 4))[:, [1, 0, 3, 2]] * [width, height, width, height]
    rows = zip(fields["label"], boxes, fields["is_difficult"], strict=True)
    objects = [
        LabelledObject(class_names[label], tuple(box), bool(difficult))
        for label, box, difficult in rows
    ]

    def load_pixels() -> np.ndarray:
        return decode_image(examples[index]["image"], name=origin)

    return LabelledImage(
        Path(filename).stem,
        Origin(origin),
        info,
        objects,
        load_pixels,
        ignores_exif=True,
        is_one_based=True,
    )


def read_imagenet(name: str, options: ReadOptions) -> ClassificationSet:
    """Read the training split of ``imagenet2012``."""
    if name != "imagenet2012":
        raise InputError(f"tfds:{name}: the classification set is tfds:imagenet2012")
    make_builder = partial(imagenet2012_dataset_builder.Builder, data_dir=options.tfds_dir)
    # ImageNet requires a login, so tfds never downloads it and reads this directory instead.
    archives = options.archives or Path(make_builder().data_dir_root, "downloads", "manual")
    builder = get_prepared_builder(make_builder, archives, tar_names=_IMAGENET_TARS)
    examples = ExampleSource(builder, "train")

    def load_example(index: int) -> tuple[np.ndarray, int]:
        example = examples[index]
        origin = f"tfds:{name} {example['file_name'].decode()}"
        return decode_image(example["image"], name=origin), int(example["label"])

    size = len(examples)
    digest = hashlib.sha256(f"{size} {int(builder.info.splits['train'].num_bytes)}".encode())
    for index in range(0, size, max(1, size // _DIGEST_SAMPLE_COUNT)):
        example = examples[index]
        digest.update(b"%d %b" % (example["label"], example["image"]))
    classes = tuple(builder.info.features["label"].names)
    return ClassificationSet(f"tfds:{name}", classes, size, digest.hexdigest(), load_example)
