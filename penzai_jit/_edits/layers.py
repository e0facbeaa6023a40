"""Layers that overwrite, shift or project the activations that pass through them."""

import functools
import operator
from collections.abc import Hashable, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from penzai import pz
from penzai.core.named_axes import NamedArrayBase

from .._base.errors import expect
from .._base.exports import public
from .._base.features import Feature, FeatureRole
from .._tree.flatten import is_array
from .._tree.named import data_axes, data_of, with_data
from .mapped import is_mapped, own_part
from .positions import (
    KV_SEQ,
    POSITION_AXES,
    SEQ,
    Positions,
    SideInputs,
    at_positions,
    positions_along,
)
from .reach import Reach

_ROWS = "batch"

Operand: TypeAlias = NamedArrayBase | jax.Array | np.ndarray | complex
"""A named array, a plain one or a number."""
ChosenPositions: TypeAlias = (
    int | Sequence[int] | slice | NamedArrayBase | Positions | None
)


class _Edit(Feature):
    """What the edits share: all but how `_edited` makes the new values."""

    _feature_roles = FeatureRole.PER_POSITION | FeatureRole.SEES_BATCH

    where: Operand
    positions: ChosenPositions

    def _check(self, name: str) -> None:
        for field in (name, "where"):
            value = getattr(self, field)
            expect(
                _is_operand(value), field, "an array, named or not, or a number", value
            )
        _check_mask(self.where)
        if self.positions is not None:
            object.__setattr__(self, "positions", Positions.of(self.positions))
        self._reach(name).check()

    def _reach(self, name: str) -> Reach:
        positions = None if self.positions is None else Positions.of(self.positions)
        operand = getattr(self, name)
        return Reach(type(self).__name__, name, operand, self.where, positions)

    def _edited(self, old: jax.Array, operand: jax.Array, x: Operand) -> jax.Array:
        """The new data, given the input `x`, its data, and the edit's own, aligned."""
        raise NotImplementedError

    def _apply(self, name: str, x: Operand, side_inputs: SideInputs) -> Operand:
        title = f"{type(self).__name__}'s"
        if not _is_operand(x):
            raise TypeError(
                f"{title} {name} needs an array as its input, not a {type(x).__name__}."
                "\nPut the layer after one that returns a single array."
            )
        _check_mask(self.where)  # A selection can set it without the constructor.
        arrays = []
        limits = self._limits(x, side_inputs)
        for field in (name, "where"):
            array, covered = at_positions(
                _unmapped(getattr(self, field), x), x, side_inputs
            )
            arrays.append(_aligned(array, x, f"{title} {field}"))
            limits += covered
        old = jnp.asarray(data_of(x))
        operand, where = arrays
        new = self._edited(old, operand, x)
        is_blend = jnp.issubdtype(where.dtype, np.floating)
        if is_blend:
            new = _blended(where, new, old)
        masks = [_aligned(limit, x, f"{title} positions") for limit in limits]
        if not is_blend:
            masks.append(where != 0)
        mask = functools.reduce(operator.and_, masks, True)
        data = jnp.where(mask, new.astype(old.dtype), old)
        unreached = self._reach(name).unreached(x, side_inputs)
        if unreached is not None:
            is_unreached = _aligned(unreached, x, f"{title} positions")
            data = jnp.where(is_unreached, _not_a_value(old.dtype), data)
        return with_data(x, data) if isinstance(x, NamedArrayBase) else data

    def _limits(self, x: Operand, side_inputs: SideInputs) -> list[NamedArrayBase]:
        """Masks of the entries that may be edited, whatever `where` says."""
        axes = getattr(x, "named_shape", {})
        limits = []
        if KV_SEQ in axes:  # Otherwise a query could come to attend to padding.
            limits.append(positions_along(KV_SEQ, x, side_inputs) >= 0)
        if self.positions is not None:
            if SEQ not in axes:
                raise ValueError(
                    f"{type(self).__name__} has positions, but its input of "
                    f'{_shape(x)} has no axis "seq".\nName that axis, or choose '
                    "entries with `where`."
                )
            chosen = Positions.of(self.positions)
            limits.append(chosen.contain(positions_along(SEQ, x, side_inputs)))
        return limits


