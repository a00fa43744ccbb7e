"""Observes the library's functions and stage passes without changing its source."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from rcnn_jax.training import progress


@contextmanager
def replace_function(original: Callable[..., Any], replacement: Any) -> Iterator[None]:
    """Rebind every name for ``original`` in the imported library and experiment modules."""
    with ExitStack() as patches:
        for module_name, module in list(sys.modules.items()):
            if module_name.partition(".")[0] in ("rcnn_jax", "experiments"):
                for name in [name for name, value in vars(module).items() if value is original]:
                    patches.enter_context(patch.object(module, name, replacement))
        yield


def observe_passes(
    on_item: Callable[[str, int, int], None],
    on_start: Callable[[str], None] = lambda name: None,
) -> AbstractContextManager[None]:
    """Call ``on_item(name, index, total)`` before a stage consumes each item of its pass.

    ``on_start(name)`` precedes the loading of the pass's first item.
    """
    track = progress.track_progress

    def track_with_callbacks(items: Iterable[Any], name: str, **options: Any) -> Iterator[Any]:
        on_start(name)
        for index, item in enumerate(track(items, name, **options)):
            on_item(name, index, options["total"])
            yield item

    return replace_function(track, track_with_callbacks)
