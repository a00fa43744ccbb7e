"""Conversion of an opened image or array to uint8 RGB ``[H, W, 3]``, in stored orientation."""

import io

import cv2
import numpy as np
from PIL import Image

MAX_MISSING_JPEG_FRACTION = 0.01
"""The fraction of pixels that a truncated JPEG may lack. It may always lack its last block."""
MIN_CONTRAST_LEVELS = 64
"""16-bit values that would span fewer 8-bit levels are stretched over all 256."""
MAX_OUTLIER_FRACTION = 0.001
MIN_OUTLIER_RATIO = 8
"""Rare values that are this many times above all others are hot pixels, which scaling ignores."""

_JPEG_BLOCK_PIXELS = 16 * 16
_END_OF_IMAGE = b"\xff\xd9"


def decode_jpeg(encoded: bytes) -> np.ndarray | None:
    """Decode with OpenCV, which avoids Pillow's copies under the GIL. Return None on failure."""
    flags = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION
    return cv2.imdecode(np.frombuffer(encoded, np.uint8), flags)


def decode_truncated_jpeg(encoded: bytes) -> np.ndarray:
    """Decode a JPEG without its end marker, unless more than a few pixels are missing too.

    The missing pixels are those that depend on the filler that replaces the missing bytes.
    """
    body = encoded.removesuffix(b"\xff")
    fillers = b"", b"\x55\xaa\x33" * (1 + len(body) // 30)
    files = (io.BytesIO(body + filler + _END_OF_IMAGE) for filler in fillers)
    first, second = (np.array(Image.open(file, formats=["JPEG"]).convert("RGB")) for file in files)
    is_missing = (first != second).any(axis=2)
    if is_missing.sum() > max(MAX_MISSING_JPEG_FRACTION * is_missing.size, _JPEG_BLOCK_PIXELS):
        raise OSError(f"the JPEG data is truncated: {is_missing.mean():.0%} of it is missing")
    return first


def has_16_bits(image: Image.Image) -> bool:
    """Return whether an image that is not yet loaded stores 16-bit or 32-bit integers."""
    return image.mode.startswith("I") or _has_16_bit_colour(image)


def convert_to_rgb(image: Image.Image, encoded: bytes | None = None) -> np.ndarray:
    """Convert ``image`` from any mode to 8-bit RGB. 16-bit colour needs its ``encoded`` file."""
    if image.mode == "F":
        raise ValueError("32-bit pixels have no fixed range; save the image with 8 or 16 bits")
    if image.mode.startswith("I"):
        image = Image.fromarray(scale_to_8_bits(np.asarray(image)))
    elif encoded and _has_16_bit_colour(image):
        image = Image.fromarray(_decode_16_bit_colour(encoded))
    elif image.mode == "La":  # Pillow converts premultiplied greyscale only to LA.
        image = image.convert("LA")
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return np.array(image.convert("RGB"))


def convert_array_to_rgb(array: np.ndarray) -> np.ndarray:
    """Convert a uint8 or uint16 greyscale, RGB or RGBA array as its PNG would be, copying it."""
    pixels = array[..., None] if array.ndim == 2 else array
    has_image_shape = pixels.ndim == 3 and pixels.shape[2] in (1, 3, 4) and pixels.size
    if pixels.dtype.name not in ("uint8", "uint16") or not has_image_shape:
        raise ValueError(
            "an image must be uint8 or uint16, of shape [H, W], [H, W, 3] or [H, W, 4]; "
            f"got {array.dtype} {array.shape}"
        )
    if pixels.dtype != np.uint8:
        pixels = _scale_channels_to_8_bits(pixels)
    if pixels.shape[2] == 4:
        return convert_to_rgb(Image.fromarray(pixels))
    return pixels.copy() if pixels.shape[2] == 3 else pixels.repeat(3, axis=2)


def scale_to_8_bits(values: np.ndarray) -> np.ndarray:
    """Keep the upper 8 bits of the even bit depth that fits ``values``, or stretch their range."""
    low, high = int(values.min()), int(values.max())
    if low < -(2**15) or high >= 2**16:
        raise ValueError("32-bit pixels have no fixed range; save the image with 8 or 16 bits")
    if outlier_count := int(values.size * MAX_OUTLIER_FRACTION):
        rank = values.size - 1 - outlier_count
        inlier_high = int(np.partition(values, rank, axis=None)[rank])
        if max(low, 0) < inlier_high <= high // MIN_OUTLIER_RATIO:
            values, high = np.minimum(values, inlier_high), inlier_high
    shift = max(high.bit_length() + high.bit_length() % 2 - 8, 0)
    if low < 0 or (shift and 0 < high - low < MIN_CONTRAST_LEVELS << shift):
        return ((values.astype(np.int32) - low) * 255 // max(high - low, 1)).astype(np.uint8)
    return (values >> shift).astype(np.uint8)


def _has_16_bit_colour(image: Image.Image) -> bool:
    """Detect the images of which Pillow would keep the upper 8 bits, regardless of range."""
    is_colour = image.format in ("PNG", "TIFF") and image.mode in ("RGB", "RGBA")
    return is_colour and any(";16" in str(tile.args) for tile in getattr(image, "tile", ()))


def _decode_16_bit_colour(encoded: bytes) -> np.ndarray:
    """Return uint8 RGB or RGBA."""
    bgra = cv2.imdecode(np.frombuffer(encoded, np.uint8), cv2.IMREAD_UNCHANGED)
    if bgra is None or bgra.ndim != 3:
        raise OSError("the 16-bit data is truncated or corrupt")
    return _scale_channels_to_8_bits(np.dstack([bgra[..., 2::-1], bgra[..., 3:]]))


def _scale_channels_to_8_bits(pixels: np.ndarray) -> np.ndarray:
    """Scale 16-bit colour channels by their range in use, and any alpha by its full range."""
    return np.dstack([scale_to_8_bits(pixels[..., :3]), (pixels[..., 3:] // 256).astype(np.uint8)])
