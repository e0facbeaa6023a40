"""Stands in for a module that stays in torch and cannot even be exported.

Its results' shapes come from a real call. A size that equals one of its arguments' is
taken to follow that. The parent checks each real result, so a wrong guess is an error.
"""

import collections
import copy
import functools
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import Module

from ..program import Names
from .modules import Example, ModuleTree, modules_of
from .python_state import keeping_generators
from .symbols import TorchNumber, hint_of
from .visits import with_slots, with_tensors

_Results = collections.deque[object]
"""What a module returned in each of its real calls."""


def install(
    tree: ModuleTree,
    modules: Mapping[Names, Module],
    example: Example,
    paths: frozenset[Names],
) -> None:
    """Replaces the `forward` of these modules of a private copy."""
    if not paths:
        return
    real = modules_of(tree.private_copy({}))
    for path in paths:
        results = _Results()
        Module.register_forward_hook(real[path], functools.partial(_keep, results))
        modules[path].forward = functools.partial(_like_next, results)
    args, kwargs = example.filled(example.tensors())
    with keeping_generators(), torch.no_grad():
        real[()](*args, **kwargs)


def _keep(results: _Results, module: Module, args: object, result: object) -> None:
    results.append(copy.deepcopy(result))


def _like_next(results: _Results, /, *args: object, **kwargs: object) -> object:
    """Empty tensors in the shapes of the next real result."""
    tensors: list[Tensor] = []
    with_slots((args, kwargs), tensors)
    argument_sizes = [pair for x in tensors for pair in enumerate(x.shape)]

    def size_like(axis: int, size: int) -> TorchNumber:
        """An equal size of an argument, if possible along the same axis."""
        equal = [(i, symbol) for i, symbol in argument_sizes if hint_of(symbol) == size]
        for argument_axis, symbol in equal:
            if argument_axis == axis:
                return symbol
        return equal[0][1] if equal and size > 1 else size

    def blank(x: Tensor) -> Tensor:
        shape = [size_like(axis, size) for axis, size in enumerate(x.shape)]
        return torch.empty(shape, dtype=x.dtype, device=x.device)

    return with_tensors(results.popleft(), blank)
