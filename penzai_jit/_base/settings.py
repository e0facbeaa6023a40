"""Settings: global ones, and each thread's overrides."""

import contextlib
import numbers
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Literal, TypedDict, Unpack

from . import kept
from .context import is_jit_disabled
from .errors import expect
from .exports import public
from .threads import PerThread


class Options(TypedDict, total=False):
    """Some or all of the settings, which the docstring of `config` describes."""

    enabled: bool
    on_retrace: Literal["allow", "warn", "raise"]
    post_hook: Callable[[Any, Any], object] | None
    extra_key: Hashable
    reuse_bytes: int


_global = Options(
    enabled=True,
    on_retrace="allow",
    post_hook=None,
    extra_key=None,
    reuse_bytes=1 << 30,
)
_overrides = PerThread(Options())


def current() -> Options:
    """All the settings, as this thread sees them."""
    overrides = _overrides.value
    return _global | overrides if overrides else _global


def runs_eagerly() -> bool:
    return not current()["enabled"] or is_jit_disabled()


def _check(options: Options) -> None:
    for name in options.keys() - _global.keys():
        known = ", ".join(_global)
        raise TypeError(f"Unknown option {name!r}. The options are {known}.")
    options = _global | options

    enabled = options["enabled"]
    expect(isinstance(enabled, bool), "enabled", "True or False", enabled)

    action = options["on_retrace"]
    is_known = isinstance(action, str) and action in ("allow", "warn", "raise")
    expected = '"allow", "warn" or "raise"'
    expect(is_known, "on_retrace", expected, action, error=ValueError)

    hook = options["post_hook"]
    expected = "a function of (layer, result) or None"
    expect(hook is None or callable(hook), "post_hook", expected, hook)

    limit = options["reuse_bytes"]
    is_size = isinstance(limit, numbers.Real) and not isinstance(limit, bool)
    expect(is_size, "reuse_bytes", "a number of bytes", limit)
    expect(limit >= 0, "reuse_bytes", "at least 0", limit, error=ValueError)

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
    _apply_limit(options)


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
            it for state that is compared by identity or not seen at all. With one, a
            body that reads a file or the clock keeps its trace.
        reuse_bytes (int): The most that wrappers with `reuse=True` keep between them,
            1 GiB by default. A lower bound drops the excess at once.

    Examples:
        >>> with pj.config(enabled=False):
        ...     pj.Jitted(float)(jnp.array(2))
        2.0
    """
    _check(options)
    return _overridden(options)


@contextlib.contextmanager
def _overridden(options: Options) -> Iterator[None]:
    try:
        with _overrides.holding(_overrides.value | options):
            _apply_limit(options)
            yield
    finally:
        _apply_limit(options)


def _apply_limit(changed: Options) -> None:
    if "reuse_bytes" in changed:
        kept.shared.trim(current()["reuse_bytes"])
