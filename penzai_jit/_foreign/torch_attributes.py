"""Takes the tensors in a module's plain attributes to the device where it runs.

`Module.to` would move only parameters and buffers.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .._base.sequences import are_identical


def _on(x: Tensor, device: torch.device) -> Tensor:
    return x if isinstance(x, torch.nn.Parameter) else x.to(device)


def _replace(parts: Iterable[Module], replace: Callable[[Tensor], Tensor]) -> None:
    """A list is changed in place, as a hook may hold it too."""

    def replaced(value: Any) -> object:
        if type(value) not in (tuple, list):
            return replace(value) if isinstance(value, Tensor) else value
        items = [replace(x) if isinstance(x, Tensor) else x for x in value]
        if are_identical(items, value):
            return value
        if type(value) is tuple:
            return tuple(items)
        value[:] = items
        return value

    for part in parts:
        state = part.__dict__
        state.update({name: replaced(value) for name, value in state.items()})


def move_tensors(module: Module, device: torch.device) -> None:
    """For a module that is our own copy."""
    _replace(module.modules(), lambda x: _on(x, device))


@contextlib.contextmanager
def tensors_visiting(parts: Iterable[Module], device: torch.device) -> Iterator[None]:
    """For the user's module. It gets its own tensors back, with what was written."""
    copies: dict[int, tuple[Tensor, Tensor]] = {}

    def moved(x: Tensor) -> Tensor:
        if id(x) not in copies:
            copies[id(x)] = x, _on(x, device)
        return copies[id(x)][1]

    try:
        parts = list(parts)
        _replace(parts, moved)
        yield
    finally:
        pairs = [
            (original, copy)
            for original, copy in copies.values()
            if copy is not original
        ]
        if originals := {id(copy): original for original, copy in pairs}:
            _replace(parts, lambda x: originals.get(id(x), x))
        for original, copy in pairs:
            back = copy.detach().to(original.device)
            if original.shape != back.shape:
                original.data = back
            elif original.layout == torch.strided and not torch.equal(original, back):
                original.data.copy_(back)
