"""How a region appears in its parent's graph: as an inner `jit` with a name of ours."""

import contextlib
import itertools
from typing import NamedTuple

import jax

from .._base.aliases import Aval, Eqn
from .._base.caches import per_object
from .._base.events import PROGRAM_PREFIX
from .._base.internals import scope_names
from .graph import Graph, jit
from .plan import Instruction, Plan

_CUT, _FUSED = "region", "fused_region"
_NAMES = (PROGRAM_PREFIX + _CUT, PROGRAM_PREFIX + _FUSED)
_SCOPE_PREFIX = "region:"


def as_region_call(graph: Graph, is_cut: bool) -> Plan:
    """A plan that adds one region call to the trace under which it runs.

    Args:
        graph: What the region computes.
        is_cut: Whether regions inside it get programs of their own.
    """
    registers = {id(var): index for index, var in enumerate(graph.invars)}
    computed = [x for x in graph.outvars if id(x) not in registers]
    inner = Graph.computing(graph.eqns, computed)
    function = jit(_CUT if is_cut else _FUSED, lambda *args: inner.evaluate(*args))
    call = Instruction(function, [registers[id(var)] for var in inner.invars])
    fresh = itertools.count(len(registers))
    outputs = [
        registers[id(x)] if id(x) in registers else next(fresh) for x in graph.outvars
    ]
    return Plan(len(registers), [call] if inner.eqns or computed else [], outputs)


def region_scope(path: str) -> contextlib.AbstractContextManager[object]:
    """Gives the region calls made inside it a path, which `Region.of` reads."""
    return jax.named_scope(_SCOPE_PREFIX + path)


def is_region(eqn: Eqn) -> bool:
    return (
        eqn.primitive.name == "jit"
        and eqn.params["name"] in _NAMES
        and not eqn.params["jaxpr"].consts
    )


class Region(NamedTuple):
    """One region call.

    Attributes:
        graph: What it computes. Equal blocks have the same object.
        positions: Which of the call's operands each input of `graph` is.
        is_cut: Whether it holds regions that get programs of their own.
        path: Where it is, from the layer whose graph has the call.
    """

    graph: Graph
    positions: list[int]
    is_cut: bool
    path: str = ""

    @staticmethod
    def of(eqn: Eqn) -> "Region":
        graph, positions, is_cut, _ = _region_of(Graph.of(eqn.params["jaxpr"]))
        ours = [name for name in scope_names(eqn) if name.startswith(_SCOPE_PREFIX)]
        path = ours[-1].removeprefix(_SCOPE_PREFIX) if ours else ""
        return Region(
            graph, positions, is_cut and eqn.params["name"] == _NAMES[0], path
        )


@per_object
def _region_of(whole: Graph) -> Region:
    # A transformation may have added inputs or changed their order.
    graph = Graph.computing(whole.eqns, whole.outvars)
    positions = {var: index for index, var in enumerate(whole.invars)}
    has_regions = any(map(is_region, whole.eqns))
    return Region(graph, [positions[var] for var in graph.invars], has_regions)


def split_at_regions(graph: Graph) -> tuple[list[list[Eqn]], list[Eqn]]:
    """The glue before each region call and after the last, and those calls."""
    glue: list[list[Eqn]] = [[]]
    calls = []
    for eqn in graph.eqns:
        if is_region(eqn):
            calls.append(eqn)
            glue.append([])
        else:
            glue[-1].append(eqn)
    return glue, calls


def is_passable(aval: Aval) -> bool:
    """Whether one program can hand it to another. A reference or a token is not."""
    return type(aval) is Aval and aval.dtype != jax.dtypes.float0
