"""Keeps a call's programs apart under `grad`, `vmap` and the like, by a primitive.

JAX would compile a transformed inner `jit` whole. This primitive's rules transform its
pieces one by one and bind it again, and where real arrays arrive, it links and runs.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax
from jax.extend import core as jex_core
from jax.interpreters import ad, batching, mlir

from .._base.aliases import Arrays, Aval, Avals, Effects, Sparse
from .._base.context import current_context, is_jit_disabled
from .._base.sequences import chosen, spread
from .._graph import nans
from .._graph.graph import STAGED_CALL, Graph, avals_of
from .._graph.pieces import Pieces
from .._graph.region_calls import is_passable
from .._graph.transforms import pieces as transforms
from .._graph.transforms.graphs import Axis, Flags
from .._graph.transforms.masks import BatchAxes, Batched, BatchInfo, are_nonzero
from .._trace import scope
from .._trace.trace import Trace
from .compile import prepare
from .link import Linked, pieces_of

T = TypeVar("T")

_IMMEDIATE = frozenset({"JVPTrace", "LinearizeTrace", "BatchTrace"})
"""The transformations that pass each operation on as it comes."""


def is_wanted(trace: Trace) -> bool:
    """Whether a call under a transformation will be run operation by operation.

    So it is directly inside another wrapper, which takes the pieces as its regions.
    Under `jit`, `scan` or the like it joins a program, and JAX must see inside it.
    """
    transformations = scope.transformations_inside()
    if not transformations:
        return False
    staging = transformations - _IMMEDIATE
    # A checkpoint would save all the results of an operation that has an effect.
    if staging and (scope.active.value or trace.graph.effects):
        return False
    if staging - {"checkpoint"}:
        return False
    avals = avals_of([*trace.graph.invars, *trace.graph.outvars])
    # The answer is kept in a list, as a product that is false would be made again.
    (fits,) = trace.product(is_passable, lambda: [all(map(is_passable, avals))])
    return fits


class Staged:
    """Pieces as one operation of JAX's. It leaves out outputs that are just inputs."""

    def __init__(self, pieces: Pieces) -> None:
        input_count = len(pieces.in_avals)
        outputs = pieces.outputs
        computed = list(dict.fromkeys(i for i in outputs if i >= input_count))
        places = {
            register: place for place, register in enumerate(computed, input_count)
        }
        # Where each output is found, among the inputs and then the computed outputs.
        self._sources = [places.get(i, i) for i in outputs]
        self.pieces = pieces
        pieces.outputs = computed
        self.out_avals = [pieces.avals[i] for i in computed]
        self.effects = frozenset().union(*(x.graph.effects for x in pieces.in_order))
        self._derived: dict[Hashable, Any] = {}

    @staticmethod
    def of(trace: Trace) -> "Staged":
        return Staged(pieces_of(trace, reuses=False))

    def __call__(self, *inputs: jax.Array) -> Arrays:
        if self.out_avals or self.effects:
            inputs = (*inputs, *_staged_p.bind(*inputs, call=self))
        return [inputs[i] for i in self._sources]

    def __repr__(self) -> str:
        return f"{len(self.pieces.in_order)} programs"

    @functools.cached_property
    def linked(self) -> Linked:
        return Linked(self.pieces, {})

    def derive(self, transform: Callable[..., T], *args: Hashable) -> T:
        """Returns `transform(self.pieces, *args)`, which is computed only once."""
        key = (transform, current_context(), *args)
        derived = self._derived.get(key)
        return derived or self._derived.setdefault(key, transform(self.pieces, *args))


def _staging(
    transform: Callable[..., tuple[Pieces, T]],
) -> Callable[..., tuple[Staged, T]]:
    """Makes a transformation of pieces return them as one operation."""

    def derive(*args: object) -> tuple[Staged, T]:
        pieces, outcome = transform(*args)
        return Staged(pieces), outcome

    return derive


_pushed_forward = _staging(transforms.pushed_forward)
_transposed = _staging(transforms.transposed)
_batched = _staging(transforms.batched)


def _linearized(pieces: Pieces, active: Flags) -> tuple[Staged, Staged, Flags]:
    forward, (linear, mask) = transforms.linearized(pieces, active)
    return Staged(forward), Staged(linear), mask


def _run(*inputs: jax.Array, call: Staged) -> Arrays:
    if is_jit_disabled():
        return call.pieces.evaluate(*inputs)
    if not call.linked.is_compiled:
        prepare(call.linked, inputs)
    try:
        return list(call.linked.plan.run(inputs))
    except FloatingPointError as error:
        pieces = call.pieces
        nans.explain(error, Graph.traced(pieces.evaluate, pieces.in_avals), inputs)
        raise


def _abstract(*_: Aval, call: Staged) -> tuple[Avals, Effects]:
    return call.out_avals, call.effects


def _jvp(primals: Arrays, tangents: Arrays, *, call: Staged) -> tuple[Arrays, Sparse]:
    output_count = len(call.out_avals)
    active = are_nonzero(tangents)
    in_tangents = chosen(active, tangents)
    if scope.transformations_inside() <= _IMMEDIATE:
        # Nothing will transpose it, so save nothing.
        both, mask = call.derive(_pushed_forward, active)
        outputs = both(*primals, *in_tangents)
        out_tangents = outputs[output_count:]
    else:
        forward, linear, mask = call.derive(_linearized, active)
        outputs = forward(*primals)
        residuals = outputs[output_count:]
        out_tangents = linear(*residuals, *in_tangents)
    zeros = [ad.Zero(aval.to_tangent_aval()) for aval in call.out_avals]
    return outputs[:output_count], spread(mask, out_tangents, zeros)


def _transpose(cotangents: Arrays, *operands: jax.Array, call: Staged) -> Sparse:
    linear = tuple(map(ad.is_undefined_primal, operands))
    nonzero = are_nonzero(cotangents)
    backward, mask = call.derive(_transposed, linear, nonzero)
    known = [x for x in operands if not ad.is_undefined_primal(x)]
    in_cotangents = backward(*known, *chosen(nonzero, cotangents))
    return spread(linear, spread(mask, in_cotangents))


def _batch(
    info: BatchInfo, operands: Arrays, axes: BatchAxes, *, call: Staged
) -> Batched:
    axis = Axis(info.name, info.size, info.spmd_name)
    avals = map(jax.typeof, operands)
    mapped, out_axes = call.derive(_batched, axis, tuple(avals), tuple(axes))
    return mapped(*operands), out_axes


def _lower(ctx: mlir.LoweringRuleContext, *operands: object, call: Staged) -> Any:
    return mlir.lower_fun(call.pieces.evaluate, multiple_results=True)(ctx, *operands)


_staged_p = jex_core.Primitive(STAGED_CALL)
_staged_p.multiple_results = True
_staged_p.def_impl(_run)
_staged_p.def_effectful_abstract_eval(_abstract)
ad.primitive_jvps[_staged_p] = _jvp
ad.primitive_transposes[_staged_p] = _transpose
batching.fancy_primitive_batchers[_staged_p] = _batch
mlir.register_lowering(_staged_p, _lower, cacheable=False)
