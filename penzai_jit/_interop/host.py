"""The one way in which a JAX program calls another library: a primitive of our own.

A primitive, unlike a `custom_vjp`, can be batched and differentiated any number of
times in any order, and another backend can recognise it and make the call directly.
"""

import abc
import copy
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.extend import core as jex_core
from jax.interpreters import ad, batching, mlir, partial_eval

from .._base.aliases import Arrays, Aval, Avals, Effects, Eqn, Mask, Sparse
from .._base.internals import destination_of, is_hoisting, output_rows, transformations
from .._base.sequences import chosen, spread
from .._graph.graph import HOST_CALL, Graph, is_inexact
from .._graph.transforms.masks import BatchAxes, Batched, BatchInfo
from .._xla import tickets
from . import effects
from .bridge import Bridge
from .libraries.base import Function, Library, Stored, explaining_lack_of_memory


class HostCall(abc.ABC):
    """Work for another library, from flat arrays to flat arrays."""

    title: str  # Names the layer in errors.
    library: Library  # Where it runs when JAX calls it.
    out_avals: Avals
    effects: Effects = frozenset()  # JAX's. A call that has one is never skipped.
    graph: Graph | None = None  # What it computes, if that is known.
    has_guess = False  # Whether it may raise `WrongGuessError`.

    @abc.abstractmethod
    def function(self, lib: Library) -> Function:
        """The work as a function of stored arrays. This raises if it cannot be done."""

    def follows(self, lib: Library) -> bool:
        """Whether `function` takes `lib`, as it does `library`."""
        return lib is self.library

    @abc.abstractmethod
    def jvp(self, primals: Arrays, tangents: Sparse) -> tuple[Arrays, Sparse]:
        """The results and their tangents."""

    def transpose(self, cotangents: Arrays, operands: Sparse) -> Arrays:
        """The cotangents of those operands that are None, in which it is linear."""
        raise NotImplementedError(f"{self.title} is not known to be linear.")

    @abc.abstractmethod
    def batch(self, axis: BatchInfo, operands: Arrays, dims: BatchAxes) -> Batched:
        """The results for a batch of operands, and their batch axes."""

    def hold_code(self) -> None:  # noqa: B027
        """Makes the call keep the user's code alive, if it does not yet."""

    def without_ticket(self) -> "HostCall | None":
        """If its last result is a ticket to a backward pass, the call without that."""
        return None

    def repeated(self, compared: Mask) -> "HostCall":
        """A call that gives only the ticket, after running the code again.

        It also takes the first run's `compared` results, and raises if its own differ.
        """
        raise NotImplementedError

    @property
    def key(self) -> Hashable:
        """Equal for calls that give the same results. Derivatives may still differ."""
        return self

    def bind(self, *operands: jax.Array) -> list[jax.Array]:
        """Makes the call from JAX, traced or not."""
        call = self
        # JAX gives wrong results for an ordered effect in a batched loop's condition.
        if self.effects and transformations() >= {"while_cond", "BatchTrace"}:
            call = copy.copy(self)
            vars(call)["effects"] = effects.without_order(self.effects)
        return _host_call_p.bind(*operands, call=call)

    def bind_in_turn(self, *operands: jax.Array) -> list[jax.Array]:
        """As `bind`, with a first operand that comes back as the first result."""
        return _host_call_p.bind(*operands, call=_InTurn(self))

    def run_now(self, stored: Iterable[Stored], device: object) -> Arrays:
        """Makes the call without XLA. The results are JAX arrays on `device`.

        `stored` is read last, so that a missing rule is reported before a bad dtype.
        """
        lib = self.library
        function = self.function(self.library)
        with explaining_lack_of_memory(), lib.running():
            operands = list(stored)
            try:
                computed = function(*operands)
            finally:
                lib.wait()
        pairs = zip(computed, self.out_avals, strict=True)
        results = [lib.to_jax(x, aval, device) for x, aval in pairs]
        tickets.tie_to(results)
        return results

    def __repr__(self) -> str:
        return self.title


class _InTurn(HostCall):
    """A call with one more operand and result, which only fix its place in the order.

    It is made just before a compile, so it is never transformed.
    """

    def __init__(self, call: HostCall) -> None:
        self._call = call
        self.title = call.title
        self.library = call.library
        self.out_avals = [Aval((), jnp.int32), *call.out_avals]
        self.effects = effects.without_order(call.effects)

    def function(self, lib: Library) -> Function:
        function = self._call.function(lib)
        return lambda turn, *arrays: [turn, *function(*arrays)]

    def without_ticket(self) -> HostCall | None:
        call = self._call.without_ticket()
        return _InTurn(call) if call else None

    def _refuse(self, *_: object) -> NoReturn:
        raise NotImplementedError

    jvp = batch = _refuse  # type: ignore[assignment]


def device_of(arrays: Arrays) -> object:
    """Where results belong: with the first array that was put on one device."""
    for x in arrays:
        if getattr(x, "committed", False):
            devices = x.devices()
            if len(devices) == 1:
                return next(iter(devices))
    return None


def _run(*operands: jax.Array, call: HostCall) -> Arrays:
    arrays = [x if hasattr(x, "dtype") else jnp.asarray(x) for x in operands]
    return call.run_now(map(call.library.from_jax, arrays), device_of(operands))


