import numpy as np
import pytest

from rcnn_jax.data import DataError, open_classification_set
from rcnn_jax.errors import InputError
from tests.data.writers import encode_image, make_noise_image, write_file


def write_class_directories(directory):
    for seed, name in enumerate(["train/a.png", "Boat/deep/b.PNG", "Boat/c.png"]):
        write_file(directory / name, encode_image(make_noise_image(6, 8, seed), "PNG"))


def test_subdirectories_are_classes(tmp_path):
    write_class_directories(tmp_path)
    images = open_classification_set(tmp_path)
    assert (images.classes, images.size) == (("Boat", "train"), 3)
    assert [images.load(index)[1] for index in range(3)] == [0, 0, 1]
    np.testing.assert_array_equal(images.load(2)[0], make_noise_image(6, 8, 0))


def test_digest_depends_on_pixels_and_labels_but_not_location(tmp_path):
    directories = [tmp_path / name for name in ("original", "copy", "redrawn", "relabelled")]
    for directory in directories:
        write_class_directories(directory)
    write_file(directories[2] / "train/a.png", encode_image(make_noise_image(6, 8, 9), "PNG"))
    (directories[3] / "Boat/c.png").rename(directories[3] / "train/c.png")
    original, copy, redrawn, relabelled = (
        open_classification_set(path).digest for path in directories
    )
    assert original == copy and len({original, redrawn, relabelled}) == 3


@pytest.mark.parametrize(
    ("name", "error_type"), [("Boat/empty.jpg", DataError), ("unlabelled.jpg", InputError)]
)
def test_unusable_file_error_names_file(tmp_path, name, error_type):
    write_class_directories(tmp_path)
    write_file(
        tmp_path / name, b"" if error_type is DataError else encode_image(make_noise_image(6, 8))
    )
    with pytest.raises(error_type, match=name):
        open_classification_set(tmp_path)


def test_directory_without_classes_or_with_splits_is_rejected(tmp_path):
    with pytest.raises(InputError, match=str(tmp_path)):
        open_classification_set(tmp_path)
    write_class_directories(tmp_path / "train")
    write_class_directories(tmp_path / "val")
    with pytest.raises(InputError, match=str(tmp_path / "train")):
        open_classification_set(tmp_path)
