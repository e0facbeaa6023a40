"""The programs of a call, ahead of its first run."""

import collections
import weakref
from collections.abc import Sequence
from typing import Any

from .._signature.call import ROOT, Call
from .._trace.executor import Executor
from .._trace.lookup import trace_for
from .._trace.regions import Boundary
from .._trace.trace import Trace
from .._xla.compile import Job, compile_all, jobs_of
from .._xla.executor import Xla
from .engine import Driver


class Program:
    """One distinct program of a call."""

    def __init__(self, job: Job) -> None:
        self._job = job
        _ = job.lowered  # Now, while the caller's JAX settings are in force.

    @property
    def paths(self) -> tuple[str, ...]:
        """Where it runs, once for each run. The code between regions is at ".body"."""
        return tuple(self._job.paths)

    @property
    def is_compiled(self) -> bool:
        return self._job.is_compiled

    def as_text(self) -> str:
        """Its StableHLO."""
        return self._job.lowered.as_text()

    def cost_analysis(self) -> dict[str, float]:
        """XLA's estimates for one run, such as "flops". This compiles the program."""
        return dict(self._job.compile().cost_analysis() or {})

    def memory_analysis(self) -> Any:
        """XLA's sizes of its arguments, results and temporaries. This compiles it."""
        return self._job.compile().memory_analysis()

    def __repr__(self) -> str:
        paths = self.paths
        others = f" and {len(paths) - 1} more" if len(paths) > 1 else ""
        state = "compiled" if self.is_compiled else "not compiled"
        size = self._job.executable.traits.size
        return f"{paths[0]}{others}: {size} operations, {state}"


class Lowering:
    """The programs of a call.

    Attributes:
        programs: The distinct ones, in the order of their first use.
    """

    def __init__(
        self, layer: Boundary, driver: Driver, trace: Trace, jobs: Sequence[Job]
    ) -> None:
        self._driver = driver
        self._layer, self._trace, self._jobs = layer, trace, jobs
        self.programs = tuple(map(Program, jobs))

    def as_text(self) -> str:
        """The StableHLO of all the programs."""
        return "\n".join(program.as_text() for program in self.programs)

    def cost_analysis(self) -> dict[str, float]:
        """XLA's estimates, summed over every run of every program. This compiles."""
        self.compile()
        totals: dict[str, float] = collections.defaultdict(float)
        for program in self.programs:
            for name, value in program.cost_analysis().items():
                totals[name] += value * len(program.paths)
        return dict(totals)

    def compile(self) -> Any:
        """Compiles the programs and returns the layer, whose call compiles no more."""
        compile_all(self._jobs)
        self._driver.last_trace = weakref.ref(self._trace)
        return self._layer

    def __repr__(self) -> str:
        count = f"programs: {len(self.programs)}"
        return "\n  ".join([count, *map(repr, self.programs)])


def lowering(
    layer: Boundary, driver: Driver, executor: Executor, call: Call
) -> Lowering:
    if not isinstance(executor, Xla):
        raise TypeError(
            f"pj.lower shows XLA's programs, and {type(layer).__name__} has none.\n"
            'Pass `pj.swap_backend(layer, "jax")`.'
        )
    trace = trace_for(call, ROOT, executor)
    jobs = jobs_of(executor.linked(trace), trace.inputs(call))
    return Lowering(layer, driver, trace, jobs)
