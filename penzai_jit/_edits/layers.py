"""Layers that overwrite, shift or project the activations that pass through them."""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from penzai import pz
from penzai.core.named_axes import NamedArrayBase

from .._base.errors import expect
from .._base.exports import public
from .._base.features import Feature, FeatureRole
from .._tree.named import data_of, with_data
from .alignment import Operand, aligned, is_operand, shape_text, unmapped
from .positions import (
    KV_SEQ,
    SEQ,
    Positions,
    SideInputs,
    at_positions,
    positions_along,
)
from .reach import Reach
from .subspaces import Subspace, check_vectors

ChosenPositions: TypeAlias = (
    int | Sequence[int] | slice | NamedArrayBase | Positions | None
)


class _Edit(Feature):
    """What the edits share: all but how `_edited` makes the new values."""

    _feature_roles = FeatureRole.PER_POSITION | FeatureRole.SEES_BATCH

    where: Operand
    positions: ChosenPositions

    def _operands(self) -> dict[str, Operand]:
        """The edit's arrays apart from `where`, by the names of their fields."""
        raise NotImplementedError

    def _edited(
        self, x: Operand, operands: Mapping[str, Operand], is_edited: jax.Array
    ) -> jax.Array:
        """The new data for the input `x`, which is used where `is_edited` is true.

        The `operands` have the entries for the input's token positions.
        """
        raise NotImplementedError

    def _arrays(self) -> dict[str, Operand]:
        return {**self._operands(), "where": self.where}

    def _title(self, field: str) -> str:
        return f"{type(self).__name__}'s {field}"

    def _check(self) -> None:
        for field, array in self._arrays().items():
            expected = "an array, named or not, or a number"
            expect(is_operand(array), field, expected, array)
        _check_mask(self.where)
        if self.positions is not None:
            object.__setattr__(self, "positions", Positions.of(self.positions))
        self._reach().check()

    def _reach(self) -> Reach:
        positions = None if self.positions is None else Positions.of(self.positions)
        return Reach(type(self).__name__, self._operands(), self.where, positions)

    def _apply(self, x: Operand, side_inputs: SideInputs) -> Operand:
        if not is_operand(x):
            title = self._title(next(iter(self._operands())))
            raise TypeError(
                f"{title} needs an array as its input, not a {type(x).__name__}."
                "\nPut the layer after one that returns a single array."
            )
        _check_mask(self.where)  # A selection can set it without the constructor.
        arrays = {}
        limits = self._limits(x, side_inputs)
        for field, array in self._arrays().items():
            arrays[field], covered = at_positions(unmapped(array, x), x, side_inputs)
            limits += covered
        where = aligned(arrays.pop("where"), x, self._title("where"))
        is_blend = jnp.issubdtype(where.dtype, np.floating)
        masks = [aligned(limit, x, self._title("positions")) for limit in limits]
        if not is_blend:
            masks.append(where != 0)
        is_edited = jnp.asarray(functools.reduce(operator.and_, masks, True))
        old = _data(x)
        new = self._edited(x, arrays, is_edited)
        if is_blend:
            new = _blended(where, new, old)
        data = jnp.where(is_edited, new.astype(old.dtype), old)
        unreached = self._reach().unreached(x, side_inputs)
        if unreached is not None:
            is_unreached = aligned(unreached, x, self._title("positions"))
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
                    f'{shape_text(x)} has no axis "seq".\nName that axis, or choose '
                    "entries with `where`."
                )
            chosen = Positions.of(self.positions).for_input(axes)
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
            a slice, or a named array with one for each row, such as `batch.last`. With
            one more axis, which the input lacks, it has several for each row. A row
            that needs fewer repeats one. A slice's ends may be such arrays. They are
            compared with the side input `token_positions`, or else with the index
            along "seq". None means all.
        basis: Vectors along an axis "basis", or a single one, as for `Project`. Only
            the input's part in their span is replaced, by the value's part in it.

    Examples:
        >>> first = pz.nx.arange("features", 8) == 0
        >>> pj.Patch(5, where=first)(x).unwrap("features")[:2].tolist()
        [5.0, 1.0]
        >>> pj.Patch(5, positions=1)(pz.nx.ones({"seq": 3})).unwrap("seq").tolist()
        [1.0, 5.0, 1.0]
        >>> plane = pz.nx.wrap([[1.0, 0.0, 0.0], [1.0, 1.0, 0.0]], "basis", "features")
        >>> patched = pj.Patch(5, basis=plane)(pz.nx.ones({"features": 3}))
        >>> patched.unwrap("features").round().tolist()
        [5.0, 5.0, 1.0]
    """

    value: Operand
    where: Operand = True
    positions: ChosenPositions = None
    basis: Operand | None = None

    def __post_init__(self) -> None:
        self._check()
        if self.basis is not None:
            check_vectors(self.basis, "basis", may_be_plain_matrix=False)

    def __call__(self, x: Operand, /, **side_inputs: object) -> Operand:
        return self._apply(x, side_inputs)

    def _operands(self) -> dict[str, Operand]:
        if self.basis is None:
            return {"value": self.value}
        return {"value": self.value, "basis": self.basis}

    def _edited(
        self, x: Operand, operands: Mapping[str, Operand], is_edited: jax.Array
    ) -> jax.Array:
        value = aligned(operands["value"], x, self._title("value"))
        if self.basis is None:
            return value
        subspace = Subspace.of(operands["basis"], x, self._title("basis"))
        old = subspace.promoted(_data(x))
        # A NaN in a vector that is left alone must stay out of the basis's gradient.
        is_used = jnp.broadcast_to(is_edited, old.shape).any(
            subspace.axes, keepdims=True
        )
        return old + subspace.part_of(jnp.where(is_used, value - old, 0))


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
        self._check()

    def __call__(self, x: Operand, /, **side_inputs: object) -> Operand:
        return self._apply(x, side_inputs)

    def _operands(self) -> dict[str, Operand]:
        return {"vector": self.vector}

    def _edited(
        self, x: Operand, operands: Mapping[str, Operand], is_edited: jax.Array
    ) -> jax.Array:
        return _data(x) + aligned(operands["vector"], x, self._title("vector"))


@public
@pz.pytree_dataclass
class Project(_Edit, pz.nn.Layer):
    """Removes its input's component along `direction`, or its part in a subspace.

    Attributes:
        direction: An array of any length. One of length 0 removes nothing. It is one
            vector over all its axes, except that along "batch", "seq" and "kv_seq" it
            gives each row or position a direction of its own. Along an axis "basis" it
            holds several vectors, and all of their span is removed. They need not be
            orthonormal or independent, and have a gradient.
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
        self._check()
        check_vectors(self.direction, "direction", may_be_plain_matrix=True)

    def __call__(self, x: Operand, /, **side_inputs: object) -> Operand:
        return self._apply(x, side_inputs)

    def _operands(self) -> dict[str, Operand]:
        return {"direction": self.direction}

    def _edited(
        self, x: Operand, operands: Mapping[str, Operand], is_edited: jax.Array
    ) -> jax.Array:
        subspace = Subspace.of(operands["direction"], x, self._title("direction"))
        old = subspace.promoted(_data(x))
        return old - subspace.part_of(old)


def _data(x: Operand) -> jax.Array:
    return jnp.asarray(data_of(x))


def _not_a_value(dtype: np.dtype) -> np.ndarray:
    """What a compiled call gives in place of an error."""
    if jnp.issubdtype(dtype, np.integer):
        return np.array(jnp.iinfo(dtype).min, dtype)
    return np.array(np.nan).astype(dtype)


def _check_mask(where: Operand) -> None:
    """Refuses integers that were meant as positions. Any but 0 would count as true."""
    data = data_of(where)
    if jnp.issubdtype(jnp.result_type(data), np.integer):
        is_known = not isinstance(data, jax.core.Tracer)
        is_mask = np.ndim(data) and not (is_known and np.any(np.asarray(data) >> 1))
        fix = "To choose token positions, pass them as `positions=`."
        expect(is_mask, "where", "a mask of booleans or floats", where, fix)


def _blended(share: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
    """A side whose share is 0 is left out if it is not finite, or it would give NaN."""
    new = jnp.where((share == 0) & ~jnp.isfinite(new), 0, new)
    old = jnp.where((share == 1) & ~jnp.isfinite(old), 0, old)
    return share * new + (1 - share) * old
