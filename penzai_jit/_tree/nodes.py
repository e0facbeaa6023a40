"""Takes one pytree node apart and puts it together again.

JAX's own flattening will not do: it sorts dicts, hides static fields inside one value
that it compares with `==`, and sees a bound method as a leaf.
"""

import collections
import dataclasses
import functools
import sys
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
from penzai import pz
from penzai.core import variables

from .._base.caches import BoundedCache
from .._base.features import FeatureRole, has_role
from .._base.internals import NNX_CHILD_FLAGS
from .._base.sequences import picker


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
    fields: tuple[str, ...] | None = None
    """The statics' and then the children's names, if they are all of its `__dict__`."""


class Parts(NamedTuple):
    """One node, taken apart."""

    kind: Kind
    statics: Sequence[Any]
    children: Sequence[Any]

    def steps(self) -> Sequence[str]:
        """The path step to each child, written as a user would type it."""
        kind, statics, children = self
        if kind.child_steps is not None:
            return kind.child_steps
        count = len(children)
        keys = statics[len(statics) - count :] if kind.keyed else range(count)
        return [f"[{key!r}]" for key in keys]

    def join(self, children: Sequence[object]) -> Any:
        """A new node like it, with other children."""
        return self.kind.join(self.statics, children)


new = tuple.__new__
"""Makes a `NamedTuple` in a third of its constructor's time, where a profile asks."""


def _dict_kind(cls: type) -> Kind:
    def join(keys: Sequence[Hashable], values: Sequence[object]) -> object:
        return cls(zip(keys, values, strict=True))

    return Kind(cls, join, keyed=True, mutable=True)


def _join_default_dict(statics: Sequence[Any], values: Sequence[object]) -> object:
    factory, *keys = statics
    return collections.defaultdict(factory, zip(keys, values, strict=True))


LIST = Kind(list, lambda _, items: list(items), mutable=True)
TUPLE = Kind(tuple, lambda _, items: tuple(items))
DICT = _dict_kind(dict)
ORDERED_DICT = _dict_kind(collections.OrderedDict)
DEFAULT_DICT = Kind(
    collections.defaultdict,
    _join_default_dict,
    static_steps=(".default_factory",),
    keyed=True,
    mutable=True,
)
METHOD = Kind(
    types.MethodType,
    lambda statics, children: types.MethodType(statics[0], children[0]),
    static_steps=(".__func__",),
    child_steps=(".__self__",),
)

_WITH_LABEL = (variables.LabeledVariableValue, variables.AbstractVariableSlot)
# The classes whose `name` is a label. They are given by name, so V1 is not imported.
_WITH_NAME_AS_LABEL = {
    ("penzai.nn.grouping", "NamedGroup"),
    ("penzai.deprecated.v1.nn.grouping", "NamedGroup"),
    ("penzai.deprecated.v1.nn.parameters", "Parameter"),
    ("penzai.deprecated.v1.nn.parameters", "FrozenParameter"),
}
attribute_of = object.__getattribute__  # Equinox's own is slow.
_Picker = Callable[[dict[str, object]], Sequence[object]]
_LEAF = jax.tree_util.tree_structure(0)

_splitters: dict[type, Callable[[Any], Parts | None]] = {
    list: lambda x: new(Parts, (LIST, (), tuple(x))),
    tuple: lambda x: new(Parts, (TUPLE, (), x)),
    dict: lambda x: new(Parts, (DICT, tuple(x), tuple(x.values()))),
    collections.OrderedDict: lambda x: Parts(ORDERED_DICT, tuple(x), tuple(x.values())),
    collections.defaultdict: lambda x: Parts(
        DEFAULT_DICT, (x.default_factory, *x), tuple(x.values())
    ),
    types.MethodType: lambda x: Parts(METHOD, (x.__func__,), (x.__self__,)),
}


def is_module_type(cls: type) -> bool:
    """Whether `cls` is a Penzai struct or an Equinox module. Both are immutable."""
    # Importing Equinox would add a tenth to our import time, and no module can exist
    # until someone else has imported it.
    module = getattr(sys.modules.get("equinox"), "Module", pz.Struct)
    return issubclass(cls, (pz.Struct, module))


def is_nnx_loaded() -> bool:
    return "flax.nnx" in sys.modules


