"""Finds tensors that share memory. JAX arrays cannot, so a translation would untie them.

Sharing a storage is not enough. The weights of an LSTM, or of a mapped checkpoint, lie
side by side in one, and the column blocks of one matrix even interleave.
"""

import types
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from ..program import Names
from .errors import UntranslatableError


def check_weights(weights: Mapping[Names, Tensor]) -> None:
    """Refuses two weights that have an entry in common."""
    stored = [name for name, x in weights.items() if _has_memory(x)]
    stored.sort(key=lambda name: weights[name].data_ptr())
    reaching: list[Names] = []  # The earlier weights that end after this one starts.
    for name in stored:
        start = weights[name].data_ptr()
        reaching = [other for other in reaching if _end(weights[other]) > start]
        for other in reaching:
            if _overlap(weights[name], weights[other]):
                raise UntranslatableError(
                    f"has the weight `{name[-1]}` in the memory of {'.'.join(other)!r}, "
                    "and would get a separate copy",
                    "To keep them tied, use one Parameter in both places, and take any "
                    "view of it in `forward`. To untie them, give one a `.clone()`.",
                    can_stay_in_torch=False,
                ).at(name[:-1])
        reaching.append(name)


def check_constant(
    constant: Tensor, weights: Mapping[Names, Tensor], holder: Names
) -> None:
    """Refuses a tensor that code reads, if it is a view of a weight."""
    if not _has_memory(constant):
        return
    for name, weight in weights.items():
        if _has_memory(weight) and _overlap(constant, weight):
            raise UntranslatableError(
                f"reads a stored view of {'.'.join(name)!r}, which would not follow "
                "that weight",
                "Take the view in `forward`, or store a `.detach().clone()` of it.",
                can_stay_in_torch=False,
            ).at(holder)


def _has_memory(x: Tensor) -> bool:
    return x.layout == torch.strided and x.numel() > 0 and x.data_ptr() != 0


def _end(x: Tensor) -> int:
    """The address after a tensor's last byte."""
    axes = zip(x.shape, x.stride(), strict=True)
    last = sum((size - 1) * stride for size, stride in axes)
    return x.data_ptr() + (last + 1) * x.element_size()


def _overlap(a: Tensor, b: Tensor) -> bool:
    if a.device != b.device or _end(a) <= b.data_ptr() or _end(b) <= a.data_ptr():
        return False
    return bool(np.shares_memory(_addresses(a), _addresses(b)))


def _addresses(x: Tensor) -> np.ndarray:
    """An array with a tensor's layout. It may point to a GPU, so it must not be read."""
    width = x.element_size()
    interface = {
        "version": 3,
        "data": (x.data_ptr(), True),
        "typestr": f"|V{width}",
        "shape": tuple(x.shape),
        "strides": tuple(stride * width for stride in x.stride()),
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))
