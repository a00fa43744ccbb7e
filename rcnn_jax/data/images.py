"""Image decoding, with the same policy for training and detection.

Every image is decoded upright (with its EXIF orientation applied) as 8-bit RGB: greyscale is
replicated, CMYK is converted, transparency is composited over white, and 16-bit values are scaled
by the range in use.
"""

import hashlib
import io
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from rcnn_jax.data.files import ImageError, list_files, read_bytes
from rcnn_jax.data.pixels import convert_to_rgb, decode_jpeg, decode_truncated_jpeg, has_16_bits
from rcnn_jax.errors import InputError

UNSUPPORTED_SUFFIXES = frozenset(
    {".heic", ".heif", ".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".exr", ".psd", ".dcm"}
)
"""Image formats that cannot be decoded. Such files are still listed, so that errors name them."""
IMAGE_SUFFIXES = UNSUPPORTED_SUFFIXES | {
    ".avif", ".bmp", ".gif", ".j2k", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".mpo", ".pgm",
    ".png", ".ppm", ".tif", ".tiff", ".webp",
}  # fmt: skip
"""The lower-case suffixes of the files that ``list_images`` returns."""
VISUALIZATION_SUFFIX = ".detections.jpg"
"""The suffix of images with detections drawn on them, which are never used as input."""
IMAGE_DIRECTORY_NAMES = ("JPEGImages", "images", "Images", "img", "imgs")
MAX_PIXELS = 80_000_000
"""The maximum number of pixels in one image."""
MAX_IMAGE_BYTES = 2**30

_PILLOW_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "AVIF", "GIF", "JPEG2000", "PPM")
_FORMAT_NAMES = "JPEG, PNG, BMP, TIFF, WebP, AVIF, GIF, JPEG 2000 or PPM"


class ExifTransform(NamedTuple):
    """The transform from stored to upright pixels: a transposition followed by flips."""

    transpose: bool = False
    flip_x: bool = False
    flip_y: bool = False


_EXIF_TRANSFORMS = {
    2: ExifTransform(flip_x=True),
    3: ExifTransform(flip_x=True, flip_y=True),
    4: ExifTransform(flip_y=True),
    5: ExifTransform(transpose=True),
    6: ExifTransform(transpose=True, flip_x=True),
    7: ExifTransform(transpose=True, flip_x=True, flip_y=True),
    8: ExifTransform(transpose=True, flip_y=True),
}


class ImageInfo(NamedTuple):
    """An image's upright size, orientation and content hash."""

    height: int
    width: int
    transform: ExifTransform
    digest: str
    defects: tuple[str, ...] = ()  # the kinds of the problems that decoding tolerated

    @property
    def size(self) -> tuple[int, int]:
        """The upright height and width."""
        return self.height, self.width

    @property
    def stored_size(self) -> tuple[int, int]:
        """The height and width before the EXIF orientation is applied."""
        return (self.width, self.height) if self.transform.transpose else self.size


def list_images(folder: str | Path) -> list[Path]:
    """List the image files in the directory ``folder`` recursively, sorted.

    This skips hidden files and directories, visualisations of detections, and any HEIC or raw file
    that has a converted copy with the same stem.
    """
    return select_input_images(list_files(Path(folder), IMAGE_SUFFIXES))


def select_input_images(paths: list[Path]) -> list[Path]:
    """Remove visualisations of detections, and undecodable files that have a converted copy."""
    unsupported = {path for path in paths if path.suffix.lower() in UNSUPPORTED_SUFFIXES}
    stems = {path.with_suffix("") for path in paths if unsupported and path not in unsupported}
    converted = {path for path in unsupported if path.with_suffix("") in stems}
    inputs = (path for path in paths if not path.name.endswith(VISUALIZATION_SUFFIX))
    return [path for path in inputs if not converted or path not in converted]


