"""Chooses the inputs that give up their memory to a call's outputs."""

import collections
from collections import deque
from typing import NamedTuple

from jax.extend import core as jex_core

from .._base.aliases import DonateMode
from .._base.tracebacks import warn
from .._graph.graph import Graph
from .._graph.pieces import Pieces
from .._trace.trace import Trace
from .._tree import paths
from .._tree.variables import VariableKind


class Offer(NamedTuple):
    """A wrapper's `donate_state` and `donate`."""

    state: bool
    arrays: DonateMode


def donations(pieces: Pieces, trace: Trace, offer: Offer) -> dict[int, int]:
    """From the register of each input that may be donated, to that of its output."""
    found = {}
    if offer.state:
        _unalias(pieces, trace)
        found = {i: pieces.outputs[k] for i, k in trace.results.donations.items()}
    if offer.arrays == "none":
        return found
    outputs, unused = set(pieces.outputs), _offered(trace, offer.arrays)
    free = outputs - set(found.values())
    waiting = unused.keys() - outputs - found.keys()
    for piece in reversed(pieces.in_order):
        fitting = collections.defaultdict[object, deque[int]](deque)
        for register in filter(free.__contains__, piece.outputs):
            aval = pieces.avals[register]
            fitting[aval.shape, aval.dtype].append(register)
        for register in sorted(waiting.intersection(piece.inputs)):  # Its last use.
            aval = pieces.avals[register]
            if queue := fitting[aval.shape, aval.dtype]:
                found[register] = queue.popleft()
        waiting.difference_update(piece.inputs)
    lost = [path for i, path in unused.items() if i not in found and i not in outputs]
    if lost and offer.arrays.startswith("warn"):
        more = f" and {len(lost) - 3} more" * (len(lost) > 3)
        warn(
            f"Some donated buffers were not usable: {', '.join(lost[:3])}{more}. No "
            "result of that shape and dtype is made by the last program that reads "
            'each.\nReturn their updates, or pass donate="all" to allow this.'
        )
    return found


def _offered(trace: Trace, mode: DonateMode) -> dict[int, str]:
    """The position and path of each array that the caller will not need again."""
    found, position = {}, 0
    spared = 2 if mode.endswith("except-first") else 0  # The body, and one argument.
    for index, root in enumerate(trace.roots):
        for place in paths.array_places([root]):
            kinds = [x.parts.kind for x in place.lineage() if x.parts]
            is_held = any(isinstance(kind, VariableKind) for kind in kinds)
            if index >= spared and (not is_held or position in trace.results.replaced):
                found[position] = place.path
            position += 1
    return found


def _unalias(pieces: Pieces, trace: Trace) -> None:
    """Copies new state that shares its buffer, and any result that is old state.

    A later call may donate the first, and this call donates the second.
    """
    graph, results, outputs = trace.graph, trace.results, pieces.outputs
    uses = collections.Counter([*outputs, *range(len(graph.invars))])
    aliased = [i for i in results.state_outputs if uses[outputs[i]] > 1]
    returned = (i for i, reg in enumerate(outputs) if reg in results.donations)
    if aliased := list(dict.fromkeys([*aliased, *returned])):
        invars = [jex_core.Var(graph.outvars[i].aval) for i in aliased]
        given = [outputs[i] for i in aliased]
        copies = pieces.add(Graph(invars, [], invars), given, "")
        for index, register in zip(aliased, copies, strict=True):
            outputs[index] = register
