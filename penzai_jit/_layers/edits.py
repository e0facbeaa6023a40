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
    """Returns `value` where the mask holds, and its input elsewhere.

    Both broadcast against the input: named axes by name, and positional ones as in
    NumPy. The result has the input's dtype and axes. Arrays are traced, so another
    value or mask costs no compile.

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
        _check(value=self.value, where=self.where)

    def __call__(self, x: Any, /, **side_inputs: object) -> Any:
        value = _aligned(self.value, x, "Patch's value")
        return _chosen(_aligned(self.where, x, "Patch's where"), value, x)


@public
@pz.pytree_dataclass
class Steer(pz.nn.Layer):
    """Adds `vector` to its input where the mask holds. It broadcasts as `Patch` does.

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
        _check(vector=self.vector, where=self.where)

    def __call__(self, x: Any, /, **side_inputs: object) -> Any:
        vector = _aligned(self.vector, x, "Steer's vector")
        moved = getattr(x, "data_array", x) + vector
        return _chosen(_aligned(self.where, x, "Steer's where"), moved, x)


def _is_operand(value: object) -> bool:
    return is_array(value) or isinstance(value, (NamedArrayBase, int, float, complex))


def _check(**fields: object) -> None:
    for name, value in fields.items():
        expect(_is_operand(value), name, "an array, named or not, or a number", value)


def _chosen(mask: jax.Array, new: jax.Array, x: Any) -> Any:
    old = jnp.asarray(getattr(x, "data_array", x))
    data = jnp.where(mask, new.astype(old.dtype), old)
    return with_data(x, data) if isinstance(x, NamedArrayBase) else data


def _layout(x: Any) -> tuple[jax.Array, list[int], dict[Any, int]]:
    """Its data, and where the positional and the named axes are in that."""
    if not isinstance(x, NamedArrayBase):
        return jnp.asarray(x), list(range(np.ndim(x))), {}
    positional = getattr(
        x, "data_axis_for_logical_axis", range(len(x.positional_shape))
    )
    return jnp.asarray(x.data_array), list(positional), data_axes(x)


def _shape(x: Any) -> str:
    if not isinstance(x, NamedArrayBase):
        return str(np.shape(x))
    return f"{x.positional_shape or ''}{dict(x.named_shape)}"


def _aligned(operand: Any, x: Any, name: str) -> jax.Array:
    """The operand's data, with its axes where the input's data has them."""
    if not _is_operand(x):
        raise TypeError(
            f"{name} needs an array as its input, not a {type(x).__name__}.\n"
            "Put the layer after one that returns a single array."
        )
    (data, own, own_names), (target, positional, names) = _layout(operand), _layout(x)
    places = dict(zip(reversed(own), reversed(positional), strict=False))
    fits = all(data.shape[i] in (1, target.shape[k]) for i, k in places.items())
    for axis in own_names.keys() & names.keys():
        places[own_names[axis]] = names[axis]
        fits &= data.shape[own_names[axis]] == target.shape[names[axis]]
    if not fits or len(places) < data.ndim:
        raise ValueError(
            f"{name} has the shape {_shape(operand)}, which does not fit an input of "
            f"{_shape(x)}.\nGive it only axes that the input has, with the same sizes."
        )
    data = data.reshape(data.shape + (1,) * (target.ndim - data.ndim))
    return jnp.moveaxis(data, [*places], [*places.values()])
