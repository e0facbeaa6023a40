"""Keeps track of what the user's `custom_jvp` and `custom_vjp` rules read.

Eager JAX runs a rule as its function is called. A trace only stores the rule, and JAX
runs it later, on whatever its globals and closures hold by then, and caches the result.
Those closures also belong to the layer that was traced, which may be another than the
one being called. So a trace's signature is not enough to say that its rules are right.
"""

import types
from collections.abc import Sequence

from .._base.context import renew_context
from .._signature import diff
from .._signature.snapshot import Snapshot, reachable_code
from .._signature.traced_code import TracedCode

MOVED_ON = """\
The layer at {path} has a derivative rule that reads something which the same call \
then changes ({change}). Rules run after the trace, so this one would see the last \
value and give another gradient than the unwrapped layer.
Make the rule in a function of its own, which takes that value as an argument."""


class RuleInputs:
    """A snapshot of all that some rules, and the functions that they call, can read."""

    def __init__(
        self, rules: Sequence[types.FunctionType], packages: frozenset[str]
    ) -> None:
        self.traced = TracedCode(reachable_code(rules, packages), packages).interned()
        self._rules = rules
        # Whether JAX may have cached a derivative that was made for other inputs.
        self._has_misled = False
        self._snapshot = Snapshot(rules, (), {}, self.traced)

    def change(self) -> str | None:
        """Words for what has changed since the snapshot, or None if nothing has."""
        old = self._snapshot
        if old.guard.is_intact():
            return None
        new = Snapshot(self._rules, (), {}, self.traced)
        if new.key is old.key:
            self._snapshot = new
            return None
        return str(next(diff.static_changes(old.key, new.key, None), "its closure"))

    def before_rules_run(self) -> None:
        """Keeps a derivative for other inputs from being cached under this trace.

        This happens if a global changes between `jax.vjp` and its pullback. A new
        context makes the rules run again now, and later calls trace again.
        """
        if self._has_misled or self.change():
            self._has_misled = True
            renew_context()
