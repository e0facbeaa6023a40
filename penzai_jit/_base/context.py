"""JAX's own part of a call: its settings, named axes and transformations."""

import itertools

import jax
from jax.extend import core as jex_core
from jax.extend import linear_util

_MAX_CONTEXTS = 4096
_serials = itertools.count(1)

DEBUG_INFO = jex_core.DebugInfo("penzai_jit", "a traced layer", None, None)


class Context:
    """Stands for one combination of the settings that JAX keys its traces by."""

    def __init__(self) -> None:
        self.settings: dict[str, object] = {}

    def note_settings(self) -> None:
        """Records all settings, traced or not, to say later what has changed."""
        self.settings = dict(jax.config.values)


@linear_util.cache
def _context(_: object) -> Context:
    # This decorator is the public route to JAX's trace context: it memoises on it, so
    # we follow whichever settings each JAX release decides to include.
    if next(_serials) % _MAX_CONTEXTS == 0:
        _context.cache_clear()
    return Context()


_PROBE = linear_util.wrap_init(lambda: None, debug_info=DEBUG_INFO)

with jax.core.eval_context():
    _EAGER = jex_core.get_opaque_trace_state()


def current_context() -> Context:
    """Returns one object for as long as a trace made now would stay valid."""
    return _context(_PROBE)


def renew_context() -> None:
    """Outdates every trace, and every derivative that was cached with one."""
    _context.cache_clear()


def is_jit_disabled() -> bool:
    return jax.config.jax_disable_jit  # type: ignore[attr-defined]


def is_debugging() -> bool:
    """Whether JAX is set to raise an error at a NaN or an infinity."""
    return jax.config.jax_debug_nans or jax.config.jax_debug_infs  # type: ignore[attr-defined]


def is_x64_enabled() -> bool:
    return jax.config.jax_enable_x64  # type: ignore[attr-defined]


def is_transformed() -> bool:
    """Whether this thread is under `jit`, `grad`, `vmap` or the like."""
    return jex_core.get_opaque_trace_state() != _EAGER
