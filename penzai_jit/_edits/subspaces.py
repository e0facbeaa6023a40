"""The span of an edit's vectors, and the part of an array that lies in it."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from penzai.core.named_axes import NamedArrayBase

from .._base.aliases import Axes
from .._base.errors import expect
from .._tree.named import length_of
from .alignment import Operand, aligned, layout_of, shape_text
from .positions import TOKEN_AXES

BASIS = "basis"

_ROUNDING_ERRORS = 256  # Room for those of the sums that made a vector, and the SVD's.
_EXACT = jax.lax.Precision.HIGHEST

_NAME_THE_AXES = """\
Name the axis that counts the vectors "basis", as in \
`pz.nx.wrap(v, "basis", "embedding")`. For an input without names, use \
`pz.nx.wrap(v).tag_prefix("basis")`."""
_INPUT_HAS_BASIS = """\
{title} lists its vectors along "basis", but its input of {shape} has that axis too.
Give the input's axis another name."""


def check_vectors(vectors: Operand, field: str, *, may_be_plain_matrix: bool) -> None:
    """Refuses an array that is no vector, or that could be meant in two ways."""
    expected = 'an array along an axis such as "embedding"'
    expect(_vector_axes(vectors, vectors), field, expected, vectors, error=ValueError)
    is_plain_matrix = not isinstance(vectors, NamedArrayBase) and np.ndim(vectors) > 1
    is_clear = may_be_plain_matrix or not is_plain_matrix
    expected = "a named array or a single vector"
    expect(is_clear, field, expected, vectors, _NAME_THE_AXES, error=ValueError)


def _vector_axes(vectors: Operand, x: Operand) -> Axes:
    """The axes of `x`'s data that each of the vectors runs over."""
    source = layout_of(vectors)
    target = layout_of(x)
    positional = target.positional[len(target.positional) - len(source.positional) :]
    names = [name for name in source.named if name not in (BASIS, *TOKEN_AXES)]
    return tuple(sorted([*positional, *(target.named[name] for name in names)]))


class Subspace(NamedTuple):
    """The span of some vectors, in the space of an edit's input.

    Attributes:
        vectors: They broadcast against the input's data, and have one more axis at the
            end, which counts them.
        axes: The axes of the input's data that a vector runs over. Along the others,
            each entry is projected alone.
    """

    vectors: jax.Array
    axes: Axes

    @staticmethod
    def of(vectors: Operand, x: Operand, title: str) -> "Subspace":
        """The subspace for the input `x`. `title` is for error messages."""
        if length_of(vectors, BASIS) is not None and length_of(x, BASIS) is not None:
            raise ValueError(_INPUT_HAS_BASIS.format(title=title, shape=shape_text(x)))
        data = aligned(vectors, x, title, own_axis=BASIS)
        axes = _vector_axes(vectors, x)
        sizes = layout_of(x).data.shape
        shape = [sizes[i] if i in axes else size for i, size in enumerate(data.shape)]
        return Subspace(jnp.broadcast_to(data, shape), axes)

    def promoted(self, data: jax.Array) -> jax.Array:
        """The data in a type that suits the arithmetic, which has 32 bits or more."""
        return data.astype(jnp.result_type(data, self.vectors, np.float32))

    def part_of(self, data: jax.Array) -> jax.Array:
        """The orthogonal projection of `promoted` data, which has the input's shape."""
        count = self.vectors.shape[-1]
        if self.vectors.size == 0:
            return jnp.zeros_like(data)
        vectors, squares = _scaled(self.vectors.astype(data.dtype), self.axes)
        if count == 1:
            overlap = (data[..., None] * vectors.conj()).sum(self.axes, keepdims=True)
            return (vectors * (overlap / squares))[..., 0]
        units = vectors / jnp.sqrt(squares)

        # Make each vector one row of a matrix, and likewise the data.
        ends = range(-len(self.axes), 0)
        stacked = data.ndim - len(self.axes)
        moved = jnp.moveaxis(data, self.axes, ends)
        points = moved.reshape(*moved.shape[:stacked], math.prod(moved.shape[stacked:]))
        units = jnp.moveaxis(units, self.axes, [axis - 1 for axis in ends])
        rows = units.reshape(*units.shape[:stacked], -1, count).mT

        rows = _orthonormal(rows, given_dtype=self.vectors.dtype)
        shares = jnp.einsum("...kd,...d->...k", rows.conj(), points, precision=_EXACT)
        part = jnp.einsum("...k,...kd->...d", shares, rows, precision=_EXACT)
        return jnp.moveaxis(part.reshape(moved.shape), ends, self.axes)


def _scaled(vectors: jax.Array, axes: Axes) -> tuple[jax.Array, jax.Array]:
    """Each vector at a scale where its square is in range, and its squared length.

    That of a zero vector is given as 1, so that it can be divided by.
    """
    largest = jax.lax.stop_gradient(jnp.abs(vectors).max(axes, keepdims=True))
    vectors = vectors / jnp.where(largest == 0, 1, largest)
    square = (vectors * vectors.conj()).real.sum(axes, keepdims=True)
    return vectors, jnp.where(largest == 0, 1, square)


def _orthonormal(units: jax.Array, *, given_dtype: np.dtype) -> jax.Array:
    """Rows with the span of `units`, which are orthonormal apart from some zero rows.

    An SVD finds how to mix the vectors into such rows, and which mixtures are mere
    rounding error. Its own derivative is infinite where singular values repeat, as at
    every orthonormal basis. So the mixing is held constant, which leaves the span and
    all its derivatives as they are. The mixed rows are then made orthonormal once more,
    by a Cholesky factor that is close to the identity and has a sound derivative.
    """
    fixed = jax.lax.stop_gradient(units)
    fixed = jnp.where(jnp.isfinite(fixed), fixed, 0)  # NumPy and torch would raise.
    left, singular_values, _ = jnp.linalg.svd(fixed, full_matrices=False)
    is_kept = singular_values > _noise(singular_values, units.shape, given_dtype)
    scales = is_kept / jnp.where(is_kept, singular_values, 1)
    rows = jnp.matmul(scales[..., None] * left.conj().mT, units, precision=_EXACT)

    identity = np.eye(rows.shape[-2], dtype=rows.dtype)
    overlaps = jnp.matmul(rows, rows.conj().mT, precision=_EXACT)
    is_usable = is_kept[..., None] & is_kept[..., None, :] & jnp.isfinite(overlaps)
    factor = jnp.linalg.cholesky(jnp.where(is_usable, overlaps, identity))
    return jax.lax.linalg.triangular_solve(factor, rows, left_side=True, lower=True)


def _noise(singular_values: jax.Array, shape: Axes, given_dtype: np.dtype) -> jax.Array:
    """The largest singular value that rounding could give to dependent unit vectors."""
    epsilon = float(jnp.finfo(singular_values.dtype).eps)
    computing = _ROUNDING_ERRORS * epsilon * singular_values[..., :1]
    if not jnp.issubdtype(given_dtype, np.inexact):
        return computing
    # A vector is stored with an error of up to half an epsilon, and such errors add up
    # as in a random matrix. In 16 bits, `v` and `3 * v` differ by that much.
    count, dimensions = shape[-2:]
    storing = (
        float(jnp.finfo(given_dtype).eps) / 2 * (1 + math.sqrt(count / dimensions))
    )
    return jnp.maximum(computing, storing)
