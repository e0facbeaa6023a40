"""How a region appears in its parent's graph: as an inner `jit` with a name of ours."""

import contextlib
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax

from .._base.aliases import Arrays, Aval, Eqn
from .._base.caches import per_object
from .._base.events import PROGRAM_PREFIX
from .._base.internals import scope_names
from .graph import Graph, avals_of, jit
from .plan import Instruction, Plan

Glue = list[list[Eqn]]
"""The equations before each region call, and those after the last."""

_CUT = "region"
_FUSED = "fused_region"
_CUT_NAME = PROGRAM_PREFIX + _CUT
_NAMES = (_CUT_NAME, PROGRAM_PREFIX + _FUSED)
_SCOPE_PREFIX = "region:"
# In JAX 0.12, `inline=True` waits until lowering, which hides the equations from us.
_WHILE_TRACING = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True

inlined_jit = functools.partial(jax.jit, inline=_WHILE_TRACING)
"""A `jax.jit` that leaves no call in a graph. It saves running the function again."""


def as_region_call(graph: Graph, is_cut: bool) -> Plan:
    """A plan that adds one region call to the trace under which it runs.

    If it `is_cut`, the regions inside it get programs of their own.
    """
    return _as_call(graph, functools.partial(jit, _CUT if is_cut else _FUSED))


def call_graph(graph: Graph, *, is_cut: bool) -> Graph:
    """A graph with the same inputs and outputs, which calls this one as a region."""
    plan = as_region_call(graph, is_cut)
    return Graph.traced(lambda *inputs: plan.run(inputs), avals_of(graph.invars))


def as_glue(graph: Graph) -> Plan:
    """A plan that adds a graph's own equations to the trace under which it runs."""
    return _as_call(graph, inlined_jit)


def _as_call(graph: Graph, wrap: Callable[..., Callable[..., Arrays]]) -> Plan:
    """An output that is only an input bypasses the call, or XLA would copy it."""
    inner, used, sources = graph.trimmed
    function = wrap(lambda *args: inner.evaluate(*args))
    code = [Instruction(function, used)] if inner.eqns or inner.outvars else []
    return Plan(len(graph.invars), code, sources)


def region_scope(path: str) -> contextlib.AbstractContextManager[object]:
    """Gives the region calls made inside it a path, which `Region.of` reads."""
    return jax.named_scope(_SCOPE_PREFIX + path)


def path_of(eqn: Eqn) -> str:
    """The path that `region_scope` gave to a region call."""
    ours = [name for name in scope_names(eqn) if name.startswith(_SCOPE_PREFIX)]
    return ours[-1].removeprefix(_SCOPE_PREFIX) if ours else ""


def is_region(eqn: Eqn) -> bool:
    return (
        eqn.primitive.name == "jit"
        and eqn.params["name"] in _NAMES
        and not eqn.params["jaxpr"].consts
    )


class Region(NamedTuple):
    """A region call, as read from its equation."""

    graph: Graph  # Equal blocks have the same object.
    positions: list[int]  # Which of the call's operands each input of `graph` is.
    is_cut: bool  # Whether it holds regions that get programs of their own.
    path: str = ""  # From the layer whose graph has the call.

    @staticmethod
    def of(eqn: Eqn) -> "Region":
        graph, positions, is_cut, _ = _region_of(Graph.of(eqn.params["jaxpr"]))
        is_cut = is_cut and eqn.params["name"] == _CUT_NAME
        return Region(graph, positions, is_cut, path_of(eqn))


@per_object
def _region_of(whole: Graph) -> Region:
    # A transformation may have added inputs or changed their order.
    graph = Graph.computing(whole.eqns, whole.outvars)
    positions = {var: index for index, var in enumerate(whole.invars)}
    has_regions = any(map(is_region, whole.eqns))
    return Region(graph, [positions[var] for var in graph.invars], has_regions)


def split_at_regions(graph: Graph) -> tuple[Glue, list[Eqn]]:
    """The stretches of glue, and the region calls between them."""
    glue: Glue = [[]]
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
