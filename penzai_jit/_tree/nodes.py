"""Takes one pytree node apart and puts it together again.

JAX's own flattening will not do: it sorts dicts, hides static fields inside one value
that it compares with `==`, and sees a bound method as a leaf.
"""

import collections
import dataclasses
import functools
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from penzai import pz
from penzai.core import variables


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Kind:
    """What nodes that are built the same way have in common. Compared by identity."""

    cls: type
    join: Callable[[Sequence[Any], Sequence[Any]], Any]
    """Builds a node from its static values and its children."""
    static_steps: tuple[str, ...] = ()
    child_steps: tuple[str, ...] | None = None
    """Path steps, or None if the children are indexed by position or by key."""
    keyed: bool = False
    """Whether the last static values are the children's keys."""
    mutable: bool = False
    label_at: int = -1
    """Which static value is a label that Penzai's own layers do not compute from."""
    is_effect: bool = False


Parts = tuple[Kind, Sequence[Any], Sequence[Any]]


class StandIn:
    """Base of subclasses that intercept a layer's call. Capture sees through them."""

    __slots__ = ()

    def __init_subclass__(cls) -> None:
        """Keeps the layer's own hook from seeing a class that the user never wrote."""


def _join_dict(keys: Sequence[Any], values: Sequence[Any]) -> Any:
    return dict(zip(keys, values, strict=True))


LIST = Kind(list, lambda _, items: list(items), mutable=True)
TUPLE = Kind(tuple, lambda _, items: tuple(items))
DICT = Kind(dict, _join_dict, keyed=True, mutable=True)
ORDERED_DICT = Kind(
    collections.OrderedDict,
    lambda keys, values: collections.OrderedDict(_join_dict(keys, values)),
    keyed=True,
    mutable=True,
)
DEFAULT_DICT = Kind(
    collections.defaultdict,
    lambda meta, values: collections.defaultdict(meta[0], _join_dict(meta[1:], values)),
    static_steps=(".default_factory",),
    keyed=True,
    mutable=True,
)
METHOD = Kind(
    types.MethodType,
    lambda meta, children: types.MethodType(meta[0], children[0]),
    static_steps=(".__func__",),
    child_steps=(".__self__",),
)

_LABELLED = (variables.LabeledVariableValue, variables.AbstractVariableSlot)
_NAMED = {
    ("penzai.nn.grouping", "NamedGroup"),
    ("penzai.deprecated.v1.nn.grouping", "NamedGroup"),
    ("penzai.deprecated.v1.nn.parameters", "Parameter"),
    ("penzai.deprecated.v1.nn.parameters", "FrozenParameter"),
}
_LEAF = jax.tree_util.tree_structure(0)

_splitters: dict[type, Callable[[Any], Parts]] = {
    list: lambda node: (LIST, (), tuple(node)),
    tuple: lambda node: (TUPLE, (), node),
    dict: lambda node: (DICT, tuple(node), tuple(node.values())),
    collections.OrderedDict: lambda node: (
        ORDERED_DICT,
        tuple(node),
        tuple(node.values()),
    ),
    collections.defaultdict: lambda node: (
        DEFAULT_DICT,
        (node.default_factory, *node),
        tuple(node.values()),
    ),
    types.MethodType: lambda node: (METHOD, (node.__func__,), (node.__self__,)),
}


def is_module_type(cls: type) -> bool:
    """Whether `cls` is a Penzai struct or an Equinox module. Both are immutable."""
    # Importing Equinox would add a tenth to our import time, and no module can exist
    # until someone else has imported it.
    module = getattr(sys.modules.get("equinox"), "Module", pz.Struct)
    return issubclass(cls, (pz.Struct, module))


def v1_effect_base() -> Any:
    """The module with V1's effect classes, or None if nobody has imported it."""
    return sys.modules.get("penzai.deprecated.v1.data_effects.effect_base")


def is_effect_type(cls: type) -> bool:
    """Whether `cls` implements a V1 effect."""
    return issubclass(cls, getattr(v1_effect_base(), "EffectRuntimeImpl", ()))


