"""Settings: global ones, and each thread's overrides."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Literal, TypedDict, Unpack

from .context import is_jit_disabled
from .errors import expect
from .exports import public
from .threads import PerThread


class Options(TypedDict, total=False):
    enabled: bool
    on_retrace: Literal["allow", "warn", "raise"]
    post_hook: Callable[[Any, Any], object] | None
    extra_key: Hashable


_global = Options(enabled=True, on_retrace="allow", post_hook=None, extra_key=None)
_overrides = PerThread(Options())


def current() -> Options:
    return _global | overrides if (overrides := _overrides.value) else _global


def runs_eagerly() -> bool:
    return not current()["enabled"] or is_jit_disabled()


def _check(options: Options) -> None:
    for name in options.keys() - _global.keys():
        known = ", ".join(_global)
        raise TypeError(f"Unknown option {name!r}. The options are {known}.")
    options = _global | options
    enabled, action = options["enabled"], options["on_retrace"]
    expect(isinstance(enabled, bool), "enabled", "True or False", enabled)
    is_known = isinstance(action, str) and action in ("allow", "warn", "raise")
    expect(is_known, "on_retrace", '"allow", "warn" or "raise"', action, "", ValueError)
    if (hook := options["post_hook"]) is not None:
        expected = "a function of (layer, result) or None"
        expect(callable(hook), "post_hook", expected, hook)
    try:
        hash(options["extra_key"])
    except TypeError as error:
        fix = "Pass a number, a string or a tuple of them."
        raise TypeError(f"extra_key must be hashable ({error}). {fix}") from None


@public
def set_config(**options: Unpack[Options]) -> None:
    """Changes settings for every thread. `config` lists the options.

    Examples:
        >>> pj.set_config(on_retrace="warn")
        >>> pj.set_config(on_retrace="allow")
    """
    _check(options)
    _global.update(options)


@public
def config(**options: Unpack[Options]) -> contextlib.AbstractContextManager[None]:
    """Overrides settings on this thread, inside a `with` block. Blocks nest.

    An unknown option is a `TypeError`.

    Keyword Args:
        enabled (bool): True by default. If False, wrappers run their bodies eagerly, as
            under `jax.disable_jit()`, so a debugger sees values.
        on_retrace (str): "allow" (the default), "warn" or "raise" a `RuntimeError`
            before tracing a class or function that has been traced before.
        post_hook (Callable): Called with `(layer, result)` once a call has written its
            variables, except inside another wrapper or a JAX transformation.
        extra_key (Hashable): Joins the signature, so a new one forces a new trace. Use
            it for state that is compared by identity or not seen at all.

    Examples:
        >>> with pj.config(enabled=False):
        ...     pj.Jitted(float)(jnp.array(2))
        2.0
    """
    _check(options)
    return _overridden(options)


@contextlib.contextmanager
def _overridden(options: Options) -> Iterator[None]:
    with _overrides.holding(_overrides.value | options):
        yield
