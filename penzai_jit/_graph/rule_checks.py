"""Two identity functions that act when JAX differentiates through them."""

import functools
from collections.abc import Callable
from typing import NoReturn

import jax
from jax.extend import core as jex_core
from jax.interpreters import ad, batching, mlir

from .._base.aliases import Arrays
from .graph import is_inexact

NOTIFY = "penzai_jit_notify"


def _of_inexact(function: Callable[[jax.Array], jax.Array], arrays: Arrays) -> Arrays:
    """Applies `function` to the arrays that can have a derivative."""
    return [function(x) if _is_inexact_tracer(x) else x for x in arrays]


def _is_inexact_tracer(x: object) -> bool:
    return isinstance(x, jax.core.Tracer) and is_inexact(jax.typeof(x))


def without_derivative(arrays: Arrays, message: str) -> Arrays:
    """The same arrays. Differentiating them raises a `TypeError` with the message."""

    def refuse(*_: object) -> NoReturn:
        raise TypeError(message)

    identity = jax.custom_jvp(lambda x: x)
    identity.defjvp(refuse)
    return _of_inexact(identity, arrays)


def notifying(arrays: Arrays, notify: Callable[[], None]) -> Arrays:
    """The same arrays. JAX calls `notify` as it differentiates or transposes them.

    A backward pass meets a call's outputs first. So `notify` runs before the rules of
    whatever computed the arrays.
    """
    return _of_inexact(functools.partial(_notify_p.bind, notify=notify), arrays)


def _derivative(tangent: jax.Array, *_: object, notify: Callable[[], None]) -> object:
    notify()
    return _notify_p.bind(tangent, notify=notify)


def _transpose(cotangent: object, _: object, *, notify: Callable[[], None]) -> object:
    notify()
    return [cotangent]


_notify_p = jex_core.Primitive(NOTIFY)
_notify_p.def_impl(lambda x, *, notify: x)
_notify_p.def_abstract_eval(lambda aval, *, notify: aval)
ad.defjvp(_notify_p, _derivative)
ad.primitive_transposes[_notify_p] = _transpose
batching.defvectorized(_notify_p)
mlir.register_lowering(_notify_p, lambda _, x, *, notify: [x])