def split(node: Any) -> Parts | None:
    """A node's kind, static values and children, or None for a leaf."""
    cls: Any = type(node)
    splitter = _splitters.get(cls)
    if splitter is None:
        if node is None or not jax.tree_util.is_tree_node(cls):
            return None
        if issubclass(cls, StandIn):
            splitter = _field_splitter(node.__class__)
        elif is_module_type(cls):
            splitter = _field_splitter(cls)
        elif issubclass(cls, tuple) and hasattr(cls, "_fields"):
            return _namedtuple_kind(cls), (), node
        else:
            splitter = _split_registered
        _splitters[cls] = splitter
    return splitter(node)


@functools.cache
def _field_splitter(cls: type) -> Callable[[Any], Parts]:
    dynamic = [
        field.name
        for field in dataclasses.fields(cls)
        if field.metadata.get("pytree_node", True)
        and not field.metadata.get("static", False)
    ]
    label = "label" if issubclass(cls, _LABELLED) else None
    if (cls.__module__, cls.__name__) in _NAMED:
        label = "name"

    @functools.cache
    def kind_of(static: tuple[str, ...], children: tuple[str, ...]) -> Kind:
        def join(meta: Sequence[Any], values: Sequence[Any]) -> Any:
            node: Any = object.__new__(cls)
            state = object.__getattribute__(node, "__dict__")
            state.update(zip(static, meta, strict=True))
            state.update(zip(children, values, strict=True))
            return node

        return Kind(
            cls,
            join,
            static_steps=tuple(f".{name}" for name in static),
            child_steps=tuple(f".{name}" for name in children),
            label_at=static.index(label) if label in static else -1,
            is_effect=is_effect_type(cls),
        )

    @functools.cache
    def layout(*names: str) -> tuple[Kind, tuple[str, ...], tuple[str, ...]]:
        # Attributes that are not fields count as static, so a rebuilt node has them.
        children = tuple(name for name in dynamic if name in names)
        static = tuple(sorted(set(names) - set(children)))
        return kind_of(static, children), static, children

    def split_fields(node: Any) -> Parts:
        state = object.__getattribute__(node, "__dict__")
        kind, static, children = layout(*state)
        get = state.__getitem__
        return kind, tuple(map(get, static)), tuple(map(get, children))

    return split_fields


@functools.lru_cache(maxsize=256)
def _namedtuple_kind(cls: Any) -> Kind:
    steps = tuple(f".{name}" for name in cls._fields)
    return Kind(cls, lambda _, items: cls._make(items), child_steps=steps)


@functools.lru_cache(maxsize=1024)
def _registered_kind(cls: type, steps: tuple[str, ...]) -> Kind:
    def join(meta: Sequence[Any], children: Sequence[Any]) -> Any:
        treedef = jax.tree_util.PyTreeDef.from_node_data_and_children(
            jax.tree_util.default_registry, (cls, meta[0]), [_LEAF] * len(children)
        )
        return treedef.unflatten(children)

    return Kind(
        cls,
        join,
        ("<static data>",),
        steps,
        mutable=True,
        is_effect=is_effect_type(cls),
    )


def _split_registered(node: Any) -> Parts:
    keyed, aux = jax.tree_util.flatten_one_level_with_keys(node)
    keyed = list(keyed)
    cls: Any = type(node)
    kind = _registered_kind(cls, tuple(str(key) for key, _ in keyed))
    return kind, (aux,), [child for _, child in keyed]


def child_steps(kind: Kind, meta: Sequence[Any], count: int) -> Sequence[str]:
    """The path step to each child, written as a user would type it."""
    if kind.child_steps is not None:
        return kind.child_steps
    keys = meta[len(meta) - count :] if kind.keyed else range(count)
    return [f"[{key!r}]" for key in keys]


def descend(tree: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Every node and leaf of `tree` with its path, parents first."""
    yield path, tree
    if parts := split(tree):
        kind, meta, children = parts
        steps = child_steps(kind, meta, len(children))
        for step, child in zip(steps, children, strict=True):
            yield from descend(child, path + step)
