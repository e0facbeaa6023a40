"""Foreign code as a host call, with its loops and its backward pass."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from .._base.aliases import Arrays, Aval, Avals, Effects, Ints, Mask, Sparse
from .._base.sequences import chosen, present, spread
from .._graph.graph import is_inexact
from .._graph.transforms.masks import BatchAxes, Batched, BatchInfo
from .._interop import libraries
from .._interop.host import HostCall
from .._interop.libraries.base import Function, Library, Stored, StoredArrays
from .._trace.guesses import are_close
from .._xla import tickets
from .code import Guess, blamed_on

Cotangents = Sequence[Stored | None]
"""A cotangent for each result. That of an integer or of new state is None."""
Pullback = Callable[[Cotangents], StoredArrays]

_TWICE = "cannot be differentiated twice: its backward pass is opaque."
_NOT_REPEATABLE = """\
The code gave another result when `jax.checkpoint` ran it again, so its gradient would \
be that of another run.
Call this layer outside the checkpoint. Or keep its state in buffers, and draw its \
random numbers with torch's default generator and a `key`."""


class TaskRun(NamedTuple):
    """A task's results, and their pullback."""

    results: StoredArrays
    pullback: Pullback


class Task(abc.ABC):
    """Foreign code over flat, stored arrays, which it must leave as they are."""

    @abc.abstractmethod
    def run(
        self, lib: Library, arrays: StoredArrays, avals: Avals, active: Mask
    ) -> TaskRun:
        """Results of the types `avals`, and their pullback to the `active` arrays."""


def with_shape(aval: Aval | jax.Array | Stored, shape: Ints) -> Aval:
    return Aval(tuple(shape), aval.dtype)


@dataclasses.dataclass(frozen=True)
class Loop(Task):
    """A task for each index along the first axis of the `looped` arrays."""

    task: Task
    looped: Mask
    size: int

    def run(
        self, lib: Library, arrays: StoredArrays, avals: Avals, active: Mask
    ) -> TaskRun:
        element_avals = [with_shape(aval, aval.shape[1:]) for aval in avals]
        runs = []
        for i in range(self.size):
            pairs = zip(arrays, self.looped, strict=True)
            elements = [x[i, ...] if is_looped else x for x, is_looped in pairs]
            runs.append(self.task.run(lib, elements, element_avals, active))
        types = [(tuple(x.shape), x.dtype) for x in chosen(active, arrays)]
        pullbacks = [run.pullback for run in runs]

        def pullback(cotangents: Cotangents) -> StoredArrays:
            totals = [lib.zeros(shape, dtype) for shape, dtype in types]
            looped = chosen(active, self.looped)
            for i, pull in enumerate(pullbacks):
                gradients = pull([None if x is None else x[i, ...] for x in cotangents])
                for total, x, is_looped in zip(totals, gradients, looped, strict=True):
                    total[i if is_looped else ...] += x
            return totals

        if not runs:
            empty = [lib.zeros(aval.shape, lib.dtype(aval.dtype)) for aval in avals]
            return TaskRun(empty, pullback)
        columns = zip(*(run.results for run in runs), strict=True)
        return TaskRun([lib.xp.stack(column) for column in columns], pullback)


@dataclasses.dataclass(frozen=True)
class _Keep(Task):
    """Runs a task, and adds a ticket to its pullback as the last result."""

    task: Task
    active: Mask

    def run(self, lib: Library, arrays: StoredArrays, avals: Avals, _: Mask) -> TaskRun:
        results, pullback = self.task.run(lib, arrays, avals[:-1], self.active)
        ticket = lib.from_numpy(tickets.issue(pullback))
        return TaskRun([*results, ticket], no_pullback)


@dataclasses.dataclass(frozen=True)
class _Pull(Task):
    """From a ticket and the `differentiable` results' cotangents to the gradients."""

    differentiable: Mask

    def run(self, lib: Library, arrays: StoredArrays, avals: Avals, _: Mask) -> TaskRun:
        cotangents = spread(self.differentiable, arrays[1:])
        return TaskRun(tickets.redeem(arrays[0])(cotangents), no_pullback)


