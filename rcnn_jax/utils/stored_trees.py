"""The leaves of a pytree, in stored order and under stored names."""

from collections.abc import Iterator
from typing import Any

import jax

from rcnn_jax.stored_names import get_schema, has_schema
from rcnn_jax.structs import Tree
from rcnn_jax.utils.disk_list import LazyList


def iterate_named_leaves(tree: Tree, prefix: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Yield each leaf with its path, such as ``0/boxes``.

    None counts as a leaf, and a ``LazyList`` as a list. A named tuple that declares stored names
    is traversed by those.
    """
    for keys, leaf in jax.tree.leaves_with_path(tree, is_leaf=_needs_custom_traversal):
        path = (*prefix, *(jax.tree_util.keystr((key,), simple=True) for key in keys))
        if isinstance(leaf, LazyList):
            for index, item in enumerate(leaf):
                yield from iterate_named_leaves(item, (*path, str(index)))
        elif isinstance(leaf, tuple):
            for field in get_schema(type(leaf)).fields:
                yield from iterate_named_leaves(getattr(leaf, field.attribute), (*path, field.name))
        else:
            yield "/".join(path), leaf


def _needs_custom_traversal(node: Any) -> bool:
    return node is None or (isinstance(node, tuple) and has_schema(type(node)))
