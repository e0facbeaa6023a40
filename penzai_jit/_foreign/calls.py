"""Foreign code as a host call, with its loops and its backward pass."""

import abc
import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import NoReturn

import jax
import jax.numpy as jnp

from .._base.aliases import Arrays, Aval, Avals, Effects, Ints, Mask, Sparse
from .._base.sequences import chosen, present, spread
from .._graph.graph import is_inexact
from .._graph.transforms.masks import BatchAxes, Batched, BatchInfo
from .._interop import libraries
from .._interop.host import HostCall
from .._interop.libraries.base import Function, Library, Stored, StoredArrays
from .._trace import hooks

Cotangents = Sequence[Stored | None]
"""One for each result. That of an integer or of new state is None."""


class Task(abc.ABC):
    """Foreign code over flat, stored arrays, which it must leave as they are."""

    @abc.abstractmethod
    def run(self, lib: Library, arrays: StoredArrays, avals: Avals) -> StoredArrays:
        """Results of the types `avals`."""

    def pull(
        self, lib: Library, arrays: StoredArrays, cotangents: Cotangents, active: Mask
    ) -> StoredArrays:
        """The gradients of the `active` arrays."""
        raise NotImplementedError

    def observing(self) -> "Task":
        """The same, but an error unless the code lets its first arrays pass."""
        raise NotImplementedError


@contextlib.contextmanager
def blamed_on(title: str) -> Iterator[None]:
    """Adds the layer's name to an exception's message, keeping its type."""
    try:
        with hooks.paused():  # Foreign code runs on every call, and is never stale.
            yield
    except Exception as error:
        if title not in str(error):
            note = f"Raised in {title}."
            if error.args == (str(error),):
                error.args = (f"{error}\n{note}",)
            else:
                error.add_note(note)
        raise


def with_shape(aval: Aval | jax.Array | Stored, shape: Ints) -> Aval:
    return Aval(tuple(shape), aval.dtype)


def example(arrays: StoredArrays, looped: Mask, index: int) -> list[Stored]:
    pairs = zip(arrays, looped, strict=True)
    return [x[index, ...] if is_looped else x for x, is_looped in pairs]


@dataclasses.dataclass(frozen=True)
class Loop(Task):
    """A task for each index along the first axis of the `looped` arrays."""

    task: Task
    looped: Mask
    size: int

    def run(self, lib: Library, arrays: StoredArrays, avals: Avals) -> StoredArrays:
        if not self.size:
            return [lib.zeros(aval.shape, lib.dtype(aval.dtype)) for aval in avals]
        each = [with_shape(aval, aval.shape[1:]) for aval in avals]
        examples = (example(arrays, self.looped, i) for i in range(self.size))
        rows = [self.task.run(lib, given, each) for given in examples]
        return [lib.xp.stack(column) for column in zip(*rows, strict=True)]

    def pull(
        self, lib: Library, arrays: StoredArrays, cotangents: Cotangents, active: Mask
    ) -> StoredArrays:
        totals = [lib.zeros(tuple(x.shape), x.dtype) for x in chosen(active, arrays)]
        are_looped = chosen(active, self.looped)
        for i in range(self.size):
            own = [None if x is None else x[i, ...] for x in cotangents]
            found = self.task.pull(lib, example(arrays, self.looped, i), own, active)
            for total, x, looped in zip(totals, found, are_looped, strict=True):
                total[i if looped else ...] += x
        return totals

    def observing(self) -> Task:
        return dataclasses.replace(self, task=self.task.observing())


