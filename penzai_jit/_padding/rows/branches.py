"""Runs a layer on each row of a batch whose lengths are traced numbers.

The layer is traced at every length that a row can have, and the program chooses among
those traces as it runs. Lengths share a branch where their graphs show that they can:

1. A graph that ignores later entries serves each shorter one that has its form.
2. Graphs whose padded forms differ only in scalars, as a mean's divisor does, share
   that form. Each length's scalars are in a table.
3. Any other length has a branch of its own.
"""

import collections
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..._base.aliases import Arrays
from ..._graph.fingerprint import fingerprint
from ..._graph.graph import avals_of
from ..._graph.passes.inputs import lift_scalars
from ..._graph.rules import functions_in
from ..._graph.scalars import pack
from ..._signature import code
from ..._tree.named import data_of
from ..arrays import resized
from ..graphs.rewrite import PaddedGraph, Widening
from .calls import LAYER_ERRORS, CallOutputs
from .splitting import Carried, FlatValue, Row, RowCall, RowOutputs, row_at
from .traces import LayerTrace, start_alike


class Branch(NamedTuple):
    """One way to run a row.

    Attributes:
        lengths: The lengths of the rows that it serves.
        size: How many entries of the row it takes, and gives.
        trace: The trace whose inputs and outputs it has.
        run: Takes the row's length and the trace's operands.
    """

    lengths: list[int]
    size: int
    trace: LayerTrace
    run: Callable[[jax.Array, Arrays], Arrays]


class BatchRun(NamedTuple):
    result: Any
    refused_length: jax.Array | None  # That of a row which it could not run, or 0.
    refusals: tuple[tuple[int, str], ...]  # Each such length, and the reason.


def _traces(
    rows: RowCall, row: Row, carried: Carried, lengths: Sequence[int]
) -> tuple[dict[int, LayerTrace], dict[int, Exception]]:
    """The layer's trace at each length, or its error there. The longest come first."""
    traces = {}
    errors: dict[int, Exception] = {}
    for length in sorted(lengths, reverse=True):
        types = rows.input_types(row, length, carried)
        try:
            traces[length] = LayerTrace(rows.call, types)
        except LAYER_ERRORS as error:
            errors[length] = error
    return traces, errors


def _branches(traces: Mapping[int, LayerTrace], width: int) -> list[Branch]:
    by_prefix: list[Branch] = []
    for length, trace in traces.items():
        if by_prefix and _serves(by_prefix[-1], trace):
            by_prefix[-1].lengths.append(length)
        else:
            by_prefix.append(_direct(trace, length))
    shared = [branch for branch in by_prefix if len(branch.lengths) > 1]
    lone = [branch for branch in by_prefix if len(branch.lengths) == 1]
    return shared + (_by_padded_form(lone, width) if len(lone) > 2 else lone)


def _direct(trace: LayerTrace, length: int) -> Branch:
    return Branch([length], length, trace, lambda _, xs: trace.graph.evaluate(*xs))


def _serves(branch: Branch, shorter: LayerTrace) -> bool:
    """Whether a branch's first entries are what a shorter trace gives."""
    if not (_is_plain(branch.trace) and _is_plain(shorter)):
        return False
    longer = branch.trace.result
    sizes = longer.resizing_to(shorter.result)
    return sizes is not None and longer.ignores_later_entries(sizes)


def _is_plain(trace: LayerTrace) -> bool:
    """Whether its graph says all: a derivative rule could depend on the length too."""
    rules = trace.graph.rules
    return not (trace.is_observer or (rules and functions_in(rules, _is_users)))


def _is_users(function: Any) -> bool:
    return not code.is_stock_namespace(function.__globals__)


def _by_padded_form(branches: list[Branch], width: int) -> list[Branch]:
    """Joins branches of one length each, where their padded graphs have one form."""
    groups = collections.defaultdict[Hashable, list[tuple[Branch, Any]]](list)
    for branch in branches:
        padded = _padded(branch, width)
        key: Hashable = branch.size
        if padded is not None:
            key = fingerprint(padded.graph).form
            if groups[key] and not _have_same_constants(groups[key][0][0], branch):
                key = branch.size
        groups[key].append((branch, padded))
    return [
        _masked(members, width) if len(members) > 1 else members[0][0]
        for members in groups.values()
    ]