@public
@pz.pytree_dataclass
class Patch(_Edit, pz.nn.Layer):
    """Replaces with `value` the entries that `where` and `positions` choose.

    The value and the mask broadcast against the input: named axes by name, and
    positional ones as in NumPy. Along "seq" and "kv_seq" they have an entry for each
    token position, and later positions are left alone. So a value that was recorded on
    a prompt also works in a batch and in generation. It is an error to name a position
    that they do not reach, or to give a longer text a single entry without `positions`.

    The result has the input's dtype and axes. Arrays are traced, so another value, mask
    or position costs no compile.

    Attributes:
        value: A named array, a plain one or a number.
        where: A mask in the same forms. Booleans choose entries. Floats blend, from the
            input at 0 to the value at 1, and have a gradient.
        positions: The token positions to edit, counted from 0: an integer, a sequence,
            a slice, or a named array with one for each row, such as `batch.last`. A
            slice's ends may be such arrays. They are compared with the side input
            `token_positions`, or else with the index along "seq". None means all.

    Examples:
        >>> first = pz.nx.arange("features", 8) == 0
        >>> pj.Patch(5, where=first)(x).unwrap("features")[:2].tolist()
        [5.0, 1.0]
        >>> pj.Patch(5, positions=1)(pz.nx.ones({"seq": 3})).unwrap("seq").tolist()
        [1.0, 5.0, 1.0]
    """

    value: Operand
    where: Operand = True
    positions: ChosenPositions = None

    def __post_init__(self) -> None:
        self._check("value")

    def __call__(self, x: Operand, /, **side_inputs: object) -> Operand:
        return self._apply("value", x, side_inputs)

    def _edited(self, old: jax.Array, operand: jax.Array, x: Operand) -> jax.Array:
        return operand


@public
@pz.pytree_dataclass
class Steer(_Edit, pz.nn.Layer):
    """Adds `vector` to its input, at the entries that `where` and `positions` choose.

    Attributes:
        vector: A named array, a plain one or a number. It broadcasts as in `Patch`.
        where: A mask, as for `Patch`. Floats scale the vector.
        positions: As for `Patch`.

    Examples:
        >>> pj.Steer(2 * x)(x).unwrap("features")[:2].tolist()
        [3.0, 3.0]
    """

    vector: Operand
    where: Operand = True
    positions: ChosenPositions = None

    def __post_init__(self) -> None:
        self._check("vector")

    def __call__(self, x: Operand, /, **side_inputs: object) -> Operand:
        return self._apply("vector", x, side_inputs)

    def _edited(self, old: jax.Array, operand: jax.Array, x: Operand) -> jax.Array:
        return old + operand


@public
@pz.pytree_dataclass
class Project(_Edit, pz.nn.Layer):
    """Removes its input's component along `direction`.

    Attributes:
        direction: An array of any length. One of length 0 removes nothing. It is one
            vector over all its axes, except that along "batch", "seq" and "kv_seq" it
            gives each row or position a direction of its own.
        where: A mask, as for `Patch`. Floats give the share to remove.
        positions: As for `Patch`.

    Examples:
        >>> pj.Project(3 * x)(x).unwrap("features")[:2].tolist()
        [0.0, 0.0]
    """

    direction: Operand
    where: Operand = True
    positions: ChosenPositions = None

    def __post_init__(self) -> None:
        self._check("direction")
        self._vector_axes(self.direction)

    def __call__(self, x: Operand, /, **side_inputs: object) -> Operand:
        return self._apply("direction", x, side_inputs)

    def _vector_axes(self, x: Operand) -> list[int]:
        """The axes of `x`'s data that the direction is a vector over."""
        direction = _layout(self.direction)
        target = _layout(x)
        axes = target.positional[len(target.positional) - len(direction.positional) :]
        axes += [
            target.named[name]
            for name in direction.named
            if name not in (_ROWS, *POSITION_AXES)
        ]
        expected = 'an array along an axis such as "embedding"'
        expect(axes, "direction", expected, self.direction, error=ValueError)
        return axes

    def _edited(self, old: jax.Array, operand: jax.Array, x: Operand) -> jax.Array:
        axes = tuple(self._vector_axes(x))
        dtype = jnp.result_type(old, operand, np.float32)
        shape = [(old if i in axes else operand).shape[i] for i in range(old.ndim)]
        vector = jnp.broadcast_to(operand.astype(dtype), shape)
        # Scaled first, so that its square neither overflows nor vanishes.
        largest = jax.lax.stop_gradient(jnp.abs(vector).max(axes, keepdims=True))
        vector /= jnp.where(largest == 0, 1, largest)
        square = (vector * vector.conj()).sum(axes, keepdims=True)
        overlap = (old * vector.conj()).sum(axes, keepdims=True)
        return old - vector * (overlap / jnp.where(largest == 0, 1, square))


def _not_a_value(dtype: np.dtype) -> np.ndarray:
    """What a compiled call gives in place of an error."""
    if jnp.issubdtype(dtype, np.integer):
        return np.array(jnp.iinfo(dtype).min, dtype)
    return np.array(np.nan).astype(dtype)


