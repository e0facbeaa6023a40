"""Finds what a call changed in place in a node, and makes that change in another.

A trace runs on a copy of the model and the arguments. If it appends to a list there, or
sets an attribute of an NNX module, each call must do the same to the caller's object.
"""

from collections.abc import Hashable, Sequence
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


def contents_of(node: Any) -> Contents:
    """For a variable, this is its metadata and not its value."""
    if isinstance(node, (list, dict)):
        return dict(enumerate(node) if isinstance(node, list) else node)
    if nodes.is_nnx_variable_type(type(node)):
        return node.get_metadata()
    state = dict(getattr(node, "__dict__", ()))
    if is_variable(node):
        del state[RAW_VALUE]
    return state


def _apply(node: Any, changes: Changes) -> None:
    """Doing this twice is harmless, so it can be repeated after Ctrl-C."""
    removed, entries = changes
    removed = tuple(contents_of(node)) if removed is None else removed
    if isinstance(node, list):
        del node[min(removed, default=len(node)) :]
        for index, value in entries.items():
            node[index : index + 1] = [value]
        return
    is_nnx = nodes.is_nnx_variable_type(type(node))
    state = node.get_metadata() if is_nnx else node
    state = state if isinstance(state, dict) else vars(node)
    for key in removed:
        state.pop(key, None)
    for key, value in entries.items():
        state[key] = value
    if is_nnx:
        node.set_metadata(state)


IN_PLACE = VariableKind(
    object,
    lambda *_: None,
    read=lambda node: (None, contents_of(node)),
    write=_apply,
    is_state=False,
)
"""Lets `Changes` to a node be written and rolled back along with the variables."""


class Before:
    """What a node or a variable held when a run began."""

    __slots__ = ("_contents", "_inner", "_parts", "node")

    def __init__(self, node: object, is_custom: bool) -> None:
        self.node, self._contents = node, contents_of(node)
        # A class with its own flatten function may keep its children anywhere.
        self._parts = nodes.split(node) if is_custom else None
        self._inner: Contents = {}
        if self._parts:
            listed = set(map(id, self._parts.children))
            for name, value in self._contents.items():
                if type(value) in (list, dict) and id(value) not in listed:
                    self._inner[name] = value.copy()

    def has_changed(self) -> bool:
        return bool(self.changes()) or self.has_hidden_change()

    def has_hidden_change(self) -> bool:
        """Whether it has other children, though `changes` finds nothing to repeat."""
        return bool(self._parts and not _are_equal(self._parts, nodes.split(self.node)))

    def changes(self) -> Changes | None:
        old, new = self._contents, contents_of(self.node)
        is_container = isinstance(self.node, (list, dict))
        survivors = [key for key in old if key in new]
        if is_container and survivors != list(new)[: len(survivors)]:
            return None, new  # The keys have a new order.
        old, agree = old | self._inner, is_same if is_container else _is_equal
        entries = {k: x for k, x in new.items() if not (k in old and agree(old[k], x))}
        if entries or len(survivors) < len(old):
            return tuple(key for key in old if key not in new), entries
        return None


def watch(objects: Sequence[object]) -> dict[int, Before]:
    """Notes each variable and node that can change, by its first position."""
    found: dict[int, Before] = {}
    seen = {id(None)}
    for position, node in enumerate(objects):
        if id(node) in seen:
            continue
        seen.add(id(node))
        if parts := nodes.split(node):
            cls, kind = type(node), parts.kind
            # Equinox empties a `State` that has been used, only to catch a second use.
            is_spent = cls.__name__ == "State" and cls.__module__.startswith("equinox")
            if (kind.mutable or kind.fields is not None) and not is_spent:
                found[position] = Before(node, kind.static_steps == nodes.CUSTOM_STEPS)
        elif is_variable(node):
            if is_standard(node) or nodes.is_nnx_variable_type(type(node)):
                found[position] = Before(node, is_custom=False)
    return found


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
