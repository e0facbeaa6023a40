"""Runs traces piece by piece, skipping pieces that it has run and batching the rest."""

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from ..._base import events
from ..._graph.fingerprint import Fingerprint, fingerprint
from ..._graph.graph import Graph, variables_in
from ..._signature.call import ROOT, Call
from ..._signature.stamps import Buffer, Identity, intern
from ..._trace.trace import Trace
from ..._xla import failures, link
from ..._xla.executable import executable_for, jit

MEMORY_BUDGET = 256 << 20
"""Bytes that the intermediates of one piece may take over a batch, by default."""

_MAX_HASHED_SIZE = 1 << 16

Columns = dict[int, list[Any]]
"""For some inputs, by position, their value in each run."""

_stack_jit = jit("stack", lambda *arrays: jax.numpy.stack(arrays))
_unstack_jit = jit("unstack", lambda x: list(x))


def _stack(*arrays: Any) -> Any:
    with events.compiling(ROOT, "to stack a sweep's values"):
        return _stack_jit(*arrays)


def _unstack(x: Any) -> list[Any]:
    with events.compiling(ROOT, "to split a sweep's results"):
        return _unstack_jit(x)


def _has_effects(graph: Graph) -> bool:
    return any(eqn.effects or "callback" in eqn.params for eqn in graph.all_eqns())


class Runner:
    """Reuses a value if its token, which says how it was computed, is known.

    Only what the last run computed without a batch axis is kept.
    """

    def __init__(self, batch_size: int | None) -> None:
        self._batch_size = batch_size
        self._known: dict[Hashable, Sequence[Any]] = {}
        self._batched: dict[Hashable, tuple[Graph, Fingerprint]] = {}
        self._impure: dict[Hashable, bool] = {}

    def run(
        self, trace: Trace, call: Call, columns: Columns, count: int
    ) -> Iterator[Sequence[Any]]:
        """The trace's outputs for each of `count` runs."""
        # Hoisting would move the edit's own code ahead of the work that can be reused.
        pieces, outputs = link.pieces_of(
            trace.graph, call.body.regions is not None, hoist=False
        )
        inputs = list(trace.inputs(call))
        tokens = [_token(x, i >= len(call.arrays)) for i, x in enumerate(inputs)]
        size = 1
        if columns and not any(map(self._is_impure, pieces)):
            limit = self._batch_size or _affordable(pieces, columns)
            size = math.ceil(count / math.ceil(count / limit))
        for start in range(0, count, size):
            # The last batch is filled up, as another size would be another compile.
            chosen = [min(index, count - 1) for index in range(start, start + size)]
            for position, column in columns.items():
                arrays = [column[index] for index in chosen]
                inputs[position] = _stack(*arrays) if size > 1 else arrays[0]
                tokens[position] = object()
            values, batched = self._once(
                pieces, inputs, tokens, set(columns) if size > 1 else set(), outputs
            )
            rows = [
                _unstack(x) if flag else [x] * size
                for x, flag in zip(values, batched, strict=True)
            ]
            for index in range(min(size, count - start)):
                yield [_on_device(row[index]) for row in rows]

    def _is_impure(self, piece: link.Piece) -> bool:
        if piece.mark.shape not in self._impure:
            self._impure[piece.mark.shape] = _has_effects(piece.graph)
        return self._impure[piece.mark.shape]

    def _once(
        self,
        pieces: Sequence[link.Piece],
        inputs: Sequence[Any],
        tokens: Sequence[Hashable],
        batched: set[int],
        outputs: Sequence[int],
    ) -> tuple[list[Any], list[bool]]:
        values, tokens = list(inputs), list(tokens)
        last_user = {register: piece for piece in pieces for register in piece.inputs}
        kept: dict[Hashable, Sequence[Any]] = {}
        for piece in pieces:
            mask = tuple(register in batched for register in piece.inputs)
            operands = [values[register] for register in piece.inputs]
            mark = piece.mark
            key: Hashable = intern(
                (mark.shape, mark.constants, *map(tokens.__getitem__, piece.inputs))
            )
            if any(mask):
                results = _call(
                    *self._with_batch_axis(piece, mask, operands), operands, piece.path
                )
                batched.update(piece.outputs)
            elif self._is_impure(piece):
                results, key = _call(piece.graph, mark, operands, piece.path), object()
            else:
                results = self._known.get(key) or _call(
                    piece.graph, mark, operands, piece.path
                )
                kept[key] = results
            values += results
            tokens += [(key, index) for index in range(len(results))]
            for register in piece.inputs:
                if last_user[register] is piece and register not in outputs:
                    values[register] = None
        self._known = kept
        return [values[i] for i in outputs], [i in batched for i in outputs]

    def _with_batch_axis(
        self, piece: link.Piece, mask: Sequence[bool], operands: Sequence[Any]
    ) -> tuple[Graph, Fingerprint]:
        size = len(operands[mask.index(True)])
        key = (piece.mark.shape, piece.mark.constants, mask, size)
        if key not in self._batched:
            mapped = jax.vmap(
                piece.graph.evaluate, [0 if flag else None for flag in mask]
            )
            graph = Graph.of(jax.make_jaxpr(mapped)(*operands))
            if len(graph.invars) > len(operands):  # An inner `jit` keeps the constants.
                graph = Graph.of(jax.make_jaxpr(jit("batch", mapped))(*operands))
            self._batched[key] = graph, fingerprint(graph)
        return self._batched[key]


def _call(graph: Graph, mark: Fingerprint, operands: Sequence[Any], path: str) -> Any:
    executable, vectors = executable_for(graph, mark, ())
    function = executable.function
    with events.compiling(ROOT + path, "a new program for a sweep"):
        return (failures.waiting(function, graph) if mark.calls_host else function)(
            *operands, *vectors
        )


def _token(x: Any, is_constant: bool) -> Hashable:
    """Each capture has its own copies of NumPy arrays, and each trace of constants."""
    if isinstance(x, np.ndarray):
        return Buffer.of(x)
    is_plain = isinstance(x.dtype, np.dtype) and x.is_fully_addressable
    if is_constant and is_plain and x.size <= _MAX_HASHED_SIZE:
        return Buffer.of(np.asarray(x))
    return Identity(x)


def _on_device(x: Any) -> Any:
    return jax.device_put(x) if isinstance(x, np.ndarray) else x


def _affordable(pieces: Sequence[link.Piece], columns: Columns) -> int:
    """The largest batch within the budget, if no intermediate of a piece were freed."""
    varying, peak = set(columns), 1
    for piece in pieces:
        pairs = zip(piece.graph.invars, piece.inputs, strict=True)
        reached = {var for var, register in pairs if register in varying}
        if reached:
            varying.update(piece.outputs)
            for eqn in piece.graph.eqns:
                if not reached.isdisjoint(variables_in(eqn.invars)):
                    reached.update(eqn.outvars)
            peak = max(peak, sum(v.aval.size * v.aval.dtype.itemsize for v in reached))
    return max(MEMORY_BUDGET // peak, 1)
