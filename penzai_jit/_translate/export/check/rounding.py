"""Runs torch as if it rounded differently, to learn what rounding alone can change.

No fixed tolerance tells a fault from rounding: one last bit can decide an `argmax`, or
be all that a subtraction leaves. So each value is moved by a little more than two
libraries would disagree on, and equal entries are sorted in another order.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...._base.aliases import Args, Kwargs
from ...._base.internals import writes_to
from ..modules import tensors_in
from ..visits import with_tensors

_DIM_POSITIONS = {
    getattr(owner, name): position
    for owner in (torch, Tensor)
    for name, position in {"argsort": 1, "kthvalue": 2, "sort": 1, "topk": 2}.items()
}
"""The functions that may order equal entries in any way, and where they take `dim`."""

_OFF_NEAR_ZERO = frozenset(
    {
        "binary_cross_entropy_with_logits",
        "celu",
        "cross_entropy",
        "elu",
        "gelu",
        "log_sigmoid",
        "log_softmax",
        "selu",
        "tanhshrink",
    }
)
"""These add 1 or subtract on the way, so that a tiny result has no correct digit."""


def absolute_error_of(x: Tensor) -> float:
    """What such a function may be off by. torch computes it in at least 32 bits."""
    return 32 * torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps


def precision_of(x: Tensor) -> float:
    """The relative size of the last bit that both libraries compute."""
    # JAX is asked for its full precision. torch's setting is global, and the user's.
    if x.dtype == torch.float32 and x.device.type != "cpu":
        return torch.finfo(torch.bfloat16).eps
    return torch.finfo(x.dtype).eps


def is_inexact(x: Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


class Rounding:
    """The disturbances of one run.

    The runs 0 and 1 have opposite ones, as do 2 and 3, and so on. So one of each pair
    crosses a threshold that is near, on whichever side that lies.
    """

    def __init__(self, run: int) -> None:
        self._generator = torch.Generator().manual_seed(run // 2)
        self._is_opposite = run % 2 == 1

    def disturbed(self, x: Tensor, offset: float = 0.0) -> Tensor:
        """A copy with other last bits, and moved by up to `offset` besides."""
        if not is_inexact(x):
            return x.clone()
        precision = precision_of(x)
        size = precision * (2 if precision > 1e-4 else 32)
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        shares = torch.rand(x.shape, generator=self._generator, device="cpu") * 2 - 1
        if self._is_opposite:
            shares = -shares
        shares = shares.to(wide)
        moved = wide * (1 + size * shares) + offset * shares
        # XLA takes the numbers below the normal range for zero.
        moved = moved * (moved.abs() >= torch.finfo(wide.dtype).tiny)
        return torch.empty_like(x).copy_(moved)

    def call(
        self, function: Callable[..., object], args: Args, kwargs: Kwargs
    ) -> object:
        """Calls one of torch's functions, and disturbs what that has computed."""
        if function in _DIM_POSITIONS and args and not kwargs.get("stable"):
            return self._with_ties_shuffled(function, args, kwargs)
        operands = [x for x in tensors_in((args, kwargs)) if _is_dense_float(x)]
        writes = {id(x): writes_to(x) for x in operands if not x.is_inference()}
        result = function(*args, **kwargs)
        is_off_near_zero = getattr(function, "__name__", "") in _OFF_NEAR_ZERO

        def replaced(x: Tensor) -> Tensor:
            if not _is_dense_float(x):
                return x
            offset = absolute_error_of(x) if is_off_near_zero else 0.0
            if id(x) in writes and writes[id(x)] != writes_to(x):
                x.data.copy_(self.disturbed(x.data, offset))
            is_view = any(x.untyped_storage() is y.untyped_storage() for y in operands)
            # A mask of ones, or an `arange`, is the same in any library.
            is_exact = not (operands or x.is_complex() or x.frac().any())
            return x if is_view or is_exact else self.disturbed(x, offset)

        return with_tensors(result, replaced)

    def _with_ties_shuffled(
        self, function: Callable[..., Any], args: Args, kwargs: Kwargs
    ) -> object:
        x: Tensor = args[0]
        position = _DIM_POSITIONS[function]
        dim = args[position] if len(args) > position else kwargs.get("dim", -1)
        if x.ndim == 0:
            return function(*args, **kwargs)
        order = torch.randperm(x.shape[dim], generator=self._generator, device="cpu")
        if self._is_opposite:
            order = order.flip(0)
        order = order.to(x.device)
        result = function(x.index_select(dim, order), *args[1:], **kwargs)
        if isinstance(result, Tensor):
            return order[result]
        return type(result)((result.values, order[result.indices]))


def _is_dense_float(x: Tensor) -> bool:
    return is_inexact(x) and x.layout == torch.strided
