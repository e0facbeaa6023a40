"""Runs a torch module once, on weights that it is handed, and keeps its graph."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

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
    dtypes: list[Any]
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
        read_only: frozenset[str] = frozenset(),
    ) -> Outcome:
        """The module may be lent the `read_only` weights, and gets copies of others."""
        arrays, active = arrays[: len(self.dtypes)], active[: len(self.dtypes)]
        is_kept, spare = any(active), dict[str, Tensor]()
        # A graph or a hook may keep a weight, so its memory cannot be used again.
        idle = [] if is_kept or skeleton.loan else skeleton.spare
        with contextlib.suppress(IndexError):
            spare = idle.pop()
        needs_graph = is_kept or skeleton.uses_autograd
        with torch.inference_mode(False), torch.set_grad_enabled(needs_graph):
            lent = (
                frozenset() if is_kept else read_only
            )  # XLA frees them after the call.
            leaves = self._leaves(skeleton, lib, arrays, active, lent, spare)
            # An argument may be changed in place, which a leaf cannot be.
            copies = [*map(lib.copy, leaves[: self.count]), *leaves[self.count :]]
            tensors: list[Any] = list(map(lib.exposed, copies, self.dtypes))
            given = dict(zip(self.names, tensors[self.count :], strict=True))
            weights, versions = given.copy(), list(map(writes_to, given.values()))
            forward = functools.partial(self._forward, skeleton, tensors, is_kept)
            result, carried = skeleton.run(forward, weights, self.training, lib.device)
        touched, changed = set(), {}
        for name, version, old in zip(
            self.names, versions, arrays[self.count :], strict=True
        ):
            if (new := weights[name]) is not given[name] or writes_to(new) != version:
                touched.add(name)
            # A write through `.data`, or by batch norm, does not count as a version.
            if (name in touched or name not in read_only) and not are_equal(old, new):
                changed[name] = new if new is None else new.detach().clone()
        copy, outputs = (
            Result.of(lib, result),
            [x.node for x in take_results(result)[1]],
        )
        idle.append(spare)

        def pullback(cotangents: Cotangents) -> Tensors:
            def backward(_: Module) -> Tensors:
                return _gradients(outputs, cotangents, chosen(active, leaves), carried)

            with torch.inference_mode(False):  # torch's `checkpoint` needs the weights.
                return skeleton.run(backward, weights.copy(), self.training, lib.device)

        return Outcome(copy, changed, touched, pullback)

    def _leaves(
        self,
        skeleton: Skeleton,
        lib: Library,
        arrays: Tensors,
        active: Mask,
        lent: frozenset[str],
        spare: dict[str, Tensor],
    ) -> list[Tensor]:
        """The arrays as autograd's leaves, with torch's integers."""
        leaves, names = [], [""] * self.count + [*self.names]
        for x, name, dtype, flag in zip(
            arrays, names, self.dtypes, active, strict=True
        ):
            x = x.clone() if x.is_inference() else x.detach()
            if dtype == np.int32:
                x = x.to(skeleton.dtypes.get(name, torch.int64))
            if name and name not in lent:
                old = spare.get(name)
                fits = old is not None and _type_of(old) == _type_of(x)
                spare[name] = spare[name].copy_(x) if fits else lib.copy(x)
                x = spare[name].detach()
            # JAX does not say which tensors a module differentiates by, so all may be.
            is_fixed = name in self.buffers or name in skeleton.frozen
            if flag or (skeleton.uses_autograd and not is_fixed):
                x.requires_grad_(x.is_floating_point() or x.is_complex())
            leaves.append(x)
        return leaves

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
    found: Cotangents = [None] * len(inputs)
    if pairs:
        ys, grads = zip(*pairs, strict=True)
        found = torch.autograd.grad(
            ys, inputs, grads, retain_graph=True, allow_unused=True
        )
    for name, gradient in zip(carried, found[len(leaves) :], strict=True):
        if gradient is not None:
            raise NotImplementedError(_CARRIED.format(name))
    return [
        torch.zeros_like(x) if g is None else g.to_dense().conj().resolve_conj()
        for x, g in zip(leaves, found, strict=False)
    ]
