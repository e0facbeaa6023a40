"""Adds the layer's path to an error, and a fix if tracing itself is the cause."""

import re
import traceback
from collections.abc import Iterable, Iterator, Sequence

import jax
from penzai.core import variables as pz_variables

from .._base.tracebacks import RAISED_IN, has_path
from .._signature.call import ROOT, Call
from .._tree import effects, paths
from .._tree.place_names import PlaceNames
from .._tree.places import Place
from .._tree.variables import EffectImpl, Variable, is_variable, kind_of, name_of

TRACER_ERRORS = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)

_LAYER_PATH = re.compile(r"layer at (\.body[^\s,]*)")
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
    """The first argument of each frame of a traceback, which in a method is `self`."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_argcount:
            yield frame.f_locals.get(frame.f_code.co_varnames[0])


def annotate(
    error: Exception,
    call: Iterable[Place],
    inputs: paths.Roots,
    *,
    traced: Sequence[int] = (),
) -> None:
    """Changes an error in place, so that its type and its traceback stay.

    Args:
        error: What a body has raised.
        call: The places of the body, which comes first, and of its arguments.
        inputs: Describes the trace's arrays, which JAX's errors know only by number.
        traced: The positions of the arrays that JAX has been given.
    """
    if inputs and isinstance(error, TRACER_ERRORS):
        arrays = paths.array_places(inputs)
        _name_inputs(error, [arrays[position].path for position in traced])
    if has_path(error):
        return  # A region inside this layer has given a longer path.
    places = list(call)
    owners = list(_first_arguments(error))
    path = _path_of_layer(places, owners)
    error.add_note(RAISED_IN + path)
    path = _path_of_slot(places, owners, default=path)
    if isinstance(error, pz_variables.UnboundVariableError):
        advice = _UNBOUND
    elif isinstance(error, TRACER_ERRORS):
        advice = _NEEDS_VALUE
    else:
        return
    error.args = (f"{advice.format(path=path)}\n\n{error}",)


def name_layer(error: BaseException, call: Call, path: str) -> None:
    """Adds the name of the layer whose path an error gives, if the layer has one."""
    if path != ROOT:  # Only the outermost model can number its blocks.
        return
    notes = getattr(error, "__notes__", [])
    message = error.args[0] if error.args else ""
    # The name comes right after the last text with a path, and so before JAX's notes.
    for position, text in reversed(list(enumerate([message, *notes]))):
        if match := isinstance(text, str) and _LAYER_PATH.search(text):
            if layer := PlaceNames(call.body.spec, ROOT).describe_layer(match[1]):
                note = f"That is {layer}."
                error.__notes__ = [*notes[:position], note, *notes[position:]]
            return


def _path_of_layer(places: Sequence[Place], owners: Sequence[object]) -> str:
    """The path of the layer that raised: the last one that is the `self` of a frame."""
    path = places[0].path
    for owner in filter(callable, owners):
        candidates = [place.path for place in places if place.node is owner]
        # A layer may stand in several places. It was called by the one before.
        inside = [candidate for candidate in candidates if candidate.startswith(path)]
        if candidates:
            path = (inside or candidates)[0]
    return path


def _path_of_slot(
    places: Sequence[Place], owners: Sequence[object], *, default: str
) -> str:
    """The path of the last unbound slot that is the `self` of a frame."""
    path = default
    for owner in owners:
        # Not `isinstance`, which may run the code of an object that is only half built.
        if issubclass(type(owner), pz_variables.AbstractVariableSlot):
            for place in places:
                if type(place.node) is type(owner) and place.node == owner:
                    path = place.path
                    break
    return path


def _name_inputs(error: Exception, names: list[str]) -> None:
    def name(match: re.Match[str]) -> str:
        position = int(match[1])
        return names[position] if position < len(names) else match[0]

    error.args = (re.sub(r"\binputs\[(\d+)\]", name, str(error)),)


def check_hidden_effects(hidden: Sequence[tuple[str, EffectImpl]]) -> None:
    """Refuses effects that the body reaches only by a global or a closure."""
    if hidden:
        fix = "Make the layer that has the effect the body or an argument of Jitted."
        raise effects.boundary_error(hidden, fix)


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
        names = ", ".join(list(dict.fromkeys(lost))[:3])
        if len(lost) > 3:
            names += ", ..."
        advice = _STATE_IS_GONE.format(names=names)
        error.args = (f"{advice}\n\n{error}".rstrip(),)
