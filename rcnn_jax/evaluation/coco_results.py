"""COCO's result format, which refers to images and classes by the annotation file's ids."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

from rcnn_jax.data.files import normalize_unicode
from rcnn_jax.data.formats.coco.annotations import compute_bounding_box, normalize_id, parse_box
from rcnn_jax.data.records import CocoId, Dataset, Record
from rcnn_jax.data.rle import RLE, parse_rle
from rcnn_jax.evaluation.image_paths import is_in_other_split
from rcnn_jax.evaluation.ranking import rank_by_class
from rcnn_jax.evaluation.rows import DetectionRow, index_classes, parse_numbers, resolve_key
from rcnn_jax.structs import Detections
from rcnn_jax.utils.outputs import JsonListWriter, check_output_file, write_atomically


def write_coco_results(
    path: str | Path, dataset: Dataset, detections: Iterable[Detections]
) -> None:
    """Write a COCO result file, which pycocotools and COCO's evaluation server accept.

    Each entry has ``image_id``, ``category_id``, ``bbox`` and ``score``, and ``segmentation`` if
    the detections have masks.

    Args:
        path: The JSON file to write.
        dataset: Supplies the ids. For a COCO data set they are the annotation file's, and a class
            that is not in that file is omitted. For other formats, the image ids are the record
            ids and the classes are numbered from 1.
        detections: One entry per record, in record order.

    Raises:
        InputError: If ``path`` cannot be written, or the detections do not fit the data set.
    """
    check_output_file(Path(path), "COCO results")
    rankings = rank_by_class(dataset, detections, include_masks=True)
    category_ids = get_category_ids(dataset)
    entries = (
        make_coco_result(
            get_image_id(dataset.records[image_index]),
            category_ids[name],
            ranking.boxes[row].tolist(),
            float(ranking.scores[row]),
            None if ranking.masks is None else ranking.masks[row],
        )
        for name, ranking in zip(dataset.classes, rankings, strict=True)
        if name in category_ids
        for row, image_index in enumerate(ranking.image_indices)
    )
    with write_atomically(path) as file:
        writer = JsonListWriter(file)
        writer.extend(entries)
        writer.finish()


def make_coco_result(
    image_id: CocoId, category_id: CocoId, box: Sequence[float], score: float, mask: RLE | None
) -> dict[str, Any]:
    """Build one entry of a result file from a ``box`` of ``x1, y1, x2, y2``."""
    x1, y1, x2, y2 = box
    bbox = [x1, y1, x2 - x1, y2 - y1]
    entry = {"image_id": image_id, "category_id": category_id, "bbox": bbox, "score": score}
    return entry if mask is None else entry | {"segmentation": mask}


def make_coco_entry_parser(dataset: Dataset) -> Callable[[dict[str, Any]], DetectionRow | None]:
    """Return a function that parses one entry of a result file for ``dataset``.

    The function raises ``ValueError`` for an invalid entry. It returns None for a category that is
    in the annotation file but not in ``dataset.classes``, since that category has no objects.
    """
    image_indices = {
        normalize_id(get_image_id(record)): index for index, record in enumerate(dataset.records)
    }
    labels_by_name = index_classes(dataset)
    labels = {
        normalize_id(category_id): labels_by_name.get(name)
        for category_id, name in _get_category_names(dataset).items()
    }

    def parse_entry(entry: dict[str, Any]) -> DetectionRow | None:
        image_index = resolve_key(image_indices, normalize_id(entry["image_id"]), "image_id")
        label = resolve_key(labels, normalize_id(entry.get("category_id")), "category_id")
        class_name = None if label is None else dataset.classes[label]
        _check_names(entry, dataset.records[image_index], class_name)
        if entry.get("score") is None:
            raise ValueError("'score' is missing or null")
        mask = parse_rle(entry["segmentation"]) if entry.get("segmentation") else None
        bbox = entry.get("bbox")
        corners = compute_bounding_box(mask) if mask and not bbox else parse_box(bbox)
        if label is None:
            return None
        score, *box = parse_numbers([entry["score"], *corners])
        return DetectionRow(image_index, label, score, box, mask)

    return parse_entry


def get_image_id(record: Record) -> CocoId:
    """Return the record's id in its COCO annotation file, or ``record.id`` if it has none."""
    return record.id if record.coco_id is None else record.coco_id


def get_category_ids(dataset: Dataset) -> dict[str, CocoId]:
    """Return the category id of each class name. A name with several ids maps to its first."""
    categories = list(_get_category_names(dataset).items())
    return {name: category_id for category_id, name in reversed(categories)}


def _check_names(entry: dict[str, Any], record: Record, class_name: str | None) -> None:
    """Raise ``ValueError`` if the entry's optional file or category name contradicts its ids.

    Ids that were assigned without the annotation file would be scored against the wrong objects.
    """
    hint = "pass --annotations to rcnn-jax detect to write the data set's ids"
    if "file_name" in entry:
        path = PureWindowsPath(normalize_unicode(str(entry["file_name"])))
        has_same_name = record.id.split("/")[-1] in (path.stem, path.name)
        if not has_same_name or is_in_other_split(str(entry["file_name"]), record):
            raise ValueError(
                f"file_name is {path.as_posix()!r}, but image_id refers to {record.id!r}; {hint}"
            )
    if class_name is not None and entry.get("category_name", class_name) != class_name:
        raise ValueError(
            f"category_name is {entry['category_name']!r}, but category_id refers to "
            f"{class_name!r}; {hint}"
        )


def _get_category_names(dataset: Dataset) -> Mapping[CocoId, str]:
    return dataset.coco_categories or dict(enumerate(dataset.classes, start=1))
