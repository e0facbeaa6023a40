"""Compiles a linked trace ahead of its first run, several programs at a time."""

import dataclasses
import functools
import os
import threading
from collections.abc import Hashable, Sequence

import jax
from jax.sharding import Sharding

from .._base import events
from .._base.aliases import Arrays, Aval
from .._base.context import current_context
from .._base.progress import Progress, progress
from .._signature.call import ROOT
from .executable import Executable
from .link import Linked
from .meshes import with_copies

_PLACING = frozenset({"device_put", "sharding_constraint", "shard_map", "reshard"})
"""The primitives that may put a result on other devices than its operands."""
_MAX_THREADS = 8

# Held while compiling, so that threads that miss together compile once.
_lock = threading.RLock()


@dataclasses.dataclass
class Job:
    """One executable to compile, for one placement of its inputs.

    Attributes:
        executable: The program.
        key: JAX's settings and the placement, which key `executable.compiled`.
        operands: Its arguments: the call's own arrays, and the types of the others.
        paths: The path of each piece that runs it.
        namer: Names those places, on whichever thread compiles it.
    """

    executable: Executable
    key: Hashable
    operands: Sequence[object]
    paths: list[str]
    namer: events.Namer

    @property
    def is_compiled(self) -> bool:
        return self.key in self.executable.compiled

    @functools.cached_property
    def lowered(self) -> jax.stages.Lowered:
        return self.executable.function.lower(*self.operands)

    def compile(self) -> jax.stages.Compiled:
        """Compiles the program. When it runs, `jax.jit` finds it in its own cache."""
        reason = f"a new program of {self.executable.traits.size} operations"
        if self.executable.lifted != "none":
            reason = "a constant changed, so constants are now inputs of this program"
        if len(self.paths) > 1:
            reason += f", used in {len(self.paths)} places"
        with events.namer.holding(self.namer), events.compiling(self.paths[0], reason):
            compiled = self.lowered.compile()
        self.executable.compiled[self.key] = compiled
        return compiled


def _placement(value: object) -> Sharding | None:
    """The sharding that a value is committed to, or None if it may go anywhere."""
    if isinstance(value, jax.Array):
        return value.sharding if value.committed else None
    return value.sharding if isinstance(value, jax.ShapeDtypeStruct) else None


def _is_on_a_mesh(sharding: Sharding) -> bool:
    return isinstance(sharding, jax.NamedSharding) or len(sharding.device_set) > 1


def jobs_of(linked: Linked, inputs: Arrays) -> list[Job]:
    """The distinct programs of a call, in order of first use.

    On several devices XLA decides where results go, so there a program is compiled at
    once to learn the next one's inputs.
    """
    context = current_context()
    has_mesh = not jax.sharding.get_abstract_mesh().empty
    placements = list(map(_placement, inputs))  # For each register so far.
    avals: list[Aval] = []  # For each register after the inputs.
    jobs: dict[Hashable, Job] = {}

    def operand(register: int) -> object:
        if register < len(inputs):
            return inputs[register]
        aval = avals[register - len(inputs)]
        sharding = placements[register]
        return jax.ShapeDtypeStruct(
            aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type
        )

    for launch in linked.launches:
        executable = launch.executable
        placed = tuple([placements[register] for register in launch.inputs])
        key = (context, placed)
        job = jobs.get((executable, key))
        if job is None:
            operands: Sequence[object] = [*map(operand, launch.inputs), *launch.scalars]
            if launch.replicated:
                operands = with_copies(operands, launch.replicated)
            job = Job(executable, key, operands, paths=[], namer=events.namer.value)
            jobs[executable, key] = job
        job.paths.append(ROOT + launch.path)

        committed = set(filter(None, placed))
        is_placed_by_xla = (
            has_mesh
            or not _PLACING.isdisjoint(executable.traits.primitives)
            or any(map(_is_on_a_mesh, committed))
        )
        # JAX cannot report the output shardings of a program that takes a reference.
        if is_placed_by_xla and not any(isinstance(x, jax.Ref) for x in job.operands):
            compile_all([job])
            placements += executable.compiled[key].output_shardings
        else:
            placements += [next(iter(committed), None)] * len(executable.out_avals)
        avals += executable.out_avals
    return list(jobs.values())


def prepare(linked: Linked, inputs: Arrays) -> None:
    """Compiles all the programs that a run on these inputs needs."""
    compile_all(jobs_of(linked, inputs))
    linked.is_compiled = True


def compile_all(jobs: Sequence[Job]) -> None:
    """Compiles the jobs that have not been compiled, the largest first."""
    with _lock:
        todo = [job for job in jobs if not job.is_compiled]
        todo.sort(key=lambda job: -job.executable.traits.size)
        if not todo:
            return
        with progress("Compiling", len(todo), "program") as bar:
            if len(todo) == 1:
                todo[0].compile()
            else:
                _compile_concurrently(todo, bar)


def _compile_concurrently(jobs: Sequence[Job], bar: Progress) -> None:
    from concurrent.futures import ThreadPoolExecutor, as_completed  # A slow import.

    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS), "penzai_jit")
    try:
        futures = []
        for job in jobs:
            # Lowering reads this thread's JAX settings. Compiling releases the GIL.
            _ = job.lowered
            futures.append(pool.submit(job.compile))
        for future in as_completed(futures):
            future.result()
            bar.done += 1
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
