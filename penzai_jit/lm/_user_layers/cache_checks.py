"""Shows that a user's layer gives with a cache what it gives on each whole text.

With a cache the layer gets a prompt, and then one token at a time. That is right if its
trace for the whole text works on each position alone, and is the trace for those pieces
at another length. We check that for every length that a text reaches.
"""

import collections
import dataclasses
import enum
import functools
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

import jax
from penzai import pz
from penzai.core.named_axes import NamedArrayBase

from ..._base.features import Feature, FeatureRole
from ..._base.fields import static_field
from ..._base.internals import RAW_VALUE, raw_value
from ..._edits.positions import KV_SEQ, POSITION_AXES, POSITIONS, SEQ, SideInputs
from ..._foreign.numpy_layer import FromNumpy
from ..._foreign.options import ForeignLayer
from ..._graph.dimensions.joining import Group
from ..._padding.rows.calls import LAYER_ERRORS, LayerCall
from ..._padding.rows.surveys import surveyed
from ..._padding.rows.traces import LayerTrace, ResultGraph, struct_like, types_of
from ..._tree.named import data_axes, root_of, with_data
from ..._tree.nodes import Parts
from ..._tree.places import Place
from ..._tree.variables import Variable, split_with_values
from .._sharing import side_inputs_for, uses_shared_values
from .finding import without_padding

_LENGTHS_AT_ONCE = 8
"""One entry in the cache of traces holds the verdicts for this many lengths."""


class UncacheableError(Exception):
    """A layer needs plain calls on the whole text. The message says which, and why."""


def uncacheable(path: str, why: str) -> UncacheableError:
    return UncacheableError(f"The layer at {path} {why}")


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class StepTypes:
    """The types of a layer's input and side inputs, for one new token of each row."""

    structure: jax.tree_util.PyTreeDef
    leaves: tuple[Hashable, ...]

    @staticmethod
    def of(x: object, side_inputs: SideInputs) -> "StepTypes":
        leaves, structure = jax.tree.flatten(types_of((x, dict(side_inputs))))
        return StepTypes(structure, tuple(leaves))

    def resized(
        self, queries: int, keys: int | None = None
    ) -> tuple[object, SideInputs]:
        """The input and side inputs for more tokens, and by default the same cache."""

        def resize(_: Place, x: object) -> object:
            if not isinstance(x, NamedArrayBase):
                return x
            shape = list(x.data_array.shape)
            for name, axis in data_axes(x).items():
                if _is_key_axis(x, name):
                    shape[axis] = keys or shape[axis]
                elif name == SEQ:
                    shape[axis] = queries
            return with_data(x, struct_like(x.data_array, shape))

        return root_of(jax.tree.unflatten(self.structure, self.leaves)).rebuild(resize)

    def has_keys(self) -> bool:
        """Whether the input runs along the cache, with its empty slots."""
        x, _ = self.resized(1)
        arrays = (place.node for place in root_of(x).leaves())
        named = (y for y in arrays if isinstance(y, NamedArrayBase))
        return any(_is_key_axis(y, name) for y in named for name in y.named_shape)


def _is_key_axis(x: NamedArrayBase, name: Hashable) -> bool:
    """Cached keys and values are along "seq" too, with the cache's length."""
    return name == KV_SEQ or (name == SEQ and x.named_shape[SEQ] != 1)


@pz.pytree_dataclass
class StepGuard(Feature, pz.nn.Layer):
    """Holds a user's layer in a model with a cache, and notes its input's types.

    Attributes:
        types: Gets the `StepTypes`. Whoever calls the model takes them out again.
    """

    _feature_roles = FeatureRole.TRANSPARENT

    layer: pz.nn.Layer
    types: pz.StateVariable[StepTypes | None]
    path: str = static_field()

    def __call__(self, x: object, /, **side_inputs: object) -> object:
        if uses_shared_values(self.layer):
            raise uncacheable(
                self.path, "holds layers that share values between blocks"
            )
        own_inputs = side_inputs_for(self.layer, side_inputs)
        setattr(self.types, RAW_VALUE, StepTypes.of(x, own_inputs))
        try:
            result = self.layer(x, **own_inputs)
        except LAYER_ERRORS as error:  # Plain calls will show whether it always fails.
            raise uncacheable(self.path, "needs the whole text") from error
        return without_padding(result, x, side_inputs)

    @staticmethod
    def take_types(variable: pz.StateVariable[StepTypes | None]) -> StepTypes | None:
        """Empties the variable, so that the next call has the same signature."""
        types = raw_value(variable)
        setattr(variable, RAW_VALUE, None)
        return types


