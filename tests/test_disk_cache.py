"""Entries of the disk cache, and the digests in their keys."""

import os

import pytest

from rcnn_jax.utils import disk_cache


@pytest.mark.parametrize("corruption", [lambda _: b"", lambda x: x[:-1], lambda x: x[:-1] + b"?"])
def test_corrupt_entry_is_a_miss_and_is_replaced(tmp_path, corruption):
    path = disk_cache.make_entry_path(tmp_path / "new", "key", 1)
    assert disk_cache.read_entry(path) is None
    disk_cache.write_entry(path, b"content")
    path.write_bytes(corruption(path.read_bytes()))
    assert disk_cache.read_entry(path) is None
    disk_cache.write_entry(path, b"content")
    assert disk_cache.read_entry(path) == b"content"


def test_entry_under_another_key_is_a_miss(tmp_path):
    first, second = (disk_cache.make_entry_path(tmp_path, key) for key in (1, "1"))
    disk_cache.write_entry(first, b"content")
    assert disk_cache.read_entry(first.rename(second)) is None


def test_unwritable_directory_is_a_miss(tmp_path):
    (tmp_path / "file").touch()
    path = disk_cache.make_entry_path(tmp_path / "file", "key")
    disk_cache.write_entry(path, b"content")
    assert disk_cache.read_entry(path) is None


def test_source_digest_depends_on_content_and_on_edits_after_the_import(tmp_path):
    def hash_source(text, *, is_old):
        (tmp_path / "module.py").write_text(text)
        if is_old:
            os.utime(tmp_path / "module.py", (0, 0))
        return disk_cache.hash_sources(tmp_path)

    digest = hash_source("x = 1", is_old=True)
    assert digest != hash_source("x = 2", is_old=True)
    assert digest != hash_source("x = 1", is_old=False)
    assert digest == hash_source("x = 1", is_old=True)
