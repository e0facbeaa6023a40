"""An identity primitive that reports what a JAX transformation knows of its operands.

`jax.jvp` and `jax.vmap` fill in zeros and batch axes at their boundary. Between pieces
that would cost work, and turn `0 * inf` into a NaN that eager JAX never computes.
"""

from collections.abc import Hashable, Sequence
from typing import Protocol

from jax.dtypes import float0
from jax.extend import core as jex_core
from jax.interpreters import ad, batching

from ..._base.aliases import Arrays

BatchAxes = Sequence[int | None]
Batched = tuple[Arrays, BatchAxes]


class BatchInfo(Protocol):
    """What `vmap` tells a primitive about the mapped axis."""

    name: Hashable
    size: int
    spmd_name: tuple[Hashable, ...] | None


def are_nonzero(derivatives: Arrays) -> tuple[bool, ...]:
    # One may be a Python number.
    dtypes = [
        float0 if type(x) is ad.Zero else getattr(x, "dtype", float)
        for x in derivatives
    ]
    return tuple([dtype != float0 for dtype in dtypes])


class Peek:
    """Says which arrays have a tangent, a cotangent or a batch axis."""

    mask: tuple[bool, ...] = ()

    def at(self, arrays: Arrays) -> Arrays:
        self.mask = (False,) * len(arrays)  # If none has, JAX calls no rule.
        return _peek_p.bind(*arrays, peek=self) if arrays else []

    def note(self, derivatives: Arrays) -> Arrays:
        self.mask = are_nonzero(derivatives)
        return derivatives


def _batch(_: BatchInfo, arrays: Arrays, axes: BatchAxes, *, peek: Peek) -> Batched:
    peek.mask = tuple(axis is not None for axis in axes)
    return arrays, axes


_peek_p = jex_core.Primitive("penzai_jit_peek")
_peek_p.multiple_results = True
_peek_p.def_abstract_eval(lambda *avals, peek: avals)
ad.primitive_jvps[_peek_p] = lambda xs, tangents, *, peek: (xs, peek.note(tangents))
ad.primitive_transposes[_peek_p] = lambda cotangents, *_, peek: peek.note(cotangents)
batching.fancy_primitive_batchers[_peek_p] = _batch
