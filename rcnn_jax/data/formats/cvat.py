"""CVAT's XML format for images."""

import math
from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from rcnn_jax.data.files import read_bytes
from rcnn_jax.data.formats.label_files import shapes
from rcnn_jax.data.formats.label_files.entries import (
    PARSE_ERRORS,
    ImageEntry,
    make_parse_error,
    parse_name,
)
from rcnn_jax.data.formats.label_files.format import LabelFileFormat
from rcnn_jax.data.formats.signatures import CVAT_XML
from rcnn_jax.data.images import MAX_PIXELS
from rcnn_jax.data.labelled import LabelledObject, check_object_count, parse_image_size
from rcnn_jax.data.problems import Origin, make_problem
from rcnn_jax.data.xml_files import parse_xml
from rcnn_jax.errors import InputError

MAX_CVAT_BYTES = 256 * 2**20

_OBJECT_TAGS = ("box", "polygon", "ellipse", "mask")


class CvatFormat(LabelFileFormat):
    """One XML file for a job, a task or a project, as "CVAT for images 1.1" exports it."""

    name = "cvat"
    description = "CVAT XML"
    signatures = (CVAT_XML,)
    lists_unfinished_images = True

    def parse_file(self, path: Path) -> Iterator[ImageEntry]:
        """Parse each image. Shapes with the same label and ``group_id`` are one object."""
        root = parse_xml(path, read_bytes(path, limit=MAX_CVAT_BYTES), root_tag="annotations")
        if root.find("track") is not None:
            raise InputError(
                f"{path}: has video tracks, which are not supported. Export the task as 'CVAT for "
                "images 1.1' with its images, which lists the tracks' shapes in every frame"
            )
        for image in root.findall("image"):
            yield _parse_image(path, image)


def _parse_image(path: Path, image: Element) -> ImageEntry:
    name = parse_name(image.get("name"), "the name of an <image>")
    size = parse_image_size(image.get("height"), image.get("width"))
    check_object_count(f"{path}: image {name}", len(image))
    parts, problems = [], []
    for number, element in enumerate(image, start=1):
        if element.tag in _OBJECT_TAGS:
            try:
                labelled = _parse_shape(element.tag, element.attrib, size)
            except PARSE_ERRORS as error:
                raise make_parse_error(path, f"image {name}: shape {number}", error) from error
            group_id = element.get("group_id", "").strip().lstrip("0")  # 0 is no group.
            parts.append((group_id or None, labelled._replace(location=f"shape {number}")))
        elif element.tag != "tag":  # A tag labels the whole image.
            origin = Origin(str(path), f"image {name}: shape {number}")
            problems.append(make_problem("shapes_skipped", origin, count=1, shape=element.tag))
    # A project's export has one image directory for each subset.
    name = f"{subset}/{name}" if (subset := image.get("subset", "").strip()) else name
    return ImageEntry(name, shapes.merge_groups(parts), size, problems)


def _parse_shape(tag: str, fields: dict[str, str], size: tuple[int, int] | None) -> LabelledObject:
    class_name = parse_name(fields["label"], "label")
    degrees = shapes.parse_coordinates([text])[0] % 180 if (text := fields.get("rotation")) else 0
    if tag == "box":
        corners = fields["xtl"], fields["ytl"], fields["xbr"], fields["ybr"]
        return shapes.make_box(class_name, corners, degrees)
    if tag == "polygon":
        return shapes.make_polygon(class_name, fields["points"].replace(";", ",").split(","))
    if tag == "ellipse":
        parameters = fields["cx"], fields["cy"], fields["rx"], fields["ry"]
        return shapes.make_ellipse(class_name, parameters, math.radians(degrees))
    window = shapes.parse_coordinates(fields[key] for key in ("left", "top", "width", "height"))
    left, top, width, height = map(int, window)
    # The runs are in row-major order within the window, background first.
    runs = [*map(int, fields["rle"].split(","))]
    if min(*runs, width, height) < 0 or not sum(runs) == width * height <= MAX_PIXELS:
        raise ValueError(
            f"the mask's rle must sum to its size, {width} x {height}, of at most "
            f"{MAX_PIXELS:,} pixels; got {sum(runs):,}"
        )
    patch = np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(height, width)
    return shapes.make_bitmap(class_name, patch, top=top, left=left, size=size)
