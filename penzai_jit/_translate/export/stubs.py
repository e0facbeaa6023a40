"""Stands in for a module that stays in torch and cannot even be exported.

Its results' shapes come from a real call. A size that equals one of its arguments' is
taken to follow that. The parent checks each real result, so a wrong guess is an error.
"""

import collections
import copy
import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..program import Names
from .modules import Example, ModuleTree, modules_of
from .python_state import keeping_generators
from .symbols import hint_of
from .visits import with_slots, with_tensors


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
        results = collections.deque[Any]()
        Module.register_forward_hook(real[path], functools.partial(_keep, results))
        modules[path].forward = functools.partial(_like_next, results)
    args, kwargs = example.filled(example.tensors())
    with keeping_generators(), torch.no_grad():
        real[()](*args, **kwargs)


def _keep(results: Any, module: Module, args: object, result: object) -> None:
    results.append(copy.deepcopy(result))


def _like_next(results: Any, /, *args: object, **kwargs: object) -> object:
    given: list[Tensor] = []
    with_slots((args, kwargs), given)
    sizes = [pair for x in given for pair in enumerate(x.shape)]

    def size_like(axis: int, size: int) -> Any:
        equal = [(i, x) for i, x in sizes if hint_of(x) == size]
        same_axis = [x for i, x in equal if i == axis]
        return [*same_axis, *(x for _, x in equal if size > 1), size][0]

    def blank(x: Tensor) -> Tensor:
        shape = [size_like(*pair) for pair in enumerate(x.shape)]
        return torch.empty(shape, dtype=x.dtype, device=x.device)

    return with_tensors(results.popleft(), blank)
