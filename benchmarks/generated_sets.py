"""Writes data sets that each isolate one difficulty: ``python -m benchmarks.generated_sets OUT``.

Each is a YOLO directory with the splits ``train``, ``val`` and ``test``.
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import tyro

IMAGE_SHAPE = (480, 640)
SPRITE_SIDE = 256
SPLIT_SIZES = {"train": 240, "val": 60, "test": 100}
MAX_COVERED_FRACTION = 0.15
RANKS = ("9", "10", "J", "Q", "K", "A")


class GeneratedSet(NamedTuple):
    """The parameters of a data set of sprites that are pasted onto cluttered backgrounds."""

    classes: tuple[str, ...]
    draw_sprite: Callable[[np.random.Generator, int], np.ndarray]  # the label's RGBA sprite
    side_range: tuple[int, int]  # of a pasted sprite, in pixels
    max_objects: int
    max_angle: float  # in degrees


def draw_card(rng: np.random.Generator, label: int) -> np.ndarray:
    """Draw a playing card whose class shows only in the rank printed in two of its corners."""
    sprite = np.zeros((SPRITE_SIDE, SPRITE_SIDE, 4), np.uint8)
    ink = (190, 20, 30, 255) if rng.random() < 0.5 else (20, 20, 20, 255)
    cv2.rectangle(sprite, (36, 0), (219, 255), (245, 243, 235, 255), -1)
    cv2.putText(sprite, RANKS[label], (42, 32), cv2.FONT_HERSHEY_DUPLEX, 1.0, ink, 2, cv2.LINE_AA)
    for _ in range(4):
        centre = int(rng.integers(95, 165)), int(rng.integers(40, 128))
        cv2.circle(sprite, centre, int(rng.integers(8, 18)), ink, -1, cv2.LINE_AA)
    sprite[128:] = sprite[127::-1, ::-1]
    return sprite


def draw_arrow(rng: np.random.Generator, label: int) -> np.ndarray:
    """Draw a round sign with an arrow that points left, right or up."""
    sprite = np.zeros((SPRITE_SIDE, SPRITE_SIDE, 4), np.uint8)
    cv2.circle(sprite, (128, 128), 126, (*rng.integers(0, 160, 3).tolist(), 255), -1, cv2.LINE_AA)
    head, shaft = int(rng.integers(55, 75)), int(rng.integers(15, 28))
    half = np.array([[-95, 0], [-20, head], [-20, shaft], [90, shaft]])
    polygon = np.vstack([half, half[:0:-1] * [1, -1]]) + 128
    cv2.fillPoly(sprite, [polygon], (250, 250, 250, 255), cv2.LINE_AA)
    return np.ascontiguousarray([sprite, sprite[:, ::-1], sprite.swapaxes(0, 1)][label])


def draw_polygon(rng: np.random.Generator, label: int) -> np.ndarray:
    """Draw a triangle, a square or a disc in a random colour."""
    sprite = np.zeros((SPRITE_SIDE, SPRITE_SIDE, 4), np.uint8)
    angles = np.linspace(0, 2 * np.pi, (3, 4, 48)[label], endpoint=False)
    polygon = (128 + 126 * np.column_stack([np.cos(angles), np.sin(angles)])).astype(np.int32)
    colour = rng.permutation([240, 20, int(rng.integers(256))]).tolist()
    cv2.fillPoly(sprite, [polygon], (*colour, 255), cv2.LINE_AA)
    return sprite


GENERATED_SETS = {
    "cards": GeneratedSet(RANKS, draw_card, (130, 260), 4, 40),
    "arrows": GeneratedSet(("left", "right", "up"), draw_arrow, (50, 160), 4, 15),
    "small": GeneratedSet(("triangle", "square", "disc"), draw_polygon, (16, 40), 12, 180),
}


def generate_background(rng: np.random.Generator) -> np.ndarray:
    """Generate coloured noise at several scales, crossed by thin lines."""
    image: np.ndarray = np.full((*IMAGE_SHAPE, 3), rng.uniform(70, 170, 3), np.float32)
    for side in (3, 10, 40, 160):
        noise = rng.normal(0, 16, (side, side, 1)) + rng.normal(0, 6, (side, side, 3))
        image += cv2.resize(noise, IMAGE_SHAPE[::-1], interpolation=cv2.INTER_CUBIC)
    for start, end in rng.integers(0, max(IMAGE_SHAPE), (20, 2, 2)).tolist():
        cv2.line(image, start, end, rng.uniform(0, 255, 3).tolist(), 2)
    return image


def generate_image(rng: np.random.Generator, spec: GeneratedSet) -> tuple[np.ndarray, list[str]]:
    """Return an RGB image, and the lines of its YOLO label file."""
    image: np.ndarray = generate_background(rng)
    lines = []
    is_covered, size = np.zeros(IMAGE_SHAPE, bool), np.array(IMAGE_SHAPE[::-1])
    for _ in range(rng.integers(1, spec.max_objects, endpoint=True)):
        label, side = int(rng.integers(len(spec.classes))), int(rng.integers(*spec.side_range))
        full_sprite = spec.draw_sprite(rng, label).astype(np.float32)
        sprite = cv2.resize(full_sprite, (side, side), interpolation=cv2.INTER_AREA)
        angle = rng.uniform(-spec.max_angle, spec.max_angle)
        transform = cv2.getRotationMatrix2D((side / 2, side / 2), angle, 1)
        transform[:, 2] += rng.uniform(0.1 * side, size - 1.1 * side)
        layer = cv2.warpAffine(sprite, transform, IMAGE_SHAPE[::-1])
        is_object = layer[..., 3] > 127
        if is_covered[is_object].mean() <= MAX_COVERED_FRACTION:
            is_covered |= is_object
            image = layer[..., :3] * rng.uniform(0.75, 1) + image * (1 - layer[..., 3:] / 255)
            x, y, width, height = cv2.boundingRect(is_object.view(np.uint8))
            box = np.array([x + width / 2, y + height / 2, width, height]) / np.tile(size, 2)
            lines.append(" ".join([str(label), *(f"{value:.6f}" for value in box)]))
    return (image + rng.normal(0, 3, image.shape)).clip(0, 255).astype(np.uint8), lines


def write_generated_sets(output_directory: Path, /) -> None:
    """Write every generated data set.

    Args:
        output_directory: The parent of the data sets' directories.
    """
    for set_index, (name, spec) in enumerate(GENERATED_SETS.items()):
        root = output_directory / name
        for split_index, (split, image_count) in enumerate(SPLIT_SIZES.items()):
            for kind in ("images", "labels"):
                (root / kind / split).mkdir(parents=True, exist_ok=True)
            for index in range(image_count):
                rng = np.random.default_rng([set_index, split_index, index])
                image, lines = generate_image(rng, spec)
                cv2.imwrite(str(root / "images" / split / f"{split}{index}.jpg"), image[..., ::-1])
                (root / "labels" / split / f"{split}{index}.txt").write_text("\n".join(lines))
        entries = [f"{split}: images/{split}" for split in SPLIT_SIZES]
        (root / "data.yaml").write_text("\n".join([*entries, f"names: {list(spec.classes)}\n"]))


if __name__ == "__main__":
    tyro.cli(write_generated_sets)
