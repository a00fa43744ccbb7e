import shutil

import jax
import numpy as np
import pytest

from rcnn_jax.errors import InputError
from rcnn_jax.training.cache_keys import fingerprint
from rcnn_jax.training.runs import open_run
from rcnn_jax.utils.padding import round_up_capacity


def make_recorder(failing_item, processed_items):
    def record_item(item):
        if item == failing_item:
            raise InterruptedError
        processed_items.append(item)
        return item

    return record_item


def test_fold_resumes_after_two_interruptions_and_is_then_reused(tmp_path):
    processed_items = []

    def fold_digits(failing_item):
        record_item = make_recorder(failing_item, processed_items)
        with open_run(tmp_path, save_every=0) as run:
            stage = run.stage("digits")
            return stage.fold(
                lambda n, item: 10 * n + record_item(item), np.array(0), int, range(1, 6)
            )

    for failing_item in (2, 4):
        with pytest.raises(InterruptedError):
            fold_digits(failing_item)
    assert fold_digits(None) == fold_digits(1) == 12345
    assert processed_items == [1, 2, 3, 4, 5]
    assert [path.name for path in tmp_path.glob("stages/*/*")] == ["5"]


def test_map_resumes_with_ragged_and_empty_results(tmp_path):
    processed_items, lengths = [], [0, 3, 0, 1, 2]

    def map_ranges(failing_item):
        record_item = make_recorder(failing_item, processed_items)
        with open_run(tmp_path, save_every=0) as run:
            return run.stage("ranges").map(
                lambda item: np.arange(lengths[record_item(item)]), range(5), like=np.arange(0)
            )

    with pytest.raises(InterruptedError):
        map_ranges(3)
    for _ in range(2):
        assert [row.tolist() for row in map_ranges(None)] == [list(range(n)) for n in lengths]
    assert [processed_items.count(item) for item in range(4)] == [1] * 4  # item 4 may be prefetched


def test_incomplete_checkpoint_is_ignored(tmp_path):
    with open_run(tmp_path) as run:
        stage = run.stage("sum")
        (stage.directory / "3.orbax-checkpoint-tmp").mkdir()
        (stage.directory / "3.orbax-checkpoint-tmp" / "_METADATA").write_text("{")
        assert stage.fold(np.add, np.array(0), int, [1, 2, 3]) == 6
    assert [path.name for path in stage.directory.iterdir()] == ["3"]


def test_failed_save_keeps_previous_checkpoint(tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    def fill_disk_at_two(total, item):
        if item == 2:
            monkeypatch.setattr("orbax.checkpoint.Checkpointer.save", raise_disk_full)
        return total + item

    with open_run(tmp_path, save_every=0) as run:
        with pytest.raises(InputError, match="sum-"):
            run.stage("sum").fold(fill_disk_at_two, np.array(0), int, [1, 2, 3])
        monkeypatch.undo()
        assert run.stage("sum").fold(np.add, np.array(0), int, [100, 2, 3]) == 6


def test_save_on_full_disk_raises_before_writing(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with open_run(tmp_path) as run, pytest.raises(InputError, match="sum-"):
        run.stage("sum").fold(np.add, np.array(0), int, [1])
    assert not [*tmp_path.glob("stages/*/*")]


def test_damaged_checkpoint_error_names_its_directory(tmp_path):
    with open_run(tmp_path) as run:
        stage = run.stage("sum")
        stage.fold(np.add, np.array(0), int, [1])
        for path in stage.directory.rglob("d/*"):
            path.write_bytes(b"")
        with pytest.raises(InputError, match=stage.directory.name):
            stage.fold(np.add, np.array(0), int, [1])


def test_only_network_stages_are_keyed_by_precision(tmp_path):
    def get_directories():
        return run.stage("fit", 1).directory, run.stage("search", 1, uses_network=False).directory

    with open_run(tmp_path) as run:
        in_float32 = get_directories()
        with jax.default_matmul_precision("bfloat16"):
            in_bfloat16 = get_directories()
        assert get_directories() == in_float32
    assert in_float32[0] != in_bfloat16[0] and in_float32[1] == in_bfloat16[1]


def test_concurrent_run_in_same_directory_raises(tmp_path):
    with open_run(tmp_path), pytest.raises(InputError, match=tmp_path.name), open_run(tmp_path):
        pass


def test_fingerprint_depends_on_content_shape_dtype_and_structure():
    zeros = np.zeros(2000, np.float32)
    changed = zeros.copy()
    changed[1000] = 1e-9
    inputs = [zeros, changed, zeros.reshape(2, -1), zeros.view(np.int32), {"a": zeros}]
    inputs += [{"b": zeros}, ["ab", "c"], ["a", "bc"], None, 1, "1", np.zeros((0, 4))]
    assert len(set(map(fingerprint, inputs))) == len(inputs)
    assert fingerprint(zeros[::2]) == fingerprint(zeros[:1000].copy())


def test_capacity_is_smallest_sufficient_doubling():
    for count in range(100):
        expected = min(6 * 2**exponent for exponent in range(6) if 6 * 2**exponent >= count)
        assert round_up_capacity(count, minimum=6) == expected


def test_map_saves_large_results_before_the_save_interval(tmp_path, monkeypatch):
    monkeypatch.setattr("rcnn_jax.training.stage.MAX_UNSAVED_BYTES", 20_000)
    with open_run(tmp_path) as run:
        stage = run.stage("rows")
        for _ in range(2):
            rows = stage.map(lambda item: np.full(1000, item), range(7), like=np.arange(0))
            assert [row[0] for row in rows] == list(range(7))
    assert sorted(path.name for path in stage.directory.iterdir()) == ["3", "6", "7"]
