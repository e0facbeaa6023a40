"""Finds a model's layers by dotted names, such as "blocks.3.attention"."""

import difflib
import re
from collections.abc import Iterator, Sequence

import jax

from .._edits.after import AfterLayer
from .._tree.places import Place
from .._tree.selection import KeyPath
from .._wrappers.wrapper import Wrapper

Names = tuple[str, ...]

_ANY = "*"


def parts_of(pattern: str) -> list[str]:
    return pattern.split(".") if pattern else []


def named_like(pattern: str, paths: Sequence[Names], *, hint: str = "") -> list[Names]:
    """The paths that match. If there are none, the error lists the nearest."""
    parts = parts_of(pattern)
    matches = [
        path
        for path in paths
        if len(path) == len(parts) and all(map(_fits, parts, path))
    ]
    if not matches:
        raise _no_match(pattern, paths, hint=hint)
    return matches


def _fits(part: str, name: str) -> bool:
    if _ANY not in part:
        return part == name
    expression = ".*".join(map(re.escape, part.split(_ANY)))
    return re.fullmatch(expression, name, flags=re.DOTALL) is not None


def _no_match(pattern: str, paths: Sequence[Names], *, hint: str = "") -> ValueError:
    has_wildcard = _ANY in parts_of(pattern)
    names = {
        ".".join(_ANY if has_wildcard and x.isdigit() else x for x in path)
        for path in paths
    }
    near = difflib.get_close_matches(pattern, sorted(names), n=5, cutoff=0)
    return ValueError(
        f"No module is named {pattern!r}.\nThe nearest names are {near}. A `*` "
        f"stands for one part, or for some of it. {hint}".rstrip()
    )


def keyed_children(node: object, keypath: KeyPath) -> list[tuple[KeyPath, object]]:
    """A node's children as JAX sees them, each with its key path."""
    if not jax.tree_util.is_tree_node(type(node)):
        return []
    keyed, _ = jax.tree_util.flatten_one_level_with_keys(node)
    return [((*keypath, key), child) for key, child in keyed]


def layers_named(model: object, pattern: str) -> list[Place]:
    """The layers whose attributes, indices and keys match. It visits no others."""
    places = [Place(model)]
    for part in parts_of(pattern):
        members = (member for place in places for member in _members(place))
        places = [place for name, place in members if _fits(part, name)]
    if layers := list(filter(_is_layer, places)):
        return layers
    raise _no_match(pattern, list(_layer_names(Place(model), ())))


def _is_layer(place: Place) -> bool:
    return place.parts is not None and callable(place.node)


def _members(place: Place) -> list[tuple[str, Place]]:
    """A node's children by name. Wrappers and edits add no part to a name."""
    while issubclass(type(place.node), (AfterLayer, Wrapper)):
        place = place.children()[0]
    return [(child.step.strip(".[]'"), child) for child in place.children()]


def _layer_names(place: Place, names: Names) -> Iterator[Names]:
    if _is_layer(place):
        yield names
    for name, member in _members(place):
        yield from _layer_names(member, (*names, name))
