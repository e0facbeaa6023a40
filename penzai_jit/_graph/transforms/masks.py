"""Finds out which values have a nonzero tangent, a nonzero cotangent or a batch axis.

JAX tracks this internally, but `jax.jvp`, `jax.linear_transpose` and `jax.vmap` hide
it: they return arrays of zeros, and broadcast unbatched results. Passing those from
piece to piece would waste work, and `0 * inf` would give a NaN that eager JAX never
computes. A primitive's rules do see the symbolic zeros and the batch axes, so we bind
an identity primitive whose rules record them.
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
    """What `vmap` tells a primitive's batching rule about the mapped axis."""

    name: Hashable
    size: int
    spmd_name: tuple[Hashable, ...] | None


def are_nonzero(derivatives: Arrays) -> tuple[bool, ...]:
    """For each tangent or cotangent, whether it is neither `ad.Zero` nor `float0`."""
    # A derivative may be a Python number, which has no `dtype`.
    dtypes = [
        float0 if type(x) is ad.Zero else getattr(x, "dtype", float)
        for x in derivatives
    ]
    return tuple([dtype != float0 for dtype in dtypes])


class MaskRecorder:
    """Records which arrays have a tangent, a cotangent or a batch axis.

    For example, this leaves `recorder.mask == (True, False)`:

        jax.vmap(lambda x, y: recorder.observe([x, y]), (0, None))(xs, y)
    """

    mask: tuple[bool, ...] = ()

    def observe(self, arrays: Arrays) -> Arrays:
        """Returns `arrays` unchanged. The enclosing transformation then sets `mask`.

        To record cotangents, the caller must use the returned arrays, so that the
        backward pass goes through the primitive.
        """
        # JAX calls none of our rules if the transformation reaches none of the arrays.
        self.mask = (False,) * len(arrays)
        return _record_p.bind(*arrays, recorder=self) if arrays else []

    def record_nonzero(self, derivatives: Arrays) -> Arrays:
        self.mask = are_nonzero(derivatives)
        return derivatives


def _batch(
    _: BatchInfo, arrays: Arrays, axes: BatchAxes, *, recorder: MaskRecorder
) -> Batched:
    recorder.mask = tuple(axis is not None for axis in axes)
    return arrays, axes


def _jvp(
    primals: Arrays, tangents: Arrays, *, recorder: MaskRecorder
) -> tuple[Arrays, Arrays]:
    return primals, recorder.record_nonzero(tangents)


def _transpose(cotangents: Arrays, *_: object, recorder: MaskRecorder) -> Arrays:
    return recorder.record_nonzero(cotangents)


_record_p = jex_core.Primitive("penzai_jit_record_mask")
_record_p.multiple_results = True
_record_p.def_abstract_eval(lambda *avals, recorder: avals)
ad.primitive_jvps[_record_p] = _jvp
ad.primitive_transposes[_record_p] = _transpose
batching.fancy_primitive_batchers[_record_p] = _batch
