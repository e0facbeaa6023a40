"""Gives each row of a padded batch what a user's layer gives that row alone."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from penzai import pz
from penzai.core.named_axes import NamedArray
from penzai.toolshed.model_rewiring import KnockOutAttentionHeads

from ..._base.features import Feature, FeatureRole
from ..._base.fields import static_field
from ..._edits.positions import POSITIONS, SEQ, SideInputs
from ..._foreign.numpy_layer import FromNumpy
from ..._graph.dimensions.labels import Role
from ..._padding.rows.branches import BatchRun, run_branches
from ..._padding.rows.calls import LAYER_ERRORS, CallInputs, CallOutputs, LayerCall
from ..._padding.rows.splitting import (
    Reordering,
    RowCall,
    RowOutputs,
    axes_of_width,
    reordered,
    row_at,
)
from ..._padding.rows.surveys import surveyed
from ..._padding.rows.traces import LayerTrace, types_of
from .._sharing import side_inputs_for
from .finding import with_guards, without_padding

_ON_ONE_ROW = """\
In a padded batch, the layer at {path} is called on each row's own tokens, as a batch \
of one.
An array for the whole batch must be a field of the layer, or go in a `pj.Patch`. If \
no row has padding, pass `batch.tokens`. Or call the model on each text alone."""
_MIXES_ROWS = """\
It mixes or counts the rows of the batch, which it cannot do one row at a time."""


def for_padded_rows(body: pz.nn.Layer, *, is_padding_last: bool) -> pz.nn.Layer:
    """A copy of a model's body whose layers leave the padding out of account."""

    def guard(layer: pz.nn.Layer, path: str) -> object:
        if type(layer) is pz.nn.StochasticDropout:  # It draws for each entry alone.
            return layer
        if type(layer) is KnockOutAttentionHeads:
            return layer if is_padding_last else _PaddingLast(layer)
        return RowGuard(layer, path, is_padding_last=is_padding_last, lengths=None)

    return with_guards(body, guard)


@pz.pytree_dataclass
class _PaddingLast(Feature, pz.nn.Layer):
    """Moves the padding to the end for Penzai's knockout.

    That layer takes the first key for the text's first token.
    """

    _feature_roles = FeatureRole.TRANSPARENT

    layer: KnockOutAttentionHeads

    def __call__(self, x: NamedArray, /, **side_inputs: NamedArray) -> NamedArray:
        positions = side_inputs[POSITIONS]
        width = positions.named_shape[SEQ]
        sources, targets = Reordering.of(positions >= 0)

        def moved(y: NamedArray, indices: NamedArray) -> NamedArray:
            return reordered(y, axes_of_width(y, width), indices)

        layer = self.layer
        mask = layer.head_mask
        if positions.named_shape.items() <= mask.named_shape.items():
            layer = dataclasses.replace(layer, head_mask=moved(mask, sources))
        result = moved(layer(moved(x, sources), **side_inputs), targets)
        return without_padding(result, x, side_inputs)


@pz.pytree_dataclass
class RowGuard(Feature, pz.nn.Layer):
    """Calls a layer on each row's own tokens, one row after another.

    Attributes:
        lengths: The lengths that a row can have besides 0, or None for any up to the
            width.
    """

    _feature_roles = FeatureRole.TRANSPARENT

    layer: pz.nn.Layer
    path: str = static_field()
    is_padding_last: bool = static_field()
    lengths: tuple[int, ...] | None = static_field()

    def __call__(self, x: object, /, **all_inputs: NamedArray) -> object:
        side_inputs = side_inputs_for(self.layer, all_inputs)
        positions = side_inputs[POSITIONS]
        if not positions.data_array.size:
            return self.layer(x, **side_inputs)
        if not isinstance(positions.data_array, jax.core.Tracer):
            with self._naming_the_layer():
                rows = RowCall(self.layer, x, side_inputs, self.is_padding_last)
                result = _call_rows(rows, x)
            return without_padding(result, x, side_inputs)

        lengths = self.lengths or range(1, positions.named_shape[SEQ] + 1)
        with self._naming_the_layer():
            run = surveyed(
                _trace_rows,
                self.layer,
                x,
                side_inputs,
                self.is_padding_last,
                lengths,
                path=self.path,
            )
        if run.refusals:
            check = functools.partial(_check_length, dict(run.refusals), self.path)
            FromNumpy(check)(run.refused_length)
        return without_padding(run.result, x, side_inputs)

    @contextlib.contextmanager
    def _naming_the_layer(self) -> Iterator[None]:
        try:
            yield
        except LAYER_ERRORS as error:
            error.add_note(_ON_ONE_ROW.format(path=self.path))
            raise


def _call_rows(rows: RowCall, x: object) -> object:
    """The result for a batch whose lengths are known, from a real call for each row."""
    stacked = rows.stacked()
    lengths = rows.lengths().tolist()
    parts = [row_at(stacked, index) for index in range(len(lengths))]
    carried: dict[int, object] = {}
    calls: dict[int, tuple[CallOutputs, int]] = {}
    for index, length in enumerate(lengths):
        if length:
            inputs = rows.inputs(parts[index], length, carried)
            outputs = rows.call.run(inputs, is_traced=False)
            calls[index] = outputs, length
            for position, value in outputs.writes.items():
                if not rows.belongs_to_one_row(value):
                    carried[position] = value
    if not calls:
        return x
    form = RowOutputs(rows, calls.values())
    arrays = [
        form.of_row(row, *calls[index]) if index in calls else form.of_empty_row(row)
        for index, row in enumerate(parts)
    ]
    whole = form.joined(jax.tree.map(lambda *each: jnp.stack(each), *arrays))
    rows.call.write(whole.writes | carried)
    return whole.result


def _trace_rows(
    layer: object,
    x: object,
    side_inputs: SideInputs,
    is_padding_last: bool,
    lengths: Sequence[int],
) -> BatchRun:
    rows = RowCall(layer, x, side_inputs, is_padding_last)
    if _is_meant_to_mix_rows(rows):
        raise ValueError(_MIXES_ROWS)
    return run_branches(rows, lengths)


def _is_meant_to_mix_rows(rows: RowCall) -> bool:
    """Whether the layer needs the batch's axes by name, and works across them.

    A mean over the rows would do nothing to a batch of one. The norm of a whole array
    mixes rows too, but it is right for a row alone.
    """
    call = rows.call
    if all(size == 1 for size in rows.row_axes.values()):
        return False
    whole = _try_tracing(call, call.inputs)
    if whole is None:
        return False
    groups = whole.result.groups_along(rows.row_axes, call.argument_count)
    if not whole.result.role_of(groups) & (Role.MIXED | Role.INDEXED):
        return False
    row = row_at(rows.stacked(), 0)
    bare = rows.inputs(row, rows.width, {}, has_row_axes=False)
    return _try_tracing(call, bare) is None


def _try_tracing(call: LayerCall, inputs: CallInputs) -> LayerTrace | None:
    try:
        return LayerTrace(call, types_of(inputs))
    except LAYER_ERRORS:
        return None


def _check_length(refusals: Mapping[int, str], path: str, length: np.ndarray) -> None:
    if length:
        raise ValueError(
            f"The layer at {path} cannot run on a row of {length} tokens.\n"
            f"{refusals[int(length)]}\n{_ON_ONE_ROW.format(path=path)}"
        )
