"""A torch module without its weights."""

import contextlib
import copy
from collections.abc import Callable, Hashable, Iterator, Mapping

import torch
from torch import Tensor
from torch.nn import Module

from .._base.caches import BoundedCache
from .._base.exports import pickled
from .._signature import code
from .._signature.stamps import Sealed
from .base import keywords_of
from .calls import Task

Borrowed = tuple[Module, dict[str, Tensor]]
"""A copy of the module, and spare tensors for its parameters."""


def _tensors(module: Module, distinct: bool = True) -> Iterator[tuple[str, Tensor]]:
    yield from module.named_parameters(remove_duplicate=distinct)
    yield from module.named_buffers(remove_duplicate=distinct)


def _copy_with(module: Module, replace: Callable[[str, Tensor], Tensor]) -> Module:
    """A deep copy with other weights. Tied ones stay tied."""
    memo = {
        id(x): x.detach().clone()  # `deepcopy` refuses a tensor that was computed.
        for part in module.modules()
        for x in vars(part).values()
        if isinstance(x, torch.Tensor) and not x.is_leaf
    }
    with torch.inference_mode(False):
        for name, old in _tensors(module):
            new = replace(name, old)
            if isinstance(old, torch.nn.Parameter):
                new = torch.nn.Parameter(new, old.requires_grad)
            memo[id(old)] = new
        return copy.deepcopy(module, memo)


@pickled
class Skeleton(Sealed):
    """A private copy with its weights on the meta device."""

    def __init__(self, module: Module) -> None:
        super().__init__(module)
        self.keywords = keywords_of(module.forward)
        packages = {code.package_of(type(part).__module__) for part in module.modules()}
        self.is_stock = packages <= {"torch", "transformers"}
        """Whether a trial run tells for certain if it writes to its parameters."""
        self.dtypes = {name: x.dtype for name, x in _tensors(module)}
        first = {id(x): name for name, x in _tensors(module)}
        self.owners = {name: first[id(x)] for name, x in _tensors(module, False)}
        """For each name of a weight, the name under which the layer has it."""
        self._idle: dict[bool, list[Borrowed]] = {False: [], True: []}
        self.tasks = BoundedCache[Hashable, Task](64)

    @classmethod
    def of(cls, module: Module, title: str) -> "Skeleton":
        for name, x in _tensors(module):
            if torch.nn.parameter.is_lazy(x) or x.is_meta:
                raise ValueError(
                    f"The weight {name!r} of {title!r} has no value yet.\nLoad the "
                    "module's weights, or call a lazy module once, before converting "
                    "it."
                )
        return cls(_copy_with(module, lambda _, x: torch.empty_like(x, device="meta")))

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def _in_mode(self, module: Module, training: bool) -> Module:
        """Submodules keep their own modes, unless the layer's has been changed."""
        return module if module.training == training else module.train(training)

    def filled(self, weights: Mapping[str, Tensor], training: bool) -> Module:
        def fill(name: str, old: Tensor) -> Tensor:
            # Only the narrowing that JAX did is undone. A cast by the user stays.
            x = weights[name]
            was_narrowed = old.dtype.itemsize == 2 * x.dtype.itemsize >= 8
            return x.to(old.dtype) if was_narrowed else x

        return self._in_mode(_copy_with(self.__wrapped__, fill), training)

    def fresh(self, training: bool) -> Module:
        with torch.inference_mode(False):
            return self._in_mode(copy.deepcopy(self.__wrapped__), training)

    @contextlib.contextmanager
    def borrowed(self, training: bool) -> Iterator[Borrowed]:
        """A copy that no other thread uses.

        `functional_call` changes a module while it runs.
        """
        idle = self._idle[training]
        try:
            pair = idle.pop()
        except IndexError:
            pair = self.fresh(training), {}
        yield pair
        idle.append(pair)