def is_nnx_variable_type(cls: type) -> bool:
    """JAX sees these as nodes. To us they are variables, and so leaves."""
    return issubclass(cls, getattr(sys.modules.get("flax.nnx"), "Variable", ()))


def is_nnx_module_type(cls: type) -> bool:
    """Not `issubclass`, which is also true of our wrappers once NNX knows them."""
    return getattr(sys.modules.get("flax.nnx"), "Pytree", None) in cls.__mro__


def is_nnx_state_type(cls: type) -> bool:
    """Each NNX module has one, which refers to the trace in which it was made."""
    return cls.__name__ == "PytreeState" and cls.__module__.startswith("flax.")


def _as_leaf(_: object) -> None:
    return None


def v1_class(name: str) -> type | tuple[()]:
    """A base class of V1's effects, or `()` while V1 has not been imported."""
    module = sys.modules.get("penzai.deprecated.v1.data_effects.effect_base")
    return getattr(module, name, ())


def is_effect_type(cls: type) -> bool:
    """Whether `cls` implements a V1 effect."""
    return issubclass(cls, v1_class("EffectRuntimeImpl"))


def split(node: Any) -> Parts | None:
    """A node's kind, static values and children, or None for a leaf."""
    cls: type = type(node)
    splitter = _splitters.get(cls)
    if splitter is None:
        if node is None or not jax.tree_util.is_tree_node(cls):
            return None
        if is_nnx_variable_type(cls):
            splitter = _as_leaf
        elif is_module_type(cls):
            splitter = _field_splitter(cls)
        elif is_nnx_module_type(cls):
            splitter = _split_nnx_module
        elif issubclass(cls, tuple) and hasattr(cls, "_fields"):
            return Parts(_namedtuple_kind(cls), (), node)
        else:
            splitter = _split_registered
        _splitters[cls] = splitter
    return splitter(node)


def is_custom(cls: type) -> bool:
    """Whether nodes of a class that `split` has met use its own flatten function."""
    return _splitters.get(cls) is _split_registered


def _label_field(cls: type) -> str | None:
    """The name of the field that holds a class's label, if it has one."""
    is_named = (cls.__module__, cls.__name__) in _WITH_NAME_AS_LABEL
    if is_named or has_role(cls, FeatureRole.TRANSLATED):
        return "name"
    return "label" if issubclass(cls, _WITH_LABEL) else None


@functools.cache
def _field_splitter(cls: type) -> Callable[[object], Parts]:
    """Makes the splitter of a Penzai struct or an Equinox module."""
    dynamic = [
        field.name
        for field in dataclasses.fields(cls)
        if field.metadata.get("pytree_node", True)
        and not field.metadata.get("static", False)
    ]
    label = _label_field(cls)

    @functools.cache
    def kind_of(static: tuple[str, ...], children: tuple[str, ...]) -> Kind:
        names = static + children

        def join(statics: Sequence[object], values: Sequence[object]) -> object:
            node: object = object.__new__(cls)
            attribute_of(node, "__dict__").update(zip(names, [*statics, *values]))  # noqa: B905
            return node

        return Kind(
            cls,
            join,
            static_steps=tuple(f".{name}" for name in static),
            child_steps=tuple(f".{name}" for name in children),
            label_at=static.index(label) if label in static else -1,
            is_effect=is_effect_type(cls),
            fields=names,
        )

    @functools.cache
    def layout(*names: str) -> tuple[Kind, _Picker, _Picker]:
        # Attributes that are not fields count as static, so a rebuilt node has them.
        children = tuple(name for name in dynamic if name in names)
        static = tuple(sorted(set(names) - set(children)))
        return kind_of(static, children), picker(static), picker(children)

    def split_fields(node: object) -> Parts:
        state = attribute_of(node, "__dict__")
        kind, pick_statics, pick_children = layout(*state)
        return new(Parts, (kind, pick_statics(state), pick_children(state)))

    return split_fields


@functools.lru_cache(maxsize=256)
def _namedtuple_kind(cls: Any) -> Kind:
    steps = tuple(f".{name}" for name in cls._fields)
    return Kind(cls, lambda _, items: cls._make(items), child_steps=steps)


