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
import types
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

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
from .calls import LAYER_ERRORS, CallOutputs, Value
from .splitting import Carried, FlatValue, Row, RowArrays, RowCall, RowOutputs, row_at
from .traces import LayerTrace, start_alike

_Carry = dict[int, list[Value]]
"""The arrays of each variable that passes from row to row, by its position."""
_Outcome = tuple[_Carry, RowArrays, jax.Array | np.bool_]
"""What one row leaves: the carry, its own arrays, and whether it was refused."""
_LoopState = tuple[jax.Array | np.bool_, _Carry]
"""Whether any row has run yet, and the carry."""

# The first two choices of the loop's `switch`. The branches follow them.
_REFUSED = 0
_EMPTY = 1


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
    """The outcome of running a layer on every row of a batch.

    Attributes:
        result: The rows' results, joined into a batch.
        refused_length: The length of a row that the layer could not run, or 0. It is
            None if no length is refused.
        refusals: Each length that the layer cannot run, and the reason.
    """

    result: object
    refused_length: jax.Array | None = None
    refusals: tuple[tuple[int, str], ...] = ()


class _PaddedBranch(NamedTuple):
    """A branch of one length, and its graph with padding."""

    branch: Branch
    padded: PaddedGraph


def _traces(
    rows: RowCall, row: Row, carried: Carried, lengths: Sequence[int]
) -> tuple[dict[int, LayerTrace], dict[int, Exception]]:
    """The layer's trace at each length, or its error there. The longest come first."""
    traces = {}
    errors: dict[int, Exception] = {}
    for length in sorted(lengths, reverse=True):
        input_types = rows.input_types(row, length, carried)
        try:
            traces[length] = LayerTrace(rows.call, input_types)
        except LAYER_ERRORS as error:
            errors[length] = error
    return traces, errors


def _branches(traces: Mapping[int, LayerTrace], width: int) -> list[Branch]:
    """The branches that serve these traces, which must come longest first."""
    by_prefix: list[Branch] = []
    for length, trace in traces.items():
        if by_prefix and _serves(by_prefix[-1], trace):
            by_prefix[-1].lengths.append(length)
        else:
            by_prefix.append(_direct(trace, length))
    shared = [branch for branch in by_prefix if len(branch.lengths) > 1]
    lone = [branch for branch in by_prefix if len(branch.lengths) == 1]
    if len(lone) > 2:
        lone = _by_padded_form(lone, width)
    return shared + lone


def _direct(trace: LayerTrace, length: int) -> Branch:
    """The branch that runs a trace as it is."""

    def run(_length: jax.Array, operands: Arrays) -> Arrays:
        return trace.graph.evaluate(*operands)

    return Branch(lengths=[length], size=length, trace=trace, run=run)


def _serves(branch: Branch, shorter: LayerTrace) -> bool:
    """Whether a branch's first entries are what a shorter trace gives."""
    if not (_is_plain(branch.trace) and _is_plain(shorter)):
        return False
    longer = branch.trace.result
    sizes = longer.resizing_to(shorter.result)
    return sizes is not None and longer.ignores_later_entries(sizes)


def _is_plain(trace: LayerTrace) -> bool:
    """Whether a trace's graph says all. A user's rule could depend on the length."""
    rules = trace.graph.rules
    return not (trace.is_observer or (rules and functions_in(rules, _is_users)))


def _is_users(function: types.FunctionType) -> bool:
    return not code.is_stock_namespace(function.__globals__)


def _by_padded_form(branches: list[Branch], width: int) -> list[Branch]:
    """Joins branches of one length each, where their padded graphs have one form."""
    # The first branch of each form. One that stays alone has its length as the key.
    leaders: dict[Hashable, Branch] = {}
    members = collections.defaultdict[Hashable, list[_PaddedBranch]](list)
    for branch in branches:
        padded = _padded(branch, width)
        if padded is not None:
            form = fingerprint(padded.graph).form
            leader = leaders.setdefault(form, branch)
            if leader is branch or _have_same_constants(leader, branch):
                members[form].append(_PaddedBranch(branch, padded))
                continue
        leaders[branch.size] = branch
    return [
        _masked(members[key], width) if len(members[key]) > 1 else leader
        for key, leader in leaders.items()
    ]


def _padded(branch: Branch, width: int) -> PaddedGraph | None:
    """The branch's graph at one more than the width, so that every row has padding."""
    trace = branch.trace
    length = branch.size
    if length < 2 or trace.is_observer:
        return None
    widening = Widening(excess=width + 1 - length, keeps_rules=True)
    padded = PaddedGraph(trace.graph, trace.position_groups(length), widening)
    pads_constants = any(padded.input_axes[: len(trace.consts)])
    if padded.obstacles or padded.graph.rules or pads_constants:
        return None
    return padded if trace.pads_only_positions(padded.output_axes, length) else None


def _have_same_constants(a: Branch, b: Branch) -> bool:
    return all(map(start_alike, a.trace.consts, b.trace.consts))


