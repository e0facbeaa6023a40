"""Finds what a call changed in place in a node, and makes that change in another.

A trace runs on a copy of the model and the arguments. If it appends to a list there, or
sets an attribute of an NNX module, each call must do the same to the caller's object.
"""

import copy
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from .._base.internals import RAW_VALUE
from . import nodes
from .flatten import is_array
from .specs import atom, is_same
from .variables import Variable, VariableKind, is_standard, is_variable

Contents = dict[Any, object]
"""A list's items by index, a dict's by key, or an object's attributes by name."""
Changes = tuple[tuple[Any, ...] | None, Contents]
"""The keys to remove, or None for all, and then the entries to set. It is a pytree."""

_State = list[object] | Contents
"""The list or dict in which a node can change."""
_Reader = Callable[[Any], _State]


def _itself(node: _State) -> _State:
    return node


def _attributes(node: object) -> Contents:
    return nodes.attribute_of(node, "__dict__")


def _metadata(var: Variable) -> Contents:
    return var.get_metadata()


def _nothing(_: object) -> Contents:
    return {}


def _reader_of(node: object) -> _Reader | None:
    """The function that gives a node's state, or None if the node cannot change."""
    cls = type(node)
    if is_variable(node):
        if nodes.is_nnx_variable_type(cls):
            return _metadata
        return _attributes if is_standard(node) else None
    parts = nodes.split(node)
    if not (parts and (parts.kind.mutable or parts.kind.fields is not None)):
        return None
    if cls.__name__ == "State" and cls.__module__.startswith("equinox"):
        return None  # Equinox empties one that has been used, to catch a second use.
    if isinstance(node, (list, dict)):
        return _itself
    return _attributes if hasattr(node, "__dict__") else _nothing


def _as_contents(node: object, state: _State) -> Contents:
    """A copy of a node's state as a dict. A variable's is its metadata alone."""
    contents = dict(enumerate(state) if isinstance(state, list) else state)
    if is_variable(node):
        contents.pop(RAW_VALUE, None)
    return contents


def _state_of(node: object) -> _State:
    read = _reader_of(node) or _nothing
    return read(node)


def _contents_of(node: object) -> Contents:
    return _as_contents(node, _state_of(node))


def _apply(node: Any, changes: Changes) -> None:
    """Changes a node. It may be repeated after Ctrl-C, as twice does no harm."""
    removed, entries = changes
    if removed is None:
        removed = tuple(_contents_of(node))
    if isinstance(node, list):
        del node[min(removed, default=len(node)) :]
        for index, value in entries.items():
            node[index : index + 1] = [value]
        return
    state = _state_of(node)
    assert not isinstance(state, list)
    for key in removed:
        state.pop(key, None)
    for key, value in entries.items():
        state[key] = value
    if nodes.is_nnx_variable_type(type(node)):  # It gave a copy.
        node.set_metadata(state)


IN_PLACE = VariableKind(
    object,
    join=lambda *_: None,
    read=lambda node: (None, _contents_of(node)),
    write=_apply,
    is_state=False,
)
"""Lets `Changes` to a node be written and rolled back along with the variables."""


class Watch:
    """Finds the changes that a run makes in place to some nodes and variables.

    Make it before the run. A None among the `objects` is passed over. A model has
    thousands of nodes and as a rule none changes. So each costs one shallow copy and
    one comparison by identity.
    """

    def __init__(self, objects: Sequence[object]) -> None:
        self._objects = objects
        # By a node's id: its first position, its reader, and a copy of its state.
        self._olds: dict[int, tuple[int, _Reader, _State]] = {}
        # By the position of a node with its own flatten function: its parts, and
        # copies of its containers.
        self._custom: dict[int, tuple[nodes.Parts, Contents]] = {}
        readers: dict[type, _Reader | None] = {}
        for position, node in enumerate(objects):
            cls = type(node)
            if cls not in readers:
                readers[cls] = _reader_of(node)
            read = readers[cls]
            if not read or id(node) in self._olds:
                continue
            self._olds[id(node)] = (position, read, read(node).copy())
            if nodes.is_custom(cls):
                if parts := nodes.split(node):
                    self._custom[position] = (parts, _own_containers(read(node), parts))

    def positions(self) -> dict[int, int]:
        """From the id of each node that can change to its first position."""
        return {key: position for key, (position, _, _) in self._olds.items()}

    def changes(self) -> dict[int, Changes | None]:
        """The changes so far, by position. None is a change that we cannot repeat."""
        by_position: dict[int, Changes | None] = {}
        for position, read, old_state in self._olds.values():
            node = self._objects[position]
            custom = self._custom.get(position)
            if not custom and has_same_items(old_state, read(node)):
                continue
            old_parts, old_containers = custom or (None, {})
            old = _as_contents(node, old_state) | old_containers
            new = _as_contents(node, read(node))
            if changes := _changes(node, old, new):
                by_position[position] = changes
            elif old_parts and not _are_equal(old_parts, nodes.split(node)):
                by_position[position] = None
        return by_position


def _own_containers(state: _State, parts: nodes.Parts) -> Contents:
    """Copies of the lists and dicts in which a custom node may keep its children."""
    children = set(map(id, parts.children))
    items = state.items() if isinstance(state, dict) else ()
    return {
        name: copy.copy(value)
        for name, value in items
        if type(value) in (list, dict) and id(value) not in children
    }


def has_same_items(old: Any, new: Any) -> bool:
    """Whether two lists, or two dicts, hold the very same objects in one order."""
    if len(old) != len(new) or not all(map(operator.is_, old, new)):
        return False
    return isinstance(old, list) or all(map(operator.is_, old.values(), new.values()))


def _changes(node: object, old: Contents, new: Contents) -> Changes | None:
    """What turns a node's `old` contents into the `new`, or None if they agree."""
    is_container = isinstance(node, (list, dict))
    survivors = [key for key in old if key in new]
    if is_container and survivors != list(new)[: len(survivors)]:
        return None, new  # The keys have a new order.
    agree = is_same if is_container else _is_equal
    entries = {
        key: value
        for key, value in new.items()
        if not (key in old and agree(old[key], value))
    }
    removed = tuple(key for key in old if key not in new)
    return (removed, entries) if entries or removed else None


def _is_equal(a: object, b: object) -> bool:
    """Whether an attribute is as it was, though it may be another object.

    NNX's transformations set every attribute again, some to equal copies.
    """
    if a is b or type(a) is not type(b) or is_array(a) or is_variable(a):
        return a is b
    if parts := nodes.split(a):
        return _are_equal(parts, nodes.split(b))
    if atom(a):
        return is_same(a, b)
    return isinstance(a, Hashable) and a == b


def _are_equal(a: nodes.Parts, b: nodes.Parts | None) -> bool:
    olds = [*a.statics, *a.children]
    news = [*b.statics, *b.children] if b else []
    return len(olds) == len(news) and all(map(_is_equal, olds, news))
