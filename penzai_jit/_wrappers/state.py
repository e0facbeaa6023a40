"""What a wrapper keeps between its calls, outside the pytree."""

import collections
import dataclasses
import threading
from typing import Any, NamedTuple

import jax

from .._call.driver import Driver
from .._xla.executor import DonatingXla

_state_lock = threading.Lock()


class CompiledCall(NamedTuple):
    """A call's executables and how often each runs. It holds none of the arrays."""

    runs: list[tuple[jax.stages.Compiled, int]]

    def cost_analysis(self) -> dict[str, float]:
        totals: dict[str, float] = collections.defaultdict(float)
        for compiled, count in self.runs:
            for name, value in dict(compiled.cost_analysis() or {}).items():
                totals[name] += value * count
        return dict(totals)


@dataclasses.dataclass
class WrapperState:
    """What a wrapper keeps from one call to the next.

    Attributes:
        driver: What takes its calls through their steps.
        donor: Its executor if it donates, which remembers its last outputs.
        derived: The wrappers that it has made for its body's methods, by their names.
        compiled: What `lower(...).compile()` has compiled.
        integers: In a V1 wrapper, which integers of the argument may be traced.
    """

    driver: Driver = dataclasses.field(default_factory=Driver)
    donor: DonatingXla | None = None
    derived: dict[str, Any] = dataclasses.field(default_factory=dict)
    compiled: CompiledCall | None = None
    integers: Any = None  # Importing its class would import Penzai's V1.


class HasState:
    """Keeps a wrapper's state in a slot, outside its `__dict__`.

    The state holds caches and a lock, so `vars`, pickles, copies and tree operations
    must never see it.
    """

    __slots__ = ("_state",)
    _state: WrapperState


def state_of(wrapper: HasState) -> WrapperState:
    """Returns the wrapper's state, which is created on first use.

    `__init__` could not create it, since unflattening and unpickling skip `__init__`.
    """
    try:
        return wrapper._state
    except AttributeError:
        with _state_lock:
            if not hasattr(wrapper, "_state"):
                object.__setattr__(wrapper, "_state", WrapperState())
        return wrapper._state
