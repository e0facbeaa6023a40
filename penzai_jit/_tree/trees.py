"""Maps over the arrays of a tree, variables included, and tells whose they are."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from penzai import pz

from . import nodes
from .flatten import JAX_ARRAYS, is_numpy
from .variables import Variable, split_variable


def library_of(value: Any) -> str | None:
    """The name of an array's library. An array exists only once that is imported."""
    if isinstance(value, JAX_ARRAYS):
        return "jax"
    if isinstance(value, (np.ndarray, np.generic)):
        return "numpy" if is_numpy(value) else None
    for name, cls in (("torch", "Tensor"), ("cupy", "ndarray")):
        if isinstance(value, getattr(sys.modules.get(name), cls, ())):
            return name
    return None


def split(node: Any, enter_variables: bool) -> nodes.Parts | None:
    if enter_variables and isinstance(node, Variable):
        kind, meta, value = split_variable(node)
        return kind, meta, [value]
    return nodes.split(node)


def leaves(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves of `tree` and of its variables' values, with their paths."""
    parts = split(tree, enter_variables=True)
    if parts is None:
        yield path, tree
        return
    kind, meta, children = parts
    steps = nodes.child_steps(kind, meta, len(children))
    for step, child in zip(steps, children, strict=True):
        yield from leaves(child, path + step)


def map_leaves(
    function: Callable[[str, Any], Any], tree: Any, *, enter_variables: bool
) -> Any:
    """Replaces each leaf by `function(path, leaf)`, and keeps what did not change.

    Unlike `jax.tree.map` it keeps the order of dicts. A variable whose value changes is
    replaced by a new one, the same in every place that shared it.
    """
    done: dict[int, tuple[Any, Any]] = {}

    def visit(node: Any, path: str) -> Any:
        if id(node) in done:
            return done[id(node)][1]
        parts = split(node, enter_variables)
        if parts is None:
            new = function(path, node)
        else:
            kind, meta, children = parts
            steps = nodes.child_steps(kind, meta, len(children))
            made = [visit(c, path + s) for c, s in zip(children, steps, strict=True)]
            is_same = all(a is b for a, b in zip(made, children, strict=True))
            new = node if is_same else kind.join(meta, made)
        done[id(node)] = node, new
        return new

    return visit(tree, "")


def map_named(function: Callable[[Any], Any], tree: Any) -> Any:
    """Replaces each named array outside variables by `function(array)`."""
    if pz.nx.is_namedarray(tree):
        return function(tree)
    if parts := nodes.split(tree):
        kind, meta, children = parts
        return kind.join(meta, [map_named(function, child) for child in children])
    return tree
