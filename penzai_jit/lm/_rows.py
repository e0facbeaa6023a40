"""Runs a user's layer on a padded batch so that each row gets what it gets alone.

There are three ways, and a trace of the layer shows which it needs:

1. One that treats each position alone runs as it is.
2. One that counts entries, as a knockout does, gets each row with its padding last.
3. One that mixes positions, as a mean does, is also masked at each row's own length.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from penzai import pz
from penzai.core.named_axes import NamedArray, NamedArrayBase
from penzai.toolshed.model_rewiring import KnockOutAttentionHeads

from .._base.context import is_transformed
from .._foreign.numpy_layer import FromNumpy
from .._graph.padding.labels import Role
from .._layers.positions import KV_SEQ, POSITIONS, SEQ, SideInputs, take_along
from .._trace.scope import Transparent
from .._tree.named import root_of
from .._tree.places import Place
from .._tree.variables import is_variable, kind_of
from . import _edits
from ._masked_row import masked_row
from ._probes import try_probe

_REFUSAL = """\
The layer at {} {}, so a text in a padded batch would get another answer than alone.
Call the model on each text alone. Or have the layer work on one position at a time, \
and choose positions by the side input `token_positions`, in which padding has -1."""
_OPAQUE = 'changes its input in code that sees all of "seq" (leave it out of `axes`)'

_Way = Callable[[Any, Any, SideInputs], object]
"""Calls a layer on an input and side inputs."""


def _static() -> Any:
    return dataclasses.field(metadata={"pytree_node": False})


def for_padded_rows(body: object, is_padding_last: bool, is_known: bool) -> Any:
    """A copy of a model's body whose edits leave padding out of account.

    Unless the padding `is_known` to be there, only Penzai's knockouts are looked after.
    """

    def guard(layer: Any, path: str) -> object:
        is_knockout = type(layer) is KnockOutAttentionHeads
        if is_padding_last if is_knockout else not is_known:
            return layer
        return _RowGuard(layer, path, is_padding_last)

    return _edits.with_guards(body, guard)


@pz.pytree_dataclass
class _RowGuard(Transparent, pz.nn.Layer):
    layer: Any
    path: str = _static()
    is_padding_last: bool = _static()

    def __call__(self, x: Any, /, **side_inputs: Any) -> Any:
        result = self._result(x, side_inputs)
        return _edits.without_padding(result, x, side_inputs)

    def _result(self, x: Any, side_inputs: SideInputs) -> Any:
        layer = self.layer
        if type(layer) is KnockOutAttentionHeads:
            return self._with_padding_last(_as_it_is, layer, x, side_inputs)
        if (sees_positions := _edits.sees_positions(layer)) is not None:
            result = layer(x, **side_inputs)
            if sees_positions:  # Only a call shows whether it is more than a hook.
                FromNumpy(_refuse_if)(_edits.differs(result, x), self.path)
            return result
        if is_transformed():
            return self._chosen(x, side_inputs)(layer, x, side_inputs)
        # A hook that keeps what it sees must not be given tracers, so try it first.
        variables = [v.node for v in Place(layer).leaves() if is_variable(v.node)]
        olds = [kind_of(var).read(var) for var in variables]
        if (result := layer(x, **side_inputs)) is x:
            return result
        for var, old in zip(variables, olds, strict=True):
            if kind_of(var).read(var) is not old:
                kind_of(var).write(var, old)
        return self._chosen(x, side_inputs)(layer, x, side_inputs)

    def _chosen(self, x: Any, side_inputs: SideInputs) -> _Way:
        """Which of the three ways the layer needs."""
        positions = side_inputs[POSITIONS]
        if (probe := try_probe(self.layer, x, side_inputs)) is None:
            self.layer(x, **side_inputs)  # If it has an error of its own, raise that.
            _refuse(self.path, "needs real values, and may mix positions")
        if positions.named_shape[SEQ] < 2:
            return _as_it_is
        groups = probe.queries | probe.keys
        role = probe.role_of(groups)
        if role & Role.RIGID:
            _refuse(self.path, 'does something along "seq" that cannot be masked')
        lengths = 1, positions.named_shape[SEQ] + 1
        others = [try_probe(self.layer, x, side_inputs, n) for n in lengths]
        is_steady = all(probe.has_steps_of(other) for other in others if other)
        if role & Role.MIXED or not (is_steady or role & Role.RANDOM):
            return functools.partial(self._with_padding_last, self._row_by_row)
        rows = probe.rows(positions.named_shape.keys() - {SEQ})
        held = set(map(id, probe.held_along(groups)))
        if role & Role.INDEXED or held - set(map(id, probe.held_along(rows))):
            return functools.partial(self._with_padding_last, _as_it_is)
        return _without_negatives if probe.is_pure and probe.graph.eqns else _as_it_is

    def _with_padding_last(
        self, way: _Way, layer: Any, x: Any, side_inputs: SideInputs
    ) -> Any:
        if self.is_padding_last:
            return way(layer, x, side_inputs)
        is_real = side_inputs[POSITIONS] >= 0
        sources, targets = (
            y.tag(SEQ) for y in pz.nx.nmap(_padding_last)(is_real.untag(SEQ))
        )
        # An array of the layer's that has the batch's shape is laid out like the batch.
        shape = is_real.named_shape.items()
        layer = _with_named(
            layer,
            lambda y: _permuted(y, sources) if shape <= y.named_shape.items() else y,
        )
        return _permuted(way(layer, *_permuted((x, side_inputs), sources)), targets)

    def _row_by_row(self, layer: Any, x: Any, side_inputs: SideInputs) -> Any:
        def one_row(layer: Any, x: Any, side_inputs: SideInputs) -> object:
            if (result := masked_row(layer, x, side_inputs, self.path)) is None:
                _refuse(
                    self.path, "depends on the length in a way that cannot be masked"
                )
            return result

        rows = [name for name in side_inputs[POSITIONS].named_shape if name != SEQ]
        return _over_rows(rows, one_row, layer, x, side_inputs)


def _refuse(path: str, why: str) -> NoReturn:
    raise ValueError(_REFUSAL.format(path, why))


def _refuse_if(has_changed: np.ndarray, path: str) -> None:
    if has_changed:
        _refuse(path, _OPAQUE)


def _as_it_is(layer: Any, x: object, side_inputs: SideInputs) -> object:
    return layer(x, **side_inputs)


def _without_negatives(layer: Any, x: object, side_inputs: SideInputs) -> object:
    """The result at padding is dropped, but an infinite slope would still give NaN."""
    positions = pz.nx.nmap(jnp.maximum)(side_inputs[POSITIONS], 0)
    return layer(x, **{**side_inputs, POSITIONS: positions})


def _padding_last(is_real: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Where each entry comes from, and goes to. `Bucketed` could not pad a sort."""
    behind = is_real.sum() + jnp.cumsum(~is_real)
    targets = jnp.where(is_real, jnp.cumsum(is_real), behind) - 1
    index = jnp.arange(len(is_real)) + jnp.zeros_like(targets)
    return jnp.argmax(targets == index[:, None], axis=1), targets


