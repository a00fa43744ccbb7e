"""Lazy lists for values that grow with a data set, such as all images' proposals."""

import os
import pickle
import tempfile
import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any

from rcnn_jax.errors import InputError


class LazyList[Item](Sequence[Item]):
    """A sequence that creates each item on access. Slicing, copying or pickling gives a list."""

    @abstractmethod
    def _get_item(self, index: int) -> Item: ...

    def __getitem__(self, index: Any) -> Any:
        selection = range(len(self))[index]
        if isinstance(selection, range):
            return [*map(self._get_item, selection)]
        return self._get_item(selection)

    def __iter__(self) -> Iterator[Item]:
        # Sequence.__iter__ would stop silently at an IndexError raised by an item's computation.
        return map(self._get_item, range(len(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (), None, iter(self)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self)} items>"


class DiskBackedList[Item](LazyList[Item]):
    """An append-only list in a temporary file. Threads and forks may read it concurrently."""

    def __init__(self, items: Iterable[Item] = ()) -> None:
        # The file has no name, so no other process can modify the pickles, and none is leaked.
        with report_tmpdir_errors():
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, _close_quietly, self._file)
        self._offsets = [0]
        for item in items:
            self.append(item)

    def append(self, item: Item) -> None:
        """Pickle ``item`` to the end of the file."""
        with report_tmpdir_errors():
            pickle.dump(item, self._file, pickle.HIGHEST_PROTOCOL)
            self._file.flush()
        self._offsets.append(self._file.tell())

    def count_bytes(self, start: int = 0) -> int:
        """Return the pickled size of the items from index ``start`` to the end."""
        return self._offsets[-1] - self._offsets[start]

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def _get_item(self, index: int) -> Item:
        start, end = self._offsets[index : index + 2]
        return pickle.loads(os.pread(self._file.fileno(), end - start, start))


class MappedList[Item](LazyList[Item]):
    """A view whose element ``i`` is ``function(items[i])``, computed on each access."""

    def __init__(self, function: Callable[[Any], Item], items: Sequence[Any]) -> None:
        self._function, self._items = function, items

    def __len__(self) -> int:
        return len(self._items)

    def _get_item(self, index: int) -> Item:
        return self._function(self._items[index])


@contextmanager
def report_tmpdir_errors() -> Iterator[None]:
    """Re-raise an ``OSError`` as an ``InputError`` that names the temporary directory."""
    try:
        yield
    except OSError as error:
        cause = f"{tempfile.gettempdir()}: {error.strerror}"
        raise InputError(
            f"{cause}; set TMPDIR to a writable directory with more free space"
        ) from error


def _close_quietly(file: IO[bytes]) -> None:
    with suppress(OSError):  # closing retries a failed write
        file.close()
