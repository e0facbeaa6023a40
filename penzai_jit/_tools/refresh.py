"""`pj.refresh`."""

import dataclasses
import dis
import enum
import functools
import inspect
import sys
import types
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from .._base.exports import public
from .._layers.extended import After, subclass_of
from .._signature import code
from .._tree import nodes
from .._tree.flatten import is_array
from .._tree.places import Place, naming_cycles
from .._tree.variables import split_variable

_NO_DEFAULT = """\
The new {cls} has the field {field!r}, which its instance at {path} lacks.
Give the field a default in the class, or build the model again."""


def _subclasses(cls: type) -> Iterator[type]:
    subclasses: list[type] = type.__subclasses__(cls)
    for subclass in subclasses:
        yield subclass
        yield from _subclasses(subclass)


def _is_extended(cls: type) -> bool:
    return issubclass(cls, After) and not cls.__module__.startswith("penzai_jit")


def latest(cls: type) -> type:
    """The class that now has this one's module and name."""
    if _is_extended(cls):
        return subclass_of(latest(cls.__bases__[1]))
    if not code.is_user_class(cls):
        return cls
    name = cls.__module__, cls.__qualname__

    def is_namesake(other: object) -> bool:
        is_class = isinstance(other, type) and not _is_extended(other)
        return is_class and (other.__module__, other.__qualname__) == name  # type: ignore[attr-defined]

    found: Any = sys.modules.get(cls.__module__)
    for part in cls.__qualname__.split("."):
        found = getattr(found, part, None)
    if is_namesake(found):
        return found
    # It was defined in a function. A base lists its subclasses from the oldest on.
    base = next(x for x in cls.__mro__ if not code.is_user_class(x))
    others = type.__subclasses__(base) if base is object else _subclasses(base)
    return [cls, *filter(is_namesake, others)][-1]


def outdated(tree: object, path: str) -> Iterator[Place]:
    """The first instance of each class that has been defined again."""
    seen = set()
    for place in Place(tree, path).walk():
        if (cls := type(place.node)) not in seen:
            seen.add(cls)
            if latest(cls) is not cls:
                yield place


@public
@naming_cycles
def refresh(tree: object, /) -> Any:
    """Returns a copy of a tree whose instances are of their classes' latest versions.

    A class counts as defined again if another has its module and name, as when a
    notebook's cell is run again. Each instance keeps its fields. A new field gets its
    default, and one that the class no longer has is dropped.

    Args:
        tree: Any pytree, such as a model together with its optimizer's state. The copy
            shares its arrays and variables.

    Raises:
        TypeError: If a new field has no default.

    Examples:
        >>> assert pj.refresh(mlp) is mlp
    """
    return _Refresher().tree(tree, "")


class _Refresher:
    def __init__(self) -> None:
        self._latest: Any = functools.cache(latest)
        self._done: dict[int, tuple[object, object]] = {}

    def tree(self, tree: object, path: str) -> Any:
        if id(tree) not in self._done:
            self._done[id(tree)] = tree, tree  # A static object may refer to itself.
            self._done[id(tree)] = tree, Place(tree, path).rebuild(self._node)
        return self._done[id(tree)][1]

    def _node(self, place: Place, node: Any) -> object:
        if isinstance(node, type):  # As in `regions=Block`.
            return self._latest(node)
        if type(node) is types.MethodType:
            return self._method(place.node, node)
        old, new = type(node), self._latest(type(node))
        if (parts := nodes.split(node)) and not parts.kind.keyed:
            steps = zip(parts.statics, parts.kind.static_steps, strict=False)
            statics = [self.tree(x, place.path + step) for x, step in steps]
            if any(a is not b for a, b in zip(statics, parts.statics, strict=False)):
                node = parts.kind.join(statics, parts.children)
        if new is old:
            return node
        if isinstance(node, enum.Enum):
            return new[node.name]
        if nodes.is_nnx_variable_type(old):
            value = split_variable(node).children[0]
            return new.from_metadata(value, node.get_metadata())
        return self._instance(place, node, new)

    def _method(self, old: Any, new: Any) -> object:
        """A bound method becomes the new class's."""
        name, cls = new.__func__.__name__, type(new.__self__)
        is_moved = cls is not type(old.__self__) and hasattr(cls, name)
        return getattr(new.__self__, name) if is_moved else new

    def _instance(self, place: Place, node: Any, cls: Any) -> object:
        if isinstance(node, tuple):
            state = dict(zip(_fields(type(node)), node, strict=True))
        else:
            state = dict(nodes.attribute_of(node, "__dict__"))
        if not place.parts:  # Not a pytree, so nothing has looked inside it yet.
            state = {n: self.tree(x, f"{place.path}.{n}") for n, x in state.items()}
        old_fields, fields = _fields(type(node)), _fields(cls)
        for name in old_fields.keys() - fields.keys():
            if dataclasses.is_dataclass(cls) or isinstance(node, tuple):
                state.pop(name, None)
        for name in [x for x in fields if x not in state and x not in old_fields]:
            if (make := fields[name]) is None:
                where = {"cls": cls.__name__, "path": place.path or "the root"}
                raise TypeError(_NO_DEFAULT.format(field=name, **where))
            state[name] = _as_moment(make()) if _is_in_optimizer(place) else make()
        if isinstance(node, tuple):
            return cls(**state)
        new = object.__new__(cls)
        nodes.attribute_of(new, "__dict__").update(state)
        return new


def _fields(cls: Any) -> dict[str, Any]:
    """For each field, a function that gives its default, or None if it has none."""
    missing = dataclasses.MISSING

    def maker(default: object) -> Any:
        return None if default is missing else lambda: default

    if dataclasses.is_dataclass(cls):
        return {
            x.name: maker(x.default)
            if x.default_factory is missing
            else x.default_factory
            for x in dataclasses.fields(cls)
        }
    if issubclass(cls, tuple):
        own = inspect.signature(cls).parameters.values()
        return {
            x.name: maker(missing if x.default is x.empty else x.default) for x in own
        }
    # Any other class, such as NNX's, has the attributes that it sets as it starts.
    inits = [vars(x).get("__init__") for x in cls.__mro__ if code.is_user_class(x)]
    names = []
    for init in (x for x in inits if isinstance(x, types.FunctionType)):
        steps = list(dis.get_instructions(init))
        for load, store in zip(steps, steps[1:], strict=False):  # noqa: RUF007
            loaded = load.argval[-1] if type(load.argval) is tuple else load.argval
            if store.opname == "STORE_ATTR" and loaded == init.__code__.co_varnames[0]:
                names.append(store.argval)
    return {name: None for name in names if not hasattr(cls, name)}


def _is_in_optimizer(place: Place) -> bool:
    return any(type(x.node).__module__.startswith("optax") for x in place.lineage())


def _as_moment(default: object) -> object:
    """An optimizer's statistics of a new weight start at zero."""
    return jax.tree.map(lambda x: jnp.zeros_like(x) if is_array(x) else x, default)
