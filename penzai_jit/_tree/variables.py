"""Reads, writes and copies the variables of Penzai and of Flax NNX."""

import dataclasses
import functools
import operator
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, cast

from penzai.core import variables as pz_variables
from penzai.core.variables import AbstractVariable as Variable

from .._base.internals import RAW_VALUE, raw_value
from . import nodes
from .nodes import Kind, Parts

if TYPE_CHECKING:
    from penzai.deprecated.v1.data_effects import effect_base

EffectImpl: TypeAlias = "effect_base.EffectRuntimeImpl"
"""What a V1 handler puts into its body while that runs."""


nnx_value = operator.methodcaller("get_raw_value")


class Update(NamedTuple):
    """A value that a traced run has given to a variable or an effect."""

    value: object
    time: int = 0
    """Puts in order the updates of side outputs, which may share one list."""


@dataclasses.dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class VariableKind(Kind):
    """The kind of an object that a call may change: a variable or a V1 effect."""

    read: Callable[[Variable], object]  # Its value, which is its one child.
    write: Callable[[Variable, Any], object]  # Applies an update.
    is_state: bool  # Whether `donate_state` may donate its value.
    updates: Callable[[Variable], Sequence[Update]] | None = None
    """Lists a traced copy's updates. Without it, a new value is the one update."""
    owner: Callable[[Variable], object] | None = None
    """The object that holds its state, if several can share one."""


def is_variable(value: object) -> bool:
    return isinstance(value, Variable) or nodes.is_nnx_variable_type(type(value))


def name_of(var: Variable) -> str:
    return repr(getattr(var, "label", None) or type(var).__name__)


def is_standard(var: Variable) -> bool:
    """Whether `var` keeps its value the way `Parameter` and `StateVariable` do."""
    return getattr(type(var), "value", None) is pz_variables.LabeledVariable.value


def split_variable(var: Variable) -> Parts:
    """A variable as a node, whose one child is its current value."""
    cls = var.__class__
    if not is_standard(var):
        if nodes.is_nnx_variable_type(cls):
            metadata = var.get_metadata()
            kind = _nnx_kind(cls, *metadata)
            return Parts(kind, [*metadata.values()], (nnx_value(var),))
        return Parts(_protocol_kind(cls), (), (var.freeze(),))
    state = vars(var)
    kind, names = _standard_kind(cls, *state)
    return nodes.new(Parts, (kind, [state[name] for name in names], (raw_value(var),)))


def split_with_values(node: object) -> Parts | None:
    """As `nodes.split`, for a walk that goes on into the values of variables."""
    return split_variable(node) if is_variable(node) else nodes.split(node)


def kind_of(var: Variable) -> VariableKind:
    return cast(VariableKind, split_variable(var).kind)


def _set_raw_value(var: Variable, value: object) -> None:
    setattr(var, RAW_VALUE, value)


@functools.lru_cache(maxsize=256)
def _standard_kind(cls: type, *attributes: str) -> tuple[VariableKind, list[str]]:
    """The kind of a variable with these attributes, and the names of its statics."""
    names = [name for name in attributes if name != RAW_VALUE]

    def join(statics: Sequence[object], children: Sequence[object]) -> Variable:
        var: Variable = object.__new__(cls)
        for name, value in zip(names, statics, strict=True):
            setattr(var, name, value)
        _set_raw_value(var, children[0])
        return var

    kind = VariableKind(
        cls,
        join,
        static_steps=tuple(f".{name}" for name in names),
        child_steps=(".value",),
        label_at=names.index("label"),
        fields=(*names, RAW_VALUE),
        read=raw_value,
        write=_set_raw_value,
        is_state=not issubclass(cls, pz_variables.Parameter),
    )
    return kind, names


@functools.lru_cache(maxsize=256)
def _protocol_kind(cls: type) -> VariableKind:
    """The kind of a variable that we can reach only by Penzai's public methods."""
    return VariableKind(
        cls,
        join=lambda _, children: children[0].unfreeze_as_copy(),
        child_steps=(".freeze()",),
        read=lambda var: var.freeze(),
        write=lambda var, value: var.update(value),
        is_state=not issubclass(cls, pz_variables.Parameter),
    )


@functools.lru_cache(maxsize=256)
def _nnx_kind(cls: type[Variable], *names: str) -> VariableKind:
    def join(statics: Sequence[object], children: Sequence[object]) -> Variable:
        return cls.from_metadata(children[0], dict(zip(names, statics, strict=True)))

    return VariableKind(
        cls,
        join,
        static_steps=tuple(f".{name}" for name in names),
        child_steps=(".value",),
        read=nnx_value,
        # Raw, because the copy has run any hooks. NNX still checks the trace level.
        write=lambda var, value: var.set_raw_value(value),
        is_state=not issubclass(cls, sys.modules["flax.nnx"].Param),
    )
