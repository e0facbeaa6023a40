"""Adds the layer's path to an error, and a fix if tracing itself is the cause."""

import traceback
from collections.abc import Iterable, Iterator

import jax
from penzai.core import variables as pz_variables

from .._base.tracebacks import RAISED_IN, has_path
from .._signature.call import Call
from .._tree import effects
from .._tree.places import Place
from .._tree.variables import Variable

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


class HiddenWriteError(ValueError):
    """The body wrote a variable that is not part of the call."""


def _first_arguments(error: BaseException) -> Iterator[object]:
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_argcount:
            yield frame.f_locals.get(frame.f_code.co_varnames[0])


def annotate(error: Exception, call: Iterable[Place]) -> None:
    """Changes the error in place, so that its type and its traceback stay."""
    if has_path(error):
        return  # A region inside this layer has given a longer path.
    places = list(call)
    layers = {id(x.node): x.path for x in reversed(places) if callable(x.node)}
    path = places[0].path
    owners = list(_first_arguments(error))
    for owner in owners:
        path = layers.get(id(owner), path)
    error.add_note(RAISED_IN + path)
    for slot in (x for x in owners if isinstance(x, pz_variables.AbstractVariableSlot)):
        slots = (x for x in places if type(x.node) is type(slot) and x.node == slot)
        path = next((x.path for x in slots), path)
    is_unbound = isinstance(error, pz_variables.UnboundVariableError)
    if is_unbound or isinstance(error, TRACER_ERRORS):
        advice = (_UNBOUND if is_unbound else _NEEDS_VALUE).format(path=path)
        error.args = (f"{advice}\n\n{error}",)


def check_hidden_effects(call: Call, path: str) -> None:
    found = [
        (call.describe(snapshot, origin, path), impl)
        for snapshot in call.snapshots()
        for impl, origin in snapshot.effects
    ]
    if found:
        fix = "Make the layer that has the effect the body or an argument of Jitted."
        raise effects.boundary_error(found, fix)


def hidden_write(var: Variable, origin: str, path: str) -> HiddenWriteError:
    label = getattr(var, "label", None) or var.get_slot()
    return HiddenWriteError(
        f"The layer at {path} wrote the variable {label!r}, which it reaches only "
        f"through {origin}. Jitted cannot carry that write out of the compiled "
        "program, and has left the variable as it was.\nMake the variable a field of a "
        "layer, or pass it as an argument."
    )
