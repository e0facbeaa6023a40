"""Which V1 effect implementations can cross a wrapper's boundary, and how.

An implementation that can cross is flattened and rebuilt as one more kind of variable.
"""

import collections
import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

from .._base.errors import expect
from .._base.exports import public
from . import nodes
from .places import Place
from .variables import EffectImpl, VariableKind

_MAX_GROUPS = 4
_MAX_PATHS = 4

_registered: dict[type, VariableKind] = {}


@public
class EffectBoundaryError(TypeError):
    """An effect is used inside a `Jitted` and handled outside, and cannot cross.

    Examples:
        >>> strict = pj.v1.Jitted(dropout, effects="error")
        >>> pz1.de.WithRandomKeyFromArg.handling(strict)((x, jax.random.key(0)))
        Traceback (most recent call last):
        penzai_jit.EffectBoundaryError: 1 effect cannot cross this Jitted...
    """


@public
def register_effect(
    impl_type: type,
    *,
    export: Callable[[Any], Any],
    rebuild: Callable[[Any], Any],
    commit: Callable[[Any, Any], object],
) -> None:
    """Lets a custom V1 effect cross `Jitted`.

    Args:
        impl_type: The `EffectRuntimeImpl` class that the handler puts into its body.
            Subclasses need their own registration.
        export: `export(impl)` returns the implementation's state as a pytree, and
            changes nothing. Arrays in it are traced and the rest is static.
        rebuild: `rebuild(state)` returns a new `impl_type` with that state, for the
            traced body to use.
        commit: `commit(impl, state)` gives the handler's own implementation the state
            that the rebuilt one had at the end. It is skipped if nothing changed.

    Examples:
        >>> class Total(pz1.de.EffectRuntimeImpl):
        ...     def __init__(self, value): self.value = value
        >>> read = lambda impl: impl.value
        >>> pj.register_effect(Total, export=read, rebuild=Total, commit=Total.__init__)
    """
    ok = isinstance(impl_type, type) and nodes.is_effect_type(impl_type)
    fix = "Pass the class that the handler puts in place of its references."
    expect(ok, "impl_type", "a subclass of pz.de.EffectRuntimeImpl", impl_type, fix)
    for name, value in (("export", export), ("rebuild", rebuild), ("commit", commit)):
        expect(callable(value), name, "a function", value)
    _registered[impl_type] = VariableKind(
        impl_type,
        join=lambda _, children: rebuild(children[0]),
        child_steps=("<exported state>",),
        is_effect=True,
        read=export,
        write=commit,
        is_state=False,
    )


@functools.cache
def _built_in() -> dict[type, VariableKind]:
    from . import v1_effects

    return v1_effects.KINDS


def kind_of(impl: EffectImpl) -> VariableKind | None:
    """How an implementation crosses, or None if nobody has said."""
    return _registered.get(type(impl)) or _built_in().get(type(impl))


def is_plain_data(impl: EffectImpl) -> bool:
    """Whether an implementation is an immutable pytree, and so crosses as data."""
    parts = [place.parts for place in Place(impl).walk()]
    return bool(parts[0]) and not any(part.kind.mutable for part in parts if part)


def may_cross(protocol: type) -> bool:
    """False if an effect has implementations, and none of their classes can cross."""
    pending: list[Any] = [nodes.v1_class("EffectRuntimeImpl")]
    can_cross = []  # For each of the effect's implementations.
    while pending:
        cls = pending.pop()
        pending += cls.__subclasses__()
        if not inspect.isabstract(cls) and cls.effect_protocol() is protocol:
            is_known = cls in _registered or cls in _built_in()
            can_cross.append(is_known or jax.tree_util.is_tree_node(cls))
    return any(can_cross) or not can_cross


def boundary_error(
    refused: Sequence[tuple[str, EffectImpl]], fix: str
) -> EffectBoundaryError:
    """The error for some paths and implementations, short enough for one screen."""
    groups = collections.defaultdict(list)
    for path, impl in refused:
        groups[impl.effect_protocol().__name__, impl.handler_id()].append(path)
    plural = "" if len(refused) == 1 else "s"
    lines = [f"{len(refused)} effect{plural} cannot cross this Jitted."]
    for (effect, handler), paths in list(groups.items())[:_MAX_GROUPS]:
        lines.append(f"  {effect}, handler {handler!r}:")
        lines += [f"    {path}" for path in paths[:_MAX_PATHS]]
        if len(paths) > _MAX_PATHS:
            lines.append(f"    and {len(paths) - _MAX_PATHS} more")
    if len(groups) > _MAX_GROUPS:
        more = len(groups) - _MAX_GROUPS
        lines.append(f"  and {more} more handlers; pj.effect_report(model) lists all")
    return EffectBoundaryError("\n".join([*lines, fix]))


def check(impls: Sequence[EffectImpl], mode: str, places: Iterable[Place]) -> None:
    """Raises if a wrapper's `effects` option is `mode` and some may not cross it."""
    stuck = {
        id(impl) for impl in impls if kind_of(impl) is None and not is_plain_data(impl)
    }
    refused = set(map(id, impls)) if mode == "error" else stuck
    if refused:
        other_fix = "call pj.register_effect" if stuck else 'pass effects="carry"'
        raise boundary_error(
            [(place.path, place.node) for place in places if id(place.node) in refused],
            f"Move the handler inside with pj.enclose_handlers(model), or {other_fix}.",
        )
