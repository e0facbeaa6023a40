"""`Graph`, a jaxpr without constants. Every backend receives a trace in this form."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import jax
import numpy as np
from jax.extend import core as jex_core
from jax.extend.linear_util import WrappedFun

from .._base.aliases import Arrays, Aval, Axes, Effects, Eqn, Jaxpr, Operand
from .._base.caches import per_object
from .._base.context import DEBUG_INFO
from .._base.events import PROGRAM_PREFIX
from .precision import Precision

T = TypeVar("T")

HOST_CALL = "penzai_jit_host_call"
"""The name of the primitive that calls another library, such as torch or NumPy.

Its `call` parameter is a `HostCall`, whose `graph` says what it computes, if known.
"""

STAGED_CALL = "penzai_jit_call"
"""The name of the primitive that stands for a wrapper's call under `grad` or `vmap`.

Its `call` parameter is a `Staged`, whose `pieces` hold the computation.
"""

_PRODUCTS = ("dot_general", "ragged_dot_general", "conv_general_dilated")
_FOREIGN_TRACER = """\
A derivative rule closes over a traced array that Jitted cannot give it: one of an \
outer transformation or an inner `vmap`, or one made after its function was called.
Pass that array to the function as an argument."""


def variables_in(operands: Iterable[Operand]) -> list[jex_core.Var]:
    return [x for x in operands if not isinstance(x, jex_core.Literal)]


def avals_of(operands: Iterable[Operand]) -> list[Aval]:
    return [cast(Aval, x.aval) for x in operands]


def shape_of(operand: Operand) -> Axes:
    """A token, and the like, has no dimensions."""
    return getattr(operand.aval, "shape", ())


def size_of(operand: Operand) -> int:
    return math.prod(shape_of(operand))


def is_inexact(aval: Aval) -> bool:
    return jax.dtypes.issubdtype(aval.dtype, np.inexact)


def consts_of(jaxpr: Jaxpr) -> Arrays:
    """Returns the arrays that a jaxpr closes over. An open jaxpr has none."""
    return getattr(jaxpr, "consts", ())


def jit(
    name: str, function: Callable[..., object], donated: int = 0
) -> jax.stages.Wrapped:
    """Applies `jax.jit` to `function`, donating its first `donated` arguments.

    The function is renamed in place to `name` with our prefix, which is how the event
    log and `is_region` tell our calls of `jit` from the user's.
    """
    function.__name__ = function.__qualname__ = PROGRAM_PREFIX + name
    return jax.jit(function, donate_argnums=tuple(range(donated)))


class Traits(NamedTuple):
    """A summary of a graph's equations, including those of the jaxprs nested in it."""

    size: int  # The number of equations. A host call counts as one.
    primitives: set[str]
    dtypes: set[np.dtype]  # The dtypes of the equations' results.
    callbacks: list[object]  # The Python functions that run when the graph does.
    host_calls: list[Any]  # The `HostCall`s, of adapters and foreign layers.
    has_effects: bool
    constant_bytes: int  # The total size of literals and of nested jaxprs' constants.
    precisions: set[Precision]  # Of matmuls and convolutions in float32 or complex64.

    @property
    def calls_host(self) -> bool:
        return HOST_CALL in self.primitives

    @property
    def is_pure(self) -> bool:
        """Whether a second run would give the same results, and do nothing else."""
        is_unrepeatable = self.calls_host or "rng_uniform" in self.primitives
        return not (self.has_effects or self.callbacks or is_unrepeatable)


class Trimmed(NamedTuple):
    """A graph reduced to the inputs that it reads and the outputs that it computes.

    For example, trimming `lambda a, b, c: (c, y, y)`, where `y = sin(b)`, gives

        graph    lambda b: (y,)
        used     [1]
        sources  [2, 3, 3]
    """

    graph: "Graph"
    used: list[int]  # For each input of `graph`, its index among the original inputs.
    sources: list[int]
    """For each original output, its index in `[*original inputs, *graph's outputs]`."""


