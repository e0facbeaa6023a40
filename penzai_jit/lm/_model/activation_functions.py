"""The activation functions of the MLPs."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ..._base.errors import expect
from .layers import public

_FUNCTIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
    "sigmoid": jax.nn.sigmoid,
    "silu": jax.nn.silu,
}


@public
@dataclasses.dataclass(frozen=True)
class Activation:
    """The function in an MLP's `pz.nn.Elementwise`.

    It computes in at least float32 and rounds once, as torch does. It is pickled by its
    name, whereas some of JAX's own functions cannot be pickled.

    Attributes:
        name: "gelu", "gelu_tanh", "relu", "sigmoid" or "silu".

    Examples:
        >>> pj.lm.Activation("relu")(jnp.array([-1.0, 2.0])).tolist()
        [0.0, 2.0]
    """

    name: str

    def __post_init__(self) -> None:
        allowed = f"one of {', '.join(_FUNCTIONS)}"
        expect(self.name in _FUNCTIONS, "name", allowed, self.name, error=ValueError)

    def __call__(self, x: ArrayLike, /) -> jax.Array:
        function = _FUNCTIONS[self.name]
        x = jnp.asarray(x)
        if x.dtype in (jnp.float16, jnp.bfloat16):
            return function(x.astype(jnp.float32)).astype(x.dtype)
        return function(x)
