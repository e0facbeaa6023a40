"""Finds what a call changed in place in a node, and makes that change in another.

A trace runs on a copy of the model and the arguments. If it appends to a list there, or
sets an attribute of an NNX module, each call must do the same to the caller's object.
"""

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from .._base.internals import RAW_VALUE
from . import nodes
from .flatten import is_array
from .specs import atom, is_same
from .variables import VariableKind, is_standard, is_variable

Contents = dict[Any, Any]
"""A list's items by index, a dict's by key, or an object's attributes by name."""
Changes = tuple[tuple[Any, ...] | None, Contents]
"""The keys to remove, or None for all, and then the entries to set. It is a pytree."""

_Reader = Callable[[Any], list[Any] | Contents]


def _itself(node: Any) -> Any:
    return node


def _attributes(node: object) -> Contents:
    return nodes.attribute_of(node, "__dict__")


def _metadata(var: Any) -> Contents:
    return var.get_metadata()


def _nothing(_: object) -> Contents:
    return {}


def _reader_of(node: object) -> _Reader | None:
    """What gives the list or dict in which a node can change, if it can."""
    cls = type(node)
    if is_variable(node):
        is_nnx = nodes.is_nnx_variable_type(cls)
        return _metadata if is_nnx else _attributes if is_standard(node) else None
    parts = nodes.split(node)
    if not (parts and (parts.kind.mutable or parts.kind.fields is not None)):
        return None
    if cls.__name__ == "State" and cls.__module__.startswith("equinox"):
        return None  # Equinox empties one that has been used, to catch a second use.
    if isinstance(node, (list, dict)):
        return _itself
    return _attributes if hasattr(node, "__dict__") else _nothing


def _as_contents(node: object, state: list[Any] | Contents) -> Contents:
    """For a variable, these are its metadata and not its value."""
    contents = dict(enumerate(state) if isinstance(state, list) else state)
    if is_variable(node):
        contents.pop(RAW_VALUE, None)
    return contents


def _contents_of(node: object) -> Contents:
    return _as_contents(node, (_reader_of(node) or _nothing)(node))


def _apply(node: Any, changes: Changes) -> None:
    """Doing this twice is harmless, so it can be repeated after Ctrl-C."""
    removed, entries = changes
    removed = tuple(_contents_of(node)) if removed is None else removed
    if isinstance(node, list):
        del node[min(removed, default=len(node)) :]
        for index, value in entries.items():
            node[index : index + 1] = [value]
        return
    state: Any = (_reader_of(node) or _nothing)(node)
    for key in removed:
        state.pop(key, None)
    for key, value in entries.items():
        state[key] = value
    if nodes.is_nnx_variable_type(type(node)):  # It gave a copy.
        node.set_metadata(state)


IN_PLACE = VariableKind(
    object,
    lambda *_: None,
    read=lambda node: (None, _contents_of(node)),
    write=_apply,
    is_state=False,
)
"""Lets `Changes` to a node be written and rolled back along with the variables."""


class Watch:
    """What some nodes and variables held when a run began. None is passed over.

    A model has thousands of nodes and as a rule none changes. So each costs one shallow
    copy and one comparison by identity.
    """

    def __init__(self, objects: Sequence[object]) -> None:
        self._objects, readers = objects, dict[type, _Reader | None]()
        self._olds: dict[int, tuple[int, _Reader, Any]] = {}  # By the node's id.
        self._custom: dict[int, tuple[nodes.Parts, Contents]] = {}
        for position, node in enumerate(objects):
            if (cls := type(node)) not in readers:
                readers[cls] = _reader_of(node)
            if (read := readers[cls]) and id(node) not in self._olds:
                self._olds[id(node)] = position, read, read(node).copy()
                if nodes.is_custom(cls) and (parts := nodes.split(node)):
                    self._custom[position] = parts, _own_containers(read(node), parts)

    def positions(self) -> dict[int, int]:
        """From the id of each node that can change to its first position."""
        return {key: old[0] for key, old in self._olds.items()}

    def changes(self) -> dict[int, Changes | None]:
        """By position. It is None where the change is one that we cannot repeat."""
        found: dict[int, Changes | None] = {}
        for position, read, old in self._olds.values():
            node, custom = self._objects[position], self._custom.get(position)
            if custom or not has_same_items(old, read(node)):
                old, new = _as_contents(node, old), _as_contents(node, read(node))
                if changes := _changes(node, old | (custom[1] if custom else {}), new):
                    found[position] = changes
                elif custom and not _are_equal(custom[0], nodes.split(node)):
                    found[position] = None
        return found


def _own_containers(state: list[Any] | Contents, parts: nodes.Parts) -> Contents:
    """Copies of the lists and dicts in which a custom node may keep its children."""
    children = set(map(id, parts.children))
    items = state.items() if isinstance(state, dict) else ()
    own = ((name, x) for name, x in items if type(x) in (list, dict))
    return {name: x.copy() for name, x in own if id(x) not in children}


def has_same_items(old: Any, new: Any) -> bool:
    """Whether two lists, or two dicts, hold the very same objects in one order."""
    if len(old) != len(new) or not all(map(operator.is_, old, new)):
        return False
    return isinstance(old, list) or all(map(operator.is_, old.values(), new.values()))


def _changes(node: object, old: Contents, new: Contents) -> Changes | None:
    is_container = isinstance(node, (list, dict))
    survivors = [key for key in old if key in new]
    if is_container and survivors != list(new)[: len(survivors)]:
        return None, new  # The keys have a new order.
    agree = is_same if is_container else _is_equal
    entries = {k: x for k, x in new.items() if not (k in old and agree(old[k], x))}
    removed = tuple(key for key in old if key not in new)
    return (removed, entries) if entries or removed else None


def _is_equal(a: object, b: object) -> bool:
    """NNX's transformations set every attribute again, some to equal copies."""
    if a is b or type(a) is not type(b) or is_array(a) or is_variable(a):
        return a is b
    if parts := nodes.split(a):
        return _are_equal(parts, nodes.split(b))
    return is_same(a, b) if atom(a) else isinstance(a, Hashable) and a == b


def _are_equal(a: nodes.Parts, b: nodes.Parts | None) -> bool:
    olds = [*a.statics, *a.children]
    news = [*b.statics, *b.children] if b else []
    return len(olds) == len(news) and all(map(_is_equal, olds, news))
