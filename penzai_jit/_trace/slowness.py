"""Says when calls will stay slow: they keep being traced, or hash a large array."""

from .._base import settings
from .._base.context import is_transformed
from .._base.tracebacks import warn, warn_once
from .._signature.call import Call
from .executor import Executor
from .history import Cause
from .trace import Trace

_WARN_AFTER_CHANGES = 5
_MAX_HASHED_BYTES = 8 << 20

_RETRACE = """\
This call must be traced again, and on_retrace is {!r}: {}
Keep that the same from call to call, or make such a call once before the guarded \
block."""
_NOT_KEPT = """\
The layer at {} {}. It has done so for 2 traces in a row, so every call is traced \
again, and may be compiled again. The answers are right, but slow.
Keep state in a variable, draw random numbers from a JAX key or a `pz.RandomStream`, \
and record values with `pj.Peek(seen.append)`. Read files and the clock outside \
the layer, and pass it their values as arrays. If the state is only a library's own \
bookkeeping, put `jax.jit` around the function that calls that library."""
_LARGE = """\
The layer at {} reads {}, which holds {} MB of data outside JAX. That is hashed on \
every call, in case it has changed in place.
Make it a JAX array with `jnp.asarray` or `pj.convert(tensor, "jax")`, or give the \
layer only the part that it needs."""
_NEW_LENGTH = """\
{} has been new for {} traces in a row, and each length is a compile. Pad it to a \
few lengths: `pj.Bucketed(model, {!r})`."""
_NEW_STATIC = """\
{} has changed for {} traces in a row ({}). It is static, so each new value costs a \
trace and perhaps a compile. If it is data, make it an array (`jnp.asarray(value)`) \
in a pytree field, a variable or an argument. If it is a function, define it once, \
outside the loop."""


def check_retrace(cause: Cause, executor: Executor | None) -> None:
    """Applies the `on_retrace` setting to a call that is about to be traced."""
    if executor and executor.shares_lengths:
        if {change.about for change in cause.changes} == {"length"}:
            return
    action = settings.current()["on_retrace"]
    if action == "raise" and not cause.is_first:
        raise RuntimeError(_RETRACE.format(action, cause))
    if action == "warn" and not cause.is_first:
        warn(_RETRACE.format(action, cause))


def warn_if_slow(
    call: Call, path: str, cause: Cause, trace: Trace, executor: Executor | None
) -> None:
    """Warns after a new trace, if there is a sign that later calls will be slow too."""
    if trace.why_not_kept:
        # One such trace is usual, as when a body fills a cache on its first run.
        if trace.record and trace.record.unkept_in_a_row == 2:
            warn(_NOT_KEPT.format(path, trace.why_not_kept))
        return
    for origin, size in call.hashed_bytes().items():
        if size > _MAX_HASHED_BYTES:
            where = call.describe(origin, path)
            warn_once(_LARGE.format(path, where, size // 10**6), topic=where)
    streak = cause.streak
    topics = {change.about for change in cause.changes}
    if streak.length != _WARN_AFTER_CHANGES:
        return
    if topics == {"length"}:
        _, _, axis = streak.path.rpartition(" axis ")
        warn(_NEW_LENGTH.format(streak.path, streak.length, axis))
        return
    # Sweeping a float is supported, as long as it causes no more compiles.
    is_compiled = is_transformed() or (executor and executor.has_programs(trace))
    if not (topics == {"float"} and is_compiled):
        warn(_NEW_STATIC.format(streak.path, streak.length, cause.changes[0]))