def _padded(branch: Branch, width: int) -> PaddedGraph | None:
    """The branch's graph at one more than the width, so that every row has padding."""
    trace = branch.trace
    length = branch.size
    if length < 2 or trace.is_observer:
        return None
    how = Widening(excess=width + 1 - length, keeps_rules=True)
    padded = PaddedGraph(trace.graph, trace.position_groups(length), how)
    pads_constants = any(padded.input_axes[: len(trace.consts)])
    if padded.obstacles or padded.graph.rules or pads_constants:
        return None
    return padded if trace.pads_only_positions(padded.output_axes, length) else None


def _have_same_constants(a: Branch, b: Branch) -> bool:
    return all(map(start_alike, a.trace.consts, b.trace.consts))


def _masked(members: Sequence[tuple[Branch, PaddedGraph]], width: int) -> Branch:
    first, padded = members[0]
    lengths = [branch.size for branch, _ in members]
    scalars = [pack(fingerprint(form.graph).scalars, "all") for _, form in members]
    tables = []
    for vectors in zip(*scalars, strict=True):
        table = np.zeros((width + 1, len(vectors[0])), vectors[0].dtype)
        table[lengths] = vectors
        tables.append(table)
    graph = lift_scalars(padded.graph, "all")

    def run(length: jax.Array, operands: Arrays) -> Arrays:
        pairs = zip(operands, padded.input_axes, strict=True)
        inputs = [resized(x, axes, 1) for x, axes in pairs]
        constants = [jnp.asarray(table)[length] for table in tables]
        padding = (width + 1 - length).astype(np.int32)
        outputs = graph.evaluate(padding, *inputs, *constants)
        pairs = zip(outputs, padded.output_axes, strict=True)
        return [resized(y, axes, -1) for y, axes in pairs]

    return Branch(lengths, width, first.trace, run)


def _zero_outputs(trace: LayerTrace) -> CallOutputs:
    avals = avals_of(trace.graph.outvars)
    return trace.rebuilt([jax.lax.full_like(aval, 0) for aval in avals])


def _has_same_type(old: object, new: object) -> bool:
    """Whether a trace for one value of a variable serves for another."""
    flat = FlatValue.of(old), FlatValue.of(new)
    weak = [[jax.typeof(data_of(x)).weak_type for x in own.arrays] for own in flat]
    return flat[0].has_type_of(flat[1]) and weak[0] == weak[1]


