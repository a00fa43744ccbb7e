"""The parser of one PASCAL VOC annotation file, from the challenge or from a labelling tool."""

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element

from rcnn_jax.data.files import read_bytes
from rcnn_jax.data.formats.model_labels import MODEL_LABEL_MARK
from rcnn_jax.data.labelled import (
    MAX_COORDINATE,
    LabelledObject,
    check_object_count,
    check_pixel_coordinates,
    parse_image_size,
    parse_rotation,
)
from rcnn_jax.data.xml_files import parse_xml
from rcnn_jax.errors import InputError

MAX_XML_BYTES = 16 * 2**20

_FLAG_VALUES = {
    "": False,
    "0": False,
    "false": False,
    "unspecified": False,
    "1": True,
    "true": True,
}


class Annotation(NamedTuple):
    """The content of an XML file. The image's actual name and size may differ."""

    filename: str
    size: tuple[int, int] | None  # height, width
    objects: tuple[LabelledObject, ...]  # with one-based, inclusive boxes
    challenge: str | None  # such as "VOC2007", if the file has the official header
    is_model_labelled: bool


def read_annotation(path: Path) -> Annotation:
    """Parse an XML file, ignoring the ``<part>`` boxes inside objects."""
    content = read_bytes(path, limit=MAX_XML_BYTES)
    check_object_count(str(path), content.count(b"<object>"))  # Parsing too many takes seconds.
    root = parse_xml(path, content, root_tag="annotation")
    try:
        elements = [*root.iter("object")]
    except RecursionError:
        raise InputError(f"{path}: its XML elements are nested too deeply") from None
    objects = tuple(
        _parse_object(element, context=f"{path}: object {number}")
        for number, element in enumerate(elements, start=1)
    )
    check_pixel_coordinates(path, objects)
    is_official = re.fullmatch(r"The VOC20\d\d Database", _get_text(root, "source/database"))
    # VOC 2012 includes images of earlier databases, so <folder> identifies the release.
    challenge = _get_text(root, "folder") if is_official else None
    size = parse_image_size(_get_text(root, "size/height"), _get_text(root, "size/width"))
    is_model_labelled = MODEL_LABEL_MARK.encode() in content
    return Annotation(_get_text(root, "filename"), size, objects, challenge, is_model_labelled)


def _get_text(element: Element, path: str) -> str:
    return element.findtext(path, "").strip()


def _parse_object(element: Element, *, context: str) -> LabelledObject:
    name, box_elements = _get_text(element, "name"), element.findall("bndbox")
    if not name:
        raise InputError(f"{context} has no <name>")
    context = f"{context} ({name})"
    if len(box_elements) != 1:
        raise InputError(f"{context} has {len(box_elements)} <bndbox> elements; expected one")
    box = tuple(
        _parse_coordinate(box_elements[0], tag, context=context)
        for tag in ("xmin", "ymin", "xmax", "ymax")
    )
    difficult = _get_text(element, "difficult")
    if difficult.lower() not in _FLAG_VALUES:
        raise InputError(f"{context}: <difficult> is {difficult!r}; expected 0 or 1")
    rotation = parse_rotation(element.findtext("attributes/attribute[name='rotation']/value"))
    return LabelledObject(name, box, _FLAG_VALUES[difficult.lower()], rotation=rotation)


def _parse_coordinate(box_element: Element, tag: str, *, context: str) -> float:
    text = _get_text(box_element, tag)
    with suppress(ValueError):
        if abs(value := float(text)) <= MAX_COORDINATE:  # false for NaN too
            return value
    actual = repr(text) if text else "missing"
    raise InputError(f"{context}: <{tag}> is {actual}; expected pixels, such as 12 or 12.5")
