"""Penzai's matrix products, made as accurate as torch's on every device.

Each class stands in the place of its base class, so paths and selections are the same.
The precision is set in these layers and not around the model, because a block may be
called alone, and a model with a cache calls only the body.
"""

import jax
import jax.numpy as jnp
from penzai import pz
from penzai.core.named_axes import NamedArray, NamedArrayBase

from ..._graph.precision import full_precision
from .layers import public

_Pair = tuple[NamedArray, NamedArray]


def is_explicitly_split(x: NamedArrayBase) -> bool:
    """Whether its type says that it is divided among devices."""
    return any(jax.typeof(x.data_array).sharding.spec)


def _widened(x: NamedArray) -> NamedArray:
    return x.astype(jnp.float32) if x.dtype.itemsize < 4 else x


@public
@pz.pytree_dataclass(has_implicitly_inherited_fields=True)
class PreciseLinear(pz.nn.Linear):
    """A `pz.nn.Linear` that multiplies float32 in full float32 on every device.

    If you have set `jax_default_matmul_precision`, it uses your setting.

    Examples:
        >>> isinstance(gpt2.body.sublayers[-1], pj.lm.PreciseLinear)
        True
    """

    def __call__(self, x: NamedArray, /, **side_inputs: object) -> NamedArray:
        weights = self.weights.value
        with full_precision(x, weights):
            if not is_explicitly_split(weights):
                return super().__call__(x, **side_inputs)
            return self._gathered(x, weights)

    def _gathered(self, x: NamedArray, weights: NamedArray) -> NamedArray:
        """A result that is whole on each device, so that any layer can follow."""
        inputs = self.in_axis_names
        outputs = self.out_axis_names
        mesh = jax.typeof(weights.data_array).sharding.mesh
        whole = jax.NamedSharding(mesh, jax.P())
        product = pz.nx.nmap(jnp.tensordot)(
            x.untag(*inputs),
            weights.untag(*inputs, *outputs),
            axes=len(inputs),
            out_sharding=whole,
        )
        return product.tag(*outputs)


@public
@pz.pytree_dataclass(has_implicitly_inherited_fields=True)
class AttentionScores(pz.nn.NamedEinsum):
    """The `pz.nn.NamedEinsum` of queries and keys. Its result is at least float32.

    Scores can pass float16's range, and bfloat16 cannot tell large ones apart. The
    precision of the product is that of `PreciseLinear`.

    Examples:
        >>> pz.select(gpt2).at_instances_of(pj.lm.AttentionScores).count()
        6
    """

    def __call__(self, pair: _Pair, /, **side_inputs: object) -> NamedArray:
        queries, keys = map(_widened, pair)
        with full_precision(queries, keys):
            return super().__call__((queries, keys), **side_inputs)


@public
@pz.pytree_dataclass(has_implicitly_inherited_fields=True)
class MixValues(pz.nn.NamedEinsum):
    """The `pz.nn.NamedEinsum` of a pattern and values, in the values' dtype.

    So a float32 pattern does not make the rest of a 16-bit model float32. The precision
    of the product is that of `PreciseLinear`.

    Examples:
        >>> pz.select(gpt2).at_instances_of(pj.lm.MixValues).count()
        6
    """

    def __call__(self, pair: _Pair, /, **side_inputs: object) -> NamedArray:
        pattern, values = pair
        with full_precision(values):
            narrowed = pattern.astype(values.dtype)
            return super().__call__((narrowed, values), **side_inputs)
