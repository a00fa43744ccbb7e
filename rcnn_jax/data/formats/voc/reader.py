"""The reader of PASCAL VOC annotations, with their images and instance masks."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PureWindowsPath

from rcnn_jax.data.dataset_builder import build_dataset
from rcnn_jax.data.files import ImageError, list_files, normalize_unicode, read_in_parallel
from rcnn_jax.data.formats.base import ReadOptions
from rcnn_jax.data.formats.model_labels import make_model_label_problem
from rcnn_jax.data.formats.voc.annotations import Annotation, read_annotation
from rcnn_jax.data.formats.voc.layout import (
    VOC_CLASSES,
    find_layout,
    find_split_layout,
    get_record_id,
    read_split_list,
)
from rcnn_jax.data.formats.voc.masks import add_masks, find_mask_files
from rcnn_jax.data.images import inspect_file, list_images
from rcnn_jax.data.labelled import LabelledImage, make_labelled_image, read_labelled_image
from rcnn_jax.data.problems import Origin, make_problem
from rcnn_jax.data.records import Dataset, Protocol
from rcnn_jax.errors import InputError


def read_voc(
    directory: Path, split: str | None, options: ReadOptions, protocol: Protocol
) -> Dataset:
    """Read one split, or all annotations. VOC 2007 itself gets "voc07" instead of ``protocol``."""
    split_name, decode = split or "all", options.decode_images
    layout, has_list = find_split_layout(directory, split, options.image_directory)
    xml_paths = list_files(layout.annotations, {".xml"})
    xml_files = {get_record_id(path, layout.annotations): path for path in xml_paths}
    if not xml_files:
        raise InputError(f"{layout.annotations}: contains no .xml files")
    ids, problems = (
        read_split_list(layout, split_name, xml_files) if has_list else (list(xml_files), [])
    )
    image_files = _index_images(layout.images) if decode or layout.images.is_dir() else {}
    if decode and not image_files.keys() & set(ids):
        raise InputError(
            f"{xml_files[ids[0]]}: {layout.images} has no image named {ids[0]}, nor one for any "
            "other annotation. Pass the image directory (--images)"
        )
    if not has_list and (unannotated := sorted(image_files.keys() - xml_files.keys())):
        values = {"count": len(unannotated), "example": image_files[unannotated[0]][0].name}
        problems.append(make_problem("images_unannotated", layout.images, **values))
    mask_files = {}
    if not layout.is_cvat_export:
        requires_masks = split_name.startswith("Segmentation/")
        mask_files = find_mask_files(layout.root, ids, required=requires_masks)
    elif any(layout.root.glob("SegmentationObject/*")):
        problems.append(make_problem("masks_unlinked", layout.root / "SegmentationObject"))

    def read_image(id: str) -> tuple[LabelledImage, Annotation]:
        xml_path = xml_files[id]
        annotation = read_annotation(xml_path)
        if decode and id not in image_files:
            raise ImageError(f"{xml_path}: {layout.images} has no image named {id}")
        path = None
        with suppress(*() if decode else (InputError, KeyError)):
            path = _select_image(xml_path, annotation.filename, image_files[id])
        image = read_labelled_image(
            id,
            Origin(str(xml_path)),
            path,
            annotation.objects,
            size=annotation.size,
            # Current tools apply EXIF; the challenge's did not.
            ignores_exif=bool(annotation.challenge),
            decode=decode,
        )._replace(is_one_based=True)
        return add_masks(image, mask_files[id]) if id in mask_files else image, annotation

    results = read_in_parallel(
        read_image,
        ids,
        problems=problems,
        get_file=xml_files.__getitem__,
        skip_unreadable=options.skip_unreadable,
    )
    images = [image for image, _ in results]
    challenges = {annotation.challenge for _, annotation in results} - {None}
    if marked_ids := [image.id for image, annotation in results if annotation.is_model_labelled]:
        problems.insert(0, make_model_label_problem(xml_files[marked_ids[0]]))
    class_names = {labelled.class_name for image in images for labelled in image.objects}
    # Conversion scripts copy VOC's header into other data, so the class names must match too.
    is_pascal = bool(challenges) and class_names <= set(VOC_CLASSES)
    if (classes := options.classes) is None:
        # A rare class may occur in only one split, and all splits need the same labels.
        if split and not is_pascal:
            class_names |= _read_other_class_names(directory, map(xml_files.get, ids))
        classes = VOC_CLASSES if is_pascal else sorted(class_names)
    return build_dataset(
        f"{(directory if split and not has_list else layout.root).resolve().name} {split_name}",
        images,
        classes=classes,
        protocol="voc07" if is_pascal and challenges == {"VOC2007"} else protocol,
        problems=problems,
        ids_without_masks=set(ids) - mask_files.keys(),
    )


def read_voc_images(
    directory: Path, split: str, classes: Sequence[str], protocol: Protocol
) -> Dataset:
    """Read the images in a split's list as records without objects."""
    layout = find_layout(directory, None)
    files = _index_images(layout.images)
    ids, problems = read_split_list(
        layout._replace(annotations=layout.images), split, files, "image"
    )

    def read_image(id: str) -> LabelledImage:
        path = files[id][0]
        return make_labelled_image(id, Origin(str(path)), path, inspect_file(path), ())

    images = read_in_parallel(read_image, ids, problems=problems)
    name = f"{layout.root.resolve().name} {split}"
    dataset = build_dataset(name, images, classes=classes, protocol=protocol)
    return replace(dataset, problem_records=tuple(problems))


def _read_other_class_names(directory: Path, excluded_files: Iterable[Path | None]) -> set[str]:
    names: set[str] = set()
    for path in set(list_files(directory, {".xml"})).difference(excluded_files):
        with suppress(InputError):  # An unusable file is reported when its split is read.
            names.update(labelled.class_name for labelled in read_annotation(path).objects)
    return names


def _index_images(directory: Path) -> dict[str, list[Path]]:
    files = defaultdict(list)
    for path in list_images(directory):
        files[get_record_id(path, directory)].append(path)
    return dict(files)


def _select_image(xml_path: Path, filename: str, candidates: list[Path]) -> Path:
    """Select among the images with the XML's stem. ``<filename>``, often stale, breaks ties."""
    if len(candidates) == 1:
        return candidates[0]
    for path in candidates:
        if normalize_unicode(path.name) == normalize_unicode(PureWindowsPath(filename).name):
            return path
    raise InputError(f"{xml_path}: matches {' and '.join(map(str, candidates))}; keep one image")
