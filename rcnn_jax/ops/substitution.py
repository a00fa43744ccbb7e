"""Named operator boundaries, at which an exporter substitutes its own implementations."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from typing import Any

import jax

# A user context is part of jit's cache key, so a substitute never outlives its `with` block.
_SUBSTITUTES = jax.make_user_context(())


def allow_substitution[Operator: Callable[..., Any]](operator: Operator) -> Operator:
    """Decorate ``operator`` so that `substitute_operators` can replace it while JAX traces."""

    @wraps(operator)
    def call_operator(*arguments: Any, **options: Any) -> Any:
        return dict(_SUBSTITUTES.value).get(call_operator, operator)(*arguments, **options)

    return call_operator  # type: ignore[return-value]


@contextmanager
def substitute_operators(substitutes: Mapping[Callable, Callable]) -> Iterator[None]:
    """Replace each operator among the keys of ``substitutes`` by its value, in this thread."""
    with _SUBSTITUTES(tuple(substitutes.items())):
        yield
