"""Computes the terms of an attention's formula, on whole leaves or on parts of them."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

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

    def __iter__(self) -> Iterator[Any]:
        return iter((self.array, self.dims))

    @property
    def sizes(self) -> dict[int, int]:
        return dict(zip(self.dims, self.array.shape, strict=True))

    def first(self, dim: int) -> "Labelled":
        dims = dim, *(x for x in self.dims if x != dim)
        return Labelled(self.along(dims), dims)

    def along(self, dims: Sequence[int]) -> jax.Array:
        """The array with its dimensions in this order. One that it lacks has size 1."""
        order = [self.dims.index(x) for x in dims if x in self.dims]
        array = lax.transpose(self.array, order)
        return lax.expand_dims(
            array, [i for i, x in enumerate(dims) if x not in self.dims]
        )


Leaves = dict[Term, Labelled]


def labelled(leaf: Term, array: jax.Array) -> Labelled:
    """A leaf's value, from that of its variable."""
    if leaf.eqn and leaf.name == "iota":
        array = lax.iota(array.dtype, array.shape[leaf.eqn.params["dimension"]])
    units = [i for i, x in enumerate(leaf.dims) if x is None]
    return Labelled(
        lax.squeeze(array, units), (*(x for x in leaf.dims if x is not None),)
    )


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
        values = [*map(value_of, term.terms)]
        if term.name == "dot_general":
            return product(term, *values)
        if term.name in ("reduce_max", "reduce_sum"):
            (x,), reduce = (
                values,
                jnp.max if term.name == "reduce_max" else lax.reduce_sum,
            )
            kept = tuple(dim for dim in x.dims if dim in term.dims)
            axes = tuple(i for i, dim in enumerate(x.dims) if dim not in kept)
            return Labelled(reduce(x.array, axes), kept)
        dims, arrays = aligned(values)
        return Labelled(term.eqn.primitive.bind(*arrays, **term.eqn.params), dims)

    return value_of(root)


def aligned(values: Sequence[Labelled]) -> tuple[Axes, list[jax.Array]]:
    """The arrays of some values, broadcast to one shape."""
    sizes = {dim: size for x in values for dim, size in x.sizes.items()}
    dims = tuple(sorted(sizes))
    shape = [sizes[x] for x in dims]
    arrays = [x.along(dims) for x in values]
    return dims, [lax.broadcast_in_dim(x, shape, range(len(shape))) for x in arrays]


def product(term: Term, *pair: Labelled, **params: object) -> Labelled:
    assert term.eqn
    eqn, kept = term.eqn, term.dims
    shared = sorted(set(pair[0].dims) & set(pair[1].dims))
    batch, summed = (
        [x for x in shared if x in kept],
        [x for x in shared if x not in kept],
    )
    own = [sorted(set(x.dims).difference(shared)) for x in pair]
    order = sorted((0, 1), key=lambda side: own[side][-1:])
    pair, own = tuple(pair[i] for i in order), [own[i] for i in order]
    arrays, numbers = [], []
    for x, free in zip(pair, own, strict=True):
        dims = [*batch, *sorted([*free, *summed])]
        arrays.append(x.along(dims))
        numbers.append(tuple(map(dims.index, summed)))
    leading = tuple(range(len(batch)))
    params = (
        eqn.params
        | params
        | {"dimension_numbers": (tuple(numbers), (leading, leading))}
    )
    return Labelled(eqn.primitive.bind(*arrays, **params), (*batch, *own[0], *own[1]))
