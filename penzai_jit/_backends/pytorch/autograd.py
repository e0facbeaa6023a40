"""A computation as a step of torch's autograd.

Letting torch differentiate the lowered operations would ignore custom derivative rules.
So JAX derives the backward pass, and that is lowered too.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from ..._base.aliases import Args, Mask
from ..._base.sequences import chosen, spread
from ..._graph.graph import is_inexact
from ..computation import Computation


def wanted_gradients(tensors: Sequence[Tensor]) -> Mask:
    enabled = torch.is_grad_enabled()
    return tuple([enabled and x.requires_grad for x in tensors])


class Autograd:
    """What running a computation needs, made ahead so that Dynamo can trace it."""

    def __init__(self, computation: Computation, active: Mask) -> None:
        self.computation, self.active = computation, active
        self.library = lib = computation.library
        self.count = len(computation.out_avals)
        self.inexact = list(map(is_inexact, computation.out_avals))
        self.has_gradients = any(active) and any(self.inexact)
        if self.has_gradients:
            self.forward = computation.linearized(active)[0]
            self.backward = computation.backward(active)
            self.run_forward = self.forward.function(lib)
            self.run_backward = self.backward.function(lib)
        else:
            self.run_forward = computation.function(lib)

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The computation's `outputs`. What it computed is the caller's to change."""
        if self.has_gradients:
            results = _Differentiable.apply(self, *inputs)[: self.count]
        else:
            with self.library.running():
                given = [x.detach() if x.requires_grad else x for x in inputs]
                results = [torch.clone(x) for x in self.run_forward(*given)]
        return self.computation.outputs(inputs, results)


def _conjugated(tensors: Sequence[Tensor]) -> list[Tensor]:
    """torch's complex gradients are the conjugates of JAX's."""
    return [x.conj().resolve_conj() if x.is_complex() else x for x in tensors]


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, autograd: Autograd, *inputs: Tensor) -> Args:
        with autograd.library.running():
            computed = autograd.run_forward(*[x.detach() for x in inputs])
        saved = autograd.forward.outputs(inputs, computed)
        results = [torch.clone(x) for x in saved[: autograd.count]]
        ctx.autograd = autograd
        ctx.save_for_backward(*inputs, *saved[autograd.count :])
        return tuple(results)

    @staticmethod
    def backward(ctx: FunctionCtx, *grads: Tensor) -> tuple[Tensor | None, ...]:
        autograd, saved = ctx.autograd, ctx.saved_tensors
        inputs, residuals = saved[: len(autograd.active)], saved[len(autograd.active) :]
        cotangents = _conjugated(chosen(autograd.inexact, grads))
        if torch.is_grad_enabled():  # For `create_graph=True`.
            given = [*inputs, *cotangents]
            gradient = autograd.computation.gradient(autograd.active)
            found = Autograd(gradient, wanted_gradients(given)).run(given)
        else:
            given = [*residuals, *cotangents]
            with autograd.library.running():
                found = autograd.backward.outputs(given, autograd.run_backward(*given))
        return None, *spread(autograd.active, _conjugated(found))