@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    """The input variables, equations and outputs of a jaxpr.

    Graphs hash by identity, and caches are keyed by them. So a pass must return a new
    graph and never modify the one that it was given.
    """

    invars: Sequence[jex_core.Var]
    eqns: Sequence[Eqn]
    outvars: Sequence[Operand]

    @staticmethod
    def of(jaxpr: Jaxpr) -> "Graph":
        """Returns a jaxpr's graph, which takes the jaxpr's constants as first inputs.

        The same jaxpr always gives the same object, so what is cached on it is reused.
        """
        return _graph_of(getattr(jaxpr, "jaxpr", jaxpr))

    @staticmethod
    def computing(eqns: Sequence[Eqn], outvars: Sequence[Operand]) -> "Graph":
        """Builds a graph whose inputs are the free variables, in order of first use."""
        defined = {var for eqn in eqns for var in eqn.outvars}
        operands = [var for eqn in eqns for var in eqn.invars]
        used = dict.fromkeys(variables_in([*operands, *outvars]))
        return Graph([var for var in used if var not in defined], eqns, outvars)

    @staticmethod
    def traced(function: Callable[..., Arrays], examples: Sequence[object]) -> "Graph":
        """Traces `function` on arguments like `examples`, which may be avals.

        The graph's inputs are exactly the function's arguments. Raises `TypeError` if
        the function closes over a tracer.
        """
        closed = jax.make_jaxpr(function)(*examples)
        graph = Graph.of(closed)
        consts = closed.consts
        if any(isinstance(x, jax.core.Tracer) for x in consts):
            raise TypeError(_FOREIGN_TRACER)
        if not consts:
            return graph
        # Hold the constants in an inner `jit`, or they would be extra inputs.
        fetch = jit("closure", lambda: consts)

        def with_consts(*args: jax.Array) -> Arrays:
            return graph.evaluate(*fetch(), *args)

        return Graph.of(jax.make_jaxpr(with_consts)(*examples))

    def with_eqns(self, eqns: Sequence[Eqn]) -> "Graph":
        return Graph(self.invars, eqns, self.outvars)

    @functools.cached_property
    def trimmed(self) -> Trimmed:
        """The graph without unused inputs, or outputs that are inputs or repeats."""
        indices = {id(var): index for index, var in enumerate(self.invars)}
        # In the order in which they are made, so that the order of a layer's results
        # does not keep equal blocks from sharing an executable.
        made_at = {id(x): i for i, eqn in enumerate(self.eqns) for x in eqn.outvars}
        outputs = sorted(self.outvars, key=lambda x: made_at.get(id(x), -1))
        computed = {id(x): x for x in outputs if id(x) not in indices}
        indices.update(zip(computed, itertools.count(len(self.invars))))
        graph = Graph.computing(self.eqns, list(computed.values()))
        used = [indices[id(var)] for var in graph.invars]
        return Trimmed(graph, used, [indices[id(x)] for x in self.outvars])

    @functools.cached_property
    def effects(self) -> Effects:
        return frozenset(effect for eqn in self.eqns for effect in eqn.effects)

    @functools.cached_property
    def traits(self) -> Traits:
        eqns = self.eqns
        primitives = {eqn.primitive.name for eqn in eqns}
        avals = [x.aval for eqn in eqns for x in eqn.outvars]
        dtypes = {aval.dtype for aval in avals if hasattr(aval, "dtype")}
        callbacks = [eqn.params["callback"] for eqn in eqns if "callback" in eqn.params]
        hosts = [eqn.params["call"] for eqn in eqns if eqn.primitive.name == HOST_CALL]
        has_effects = any(eqn.effects for eqn in eqns)
        constant_bytes = _constant_bytes(eqns)
        precisions = {
            eqn.params["precision"]
            for eqn in eqns
            if eqn.primitive.name in _PRODUCTS
            and avals_of(eqn.outvars)[0].dtype in (np.float32, np.complex64)
        }

        # A nested graph adds to the size at each call, and to the rest only once.
        size = len(eqns)
        inner: dict[Graph, Traits] = {}
        for eqn in eqns:
            for graph in _inner_graphs(eqn):
                inner[graph] = graph.traits
                if eqn.primitive.name != HOST_CALL:
                    size += graph.traits.size
        for traits in inner.values():
            primitives |= traits.primitives
            dtypes |= traits.dtypes
            callbacks += traits.callbacks
            hosts += traits.host_calls
            has_effects |= traits.has_effects
            constant_bytes += traits.constant_bytes
            precisions |= traits.precisions
        return Traits(
            size=size,
            primitives=primitives,
            dtypes=dtypes,
            callbacks=callbacks,
            host_calls=hosts,
            has_effects=has_effects,
            constant_bytes=constant_bytes,
            precisions=precisions,
        )

    @functools.cached_property
    def rules(self) -> list[object]:
        """The Python callables in equations' parameters, those of nested jaxprs too.

        These are custom derivative rules, checkpoint policies and the like, still
        inside JAX's wrapper objects. A transformation may call them after the trace has
        ended. Callbacks and host calls are not included.
        """
        eqns = [eqn for eqn in self.eqns if eqn.primitive.name != HOST_CALL]
        params = [pair for eqn in eqns for pair in eqn.params.items()]
        inner = dict.fromkeys(graph for eqn in eqns for graph in _inner_graphs(eqn))
        outer_rules = [
            value
            for name, value in params
            if name != "callback" and (callable(value) or isinstance(value, WrappedFun))
        ]
        return outer_rules + [rule for graph in inner for rule in graph.rules]

    def evaluate(self, *args: object) -> list[jax.Array]:
        """Runs the graph with `eval_jaxpr`, eagerly or as part of an outer trace."""
        jaxpr = jex_core.Jaxpr(
            (), self.invars, self.outvars, self.eqns, debug_info=DEBUG_INFO
        )
        return jax.core.eval_jaxpr(jaxpr, (), *args)

    def interpret(
        self,
        inputs: Iterable[T],
        literal: Callable[[jex_core.Literal], T],
        apply: Callable[[Eqn, list[T]], Iterable[T]],
    ) -> list[T]:
        """Evaluates the graph on values of any type, and returns the outputs' values.

        Args:
            inputs: One value for each input variable.
            literal: Returns the value of a literal.
            apply: Returns an equation's results, given the values of its operands.
        """
        values = dict(zip(self.invars, inputs, strict=True))

        def read(x: Operand) -> T:
            return literal(x) if isinstance(x, jex_core.Literal) else values[x]

        for eqn in self.eqns:
            results = apply(eqn, list(map(read, eqn.invars)))
            values.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, self.outvars))


@per_object
def _graph_of(jaxpr: Any) -> Graph:
    return Graph([*jaxpr.constvars, *jaxpr.invars], jaxpr.eqns, jaxpr.outvars)


def _inner_graphs(eqn: Eqn) -> Iterable[Graph]:
    """Returns the graphs nested in an equation, including those of our primitives."""
    if eqn.primitive.name == "jit":  # Searching its many parameters would be slow.
        return [Graph.of(eqn.params["jaxpr"])]
    if eqn.primitive.name == STAGED_CALL:
        return [piece.graph for piece in eqn.params["call"].pieces.in_order]
    if eqn.primitive.name == HOST_CALL:
        return filter(None, [eqn.params["call"].graph])
    return map(Graph.of, jex_core.jaxprs_in_params(eqn.params))


def _constant_bytes(eqns: Sequence[Eqn]) -> int:
    """The size of the equations' literals, and of the constants of their jaxprs."""
    constants = [
        x.val for eqn in eqns for x in eqn.invars if type(x) is jex_core.Literal
    ]
    for eqn in eqns:
        for param in eqn.params.values():
            if isinstance(param, Jaxpr):
                constants += consts_of(param)
    return sum(getattr(x, "nbytes", 0) for x in constants)