def read_image(path: str | Path) -> np.ndarray:
    """Read an image of at most ``MAX_PIXELS`` as upright uint8 RGB ``[H, W, 3]``.

    Raises:
        InputError: if the file is missing, truncated, too large or not an image.
    """
    return decode_image(_read_image_bytes(Path(path)), name=str(path))


def decode_image(encoded: bytes, *, name: str) -> np.ndarray:
    """Decode a file's bytes as ``read_image`` does. Error messages use ``name``."""
    with _open_image(encoded, name) as image:
        pixels, _ = _decode_pixels(image, encoded)
        return transform_pixels(pixels, _read_exif_transform(image) or ExifTransform())


def make_pillow_loader(image: Image.Image, *, name: str) -> Callable[[], np.ndarray]:
    """Return a function that gives the pixels of ``image`` as ``read_image`` would from its file.

    The function is thread-safe, and is unaffected if ``image`` is later modified or closed.

    Raises:
        InputError: if ``image`` is closed, too large or undecodable. The message uses ``name``.
    """
    with _convert_decoding_errors(name):
        _check_pixel_count(image)
        if isinstance(image, ImageFile.ImageFile) and image.tile:  # Pillow has not decoded it yet.
            if image.fp is None:
                raise ValueError("its file was closed before it was loaded")
            # Pillow would truncate 16-bit colour, and reject a JPEG that lacks its end marker.
            if image.format in _PILLOW_FORMATS and not image.tell() and not image.decoderconfig:
                position = image.fp.tell()
                image.fp.seek(0)
                encoded = image.fp.read()
                image.fp.seek(position)
                return partial(decode_image, encoded, name=name)
        pixels, transform = convert_to_rgb(image), _read_exif_transform(image)
        return partial(transform_pixels, pixels, transform or ExifTransform())


def make_portable_image(path: Path) -> tuple[str, bytes]:
    """Return the suffix and bytes of a JPEG or PNG that all decoders read as ``read_image`` does.

    The bytes are the file's own, unless it has another format, an EXIF orientation, transparency,
    CMYK or 16 bits. A JPEG is then encoded again, and any other image becomes a PNG.
    """
    encoded = _read_image_bytes(path)
    with _open_image(encoded, str(path)) as image:
        suffix = ".jpg" if image.format in ("JPEG", "MPO") else ".png"
        if (
            image.format in ("JPEG", "MPO", "PNG")
            and image.mode in ("RGB", "L")
            and not (has_16_bits(image) or image.has_transparency_data)
            and _read_exif_transform(image) == ExifTransform()
        ):
            return suffix, encoded
    return suffix, encode_image(decode_image(encoded, name=str(path)), suffix)


def encode_image(pixels: np.ndarray, suffix: str) -> bytes:
    """Encode uint8 RGB ``pixels`` as a ``.png``, or as a ``.jpg`` of quality 95."""
    buffer, image_format = io.BytesIO(), "JPEG" if suffix == ".jpg" else "PNG"
    Image.fromarray(pixels).save(buffer, image_format, quality=95, subsampling=0)
    return buffer.getvalue()


def transform_pixels(pixels: np.ndarray, transform: ExifTransform) -> np.ndarray:
    """Apply ``transform`` to stored uint8 pixels."""
    if transform.transpose:
        pixels = cv2.transpose(pixels)
    if transform.flip_x:
        pixels = cv2.flip(pixels, 1)
    if transform.flip_y:
        pixels = cv2.flip(pixels, 0)
    return pixels


def read_index_image(path: Path) -> np.ndarray:
    """Read the uint8 indices ``[H, W]`` of a palette or greyscale image."""
    with _open_image(read_bytes(path, limit=MAX_IMAGE_BYTES), str(path)) as image:
        if image.mode not in ("P", "L"):
            raise ValueError(
                f"its mode is {image.mode}; save it with a palette or as 8-bit greyscale"
            )
        return np.array(image)


