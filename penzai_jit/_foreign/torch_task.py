"""Runs a torch module once, on weights that it is handed, and keeps its graph."""

import contextlib
import functools
import re
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from .._base.aliases import Args, Avals, Kwargs, Mask
from .._base.context import is_x64_enabled
from .._base.internals import writes_to
from .._base.sequences import chosen
from .._interop.libraries.base import Library
from .._interop.libraries.torch import signed
from .._trace import guesses
from .._tree.places import Place
from .._tree.templates import filled
from .axes import Arguments
from .calls import Cotangents, Pullback, Run, Task
from .code import Guess
from .outputs import Result, take_results, to_stored
from .torch_loan import Intercepting
from .torch_skeleton import Skeleton

Tensors = Sequence[Tensor]

_MAY_DRAW = re.compile(
    "attention|bernoulli|dropout|gru|gumbel|lstm|multinomial|normal_?$|rand|rnn|uniform"
)
_NO_KEY = """\
{} draws random numbers, as dropout does in training mode, and was given no key.
Call it with `key=jax.random.key(0)` or `random_stream=...`, or call `.eval()` on the \
module before converting it."""
_FROZEN = """\
The module updates its {}, which is frozen.
Let it be a variable while the layer runs: `unfreeze_as_copy()` makes one under \
`grad`, and `freeze()` gives its new value. In Equinox, pass the state; only buffers \
and parameters without `requires_grad` can change there."""
_LOOPED = """\
The module updates its {}, but is called once for each element of the axes that it \
does not see.
Add them to `axes`, pass batched=True, or set `training` to False."""
_UNFORESEEN = """\
The module updates its {}, which a trial run did not show, so this program cannot keep \
the change.
Use `pj.Jitted` in place of the outer `jax.jit`. It traces again when that happens."""
_CARRIED = """\
The gradient passes through the attribute {!r} into an earlier call, where JAX cannot \
follow it.
Detach that attribute, or return it and pass it to the next call."""

# Dropout can only draw from torch's global generators.
generators_lock = threading.RLock()


class NoKeyError(ValueError):
    pass


class Weights(NamedTuple):
    """The names of a layer's weights, in the order of their arrays."""

    names: tuple[str, ...]
    buffers: frozenset[str]
    variables: frozenset[str]  # Those that can be written.

    def title(self, name: str) -> str:
        return f"{'buffer' if name in self.buffers else 'parameter'} {name!r}"


class Outcome(NamedTuple):
    result: Result
    changed: dict[str, Tensor]  # The new values of weights.
    touched: set[str]  # The weights that were written to, whether or not they changed.
    pullback: Pullback


def _generators(lib: Library) -> list[torch.Generator]:
    gpu = [] if lib.gpu is None else [torch.cuda.default_generators[lib.gpu]]
    return [torch.default_generator, *gpu]


@contextlib.contextmanager
def seeded(lib: Library, seed: int) -> Iterator[None]:
    with generators_lock, torch.random.fork_rng([] if lib.gpu is None else [lib.gpu]):
        for generator in _generators(lib):
            generator.manual_seed(seed)
        yield


def refusing_draws(lib: Library, title: str) -> Intercepting:
    """Only around some functions, or another thread's draw would pass for ours."""

    def call(function: Any, args: Args, kwargs: Kwargs) -> object:
        if not _MAY_DRAW.search(getattr(function, "__name__", "")):
            return function(*args, **kwargs)
        with generators_lock:
            states = [(x, x.get_state()) for x in _generators(lib)]
            result = function(*args, **kwargs)
            if not all(torch.equal(x.get_state(), old) for x, old in states):
                raise NoKeyError(_NO_KEY.format(title))
        return result

    return Intercepting(call)


def _same(a: Tensor, b: object) -> bool:
    if not isinstance(b, Tensor) or a.shape != b.shape:
        return False
    b = signed(b.detach())
    return torch.equal(a, b) or bool(((a == b) | ((a != a) & (b != b))).all())