class RowKind(enum.Enum):
    """How the rows of a cache relate to the user's texts."""

    EVEN = enum.auto()
    """Each text has its row, and all have one length."""

    RAGGED = enum.auto()
    """Each text has its row, and their lengths may differ."""

    REGROUPED = enum.auto()
    """A text may be in any row of any call."""


class Verdict(NamedTuple):
    """What the traces of a layer show.

    Attributes:
        objections: For each length, why a cache would change its result, or None.
        is_observer: Whether a hook or a variable gets to see its input.
        mixes_rows: Whether a row's result depends on the other rows.
        tells_rows_apart: Whether it depends on which row that is, too.
        variables_read: The positions of the state variables that its result reads.
    """

    objections: tuple[str | None, ...]
    is_observer: bool
    mixes_rows: bool = False
    tells_rows_apart: bool = False
    variables_read: tuple[int, ...] = ()


def _verdict(
    layer: object,
    types: StepTypes,
    piece: int,
    lengths: range,
    stack_axes: tuple[str, ...],
) -> Verdict:
    """Compares a call on `piece` tokens with a cache and plain calls on whole texts."""
    layer = _first_of_stack(layer, stack_axes)

    def trace(queries: int, keys: int | None) -> LayerTrace | None:
        x, side_inputs = types.resized(queries, keys)
        is_plain = keys is not None
        called = _WithPositionsOnly(layer) if is_plain else layer
        call = LayerCall(called, x, side_inputs)
        try:
            return LayerTrace(call, types_of(call.inputs))
        except LAYER_ERRORS:
            return None

    cached = trace(piece, None)
    if cached is None:
        return Verdict(("needs the whole text",) * len(lengths), is_observer=False)
    x, side_inputs = types.resized(1)
    step_arrays = LayerCall(None, x, side_inputs).inputs.arrays
    shape = side_inputs[POSITIONS].named_shape
    row_axes = [name for name, size in shape.items() if size > 1]
    plain = functools.cache(lambda length: trace(length, length))
    objections: list[str | None] = []
    mixes_rows = False
    tells_rows_apart = False
    for length in lengths:
        # One token's trace cannot be resized, so it is compared with that of two.
        whole = plain(length)
        longer = plain(max(length, 2))
        if whole is None or longer is None:
            objections.append("depends on the length of the text")
            continue
        others = [cached.result] if whole is longer else [cached.result, whole.result]
        objections.append(_objection(longer.result, others, step_arrays))
        rows = longer.result.groups_along(row_axes, len(step_arrays))
        mixes_rows |= bool(longer.result.role_of(rows))
        tells_rows_apart |= not longer.result.treats_entries_alike(rows)
    return Verdict(
        tuple(objections),
        is_observer=cached.is_observer,
        mixes_rows=mixes_rows,
        tells_rows_apart=tells_rows_apart,
        variables_read=tuple(sorted(cached.result.variables_read)),
    )


def _objection(
    whole: ResultGraph, others: Sequence[ResultGraph], step_arrays: Sequence[object]
) -> str | None:
    if whole.has_effects:
        return "takes its result from code that we cannot trace"
    queries, keys = _queries_and_keys(whole, step_arrays)
    if not whole.treats_entries_alike(queries):
        return 'counts or mixes the entries along "seq"'
    if not queries.isdisjoint(keys) or not whole.ignores_later_entries(keys):
        return 'mixes the entries along "kv_seq"'
    for other in others:
        sizes = whole.resizing_to(other)
        if sizes is None or not whole.treats_entries_alike(sizes.keys() - keys):
            return "depends on the length of the text"
    return None


def _queries_and_keys(
    whole: ResultGraph, step_arrays: Sequence[NamedArrayBase]
) -> tuple[set[Group], set[Group]]:
    """The dimensions of a plain call that run along the new tokens, and the cache."""
    queries: set[Group] = set()
    keys: set[Group] = set()
    for index, x in enumerate(step_arrays):
        for name in getattr(x, "named_shape", {}).keys() & POSITION_AXES:
            groups = keys if _is_key_axis(x, name) else queries
            groups.add(whole.group_of_input(index, name))
    return queries, keys


