"""A graph that runs on another library, and the graphs of its derivatives."""

import functools
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
from jax.extend import core as jex_core

from .._base.aliases import Arrays, Avals, Mask, Sparse
from .._base.context import is_x64_enabled
from .._base.internals import is_axis_effect
from .._base.sequences import chosen, present, spread
from .._graph import passes
from .._graph.fingerprint import fingerprint
from .._graph.graph import Graph, avals_of, is_inexact
from .._graph.transforms import graphs
from .._graph.transforms.masks import BatchAxes, Batched, BatchInfo
from .._interop.effects import in_order
from .._interop.host import HostCall
from .._interop.libraries.base import Function, Library
from .._signature.stamps import Identity
from .._xla import tickets
from .lowering import lower

T = TypeVar("T")


class Target(NamedTuple):
    """How to run a graph."""

    library: Library
    compile: bool = False


class Computation(HostCall):
    """A graph whose first inputs are `consts`, for the adapter of the body at `path`.

    As a host call it leaves out the graph's outputs that are just inputs, such as the
    weights that a backward pass needs. `outputs` puts them back.
    """

    graph: Graph

    def __init__(self, graph: Graph, consts: Arrays, target: Target, path: str) -> None:
        inputs = graph.invars[len(consts) :]
        positions = {id(var): position for position, var in enumerate(inputs)}
        self._forwarded = [positions.get(id(x)) for x in graph.outvars]
        is_computed = [i is None for i in self._forwarded]
        self.graph = Graph(graph.invars, graph.eqns, chosen(is_computed, graph.outvars))
        self.in_avals = avals_of(inputs)
        self.out_avals = avals_of(self.graph.outvars)
        self.library = target.library
        self.title = f"The adapter around {path}"

        effects = graph.effects
        self._axis_effects = set(filter(is_axis_effect, effects))
        self.effects = frozenset(self._axis_effects)
        if effects - self._axis_effects:
            self.effects |= in_order()

        self._consts = consts
        self._target = target
        self._path = path
        self._x64 = is_x64_enabled()
        self._derived: dict[Hashable, Any] = {}
        self._lock = threading.RLock()

    def outputs(self, inputs: Sequence[T], computed: Iterable[T]) -> list[T]:
        """All outputs of the graph that this was made from."""
        fresh = iter(computed)
        return [next(fresh) if i is None else inputs[i] for i in self._forwarded]

    def stage(self, *inputs: jax.Array) -> Arrays:
        """All outputs, as a host call from JAX."""
        return self.outputs(inputs, self.bind(*inputs))

    @functools.cached_property
    def key(self) -> Hashable:
        """Blocks whose adapters compute the same thing share a program."""
        return fingerprint(self.graph), self._target, *map(Identity, self._consts)

    def _evaluate(self, *inputs: jax.Array) -> Arrays:
        return self.graph.evaluate(*self._consts, *inputs)

    def _once(self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` returns. It is called once for each key."""
        if key not in self._derived:
            with self._lock, jax.enable_x64(self._x64):
                if key not in self._derived:
                    self._derived[key] = make()
        return self._derived[key]

    def _from_jaxpr(self, closed: jex_core.ClosedJaxpr) -> "Computation":
        graph = passes.run(passes.AFTER_TRACE, Graph.of(closed))
        return Computation(graph, closed.consts, self._target, self._path)

    def _derive(self, function: Callable[..., object], *avals: object) -> "Computation":
        return self._from_jaxpr(jax.make_jaxpr(function)(*avals))

    def function(self, lib: Library) -> Function:
        def make() -> Function:
            return lower(
                self.graph,
                self._consts,
                self._target.library,
                compile=self._target.compile,
                path=self._path,
            )

        function = self._once("function", make)
        calls_host = self.graph.traits.calls_host
        return tickets.collecting(function) if calls_host else function

    def linearized(self, active: Mask) -> tuple["Computation", "Computation"]:
        """Its derivative with respect to the `active` inputs, in two parts.

        The first gives the results, then residuals. The second maps the residuals and
        the active inputs' tangents to the tangents of the inexact results.
        """
        inexact = list(map(is_inexact, self.out_avals))
        structure = None

        def forward(*inputs: jax.Array) -> object:
            def of_active(*values: jax.Array) -> object:
                results = self._evaluate(*spread(active, values, inputs))
                return chosen(inexact, results), results

            nonlocal structure
            primals = chosen(active, inputs)
            _, linear, results = jax.linearize(of_active, *primals, has_aux=True)
            residuals, structure = jax.tree.flatten(linear)
            return results, residuals

        def make() -> tuple[Computation, Computation]:
            closed = jax.make_jaxpr(forward)(*self.in_avals)
            forward_part = self._from_jaxpr(closed)
            residual_avals = closed.out_avals[len(self.out_avals) :]
            linear_part = self._derive(
                lambda saved, tangents: jax.tree.unflatten(structure, saved)(*tangents),
                residual_avals,
                chosen(active, self.in_avals),
            )
            return forward_part, linear_part

        return self._once(("linearized", active), make)

    def transposed(self, linear: Mask, *, whole: bool = False) -> "Computation":
        """From the other inputs and the results' cotangents to the `linear` inputs'.

        With `whole`, the results are all of `outputs`.
        """
        fixed = [not flag for flag in linear]

        def backward(known: Arrays, cotangents: Arrays) -> object:
            def of_linear(*values: jax.Array) -> object:
                inputs = spread(linear, values, spread(fixed, known))
                results = self._evaluate(*inputs)
                return self.outputs(inputs, results) if whole else results

            avals = chosen(linear, self.in_avals)
            return jax.linear_transpose(of_linear, *avals)(list(cotangents))

        outs = self.outputs(self.in_avals, self.out_avals) if whole else self.out_avals
        return self._once(
            ("transposed", linear, whole),
            lambda: self._derive(backward, chosen(fixed, self.in_avals), outs),
        )

    def backward(self, active: Mask) -> "Computation":
        """From the residuals of `linearized` and the cotangents to the gradients."""
        _, linear = self.linearized(active)
        tangent_count = sum(active)
        residual_count = len(linear.in_avals) - tangent_count
        is_tangent = (False,) * residual_count + (True,) * tangent_count
        return linear.transposed(is_tangent, whole=True)

    def gradient(self, active: Mask) -> "Computation":
        """As `backward`, but from the inputs, so that it can be differentiated."""

        def both(inputs: Arrays, cotangents: Arrays) -> object:
            saved = forward.outputs(inputs, forward._evaluate(*inputs))
            operands = [*saved[len(self.out_avals) :], *cotangents]
            return backward.outputs(operands, backward._evaluate(*operands))

        forward = self.linearized(active)[0]
        backward = self.backward(active)
        cotangents = list(filter(is_inexact, self.out_avals))
        return self._once(
            ("gradient", active), lambda: self._derive(both, self.in_avals, cotangents)
        )

    def jvp(self, primals: Arrays, tangents: Sparse) -> tuple[Arrays, Sparse]:
        active = tuple(x is not None for x in tangents)
        count = len(self.out_avals)
        forward, linear = self.linearized(active)
        saved = forward.stage(*primals)
        out_tangents = linear.stage(*saved[count:], *present(tangents))
        # State that got a tangent of zeros would hold a tracer after the call.
        pairs = zip(out_tangents, linear._reached(sum(active)), strict=True)
        nonzero = [x if is_reached else None for x, is_reached in pairs]
        return saved[:count], spread(list(map(is_inexact, self.out_avals)), nonzero)

    def _reached(self, count: int) -> Mask:
        """Which of `outputs` depend on the last `count` inputs."""
        flags = [False] * (len(self.graph.invars) - count) + [True] * count
        is_reached = self.graph.interpret(
            flags,
            lambda _: False,
            lambda eqn, operand_flags: [any(operand_flags)] * len(eqn.outvars),
        )
        return self.outputs(flags[len(self._consts) :], is_reached)

    def transpose(self, cotangents: Arrays, operands: Sparse) -> Arrays:
        backward = self.transposed(tuple(x is None for x in operands))
        return backward.stage(*present(operands), *cotangents)

    def tangent(self, active: Mask) -> "Computation":
        """From the inputs and the `active` ones' tangents to the inexact results'."""

        def forward(inputs: Arrays, tangents: Arrays) -> object:
            def of_active(*values: jax.Array) -> object:
                return chosen(inexact, self._evaluate(*spread(active, values, inputs)))

            return jax.jvp(of_active, chosen(active, inputs), list(tangents))[1]

        inexact = list(map(is_inexact, self.out_avals))
        avals = self.in_avals
        return self._once(
            ("tangent", active),
            lambda: self._derive(forward, avals, chosen(active, avals)),
        )

    def batched(
        self, axis: graphs.Axis, avals: Avals, dims: BatchAxes
    ) -> tuple["Computation", BatchAxes]:
        """For inputs with a batch axis at `dims`. Also says where outputs have it."""

        def make() -> tuple[Computation, BatchAxes]:
            types = (*map(jax.typeof, self._consts), *avals)
            axes = (None,) * len(self._consts) + tuple(dims)
            graph, mask = graphs.batched(self.graph, axis, types, axes)
            computation = Computation(graph, self._consts, self._target, self._path)
            return computation, [0 if flag else None for flag in mask]

        return self._once(("batched", axis, *dims), make)

    def batch(self, axis: BatchInfo, operands: Arrays, dims: BatchAxes) -> Batched:
        if not self._axis_effects and all(dim is None for dim in dims):
            return self.bind(*operands), [None] * len(self.out_avals)
        mapped = graphs.Axis(axis.name, axis.size, axis.spmd_name)
        batched, out_dims = self.batched(mapped, list(map(jax.typeof, operands)), dims)
        return batched.stage(*operands), out_dims