@dataclasses.dataclass(frozen=True)
class _Backward(Task):
    """Runs the code again, so that nothing is kept on the host between the passes."""

    task: Task
    active: Mask
    differentiable: Mask

    def run(self, lib: Library, arrays: StoredArrays, avals: Avals) -> StoredArrays:
        count = len(self.active)
        cotangents = spread(self.differentiable, arrays[count:])
        return self.task.pull(lib, arrays[:count], cotangents, self.active)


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
    state_count: int = 0  # The last results are new state, which has no gradient.
    no_gradient: str | None = None  # Why it cannot be differentiated, if so.
    may_observe: bool = False  # Whether the results may be just the first operands.
    batchable: Mask = ()  # The operands that can, all together, take a leading axis.
    has_batch_axis: bool = False  # Whether they have one already.

    def __post_init__(self) -> None:
        vars(self).update(out_avals=(*self.out_avals,), batchable=(*self.batchable,))

    @property
    def library(self) -> Library:  # type: ignore[override]
        return libraries.get(self.backend)

    def follows(self, lib: Library) -> bool:
        return lib.name == self.backend

    def function(self, lib: Library) -> Function:
        def run(*arrays: Stored) -> StoredArrays:
            with blamed_on(self.title):
                return self.task.run(lib, arrays, self.out_avals)

        return run

    def jvp(self, primals: Arrays, tangents: Sparse) -> tuple[Arrays, Sparse]:
        if self.may_observe:
            count = len(self.out_avals)
            call = dataclasses.replace(self, task=self.task.observing())
            return call.bind(*primals), tangents[:count]
        if self.no_gradient:
            raise NotImplementedError(f"{self.title} {self.no_gradient}")
        count = len(self.out_avals) - self.state_count
        mask = [i < count and is_inexact(aval) for i, aval in enumerate(self.out_avals)]
        active = [tangent is not None for tangent in tangents]
        backward = ForeignCall(
            _Backward(self.task, tuple(active), tuple(mask)),
            self.title,
            self.backend,
            [with_shape(x, x.shape) for x in map(jax.typeof, chosen(active, primals))],
            no_gradient="cannot be differentiated twice: its backward pass is opaque.",
        )
        linear = _Tangent(backward, chosen(mask, self.out_avals))
        results = self.bind(*primals)
        return results, spread(mask, linear.bind(*primals, *present(tangents)))

    def batch(self, axis: BatchInfo, operands: Arrays, dims: BatchAxes) -> Batched:
        mapped, size = [dim is not None for dim in dims], axis.size
        if not any(mapped):
            return self.bind(*operands), [None] * len(self.out_avals)
        arrays = [
            x if dim is None else jnp.moveaxis(x, dim, 0)
            for x, dim in zip(operands, dims, strict=True)
        ]
        for i in range(len(self.out_avals) * self.may_observe):
            if not mapped[i]:  # Its tangent must have the result's shape.
                arrays[i], mapped[i] = jax.lax.broadcast(arrays[i], [size]), True
        avals = [with_shape(aval, (size, *aval.shape)) for aval in self.out_avals]
        if self.batchable and all(chosen(mapped, self.batchable)):
            results = self._in_one_call(arrays, mapped, avals, size)
        else:
            task = Loop(self.task, tuple(mapped), size)
            call = dataclasses.replace(self, task=task, out_avals=avals, batchable=())
            results = call.bind(*arrays)
        return results, [0] * len(avals)

    def _in_one_call(
        self, operands: Arrays, mapped: Mask, avals: Avals, size: int
    ) -> Arrays:
        def merged(shape: Ints) -> Ints:
            return (size * shape[1], *shape[2:]) if self.has_batch_axis else shape

        arrays = list(operands)
        for i, x in chosen(self.batchable, list(enumerate(operands))):
            x = x if mapped[i] else jnp.broadcast_to(x, (size, *x.shape))
            arrays[i] = x.reshape(merged(x.shape))
        wide = [with_shape(aval, merged(aval.shape)) for aval in avals]
        call = dataclasses.replace(self, out_avals=wide, has_batch_axis=True)
        results = call.bind(*arrays)
        return [x.reshape(aval.shape) for x, aval in zip(results, avals, strict=True)]


class _Tangent(HostCall):
    """The linear part of a call. It can only be transposed."""

    def __init__(self, backward: ForeignCall, out_avals: Avals) -> None:
        self._backward, self.out_avals = backward, out_avals
        self.title, self.library = backward.title, backward.library

    def _refuse(self, *_: object) -> NoReturn:
        raise NotImplementedError(
            f"{self.title} has no forward-mode derivative, which `jax.jvp`, "
            "`jax.jacfwd` and `jax.hessian` need.\nUse `jax.grad`, `jax.vjp` or "
            "`jax.jacrev`."
        )

    function = jvp = batch = _refuse  # type: ignore[assignment]

    def transpose(self, cotangents: Arrays, operands: Sparse) -> Arrays:
        return self._backward.bind(*present(operands), *cotangents)
