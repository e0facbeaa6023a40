"""Takes apart the containers of other libraries, which JAX sees as leaves."""

import collections
import copy
from collections.abc import Mapping, Sequence
from typing import Any

from .._tree import nodes
from .._tree.nodes import Kind, Parts
from .._tree.variables import split_with_values


def split_containers(node: object) -> Parts | None:
    """As `split_with_values`, and also for any other mapping, list or tuple.

    A container that extends a class of Python's is rebuilt in its own class, as a
    tokenizer's `BatchEncoding` is. Any other mapping may be a view or a file, and
    becomes a dict.
    """
    if parts := split_with_values(node):
        return parts
    if isinstance(node, (dict, collections.UserDict)):
        kind = Kind(type(node), _copy_with, keyed=True)
        items = tuple(node.values())
        return Parts(kind, (node, items, *node), items)
    if isinstance(node, (list, tuple)):
        items = tuple(node)
        return Parts(Kind(type(node), _copy_with), (node, items), items)
    return nodes.split(dict(node)) if isinstance(node, Mapping) else None


def _copy_with(statics: Sequence[Any], new_items: Sequence[object]) -> object:
    """Replaces each item wherever the container keeps it, also in its attributes."""
    container, old_items = statics[:2]
    memo = dict(zip(map(id, old_items), new_items, strict=True))
    return copy.deepcopy(container, memo)
