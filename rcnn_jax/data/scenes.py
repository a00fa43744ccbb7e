"""Synthetic images of shapes, for the demo and the tests.

Only an object's shape determines its class: colour, texture, size and rotation are independent.
"""

import colorsys
import hashlib

import cv2
import numpy as np

from rcnn_jax.data.records import ClassificationSet, Dataset, Record
from rcnn_jax.data.rle import encode_patch
from rcnn_jax.structs import Truth

SCENE_CLASSES = ("cross", "disc", "square", "star", "triangle")
"""The class names of ``scenes`` and ``portraits``, in label order."""

_SCENE_SIDE_RANGE = (160, 220)
_OBJECT_SIDE_RANGE = (28, 110)
_MAX_OBJECTS = 4
_MAX_OVERLAP = 0.25  # the intersection of two boxes over the smaller one's area
_PLACEMENT_ATTEMPT_COUNT = 20
_PORTRAIT_SIDE_RANGE = (100, 120)
_SUBPIXEL_BITS = 4
_SCENE_STREAM, _PORTRAIT_STREAM = 0, 1  # independent random streams for equal seeds


def scenes(count: int, *, seed: int) -> Dataset:
    """Generate ``count`` cluttered images of one to four shapes, with boxes and masks.

    Image ``i`` depends only on ``seed`` and ``i``.
    """
    records = tuple(_make_record(index, seed) for index in range(count))
    return Dataset(f"scenes (seed {seed})", SCENE_CLASSES, records, "area")


def portraits(count: int, *, seed: int) -> ClassificationSet:
    """Return ``count`` images of one roughly centred shape, each generated when it is loaded.

    The labels cycle through ``SCENE_CLASSES``.
    """

    def load_example(index: int) -> tuple[np.ndarray, int]:
        rng = np.random.default_rng([_PORTRAIT_STREAM, seed, index])
        label = int(index) % len(SCENE_CLASSES)
        image = _generate_background(
            rng, *rng.integers(*_PORTRAIT_SIDE_RANGE, size=2, endpoint=True)
        )
        mask = _make_shape_mask(rng, label, side=rng.uniform(0.55, 0.85) * min(image.shape[:2]))
        top, left = (np.subtract(image.shape[:2], mask.shape) * rng.uniform(0.3, 0.7, 2)).round()
        _draw_shape(rng, image, mask, int(left), int(top), hue=rng.random())
        return image, label

    # Hashing a few images makes the digest change with the drawing code.
    sample = b"".join(load_example(index)[0].tobytes() for index in range(len(SCENE_CLASSES)))
    digest = hashlib.sha256(f"{count} {seed}".encode() + sample).hexdigest()
    return ClassificationSet("demo", SCENE_CLASSES, count, digest, load_example)


def _make_record(index: int, seed: int) -> Record:
    image, truth, instance_map = _generate_scene(
        np.random.default_rng([_SCENE_STREAM, seed, index])
    )
    digest = hashlib.sha256(str(image.shape).encode() + image.tobytes()).hexdigest()
    height, width = instance_map.shape
    masks = [
        encode_patch(instance_map[y1:y2, x1:x2] == row, top=y1, left=x1, shape=(height, width))
        for row, (x1, y1, x2, y2) in enumerate(truth.boxes.astype(int).tolist())
    ]
    id, masks_digest = f"{seed}-{index:06d}", hashlib.sha256(repr(masks).encode()).hexdigest()
    return Record(id, height, width, truth, digest, image.copy, masks.copy, masks_digest)


def _generate_scene(rng: np.random.Generator) -> tuple[np.ndarray, Truth, np.ndarray]:
    """Return the pixels, the ground truth, and each pixel's visible object index or -1."""
    height, width = rng.integers(*_SCENE_SIDE_RANGE, size=2, endpoint=True)
    image = _generate_background(rng, height, width)
    instance_map = np.full((height, width), -1, np.int8)
    count = rng.integers(1, _MAX_OBJECTS, endpoint=True)
    # Large objects are drawn first to limit occlusion. Distinct hues separate neighbours.
    min_side, max_side = _OBJECT_SIDE_RANGE
    sides = np.sort(min_side * (max_side / min_side) ** rng.random(count))[::-1]
    hues = rng.random() + rng.permutation(_MAX_OBJECTS) / _MAX_OBJECTS
    boxes = np.zeros((0, 4), int)
    labels: list[int] = []
    for side, hue in zip(sides, hues, strict=False):
        label = int(rng.integers(len(SCENE_CLASSES)))
        mask = _make_shape_mask(rng, label, side=side)
        size = np.array(mask.shape[::-1])
        corners = rng.integers(
            [width, height] - size, size=(_PLACEMENT_ATTEMPT_COUNT, 2), endpoint=True
        )
        candidates = np.hstack([corners, corners + size])
        candidates = candidates[_compute_max_overlap(candidates, boxes) <= _MAX_OVERLAP]
        if len(candidates):
            left, top, right, bottom = candidates[0]
            _draw_shape(rng, image, mask, left, top, hue=hue % 1)
            instance_map[top:bottom, left:right][mask > 127] = len(labels)
            boxes = np.vstack([boxes, candidates[0]])
            labels.append(label)
    valid = np.ones(len(labels), bool)
    truth = Truth(boxes.astype(np.float32), np.array(labels, np.int32), ~valid, valid)
    return image, truth, instance_map