def _permuted(tree: object, indices: NamedArray) -> Any:
    def permute(_: Place, x: Any) -> object:
        for axis in (SEQ, KV_SEQ) if isinstance(x, NamedArrayBase) else ():
            if axis in x.named_shape:
                x = take_along(x, axis, indices.untag(SEQ).tag(axis))
        return x

    return root_of(tree).rebuild(permute)


def _over_rows(
    rows: Sequence[Hashable], function: Callable[..., object], *trees: object
) -> Any:
    """Maps a function over some named axes, of every array in `trees` that has them."""
    if not rows:
        return function(*trees)
    axis, *rest = rows
    has_axis = lambda x: isinstance(x, NamedArrayBase) and axis in x.named_shape  # noqa: E731
    root = root_of(trees)
    found = {id(x.node): x.node for x in root.leaves() if has_axis(x.node)}

    def one_row(arrays: dict[int, NamedArray]) -> object:
        own = root.rebuild(lambda _, x: arrays.get(id(x), x))
        return _with_named(
            _over_rows(rest, function, *own), lambda y: y.with_positional_prefix()
        )

    stacked = {
        i: x.untag_prefix(axis).with_positional_prefix() for i, x in found.items()
    }
    return _with_named(jax.vmap(one_row)(stacked), lambda y: y.tag_prefix(axis))


def _with_named(tree: object, change: Callable[[Any], object]) -> Any:
    return root_of(tree).rebuild(
        lambda _, x: change(x) if pz.nx.is_namedarray(x) else x
    )
