"""Multiplies each token by the matrices of the experts that it has chosen.

The work is sorted by expert, which needs all the tokens at once. Under `vmap` each
token would copy its matrices, and padding could widen neither a sort nor a loop. So
this is a primitive, which takes mapped axes in as leading dimensions. Its derivatives
are the same primitive, and are as sparse.

A choice that is no expert's number, such as -1, adds nothing to any result.
"""

import functools

import jax
import jax.numpy as jnp
from jax.extend import core as jex_core
from jax.interpreters import ad, batching, mlir

from ..._base.aliases import Aval
from .sides import Product, Side
from .tiles import in_used_tiles

EXPERT_PRODUCT = "penzai_jit_expert_product"


def into_experts(
    x: jax.Array, matrices: jax.Array, chosen: jax.Array, *, width_first: bool = False
) -> jax.Array:
    """`matrices[chosen] @ x` for one token, which has a row for each choice.

    With `width_first`, each matrix is given transposed.
    """
    return _of_one_token(Side.NEURONS, chosen, x, matrices, width_first=width_first)


def out_of_experts(
    x: jax.Array, matrices: jax.Array, chosen: jax.Array, *, width_first: bool = False
) -> jax.Array:
    """The sum of `x[k] @ matrices[chosen[k]]` over one token's choices.

    With `width_first`, each matrix is given transposed.
    """
    return _of_one_token(Side.EMBEDDINGS, chosen, x, matrices, width_first=width_first)


def _of_one_token(
    result: Side,
    chosen: jax.Array,
    x: jax.Array,
    matrices: jax.Array,
    *,
    width_first: bool,
) -> jax.Array:
    experts, *matrix = matrices.shape
    sizes = (experts, *(reversed(matrix) if width_first else matrix))
    product = Product(
        result,
        dtype=jnp.result_type(x, matrices),
        matrices=sizes,
        width_first=width_first,
        stack_rank=0,
        precision=jax.config.jax_default_matmul_precision,  # type: ignore[attr-defined]
    )
    side, _ = product.operands
    expected = product.dimensions(side, chosen=chosen.shape, matrices=sizes)
    if x.shape != expected:
        raise ValueError(
            f"Experts with matrices of shape {matrices.shape} need an input of shape "
            f"{expected} for each token, but got {x.shape}."
        )
    return _product_p.bind(*_varying_alike(chosen, x, matrices), product=product)


def _varying_alike(*arrays: jax.Array) -> list[jax.Array]:
    """Under `shard_map`, the gradient of a shared array is then summed over devices."""
    each = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    every = frozenset().union(*each)
    return [
        x if axes == every else jax.lax.pcast(x, tuple(every - axes), to="varying")
        for x, axes in zip(arrays, each, strict=True)
    ]


def _result_type(chosen: Aval, first: Aval, second: Aval, *, product: Product) -> Aval:
    """On a mesh with explicit axes, the result is whole on each device."""
    meshes = (x.sharding.mesh for x in (chosen, first, second))
    mesh = max(meshes, key=lambda mesh: not mesh.empty)
    return first.update(
        shape=product.result_shape(chosen.shape),
        dtype=product.dtype,
        weak_type=False,
        sharding=jax.NamedSharding(mesh, jax.P()),
    )


def _tangent(
    position: int,
    change: jax.Array,
    chosen: jax.Array,
    *operands: jax.Array,
    product: Product,
) -> jax.Array:
    changed = list(operands)
    changed[position] = change
    return _product_p.bind(chosen, *changed, product=product)


def _transposed(
    cotangent: jax.Array | ad.Zero,
    chosen: jax.Array,
    *operands: jax.Array | ad.UndefinedPrimal,
    product: Product,
) -> list[jax.Array | None]:
    if isinstance(cotangent, ad.Zero):
        return [None] * 3
    sides = dict(zip(product.operands, operands, strict=True))
    sides[product.result] = cotangent

    def cotangent_of(side: Side) -> jax.Array | None:
        operand = sides[side]
        if not isinstance(operand, ad.UndefinedPrimal):
            return None
        other = product._replace(result=side, dtype=operand.aval.dtype)
        given = [sides[x] for x in other.operands]
        return _product_p.bind(chosen, *given, product=other)

    return [None, *map(cotangent_of, product.operands)]


def _batched(
    arrays: tuple[jax.Array, ...], axes: tuple[int | None, ...], *, product: Product
) -> tuple[jax.Array, int]:
    """A mapped axis joins the tokens if they share the matrices, or else the stack."""
    pairs = list(zip(arrays, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    shares_matrices = product.result is not Side.MATRICES and axes[-1] is None
    place = product.stack_rank if shares_matrices else 0

    def mapped(x: jax.Array, axis: int | None) -> jax.Array:
        if axis is not None:
            return jnp.moveaxis(x, axis, place)
        shape = (*x.shape[:place], size, *x.shape[place:])
        kept = [i for i in range(len(shape)) if i != place]
        return jax.lax.broadcast_in_dim(x, shape, kept)

    chosen = mapped(*pairs[0])
    first = mapped(*pairs[1])
    if shares_matrices:
        return _product_p.bind(chosen, first, arrays[2], product=product), place
    stacked = product._replace(stack_rank=product.stack_rank + 1)
    return _product_p.bind(chosen, first, mapped(*pairs[2]), product=stacked), place


_product_p = jex_core.Primitive(EXPERT_PRODUCT)
_product_p.def_impl(jax.jit(in_used_tiles, static_argnames="product"))
_product_p.def_abstract_eval(_result_type)
ad.defjvp(
    _product_p, None, functools.partial(_tangent, 0), functools.partial(_tangent, 1)
)
ad.primitive_transposes[_product_p] = _transposed
batching.primitive_batchers[_product_p] = _batched
mlir.register_lowering(
    _product_p, mlir.lower_fun(in_used_tiles, multiple_results=False)
)
