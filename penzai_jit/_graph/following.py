"""A value with another one's derivatives.

`stop_gradient(value) + (source - stop_gradient(source))` would do, but has to compute
`source` in every call. A `custom_jvp` would keep its true length under `Bucketed`.
"""

import jax
from jax.extend import core as jex_core
from jax.interpreters import ad, batching, mlir

FOLLOWING = "penzai_jit_following"


def following(source: jax.Array, *, value: jax.Array) -> jax.Array:
    """`value`, whose derivatives are those of `source`, an array of the same type."""
    return _following_p.bind(value, source)


_following_p = jex_core.Primitive(FOLLOWING)
_following_p.def_impl(lambda value, source: value)
_following_p.def_abstract_eval(lambda value, source: value)
ad.defjvp(_following_p, None, lambda change, value, source: change)
mlir.register_lowering(_following_p, lambda _, value, source: [value])


def _batched(
    operands: tuple[jax.Array, jax.Array], axes: tuple[int | None, int | None]
) -> tuple[jax.Array, int]:
    in_front = jax.vmap(lambda *arrays: arrays, in_axes=axes)(*operands)
    return _following_p.bind(*in_front), 0


batching.primitive_batchers[_following_p] = _batched
