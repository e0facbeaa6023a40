"""How the requests and references of V1's four effects turn into each other.

A handler does not remember which requests it was meant to take, so its references are
the evidence.
"""

from typing import Any

from penzai.deprecated.v1 import pz
from penzai.deprecated.v1.data_effects import (
    local_state,
    random,
    side_input,
    side_output,
)

from ..._base.exports import pickled
from ..._tree.places import Place
from .survey import handler_of, is_reference

_RANDOM_HANDLERS = (
    random.WithFrozenRandomState,
    random.WithRandomKeyFromArg,
    random.WithStatefulRandomKey,
)
_STATE_REQUESTS = (
    local_state.FrozenLocalStateRequest,
    local_state.InitialLocalStateRequest,
    local_state.SharedLocalStateRequest,
)


def request_for(reference: object) -> object:
    """The request that a reference was made from, or None for a custom effect.

    A state has lost its value, so it asks to share one.
    """
    if isinstance(reference, random.HandledRandomRef):
        return random.RandomRequest()
    if isinstance(reference, side_input.HandledSideInputRef):
        return side_input.SideInputRequest(reference.tag)
    if isinstance(reference, side_output.HandledSideOutputRef):
        return side_output.SideOutputRequest(reference.tag)
    if isinstance(reference, local_state.HandledLocalStateRef):
        return local_state.SharedLocalStateRequest(reference.name, reference.category)
    return None


def reference_for(request: object, place: Place, at: Place) -> Any:
    """The reference to the handler `at` some place, or None if that cannot take it."""
    handler = at.node
    if type(request) is random.RandomRequest and isinstance(handler, _RANDOM_HANDLERS):
        return random.HandledRandomRef(handler.handler_id)
    if isinstance(request, side_input.SideInputRequest):
        tags = vars(handler).get(
            "side_input_tags", vars(handler).get("side_inputs", ())
        )
        if request.tag in tags:
            return side_input.HandledSideInputRef(handler.handler_id, request.tag)
    if isinstance(request, side_output.SideOutputRequest):
        is_collector = isinstance(handler, side_output.CollectingSideOutputs)
        if is_collector and not _passes_on(at, request.tag):
            return side_output.HandledSideOutputRef(handler.handler_id, request.tag)
    if isinstance(request, _STATE_REQUESTS):
        if isinstance(handler, local_state.WithFunctionalLocalState):
            return _state_reference(request, place, at)
    return None


def _references(at: Place, cls: type) -> list[tuple[Any, Place | None]]:
    """The references of a class inside a handler, each with its own handler."""
    places = (x for x in at.walk() if is_reference(x.node) and isinstance(x.node, cls))
    return [(x.node, handler_of(x)) for x in places]


def _passes_on(at: Place, tag: object) -> bool:
    """Whether a handler leaves a side output with this tag to one further out."""
    return any(
        x.tag == tag and owner is not None and len(owner.route) < len(at.route)
        for x, owner in _references(at, side_output.HandledSideOutputRef)
    )


def _state_reference(request: Any, place: Place, at: Place) -> object:
    references = _references(at, local_state.HandledLocalStateRef)
    handled = [x for x, owner in references if owner and owner.route == at.route]
    alike = [x for x in handled if x.category == request.category]
    if isinstance(request, local_state.SharedLocalStateRequest):
        fits = any(x.name == request.name for x in alike)
    else:
        fits = bool(alike) or not handled
    name = request.name
    if name is None:  # An older state may have been named after this place.
        name = place.path[len(at.path + ".body") :]
        while any(x.name == name for x in handled):
            name += "'"
    if not fits:
        return None
    return local_state.HandledLocalStateRef(
        handler_id=at.node.handler_id,
        category=request.category,
        name=name,
        was_explicitly_named=request.name is not None,
    )


def initial_state(request: object) -> tuple[object] | None:
    if isinstance(request, local_state.InitialLocalStateRequest):
        return (request.state_initializer(),)
    if isinstance(request, local_state.FrozenLocalStateRequest):
        return (request.state,)
    return None


@pickled
@pz.pytree_dataclass(has_implicitly_inherited_fields=True)
class WithInitialStates(local_state.WithFunctionalLocalState):
    """Has the first values of the states that were connected after it was made.

    The caller's dict lacks those until it has come back from a call.
    """

    initial_states: dict[str, object]

    @pz.unchecked_layer_call
    def __call__(self, argument: tuple[object, dict[str, object]]) -> object:
        inner, states = argument
        plain = local_state.WithFunctionalLocalState(self.handler_id, self.body)
        return plain((inner, self.initial_states | states))

    def input_structure(self) -> object:
        return pz.chk.Wildcard("input to body"), pz.chk.Wildcard("old states")


def with_initial_states(handler: Any, states: dict[str, tuple[object]]) -> object:
    values = vars(handler).get("initial_states", {})
    values = values | {name: value for name, (value,) in states.items()}
    return WithInitialStates(handler.handler_id, handler.body, values)