@pz.pytree_dataclass
class _WithPositionsOnly(pz.nn.Layer):
    """Hides the cache's side inputs, which a plain call lacks."""

    layer: pz.nn.Layer

    def __call__(self, x: object, /, **side_inputs: object) -> object:
        return self.layer(x, **{POSITIONS: side_inputs[POSITIONS]})


def _first_of_stack(layer: object, stack_axes: Collection[str]) -> object:
    """The layer with the types that it has inside the `LayerStack`s around it."""

    def first(_: Place, x: object) -> object:
        if not isinstance(x, NamedArrayBase):
            return x
        return x[{axis: 0 for axis in stack_axes if axis in x.named_shape}]

    def split(node: object) -> Parts | None:
        return None if isinstance(node, NamedArrayBase) else split_with_values(node)

    return Place(layer, split=split).rebuild(first) if stack_axes else layer


def sees_positions(layer: ForeignLayer) -> bool:
    """Whether a torch or NumPy layer's code gets several positions at once."""
    return layer.axes is None or not set(layer.axes).isdisjoint(POSITION_AXES)


def _only_collects(layer: ForeignLayer) -> bool:
    """Whether its function is one of Python's own that cannot change an array."""
    if not isinstance(layer, FromNumpy):
        return False
    function = layer.fn.__wrapped__  # type: ignore[attr-defined]
    owner = getattr(function, "__self__", None)
    is_append = (
        owner is not None
        and type(owner) in (list, collections.deque)
        and function == owner.append
    )
    return is_append or function is print


class CachedLayer:
    """A user's layer in a model with a cache, and what we have shown about it.

    Args:
        place: The layer, in the model without a cache.
        types: The types of its input, for one new token.
        written: The ids of the variables that a call of the model writes.
    """

    def __init__(self, place: Place, types: StepTypes, written: set[int]) -> None:
        self._layer = place.node
        self.path = place.path
        self._types = types
        self._written = written
        stacks = (x.node for x in place.lineage())
        self._stack_axes = tuple(
            x.stack_axis for x in stacks if isinstance(x, pz.nn.LayerStack)
        )
        self._variables: list[Variable] = LayerCall(self._layer, None, {}).variables
        self._verdicts: dict[tuple[int, range], Verdict] = {}
        self.is_observer = False

    def check(self, length: int, *, piece: int, rows: RowKind) -> None:
        """Raises unless a call on `piece` tokens is right for a text of this length."""
        if self._variables:  # A variable's new type can change what the layer does.
            self._verdicts.clear()
        start = length - (length - 1) % _LENGTHS_AT_ONCE
        span = range(start, start + _LENGTHS_AT_ONCE)
        if piece > 1:  # A prompt is fed once, so no other length will be asked for.
            span = range(length, length + 1)
        verdict = self._verdict(piece, span)
        self.is_observer |= verdict.is_observer
        why = verdict.objections[span.index(length)]
        why = why or self._objection(verdict, rows)
        if why:
            raise uncacheable(self.path, why)

    def _verdict(self, piece: int, span: range) -> Verdict:
        if isinstance(self._layer, ForeignLayer):
            return self._foreign_verdict(self._layer, len(span))
        if (piece, span) not in self._verdicts:
            self._verdicts[piece, span] = surveyed(
                _verdict,
                self._layer,
                self._types,
                piece,
                span,
                self._stack_axes,
                path=self.path,
            )
        return self._verdicts[piece, span]

    def _foreign_verdict(self, layer: ForeignLayer, count: int) -> Verdict:
        """No trace shows what such code does, so its options have to."""
        why = None
        if sees_positions(layer) and not _only_collects(layer):
            why = 'runs torch or NumPy code that sees all of "seq"'
        every_variable = tuple(range(len(self._variables)))
        return Verdict((why,) * count, is_observer=True, variables_read=every_variable)

    def _objection(self, verdict: Verdict, rows: RowKind) -> str | None:
        read = {id(self._variables[index]) for index in verdict.variables_read}
        if not read.isdisjoint(self._written):
            return "reads a variable that each call of the model writes"
        if verdict.is_observer and self._types.has_keys():
            return "would show the cache's empty slots to a hook or a variable"
        if verdict.tells_rows_apart and rows is RowKind.REGROUPED:
            return "mixes the rows, or tells them apart"
        if verdict.mixes_rows and rows is not RowKind.EVEN:
            return "mixes rows of unequal length"
        return None
