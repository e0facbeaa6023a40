"""`pj.refresh`."""

import dataclasses
import dis
import enum
import inspect
import types
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from .._base.exports import public
from .._signature import code
from .._tree import nodes
from .._tree.flatten import is_array
from .._tree.places import Place, naming_cycles
from .._tree.variables import split_variable
from .redefinitions import NoCounterpartError, latest

_NO_DEFAULT = """\
The new {cls} has the field {field!r}, which its instance at {path} lacks.
Give the field a default in the class, or build the model again."""
_NO_COUNTERPART = """\
The function that made the class {cls}, at {path}, has been defined again. None of the \
classes that it has made since is known to be this one's new version, as their \
closures, attributes or methods differ.
Call that function with the arguments that made this class, and keep its result while \
you refresh. If you have changed those values, build the model again."""


def outdated(tree: object, path: str) -> Iterator[Place]:
    """The first instance of each class that has been defined again."""
    seen = set()
    for place in Place(tree, path).walk():
        if (cls := type(place.node)) not in seen:
            seen.add(cls)
            try:
                is_outdated = latest(cls) is not cls
            except NoCounterpartError:
                is_outdated = True
            if is_outdated:
                yield place


@public
@naming_cycles
def refresh(tree: object, /) -> Any:
    """Returns a copy of a tree whose instances are of their classes' latest versions.

    A class counts as defined again if another has its module and name, as when a
    notebook's cell is run again. Each instance keeps its fields. A new field gets its
    default, and one that the class no longer has is dropped.

    A class that a function made gives way only to one with equal closures, attributes
    and bases. So the classes that it makes from other arguments stay apart.

    Args:
        tree: Any pytree, such as a model together with its optimizer's state. The copy
            shares its arrays and variables.

    Raises:
        TypeError: If a new field has no default, or if a class's function has been
            defined again and has made no class like it.

    Examples:
        >>> assert pj.refresh(mlp) is mlp
    """
    return _Refresher().tree(tree, "")


class _Refresher:
    def __init__(self) -> None:
        self._versions: dict[type, type] = {}
        self._done: dict[int, tuple[object, object]] = {}

    def tree(self, tree: object, path: str) -> Any:
        if id(tree) not in self._done:
            self._done[id(tree)] = tree, tree  # A static object may refer to itself.
            self._done[id(tree)] = tree, Place(tree, path).rebuild(self._node)
        return self._done[id(tree)][1]

    def _latest(self, cls: type, place: Place) -> Any:
        if cls not in self._versions:
            try:
                self._versions[cls] = latest(cls)
            except NoCounterpartError:
                path = place.path or "the root"
                message = _NO_COUNTERPART.format(cls=cls.__qualname__, path=path)
                raise TypeError(message) from None
        return self._versions[cls]

    def _node(self, place: Place, node: Any) -> object:
        if isinstance(node, type):  # As in `regions=Block`.
            return self._latest(node, place)
        if type(node) is types.MethodType:
            return self._method(place.node, node)
        old = type(node)
        new = self._latest(old, place)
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