def _is_operand(value: object) -> bool:
    return is_array(value) or isinstance(value, (NamedArrayBase, int, float, complex))


def _check_mask(where: Operand) -> None:
    """Refuses integers that were meant as positions. Any but 0 would count as true."""
    data = data_of(where)
    if jnp.issubdtype(jnp.result_type(data), np.integer):
        is_known = not isinstance(data, jax.core.Tracer)
        is_mask = np.ndim(data) and not (is_known and np.any(np.asarray(data) >> 1))
        fix = "To choose token positions, pass them as `positions=`."
        expect(is_mask, "where", "a mask of booleans or floats", where, fix)


def _unmapped(operand: Operand, x: Operand) -> Operand:
    """Under `jax.vmap`, positional axes that the input lacks are the mapped ones."""
    count = len(_layout(operand).positional) - len(_layout(x).positional)
    if count <= 0 or not is_mapped():
        return operand
    whole = operand
    if isinstance(operand, NamedArrayBase):
        whole = operand.with_positional_prefix()
    part = own_part(jnp.asarray(data_of(whole)), count)
    if part is None:
        return operand
    return with_data(whole, part) if isinstance(whole, NamedArrayBase) else part


def _blended(share: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
    """A side whose share is 0 is left out if it is not finite, or it would give NaN."""
    new = jnp.where((share == 0) & ~jnp.isfinite(new), 0, new)
    old = jnp.where((share == 1) & ~jnp.isfinite(old), 0, old)
    return share * new + (1 - share) * old


class _Layout(NamedTuple):
    """An array's data, and where its positional and named axes are in that."""

    data: jax.Array
    positional: list[int]
    named: dict[Hashable, int]


def _layout(x: Operand) -> _Layout:
    if not isinstance(x, NamedArrayBase):
        return _Layout(jnp.asarray(x), list(range(np.ndim(x))), {})
    leading = range(len(x.positional_shape))
    positional = getattr(x, "data_axis_for_logical_axis", leading)
    return _Layout(jnp.asarray(x.data_array), list(positional), data_axes(x))


def _shape(x: Operand) -> str:
    """Formats an array's positional and named shape for an error message."""
    if not isinstance(x, NamedArrayBase):
        return str(np.shape(x))
    return f"{x.positional_shape or ''}{dict(x.named_shape)}"


def _how_to_fit(operand: Operand, x: Operand) -> str:
    """The fix for an operand that does not fit. A plain array may only lack names."""
    same_axes = "Give it only axes that the input has, with the same sizes."
    if isinstance(operand, NamedArrayBase) or not isinstance(x, NamedArrayBase):
        return same_axes
    # Where sizes tie, a vector is more likely along features than along tokens or rows.
    unused = sorted(x.named_shape, key=lambda name: name in (_ROWS, *POSITION_AXES))
    names = []
    for size in np.shape(operand):
        name = next((name for name in unused if x.named_shape[name] == size), None)
        if name is None:
            return f"{same_axes} Name them with `pz.nx.wrap`."
        unused.remove(name)
        names.append(f'"{name}"')
    return f"Name its axes, as in `pz.nx.wrap(v, {', '.join(names)})`."


def _aligned(operand: Operand, x: Operand, name: str) -> jax.Array:
    """Returns the operand's data, arranged to broadcast against the data of `x`.

    For example, if `x` stores the axes `(batch, features, seq)`, an operand with only
    `features` gets the shape `(1, features, 1)`. `name` is for error messages.
    """
    source = _layout(operand)
    data = source.data
    target = _layout(x)
    sizes = target.data.shape
    # Maps each axis of the operand's data to an axis of the input's. Positional axes
    # are paired from the right, as in NumPy, and named axes by name.
    destinations = dict(
        zip(reversed(source.positional), reversed(target.positional), strict=False)
    )
    fits = all(data.shape[i] in (1, sizes[k]) for i, k in destinations.items())
    for axis in source.named.keys() & target.named.keys():
        destinations[source.named[axis]] = target.named[axis]
        fits &= data.shape[source.named[axis]] == sizes[target.named[axis]]
    if not fits or len(destinations) < data.ndim:
        raise ValueError(
            f"{name} has the shape {_shape(operand)}, which does not fit an input of "
            f"{_shape(x)}.\n{_how_to_fit(operand, x)}"
        )
    data = data.reshape(data.shape + (1,) * (len(sizes) - data.ndim))
    return jnp.moveaxis(data, [*destinations], [*destinations.values()])