class _RowLoop:
    """A loop over the rows, which passes on the variables that they share.

    The first row to run may change such a variable's type, as when it adds a vector to
    a total of 0. The later rows then need traces of their own.
    """

    def __init__(self, rows: RowCall, lengths: Sequence[int]) -> None:
        self._rows = rows
        self._stacked = rows.stacked()
        row = row_at(self._stacked, 0)
        traces, errors = _traces(rows, row, {}, lengths)
        if not traces:
            raise errors[max(errors)]
        examples = self._examples(traces)
        self._outputs = RowOutputs(rows, examples)

        state = rows.call.inputs.state
        written = {
            index: value
            for outputs, _ in reversed(examples)
            for index, value in outputs.writes.items()
            if not self._outputs.has_variable(index)
        }
        self._changes_types = not all(
            _has_same_type(state[index], value) for index, value in written.items()
        )
        start = written if self._changes_types else {i: state[i] for i in written}
        self._carried = {index: FlatValue.of(value) for index, value in start.items()}
        self._stages = [_branches(traces, rows.width)]
        if self._changes_types:
            later_traces, later_errors = _traces(rows, row, written, lengths)
            self._stages.append(_branches(later_traces, rows.width))
            errors = later_errors | errors
        self._refusals = {n: f"{type(x).__name__}: {x}" for n, x in errors.items()}

    @staticmethod
    def _examples(traces: Mapping[int, LayerTrace]) -> list[tuple[CallOutputs, int]]:
        """Outputs of the longest trace, and of each that writes another variable."""
        examples: list[tuple[CallOutputs, int]] = []
        written: set[int] = set()
        for length, trace in traces.items():
            if not examples or not written.issuperset(trace.outputs.writes):
                examples.append((_zero_outputs(trace), length))
                written.update(trace.outputs.writes)
        return examples

    def run(self) -> BatchRun:
        lengths = jnp.asarray(self._rows.lengths())
        first, *others = self._stages[0]
        if not (others or self._refusals or first.trace.is_observer):
            # The longest trace gave the outputs their form, so it cannot be refused.
            one_row = functools.partial(self._run_branch, first, {})
            _, stacked = jax.vmap(one_row)(self._stacked, lengths)
            return BatchRun(self._outputs.joined(stacked).result, None, ())

        start = {index: value.arrays for index, value in self._carried.items()}
        (_, carry), (stacked, is_refused) = jax.lax.scan(
            self._step, (False, start), (self._stacked, lengths)
        )
        outputs = self._outputs.joined(stacked)
        self._rows.call.write(outputs.writes | self._values(carry))
        if not self._refusals:
            return BatchRun(outputs.result, None, ())
        refused_length = jnp.where(is_refused, lengths, 0).max()
        return BatchRun(outputs.result, refused_length, tuple(self._refusals.items()))

    def _values(self, carry: Mapping[int, Arrays]) -> dict[int, object]:
        return {i: self._carried[i].tree(arrays) for i, arrays in carry.items()}

    def _step(self, state: Any, item: tuple[Row, jax.Array]) -> tuple[Any, Any]:
        has_run, carry = state
        row, length = item
        functions = [
            functools.partial(self._skip, is_refused=True),
            functools.partial(self._skip, is_refused=False),
        ]
        choices = np.zeros((len(self._stages), self._rows.width + 1), np.int32)
        choices[:, 0] = 1
        for stage, branches in enumerate(self._stages):
            for branch in branches:
                choices[stage, branch.lengths] = len(functions)
                is_first = self._changes_types and stage == 0
                functions.append(functools.partial(self._try_branch, branch, is_first))
        stage_index = has_run.astype(np.int32) * (len(self._stages) - 1)
        choice = jnp.asarray(choices)[stage_index, length]
        carry, arrays, is_refused = jax.lax.switch(
            choice, functions, carry, row, length
        )
        return (has_run | (length > 0), carry), (arrays, is_refused)

    def _skip(self, carry: Any, row: Row, _: jax.Array, *, is_refused: bool) -> Any:
        return carry, self._outputs.of_empty_row(row), np.bool_(is_refused)

    def _try_branch(
        self, branch: Branch, is_first: bool, carry: Any, row: Row, length: jax.Array
    ) -> Any:
        """Runs a branch. One whose outputs have another form refuses its lengths."""
        carried = {} if is_first else self._values(carry)
        try:
            return *self._run_branch(branch, carried, row, length), np.False_
        except ValueError as error:
            self._refusals |= dict.fromkeys(branch.lengths, str(error))
            return self._skip(carry, row, length, is_refused=True)

    def _run_branch(
        self, branch: Branch, carried: Carried, row: Row, length: jax.Array
    ) -> tuple[dict[int, Arrays], list[list[Any]]]:
        inputs = self._rows.inputs(row, branch.size, carried)
        run = branch.run
        # Or else a gradient would keep the intermediates of every branch, for each row.
        if len(self._stages[0]) > 1 and branch.trace.graph.traits.is_pure:
            run = jax.checkpoint(run)
        outputs = branch.trace.rebuilt(run(length, branch.trace.operands(inputs)))
        for index in outputs.writes:
            if not (index in self._carried or self._outputs.has_variable(index)):
                raise ValueError("It writes a variable that the first row does not.")
        state = dict(enumerate(inputs.state)) | outputs.writes
        carry: dict[int, Arrays] = {
            index: FlatValue.of(state[index]).arrays_like(example, branch.size)
            for index, example in self._carried.items()
        }
        return carry, self._outputs.of_row(row, outputs, branch.size)


def run_branches(rows: RowCall, lengths: Sequence[int]) -> BatchRun:
    """Runs a batch whose rows have these lengths or 0, and writes the variables."""
    return _RowLoop(rows, lengths).run()
