"""Settings: global ones, and each thread's overrides."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Literal, TypedDict, Unpack

from .exports import public

OnRetrace = Literal["allow", "warn", "raise"]


class Options(TypedDict, total=False):
    enabled: bool
    on_retrace: OnRetrace
    post_hook: Callable[[Any, Any], object] | None
    extra_key: Hashable


@dataclasses.dataclass(frozen=True)
class Settings:
    enabled: bool = True
    on_retrace: OnRetrace = "allow"
    post_hook: Callable[[Any, Any], object] | None = None
    extra_key: Hashable = None


class _Overrides(threading.local):
    options: Options | None = None
    merged: tuple[Settings, Settings] | None = None
    """The global settings that the overrides were last applied to, and the outcome."""


_global = Settings()
_global_lock = threading.Lock()
_overrides = _Overrides()


def current() -> Settings:
    base, options = _global, _overrides.options
    if options is None:
        return base
    merged = _overrides.merged
    if merged is None or merged[0] is not base:
        merged = _overrides.merged = base, dataclasses.replace(base, **options)
    return merged[1]


def _check(options: Options) -> None:
    known = list(Options.__annotations__)
    for name in options:
        if name not in known:
            raise TypeError(
                f"Unknown option {name!r}. The options are {', '.join(known)}."
            )
    settings = Settings(**options)
    if not isinstance(settings.enabled, bool):
        raise TypeError(f"enabled must be True or False, not {settings.enabled!r}.")
    if settings.on_retrace not in ("allow", "warn", "raise"):
        raise ValueError(
            'on_retrace must be "allow", "warn" or "raise", not '
            f"{settings.on_retrace!r}."
        )
    if settings.post_hook is not None and not callable(settings.post_hook):
        raise TypeError(
            "post_hook must be a function of (layer, result) or None, not "
            f"{settings.post_hook!r}."
        )
    try:
        hash(settings.extra_key)
    except TypeError as error:
        raise TypeError(
            f"extra_key must be hashable ({error}). Pass a number, a string or a tuple "
            "of them."
        ) from None


@public
def set_config(**options: Unpack[Options]) -> None:
    """Changes settings for every thread. `config` lists the options."""
    global _global
    _check(options)
    with _global_lock:
        _global = dataclasses.replace(_global, **options)


@public
def config(**options: Unpack[Options]) -> contextlib.AbstractContextManager[None]:
    """Overrides settings on this thread, inside a `with` block. Blocks nest.

    Args:
        enabled: If False, wrappers run their bodies eagerly, so a debugger sees values.
        on_retrace: "allow", "warn" or "raise": what to do when a call must trace a
            class or function that has been traced before.
        post_hook: Called with `(layer, result)` after each call, except for calls
            inside another `Jitted` or a JAX transformation, which have no values yet.
        extra_key: Any hashable value. It joins the signature, so a new one forces a new
            trace. Use it for state that is compared by identity or not seen at all.
    """
    _check(options)
    return _overridden(options)


@contextlib.contextmanager
def _overridden(options: Options) -> Iterator[None]:
    outer = _overrides.options
    _overrides.options = {**(outer or {}), **options}
    _overrides.merged = None
    try:
        yield
    finally:
        _overrides.options, _overrides.merged = outer, None
