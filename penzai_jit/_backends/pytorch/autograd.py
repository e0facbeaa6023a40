"""A computation as a step of torch's autograd.

Letting torch differentiate the lowered operations would ignore custom derivative rules.
So JAX derives the backward pass, and that is lowered too.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from ..._base.aliases import Args, Aval, Mask
from ..._base.internals import is_under_torch_func
from ..._base.sequences import chosen, present, spread
from ..._graph.graph import is_inexact
from ..._graph.transforms.graphs import Axis
from ..._graph.transforms.masks import BatchAxes
from ..._xla.tickets import is_like_tickets
from ..computation import Computation

T = TypeVar("T")

_UNNAMED = object()


class _VmapInfo(Protocol):
    """What `torch.func.vmap` tells a batching rule."""

    batch_size: int


def _wanted_gradients(tensors: Sequence[Tensor]) -> Mask:
    enabled = torch.is_grad_enabled()
    return tuple([enabled and x.requires_grad for x in tensors])


class Autograd:
    """What running a computation needs, made ahead so that Dynamo can trace it.

    `borrows` says that inputs may be views of JAX's memory, which torch lets go of as
    soon as it has queued the backward pass.
    """

    def __init__(
        self, computation: Computation, active: Mask, *, borrows: bool
    ) -> None:
        self.computation = computation
        self.active = active
        self.borrows = borrows
        lib = computation.library
        self.library = lib
        self.calls_host = computation.graph.traits.calls_host
        self.count = len(computation.out_avals)
        self.inexact = list(map(is_inexact, computation.out_avals))
        is_plain = not is_under_torch_func(torch)
        self.has_gradients = is_plain and any(active) and any(self.inexact)
        if self.has_gradients:
            self.forward = computation.linearized(active)[0]
            self.backward = computation.backward(active)
            self.run_forward = self.forward.function(lib)
            self.run_backward = self.backward.function(lib)
        else:
            self.run_forward = computation.function(lib)

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The computation's `outputs`. What it computed is the caller's to change."""
        if is_under_torch_func(torch):
            return uncompiled(_transformed)(self.computation, inputs)
        if self.has_gradients:
            results = _Differentiable.apply(self, *inputs)[: self.count]
        else:
            with self.library.running():
                detached = [x.detach() if x.requires_grad else x for x in inputs]
                results = [torch.clone(x) for x in self.run_forward(*detached)]
        return self.computation.outputs(inputs, results)


def run(computation: Computation, inputs: Sequence[Tensor]) -> list[Tensor]:
    return Autograd(computation, _wanted_gradients(inputs), borrows=True).run(inputs)


def uncompiled(function: Callable[..., T]) -> Callable[..., T]:
    """Under `torch.func`, Dynamo would transform the operations and drop the rules."""
    if "torch._dynamo" in sys.modules:
        return torch.compiler.disable(function)
    return function


def _transformed(computation: Computation, inputs: Sequence[Tensor]) -> list[Tensor]:
    return computation.outputs(inputs, _Transformable.apply(computation, *inputs))


def _conjugated(tensors: Sequence[Tensor]) -> list[Tensor]:
    """torch's complex gradients are the conjugates of JAX's."""
    return [x.conj().resolve_conj() if x.is_complex() else x for x in tensors]


class _Differentiable(torch.autograd.Function):
    """A computation in ordinary autograd, with the residuals that JAX chooses."""

    @staticmethod
    def forward(ctx: FunctionCtx, autograd: Autograd, *inputs: Tensor) -> Args:
        with autograd.library.running():
            computed = autograd.run_forward(*[x.detach() for x in inputs])
        saved = autograd.forward.outputs(inputs, computed)
        results = [torch.clone(x) for x in saved[: autograd.count]]
        ctx.autograd = autograd
        if autograd.calls_host:  # A foreign layer's pullback lives as long as these.
            ctx.tickets = list(filter(is_like_tickets, computed))
        ctx.save_for_backward(*inputs, *saved[autograd.count :])
        return tuple(results)

    @staticmethod
    def backward(ctx: FunctionCtx, *grads: Tensor) -> tuple[Tensor | None, ...]:
        autograd = ctx.autograd
        saved = ctx.saved_tensors
        inputs = saved[: len(autograd.active)]
        residuals = saved[len(autograd.active) :]
        cotangents = _conjugated(chosen(autograd.inexact, grads))
        # For `create_graph=True`, and for a batch of cotangents.
        if torch.is_grad_enabled() or is_under_torch_func(torch):
            gradient = autograd.computation.gradient(autograd.active)
            gradients = uncompiled(_transformed)(gradient, [*inputs, *cotangents])
        else:
            operands = [*residuals, *cotangents]
            with autograd.library.running():
                computed = autograd.run_backward(*operands)
                gradients = autograd.backward.outputs(operands, computed)
        if autograd.borrows:
            autograd.library.wait()
        return None, *spread(autograd.active, _conjugated(gradients))


class _Transformable(torch.autograd.Function):
    """A computation under `torch.func`. Each rule runs another that JAX derives.

    `forward` cannot tell which inputs an outer transformation follows, so it saves no
    residuals, and a derivative computes them again. Derivatives run this way too, so
    that a second one, which may not exist, is derived only if it is taken.
    """

    @staticmethod
    def forward(computation: Computation, *inputs: Tensor) -> Args:
        lib = computation.library
        with lib.running():
            results = computation.function(lib)(*[x.detach() for x in inputs])
        copies = tuple(map(torch.clone, results))
        lib.wait()  # The inputs may be views of JAX's memory.
        return copies

    @staticmethod
    def setup_context(ctx: FunctionCtx, inputs: Args, output: Args) -> None:
        ctx.computation, *tensors = inputs
        ctx.inexact = list(map(is_inexact, ctx.computation.out_avals))
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        # A tangent of zeros would ask for rules that the true derivative does not need.
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: FunctionCtx, *grads: Tensor | None) -> Args:
        return uncompiled(_Transformable._backward)(ctx, grads)

    @staticmethod
    def _backward(ctx: FunctionCtx, grads: Sequence[Tensor | None]) -> Args:
        computation = ctx.computation
        active = tuple(ctx.needs_input_grad[1:])
        lib = computation.library
        pairs = zip(grads, computation.out_avals, strict=True)
        cotangents = [
            lib.zeros(aval.shape, lib.dtype(aval.dtype)) if x is None else x
            for x, aval in chosen(ctx.inexact, list(pairs))
        ]
        operands = [*ctx.saved_tensors, *_conjugated(cotangents)]
        gradients = _transformed(computation.gradient(active), operands)
        return None, *spread(active, _conjugated(gradients))

    @staticmethod
    def jvp(ctx: FunctionCtx, _: None, *tangents: Tensor | None) -> Args:
        derivative = ctx.computation.tangent(tuple(x is not None for x in tangents))
        operands = [*ctx.saved_tensors, *present(tangents)]
        return tuple(spread(ctx.inexact, _transformed(derivative, operands)))

    @staticmethod
    def vmap(
        info: _VmapInfo, dims: BatchAxes, computation: Computation, *inputs: Tensor
    ) -> tuple[Args, BatchAxes]:
        pairs = zip(computation.in_avals, inputs, strict=True)
        avals = [Aval(tuple(x.shape), old.dtype, old.weak_type) for old, x in pairs]
        axis = Axis(_UNNAMED, info.batch_size, None)
        batched, out_dims = computation.batched(axis, avals, dims[1:])
        return tuple(_transformed(batched, inputs)), tuple(out_dims)
