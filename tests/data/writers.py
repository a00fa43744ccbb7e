"""Writers of small VOC and COCO data sets, in the layouts of the devkit and labelling tools."""

import io
import json

import numpy as np
from PIL import ExifTags, Image


def make_noise_image(height, width, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def encode_image(pixels, format="JPEG", orientation=None):
    exif = Image.Exif()
    if orientation:
        exif[ExifTags.Base.Orientation] = orientation
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, format, exif=exif)
    return buffer.getvalue()


def make_object_xml(name="cat", box=(11, 6, 30, 20), extra=""):
    tags = zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True)
    corners = "".join(f"<{tag}>{value}</{tag}>" for tag, value in tags)
    return f"<object>{extra}<name>{name}</name><bndbox>{corners}</bndbox></object>"


def make_official_header(year):
    return f"<folder>VOC{year}</folder><source><database>The VOC2007 Database</database></source>"


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def add_image(root, id, *objects, size=(40, 60), header="", image=None, suffix=".jpg"):
    """Write an image, by default 40 x 60, and its XML, which states ``size``."""
    write_file(
        root / "JPEGImages" / f"{id}{suffix}",
        encode_image(make_noise_image(40, 60)) if image is None else image,
    )
    size_xml = "<size><width>{1}</width><height>{0}</height></size>".format(*size) if size else ""
    xml = f"<annotation>{header}{size_xml}{''.join(objects)}</annotation>"
    return write_file(root / "Annotations" / f"{id}.xml", xml)


def add_split(root, name, content):
    return write_file(root / "ImageSets" / "Main" / f"{name}.txt", content)


def make_coco_content(*annotations, **sections):
    """Return JSON with one 40 x 60 image. Each annotation overrides fields of a triangular cat."""
    defaults = {
        "image_id": 7,
        "category_id": 3,
        "bbox": [10, 5, 20, 15],
        "segmentation": [[10, 5, 30, 5, 30, 20]],
    }
    return {
        "images": [{"id": 7, "file_name": "a.jpg", "height": 40, "width": 60}],
        "categories": [{"id": 9, "name": "dog"}, {"id": 3, "name": "cat"}],
        "annotations": [defaults | {"id": id} | fields for id, fields in enumerate(annotations)],
    } | sections


def write_coco(directory, *annotations, **sections):
    write_file(directory / "a.jpg", encode_image(make_noise_image(40, 60)))
    return write_file(
        directory / "set.json", json.dumps(make_coco_content(*annotations, **sections))
    )
