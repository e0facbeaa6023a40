"""Brings the `backward` of a `torch.autograd.Function` into an export."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction

from ..._base import internals
from ..._base.aliases import Args, Kwargs
from ..._signature import code
from . import marks
from .errors import TORCH_ERRORS, UntranslatableError

_Function = type[torch.autograd.Function]
_Unmarked = Callable[[], contextlib.AbstractContextManager[object]]


class _FunctionContext(torch.autograd.function.FunctionCtx):
    """What a function's methods get as `ctx`."""

    to_save: tuple[Tensor, ...] = ()
    dirty_tensors: tuple[Tensor, ...] = ()
    non_differentiable: tuple[Tensor, ...] = ()

    @property
    def saved_tensors(self) -> tuple[Tensor, ...]:
        return self.to_save


@contextlib.contextmanager
def exporting_backward(unmarked: _Unmarked) -> Iterator[None]:
    """Makes this thread's calls of a `Function` run its `backward` too.

    That `backward` runs inside `unmarked()`.
    """
    base: type[Any] = internals.function_base(torch)
    thread = threading.current_thread()

    def apply(cls: _Function, *args: Any, **kwargs: object) -> object:
        if cls is CheckpointFunction:  # It only saves memory.
            return args[0](*args[2:])
        is_torchs = code.package_of(cls.__module__) == "torch"
        if is_torchs or threading.current_thread() is not thread:
            return super(base, cls).apply(*args, **kwargs)
        return _traced(cls, args, kwargs, unmarked)

    base.apply = classmethod(apply)
    try:
        yield
    finally:
        del base.apply


def _is_real(x: object) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point()


def _traced(cls: _Function, args: Args, kwargs: Kwargs, unmarked: _Unmarked) -> object:
    context = _FunctionContext()
    context.needs_input_grad = tuple(map(_is_real, args))
    if cls.setup_context is torch.autograd.Function.setup_context:
        result = cls.forward(context, *args, **kwargs)
    else:
        result = cls.forward(*args, **kwargs)
        cls.setup_context(context, args, result)
    if context.dirty_tensors:
        raise UntranslatableError(f"calls {cls.__name__}, which writes to its input")
    outputs = list(result) if isinstance(result, tuple) else [result]
    fixed = set(map(id, context.non_differentiable))
    varying = [i for i, x in enumerate(outputs) if _is_real(x) and id(x) not in fixed]
    inputs = list(filter(_is_real, args))
    outputs = [x.detach() if isinstance(x, Tensor) else x for x in outputs]
    if inputs and varying:
        cotangents = {i: marks.placeholder(outputs[i]) for i in varying}
        backward_args = [
            cotangents.get(i, torch.zeros_like(x)) if isinstance(x, Tensor) else None
            for i, x in enumerate(outputs)
        ]
        with unmarked():
            gradients = _gradients(cls, context, args, backward_args)
        attached = marks.custom_gradient(
            cls.__name__,
            inputs=inputs,
            outputs=[outputs[i] for i in varying],
            cotangents=list(cotangents.values()),
            gradients=gradients,
        )
        for i, x in zip(varying, attached, strict=True):
            outputs[i] = x
    return tuple(outputs) if isinstance(result, tuple) else outputs[0]


def _gradients(
    cls: _Function,
    context: _FunctionContext,
    args: Sequence[Any],
    backward_args: Sequence[Tensor | None],
) -> list[Tensor | None]:
    """A gradient for each real input. Without any, only differentiating is an error."""
    try:
        returned = cls.backward(context, *backward_args)
    except TORCH_ERRORS:
        return []
    gradients = returned if isinstance(returned, tuple) else (returned,)
    return [
        None if gradient is None else gradient.sum_to_size(x.shape).to(x.dtype)
        for x, gradient in zip(args, gradients, strict=False)
        if _is_real(x)
    ]
