"""What `pj.lower` returns: a call's XLA programs, to inspect or compile in advance."""

import copy
import weakref
from collections.abc import Sequence
from typing import Any, cast

from .._base import events
from .._call.steps import PreparedCall
from .._trace.history import namer_of
from .._trace.trace import Trace
from .._xla.compile import Job, compile_all, jobs_of
from .._xla.executor import Xla
from .state import CompiledCall, HasState, state_of


class Program:
    """One XLA program of a call. Equal regions share one, so it may run many times."""

    def __init__(self, job: Job) -> None:
        self._job = job
        # Lowering reads JAX's settings, so do it now, while the caller's are in force.
        _ = job.lowered

    @property
    def paths(self) -> tuple[str, ...]:
        """The path of the layer that it computes, once for each time that it runs.

        The code between the body's regions has the path ".body".
        """
        return tuple(self._job.paths)

    @property
    def is_compiled(self) -> bool:
        return self._job.is_compiled

    def as_text(self) -> str:
        """Returns the program's StableHLO."""
        return self._job.lowered.as_text()

    def cost_analysis(self) -> dict[str, float]:
        """Compiles the program and returns XLA's estimates for one run, as a dict.

        The keys are XLA's, such as "flops".
        """
        return dict(self._job.compile().cost_analysis() or {})

    def memory_analysis(self) -> Any:
        """Compiles the program and returns XLA's account of its memory.

        That gives the sizes of its arguments, results and temporaries.
        """
        return self._job.compile().memory_analysis()

    def __repr__(self) -> str:
        paths = self.paths
        others = f" and {len(paths) - 1} more" if len(paths) > 1 else ""
        state = "compiled" if self.is_compiled else "not compiled"
        size = self._job.executable.traits.size
        place = self._job.namer(paths[0]) or paths[0]
        return f"{place}{others}: {size} operations, {state}"


class Lowering:
    """All the XLA programs that one call of a wrapper would run.

    Attributes:
        programs: Each distinct `Program`, in order of first use.
    """

    def __init__(
        self, wrapper: HasState, *, inner: HasState, trace: Trace, jobs: Sequence[Job]
    ) -> None:
        self._wrapper = wrapper
        self._inner = inner  # The one in it that traces, which may be itself.
        self._trace = trace
        self._jobs = jobs
        self.programs = tuple(map(Program, jobs))

    def as_text(self) -> str:
        """Returns the StableHLO of all the programs."""
        return "\n".join(program.as_text() for program in self.programs)

    def cost_analysis(self) -> dict[str, float]:
        """Compiles the programs and returns XLA's estimates, summed over every run."""
        return self.compile().cost_analysis()

    def compile(self) -> Any:
        """Compiles the programs, so that the call will not, and returns the wrapper.

        That then has this call's `cost_analysis`. If it has another call's already, the
        result is an equal copy of it.
        """
        compile_all(self._jobs)
        runs = [(x.executable.compiled[x.key], len(x.paths)) for x in self._jobs]
        compiled = CompiledCall(runs)
        wrapper = self._wrapper
        if state_of(wrapper).compiled not in (None, compiled):
            wrapper = copy.copy(wrapper)
        state_of(wrapper).compiled = compiled
        # Without this, treescope would still show them as "not called yet".
        for layer in self._inner, wrapper:
            state_of(layer).driver.capturer.last_trace = weakref.ref(self._trace)
        return wrapper

    def __repr__(self) -> str:
        count = f"programs: {len(self.programs)}"
        return "\n  ".join([count, *map(repr, self.programs)])


def lowering(wrapper: HasState, prepared: PreparedCall) -> Lowering:
    """Traces and lowers a call of a wrapper, without running it."""
    captured = prepared.capture()
    inner = cast(HasState, prepared.wrapper)
    if not prepared.executor.uses_xla:
        raise TypeError(
            f"pj.lower shows XLA's programs, and {type(inner).__name__} has none.\n"
            'Pass `pj.swap_backend(layer, "jax")`.'
        )
    traced = captured.trace()
    on_xla = traced.on_backend()
    linked = cast(Xla, on_xla.executor).linked(on_xla.trace)
    with events.namer.holding(namer_of(traced.call, traced.path)):
        jobs = jobs_of(linked, on_xla.inputs)
    return Lowering(wrapper, inner=inner, trace=traced.trace, jobs=jobs)
