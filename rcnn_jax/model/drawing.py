"""Draws detections on their image."""

import colorsys
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache

import chex
import cv2
import numpy as np
from PIL import ImageFont

from rcnn_jax.data.files import normalize_unicode
from rcnn_jax.data.rle import RLE, crop_mask
from rcnn_jax.evaluation import encode_masks
from rcnn_jax.structs import Array, Detections

type Colour = tuple[int, ...]

_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2
_COLOUR_VARIANTS = (0, 0.6, 1), (0.12, 0.55, 1), (-0.12, 0.55, 1), (0, 0.12, 1), (0, 0.25, 0.7)
"""The hue offset, saturation and value of each variant of a class's colour."""
_DISTINCT_COLOUR_DISTANCE = 90  # Euclidean, in RGB
_MASK_OPACITY = 0.45
_BLACK = (0, 0, 0)
_MIN_FONT_SIZE_PIXELS = 11
_FONT_WEIGHT = 500
_MAX_CAPTION_COVERAGE = 1 / 4  # no caption is added once captions cover this much of the image
_SMALL_BOX, _CAPTION = 1, 2  # occupancy values, which are the cost of covering a pixel
_SYSTEM_FONTS = (
    *("DejaVuSans.ttf", "NotoSansCJK-Regular.ttc"),  # Linux
    "Arial Unicode.ttf",  # macOS
    *("arial.ttf", "msyh.ttc", "malgun.ttf"),  # Windows
)


def draw_detections(image: Array, detections: Detections, classes: Sequence[str]) -> np.ndarray:
    """Draw each valid detection's box, caption and mask on a copy of ``image``.

    Each class has its own colour, which varies to differ from the detections that it touches.
    Higher-scoring detections are drawn on top. A mask is a translucent overlay with a white border.
    A caption has its box's colour, and lies at one of its corners. Line width and font size scale
    with the image and the boxes. In a crowded image, captions that do not fit are omitted.

    OpenCV's built-in font covers Latin, Cyrillic, Hebrew and Arabic. Other scripts need one of a
    few common system fonts; without one, the caption shows the label's index, such as ``#3``.

    Args:
        image: RGB ``[H, W, 3]`` with values in [0, 255].
        detections: The detections of that image, in its pixel coordinates.
        classes: The class names, indexed by label.

    Returns:
        The annotated uint8 image ``[H, W, 3]``.
    """
    chex.assert_shape(image, (None, None, 3))
    pixels = np.clip(np.asarray(image), 0, 255).astype(np.uint8, order="C")
    height, width, _ = pixels.shape
    detections = encode_masks(detections, (height, width))
    if not len(detections.valid):
        return pixels
    image_size = np.array([width, height])
    starts = np.clip(np.round(detections.boxes[:, :2]), 0, image_size - 1)
    stops = np.clip(np.round(detections.boxes[:, 2:]), starts + 1, image_size)
    boxes, labels = np.hstack([starts, stops]).astype(int), np.asarray(detections.labels)

    areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
    image_side, median_box_side = math.sqrt(height * width), np.median(np.sqrt(areas))
    font_size = round(np.clip(median_box_side / 5, image_side / 160, image_side / 36))
    font_size = max(_MIN_FONT_SIZE_PIXELS, font_size)
    line_width = max(1, round(np.clip(median_box_side / 30, image_side / 1000, image_side / 220)))
    border_width = math.ceil(line_width / 3)
    colours = _assign_colours(boxes, labels, margin=2 * line_width)
    if detections.masks is not None:
        # Largest first, so that a large mask does not hide the masks inside it.
        order = np.argsort(areas, kind="stable")[::-1]
        masks = detections.masks[order].tolist()
        pixels = overlay_masks(pixels, masks, [colours[row] for row in order], border_width)
    for box, colour in zip(boxes[::-1].tolist(), colours[::-1], strict=True):
        # The black border keeps a light line visible on a light background.
        _draw_outline(pixels, box, _BLACK, line_width + border_width)
        _draw_outline(pixels, box, colour, line_width)
    # Captions are drawn last, so that no outline crosses one.
    _draw_captions(pixels, detections._replace(boxes=boxes), classes, colours, font_size)
    return pixels


def _draw_outline(pixels: np.ndarray, box: list[int], colour: Colour, width: int) -> None:
    """Draw the outline inside ``box``, so that it is also visible at the image's border."""
    x1, y1, x2, y2 = box
    window = pixels[y1:y2, x1:x2]
    window[:width] = window[-width:] = window[:, :width] = window[:, -width:] = colour


def _draw_captions(
    pixels: np.ndarray,
    detections: Detections,
    classes: Sequence[str],
    colours: Sequence[Colour],
    font_size: int,
) -> None:
    """Draw each caption at a corner of its box where it covers no other caption or small box.

    Among such corners it takes the one that overlaps the fewest other boxes, so that it is not
    mistaken for their caption.
    The top detection of each class is captioned first and may cover a small box, because those
    captions serve as the legend for the colours.
    """
    occupancy = np.zeros(pixels.shape[:2], np.uint8)
    remaining_budget = _MAX_CAPTION_COVERAGE * pixels.size
    box_counts = np.zeros(pixels.shape[:2], np.int32)  # the number of boxes over each pixel
    for x1, y1, x2, y2 in detections.boxes.tolist():
        box_counts[y1:y2, x1:x2] += 1
        if max(x2 - x1, y2 - y1) <= 3 * font_size:
            occupancy[y1:y2, x1:x2] = _SMALL_BOX
    labels, top_rows = np.unique(detections.labels, return_index=True)
    names_and_fonts = {label: _select_font(classes[label], label) for label in labels.tolist()}
    faces = {font: cv2.FontFace(font) for font in {font for _, font in names_and_fonts.values()}}
    for row in [*np.sort(top_rows), *np.delete(np.arange(len(detections.valid)), top_rows)]:
        label = int(detections.labels[row])
        name, font = names_and_fonts[label]
        text = f"{name} {float(detections.scores[row]):.2f}"
        caption = _render_text(text, faces[font], font_size, colours[row])
        caption = caption[: len(pixels), : pixels.shape[1]]
        x1, y1, x2, y2 = box = detections.boxes[row].tolist()
        windows = _list_caption_windows(box, caption.shape, pixels.shape)
        box_counts[y1:y2, x1:x2] -= 1
        window = min(windows, key=lambda area: (occupancy[area].max(), box_counts[area].sum()))
        box_counts[y1:y2, x1:x2] += 1
        cost_limit = _CAPTION if row in top_rows else _SMALL_BOX
        if remaining_budget > 0 and occupancy[window].max() < cost_limit:
            pixels[window], occupancy[window] = caption, _CAPTION
            remaining_budget -= caption.size


