"""A resumable pass over a sequence, with prefetching, progress, checkpoints and signal handling."""

import logging
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from rcnn_jax.errors import InputError
from rcnn_jax.structs import Tree
from rcnn_jax.training import hosts
from rcnn_jax.training.checkpoints import load_tree, save_tree
from rcnn_jax.training.metrics import MetricsCallback
from rcnn_jax.training.prefetch import Stream, prefetch
from rcnn_jax.training.progress import track_progress
from rcnn_jax.training.signals import defer_stop_signals
from rcnn_jax.utils.disk_list import DiskBackedList

logger = logging.getLogger(__name__)

MIN_WORK_TO_SAVE_RATIO = 40
"""Seconds of work for each second spent on a checkpoint, so large states are saved less often."""
MAX_UNSAVED_BYTES = 64 << 20
"""The limit on ``map``'s unsaved results, since a checkpoint is written and read in one piece."""
STOP_POLLS_PER_PASS, MAX_ITEMS_PER_STOP_POLL = 200, 16
"""How often hosts exchange their stop signals. A pass of few items has slow ones."""


class Stage:
    """One cached, resumable computation in a run directory. ``Run.stage`` creates it.

    Each checkpoint is a subdirectory whose name is the number of completed items. Only the first
    host accesses the directory. On SIGINT or SIGTERM, a pass saves a checkpoint before it stops.
    """

    def __init__(
        self, name: str, directory: Path, save_every: float, callback: MetricsCallback | None = None
    ) -> None:
        self.name, self.directory, self._save_every = name, directory, save_every
        self.callback = callback
        self._next_save_time = time.monotonic() + save_every

    @property
    def completed_count(self) -> int:
        """The number of items that the latest checkpoint covers. All hosts must read it."""
        return hosts.all_gather(max(self._list_checkpoints(), default=0))[0]

    def fold[State, Item, Loaded](
        self,
        advance: Callable[[State, Loaded], State],
        state: State,
        load: Callable[[Item], Loaded],
        items: Sequence[Item],
        *,
        loaded_like: Loaded | None = None,
        before_save: Callable[[], None] = lambda: None,
        format_status: Callable[[], str] = str,
    ) -> State:
        """Apply ``state = advance(state, load(item))`` to each item, and return the final state.

        Args:
            advance: updates the state, in the calling thread.
            state: the initial state, a pytree of arrays.
            load: prepares an item. It is prefetched in worker threads.
            items: the items, in order.
            loaded_like: a pytree with the structure of ``load``'s result. If it is given, each host
                loads only its shard of the items.
            before_save: is called before each checkpoint.
            format_status: returns text for the progress messages.
        """
        stream: Tree = partial(prefetch, load)
        if loaded_like is not None:
            stream = partial(hosts.shard_stream, stream, like=loaded_like)
        return self.fold_stream(
            advance, state, stream, items, before_save=before_save, format_status=format_status
        )

    def fold_stream[Checkpoint, Item, Loaded](
        self,
        advance: Callable[[Any, Loaded], Any],
        checkpoint: Checkpoint,
        stream: Callable[[Sequence[Item]], Iterator[Loaded]],
        items: Sequence[Item],
        *,
        restore_state: Callable[[Checkpoint], Any] = lambda checkpoint: checkpoint,
        make_checkpoint: Callable[[Any], Checkpoint] = lambda state: state,
        before_save: Callable[[], None] = lambda: None,
        format_status: Callable[[], str] = str,
    ) -> Checkpoint:
        """Apply ``state = advance(state, loaded)`` to each result of ``stream(remaining_items)``.

        Args:
            advance: updates the state, in the calling thread.
            checkpoint: the initial state, as a pytree of arrays.
            stream: yields one result for each item that it receives.
            items: the items, in order.
            restore_state: converts a checkpoint to the state that ``advance`` takes.
            make_checkpoint: converts that state to a checkpoint.
            before_save: is called before each checkpoint.
            format_status: returns text for the progress messages.

        Returns:
            The checkpoint of the final state.
        """
        if (start := self.completed_count) and hosts.is_first():
            checkpoint = self._load_checkpoint(start, checkpoint)
        # Hosts may round differently, so all start and end with the first host's state.
        state = restore_state(hosts.broadcast_from_first(checkpoint))
        del checkpoint

        def update_state(loaded: Loaded) -> None:
            nonlocal state
            state = advance(state, loaded)

        def save_state(item_count: int) -> None:
            before_save()
            self._save_checkpoint(item_count, make_checkpoint(state))
            for older_count in self._list_checkpoints()[:-1]:
                shutil.rmtree(self.directory / str(older_count))

        remaining = stream(items[start:])
        self._run_pass(remaining, update_state, save_state, start, len(items), format_status)
        return hosts.broadcast_from_first(make_checkpoint(state))

    def map[Item, Result](
        self, compute: Callable[[Item], Result], items: Sequence[Item], *, like: Result
    ) -> Sequence[Result]:
        """Return ``compute(item)`` for each item, computed in worker threads on all hosts.

        Each result is a pytree with the structure of ``like``. Its arrays may have any length.
        """
        return self.map_stream(partial(prefetch, compute), items, like=like)

    def map_stream[Item, Result](
        self, stream: Stream[Item, Result], items: Sequence[Item], *, like: Result
    ) -> Sequence[Result]:
        """Return the saved results followed by those of ``stream(remaining_items)``, as ``map``."""
        results: DiskBackedList[Result] = DiskBackedList()
        template = _pack_results([like])
        for item_count in hosts.broadcast_from_first(np.array(self._list_checkpoints(), int)):
            packed = self._load_checkpoint(item_count, template) if hosts.is_first() else template
            for result in _unpack_results(*hosts.broadcast_from_first(packed)):
                results.append(result)
        saved_count = len(results)

        def append_result(result: Result) -> None:
            results.append(result)
            if results.count_bytes(start=saved_count) > MAX_UNSAVED_BYTES:
                self._next_save_time = 0

        def save_results(item_count: int) -> None:
            nonlocal saved_count
            self._save_checkpoint(item_count, _pack_results(results[saved_count:]))
            saved_count = item_count

        remaining = hosts.shard_stream(stream, items[saved_count:], like=like)
        self._run_pass(remaining, append_result, save_results, saved_count, len(items), str)
        return results

    def _run_pass[Loaded](
        self,
        remaining: Iterator[Loaded],
        consume_item: Callable[[Loaded], None],
        save_progress: Callable[[int], None],
        start: int,
        total: int,
        format_status: Callable[[], str],
    ) -> None:
        """Consume the ``remaining`` items, which are those from index ``start`` up to ``total``."""
        if start == total:
            logger.info("%s: reused", self.name)
            return
        for path in self.directory.iterdir() if hosts.is_first() else ():
            if path.is_dir() and not path.name.isdecimal():  # an incomplete checkpoint
                shutil.rmtree(path)
        remaining = track_progress(
            remaining, self.name, completed_count=start, total=total, format_status=format_status
        )
        max_interval = MAX_ITEMS_PER_STOP_POLL if hosts.get_host_count() > 1 else 1
        poll_interval = min(1 + total // STOP_POLLS_PER_PASS, max_interval)
        with defer_stop_signals() as request:
            for item_count, loaded in enumerate(remaining, start + 1):
                consume_item(loaded)
                is_poll_due = item_count % poll_interval == 0 or item_count == total
                stop_signal = max(hosts.all_gather(request.signal_number)) if is_poll_due else 0
                if hosts.is_first() and (stop_signal or self._is_save_due(item_count, total)):
                    save_progress(item_count)
                if stop_signal or item_count == total:  # a barrier, until the first host has saved
                    stop_signal = max(hosts.all_gather(stop_signal or request.signal_number))
                if stop_signal:
                    message = "%s: saved at %d/%d; run the same command to resume"
                    logger.info(message, self.name, item_count, total)
                    request.signal_number = stop_signal
                    break
        if stop_signal:  # The caller's signal handler returned, but the pass is incomplete.
            raise KeyboardInterrupt

    def _list_checkpoints(self) -> list[int]:
        # A checkpoint is renamed to its item count only once it is complete.
        names = [path.name for path in self.directory.iterdir()] if hosts.is_first() else []
        return sorted(int(name) for name in names if name.isdecimal())

    def _load_checkpoint(self, item_count: int, like: Tree) -> Tree:
        try:
            return load_tree(self.directory / str(item_count), like=like)
        except InputError as error:
            advice = f"Delete {self.directory} to recompute the stage {self.name!r}"
            raise InputError(f"{error}. {advice}") from error

    def _is_save_due(self, item_count: int, total: int) -> bool:
        return item_count == total or time.monotonic() >= self._next_save_time

    def _save_checkpoint(self, item_count: int, tree: Tree) -> None:
        jax.block_until_ready(tree)
        start_time = time.monotonic()
        save_tree(self.directory / str(item_count), tree)
        now = time.monotonic()
        interval = max(self._save_every, MIN_WORK_TO_SAVE_RATIO * (now - start_time))
        self._next_save_time = now + (interval if self._save_every else 0)


def _pack_results(results: Sequence[Tree]) -> tuple[Tree, Tree]:
    """Concatenate many small trees into rows and lengths, since Orbax has a cost per array."""
    rows = jax.tree.map(lambda *leaves: np.concatenate(leaves), *results)
    lengths = jax.tree.map(lambda *leaves: np.array([len(leaf) for leaf in leaves]), *results)
    return rows, lengths


def _unpack_results(rows: Tree, lengths: Tree) -> list[Tree]:
    leaves, structure = jax.tree.flatten(rows)
    split_leaves = [
        np.split(leaf, np.cumsum(leaf_lengths)[:-1])
        for leaf, leaf_lengths in zip(leaves, jax.tree.leaves(lengths), strict=True)
    ]
    return [jax.tree.unflatten(structure, parts) for parts in zip(*split_leaves, strict=True)]
