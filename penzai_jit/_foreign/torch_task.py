"""Runs a torch module, forward and backward, on weights that it is handed."""

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from torch import Tensor

from .._base.aliases import Args, Aval, Avals, Axes, Kwargs, Mask
from .._base.internals import writes_to
from .._interop import libraries
from .._interop.libraries.base import Library
from .._interop.libraries.torch import signed
from .._tree.places import Place
from .._tree.templates import filled
from .axes import Arguments
from .calls import Cotangents, Task
from .promise import Promise, to_stored
from .torch_loan import GRADIENT_WATCHERS
from .torch_skeleton import Borrowed, Skeleton

Tensors = Sequence[Tensor]

_TRIALS = 3
_AUTOGRAD = (
    torch.autograd.grad,
    torch.autograd.backward,
    Tensor.backward,
    *GRADIENT_WATCHERS,
)

# Dropout can only draw from torch's global generators.
_generators_lock = threading.RLock()


def _generators(lib: Library) -> list[torch.Generator]:
    gpu = [] if lib.gpu is None else [torch.cuda.default_generators[lib.gpu]]
    return [torch.default_generator, *gpu]


@contextlib.contextmanager
def _own_generators(lib: Library) -> Iterator[None]:
    with _generators_lock, torch.random.fork_rng([] if lib.gpu is None else [lib.gpu]):
        yield


def _draw_detector(lib: Library) -> Callable[[], bool]:
    """A test of whether any thread has drawn since now."""
    states = [(generator, generator.get_state()) for generator in _generators(lib)]
    return lambda: not all(torch.equal(g.get_state(), old) for g, old in states)


def _type_of(x: Tensor) -> Hashable:
    return x.shape, x.dtype, x.device


def _same(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all())


class _AutogradWatch(torch.overrides.TorchFunctionMode):
    was_used = False

    def __torch_function__(
        self,
        function: Callable[..., Any],
        _: object,
        args: Args = (),
        kwargs: Kwargs | None = None,
    ) -> object:
        self.was_used |= function in _AUTOGRAD
        return function(*args, **kwargs or {})


class Weights(NamedTuple):
    arrays: Mapping[str, jax.Array]
    buffers: Container[str]
    training: bool


