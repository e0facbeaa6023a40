"""A primitive with which a compiled program raises an `OverflowError`.

Unlike a callback it has no effect and is repeatable, so programs that hold it are still
shared, reused and skipped. It calls Python only in order to fail.
"""

import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
from jax import lax
from jax.extend import core as jex_core
from jax.interpreters import ad, batching, mlir

from .._base.internals import destination_of

_Lowered = Sequence[mlir.ir.Value | Sequence[mlir.ir.Value]]

OVERFLOW_CHECK = "penzai_jit_overflow_check"


def raise_if_overflowed(flag: jax.Array, message: str) -> jax.Array:
    """Returns a boolean scalar, or raises if it is true.

    The check is dropped unless its result is used. A program from `jax.export` cannot
    call Python, so exporting a check is an error.
    """
    return _check_p.bind(flag, message=message)


def check_now(flags: Any, *, message: str) -> Any:
    """The check, on an array of any library."""
    if flags.any():
        raise OverflowError(message)
    return flags


def _lower_check(
    ctx: mlir.LoweringRuleContext, flags: mlir.ir.Value, *, message: str
) -> _Lowered:
    if destination_of(ctx).is_export:
        raise NotImplementedError(
            "A program from jax.export cannot raise, so it would give wrong numbers in "
            f"place of this error:\n{message}"
        )
    fail = functools.partial(_fail_p.bind, message=message)

    def check(flags: jax.Array) -> jax.Array:
        return lax.cond(flags.any(), fail, lambda flags: flags, flags)

    return mlir.lower_fun(check, multiple_results=False)(ctx, flags)


def _lower_failure(ctx: Any, flags: mlir.ir.Value, *, message: str) -> _Lowered:
    # `jax.pure_callback` would fail on one device, and leave the others waiting.
    def fail(_: object) -> NoReturn:
        raise OverflowError(message)

    results, *_ = mlir.emit_python_callback(
        ctx,
        fail,
        token=None,
        operands=[flags],
        operand_avals=ctx.avals_in,
        result_avals=ctx.avals_out,
        has_side_effect=False,
    )
    return results


_check_p = jex_core.Primitive(OVERFLOW_CHECK)
_check_p.def_impl(check_now)
_check_p.def_abstract_eval(lambda flags, *, message: flags)
ad.defjvp(_check_p, None)
batching.defvectorized(_check_p)
mlir.register_lowering(_check_p, _lower_check, cacheable=False)

_fail_p = jex_core.Primitive("penzai_jit_overflow")
_fail_p.def_abstract_eval(lambda flags, *, message: flags)
mlir.register_lowering(_fail_p, _lower_failure, cacheable=False)
