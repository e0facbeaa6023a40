"""Runs a forward with JAX."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from penzai import pz

from .._base.aliases import Arrays
from .._foreign.base import LINK
from .._trace.stand_ins import StandIn
from .._tree.variables import is_variable
from . import ops
from .matching import MismatchError, Slots
from .program import Access, CustomGradient, ForwardStep, ModuleCall, OperationCall
from .structure import build

_RESULT_FIX = (
    "Make the edit return what the module does, in the same shapes and dtypes."
)


class Link(NamedTuple):
    """What a parent tells a child beside its arguments.

    Attributes:
        forward: The digest of the forward to run.
        values: Those that the child gets without an argument.
        reply: A variable for those that the parent gets without a result.
    """

    forward: str
    values: tuple[object, ...]
    reply: pz.StateVariable[tuple[object, ...] | None] | None


def run(steps: Iterable[ForwardStep], layer: object, slots: Slots) -> None:
    """Fills `slots` step by step, with the weights and children of `layer`."""
    bounds = ops.KnownBounds()
    for step in steps:
        match step:
            case OperationCall():
                args = slots.value_of(step.args)
                kwargs = {name: slots.value_of(x) for name, x in step.kwargs}
                results = ops.apply(step.name, args, kwargs, step.dtypes, bounds)
                slots.values.update(zip(step.results, results, strict=True))
            case Access():
                _access(step, layer, slots)
            case ModuleCall():
                _call(step, slots)
            case CustomGradient():
                _with_custom_gradient(step, slots)


def _access(step: Access, layer: Any, slots: Slots) -> None:
    *parents, last = step.path
    name = ".".join(step.path)
    if step.kind == "constant":
        slots.values[step.slot] = layer.constants[int(last)]
        return
    try:
        for parent in parents:
            layer = layer.children[parent]
            if type(layer) is StandIn:
                layer = layer.opened()
        members = layer.children if step.kind == "module" else layer.weights
        member = members[last]
    except (AttributeError, KeyError, TypeError):
        raise MismatchError(
            f"uses {name!r}, which an edit has removed.\nKeep the layers on that path, "
            "and change their results with `pj.after`."
        ) from None
    if step.kind == "write":
        if not is_variable(member):
            raise MismatchError(
                f"writes to {name!r}, which is frozen.\nLeave it a variable, or call "
                "`.eval()` on the module and translate it again."
            )
        member.value = jax.lax.stop_gradient(slots.values[step.slot])
    elif step.kind == "module":
        slots.values[step.slot] = member
    else:
        value = jnp.asarray(getattr(member, "value", member))
        slots.values[step.slot] = value
        if value.shape != step.shape:
            raise MismatchError(
                f"needs {name!r} to have the shape {step.shape}, not {value.shape}.\n"
                "To change a size, change the torch module and translate it again."
            )


def _call(step: ModuleCall, slots: Slots) -> None:
    child = slots.values[step.layer]
    name = ".".join(step.path)
    args = build(step.args, slots.value_of)
    kwargs = build(step.kwargs, slots.value_of)
    reply = pz.StateVariable(None, label=LINK) if step.received else None
    original = child.block.span.block if type(child) is StandIn else child
    forwards = getattr(original, "forwards", None)
    has_choice = len(getattr(forwards, "variants", ())) > 1
    if step.sent or step.received or has_choice:
        kwargs[LINK] = Link(step.forward, tuple(slots.value_of(step.sent)), reply)
    result = child(*args, **kwargs)
    slots.take_result(step.result, result, f"the result of {name!r}")
    slots.check(step.types, _RESULT_FIX)
    if reply is not None:
        if reply.value is None:
            raise MismatchError(
                f"needs a value that {name!r} leaves in an attribute, a cache or an "
                "argument, and the layer in its place left none.\nKeep that layer, and "
                "change its result with `pj.after`."
            )
        slots.values.update(zip(step.received, reply.value, strict=True))


def _with_custom_gradient(step: CustomGradient, slots: Slots) -> None:
    def read(indices: Iterable[int]) -> list[jax.Array]:
        return [slots.values[i] for i in indices]

    saved = {i: slots.values[i] for i in step.saved}
    arrays = {i: x for i, x in saved.items() if isinstance(x, jax.Array)}
    numbers = tuple((i, x) for i, x in saved.items() if i not in arrays)
    outputs, arrays = jax.lax.stop_gradient((read(step.outputs), arrays))
    results = _attach(step, numbers, read(step.inputs), outputs, arrays)
    slots.values.update(zip(step.results, results, strict=True))


_Numbers = tuple[tuple[int, float], ...]
"""The saved values that are no arrays, each after its slot."""
_BySlot = dict[int, jax.Array]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attach(
    step: CustomGradient, numbers: _Numbers, inputs: Arrays, outputs: Arrays, _: _BySlot
) -> Arrays:
    """Returns `outputs`, with the derivative by `inputs` that `step` defines."""
    return outputs


def _attach_forward(
    step: CustomGradient,
    numbers: _Numbers,
    inputs: Arrays,
    outputs: Arrays,
    saved: _BySlot,
) -> tuple[Arrays, _BySlot]:
    if step.steps is None:
        raise NotImplementedError(
            f"The `backward` of {step.name} could not be translated, so this model has "
            "no gradient through it.\nName the module that calls it in `in_torch`."
        )
    return outputs, saved


def _attach_backward(
    step: CustomGradient, numbers: _Numbers, saved: _BySlot, cotangents: Arrays
) -> tuple[list[jax.Array | None], None, None]:
    slots = Slots()
    slots.values = dict(zip(step.cotangents, cotangents, strict=True))
    slots.values |= saved | dict(numbers)
    run(step.steps or (), None, slots)
    gradients = [None if i is None else slots.values[i] for i in step.gradients]
    return gradients, None, None


_attach.defvjp(_attach_forward, _attach_backward)