def _masked(members: Sequence[_PaddedBranch], width: int) -> Branch:
    """One branch for several lengths, which looks up each one's scalars in tables."""
    first, padded = members[0]
    lengths = [member.branch.size for member in members]
    scalars = [
        pack(fingerprint(member.padded.graph).scalars, lifted="all")
        for member in members
    ]
    tables = []
    for vectors in zip(*scalars, strict=True):
        table = np.zeros((width + 1, len(vectors[0])), vectors[0].dtype)
        table[lengths] = vectors
        tables.append(table)
    graph = lift_scalars(padded.graph, lifted="all")

    def run(length: jax.Array, operands: Arrays) -> Arrays:
        pairs = zip(operands, padded.input_axes, strict=True)
        inputs = [resized(x, axes, 1) for x, axes in pairs]
        constants = [jnp.asarray(table)[length] for table in tables]
        padding = (width + 1 - length).astype(np.int32)
        outputs = graph.evaluate(padding, *inputs, *constants)
        pairs = zip(outputs, padded.output_axes, strict=True)
        return [resized(y, axes, -1) for y, axes in pairs]

    return Branch(lengths=lengths, size=width, trace=first.trace, run=run)


def _zero_outputs(trace: LayerTrace) -> CallOutputs:
    avals = avals_of(trace.graph.outvars)
    return trace.rebuilt([jax.lax.full_like(aval, 0) for aval in avals])


def _has_same_type(old: object, new: object) -> bool:
    """Whether a trace for one value of a variable serves for another."""
    before = FlatValue.of(old)
    after = FlatValue.of(new)
    return before.has_type_of(after) and _weak_types(before) == _weak_types(after)


def _weak_types(value: FlatValue) -> list[bool]:
    return [jax.typeof(data_of(x)).weak_type for x in value.arrays]


class _RowLoop:
    """A loop over the rows, which passes on the variables that they share.

    The first row to run may change such a variable's type, as when it adds a vector to
    a total of 0. The later rows then need traces of their own.
    """

    def __init__(self, rows: RowCall, lengths: Sequence[int]) -> None:
        self._rows = rows
        self._stacked = rows.stacked()
        row = row_at(self._stacked, 0)
        traces, errors = _traces(rows, row, carried={}, lengths=lengths)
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
        # The branches for the first row to run, and then those for the later rows.
        self._stages = [_branches(traces, rows.width)]
        if self._changes_types:
            later_traces, later_errors = _traces(rows, row, written, lengths)
            self._stages.append(_branches(later_traces, rows.width))
            errors = later_errors | errors
        self._refusals = {
            length: f"{type(error).__name__}: {error}"
            for length, error in errors.items()
        }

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
            return BatchRun(self._outputs.joined(stacked).result)

        start = {index: value.arrays for index, value in self._carried.items()}
        initial: _LoopState = (np.False_, start)
        (_, carry), (stacked, is_refused) = jax.lax.scan(
            self._step, initial, (self._stacked, lengths)
        )
        outputs = self._outputs.joined(stacked)
        self._rows.call.write(outputs.writes | self._values(carry))
        if not self._refusals:
            return BatchRun(outputs.result)
        refused_length = jnp.where(is_refused, lengths, 0).max()
        return BatchRun(outputs.result, refused_length, tuple(self._refusals.items()))

    def _values(self, carry: _Carry) -> dict[int, object]:
        return {i: self._carried[i].tree(arrays) for i, arrays in carry.items()}

    def _step(
        self, state: _LoopState, item: tuple[Row, jax.Array]
    ) -> tuple[_LoopState, tuple[RowArrays, jax.Array]]:
        """Runs one row, on the branch that its length and the stage choose."""
        has_run, carry = state
        row, length = item
        functions = [
            functools.partial(self._skip, is_refused=True),
            functools.partial(self._skip, is_refused=False),
        ]
        shape = (len(self._stages), self._rows.width + 1)
        choices = np.full(shape, _REFUSED, np.int32)  # By stage and length.
        choices[:, 0] = _EMPTY
        for stage, branches in enumerate(self._stages):
            is_first = self._changes_types and stage == 0
            for branch in branches:
                choices[stage, branch.lengths] = len(functions)
                functions.append(
                    functools.partial(self._try_branch, branch, is_first=is_first)
                )
        stage_index = has_run.astype(np.int32) * (len(self._stages) - 1)
        choice = jnp.asarray(choices)[stage_index, length]
        carry, arrays, is_refused = jax.lax.switch(
            choice, functions, carry, row, length
        )
        return (has_run | (length > 0), carry), (arrays, is_refused)

    def _skip(
        self, carry: _Carry, row: Row, _: jax.Array, *, is_refused: bool
    ) -> _Outcome:
        return carry, self._outputs.of_empty_row(row), np.bool_(is_refused)

    def _try_branch(
        self,
        branch: Branch,
        carry: _Carry,
        row: Row,
        length: jax.Array,
        *,
        is_first: bool,
    ) -> _Outcome:
        """Runs a branch. One whose outputs have another form refuses its lengths."""
        carried = {} if is_first else self._values(carry)
        try:
            new_carry, arrays = self._run_branch(branch, carried, row, length)
        except ValueError as error:
            self._refusals |= dict.fromkeys(branch.lengths, str(error))
            return self._skip(carry, row, length, is_refused=True)
        return new_carry, arrays, np.False_

    def _run_branch(
        self, branch: Branch, carried: Carried, row: Row, length: jax.Array
    ) -> tuple[_Carry, RowArrays]:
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
        carry = {
            index: FlatValue.of(state[index]).arrays_like(example, branch.size)
            for index, example in self._carried.items()
        }
        return carry, self._outputs.of_row(row, outputs, branch.size)


def run_branches(rows: RowCall, lengths: Sequence[int]) -> BatchRun:
    """Runs a batch whose rows have these lengths or 0, and writes the variables."""
    return _RowLoop(rows, lengths).run()
