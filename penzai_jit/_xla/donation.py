"""Chooses the inputs that give up their memory to a call's outputs."""

import collections
from typing import NamedTuple

from jax.extend import core as jex_core

from .._base.aliases import DonateMode
from .._base.tracebacks import warn
from .._graph.graph import Graph
from .._graph.pieces import Pieces
from .._trace.trace import Trace
from .._tree import paths
from .._tree.variables import VariableKind

Donations = dict[int, int]
"""From the register of each input that may be donated, to that of its output."""

_MAX_SHOWN_PATHS = 3


class DonationPolicy(NamedTuple):
    """What a wrapper may donate.

    Attributes:
        state: Its `donate_state` option, for the old values of state variables.
        arrays: Its `donate` option, for the arrays of the body and the arguments.
    """

    state: bool
    arrays: DonateMode


def choose_donations(pieces: Pieces, trace: Trace, policy: DonationPolicy) -> Donations:
    """Pairs inputs with outputs of their type. It may add a piece that copies state."""
    donations: Donations = {}
    if policy.state:
        _unalias(pieces, trace)
        for register, output in trace.results.donations.items():
            donations[register] = pieces.outputs[output]
    if policy.arrays == "none":
        return donations

    outputs = set(pieces.outputs)
    donatable = _donatable_inputs(trace, policy.arrays)
    donations |= _pair_at_last_use(
        pieces,
        inputs=donatable.keys() - outputs - donations.keys(),
        outputs=outputs - set(donations.values()),
    )
    unusable = [
        path
        for register, path in donatable.items()
        if register not in donations and register not in outputs
    ]
    if unusable and policy.arrays.startswith("warn"):
        _warn_of_unusable(unusable)
    return donations


def _pair_at_last_use(
    pieces: Pieces, *, inputs: set[int], outputs: set[int]
) -> Donations:
    """Gives each input an output that is made by the last piece which reads it."""
    donations = {}
    waiting = set(inputs)
    for piece in reversed(pieces.in_order):
        # The piece's outputs that have no input yet, by shape and dtype.
        free: dict[object, collections.deque[int]]
        free = collections.defaultdict(collections.deque)
        for register in piece.outputs:
            if register in outputs:
                aval = pieces.avals[register]
                free[aval.shape, aval.dtype].append(register)
        for register in sorted(waiting.intersection(piece.inputs)):
            aval = pieces.avals[register]
            if fitting := free[aval.shape, aval.dtype]:
                donations[register] = fitting.popleft()
        waiting.difference_update(piece.inputs)
    return donations


def _warn_of_unusable(unusable: list[str]) -> None:
    shown = ", ".join(unusable[:_MAX_SHOWN_PATHS])
    if len(unusable) > _MAX_SHOWN_PATHS:
        shown += f" and {len(unusable) - _MAX_SHOWN_PATHS} more"
    warn(
        f"Some donated buffers were not usable: {shown}. No "
        "result of that shape and dtype is made by the last program that reads "
        'each.\nReturn their updates, or pass donate="all" to allow this.'
    )


def _donatable_inputs(trace: Trace, mode: DonateMode) -> dict[int, str]:
    """The position and path of each array that the caller will not need again."""
    spared = 2 if mode.endswith("except-first") else 0  # The body, and one argument.
    donatable = {}
    position = 0
    for index, root in enumerate(trace.roots):
        for place in paths.array_places([root]):
            kinds = [above.parts.kind for above in place.lineage() if above.parts]
            is_in_variable = any(isinstance(kind, VariableKind) for kind in kinds)
            is_still_held = is_in_variable and position not in trace.results.replaced
            if index >= spared and not is_still_held:
                donatable[position] = place.path
            position += 1
    return donatable


def _unalias(pieces: Pieces, trace: Trace) -> None:
    """Copies new state that shares its buffer, and any result that is old state.

    A later call may donate the first, and this call donates the second.
    """
    graph = trace.graph
    results = trace.results
    outputs = pieces.outputs
    uses = collections.Counter([*outputs, *range(len(graph.invars))])
    shared_state = [i for i in results.state_outputs if uses[outputs[i]] > 1]
    old_state = [i for i, source in enumerate(outputs) if source in results.donations]
    aliased = list(dict.fromkeys(shared_state + old_state))
    if not aliased:
        return
    invars = [jex_core.Var(graph.outvars[i].aval) for i in aliased]
    identity = Graph(invars, [], invars)
    copies = pieces.add(identity, [outputs[i] for i in aliased], "")
    for index, register in zip(aliased, copies, strict=True):
        outputs[index] = register
