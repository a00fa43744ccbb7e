import numpy as np
import pytest
import scipy.io

from rcnn_jax.errors import InputError
from rcnn_jax.proposals import read_proposals

# Columns 10 to 39 and rows 20 to 69, counting from zero.
BOX = [10, 20, 40, 70]
BOX_BY_LAYOUT = {
    "xyxy": BOX,
    "xyxy1": [11, 21, 40, 70],
    "yxyx1": [21, 11, 70, 40],
    "xywh": [10, 20, 30, 50],
    "xywh1": [11, 21, 30, 50],
}


def make_cell_array(values):
    array = np.empty(len(values), object)
    for index, value in enumerate(values):
        array[index] = value
    return array


def write_mat(directory, boxes, images):
    path = directory / "boxes.mat"
    scipy.io.savemat(
        path, {"boxes": make_cell_array(boxes)[None], "images": make_cell_array(images)[:, None]}
    )
    return path


def write_npz(directory, **tables):
    np.savez(directory / "boxes.npz", **tables)
    return directory / "boxes.npz"


def test_mat_file_defaults_to_yxyx1_and_follows_order_of_ids(tmp_path):
    tables = [
        np.uint16([BOX_BY_LAYOUT["yxyx1"]]),
        np.zeros((0, 0)),
        np.float64([[1, 1, 375, 500]] * 2),
    ]
    path = write_mat(tmp_path, tables, ["000005", "000007", "000009"])
    full_image, empty, single = read_proposals(path, ["000009", "000007", "000005"])
    assert full_image.tolist() == [[0, 0, 500, 375]] * 2
    assert empty.shape == (0, 4)
    assert single.tolist() == [BOX]
    assert full_image.dtype == empty.dtype == single.dtype == np.float32


@pytest.mark.parametrize("layout", BOX_BY_LAYOUT)
def test_every_layout_is_read_from_both_formats(tmp_path, layout):
    table = np.array([BOX_BY_LAYOUT[layout]])
    for path in (write_npz(tmp_path, a=table), write_mat(tmp_path, [table], ["a"])):
        assert read_proposals(path, ["a"], layout=layout)[0].tolist() == [BOX]


def test_boxes_are_sorted_by_score_and_zero_area_boxes_dropped(tmp_path):
    table = [[0, 0, 1, 1, -2], [0, 0, 2, 2, 5], [4, 0, 4, 9, 9], [0, 0, 3, 3, 5]]
    (boxes,) = read_proposals(str(write_npz(tmp_path, a=table)), ["a"])
    assert boxes.tolist() == [[0, 0, 2, 2], [0, 0, 3, 3], [0, 0, 1, 1]]


@pytest.mark.parametrize(
    ("table", "named_value"),
    [
        (np.ones((2, 3)), r"image 'a'.*\[2, 3\]"),
        (np.ones(4), r"image 'a'.*\[4\]"),
        ([["a", "b", "c", "d"]], "image 'a'.*U1"),
        ([[0, 0, np.nan, 1]], "image 'a'"),
        ([[0, 0, 1, 1, np.inf]], "image 'a'"),
        ([[50, 50, 10, 10]], "image 'a'.*xyxy"),
        (np.array([BOX], object), ""),
    ],
)
def test_invalid_array_raises_error_naming_file(tmp_path, table, named_value):
    with pytest.raises(InputError, match=f"boxes.npz.*{named_value}"):
        read_proposals(write_npz(tmp_path, a=table), ["a"])


@pytest.mark.parametrize(
    ("images", "named_value"),
    [
        (["a"], "'boxes'.*'images'"),
        (["a", "a"], "'images'"),
        ([5, 7], "'images'"),
        (["b", "c"], "'a'"),
    ],
)
def test_invalid_image_list_raises_error_naming_file(tmp_path, images, named_value):
    with pytest.raises(InputError, match=f"boxes.mat.*{named_value}"):
        read_proposals(write_mat(tmp_path, [np.ones((1, 4))] * 2, images), ["a"])


def test_matrix_instead_of_cell_array_raises_input_error(tmp_path):
    scipy.io.savemat(tmp_path / "one.mat", {"boxes": np.ones((3, 4))})
    with pytest.raises(InputError, match=r"one\.mat.*'boxes'"):
        read_proposals(tmp_path / "one.mat", ["a"])


def test_mat_v7_3_raises_error_naming_supported_option(tmp_path):
    (tmp_path / "new.mat").write_bytes(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM" + bytes(400))
    with pytest.raises(InputError, match=r"new\.mat.*-v7"):
        read_proposals(tmp_path / "new.mat", ["a"])


def test_truncated_or_missing_file_raises_input_error(tmp_path):
    for path in (write_npz(tmp_path, a=[BOX]), write_mat(tmp_path, [np.array([BOX])], ["a"])):
        content = path.read_bytes()
        for length in range(0, len(content) - 8, 13):
            path.write_bytes(content[:length])
            with pytest.raises(InputError, match=path.name):
                read_proposals(path, ["a"])
        path.unlink()
        with pytest.raises(InputError, match=path.name):
            read_proposals(path, ["a"])


def test_unknown_extension_or_layout_raises_input_error(tmp_path):
    with pytest.raises(InputError, match=r"boxes\.pkl"):
        read_proposals(tmp_path / "boxes.pkl", ["a"])
    with pytest.raises(InputError, match=r"layout.*'cxcywh'"):
        read_proposals(write_npz(tmp_path, a=[BOX]), ["a"], layout="cxcywh")
