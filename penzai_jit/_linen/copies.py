"""Compares the layers of a shared module's calls, which may have been edited apart.

Freezing or tracing a tree gives each of those layers its own copy of a variable.
"""

from typing import Any

import jax
import numpy as np
from penzai import pz

_FROZEN = (pz.ParameterValue, pz.StateVariableValue)


def are_alike(a: object, b: object) -> bool:
    """Whether two calls of a module are known to have had the same edits."""
    first, first_structure = _flattened(a)
    second, second_structure = _flattened(b)
    return first_structure == second_structure and all(map(_are_equal, first, second))


def are_one_variable(a: object, b: object) -> bool:
    """Whether two layers hold one variable. Two tracers are taken for copies of it."""
    if isinstance(a, jax.core.Tracer) and isinstance(b, jax.core.Tracer):
        return jax.typeof(a) == jax.typeof(b)
    return _are_equal(a, b)


def _flattened(tree: object) -> tuple[list[object], object]:
    return jax.tree.flatten(tree, is_leaf=_is_frozen)


def _is_frozen(node: object) -> bool:
    return isinstance(node, _FROZEN)


def _are_equal(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if _is_frozen(a) and _is_frozen(b):
        values = map(are_one_variable, jax.tree.leaves(a), jax.tree.leaves(b))
        return a.label == b.label and all(values)
    return _is_known(a) and _is_known(b) and np.array_equal(a, b)


def _is_known(value: object) -> bool:
    is_data = isinstance(value, (jax.Array, np.ndarray, int, float))
    return is_data and not isinstance(value, jax.core.Tracer)
