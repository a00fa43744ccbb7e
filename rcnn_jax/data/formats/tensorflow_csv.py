"""The CSV format of TensorFlow Object Detection tutorials and of Roboflow: one row per box."""

from collections.abc import Iterator
from pathlib import Path

from rcnn_jax.data.csv_files import read_csv
from rcnn_jax.data.formats.label_files.entries import (
    PARSE_ERRORS,
    ImageEntry,
    make_parse_error,
    parse_name,
)
from rcnn_jax.data.formats.label_files.format import LabelFileFormat
from rcnn_jax.data.formats.label_files.shapes import parse_coordinates
from rcnn_jax.data.formats.signatures import TENSORFLOW_CSV
from rcnn_jax.data.labelled import LabelledObject, parse_image_size

_COLUMNS = {
    "filename": "(file|image|img)([ _]?(name|path|id))?|path",
    "class": "(class|label|category)([ _]?name)?",
    **{f"{axis}{end}": f"{axis}[ _]?{end}" for end in ("min", "max") for axis in "xy"},
}
_SIZE_COLUMNS = {"height": "height", "width": "width"}


class TensorFlowCsvFormat(LabelFileFormat):
    """One file per split, with the columns ``filename,width,height,class,xmin,ymin,xmax,ymax``."""

    name = "tfcsv"
    description = "TensorFlow CSV"
    signatures = (TENSORFLOW_CSV,)

    def parse_file(self, path: Path) -> Iterator[ImageEntry]:
        """Parse each row. One without a class and a box is a background image."""
        images: dict[str, tuple[list[LabelledObject], tuple[int, int] | None]] = {}
        for line_number, fields in read_csv(path, _COLUMNS, _SIZE_COLUMNS):
            name, class_name, *corners, height, width = fields
            location = f"line {line_number}"
            try:
                if name not in images:
                    images[parse_name(name, "filename")] = [], parse_image_size(height, width)
                if class_name or any(corners):
                    box, class_name = parse_coordinates(corners), parse_name(class_name, "class")
                    images[name][0].append(LabelledObject(class_name, box, location=location))
            except PARSE_ERRORS as error:
                raise make_parse_error(path, location, error) from error
        return (ImageEntry(name, objects, size) for name, (objects, size) in images.items())