class TorchCall:
    """One way to call a module: on the arguments' arrays, and then the weights'."""

    def __init__(
        self, arguments: Arguments, weights: Weights, dtypes: list[Any], training: bool
    ) -> None:
        self.template, self.count = arguments.template, len(arguments.arrays)
        self.weights, self.dtypes, self.training = weights, dtypes, training
        self.batch = arguments.batch_index

    def __call__(
        self,
        skeleton: Skeleton,
        lib: Library,
        arrays: Tensors,
        active: Mask,
        read_only: frozenset[str],
    ) -> Outcome:
        """The module may be lent the `read_only` arrays. It gets copies of the rest."""
        names, is_kept = [""] * self.count + [*self.weights.names], any(active)
        # A graph or a hook may keep a weight, so its memory cannot be used again.
        idle = [] if is_kept or skeleton.loan else skeleton.spare
        spare: dict[str, Tensor] = {}
        with contextlib.suppress(IndexError):
            spare = idle.pop()
        needs_graph = is_kept or skeleton.uses_autograd
        with torch.inference_mode(False), torch.set_grad_enabled(needs_graph):
            leaves, tensors = [], []
            for x, name, dtype, flag in zip(arrays, names, self.dtypes, active):  # noqa: B905
                x = x.detach()
                if dtype == np.int32:
                    x = x.to(skeleton.dtypes.get(name, torch.int64))
                if name and (is_kept or name not in read_only or x.is_inference()):
                    old = spare.get(name)
                    fits = old is not None and _type_of(old) == _type_of(x)
                    spare[name] = spare[name].copy_(x) if fits else lib.copy(x)
                    x = spare[name].detach()
                is_fixed = name in self.weights.buffers or name in skeleton.frozen
                if flag or (skeleton.uses_autograd and not is_fixed):
                    x = x.clone() if x.is_inference() else x
                    x.requires_grad_(x.is_floating_point() or x.is_complex())
                leaves.append(x)
                # An argument may be changed in place, which a leaf cannot be.
                tensors.append(lib.exposed(x if name else lib.copy(x), dtype))
            given = dict(zip(self.weights.names, tensors[self.count :], strict=True))
            weights, versions = given.copy(), list(map(writes_to, given.values()))
            forward = functools.partial(self._forward, skeleton, tensors, is_kept)
            result, carried = skeleton.run(forward, weights, self.training, lib.device)
        touched = {
            name
            for (name, x), version in zip(given.items(), versions, strict=True)
            if weights[name] is not x or writes_to(x) != version
        }
        # A write through `.data`, or by batch norm, does not count as a version.
        changed = {
            name: weights[name]
            if weights[name] is None
            else weights[name].detach().clone()
            for name, old in zip(self.weights.names, arrays[self.count :], strict=False)
            if (name in touched or name not in read_only)
            and not _same(old, weights[name])
        }
        copies, outputs = Result.of(lib, result), take_results(result)[1]
        idle.append(spare)

        def pullback(cotangents: Cotangents) -> Tensors:
            def backward(_: Module) -> Tensors:
                ys = [leaf.node for leaf in outputs]
                return _gradients(
                    ys, cotangents, chosen(active[: len(leaves)], leaves), carried
                )

            with torch.inference_mode(False):  # torch's `checkpoint` needs the weights.
                return skeleton.run(backward, weights.copy(), self.training, lib.device)

        return Outcome(copies, changed, touched, pullback)

    def _forward(
        self, skeleton: Skeleton, tensors: Tensors, is_kept: bool, module: Module
    ) -> tuple[object, dict[str, Tensor]]:
        """The result, and a leaf for each attribute that is from an earlier graph."""
        carried = {}
        for part, name, x in skeleton.carried:
            if vars(part).get(name) is x:  # Left attached, the graphs would pile up.
                carried[name] = x.detach().requires_grad_(is_kept)
                vars(part)[name] = carried[name].clone()
        olds = [(part, vars(part).copy()) for part in module.modules() if is_kept]
        args, kwargs = filled(self.template, tensors)
        result = module(*args, **kwargs)
        skeleton.carried = [
            (part, name, x)
            for part, old in olds
            for name, x in vars(part).items()
            if isinstance(x, Tensor) and not x.is_leaf
            if old.get(name) is not x or name in carried
        ]
        return result, carried


def _type_of(x: Tensor) -> object:
    return x.shape, x.dtype, x.device


