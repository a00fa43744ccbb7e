"""The entries of the JSON that ``rcnn-jax detect`` writes, which name images and classes."""

import reprlib
from collections.abc import Container, Mapping, Sequence
from typing import Any

from rcnn_jax.data.rle import parse_rle
from rcnn_jax.errors import InputError
from rcnn_jax.evaluation.masks import encode_masks
from rcnn_jax.evaluation.rows import DetectionRow, parse_numbers, resolve_key
from rcnn_jax.structs import Detections


def detections_as_json(
    image: str,
    detections: Detections,
    classes: Sequence[str],
    *,
    shape: tuple[int, int] | None = None,
) -> list[dict[str, Any]]:
    """Convert one image's detections to entries that ``json.dump`` can write.

    Args:
        image: The image's path, which every entry repeats.
        detections: The detections of that image.
        classes: The class names, indexed by label.
        shape: The image's height and width. Required if the detections have masks.

    Returns:
        One ``{"image", "label", "score", "box"}`` per valid detection, by descending score.
        Detections with masks also have ``"mask"``, a COCO RLE.

    Raises:
        InputError: If the detections have masks and ``shape`` is None.
    """
    if shape is None and detections.masks is not None:
        raise InputError(f"{image}: `shape` is required for detections with masks; got None")
    detections = detections.trimmed() if shape is None else encode_masks(detections, shape)
    entries = [
        {"image": image, "label": classes[label], "score": score, "box": box}
        for box, score, label in zip(*(field.tolist() for field in detections[:3]), strict=True)
    ]
    if detections.masks is None:
        return entries
    return [entry | {"mask": mask} for entry, mask in zip(entries, detections.masks, strict=True)]


def parse_json_entry(
    entry: Any,
    image_indices: Mapping[str, int],
    labels: Mapping[str, int],
    skipped_classes: Container[str],
) -> DetectionRow | None:
    """Parse one entry in the format of ``detections_as_json``.

    Returns:
        The row, or None if its image is not in ``image_indices`` or its class is skipped.

    Raises:
        ValueError: If the entry is malformed, or its class is not in ``labels``.
    """
    match entry:
        case {"image": str(image_path), "label": str(name), "score": score, "box": [_, _, _, _]}:
            if image_path not in image_indices or name in skipped_classes:
                return None
            mask = None if entry.get("mask") is None else parse_rle(entry["mask"])
            score, *box = parse_numbers([score, *entry["box"]])
            label = resolve_key(labels, name, "class")
            return DetectionRow(image_indices[image_path], label, score, box, mask)
    raise ValueError(
        "expected an object with 'image', 'label', 'score' and a 'box' of four numbers; "
        f"got {reprlib.repr(entry)}"
    )
