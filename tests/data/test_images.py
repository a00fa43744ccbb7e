import io

import numpy as np
import pytest
from PIL import Image, ImageOps

from rcnn_jax.data import list_images, read_image
from rcnn_jax.errors import InputError
from tests.data.writers import encode_image, make_noise_image, write_file


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_once(tmp_path, format, orientation):
    path = write_file(
        tmp_path / "image", encode_image(make_noise_image(12, 20), format, orientation)
    )
    with Image.open(io.BytesIO(path.read_bytes())) as image:
        expected = ImageOps.exif_transpose(image)
    pixels = read_image(path)
    assert pixels.shape == ((20, 12, 3) if orientation > 4 else (12, 20, 3))
    np.testing.assert_array_equal(pixels, expected)


@pytest.mark.parametrize(
    ("name", "mode", "stored", "expected"),
    [
        ("grey.jpg", "L", 90, (90, 90, 90)),
        ("grey.png", "L", 90, (90, 90, 90)),
        ("cmyk.jpg", "CMYK", (0, 255, 255, 0), (255, 0, 0)),
        ("cmyk.tif", "CMYK", (255, 0, 255, 0), (0, 255, 0)),
        ("opaque.png", "RGBA", (10, 20, 30, 255), (10, 20, 30)),
        ("transparent.png", "RGBA", (10, 20, 30, 0), (255, 255, 255)),
        ("translucent.png", "LA", (0, 51), (204, 204, 204)),
        ("uint16.png", "I;16", 0x80FF, (128, 128, 128)),
        ("uint16.tif", "I;16", 0x4000, (64, 64, 64)),
        ("palette.png", "P", (200, 100, 0), (200, 100, 0)),
        ("bits.bmp", "1", 1, (255, 255, 255)),
    ],
)
def test_every_mode_becomes_8_bit_rgb(tmp_path, name, mode, stored, expected):
    Image.new(mode, (5, 4), stored).save(tmp_path / name)
    pixels = read_image(tmp_path / name)
    np.testing.assert_array_equal(pixels, np.full((4, 5, 3), expected, np.uint8), strict=True)
    assert pixels.flags.writeable and pixels.flags.c_contiguous


@pytest.mark.parametrize("shape", [(1, 1), (100, 1000), (3000, 4000)])
def test_extreme_shapes_are_read(tmp_path, shape):
    path = write_file(tmp_path / "a.jpg", encode_image(np.zeros((*shape, 3), np.uint8)))
    assert read_image(path).shape == (*shape, 3)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "BMP", "TIFF", "WEBP"])
def test_truncated_file_error_names_file(tmp_path, format):
    content = encode_image(make_noise_image(40, 60), format)
    for length in [0, *np.random.default_rng(0).integers(1, len(content) - 40, 20)]:
        with pytest.raises(InputError, match=r"truncated\.img"):
            read_image(write_file(tmp_path / "truncated.img", content[:length]))


def test_invalid_image_error_names_file(tmp_path):
    with pytest.raises(InputError, match=r"page\.jpg: "):
        read_image(write_file(tmp_path / "page.jpg", "<html>404</html>"))
    with pytest.raises(InputError, match=r"absent\.jpg: "):
        read_image(tmp_path / "absent.jpg")
    Image.new("F", (2, 2)).save(tmp_path / "float.tif")
    with pytest.raises(InputError, match=r"float\.tif.*32-bit"):
        read_image(tmp_path / "float.tif")


@pytest.mark.parametrize("side", [9_000, 20_000])
def test_pixel_limit_is_checked_before_decoding(tmp_path, side):
    header = bytearray(encode_image(make_noise_image(1, 1), "BMP"))
    header[18:26] = side.to_bytes(4, "little") * 2
    with pytest.raises(InputError, match=r"huge\.bmp: .*80,000,000"):
        read_image(write_file(tmp_path / "huge.bmp", header))


def test_listing_is_recursive_sorted_and_skips_hidden_files(tmp_path):
    root = tmp_path / ".cache" / "photos"
    for name in ("b.JPG", "a/z.png", "._b.JPG", ".DS_Store", ".trash/c.jpg", "notes.txt"):
        write_file(root / name, b"")
    (root / "linked").symlink_to(write_file(tmp_path / "elsewhere" / "d.jpeg", b"").parent)
    (root / "a" / "loop").symlink_to(root)
    assert list_images(root) == [root / "a/z.png", root / "b.JPG", root / "linked/d.jpeg"]
    with pytest.raises(InputError, match="absent: "):
        list_images(root / "absent")
