"""Groups a stream of inputs into batches of equal shape, and restores the results' order."""

from collections.abc import Callable, Hashable, Iterable, Iterator

from rcnn_jax.training.prefetch import defer_iteration_error

MAX_DELAY = 64
"""A batch that is still not full this many inputs after its first is yielded as it is."""


def group_into_batches[Item](
    items: Iterable[Item], get_batch_spec: Callable[[Item], tuple[Hashable, int]]
) -> Iterator[dict[int, Item]]:
    """Yield batches of ``items`` by index. ``get_batch_spec`` gives a key and its batch size."""
    pending: dict[Hashable, dict[int, Item]] = {}
    with defer_iteration_error(items) as iterator:
        for index, item in enumerate(iterator):
            key, batch_size = get_batch_spec(item)
            pending.setdefault(key, {})[index] = item
            if len(pending[key]) == batch_size:
                yield pending.pop(key)
            for overdue in [key for key in pending if index - MAX_DELAY in pending[key]]:
                yield pending.pop(overdue)
        yield from pending.values()


def restore_order[Result](batches: Iterable[dict[int, Result]]) -> Iterator[Result]:
    """Yield the results of ``batches`` by index from 0, each as soon as all before it are known."""
    buffered: dict[int, Result] = {}
    next_index = 0
    for batch in batches:
        buffered |= batch
        while next_index in buffered:
            yield buffered.pop(next_index)
            next_index += 1