@dataclasses.dataclass(frozen=True)
class _Repeat(Task):
    """Runs a task for its ticket. The last arrays are results of an earlier run."""

    task: Task
    avals: Avals
    compared: Mask

    def run(self, lib: Library, arrays: StoredArrays, avals: Avals, _: Mask) -> TaskRun:
        count = len(arrays) - sum(self.compared)
        inactive = [False] * count
        run = self.task.run(lib, arrays[:count], self.avals, inactive)
        *results, ticket = run.results
        news = chosen(self.compared, results)
        types = chosen(self.compared, self.avals[:-1])
        for new, old, aval in zip(news, arrays[count:], types, strict=True):
            tolerance = 1e-4 if aval.dtype.itemsize > 2 else 2e-2
            new = _comparable(lib, new, aval)
            old = _comparable(lib, old, aval)
            if not are_close(new, old, tolerance):
                raise RuntimeError(_NOT_REPEATABLE)
        return TaskRun([ticket], no_pullback)


def _comparable(lib: Library, x: Stored, aval: Aval) -> np.ndarray:
    """A stored array in NumPy, with floats of at least 32 bits."""
    array = lib.to_numpy(x, aval.dtype)
    if is_inexact(aval):
        return array.astype(jnp.promote_types(array.dtype, np.float32))
    return array


def no_pullback(_: Cotangents) -> NoReturn:
    raise NotImplementedError


def _without_keep(task: Task) -> Task | None:
    if isinstance(task, Loop):
        if inner := _without_keep(task.task):
            return dataclasses.replace(task, task=inner)
    return task.task if isinstance(task, _Keep) else None