def _list_caption_windows(
    box: list[int], caption_shape: tuple[int, ...], image_shape: tuple[int, ...]
) -> Iterator[tuple[slice, slice]]:
    """Yield candidate windows within the image: above ``box``, inside it if tall, and below it."""
    (x1, y1, x2, y2), (height, width, _) = box, caption_shape
    inner_tops = [y1, y2 - height] if y2 - y1 >= 3 * height else []
    tops = [y for y in (y1 - height, *inner_tops, y2) if 0 <= y <= image_shape[0] - height]
    for y in tops or [0]:
        for x in (x1, max(x1, x2 - width)):
            x = min(x, image_shape[1] - width)
            yield np.s_[y : y + height, x : x + width]


def _render_text(text: str, face: cv2.FontFace, font_size: int, background: Colour) -> np.ndarray:
    """Render black ``text`` on the ``background`` colour, as an image that just fits it."""
    margin = math.ceil(font_size / 6)
    width = cv2.getTextSize((0, 0), text, (0, 0), face, font_size, _FONT_WEIGHT)[2]
    pixels = np.full((font_size + 2 * margin, width + 2 * margin, 3), background, np.uint8)
    cv2.putText(pixels, text, (margin, font_size), _BLACK, face, font_size, _FONT_WEIGHT)
    return pixels


@cache
def _select_font(class_name: str, label: int) -> tuple[str, str]:
    """Return the name to display and a font with all its glyphs, falling back to ``#label``."""
    class_name = " ".join(normalize_unicode(class_name).split())
    for font in _list_fonts():
        face = cv2.FontFace(font)
        # OpenCV renders a missing glyph as a question mark.
        missing_glyph, *glyphs = (
            _render_text(character, face, 24, (255,) * 3)
            for character in "?" + class_name.replace("?", "")
        )
        if not any(np.array_equal(glyph, missing_glyph) for glyph in glyphs):
            return class_name, font
    return f"#{label}", "sans"


def _list_fonts() -> Iterator[str]:
    """Yield OpenCV's built-in font, then the paths of the installed ``_SYSTEM_FONTS``."""
    yield "sans"
    for name in _SYSTEM_FONTS:
        with suppress(OSError):
            yield str(ImageFont.truetype(name).path)


def overlay_masks(
    pixels: np.ndarray, masks: Sequence[RLE], colours: Sequence[Colour], border_width: int
) -> np.ndarray:
    """Blend each mask into a copy of ``pixels``. A later mask replaces an earlier one's pixels."""
    output = pixels.copy()
    kernel = np.ones((2 * border_width + 1,) * 2, np.uint8)
    for mask, colour in zip(masks, colours, strict=True):
        top, left, patch = crop_mask(mask)
        window = np.s_[top : top + patch.shape[0], left : left + patch.shape[1]]
        interior = cv2.erode(patch.astype(np.uint8), kernel, borderValue=(0,)) > 0
        overlay = _MASK_OPACITY * np.array(colour)
        output[window][patch] = 255
        output[window][interior] = (1 - _MASK_OPACITY) * pixels[window][interior] + overlay
    return output


def _assign_colours(boxes: np.ndarray, labels: np.ndarray, margin: int) -> list[Colour]:
    """Give each box the first variant of its class's colour that differs from its neighbours'.

    A neighbour is an earlier box within ``margin`` pixels. If no variant differs from all of them,
    the most distant one is taken.
    """
    colours = np.zeros((len(boxes), 3), int)
    for row, (box, label) in enumerate(zip(boxes, labels.tolist(), strict=True)):
        gaps = np.maximum(boxes[:row, :2] - box[2:], box[:2] - boxes[:row, 2:])
        neighbour_colours = colours[:row][(gaps <= margin).all(axis=1)]
        variants = np.array([_get_colour(label, index) for index in range(len(_COLOUR_VARIANTS))])
        distances = np.linalg.norm(variants[:, None] - neighbour_colours, axis=2)
        colours[row] = variants[distances.min(axis=1, initial=_DISTINCT_COLOUR_DISTANCE).argmax()]
    return [*map(tuple, colours.tolist())]


def _get_colour(label: int, variant: int) -> Colour:
    """Return an RGB colour that is light enough for black text.

    Hues advance by the golden ratio, which keeps them well separated for any number of classes.
    """
    hue_offset, saturation, value = _COLOUR_VARIANTS[variant]
    channels = colorsys.hsv_to_rgb((label * _GOLDEN_RATIO + hue_offset) % 1, saturation, value)
    return tuple(round(255 * channel) for channel in channels)
