"""Layers that overwrite or shift the activations that pass through them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from penzai import pz
from penzai.core.named_axes import NamedArrayBase

from .._base.errors import expect
from .._base.exports import public
from .._tree.flatten import is_array
from .._tree.named import data_axes, with_data


@public
@pz.pytree_dataclass
class Patch(pz.nn.Layer):
    """Replaces its input with `value` wherever the mask `where` is true.

    The value and the mask broadcast against the input: named axes by name, and
    positional ones as in NumPy. The result has the input's dtype and axes. Arrays are
    traced, so another value or mask of the same shape and dtype costs no compile.

    Attributes:
        value: A named array, a plain one or a number.
        where: The mask, in the same forms.

    Examples:
        >>> first = pz.nx.arange("features", 8) == 0
        >>> pj.Patch(5, where=first)(x).unwrap("features")[:2].tolist()
        [5.0, 1.0]
    """

    value: Any
    where: Any = True

    def __post_init__(self) -> None:
        _check_operands(value=self.value, where=self.where)

    def __call__(self, x: Any, /, **side_inputs: object) -> Any:
        value = _aligned(self.value, x, "Patch's value")
        return _masked_update(_aligned(self.where, x, "Patch's where"), value, x)


@public
@pz.pytree_dataclass
class Steer(pz.nn.Layer):
    """Adds `vector` to its input wherever the mask `where` is true.

    The vector and the mask broadcast against the input, as in `Patch`.

    Attributes:
        vector: A named array, a plain one or a number.
        where: The mask, in the same forms.

    Examples:
        >>> pj.Steer(2 * x)(x).unwrap("features")[:2].tolist()
        [3.0, 3.0]
    """

    vector: Any
    where: Any = True

    def __post_init__(self) -> None:
        _check_operands(vector=self.vector, where=self.where)

    def __call__(self, x: Any, /, **side_inputs: object) -> Any:
        vector = _aligned(self.vector, x, "Steer's vector")
        moved = getattr(x, "data_array", x) + vector
        return _masked_update(_aligned(self.where, x, "Steer's where"), moved, x)


def _is_operand(value: object) -> bool:
    return is_array(value) or isinstance(value, (NamedArrayBase, int, float, complex))


def _check_operands(**fields: object) -> None:
    for name, value in fields.items():
        expect(_is_operand(value), name, "an array, named or not, or a number", value)


def _masked_update(mask: jax.Array, new: jax.Array, x: Any) -> Any:
    """Returns `x` with the entries of `new` where `mask` is true, in `x`'s dtype."""
    old = jnp.asarray(getattr(x, "data_array", x))
    data = jnp.where(mask, new.astype(old.dtype), old)
    return with_data(x, data) if isinstance(x, NamedArrayBase) else data


def _layout(x: Any) -> tuple[jax.Array, list[int], dict[Any, int]]:
    """Returns an array's data, and where its positional and named axes are in that."""
    if not isinstance(x, NamedArrayBase):
        return jnp.asarray(x), list(range(np.ndim(x))), {}
    positional = getattr(
        x, "data_axis_for_logical_axis", range(len(x.positional_shape))
    )
    return jnp.asarray(x.data_array), list(positional), data_axes(x)


def _shape(x: Any) -> str:
    """Formats an array's positional and named shape for an error message."""
    if not isinstance(x, NamedArrayBase):
        return str(np.shape(x))
    return f"{x.positional_shape or ''}{dict(x.named_shape)}"


def _aligned(operand: Any, x: Any, name: str) -> jax.Array:
    """Returns the operand's data, arranged to broadcast against the data of `x`.

    For example, if `x` stores the axes `(batch, features, seq)`, an operand with only
    `features` gets the shape `(1, features, 1)`. `name` is for error messages.
    """
    if not _is_operand(x):
        raise TypeError(
            f"{name} needs an array as its input, not a {type(x).__name__}.\n"
            "Put the layer after one that returns a single array."
        )
    (data, own_positional, own_names), (target, positional, names) = (
        _layout(operand),
        _layout(x),
    )
    # Maps each axis of the operand's data to an axis of the input's. Positional axes
    # are paired from the right, as in NumPy, and named axes by name.
    destinations = dict(
        zip(reversed(own_positional), reversed(positional), strict=False)
    )
    fits = all(data.shape[i] in (1, target.shape[k]) for i, k in destinations.items())
    for axis in own_names.keys() & names.keys():
        destinations[own_names[axis]] = names[axis]
        fits &= data.shape[own_names[axis]] == target.shape[names[axis]]
    if not fits or len(destinations) < data.ndim:
        raise ValueError(
            f"{name} has the shape {_shape(operand)}, which does not fit an input of "
            f"{_shape(x)}.\nGive it only axes that the input has, with the same sizes."
        )
    data = data.reshape(data.shape + (1,) * (target.ndim - data.ndim))
    return jnp.moveaxis(data, [*destinations], [*destinations.values()])
