"""Computes the terms of an attention's formula, on whole leaves or on parts of them."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from ...._base.aliases import Axes
from ...graph import shape_of
from .formula import Term


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Labelled:
    """An array, and the number of each of its dimensions."""

    array: jax.Array
    dims: Axes = dataclasses.field(metadata={"static": True})

    @property
    def sizes(self) -> dict[int, int]:
        return dict(zip(self.dims, self.array.shape, strict=True))

    def first(self, dim: int) -> "Labelled":
        """The same value, with this dimension moved to the front."""
        dims = (dim, *(other for other in self.dims if other != dim))
        return Labelled(self.along(dims), dims)

    def along(self, dims: Sequence[int]) -> jax.Array:
        """The array with its dimensions in this order. One that it lacks has size 1."""
        order = [self.dims.index(x) for x in dims if x in self.dims]
        missing = [axis for axis, dim in enumerate(dims) if dim not in self.dims]
        return lax.expand_dims(lax.transpose(self.array, order), missing)


Leaves = dict[Term, Labelled]


def labelled(leaf: Term, array: jax.Array) -> Labelled:
    """A leaf's value, from that of its variable."""
    if leaf.eqn and leaf.name == "iota":
        array = lax.iota(array.dtype, array.shape[leaf.eqn.params["dimension"]])
    units = [axis for axis, dim in enumerate(leaf.dims) if dim is None]
    dims = tuple(dim for dim in leaf.dims if dim is not None)
    return Labelled(lax.squeeze(array, units), dims)


def laid_out(term: Term, value: Labelled) -> jax.Array:
    """The value of a term's variable."""
    dims = [-1 if x is None else x for x in term.dims]
    return jnp.broadcast_to(value.along(dims), shape_of(term.var))


def evaluate(root: Term, known: Leaves) -> Labelled:
    """Takes the values of the leaves, and of any other terms that are to be skipped."""

    @functools.cache
    def value_of(term: Term) -> Labelled:
        if term in known or not term.eqn:
            return known[term]
        values = list(map(value_of, term.terms))
        if term.name == "dot_general":
            return product(term, *values)
        if term.name in ("reduce_max", "reduce_sum"):
            return _reduction(term, *values)
        dims, arrays = aligned(values)
        return Labelled(term.eqn.primitive.bind(*arrays, **term.eqn.params), dims)

    return value_of(root)


def _reduction(term: Term, operand: Labelled) -> Labelled:
    kept = tuple(dim for dim in operand.dims if dim in term.dims)
    axes = tuple(axis for axis, dim in enumerate(operand.dims) if dim not in kept)
    if term.name == "reduce_max":
        return Labelled(jnp.max(operand.array, axes), kept)
    return Labelled(lax.reduce_sum(operand.array, axes), kept)


def aligned(values: Sequence[Labelled]) -> tuple[Axes, list[jax.Array]]:
    """The arrays of some values, broadcast to one shape."""
    sizes = {dim: size for x in values for dim, size in x.sizes.items()}
    dims = tuple(sorted(sizes))
    shape = [sizes[x] for x in dims]
    arrays = [x.along(dims) for x in values]
    return dims, [lax.broadcast_in_dim(x, shape, range(len(shape))) for x in arrays]


def product(term: Term, left: Labelled, right: Labelled, **params: object) -> Labelled:
    """The value of a matrix product. `params` replace those of its equation."""
    assert term.eqn
    shared = sorted(set(left.dims) & set(right.dims))
    batch = [dim for dim in shared if dim in term.dims]
    summed = [dim for dim in shared if dim not in term.dims]
    left_free = sorted(set(left.dims).difference(shared))
    right_free = sorted(set(right.dims).difference(shared))
    # The operand with the highest number goes last, as that number does in a tile.
    if right_free[-1:] < left_free[-1:]:
        left, right = right, left
        left_free, right_free = right_free, left_free

    left_dims = batch + sorted(left_free + summed)
    right_dims = batch + sorted(right_free + summed)
    contracted = (
        tuple(map(left_dims.index, summed)),
        tuple(map(right_dims.index, summed)),
    )
    leading = tuple(range(len(batch)))
    params = term.eqn.params | params
    params["dimension_numbers"] = (contracted, (leading, leading))
    array = term.eqn.primitive.bind(
        left.along(left_dims), right.along(right_dims), **params
    )
    return Labelled(array, (*batch, *left_free, *right_free))
