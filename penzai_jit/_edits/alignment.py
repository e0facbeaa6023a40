"""Arranges an edit's arrays so that they broadcast against its input's data."""

from collections.abc import Hashable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from penzai.core.named_axes import NamedArrayBase

from .._tree.flatten import is_array
from .._tree.named import data_axes, data_of, with_data
from .mapped import is_mapped, own_part
from .positions import TOKEN_AXES

Operand: TypeAlias = NamedArrayBase | jax.Array | np.ndarray | complex
"""A named array, a plain one or a number."""


def is_operand(value: object) -> bool:
    return is_array(value) or isinstance(value, (NamedArrayBase, int, float, complex))


def unmapped(operand: Operand, x: Operand) -> Operand:
    """Under `jax.vmap`, positional axes that the input lacks are the mapped ones."""
    count = len(layout_of(operand).positional) - len(layout_of(x).positional)
    if count <= 0 or not is_mapped():
        return operand
    whole = operand
    if isinstance(operand, NamedArrayBase):
        whole = operand.with_positional_prefix()
    part = own_part(jnp.asarray(data_of(whole)), count)
    if part is None:
        return operand
    return with_data(whole, part) if isinstance(whole, NamedArrayBase) else part


class Layout(NamedTuple):
    """An array's data, and where its positional and named axes are in that."""

    data: jax.Array
    positional: list[int]
    named: dict[Hashable, int]


def layout_of(x: Operand) -> Layout:
    if not isinstance(x, NamedArrayBase):
        return Layout(jnp.asarray(x), list(range(np.ndim(x))), {})
    leading = range(len(x.positional_shape))
    positional = getattr(x, "data_axis_for_logical_axis", leading)
    return Layout(jnp.asarray(x.data_array), list(positional), data_axes(x))


def shape_text(x: Operand) -> str:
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
    unused = sorted(x.named_shape, key=lambda name: name in TOKEN_AXES)
    names = []
    for size in np.shape(operand):
        name = next((name for name in unused if x.named_shape[name] == size), None)
        if name is None:
            return f"{same_axes} Name them with `pz.nx.wrap`."
        unused.remove(name)
        names.append(f'"{name}"')
    return f"Name its axes, as in `pz.nx.wrap(v, {', '.join(names)})`."


def aligned(
    operand: Operand, x: Operand, name: str, *, own_axis: str | None = None
) -> jax.Array:
    """Returns the operand's data, arranged to broadcast against the data of `x`.

    For example, if `x` stores the axes `(batch, features, seq)`, an operand with only
    `features` gets the shape `(1, features, 1)`. `name` is for error messages.

    With `own_axis`, the result has one more axis at its end. That is the operand's axis
    of this name, or has the size 1 if the operand lacks it.
    """
    source = layout_of(operand)
    data = source.data
    target = layout_of(x)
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
    if own_axis in source.named:
        destinations[source.named[own_axis]] = len(sizes)
    if not fits or len(destinations) < data.ndim:
        raise ValueError(
            f"{name} has the shape {shape_text(operand)}, which does not fit an input "
            f"of {shape_text(x)}.\n{_how_to_fit(operand, x)}"
        )
    rank = len(sizes) + (own_axis is not None)
    data = data.reshape(data.shape + (1,) * (rank - data.ndim))
    return jnp.moveaxis(data, [*destinations], [*destinations.values()])
