"""The rules that users have registered."""

from collections.abc import Callable
from typing import Any

from jax.extend import core as jex_core

from .._base.aliases import Aval
from .._base.errors import expect, expect_one_of
from .._base.exports import public
from .._interop import libraries
from .._interop.libraries.base import Library, Stored
from .._trace import cache
from .._tree.flatten import is_key
from .table import Op

_rules: dict[tuple[jex_core.Primitive | str, str], Callable[..., object]] = {}


@public
def register_primitive(
    primitive: jex_core.Primitive | str, backend: str, rule: Callable[..., object]
) -> None:
    """Teaches a backend a primitive, or replaces the rule that it has.

    This clears the cache, so that no program keeps an earlier rule.

    Args:
        primitive: The primitive, or its name.
        backend: "torch", "numpy" or "cupy".
        rule: Called as `rule(*arrays, **params)` with that library's arrays, which it
            must not change. It returns an array of the primitive's shape and dtype, or
            a sequence of them if the primitive has multiple results.

    Examples:
        >>> pj.register_primitive(jax.lax.cbrt_p, "numpy", lambda x, **_: np.cbrt(x))
    """
    fix = "Pass one such as `jax.lax.sin_p`, or the name in the missing rule's error."
    is_primitive = isinstance(primitive, (jex_core.Primitive, str))
    expect(is_primitive, "primitive", "a JAX primitive or its name", primitive, fix)
    expect_one_of(libraries.NAMES, "backend", backend)
    expect(callable(rule), "rule", "a function of arrays", rule)
    _rules[primitive, backend] = rule
    cache.clear_cache()


def find(op: Op) -> Callable[..., object] | None:
    """The user's rule for an equation, as a function of stored arrays."""
    lib = op.lib
    primitive = op.eqn.primitive
    params = op.eqn.params
    rule = _rules.get((primitive, lib.name)) or _rules.get((op.name, lib.name))
    if rule is None:
        return None
    ins = op.ins
    outs = op.outs
    who = f"The {lib.name} rule for {op.name}"

    def run(*arrays: Stored) -> object:
        exposed = [lib.exposed(x, a.dtype) for x, a in zip(arrays, ins, strict=True)]
        results = rule(*exposed, **params)
        if not primitive.multiple_results:
            return checked(lib, results, outs[0], who)
        if not isinstance(results, (list, tuple)) or len(results) != len(outs):
            raise TypeError(f"{who} must return a list of {len(outs)} arrays.")
        return [checked(lib, x, a, who) for x, a in zip(results, outs, strict=True)]

    return run


def checked(lib: Library, x: Any, aval: Aval, who: str) -> Stored:
    """The stored form of what a user's function returned, if it has the right type."""
    if is_key(aval.dtype):
        shape = (*aval.shape, 2)
        dtype = "uint32"
    else:
        shape = aval.shape
        dtype = aval.dtype
    actual = lib.dtype_of(x)
    if actual is None or (tuple(x.shape), actual) != (shape, dtype):
        returned = type(x).__name__ if actual is None else f"{actual}{list(x.shape)}"
        raise TypeError(
            f"{who} returned {returned}, but it must return a {lib.name} array of type "
            f"{dtype}{list(shape)}.\nReshape or cast the result."
        )
    return lib.stored(x, aval.dtype)