def _gradients(
    outputs: Tensors,
    cotangents: Cotangents,
    leaves: Tensors,
    carried: dict[str, Tensor],
) -> Tensors:
    # torch's complex gradients are the conjugates of JAX's. A hook may keep a gradient.
    pairs = [
        (y, torch.conj(g).to(y.dtype, copy=True))
        for y, g in zip(outputs, cotangents, strict=False)
        if g is not None and getattr(y, "requires_grad", False)
    ]
    inputs = [*leaves, *carried.values()]
    found: Sequence[Tensor | None] = [None] * len(inputs)
    if pairs:
        ys, grads = zip(*pairs, strict=True)
        found = torch.autograd.grad(ys, inputs, grads, True, allow_unused=True)
    for name, gradient in zip(carried, found[len(leaves) :], strict=True):
        if gradient is not None:
            raise NotImplementedError(_CARRIED.format(name))
    return [
        torch.zeros_like(x) if g is None else g.to_dense().conj().resolve_conj()
        for x, g in zip(leaves, found, strict=False)
    ]


class TorchTask(Task):
    """Takes the arguments' arrays, the weights and perhaps a seed.

    Its results are the module's, followed by the weights in `written`.
    """

    def __init__(
        self, call: TorchCall, guess: Guess, is_looped: bool, title: str
    ) -> None:
        self.revision, self.spec, self._guess = guess.revision, guess.spec, guess
        self._call, self._is_looped, self._title = call, is_looped, title
        self._variables = frozenset() if is_looped else call.weights.variables
        self.written = sorted(guess.written & self._variables)
        self._key, self._is_x64 = (
            (guess, self.revision, self._variables),
            is_x64_enabled(),
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TorchTask) and other._key == self._key

    def __hash__(self) -> int:
        return hash(self._key)

    def _run_module(self, lib: Library, arrays: Tensors, active: Mask) -> Outcome:
        guess = self._guess
        context: contextlib.AbstractContextManager[object]
        if len(arrays) > len(self._call.dtypes):
            high, low = (word % 2**32 for word in arrays[-1].tolist())
            context = seeded(lib, high << 32 | low)
        elif guess.is_confirmed or guess.is_from_trial:
            context = contextlib.nullcontext()
        else:
            context = refusing_draws(lib, self._title)
        with context:
            return self._call(guess.code(), lib, arrays, active, guess.read_only)

    def run(self, lib: Library, arrays: Tensors, avals: Avals, active: Mask) -> Run:
        guess, call, spec = self._guess, self._call, self.spec
        with jax.enable_x64(self._is_x64):  # XLA's threads have their own settings.
            run = functools.partial(self._run_module, lib, arrays, active)
            outcome = guesses.once((guess.family, *active), arrays, run)
            size = None if call.batch is None else len(arrays[call.batch])
            found = spec.correction(lib, outcome.result, size)
        for name in outcome.changed.keys() - self._variables:
            if self._is_looped:
                raise ValueError(_LOOPED.format(call.weights.title(name)))
            raise TypeError(_FROZEN.format(call.weights.title(name)))
        if found is not None:
            raise guess.corrected(found, {*outcome.changed}, spec.mismatch(found))
        for name in outcome.changed.keys() - {*self.written}:
            why = _UNFORESEEN.format(call.weights.title(name))
            raise guess.corrected(spec, {*outcome.changed}, why)
        guess.is_confirmed, count = True, len(spec.avals)
        weights = dict(zip(call.weights.names, arrays[call.count :], strict=False))
        results = spec.stored(lib, outcome.result, avals[:count])
        for name, aval in zip(self.written, avals[count:], strict=True):
            new = Place(outcome.changed.get(name), call.weights.title(name))
            advice, is_new = "A weight must keep its type.", name in outcome.changed
            results.append(
                to_stored(lib, new, aval, advice) if is_new else weights[name]
            )
        # A declared result may list a dict's entries in another order than the module.
        slots = [leaf.node.index for leaf in spec.leaves(outcome.result.template)]

        def pullback(cotangents: Cotangents) -> Sequence[Any]:
            by_slot = dict(zip(slots, cotangents, strict=False))
            return outcome.pullback(
                [*map(by_slot.get, range(len(outcome.result.arrays)))]
            )

        return Run(results, pullback)
