"""Runs traces piece by piece, skipping pieces that have run and batching the rest."""

import functools
import math
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..._base import events
from ..._base.aliases import Arrays
from ..._graph.fingerprint import fingerprint
from ..._graph.graph import Graph, avals_of, jit, variables_in
from ..._graph.pieces import Piece, Pieces, cut
from ..._graph.plan import Instruction, Plan, on_device
from ..._graph.transforms.graphs import Axis, batched
from ..._signature.call import ROOT, Call
from ..._signature.stamps import Buffer, Identity, intern
from ..._trace.executor import Executor
from ..._trace.trace import Trace
from ..._tree.flatten import is_key
from ..._xla.executable import executable_for

MEMORY_BUDGET = 256 << 20
"""Bytes that the intermediates of one piece may take over a batch, by default."""

_MAX_HASHED_SIZE = 1 << 16

Columns = dict[int, list[jax.Array]]
"""For some inputs, by position, their value in each run."""

_stack = jit("stack", lambda *arrays: jnp.stack(arrays))
_unstack = jit("unstack", lambda x: list(x))


class _Register(NamedTuple):
    array: jax.Array
    recipe: Hashable
    """Says how the array was computed. Equal recipes give equal arrays."""
    is_batched: bool = False


class SweepExecutor(Executor):
    """Each `run` gives the outputs for the next of `count` values of the `columns`."""

    def __init__(self, batcher: "Batcher", columns: Columns, count: int) -> None:
        self._start = functools.partial(batcher.runs, columns, count)
        self._runs: Iterator[Arrays] | None = None

    def run(self, trace: Trace, call: Call) -> Arrays:
        self._runs = self._runs or self._start(trace, call)
        return next(self._runs)


class Batcher:
    """Serves one sweep. It keeps what its last run computed without a batch axis."""

    def __init__(self, batch_size: int | None) -> None:
        self._batch_size = batch_size
        self._known: dict[Hashable, Arrays] = {}
        self._computed: dict[Hashable, Arrays] = {}

    def runs(
        self, columns: Columns, count: int, trace: Trace, call: Call
    ) -> Iterator[Arrays]:
        pieces = cut(trace.graph, trace.is_cut)
        inputs = [
            _Register(x, _recipe_of(x, is_constant=index >= len(call.arrays)))
            for index, x in enumerate(trace.inputs(call))
        ]
        code = [
            Instruction(functools.partial(self._run_piece, piece), piece.inputs)
            for piece in pieces.in_order
        ]
        plan, size = Plan(len(inputs), code, pieces.outputs), 1
        if columns and _can_batch(trace.graph):
            limit = self._batch_size or _affordable(pieces, columns)
            size = math.ceil(count / math.ceil(count / limit))
        for start in range(0, count, size):
            # The last batch is filled up, as another size would be another compile.
            batch = [min(index, count - 1) for index in range(start, start + size)]
            for position, column in columns.items():
                arrays = [column[index] for index in batch]
                with events.compiling(ROOT, "to stack a sweep's values"):
                    stacked = _stack(*arrays) if size > 1 else arrays[0]
                inputs[position] = _Register(stacked, object(), size > 1)
            outputs = plan.run(inputs)
            self._known, self._computed = self._computed, {}
            with events.compiling(ROOT, "to split a sweep's results"):
                rows = [
                    _unstack(x.array) if x.is_batched else [on_device(x.array)] * size
                    for x in outputs
                ]
            for index in range(min(size, count - start)):
                yield [row[index] for row in rows]

    def _run_piece(self, piece: Piece, *given: _Register) -> list[_Register]:
        graph, operands = piece.graph, [x.array for x in given]
        mask = tuple(x.is_batched for x in given)
        recipe: Hashable = object()
        made = (False,) * len(graph.outvars)
        if any(mask):
            axis = Axis(None, len(operands[mask.index(True)]))
            axes = tuple(0 if is_batched else None for is_batched in mask)
            graph, made = batched(graph, axis, tuple(map(jax.typeof, operands)), axes)
            results = _call(graph, operands, piece.path)
        elif _is_pure(graph):
            recipe = intern((fingerprint(graph), *(x.recipe for x in given)))
            results = self._known.get(recipe) or _call(graph, operands, piece.path)
            self._computed[recipe] = results
        else:
            results = _call(graph, operands, piece.path)
        return [_Register(x, (recipe, i), made[i]) for i, x in enumerate(results)]


def _is_pure(graph: Graph) -> bool:
    return not (graph.traits.has_effects or graph.traits.callbacks)


def _can_batch(graph: Graph) -> bool:
    """Under `vmap`, only threefry gives each key the numbers that it gives alone."""
    dtypes = graph.traits.dtypes.union(aval.dtype for aval in avals_of(graph.invars))
    others = [dtype for dtype in dtypes if is_key(dtype) and "fry" not in str(dtype)]
    draws = others or "rng_bit_generator" in graph.traits.primitives
    return _is_pure(graph) and not draws


def _call(graph: Graph, operands: Arrays, path: str) -> Arrays:
    executable, scalars = executable_for(graph)
    with events.compiling(ROOT + path, "a new program for a sweep"):
        return executable.run(*operands, *scalars)


def _recipe_of(x: jax.Array, is_constant: bool) -> Hashable:
    """Each capture has its own copies of NumPy arrays, and each trace of constants."""
    if isinstance(x, np.ndarray):
        return Buffer.of(x)
    is_plain = isinstance(x.dtype, np.dtype) and x.is_fully_addressable
    is_hashed = is_constant and is_plain and x.size <= _MAX_HASHED_SIZE
    return Buffer.of(x) if is_hashed else Identity(x)


def _affordable(pieces: Pieces, columns: Columns) -> int:
    """The largest batch within the budget, if no intermediate of a piece were freed."""
    varying, peak = set(columns), 1
    for piece in pieces.in_order:
        pairs = zip(piece.graph.invars, piece.inputs, strict=True)
        reached = {var for var, register in pairs if register in varying}
        if reached:
            varying.update(piece.outputs)
            for eqn in piece.graph.eqns:
                if not reached.isdisjoint(variables_in(eqn.invars)):
                    reached.update(eqn.outvars)
            peak = max(peak, sum(x.size * x.dtype.itemsize for x in avals_of(reached)))
    return max(MEMORY_BUDGET // peak, 1)
