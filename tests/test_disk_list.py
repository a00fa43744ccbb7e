import pickle
import subprocess
import sys
import tempfile
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from rcnn_jax.errors import InputError
from rcnn_jax.training.cache_keys import fingerprint
from rcnn_jax.utils.disk_list import DiskBackedList, MappedList


@pytest.mark.parametrize("make_list", [DiskBackedList, lambda items: MappedList(str, items)])
def test_lazy_list_matches_builtin_list(make_list):
    items = ["x" * length for length in range(200)]
    lazy_list = make_list(items)
    for index in (0, -1, np.int64(7), slice(3), slice(-5, None), slice(None, None, -7)):
        assert lazy_list[index] == items[index]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lazy_list.__getitem__, range(200))) == list(lazy_list) == items
    assert fingerprint({"a": lazy_list}) == fingerprint({"a": items})
    assert pickle.loads(pickle.dumps(lazy_list)) == items


def test_index_error_of_an_item_propagates_from_iteration():
    with pytest.raises(IndexError):
        list(MappedList([1, 2].__getitem__, range(5)))


def test_items_are_not_held_in_memory():
    tracemalloc.start()
    rows = DiskBackedList(np.full(100_000, index) for index in range(50))
    total = sum(row[0] for row in rows)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert total == sum(range(50)) and peak < rows.count_bytes() / 10


def test_unwritable_temporary_directory_raises_input_error(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(InputError, match="missing"):
        DiskBackedList([bytes(2000)])


def test_file_size_limit_raises_one_input_error():
    script = (
        "import resource, rcnn_jax.utils.disk_list as disk_list\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))\n"
        "try: disk_list.DiskBackedList([bytes(300)] * 9)\n"
        "except disk_list.InputError as error: print(error)"
    )
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "TMPDIR" in process.stdout and not process.stderr
