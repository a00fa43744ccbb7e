"""Recognition of annotation formats without a reader, which no other reader may then claim."""

from pathlib import Path

from rcnn_jax.data.formats.signatures import (
    NAME_PATTERN,
    NUMBER_PATTERN,
    SIGNATURES,
    Signature,
    find_signature,
)

_FORMAT_NAMES = {
    Signature(".json", rb'"label"\s*:[^{}]*"coordinates"\s*:\s*\{'): "Create ML JSON",
    Signature(".json", rb'"(rectangle|polygon)labels"\s*:'): "Label Studio's native JSON",
    Signature(".json", rb'"(vid_list|fid_list)"\s*:'): "VIA 3 JSON",
    Signature(".csv", rb"(?i)\A[^\n]*(x_?min|\bx1\b)"): (
        "CSV other than the columns filename, class, xmin, ymin, xmax and ymax without a score"
    ),
    Signature(".txt", rb"PASCAL Annotation Version|(?m:^Bounding box for object)"): (
        "PASCAL 1.0 text"
    ),
    Signature(".txt", rb"\Aimagesource:|\A\s*(?:%s +){8}%s" % (NUMBER_PATTERN, NAME_PATTERN)): (
        "DOTA text"
    ),
}
UNSUPPORTED_LABEL_SUFFIXES = tuple(sorted({signature.suffix for signature in _FORMAT_NAMES}))


def detect_unsupported_format(path: Path) -> str | None:
    """Return the name of the unsupported format that the start of a file matches, if any."""
    signature = find_signature(path, _FORMAT_NAMES)
    return _FORMAT_NAMES[signature] if signature else None


def has_known_signature(path: Path) -> bool:
    """Return whether a file has a known format, supported or not, other than VOC, COCO or YOLO."""
    return find_signature(path, (*SIGNATURES, *_FORMAT_NAMES)) is not None
