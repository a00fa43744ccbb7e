"""Generated JPEG images and annotations in VOC 2007's layout, sizes and proposal counts.

A class is one of five outlines in one of four hues. Neighbouring hues overlap and the clutter has
the same colours, so a network can learn the classes and mining still finds hard negatives.
"""

import colorsys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np

from rcnn_jax.data import VOC_CLASSES

COMMON_SHAPES = {(375, 500): 0.5, (333, 500): 0.18, (500, 375): 0.12, (500, 333): 0.06}
"""Heights and widths with their probabilities. Other images have one side of 500 px."""
OUTLINE_RADII = ([1.0] * 3, [1.0] * 4, [1.0] * 24, [1.0, 0.5] * 5, [1.0, 1.0, 0.45] * 4)
HUE_COUNT, HUE_STD = 4, 0.06
MEAN_OBJECT_COUNT, DIFFICULT_PROBABILITY = 3, 0.15
CLUTTER_COUNT = 60
TEXTURE_STD = 9.0
"""In grey levels. It determines the number of selective search proposals."""

ANNOTATION = (
    "<annotation><folder>VOC2007</folder><filename>{}.jpg</filename>"
    "<source><database>The VOC2007 Database</database></source>"
    "<size><height>{}</height><width>{}</width><depth>3</depth></size>{}</annotation>"
)
OBJECT = (
    "<object><name>{}</name><difficult>{:d}</difficult><bndbox>"
    "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox></object>"
)


def write_dataset(directory: Path, train_count: int, test_count: int) -> None:
    """Write the splits ``trainval`` and ``test`` under ``directory``."""
    for name in ("JPEGImages", "Annotations", "ImageSets/Main"):
        (directory / name).mkdir(parents=True)

    def write_example(seed: int) -> str:
        image_id, (image, objects) = f"{seed:06d}", draw_scene(seed)
        cv2.imwrite(str(directory / f"JPEGImages/{image_id}.jpg"), image[..., ::-1])
        elements = "".join(OBJECT.format(*fields) for fields in objects)
        annotation = ANNOTATION.format(image_id, *image.shape[:2], elements)
        (directory / f"Annotations/{image_id}.xml").write_text(annotation)
        return f"{image_id}\n"

    with ThreadPoolExecutor() as threads:
        lines = list(threads.map(write_example, range(train_count + test_count)))
    (directory / "ImageSets/Main/trainval.txt").write_text("".join(lines[:train_count]))
    (directory / "ImageSets/Main/test.txt").write_text("".join(lines[train_count:]))


def draw_scene(seed: int) -> tuple[np.ndarray, list[tuple]]:
    """Return an RGB image, and each object's class name, difficult flag and one-based corners."""
    random = np.random.default_rng(seed)
    height, width = _sample_shape(random)
    size = np.array([width, height])
    image = cv2.resize(random.integers(50, 200, (4, 4, 3), np.uint8), (width, height))
    for _ in range(CLUTTER_COUNT):
        radius = np.exp(random.uniform(np.log(6), np.log(70)))
        points = random.uniform(0, size) + radius * random.normal(0, 0.7, (5, 2))
        cv2.fillPoly(image, [points.astype(np.int32)], _sample_color(random, random.random(), 0.1))

    objects, count = [], 1 + random.poisson(MEAN_OBJECT_COUNT - 1)
    # The largest object is drawn first, so that it occludes none of the others.
    for side in np.sort(np.exp(random.uniform(np.log(50), np.log(320), count)))[::-1]:
        label = random.integers(len(VOC_CLASSES))
        outline_index, hue_index = divmod(label, HUE_COUNT)
        radii = np.array(OUTLINE_RADII[outline_index])
        angles = 2 * np.pi * np.arange(len(radii)) / len(radii) + random.uniform(-0.3, 0.3)
        points = radii[:, None] * np.column_stack([np.sin(angles), -np.cos(angles)])
        extent = np.minimum(side * np.exp(random.normal(0, 0.2, 2)), size - 2)
        points = (points - points.min(axis=0)) / np.ptp(points, axis=0) * extent
        points = (points + random.uniform(0, size - 1 - extent)).astype(np.int32)
        hue = random.normal(hue_index / HUE_COUNT, HUE_STD) % 1
        cv2.fillPoly(image, [points], _sample_color(random, hue, 0.5))
        corners = *points.min(axis=0) + 1, *points.max(axis=0) + 1
        objects.append((VOC_CLASSES[label], random.random() < DIFFICULT_PROBABILITY, *corners))

    texture = np.zeros((height, width, 3), np.float32)
    for cell_side in (4, 10, 30):
        noise = random.standard_normal((height // cell_side, width // cell_side, 3), np.float32)
        texture += cv2.resize(noise, (width, height), interpolation=cv2.INTER_CUBIC)
    texture *= TEXTURE_STD * random.lognormal(0, 0.6)
    return (image + texture).clip(0, 255).astype(np.uint8), objects


def _sample_shape(random: np.random.Generator) -> tuple[int, int]:
    other_shape = tuple(random.permutation([int(random.integers(250, 501)), 500]).tolist())
    probabilities = [*COMMON_SHAPES.values(), 1 - sum(COMMON_SHAPES.values())]
    return [*COMMON_SHAPES, other_shape][random.choice(len(probabilities), p=probabilities)]


def _sample_color(random: np.random.Generator, hue: float, min_saturation: float) -> list[float]:
    saturation, value = random.uniform(min_saturation, 0.9), random.uniform(0.4, 0.9)
    return [255 * channel for channel in colorsys.hsv_to_rgb(hue, saturation, value)]
