"""Runs one trace for many values of some inputs, several of them at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..._base import events, kept
from ..._base.aliases import Arrays
from ..._graph.graph import Graph, avals_of, jit, variables_in
from ..._graph.pieces import Pieces
from ..._graph.transforms.graphs import Axis
from ..._graph.transforms.pieces import batched
from ..._signature.call import ROOT
from ..._trace.trace import Trace
from ..._tree.flatten import is_key
from ..._xla.compile import prepare
from ..._xla.executor import REUSING_XLA
from ..._xla.link import Linked, pieces_of
from ..._xla.reuse import Schedule

MEMORY_BUDGET = 256 << 20
"""Bytes that the intermediates of one piece may take over a batch, on a CPU."""

_SHARE_OF_FREE_MEMORY = 1 / 4

# XLA's time to compile a program grows faster than its number of inputs or outputs.
# This is also the largest batch by default, as a larger one is no quicker.
_MAX_OPERANDS = 64

Columns = dict[int, Arrays]
"""For some inputs, by position, their value in each run."""

_stack = jit("stack", lambda *arrays: jnp.stack(arrays))
_join = jit("join", lambda *arrays: jnp.concatenate(arrays))
_row = jit("row", lambda x, i: jax.lax.dynamic_index_in_dim(x, i, keepdims=False))


def _on_host(x: jax.Array) -> np.ndarray:
    if getattr(x, "is_fully_addressable", True) or x.is_fully_replicated:
        return np.asarray(x)
    from jax.experimental import multihost_utils

    return multihost_utils.process_allgather(x, tiled=True)


def _row_of(array: np.ndarray | jax.Array, index: int) -> np.ndarray | jax.Array:
    return array[index] if isinstance(array, np.ndarray) else _row(array, index)


class BatchOutputs(NamedTuple):
    """The outputs of `size` runs. One that differs between them has a first axis."""

    outputs: Arrays
    axes: list[int | None]
    size: int

    def rows(self, *, on_host: bool) -> Iterator[list[Any]]:
        outputs: Sequence[np.ndarray | jax.Array] = self.outputs
        if on_host:
            outputs = list(map(_on_host, self.outputs))
        pairs = list(zip(outputs, self.axes, strict=True))
        for index in range(self.size):
            with events.compiling(ROOT, "to split a sweep's results"):
                row = [x if axis is None else _row_of(x, index) for x, axis in pairs]
            yield row


class Batcher:
    """Runs the batches of one sweep.

    Unless the model has `reuse=True`, it keeps only what its last batch could use, and
    nothing outlives the sweep.
    """

    def __init__(self, batch_size: int | None, *, reuses: bool) -> None:
        self._batch_size = batch_size
        self._store = kept.shared if reuses else kept.OutputStore()

    def batches(
        self, trace: Trace, inputs: Arrays, columns: Columns, count: int
    ) -> Iterator[BatchOutputs]:
        batch_inputs = list(inputs)
        size = 1
        if columns and _can_batch(trace.graph):
            pieces = pieces_of(trace, reuses=True)
            limit = self._batch_size or _affordable(pieces, columns, _budget(inputs))
            size = math.ceil(count / math.ceil(count / limit))
        linked = None
        axes: list[int | None] = [None] * len(trace.graph.outvars)
        for start in range(0, count, size):
            # The last batch is filled up, as another size would be another compile.
            batch = [min(index, count - 1) for index in range(start, start + size)]
            for position, column in columns.items():
                arrays = [column[index] for index in batch]
                batch_inputs[position] = _stacked(arrays) if size > 1 else arrays[0]
            if linked is None and size > 1:
                in_axes = [
                    0 if i in columns else None for i in range(len(batch_inputs))
                ]
                types = list(map(jax.typeof, batch_inputs))
                mapped, out_axes = batched(pieces, Axis(None, size), types, in_axes)
                linked = Linked(mapped, {})
                axes = list(out_axes)
            linked = linked or REUSING_XLA.linked(trace)
            if not linked.is_compiled:
                prepare(linked, batch_inputs)
            schedule = Schedule(linked, batch_inputs, self._store, varying=columns)
            if self._store is not kept.shared:
                self._store.keep_only(schedule.keys)
            outputs = schedule.run(keeps_results=False)
            del schedule
            yield BatchOutputs(outputs, axes, min(size, count - start))


def _stacked(arrays: Arrays, join: Callable[..., jax.Array] = _stack) -> jax.Array:
    starts = range(0, len(arrays), _MAX_OPERANDS)
    with events.compiling(ROOT, "to stack a sweep's values"):
        parts = [join(*arrays[i : i + _MAX_OPERANDS]) for i in starts]
    return parts[0] if len(parts) == 1 else _stacked(parts, _join)


def _can_batch(graph: Graph) -> bool:
    """Under `vmap`, only threefry gives each key the numbers that it gives alone."""
    dtypes = graph.traits.dtypes.union(aval.dtype for aval in avals_of(graph.invars))
    others = [dtype for dtype in dtypes if is_key(dtype) and "fry" not in str(dtype)]
    draws = others or "rng_bit_generator" in graph.traits.primitives
    return graph.traits.is_pure and not draws


def _budget(inputs: Arrays) -> int:
    """A share of the memory that is free on the inputs' devices, if they report it.

    It is a power of two, so that the next sweep has the same batches and programs.
    Several processes must agree on their batches, and so go by no device.
    """
    shardings = {x.sharding for x in inputs if isinstance(x, jax.Array)}
    if not all(x.is_fully_addressable for x in shardings):
        return MEMORY_BUDGET
    free = [_free_bytes(x) for sharding in shardings for x in sharding.device_set]
    known = [x for x in free if x is not None]
    if not known:
        return MEMORY_BUDGET
    share = max(int(min(known) * _SHARE_OF_FREE_MEMORY), 1)
    return 2 ** (share.bit_length() - 1)


def _free_bytes(device: Any) -> int | None:
    stats = device.memory_stats() or {}
    limit = stats.get("bytes_limit")
    return limit - stats["bytes_in_use"] if limit else None


def _affordable(pieces: Pieces, columns: Columns, budget: int) -> int:
    """The largest batch within the budget, if no intermediate of a piece were freed."""
    varying = set(columns)
    peak = 1
    for piece in pieces.in_order:
        pairs = zip(piece.graph.invars, piece.inputs, strict=True)
        reached = {var for var, register in pairs if register in varying}
        if reached:
            varying.update(piece.outputs)
            for eqn in piece.graph.eqns:
                if not reached.isdisjoint(variables_in(eqn.invars)):
                    reached.update(eqn.outvars)
            peak = max(peak, sum(x.size * x.dtype.itemsize for x in avals_of(reached)))
    return min(max(budget // peak, 1), _MAX_OPERANDS)
