"""One 40 x 60 image ``a.jpg`` with every kind of shape, as LabelMe, CVAT and VIA save it."""

import base64
import csv
import io
import json
import math

import numpy as np

from tests.data.writers import encode_image

BITMAP = np.array([[0, 1, 1, 0], [1, 1, 1, 1], [1, 0, 0, 0]], np.uint8)
"""Its top left corner is at x = 20, y = 10."""


def encode_base64(pixels):
    return base64.b64encode(encode_image(pixels, "PNG")).decode()


def make_labelme_json(*shapes, **fields):
    """Each of ``shapes`` is a label, a shape type, points, and optionally further fields."""
    entries = [
        {"label": label, "shape_type": shape_type, "points": points, "group_id": None}
        | dict(*extra)
        for label, shape_type, points, *extra in shapes
    ]
    content = {"shapes": entries, "imagePath": "a.jpg", "imageHeight": 40, "imageWidth": 60}
    return json.dumps(content | fields)


def make_via_csv(regions):
    writer = csv.writer(file := io.StringIO())
    writer.writerow(["#filename", "file_size", "region_shape_attributes", "region_attributes"])
    writer.writerows(["a.jpg", 9, *map(json.dumps, region.values())] for region in regions)
    return file.getvalue()


VIA_REGIONS = [
    {"shape_attributes": shape, "region_attributes": {"animal": name}}
    for name, shape in {
        "box": {"name": "rect", "x": 10, "y": 5, "width": 20, "height": 15},
        "triangle": {"name": "polygon", "all_points_x": [10, 50, 10], "all_points_y": [5, 5, 35]},
        "circle": {"name": "circle", "cx": 30, "cy": 20, "r": 15},
        "ellipse": {"name": "ellipse", "cx": 30, "cy": 20, "rx": 20, "ry": 8, "theta": math.pi / 6},
        "point": {"name": "point", "cx": 3, "cy": 4},
    }.items()
]

SHAPE_FILES = {
    "a.json": make_labelme_json(
        ("box", "rectangle", [[30, 5], [10, 20]]),
        ("triangle", None, [[10, 5], [50, 5], [10, 35]]),
        ("circle", "circle", [[30, 20], [39, 32]]),
        ("bitmap", "mask", [[20, 10], [23, 12]], {"mask": encode_base64(BITMAP)}),
        ("group", "polygon", [[2, 30], [8, 30], [8, 36], [2, 36]], {"group_id": 0}),
        ("group", "mask", [[20, 10], [23, 12]], {"mask": encode_base64(BITMAP), "group_id": 0}),
        ("point", "point", [[3, 4]]),
    ),
    "annotations.xml": """<annotations><image id="0" name="a.jpg" width="60" height="40">
        <box label="box" xtl="10" ytl="5" xbr="30" ybr="20" group_id="0"/>
        <polygon label="triangle" points="10,5;50,5;10,35" group_id="1"/>
        <ellipse label="ellipse" cx="30" cy="20" rx="20" ry="8" rotation="30"/>
        <box label="rotated" xtl="15" ytl="15" xbr="45" ybr="25" rotation="210"/>
        <mask label="bitmap" rle="1, 2, 1, 5, 3" left="20" top="10" width="4" height="3"/>
        <polygon label="group" points="2,30;8,30;8,36;2,36" group_id="1"/>
        <mask label="group" rle="1,2,1,5,3" left="20" top="10" width="4" height="3" group_id="1"/>
        <points label="point" points="3,4"/><tag label="day"/>
        </image></annotations>""",
    "project.json": json.dumps(
        {
            "_via_settings": {},
            "_via_img_metadata": {"a9": {"filename": "a.jpg", "regions": VIA_REGIONS}},
        }
    ),
    "via1.json": json.dumps({"a9": {"filename": "a.jpg", "regions": dict(enumerate(VIA_REGIONS))}}),
    "export.csv": make_via_csv(VIA_REGIONS),
}
"""The text of each file. A shape's class names its geometry."""
