"""Adds the layer's path to an error, and a fix if tracing itself is the cause."""

import re
import traceback
from collections.abc import Iterable, Iterator, Sequence

import jax
from penzai.core import variables as pz_variables

from .._base.tracebacks import RAISED_IN, has_path
from .._tree import effects, paths
from .._tree.places import Place
from .._tree.variables import EffectImpl, Variable, is_variable, kind_of, name_of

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
_STATE_IS_GONE = """\
The state in the variables {names} is gone: it was donated to a call that did not \
finish, or that wrote to other variables.
Set their values again, or make a new cache. Without donation a call can be \
interrupted safely."""


class HiddenWriteError(ValueError):
    """The body wrote a variable that is not part of the call."""


def _first_arguments(error: BaseException) -> Iterator[object]:
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_argcount:
            yield frame.f_locals.get(frame.f_code.co_varnames[0])


def annotate(error: Exception, call: Iterable[Place], inputs: paths.Roots) -> None:
    """Changes the error in place, so that its type and its traceback stay.

    The layer that raised it is the last one that is the `self` of a frame. `inputs`
    describes the arrays of the trace, which JAX's own errors know only by number.
    """
    if inputs and isinstance(error, TRACER_ERRORS):
        _name_inputs(error, [x.path for x in paths.array_places(inputs)])
    if has_path(error):
        return  # A region inside this layer has given a longer path.
    places, owners = list(call), list(_first_arguments(error))
    path = places[0].path
    for owner in filter(callable, owners):
        found = [x.path for x in places if x.node is owner]
        # A layer may stand in several places. It was called by the one before.
        path = next(
            (x for x in found if x.startswith(path)), found[0] if found else path
        )
    error.add_note(RAISED_IN + path)
    # Not `isinstance`, which may run the code of an object that is only half built.
    base = pz_variables.AbstractVariableSlot
    for slot in (x for x in owners if issubclass(type(x), base)):
        slots = (x for x in places if type(x.node) is type(slot) and x.node == slot)
        path = next((x.path for x in slots), path)
    is_unbound = isinstance(error, pz_variables.UnboundVariableError)
    if is_unbound or isinstance(error, TRACER_ERRORS):
        advice = (_UNBOUND if is_unbound else _NEEDS_VALUE).format(path=path)
        error.args = (f"{advice}\n\n{error}",)


def _name_inputs(error: Exception, names: list[str]) -> None:
    def name(match: re.Match[str]) -> str:
        return names[int(match[1])] if int(match[1]) < len(names) else match[0]

    error.args = (re.sub(r"\binputs\[(\d+)\]", name, str(error)),)


def check_hidden_effects(found: Sequence[tuple[str, EffectImpl]]) -> None:
    if found:
        fix = "Make the layer that has the effect the body or an argument of Jitted."
        raise effects.boundary_error(found, fix)


def hidden_write(var: Variable, origin: str, path: str) -> HiddenWriteError:
    return HiddenWriteError(
        f"The layer at {path} wrote the variable {name_of(var)}, which it reaches only "
        f"through {origin}. Jitted cannot carry that write out of the compiled "
        "program, and has left the variable as it was.\nMake the variable a field of a "
        "layer, or pass it as an argument."
    )


def note_lost_state(error: BaseException, variables: Iterable[Variable]) -> None:
    """Adds to the error that state was donated and not yet replaced, if it was."""
    lost = [
        name_of(var)
        for var in filter(is_variable, variables)
        for array in jax.tree.leaves(kind_of(var).read(var))
        if isinstance(array, jax.Array) and array.is_deleted()
    ]
    if lost:
        names = ", ".join(list(dict.fromkeys(lost))[:3]) + ", ..." * (len(lost) > 3)
        advice = _STATE_IS_GONE.format(names=names)
        error.args = (f"{advice}\n\n{error}".rstrip(),)
