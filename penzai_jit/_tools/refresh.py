"""`pj.refresh`."""

import dataclasses
import dis
import enum
import inspect
import itertools
import types
from collections.abc import Callable, Iterator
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

_DefaultFactory = Callable[[], object]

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
        cls = type(place.node)
        if cls not in seen:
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
    """Rebuilds trees with the latest classes. What they share stays shared."""

    def __init__(self) -> None:
        self._versions: dict[type, type] = {}
        self._originals: list[object] = []  # This keeps their ids from being reused.
        self._copies: dict[int, object] = {}

    def tree(self, tree: object, path: str) -> object:
        if id(tree) not in self._copies:
            self._originals.append(tree)
            self._copies[id(tree)] = tree  # A static object may refer to itself.
            self._copies[id(tree)] = Place(tree, path).rebuild(self._node)
        return self._copies[id(tree)]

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
        parts = nodes.split(node)
        if parts and not parts.kind.keyed:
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

    def _method(self, old: types.MethodType, new: types.MethodType) -> object:
        """A bound method becomes the new class's."""
        name = new.__func__.__name__
        cls = type(new.__self__)
        is_moved = cls is not type(old.__self__) and hasattr(cls, name)
        return getattr(new.__self__, name) if is_moved else new

    def _instance(self, place: Place, node: object, cls: type) -> object:
        """An instance of `cls` with the fields of `node`, and defaults for new ones."""
        if isinstance(node, tuple):
            state = dict(zip(_fields(type(node)), node, strict=True))
        else:
            state = dict(nodes.attribute_of(node, "__dict__"))
        if not place.parts:  # Not a pytree, so nothing has looked inside it yet.
            state = {
                name: self.tree(value, f"{place.path}.{name}")
                for name, value in state.items()
            }
        old_fields = _fields(type(node))
        fields = _fields(cls)
        if dataclasses.is_dataclass(cls) or isinstance(node, tuple):
            for name in old_fields.keys() - fields.keys():
                state.pop(name, None)
        for name, make_default in fields.items():
            if name in state or name in old_fields:
                continue
            if make_default is None:
                path = place.path or "the root"
                message = _NO_DEFAULT.format(cls=cls.__name__, field=name, path=path)
                raise TypeError(message)
            default = make_default()
            state[name] = _as_moment(default) if _is_in_optimizer(place) else default
        if isinstance(node, tuple):
            return cls(**state)
        new: object = object.__new__(cls)
        nodes.attribute_of(new, "__dict__").update(state)
        return new


def _fields(cls: type) -> dict[str, _DefaultFactory | None]:
    """For each field, a function that gives its default, or None if it has none."""
    fields: dict[str, _DefaultFactory | None] = {}
    if dataclasses.is_dataclass(cls):
        for field in dataclasses.fields(cls):
            if field.default_factory is dataclasses.MISSING:
                fields[field.name] = _factory_of(field.default)
            else:
                fields[field.name] = field.default_factory
    elif issubclass(cls, tuple):
        for name, parameter in inspect.signature(cls).parameters.items():
            fields[name] = _factory_of(parameter.default)
    else:  # Any other class, such as NNX's, has the attributes that it sets at first.
        for base in filter(code.is_user_class, cls.__mro__):
            for name in _attributes_set_by(vars(base).get("__init__")):
                if not hasattr(cls, name):
                    fields[name] = None
    return fields


def _factory_of(default: object) -> _DefaultFactory | None:
    if default is dataclasses.MISSING or default is inspect.Parameter.empty:
        return None
    return lambda: default


def _attributes_set_by(method: object) -> Iterator[str]:
    """The names in a method's statements like `self.name = value`."""
    if not isinstance(method, types.FunctionType):
        return
    for load, store in itertools.pairwise(dis.get_instructions(method)):
        # From Python 3.13, one instruction may load the value and `self`.
        loaded = load.argval[-1] if type(load.argval) is tuple else load.argval
        if store.opname == "STORE_ATTR" and loaded == method.__code__.co_varnames[0]:
            yield store.argval


def _is_in_optimizer(place: Place) -> bool:
    return any(type(x.node).__module__.startswith("optax") for x in place.lineage())


def _as_moment(default: object) -> object:
    """An optimizer's statistics of a new weight start at zero."""
    return jax.tree.map(lambda x: jnp.zeros_like(x) if is_array(x) else x, default)