@dataclasses.dataclass(frozen=True, repr=False)
class ForeignCall(HostCall):
    """A task that JAX can call, batch and differentiate once in reverse mode.

    Equal calls let blocks share a program, so every sequence here is a tuple.
    """

    task: Task
    title: str
    backend: str  # The name of the code's library.
    out_avals: Avals
    effects: Effects = frozenset()
    guess: Guess | None = None
    revision: int = 0  # The guess's revision when the call was made.
    state_count: int = 0  # The last results are new state, which has no gradient.
    no_gradient: str | None = None  # Why it cannot be differentiated, if so.
    observer: Task | None = None  # If it may be a hook, the task that must be one.
    batchable: Mask = ()  # The operands whose first axis is a batch of any size.
    has_seed: bool = False  # Whether the last operand seeds its random numbers.
    device: str | None = None  # torch's, if the user has chosen one.

    def __post_init__(self) -> None:
        vars(self)["out_avals"] = tuple(self.out_avals)
        vars(self)["batchable"] = tuple(self.batchable)

    @property
    def library(self) -> Library:  # type: ignore[override]
        return libraries.get(self.backend, self.device)

    @property
    def has_guess(self) -> bool:  # type: ignore[override]
        guess = self.guess
        if guess is None:
            return False
        is_settled = guess.is_confirmed and guess.revision == self.revision
        return guess.may_change or not is_settled

    def hold_code(self) -> None:
        if self.guess:
            self.guess.hold_code()

    def follows(self, lib: Library) -> bool:
        return lib is self.library if self.device else lib.name == self.backend

    def function(self, lib: Library) -> Function:
        def run(*arrays: Stored) -> StoredArrays:
            with blamed_on(self.title):
                inactive = [False] * len(arrays)
                return self.task.run(lib, arrays, self.out_avals, inactive).results

        return tickets.collecting(run)

    def without_ticket(self) -> HostCall | None:
        if task := _without_keep(self.task):
            return dataclasses.replace(self, task=task, out_avals=self.out_avals[:-1])
        return None

    def repeated(self, compared: Mask) -> HostCall:
        task = _Repeat(self.task, self.out_avals, compared)
        return self._beside(task, self.out_avals[-1:])

    def _beside(self, task: Task, avals: Avals) -> "ForeignCall":
        """A call for the backward pass, on the same device."""
        return ForeignCall(
            task,
            title=self.title,
            backend=self.backend,
            out_avals=avals,
            no_gradient=_TWICE,
            device=self.device,
        )

    def jvp(self, primals: Arrays, tangents: Sparse) -> tuple[Arrays, Sparse]:
        if self.observer:
            call = dataclasses.replace(self, task=self.observer)
            return call.bind(*primals), tangents[: len(self.out_avals)]
        if self.no_gradient:
            raise NotImplementedError(f"{self.title} {self.no_gradient}")
        count = len(self.out_avals) - self.state_count
        differentiable = [
            i < count and is_inexact(aval) for i, aval in enumerate(self.out_avals)
        ]
        active = tuple(tangent is not None for tangent in tangents)
        forward = dataclasses.replace(
            self,
            task=_Keep(self.task, active),
            out_avals=[*self.out_avals, tickets.TICKET],
            no_gradient=_TWICE,
            batchable=(),  # Each element of a `vmap` needs a gradient of its own.
        )
        *results, ticket = forward.bind(*primals)
        types = map(jax.typeof, chosen(active, primals))
        avals = [with_shape(aval, aval.shape) for aval in types]
        backward = self._beside(_Pull(tuple(differentiable)), avals)
        linear = _Tangent(backward, chosen(differentiable, self.out_avals))
        return results, spread(differentiable, linear.bind(ticket, *present(tangents)))

    def batch(self, axis: BatchInfo, operands: Arrays, dims: BatchAxes) -> Batched:
        mapped = [dim is not None for dim in dims]
        size = axis.size
        if not any(mapped):
            return self.bind(*operands), [None] * len(self.out_avals)
        arrays = [
            x if dim is None else jnp.moveaxis(x, dim, 0)
            for x, dim in zip(operands, dims, strict=True)
        ]
        if self.observer:
            for i in range(len(self.out_avals)):
                if not mapped[i]:  # Its tangent must have the result's shape.
                    arrays[i] = jax.lax.broadcast(arrays[i], [size])
                    mapped[i] = True
        count = len(arrays) - 1 if self.has_seed else len(arrays)
        if self.batchable and all(chosen(mapped[:count], self.batchable[:count])):
            return self._in_one_call(arrays, mapped, size)
        looped = dataclasses.replace(
            self,
            task=Loop(self.task, tuple(mapped), size),
            observer=self.observer and Loop(self.observer, tuple(mapped), size),
            out_avals=[with_shape(x, (size, *x.shape)) for x in self.out_avals],
            batchable=(),
        )
        return looped.bind(*arrays), [0] * len(self.out_avals)

    def _in_one_call(self, arrays: list[jax.Array], mapped: Mask, size: int) -> Batched:
        """Joins the mapped axis to the batch. The state is that of the whole batch."""
        for i, x in chosen(self.batchable, list(enumerate(arrays))):
            if not mapped[i]:
                x = jnp.broadcast_to(x, (size, *x.shape))
            arrays[i] = x.reshape(size * x.shape[1], *x.shape[2:])
        if self.has_seed and mapped[-1]:
            arrays[-1] = arrays[-1].sum(0)
        count = len(self.out_avals) - self.state_count
        avals = self.out_avals[:count]
        state = self.out_avals[count:]
        wide = [with_shape(x, (size * x.shape[0], *x.shape[1:])) for x in avals]
        results = dataclasses.replace(self, out_avals=[*wide, *state]).bind(*arrays)
        results[:count] = [
            x.reshape(size, *aval.shape)
            for x, aval in zip(results, avals, strict=False)
        ]
        return results, [0] * count + [None] * len(state)


class _Tangent(HostCall):
    """The linear part of a call. It can only be transposed."""

    def __init__(self, backward: ForeignCall, out_avals: Avals) -> None:
        self._backward = backward
        self.out_avals = out_avals
        self.title = backward.title
        self.library = backward.library

    def _refuse(self, *_: object) -> NoReturn:
        raise NotImplementedError(
            f"{self.title} has no forward-mode derivative, which `jax.jvp`, "
            "`jax.jacfwd` and `jax.hessian` need.\nUse `jax.grad`, `jax.vjp` or "
            "`jax.jacrev`."
        )

    function = jvp = batch = _refuse  # type: ignore[assignment]

    def transpose(self, cotangents: Arrays, operands: Sparse) -> Arrays:
        return self._backward.bind(*present(operands), *cotangents)
