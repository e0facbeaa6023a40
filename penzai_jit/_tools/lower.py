"""Shows the programs behind a call."""

import collections
import weakref
from collections.abc import Sequence
from typing import Any

from .._base.aliases import Args
from .._base.exports import public
from .._base.tracebacks import hiding_frames
from .._layers.wrapper import Wrapper, driver_of
from .._signature.call import ROOT
from .._trace.lookup import trace_for
from .._trace.trace import Trace
from .._tree.flatten import Mode
from .._xla.compile import Job, compile_all, jobs_of
from .._xla.executor import XLA
from .request import Keywords, capture_request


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

    def __init__(self, layer: Wrapper, trace: Trace, jobs: Sequence[Job]) -> None:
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

    def compile(self) -> Wrapper:
        """Compiles the programs and returns the layer, whose call compiles no more."""
        compile_all(self._jobs)
        driver_of(self._layer).last_trace = weakref.ref(self._trace)
        return self._layer

    def __repr__(self) -> str:
        count = f"programs: {len(self.programs)}"
        return "\n  ".join([count, *map(repr, self.programs)])


@public
@hiding_frames
def lower(layer: Wrapper, /, args: Args, kwargs: Keywords = None) -> Lowering:
    """Traces `layer(*args, **kwargs)` and returns its programs, without running them.

    A `jax.ShapeDtypeStruct` may stand for any array, in the arguments or the layer.
    On several devices this also compiles, to learn where results are left.

    Examples:
        >>> assert pj.lower(pj.Jitted(mlp), (x,)).cost_analysis()["flops"] > 0
    """
    call = capture_request("lower", layer, args, kwargs, Mode.ABSTRACT)
    if layer._backend != "jax":
        raise TypeError(
            f"pj.lower shows XLA's programs, and {type(layer).__name__} has none.\n"
            'Pass `pj.swap_backend(layer, "jax")`.'
        )
    executor = driver_of(layer).donor if layer.donate_state else XLA
    trace = trace_for(call, ROOT, executor)
    return Lowering(layer, trace, jobs_of(executor.linked(trace), trace.inputs(call)))
