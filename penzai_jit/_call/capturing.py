"""Captures one wrapper's calls, and reuses what the last capture found."""

import weakref

from .._base.aliases import Args, Kwargs
from .._base.context import is_debugging
from .._signature.body import Body
from .._signature.call import Call, capture
from .._trace.regions import FINDING_NANS, Boundary
from .._trace.trace import Trace
from .._tree.flatten import Mode
from .._tree.patterns import Pattern

# Smaller arguments are flattened sooner than they are matched to a pattern.
_FEW_OBJECTS = 16


class Capturer:
    """Keeps a wrapper's flattened body, and the form of the arguments that repeat.

    Attributes:
        body: The captured body, once it is worth keeping.
        argument_patterns: The form of the arguments that a loop keeps passing.
        last_trace: The trace of the last call, which treescope reports on.
    """

    def __init__(self) -> None:
        self.body: Body | None = None
        self.argument_patterns: list[Pattern] | None = None
        self.last_trace: weakref.ref[Trace] | None = None
        # Keeping the body takes longer than flattening it, and an edited model is
        # often called only once. So it is kept from the second call on.
        self._was_called = False

    def kept_body(self, wrapper: Boundary) -> Body | None:
        """The wrapper's body as it was last captured. It may have changed since."""
        body = self.body
        return body if body and body.tree is wrapper.body else None

    def capture(
        self,
        wrapper: Boundary,
        args: Args,
        kwargs: Kwargs,
        *,
        path: str,
        mode: Mode,
    ) -> Call:
        if is_debugging():
            return capture(
                wrapper.body,
                FINDING_NANS,
                args,
                kwargs,
                path=path,
                mode=mode,
                effect_mode=wrapper.effects,
            )
        known_body = self.kept_body(wrapper)
        call = capture(
            wrapper.body,
            wrapper.regions,
            args,
            kwargs,
            path=path,
            mode=mode,
            effect_mode=wrapper.effects,
            known_body=known_body,
            keeps_body=self._was_called,
            argument_patterns=self.argument_patterns,
        )
        self._was_called = True
        if call.body is not known_body:
            self.body = None if call.body.is_transient else call.body
        return call

    def observe(self, call: Call, trace: Trace) -> None:
        """Notes a call that ran. If its trace repeats, so may its arguments' form."""
        if not (self.last_trace and self.last_trace() is trace):
            self.last_trace = weakref.ref(trace)
            self.argument_patterns = None
        elif not self.argument_patterns and len(call.flat.objects) > _FEW_OBJECTS:
            self.argument_patterns = list(map(Pattern, call.arguments.specs))