class TorchTask(Task):
    """Takes the arguments' arrays, the weights and perhaps a seed.

    Its results are the module's, followed by the buffers in `written`. What it needs to
    know comes from a trial run on zeros: the meta device fails for too many modules.
    """

    promise: Promise
    written: list[str]
    is_random: bool | None
    """None if the trial run failed."""

    def __init__(
        self,
        skeleton: Skeleton,
        arguments: Arguments,
        weights: Weights,
        declared: Promise | None,
    ) -> None:
        arrays, buffers, training = weights
        self._skeleton, self._training = skeleton, training
        self._template, self._count = arguments.template, len(arguments.arrays)
        self._names, self._buffers = list(arrays), [n for n in arrays if n in buffers]
        avals: list[Aval | jax.Array] = [*arguments.avals, *arrays.values()]
        self._dtypes = [aval.dtype for aval in avals]
        self._read_only: set[int] = set()
        self._differentiates = False  # Whether `forward` calls autograd itself.
        self._trusts_trial = skeleton.is_stock and not training
        lib = libraries.get("torch")
        try:
            with torch.inference_mode(False):
                result = self._try_out(lib, [aval.shape for aval in avals])
        except Exception as error:
            if declared is None:
                error.add_note(
                    "That was a trial run on zeros, to learn the result's shape. If "
                    "only those values are at fault, declare the result with "
                    "`out_like`."
                )
                raise
            self.written, self.is_random = self._buffers * training, None
        self.promise = declared or Promise.like(lib, result)

    def _try_out(self, lib: Library, shapes: Sequence[Axes]) -> object:
        arrays = []
        names = [None] * self._count + [*self._names]
        for name, shape, dtype in zip(names, shapes, self._dtypes, strict=True):
            zeros: Tensor = lib.zeros((), lib.dtype(dtype))
            # A running mean of zeros must be seen to move.
            is_statistic = name in self._buffers and zeros.is_floating_point()
            arrays.append((zeros + 1 if is_statistic else zeros).expand(shape))
        for _ in range(_TRIALS):  # Another thread may be the one that drew.
            with _own_generators(lib), lib.running():
                has_drawn = _draw_detector(lib)
                result, after = self._trial(lib, arrays)
                self.is_random = has_drawn()
            if not self.is_random:
                break
        self.written = self._changed(arrays, after, self._buffers)
        if self._skeleton.is_stock:
            self._read_only = {
                index
                for index, name in enumerate(self._names, self._count)
                if name not in self._buffers and not writes_to(after[name])
            }
        return result

    def _trial(self, lib: Library, arrays: Tensors) -> tuple[object, dict[str, Tensor]]:
        watch = _AutogradWatch()
        try:
            with self._skeleton.borrowed(self._training, lib.device, True) as (
                module,
                _,
            ):
                tensors = self._private(lib, arrays, {})
                with torch.set_grad_enabled(self._differentiates), watch:
                    return self._call(module, self._tracked(tensors))
        except RuntimeError:
            if self._differentiates or not watch.was_used:
                raise
        self._differentiates = True
        return self._trial(lib, arrays)

    def _tracked(self, tensors: list[Tensor]) -> list[Tensor]:
        """JAX does not say which tensors a module may differentiate by, so all are."""
        if not torch.is_grad_enabled():
            return tensors
        for name, x in zip([""] * self._count + self._names, tensors, strict=True):
            if self._differentiates and name not in self._buffers:
                x.requires_grad_(x.is_floating_point() or x.is_complex())
        # A leaf cannot be changed in place, as the arguments may be.
        return [x.clone() for x in tensors[: self._count]] + tensors[self._count :]

    def _private(
        self, lib: Library, arrays: Tensors, spare: dict[str, Tensor]
    ) -> list[Tensor]:
        """Copies, as a module may change any tensor in place, with torch's integers.

        Parameters are copied into `spare` tensors, as new memory is ten times slower.
        """
        tensors = []
        for index, (x, dtype) in enumerate(zip(arrays, self._dtypes, strict=False)):
            name = "" if index < self._count else self._names[index - self._count]
            x = x.detach()
            if dtype == np.int32:
                x = x.to(self._skeleton.dtypes.get(name, torch.int64))
            if not name or name in self._buffers:
                x = lib.copy(x)
            elif index not in self._read_only or x.is_inference():
                old = spare.get(name)
                fits = old is not None and _type_of(old) == _type_of(x)
                spare[name] = spare[name].copy_(x) if fits else lib.copy(x)
                x = spare[name].detach()
            tensors.append(lib.exposed(x, dtype))
        return tensors

    def _call(
        self, module: torch.nn.Module, tensors: Tensors
    ) -> tuple[object, dict[str, Tensor]]:
        """The result, and the weights afterwards."""
        args, kwargs = filled(self._template, tensors)
        weights = dict(zip(self._names, tensors[self._count :], strict=True))
        by_name = {name: weights[x] for name, x in self._skeleton.owners.items()}
        call, loan = torch.func.functional_call, self._skeleton.loan
        with loan.substituting(by_name) if loan else contextlib.nullcontext():
            return call(module, by_name, args, kwargs, tie_weights=False), by_name

    def _changed(
        self, arrays: Tensors, after: dict[str, Tensor], names: list[str]
    ) -> list[str]:
        before = dict(zip(self._names, arrays[self._count :], strict=False))
        return [n for n in names if not _same(before[n], signed(after[n]))]

    def _is_seeded(self, arrays: Tensors) -> bool:
        return len(arrays) > len(self._dtypes)

    @contextlib.contextmanager
    def _module(self, lib: Library, arrays: Tensors) -> Iterator[Borrowed]:
        with contextlib.ExitStack() as stack:
            if self._is_seeded(arrays):
                high, low = (word % 2**32 for word in arrays[-1].tolist())
                stack.enter_context(_own_generators(lib))
                for generator in _generators(lib):
                    generator.manual_seed(high << 32 | low)
            stack.enter_context(torch.inference_mode(False))
            yield stack.enter_context(
                self._skeleton.borrowed(self._training, lib.device)
            )

    def run(self, lib: Library, arrays: Tensors, avals: Avals) -> Tensors:
        forward = functools.partial(self._forward, lib, arrays, avals)
        if self._is_seeded(arrays) or self._trusts_trial:
            return forward()
        has_drawn = _draw_detector(lib)
        results = forward()
        # Another thread may be the one that drew. Then a second run agrees.
        if has_drawn() and not all(map(_same, results, forward())):
            raise RuntimeError(
                "The module drew random numbers that no JAX key controls, as a trial "
                "run on zeros did not show that it would.\nStart its `forward` with "
                "`torch.rand(())` and pass `key=...`, or set `training` to False."
            )
        return results

    def _forward(self, lib: Library, arrays: Tensors, avals: Avals) -> Tensors:
        with self._module(lib, arrays) as (module, spare), torch.no_grad():
            tensors = self._private(lib, arrays, spare)
            with torch.set_grad_enabled(self._differentiates):
                result, after = self._call(module, self._tracked(tensors))
            count = len(avals) - len(self.written)
            # A result may be a view of a parameter, or a tensor that the module keeps.
            results = [*map(lib.copy, self.promise.check(lib, result, avals[:count]))]
        unwritten = [name for name in self._buffers if name not in self.written]
        for name in self._changed(arrays, after, unwritten):
            raise RuntimeError(
                f"The buffer {name!r} changed in this call, but not in a trial run on "
                "zeros, so the change cannot be kept.\nUpdate it on every call, or "
                "keep that state in a `pz.StateVariable` outside the module."
            )
        advice = "A buffer must keep its type."
        return results + [
            to_stored(lib, Place(after[name], f"buffer {name!r}"), aval, advice)
            for name, aval in zip(self.written, avals[count:], strict=True)
        ]

    def pull(
        self, lib: Library, arrays: Tensors, cotangents: Cotangents, active: Mask
    ) -> Tensors:
        with self._module(lib, arrays) as (module, spare), torch.enable_grad():
            tensors = self._private(lib, arrays, spare)
            leaves = [x.requires_grad_() for x in itertools.compress(tensors, active)]
            result, _ = self._call(module, self._tracked(tensors))
            ys = [leaf.node for leaf in self.promise.leaves(result)]
            # torch's complex gradients are the conjugates of JAX's.
            pairs = [
                (y, lib.copy(torch.conj(g).to(y.dtype)))  # A hook may keep it.
                for y, g in zip(ys, cotangents, strict=False)
                if g is not None and getattr(y, "requires_grad", False)
            ]
            if not pairs:
                return [torch.zeros_like(x) for x in leaves]
            outputs, grads = zip(*pairs, strict=True)
            found = torch.autograd.grad(outputs, leaves, grads, materialize_grads=True)
        return [x.to_dense().conj().resolve_conj() for x in found]


def task_for(skeleton: Skeleton, arguments: Arguments, weights: Weights) -> TorchTask:
    """The task for such a call. Making one takes a trial run, so they are kept."""
    declared, arguments_key = arguments.declared(), arguments.key
    types = [(name, x.shape, x.dtype) for name, x in weights.arrays.items()]
    key = (arguments_key, *types, weights.training, repr(declared))
    if isinstance(task := skeleton.tasks.get(key), TorchTask):
        return task
    task = TorchTask(skeleton, arguments, weights, declared)
    if arguments_key is not None:
        skeleton.tasks.put(key, task)
    return task
