"""Runs a torch module once, on weights that it is handed, and keeps its graph."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from .._base.aliases import Mask
from .._base.internals import writes_to
from .._base.sequences import chosen
from .._interop.libraries.base import Library
from .._tree.templates import filled
from .outputs import Result, take_results
from .torch_modes import are_equal
from .torch_skeleton import Skeleton

Tensors = Sequence[Tensor]
Cotangents = Sequence[Tensor | None]

_CARRIED = """\
The gradient passes through the attribute {!r} into an earlier call, where JAX cannot \
follow it.
Detach that attribute, or return it and pass it to the next call."""


class Outcome(NamedTuple):
    """What one run of a module returned and wrote."""

    result: Result
    changed: dict[str, Tensor | None]  # The new values of weights.
    touched: set[str]  # The weights that were written to, whether or not they changed.
    pullback: Callable[[Cotangents], Tensors]


class TorchCall(NamedTuple):
    """One way to call a module: on `count` arrays of arguments, then the weights."""

    template: object
    count: int  # type: ignore[assignment]
    names: tuple[str, ...]  # Of the weights.
    buffers: frozenset[str]
    dtypes: list[np.dtype]
    training: bool
    batch: int | None  # The array that shows the size of the batch, if there is one.

    def title_of(self, name: str) -> str:
        return f"{'buffer' if name in self.buffers else 'parameter'} {name!r}"

    def run(
        self,
        skeleton: Skeleton,
        lib: Library,
        arrays: Tensors,
        active: Mask,
        *,
        read_only: frozenset[str] = frozenset(),
    ) -> Outcome:
        """The module may borrow the `read_only` weights, and gets copies of others."""
        arrays = arrays[: len(self.dtypes)]
        active = active[: len(self.dtypes)]
        keeps_graph = any(active)
        # A graph or a hook may keep a weight, so its memory cannot be used again.
        pool = [] if keeps_graph or skeleton.loan else skeleton.spare
        spare: dict[str, Tensor] = {}
        with contextlib.suppress(IndexError):
            spare = pool.pop()
        # XLA frees the weights after the call, so a graph cannot borrow them.
        borrowed = frozenset() if keeps_graph else read_only
        needs_graph = keeps_graph or skeleton.uses_autograd
        with torch.inference_mode(False), torch.set_grad_enabled(needs_graph):
            leaves = self._leaves(
                skeleton, lib, arrays, active, borrowed=borrowed, spare=spare
            )
            # An argument may be changed in place, which a leaf cannot be.
            copies = [*map(lib.copy, leaves[: self.count]), *leaves[self.count :]]
            tensors: Tensors = list(map(lib.exposed, copies, self.dtypes))
            passed = dict(zip(self.names, tensors[self.count :], strict=True))
            weights = passed.copy()
            versions = list(map(writes_to, passed.values()))
            forward = functools.partial(self._forward, skeleton, tensors, keeps_graph)
            result, carried = skeleton.run(
                forward, weights, training=self.training, device=lib.device
            )
        touched = set()
        changed = {}
        olds = arrays[self.count :]
        for name, version, old in zip(self.names, versions, olds, strict=True):
            new = weights[name]
            if new is not passed[name] or writes_to(new) != version:
                touched.add(name)
            # A write through `.data`, or by batch norm, does not count as a version.
            if (name in touched or name not in read_only) and not are_equal(old, new):
                changed[name] = new if new is None else new.detach().clone()
        copied_result = Result.of(lib, result)
        _, places = take_results(result)
        outputs = [place.node for place in places]
        pool.append(spare)

        def pullback(cotangents: Cotangents) -> Tensors:
            def backward(_: Module) -> Tensors:
                return _gradients(outputs, cotangents, chosen(active, leaves), carried)

            with torch.inference_mode(False):  # torch's `checkpoint` needs the weights.
                return skeleton.run(
                    backward, weights.copy(), training=self.training, device=lib.device
                )

        return Outcome(copied_result, changed, touched, pullback)

    def _leaves(
        self,
        skeleton: Skeleton,
        lib: Library,
        arrays: Tensors,
        active: Mask,
        *,
        borrowed: frozenset[str],
        spare: dict[str, Tensor],
    ) -> list[Tensor]:
        """The arrays as autograd's leaves, with torch's integers."""
        leaves = []
        names = [""] * self.count + [*self.names]  # An argument has no name.
        for x, name, dtype, is_active in zip(
            arrays, names, self.dtypes, active, strict=True
        ):
            x = x.clone() if x.is_inference() else x.detach()
            if dtype == np.int32:
                x = x.to(skeleton.dtypes.get(name, torch.int64))
            if name and name not in borrowed:
                old = spare.get(name)
                fits = old is not None and _type_of(old) == _type_of(x)
                spare[name] = spare[name].copy_(x) if fits else lib.copy(x)
                x = spare[name].detach()
            # JAX does not say which tensors a module differentiates by, so all may be.
            is_fixed = name in self.buffers or name in skeleton.frozen
            if is_active or (skeleton.uses_autograd and not is_fixed):
                x.requires_grad_(x.is_floating_point() or x.is_complex())
            leaves.append(x)
        return leaves

    def _forward(
        self, skeleton: Skeleton, tensors: Tensors, keeps_graph: bool, module: Module
    ) -> tuple[object, dict[str, Tensor]]:
        """The result, and a leaf for each attribute that is from an earlier graph."""
        carried = {}
        for part, name, x in skeleton.carried:
            if vars(part).get(name) is x:  # Left attached, the graphs would pile up.
                carried[name] = x.detach().requires_grad_(keeps_graph)
                vars(part)[name] = carried[name].clone()
        parts = module.modules() if keeps_graph else ()
        olds = [(part, vars(part).copy()) for part in parts]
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
    gradients: Cotangents = [None] * len(inputs)
    if pairs:
        ys, grads = zip(*pairs, strict=True)
        # For a GPU, torch would use another thread, which lacks our locks and modes.
        with torch.autograd.set_multithreading_enabled(False):
            gradients = torch.autograd.grad(
                ys, inputs, grads, retain_graph=True, allow_unused=True
            )
    for name, gradient in zip(carried, gradients[len(leaves) :], strict=True):
        if gradient is not None:
            raise NotImplementedError(_CARRIED.format(name))
    return [
        torch.zeros_like(x) if g is None else g.to_dense().conj().resolve_conj()
        for x, g in zip(leaves, gradients, strict=False)
    ]
