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

    Attributes:
        function: Takes the inputs in `order`, and then the packed scalars.
        run: As `function`, but it also raises what a host call in the graph has raised.
        order: The positions of the graph's inputs, the donated ones first.
        scalars: The scalar constants of the graph that it was made from.
        lifted: Which of those it takes as inputs.
        serial: Stands for this executable in recipes.
        compiled: What has been compiled ahead of a run, by `Job.key`.
    """

    def __init__(self, graph: Graph, donated: Ints, lifted: Lifted) -> None:
        others = (i for i in range(len(graph.invars)) if i not in donated)
        self.order = [*donated, *others]
        self.traits = graph.traits
        self.scalars = fingerprint(graph).scalars
        self.lifted = lifted
        self.serial = recipes.unique()
        self.is_pure = graph.traits.is_pure
        self.out_avals = avals_of(graph.outvars)
        shardings = (getattr(x, "sharding", None) for x in avals_of(graph.invars))
        self.is_on_mesh = any(x and x.mesh.size > 1 for x in shardings)
        self.compiled: dict[Hashable, jax.stages.Compiled] = {}
        graph = Graph([graph.invars[i] for i in self.order], graph.eqns, graph.outvars)

        def program(*args: jax.Array) -> Arrays:
            return passes.run(passes.before_compile(lifted), graph).evaluate(*args)

        self.function = jit("program", program, len(donated))
        self.run: Callable[..., Arrays] = self.function
        if self.traits.calls_host:
            self.run = failures.waiting(
                self.function, has_effects=self.traits.has_effects
            )


def executable_for(
    graph: Graph, donated: tuple[int, ...] = (), *, varies: bool = False
) -> tuple[Executable, list[np.ndarray]]:
    """The executable of a graph, and the packed scalars that it must be given.

    The first graph of a form keeps its scalars as constants, which XLA can fold. Later
    ones with other floats share an executable that takes floats as inputs, and those
    with other integers share one that takes every scalar. A graph whose scalars
    are known to vary, by `varies`, gets that one at once, unless its own exists.
    """
    form, scalars = fingerprint(graph)

    def find(lifted: Lifted) -> Executable:
        fixed = () if lifted == "none" else _fixed(scalars, lifted)
        key = (form, donated, lifted, fixed)
        executable = programs.find(key) or Executable(graph, donated, lifted)
        return programs.keep(key, executable, graph)

    def has_its_own() -> bool:
        plain = programs.find((form, donated, "none", ()))
        return plain is not None and plain.scalars == scalars

    with _lock:
        executable = find("all" if varies and scalars and not has_its_own() else "none")
        if executable.lifted == "none" and executable.scalars != scalars:
            first_integers = _fixed(executable.scalars, "floats")
            only_floats_differ = first_integers == _fixed(scalars, "floats")
            executable = find("floats" if only_floats_differ else "all")
    return executable, pack(scalars, executable.lifted)


def _fixed(scalars: Sequence[Scalar], lifted: Lifted) -> tuple[Scalar, ...]:
    """The scalars that stay constants when the `lifted` ones become inputs."""
    return tuple(scalar for scalar in scalars if not scalar.is_input(lifted))
