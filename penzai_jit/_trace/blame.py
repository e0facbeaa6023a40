"""Adds a path and a fix to the errors that tracing itself causes."""

import traceback
from collections.abc import Iterable
from typing import Any

import jax
from penzai.core import variables as pz_variables

from .._signature.call import Call
from .._tree import effects
from .._tree.places import Place

TRACER_ERRORS = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)

_NEEDS_VALUE = """\
The layer at {path} needs the value of an array, but Jitted traces it without values.
Choose between values with `jnp.where` or `jax.lax.cond`, or pass a Python number or \
bool, which stays static. To debug with real values, call it inside \
`with pj.config(enabled=False):`."""
_UNBOUND = """\
The variable at {path} is an unbound slot.
Bind the variables first, with `pz.bind_variables(model, variables)`, or build the \
model with an `init_base_rng`."""
_MARK = "_penzai_jit_path"


class HiddenWriteError(ValueError):
    """The body wrote a variable that is not part of the call."""


def _first_arguments(error: BaseException) -> list[Any]:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return [
        frame.f_locals.get(frame.f_code.co_varnames[0])
        for frame in frames
        if frame.f_code.co_argcount
    ]


def annotate(error: Exception, call: Iterable[Place]) -> None:
    """Extends the message in place, so that the type and the traceback stay."""
    is_unbound = isinstance(error, pz_variables.UnboundVariableError)
    if hasattr(error, _MARK) or not (is_unbound or isinstance(error, TRACER_ERRORS)):
        return
    places = list(call)
    layers = {id(x.node): x.path for x in reversed(places) if callable(x.node)}
    path = places[0].path
    for owner in _first_arguments(error):
        if isinstance(owner, pz_variables.AbstractVariableSlot):
            slots = (x for x in places if type(x.node) is type(owner))
            path = next((x.path for x in slots if x.node == owner), path)
        else:
            path = layers.get(id(owner), path)
    advice = (_UNBOUND if is_unbound else _NEEDS_VALUE).format(path=path)
    error.args = (f"{advice}\n\n{error}",)
    setattr(error, _MARK, path)


def check_hidden_effects(call: Call, path: str) -> None:
    found = [
        (call.describe(snapshot, origin, path), impl)
        for snapshot in call.snapshots()
        for impl, origin in snapshot.effects
    ]
    if found:
        raise effects.boundary_error(
            found,
            "Make the layer that has the effect the body or an argument of Jitted.",
        )


def hidden_write(var: Any, origin: str, path: str) -> HiddenWriteError:
    label = getattr(var, "label", None) or var.get_slot()
    return HiddenWriteError(
        f"The layer at {path} wrote the variable {label!r}, which it reaches only "
        f"through {origin}. Jitted cannot carry that write out of the compiled "
        "program, and has left the variable as it was.\nMake the variable a field of a "
        "layer, or pass it as an argument."
    )
