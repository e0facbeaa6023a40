"""Keeps a model's cached form between generations, so that the next starts at once.

Making that form walks and rebuilds every block, and a new wrapper has to record them
all. Together that takes as long as several tokens do.
"""

from collections.abc import Hashable
from typing import NamedTuple

from ..._base.caches import ByIdentity
from ..._base.sequences import are_identical
from ..._signature.call import Call
from ..._wrappers.wrapper import BackendWrapper
from .cache import CachedModel


class Runner(NamedTuple):
    """A model with a cache, and the wrapper that calls it."""

    model: CachedModel
    feed: BackendWrapper


class Likeness(NamedTuple):
    """All that a runner was made from. It does not hold the transformer itself."""

    key: Hashable
    parts: list[object]

    @staticmethod
    def of(call: Call, options: Hashable) -> "Likeness | None":
        """A captured transformer's likeness, or None if its runner must not be kept.

        The user's code or data may lead back to the transformer, and so keep it alive.
        """
        snapshot = call.body_snapshot
        if snapshot.runs_user_code or snapshot.has_data or snapshot.has_opaque_state:
            return None
        body = call.body
        parts = [*body.objects[:-1], *body.variables, *body.statics]
        return Likeness((body.key, snapshot.key, options), parts)

    def matches(self, other: "Likeness") -> bool:
        return self.key == other.key and are_identical(self.parts, other.parts)


class _Idle(NamedTuple):
    likeness: Likeness
    runner: Runner


_idle = ByIdentity[_Idle]()
"""The runner that each live transformer used last, unless a generation has it now."""


def take(transformer: object, likeness: Likeness) -> Runner | None:
    """The transformer's last runner, if nothing has changed since that was made."""
    idle = _idle.take(transformer)
    return idle.runner if idle and idle.likeness.matches(likeness) else None


def keep(transformer: object, likeness: Likeness, runner: Runner) -> None:
    """Keeps a runner, without its keys and values, while its transformer lives."""
    runner.model.release()
    _idle.put(transformer, _Idle(likeness, runner))
