"""What `pj.lower` returns: a call's XLA programs, to inspect or compile in advance."""

import collections
import copy
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from .._call.driver import driver_of
from .._signature.call import ROOT, Call
from .._trace.executor import Executor
from .._trace.lookup import trace_for
from .._trace.regions import Boundary
from .._trace.trace import Trace
from .._xla.compile import Job, compile_all, jobs_of
from .._xla.executor import Xla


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
        return f"{paths[0]}{others}: {size} operations, {state}"


class _Compiled(NamedTuple):
    """A call's executables and how often each runs. It holds none of the arrays."""

    runs: list[tuple[jax.stages.Compiled, int]]

    def cost_analysis(self) -> dict[str, float]:
        totals: dict[str, float] = collections.defaultdict(float)
        for compiled, count in self.runs:
            for name, value in dict(compiled.cost_analysis() or {}).items():
                totals[name] += value * count
        return dict(totals)


class Lowering:
    """All the XLA programs that one call of a wrapper would run.

    Attributes:
        programs: Each distinct `Program`, in order of first use.
    """

    def __init__(self, layer: Boundary, trace: Trace, jobs: Sequence[Job]) -> None:
        self._layer, self._trace, self._jobs = layer, trace, jobs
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
        layer, compiled = self._layer, _Compiled(runs)
        # Without this, treescope would still show the wrapper as "not called yet".
        driver_of(layer).last_trace = weakref.ref(self._trace)
        if driver_of(layer).compiled not in (None, compiled):
            layer = copy.copy(layer)
            driver_of(layer).last_trace = weakref.ref(self._trace)
        driver_of(layer).compiled = compiled
        return layer

    def __repr__(self) -> str:
        count = f"programs: {len(self.programs)}"
        return "\n  ".join([count, *map(repr, self.programs)])


def lowering(layer: Boundary, executor: Executor, call: Call) -> Lowering:
    """Traces and lowers a call of the wrapper `layer`, without running it."""
    if not isinstance(executor, Xla):
        raise TypeError(
            f"pj.lower shows XLA's programs, and {type(layer).__name__} has none.\n"
            'Pass `pj.swap_backend(layer, "jax")`.'
        )
    trace = trace_for(call, ROOT, executor)
    jobs = jobs_of(executor.linked(trace), trace.inputs(call))
    return Lowering(layer, trace, jobs)