def _compute_max_overlap(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Compute each box's maximum intersection with ``others``, over the smaller box's area."""
    low = np.maximum(boxes[:, None, :2], others[:, :2])
    high = np.minimum(boxes[:, None, 2:], others[:, 2:])
    areas, other_areas = ((rows[:, 2:] - rows[:, :2]).prod(axis=1) for rows in (boxes, others))
    overlaps = (high - low).clip(0).prod(axis=2) / np.minimum(areas[:, None], other_areas)
    return overlaps.max(axis=1, initial=0)


def _make_polygon(name: str) -> np.ndarray:
    """Return a class's polygon around the origin, as complex numbers ``x + iy``."""
    if name == "cross":
        arm = np.array([1 - 0.33j, 1 + 0.33j, 0.33 + 0.33j])
        return np.concatenate([arm * 1j**quarter for quarter in range(4)])
    if name == "square":
        return np.array([1 + 1j, -1 + 1j, -1 - 1j, 1 - 1j])
    radii = {"disc": [1.0] * 48, "star": [1.0, 0.45] * 5, "triangle": [1.0] * 3}[name]
    return -1j * np.multiply(radii, np.exp(2j * np.pi * np.arange(len(radii)) / len(radii)))


def _make_shape_mask(rng: np.random.Generator, label: int, *, side: float) -> np.ndarray:
    """Rasterise a randomly stretched and rotated shape to a tightly cropped uint8 mask."""
    polygon = _make_polygon(SCENE_CLASSES[label])
    polygon = polygon.real * np.exp(rng.uniform(-0.2, 0.2)) + 1j * polygon.imag
    polygon = polygon * np.exp(1j * rng.uniform(-0.3, 0.3))
    points = np.stack([polygon.real, polygon.imag], axis=1)
    points -= points.min(axis=0)
    points = points * (side - 2) / points.max() + 2  # Antialiasing widens an edge by a pixel.
    mask = np.zeros((int(side) + 4,) * 2, np.uint8)
    fixed_point = np.round(points * 2**_SUBPIXEL_BITS).astype(np.int32)
    cv2.fillPoly(mask, [fixed_point], (255,), cv2.LINE_AA, _SUBPIXEL_BITS)
    left, top, width, height = cv2.boundingRect((mask > 32).view(np.uint8))
    return mask[top : top + height, left : left + width]


def _draw_shape(
    rng: np.random.Generator,
    image: np.ndarray,
    mask: np.ndarray,
    left: int,
    top: int,
    *,
    hue: float,
) -> None:
    """Fill ``mask`` in ``image`` with a saturated colour that is shaded, striped or dotted."""
    height, width = mask.shape
    y, x = np.arange(height, dtype=np.float32)[:, None], np.arange(width, dtype=np.float32)
    angle, frequency = rng.uniform(0, 2 * np.pi), rng.uniform(0.5, 0.9)
    offset = (x - width / 2) * float(np.cos(angle)) + (y - height / 2) * float(np.sin(angle))
    shade = 1 + 0.25 * offset / max(height, width)
    texture = rng.integers(3)
    if texture == 1:
        shade += 0.07 * np.sin(frequency * offset)
    elif texture == 2:
        shade += 0.1 * np.sin(frequency * x) * np.sin(frequency * y)
    colour = _convert_hsv_to_rgb(hue, rng.uniform(0.65, 0.95), rng.uniform(0.65, 0.9))
    fill = cv2.merge([cv2.convertScaleAbs(shade, alpha=channel) for channel in colour])
    window = image[top : top + height, left : left + width]
    opacity = mask * np.float32(1 / 255)
    window[:] = cv2.blendLinear(fill, window, opacity, 1 - opacity)


def _generate_background(rng: np.random.Generator, height: int, width: int) -> np.ndarray:
    """Generate a light or dark gradient with low-contrast ellipses, arcs and short lines."""
    brightness = rng.uniform(0.8, 0.92) if rng.random() < 0.7 else rng.uniform(0.18, 0.3)
    base = np.array(_convert_hsv_to_rgb(rng.random(), rng.uniform(0.05, 0.25), brightness))
    gradient = (base + rng.normal(0, 6, (3, 3, 3))).clip(0, 255).astype(np.uint8)
    image = cv2.resize(gradient, (width, height), interpolation=cv2.INTER_LINEAR)

    def sample_points(count: int) -> list[list[int]]:
        return (rng.random((count, 2)) * [width, height]).astype(int).tolist()

    density = height * width // 6000
    for centre in sample_points(density):
        tint = (base + rng.normal(0, 9) + rng.normal(0, 4, 3)).tolist()
        axes = (int(rng.uniform(25, 70)), int(rng.uniform(6, 18)))
        cv2.ellipse(image, centre, axes, rng.uniform(0, 180), 0, 360, tint, -1, cv2.LINE_AA)
    for centre in sample_points(density):
        colour = _convert_hsv_to_rgb(rng.random(), rng.uniform(0.2, 0.6), rng.uniform(0.45, 0.8))
        axes = (int(rng.uniform(10, 45)), int(rng.uniform(0, 25)))
        cv2.ellipse(image, centre, axes, rng.uniform(0, 360), 0, 130, colour, 1, cv2.LINE_AA)
    for x, y in sample_points(2 * density):
        colour = _convert_hsv_to_rgb(rng.random(), rng.uniform(0.4, 0.9), rng.uniform(0.6, 0.9))
        end = (x + int(rng.uniform(-7, 7)), y + int(rng.uniform(-7, 7)))
        cv2.line(image, (x, y), end, colour, 2, cv2.LINE_AA)
    return image


def _convert_hsv_to_rgb(hue: float, saturation: float, value: float) -> list[float]:
    return [255 * channel for channel in colorsys.hsv_to_rgb(hue, saturation, value)]
