"""The formats of the VGG Image Annotator (VIA) 1 and 2: projects, and JSON and CSV exports."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rcnn_jax.data.csv_files import read_csv
from rcnn_jax.data.files import read_json
from rcnn_jax.data.formats.label_files import shapes
from rcnn_jax.data.formats.label_files.entries import (
    DEFAULT_CLASS_NAME,
    PARSE_ERRORS,
    ImageEntry,
    make_parse_error,
    parse_name,
)
from rcnn_jax.data.formats.label_files.format import LabelFileFormat
from rcnn_jax.data.formats.signatures import VIA_CSV, VIA_JSON
from rcnn_jax.data.labelled import LabelledObject
from rcnn_jax.data.problems import Origin, make_problem

CLASS_ATTRIBUTES = ("class", "label", "category", "type", "object", "name")
"""The region attributes that may hold the class if a file has several, in order of priority."""

_CSV_COLUMNS = {
    "filename": "#?filename",
    "region_shape_attributes": "region_shape_attributes",
    "region_attributes": "region_attributes",
}

type _Regions = list[dict[str, Any]]


class ViaFormat(LabelFileFormat):
    """One file with the regions of many images, whose class is a user-defined attribute."""

    name = "via"
    description = "VIA JSON or CSV"
    signatures = (VIA_JSON, VIA_CSV)
    lists_unfinished_images = True

    def parse_file(self, path: Path) -> Iterator[ImageEntry]:
        """Parse each image's regions."""
        images = _read_csv_regions(path) if path.suffix.lower() == ".csv" else _read_regions(path)
        attribute_names = {
            name
            for regions in images.values()
            for region in regions
            for name, value in (region.get("region_attributes") or {}).items()
            if value not in ("", None, {})
        }
        class_attribute = _select_class_attribute(attribute_names)
        for name, regions in images.items():
            objects, problems = [], []
            for number, region in enumerate(regions, start=1):
                location = f"image {name}: region {number}"
                try:
                    if (shape := region["shape_attributes"]["name"]) in ("point", "polyline"):
                        origin = Origin(str(path), location)
                        problems.append(
                            make_problem("shapes_skipped", origin, count=1, shape=shape)
                        )
                        continue
                    class_name = _parse_class(region, class_attribute)
                    labelled = _parse_shape(class_name, region["shape_attributes"])
                except PARSE_ERRORS as error:
                    raise make_parse_error(path, location, error) from error
                objects.append(labelled._replace(location=f"region {number}"))
            if objects and len(attribute_names) > 1:
                values = {"count": len(objects), "name": class_attribute}
                problems.append(make_problem("class_attribute", path, **values))
            yield ImageEntry(name, objects, problems=problems)


def _read_regions(path: Path) -> dict[str, _Regions]:
    content = read_json(path)
    images: dict[str, _Regions] = {}
    is_project = "_via_img_metadata" in content
    for entry in _list_values(content["_via_img_metadata"] if is_project else content):
        if (name := parse_name(entry["filename"], "filename")) in images:
            raise ValueError(f"lists two images named {name}; rename one")
        images[name] = _list_values(entry["regions"])
    return images


def _read_csv_regions(path: Path) -> dict[str, _Regions]:
    images: dict[str, _Regions] = {}
    for line_number, (name, shape_text, attribute_text) in read_csv(path, _CSV_COLUMNS):
        try:
            regions = images.setdefault(parse_name(name, "filename"), [])
            if shape := json.loads(shape_text or "{}"):
                attributes = json.loads(attribute_text or "{}")
                regions.append({"shape_attributes": shape, "region_attributes": attributes})
        except PARSE_ERRORS as error:
            raise make_parse_error(path, f"line {line_number}", error) from error
    return images


def _list_values(collection: Any) -> list[Any]:
    """Accept a list, or an object as VIA 1 writes for regions."""
    return collection if isinstance(collection, list) else [*collection.values()]


def _select_class_attribute(names: set[str]) -> str | None:
    if len(names) <= 1:
        return next(iter(names), None)
    for candidate in CLASS_ATTRIBUTES:
        if matches := sorted(name for name in names if name.strip().lower() == candidate):
            return matches[0]
    raise ValueError(
        f"the regions have the attributes {', '.join(sorted(names)):.150}; "
        "rename the one that holds the class to 'class'"
    )


def _parse_class(region: dict[str, Any], attribute: str | None) -> str:
    if attribute is None:
        return DEFAULT_CLASS_NAME
    value = (region.get("region_attributes") or {}).get(attribute, "")
    if isinstance(value, dict):  # A checkbox attribute maps its options to booleans.
        options = [option for option, is_checked in value.items() if is_checked]
        value = options[0] if len(options) == 1 else options
    return parse_name(value, f"the attribute {attribute!r}")


def _parse_shape(class_name: str, shape: dict[str, Any]) -> LabelledObject:
    match shape["name"]:
        case "rect":
            fields = shape["x"], shape["y"], shape["width"], shape["height"]
            x, y, width, height = shapes.parse_coordinates(fields)
            return LabelledObject(class_name, (x, y, x + width, y + height))
        case "polygon":
            xs, ys = shape["all_points_x"], shape["all_points_y"]
            if len(xs) != len(ys):
                raise ValueError(f"has {len(xs)} all_points_x, but {len(ys)} all_points_y")
            coordinates = [0] * (2 * len(xs))
            coordinates[::2], coordinates[1::2] = xs, ys
            return shapes.make_polygon(class_name, coordinates)
        case "circle":
            return shapes.make_ellipse(
                class_name, (shape["cx"], shape["cy"], shape["r"], shape["r"])
            )
        case "ellipse":
            parameters = shape["cx"], shape["cy"], shape["rx"], shape["ry"]
            return shapes.make_ellipse(class_name, parameters, shape.get("theta") or 0)
    raise ValueError(f"unknown shape {shape['name']!r:.60}")
