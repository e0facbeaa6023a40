"""Compiled programs, shared by what they compute."""

import threading
from collections.abc import Callable, Hashable, Sequence

import jax
import numpy as np

from .._base.aliases import Arrays, Ints
from .._graph import passes, programs
from .._graph.fingerprint import fingerprint
from .._graph.graph import Graph, avals_of, jit
from .._graph.scalars import Lifted, Scalar, pack
from . import failures, recipes

_lock = threading.Lock()


class Executable:
    """A graph under `jax.jit`, which compiles it once per placement of its inputs.

    `function` takes the inputs in `order`, the donated ones first, and then the packed
    scalars. So does `run`, which also raises what a host call in the graph has raised.
    """

    def __init__(self, graph: Graph, donated: Ints, lifted: Lifted) -> None:
        others = (i for i in range(len(graph.invars)) if i not in donated)
        self.order = [*donated, *others]
        self.traits, self.scalars = graph.traits, fingerprint(graph).scalars
        self.lifted, self.serial = lifted, recipes.unique()
        self.is_pure = graph.traits.is_pure
        self.out_avals = avals_of(graph.outvars)
        shardings = (getattr(x, "sharding", None) for x in avals_of(graph.invars))
        self.is_on_mesh = any(x and x.mesh.size > 1 for x in shardings)
        self.compiled: dict[Hashable, jax.stages.Compiled] = {}  # By `Job.key`.
        graph = Graph([graph.invars[i] for i in self.order], graph.eqns, graph.outvars)

        def program(*args: jax.Array) -> Arrays:
            return passes.run(passes.before_compile(lifted), graph).evaluate(*args)

        self.function = jit("program", program, len(donated))
        self.run: Callable[..., Arrays] = self.function
        if self.traits.calls_host:
            self.run = failures.waiting(self.function, self.traits.has_effects)


def executable_for(
    graph: Graph, donated: tuple[int, ...] = ()
) -> tuple[Executable, list[np.ndarray]]:
    """The executable of a graph, and the packed scalars that it must be given.

    The first graph of a form keeps its scalars as constants, which XLA can fold. Later
    ones with other floats share an executable that takes floats as inputs, and those
    with other integers share one that takes every scalar.
    """
    form, scalars = fingerprint(graph)

    def find(lifted: Lifted) -> Executable:
        fixed = () if lifted == "none" else _fixed(scalars, lifted)
        key = (form, donated, lifted, fixed)
        found = programs.find(key) or Executable(graph, donated, lifted)
        return programs.keep(key, found, graph)

    with _lock:
        found = find("none")
        if found.scalars != scalars:
            are_floats = _fixed(found.scalars, "floats") == _fixed(scalars, "floats")
            found = find("floats" if are_floats else "all")
    return found, pack(scalars, found.lifted)


def _fixed(scalars: Sequence[Scalar], lifted: Lifted) -> tuple[Scalar, ...]:
    return tuple(scalar for scalar in scalars if not scalar.is_input(lifted))