def decode_value_map(encoded: bytes, *, name: str) -> tuple[np.ndarray, bool]:
    """Decode an image whose pixels are identifiers, without scaling or rotating it.

    Returns:
        Unsigned integers ``[H, W]``, one for each grey level, palette index or colour, with 0 for
        black and for transparent colours; and whether the image has a palette.
    """
    with _open_image(encoded, name) as image:
        if len(image.getbands()) == 1:
            values = np.asarray(image)
            return values.astype(np.uint8) if image.mode == "1" else values, image.mode == "P"
        if has_16_bits(image):
            raise ValueError("it has 16-bit colours; save it as greyscale")
        colours = np.asarray(image.convert("RGBA")).view("<u4")[..., 0]
        return (colours & 0xFFFFFF) * (colours > 0xFFFFFF), False


def inspect_file(path: Path, *, decode: bool = True) -> ImageInfo:
    """Read a file and call ``inspect_image`` on its bytes."""
    return inspect_image(_read_image_bytes(path), name=str(path), decode=decode)


def inspect_image(encoded: bytes, *, name: str, decode: bool = True) -> ImageInfo:
    """Read the header and, with ``decode``, all pixels, to detect corruption before training."""
    digest = hashlib.sha256(encoded)
    with _open_image(encoded, name) as image:
        if has_16_bits(image):  # The scaling rule determines the pixels, so it is in the key.
            digest.update(b"scaled by the range in use")
        is_truncated = decode and _decode_pixels(image, encoded)[1]
        transform = _read_exif_transform(image)
        width, height = image.size[::-1] if transform and transform.transpose else image.size
    defects = ("image_truncated",) * is_truncated + ("exif_damaged",) * (transform is None)
    return ImageInfo(height, width, transform or ExifTransform(), digest.hexdigest(), defects)


def _read_image_bytes(path: Path) -> bytes:
    if path.suffix.lower() in UNSUPPORTED_SUFFIXES and path.is_file():
        raise ImageError(
            f"{path}: {path.suffix} files are not supported; convert it to JPEG or PNG"
        )
    try:
        return read_bytes(path, limit=MAX_IMAGE_BYTES)
    except InputError as error:
        raise ImageError(str(error)) from error


@contextmanager
def _open_image(encoded: bytes, name: str) -> Iterator[Image.Image]:
    file = io.BytesIO(encoded)
    with _convert_decoding_errors(name), Image.open(file, formats=_PILLOW_FORMATS) as image:
        _check_pixel_count(image)
        yield image


def _check_pixel_count(image: Image.Image) -> None:
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError


@contextmanager
def _convert_decoding_errors(name: str) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError:
        raise ImageError(f"{name}: exceeds the limit of {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise ImageError(f"{name}: not a {_FORMAT_NAMES} image") from None
    except (
        OSError, EOFError, RuntimeError, SyntaxError, ValueError, struct.error, cv2.error
    ) as error:  # fmt: skip
        raise ImageError(f"{name}: cannot be decoded: {error}") from error


def _read_exif_transform(image: Image.Image) -> ExifTransform | None:
    """Return the EXIF orientation's transform, or None if the EXIF data is corrupt."""
    if image.format == "TIFF":  # Decoders and viewers apply its orientation when loading.
        return ExifTransform()
    try:
        return _EXIF_TRANSFORMS.get(
            image.getexif().get(ExifTags.Base.Orientation, 1), ExifTransform()
        )
    except (SyntaxError, TypeError, ValueError, struct.error):
        return None


def _decode_pixels(image: Image.Image, encoded: bytes) -> tuple[np.ndarray, bool]:
    """Return the stored pixels, and whether the file lacks its last bytes."""
    if image.format not in ("JPEG", "MPO") or image.mode == "CMYK":
        return convert_to_rgb(image, encoded), False
    if (pixels := decode_jpeg(encoded)) is not None:
        return pixels, False
    return decode_truncated_jpeg(encoded), True
