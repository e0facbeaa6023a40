"""Every rewrite of a graph, in the order in which they apply."""

import functools
from collections.abc import Callable, Sequence

import jax

from ..graph import Graph
from ..scalars import Lifted
from .attention import shrink_attention
from .closures import pass_closed_values
from .final import forbid_derivatives
from .host_order import order_host_calls
from .inlined import InlinedBlock as InlinedBlock
from .inlined import cut_out_blocks as cut_out_blocks
from .inputs import lift_scalars
from .matrices import use_plain_matrices
from .order import drop_copies, drop_dead_code, hoist_glue, sink_glue
from .sixteen_bits import keep_weights_narrow
from .slices import share_slices
from .staged import open_staged_calls
from .tables import keep_tables

Passes = Sequence[Callable[[Graph], Graph]]

AFTER_TRACE: Passes = (open_staged_calls, drop_copies, drop_dead_code)
AFTER_USER_CODE: Passes = (pass_closed_values, *AFTER_TRACE)
"""In place of `AFTER_TRACE`, for a trace that may hold the user's derivative rules."""
BEFORE_CUT: Passes = (hoist_glue, sink_glue)
BEFORE_CUT_FOR_REUSE: Passes = (sink_glue, share_slices)
"""Hoisting could move an edit ahead of the work that is to be reused."""
BEFORE_DERIVATIVE: Passes = (functools.partial(shrink_attention, is_final=False),)
"""For XLA, on each piece."""
BEFORE_LOWERING: Passes = (drop_dead_code,)
"""For an adapter, on each graph that it inlines."""
_FOR_A_CPU: Passes = (use_plain_matrices, keep_weights_narrow, keep_tables)


def before_compile(lifted: Lifted) -> Passes:
    """These keep a graph's values, but not its derivatives."""
    lift = functools.partial(lift_scalars, lifted=lifted)
    tuning = _FOR_A_CPU if jax.default_backend() == "cpu" else ()
    return lift, shrink_attention, *tuning, order_host_calls, forbid_derivatives


def run(passes: Passes, graph: Graph) -> Graph:
    for rewrite in passes:
        graph = rewrite(graph)
    return graph
