"""Keeps what a layer's traces at many lengths have shown, in the cache of traces."""

from collections.abc import Callable
from typing import TypeVar, cast

from penzai import pz

from ..._base.context import is_transformed
from ..._base.fields import static_field
from ..._signature.call import Call, capture
from ..._trace import cache, hooks
from ..._trace.lookup import trace_for
from ..._trace.trace import Trace

T = TypeVar("T")

_PYTHON_STATE = """\
The layer at {path} {why}. We must trace it at several lengths, which would do that \
more often than a plain call does.
Keep its state in a `pz.StateVariable` and draw with a JAX key, or call the model on \
each whole text alone."""


@pz.pytree_dataclass
class _Survey(pz.Struct):
    """A body that calls `function` on a layer, so that its signature has the layer."""

    layer: object
    function: Callable[..., object] = static_field()

    def __call__(self, *args: object) -> object:
        return self.function(self.layer, *args)


def surveyed(function: Callable[..., T], layer: object, *args: object, path: str) -> T:
    """Returns `function(layer, *args)`, for a function that traces the layer.

    The function is itself traced, as a wrapper's body is. So it runs again only if
    something that the layer reads has changed, at whichever length it read that. Layers
    that differ only in their weights and labels, as the adapters of a model's blocks
    do, share the work. Outside any trace, the function may return only static values.
    """
    with hooks.paused():
        body = _Survey(layer, function)
        call = capture(body, regions=None, args=args, kwargs={}, path=path)
        trace = cache.find_for_any_labels(call)
        if trace is None:
            trace = _new_trace(call, path)
            cache.add_for_any_labels(call, trace)
        else:
            trace.report_use(call)
        if trace.why_not_kept:
            raise TypeError(_PYTHON_STATE.format(path=path, why=trace.why_not_kept))
        outputs = trace.graph.evaluate(*trace.inputs(call)) if is_transformed() else []
        return cast(T, trace.results.deliver(call, outputs))


def _new_trace(call: Call, path: str) -> Trace:
    try:
        return trace_for(call, path, is_tool=True)
    except Exception as error:
        notes = getattr(error, "__notes__", [])  # They give paths through `_Survey`.
        notes[:] = [note.replace(f"{path}.layer", path) for note in notes]
        raise