@functools.lru_cache(maxsize=1024)
def _registered_kind(cls: type, steps: tuple[str, ...]) -> Kind:
    def join(statics: Sequence[object], children: Sequence[object]) -> object:
        treedef = jax.tree_util.PyTreeDef.from_node_data_and_children(
            jax.tree_util.default_registry, (cls, statics[0]), [_LEAF] * len(children)
        )
        return treedef.unflatten(children)

    return Kind(
        cls,
        join,
        static_steps=("<static data>",),
        child_steps=steps,
        mutable=True,
        is_effect=is_effect_type(cls),
    )


def _split_registered(node: object) -> Parts:
    """Takes a node apart with the function that its class has registered with JAX."""
    children, data = jax.tree_util.flatten_one_level_with_keys(node)
    keyed = list(children)
    cls: type = type(node)
    kind = _registered_kind(cls, tuple(str(key) for key, _ in keyed))
    return Parts(kind, (data,), [child for _, child in keyed])


@functools.lru_cache(maxsize=1024)
def _nnx_module_kind(
    cls: type, names: tuple[str, ...], steps: tuple[str, ...]
) -> tuple[Kind, _Picker, _Picker]:
    children = [step.strip(".[]") for step in steps]
    static = [name for name in names if name not in children]

    def join(statics: Sequence[object], values: Sequence[object]) -> object:
        node: object = object.__new__(cls)
        state = dict(zip(static + children, [*statics, *values], strict=True))
        vars(node).update({name: state[name] for name in names})
        return node

    kind = Kind(
        cls,
        join,
        static_steps=tuple(f".{name}" for name in static),
        child_steps=steps,
        mutable=True,
    )
    return kind, picker(static), picker(children)


def _split_nnx_module(node: object) -> Parts:
    """Takes an NNX module apart by its attributes.

    NNX's own flattening sorts the attributes, and hides the static ones' names.
    """
    state = vars(node)
    kind, pick_statics, pick_children = _nnx_layout(node, state)
    statics = [
        _interned(value) if _is_flax_mapping(type(value)) else value
        for value in pick_statics(state)
    ]
    return Parts(kind, statics, pick_children(state))


_NnxLayout = tuple[Kind, _Picker, _Picker]
_nnx_layouts = BoundedCache[Hashable, tuple[object, _NnxLayout]](1024)
"""Each layout, after the flags whose id is in its key."""


def _nnx_layout(node: object, state: dict[str, object]) -> _NnxLayout:
    cls: type = type(node)
    flags = state.get(NNX_CHILD_FLAGS)
    flags = _interned(flags) if _is_flax_mapping(type(flags)) else None
    key = (cls, id(flags), *state)
    if known := _nnx_layouts.get(key):
        _, layout = known
        return layout
    keyed, _ = jax.tree_util.flatten_one_level_with_keys(node)
    steps = tuple([str(step) for step, _ in keyed])
    layout = _nnx_module_kind(cls, tuple(state), steps)
    if flags is not None:
        _nnx_layouts.put(key, (flags, layout))
    return layout


def _is_flax_mapping(cls: type) -> bool:
    is_immutable = cls.__name__ in ("HashableMapping", "FrozenDict")
    return is_immutable and str(cls.__module__).startswith("flax.")


_mappings = BoundedCache[Hashable, object](256)
_mappings_by_id: dict[int, tuple[object, object]] = {}
"""Each mapping that was met, which keeps its id in use, and its interned equal."""
_MAX_MAPPING_IDS = 4096


def _interned(mapping: Any) -> object:
    """One object for equal mappings of flags, of which each NNX module has some.

    Equal blocks then have the very same statics, and so share their snapshots.
    """
    if known := _mappings_by_id.get(id(mapping)):
        _, interned = known
        return interned
    items = tuple(mapping.items())
    if any(type(k) not in (str, int) or type(v) is not bool for k, v in items):
        return mapping
    cls: type = type(mapping)
    key = (cls, items)
    interned = _mappings.get(key)
    if interned is None:
        interned = _mappings.put(key, mapping)
    if len(_mappings_by_id) > _MAX_MAPPING_IDS:
        _mappings_by_id.clear()
    _mappings_by_id[id(mapping)] = (mapping, interned)
    return interned


def split_as_jax_does(node: object) -> Parts | None:
    """What a `pz.select` sees: dicts in sorted order, and a bound method as a leaf."""
    if type(node) in (dict, collections.defaultdict):
        return _split_registered(node)
    return None if type(node) is types.MethodType else split(node)
