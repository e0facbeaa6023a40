"""Compiled programs, shared by what they compute."""

import collections
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from .._base.events import PROGRAM_PREFIX
from .._graph import scalars
from .._graph.fingerprint import Fingerprint
from .._graph.graph import Graph
from .._graph.passes.matrices import with_plain_matrices

MAX_RECENT = 128


def jit(name: str, function: Callable[..., Any], donated: int = 0) -> Any:
    function.__name__ = function.__qualname__ = PROGRAM_PREFIX + name
    return jax.jit(function, donate_argnums=tuple(range(donated)))


class Executable:
    """A graph under `jax.jit`, which compiles it once per placement of its inputs.

    Attributes:
        function: Takes the inputs in the order `order`, then the packed constants.
        compiled: What was compiled ahead of a run, by context and placement.
    """

    def __init__(
        self,
        graph: Graph,
        mark: Fingerprint,
        donated: Sequence[int],
        lifted: scalars.Lifted,
    ) -> None:
        count = len(graph.invars)
        self.order = [*donated, *(i for i in range(count) if i not in donated)]
        self.fingerprint = mark
        self.lifted = lifted
        self.out_avals = [var.aval for var in graph.outvars]
        self.compiled: dict[Hashable, Any] = {}
        graph = graph._replace(invars=[graph.invars[i] for i in self.order])

        def program(*args: Any) -> list[Any]:
            plain = with_plain_matrices(graph)
            if lifted == "none":
                return plain.evaluate(*args)
            constants = scalars.unpack(mark.constants, lifted, args[count:])
            return scalars.evaluate(plain, args[:count], iter(constants))

        self.function = jit("program", program, len(donated))


# Traces keep their executables alive. The recent ones outlive them, so that a cell that
# is run again, with new functions and classes, finds its programs.
_shared: "weakref.WeakValueDictionary[Hashable, Executable]" = (
    weakref.WeakValueDictionary()
)
_recent: collections.OrderedDict[Executable, None] = collections.OrderedDict()
_lock = threading.Lock()


def executable_for(
    graph: Graph, mark: Fingerprint, donated: tuple[int, ...]
) -> tuple[Executable, list[np.ndarray]]:
    """The executable of a graph, and the packed constants that it must be given.

    The first graph of a shape keeps its scalars as constants, which XLA can fold. Later
    ones with other floats share an executable that takes floats as inputs, and those
    with other integers share one that takes every scalar.
    """
    with _lock:
        first = _shared.get((mark.shape, donated, "none", None))
        lifted: scalars.Lifted = "none"
        integers = None
        if first is not None and first.fingerprint.constants != mark.constants:
            integers = tuple(scalars.integers(mark.constants))
            lifted = "floats"
            if integers != tuple(scalars.integers(first.fingerprint.constants)):
                lifted, integers = "all", None
        key = (mark.shape, donated, lifted, integers)
        found = _shared.get(key)
        if found is None:
            found = _shared[key] = Executable(graph, mark, donated, lifted)
        for used in filter(None, (first, found)):
            _recent[used] = None
            _recent.move_to_end(used)
        while len(_recent) > MAX_RECENT:
            _recent.popitem(last=False)
    return found, scalars.pack(mark.constants, lifted)


def count() -> int:
    with _lock:
        return len(_shared)


def clear() -> None:
    with _lock:
        _shared.clear()
        _recent.clear()