def _jvp(primals: Arrays, tangents: Arrays, *, call: HostCall) -> object:
    nonzero = [
        None if type(tangent) is ad.Zero or not is_inexact(jax.typeof(x)) else tangent
        for x, tangent in zip(primals, tangents, strict=True)
    ]
    if any(x is not None for x in nonzero) and any(map(is_inexact, call.out_avals)):
        results, out_tangents = call.jvp(primals, nonzero)
    else:
        results = call.bind(*primals)
        out_tangents = [None] * len(call.out_avals)
    return results, [
        ad.Zero(aval.to_tangent_aval()) if tangent is None else tangent
        for tangent, aval in zip(out_tangents, call.out_avals, strict=True)
    ]


def _transpose(cotangents: Arrays, *operands: jax.Array, call: HostCall) -> Sparse:
    known = [None if ad.is_undefined_primal(x) else x for x in operands]
    in_cotangents = call.transpose(list(map(ad.instantiate_zeros, cotangents)), known)
    return spread([x is None for x in known], in_cotangents)


def _split(trace: Any, *operands: object, call: HostCall) -> object:
    """Partial evaluation, in which a hook must not be moved out of its loop."""
    if call.effects and is_hoisting():
        operands = tuple(
            trace.instantiate_const(trace.to_jaxpr_tracer(x)) for x in operands
        )
    return trace.default_process_primitive(_host_call_p, operands, {"call": call})


def _without_dead_results(used: Mask, *rest: Any) -> tuple[list[bool], Eqn | None]:
    """Nothing would ever redeem an unused ticket, so its pullback is not kept."""
    eqn: Eqn = rest[-1]  # JAX 0.12 passes one more argument before it.
    if not (any(used) or eqn.effects):
        return [False] * len(eqn.invars), None
    if used and not used[-1]:
        if call := eqn.params["call"].without_ticket():
            eqn = eqn.replace(params={"call": call}, outvars=eqn.outvars[:-1])
    return [True] * len(eqn.invars), eqn


def _split_for_checkpoint(
    is_saved: Callable[..., object], unknown: Mask, available: Mask, eqn: Eqn
) -> tuple[Eqn | None, Eqn | None, Mask, Mask, list[jex_core.Var]]:
    """Divides a call between the forward pass and the backward pass of `checkpoint`.

    Foreign code may answer differently the second time. So its results are always
    saved, and it is repeated only to get its pullback.

    Returns:
        Each pass's equation, which results are unknown to the first and which are
        available to the second, and the variables to save.
    """
    call: HostCall = eqn.params["call"]
    no_results = [False] * len(eqn.outvars)
    all_results = [True] * len(eqn.outvars)
    pairs = zip(eqn.invars, available, strict=True)
    saved = [x for x, flag in pairs if type(x) is jex_core.Var and not flag]
    if any(unknown):
        return None, eqn, all_results, all_results, saved
    if is_saved(_host_call_p, *(x.aval for x in eqn.invars), call=call) is True:
        return eqn, None, no_results, no_results, []
    if call.graph and not call.graph.traits.calls_host:
        return eqn, eqn, no_results, all_results, saved
    if not call.without_ticket():
        return eqn, None, no_results, no_results, []
    *results, ticket = eqn.outvars
    compared = tuple(type(x) is jex_core.Var for x in results)
    results = chosen(compared, results)
    again = eqn.replace(
        invars=[*eqn.invars, *results],
        outvars=[ticket],
        params={"call": call.repeated(compared)},
        effects=frozenset(),
    )
    return eqn, again, no_results, all_results, saved + results


def _program_of(ctx: mlir.LoweringRuleContext) -> tickets.TicketUse:
    """The same object for all the calls in one program."""
    for kept in ctx.module_context.keepalives:
        if isinstance(kept, tickets.TicketUse):
            return kept
    program = tickets.TicketUse(output_rows(ctx, tickets.TICKET))
    ctx.module_context.add_keepalive(program)
    return program


def _lower(
    ctx: mlir.LoweringRuleContext, *operands: mlir.ir.Value, call: HostCall
) -> effects.Lowered:
    lib = call.library
    destination = destination_of(ctx)
    if destination.is_export:
        raise NotImplementedError(
            f"{call.title} cannot be exported with `jax.export`: it calls "
            f"{lib.name} in this process.\nExport a model without that layer."
        )
    is_ordered = call.effects >= effects.in_order()
    if is_ordered:
        call = _InTurn(call)
    if any(map(tickets.is_like_tickets, ctx.avals_in)):
        _program_of(ctx).redeems = True
    pullback_store = None
    if any(map(tickets.is_like_tickets, call.out_avals)):
        pullback_store = tickets.PullbackStore(_program_of(ctx))
    bridge = Bridge(
        lib,
        function=call.function(lib),
        out_avals=call.out_avals,
        effects=call.effects,
        destination=destination,
        pullback_store=pullback_store,
    )
    if is_ordered:
        return effects.lower_in_order(ctx, bridge, *operands)
    return mlir.lower_fun(bridge, multiple_results=True)(ctx, *operands)


_host_call_p = jex_core.Primitive(HOST_CALL)
_host_call_p.multiple_results = True
_host_call_p.def_impl(_run)
_host_call_p.def_effectful_abstract_eval(
    lambda *_, call: ([*call.out_avals], call.effects)
)
ad.primitive_jvps[_host_call_p] = _jvp
ad.primitive_transposes[_host_call_p] = _transpose
batching.fancy_primitive_batchers[_host_call_p] = lambda *args, call: call.batch(*args)
partial_eval.custom_partial_eval_rules[_host_call_p] = _split
partial_eval.partial_eval_jaxpr_custom_rules[_host_call_p] = _split_for_checkpoint
partial_eval.dce_rules[_host_call_p] = _without_dead_results
mlir.register_lowering(_host_call_p, _lower, cacheable=False)
