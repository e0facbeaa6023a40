"""All that we read of Linen's running state, which its public API does not give.

`tests/linen/test_scopes.py` fails when one of these attributes changes.
"""

from collections.abc import Mapping
from typing import Any

from .._signature import frameworks

Module = Any
"""A `flax.linen.Module`."""
Scope = Any
"""A `flax.core.Scope`, which holds a bound module's variables and random keys."""
Names = tuple[str, ...]
"""The names that lead from one module to another, or to a variable."""


def has_users_interceptors() -> bool:
    """Whether this thread is inside an `intercept_methods` that is not a tree's own."""
    interceptors, *_ = frameworks.LINEN.settings()
    return bool(interceptors)


def path_in(root: Scope, module: Module) -> Names | None:
    """A module's path, if its variables are at that path in this `apply`.

    They are not if it is unbound, if a transformation such as `nn.scan` has bound it,
    or if `nn.share_scope` has moved it.
    """
    scope = module.scope
    if scope is None or scope.root != root:
        return None
    names = []
    while scope.parent is not None:
        names.append(scope.name)
        scope = scope.parent
    path = tuple(reversed(names))
    return path if path == module.path else None


def is_transformed(module: Module) -> bool:
    """Whether a module runs inside one of Linen's transformations."""
    scope = module.scope
    return scope is not None and scope.debug_path != scope.path


def has_drawn(module: Module) -> bool:
    """Whether a bound module, or one inside it, has made a random key."""
    return _is_counting(module.scope.rng_counters)


def _is_counting(counters: Mapping[object, Any]) -> bool:
    return any(
        _is_counting(count) if isinstance(count, Mapping) else count
        for count in counters.values()
    )
