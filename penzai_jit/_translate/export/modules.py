"""What is translated: a module's submodules and weights, and an example call."""

import copy
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..._base.aliases import Args, Kwargs
from ..._base.internals import HOOK_TABLES
from ..._foreign.torch_loan import copy_memo, is_custom
from ..._foreign.torch_skeleton import check_weight
from ..._interop.convert import library_of
from ..program import Forward, Forwards, Names
from ..structure import as_static, split
from . import overlaps, python_state
from .visits import with_tensors


def path_of(name: str) -> Names:
    return tuple(name.split(".")) if name else ()


def modules_of(root: Module) -> dict[Names, Module]:
    """Each module once, by the first of its names."""
    return {path_of(name): module for name, module in root.named_modules()}


class ModuleTree:
    """The user's module, which is only read.

    Attributes:
        places: The module at each path, so that a shared one is there several times.
        module_names: For each path, the first that leads to the same module.
        weights: Each parameter and buffer once, by the first of its names.
        weight_names: For each name of a weight, the first.
        kept: The first names of the modules that stay in torch.
    """

    def __init__(self, root: Module, kept: Sequence[Names]) -> None:
        self.root = root
        every = root.named_modules(remove_duplicate=False)
        self.places = {path_of(name): module for name, module in every}
        self.module_names = _first_names(self.places)
        tensors = {
            path_of(name): x
            for listed in (root.named_parameters, root.named_buffers)
            for name, x in listed(remove_duplicate=False)
        }
        self.weight_names = _first_names(tensors)
        self.weights = {name: tensors[name] for name in self.weight_names.values()}
        self.kept = frozenset(self.module_names[path] for path in kept)

    def check(self) -> None:
        for name, x in self.weights.items():
            check_weight(x, f"The weight {'.'.join(name)!r}")
        overlaps.check_weights(self.weights)
        for path, module in self.places.items():
            if isinstance(module, torch.jit.ScriptModule) and not self.is_in_torch(
                path
            ):
                raise TypeError(
                    f"The module {'.'.join(path)!r} is TorchScript, which has no "
                    "Python code to export.\nUse the module that it was scripted from, "
                    "or name it in `in_torch`."
                )
            if not self.is_in_torch(path):
                python_state.check_hooks(path, module)

    def is_in_torch(self, path: Names) -> bool:
        """Whether a module or a weight is one that stays in torch, or is inside one."""
        above = (path[:end] for end in range(len(path) + 1))
        return any(self.module_names.get(x) in self.kept for x in above)

    def private_copy(self, stand_ins: Mapping[int, Tensor]) -> Module:
        """A copy without the user's hooks on the modules that stay in torch.

        A weight is copied too, unless `stand_ins` has a tensor for its id.
        """
        memo = copy_memo(self.root.modules(), ()) | dict(stand_ins)
        for path, module in self.places.items():
            for table in (
                vars(module)[x] for x in HOOK_TABLES if self.is_in_torch(path)
            ):
                kept = {k: x for k, x in table.items() if not is_custom(x)}
                memo[id(table)] = type(table)(kept)
        return copy.deepcopy(self.root, memo)

    def forwards(self, path: Names, variants: Sequence[Forward]) -> Forwards:
        listed = inspect.signature(self.places[path].forward).parameters.values()
        positional = [x.name for x in listed if x.kind < x.VAR_POSITIONAL]
        defaults = {x.name: as_static(x.default) for x in listed}
        simple = {name: x for name, (x, is_exact) in defaults.items() if is_exact}
        return Forwards(tuple(positional), simple, variants)


def _first_names(named: dict[Names, Any]) -> dict[Names, Names]:
    first: dict[int, Names] = {}
    return {name: first.setdefault(id(x), name) for name, x in named.items()}


class Example:
    """The arguments of one call, in containers of our own."""

    def __init__(self, args: Args, kwargs: Kwargs) -> None:
        self._tree = args, kwargs

    def check(self) -> None:
        for root, tree in zip(("args", "kwargs"), self._tree, strict=True):
            for path, x in _leaves(tree, root):
                if isinstance(x, Tensor) or as_static(x)[1]:
                    continue
                fix = "Pass tensors, numbers and strings, in tuples, lists and dicts."
                if library_of(x):
                    fix = 'Convert the example with `pj.convert(example, "torch")`.'
                raise TypeError(
                    f"The example's {path} is a {type(x).__name__}, which a translated "
                    f"model cannot take.\n{fix}"
                )

    def _given(self) -> list[Tensor]:
        return tensors_in(self._tree)

    def tensors(self) -> list[Tensor]:
        """Copies, or the export would merge two arguments that are one tensor."""
        layout = torch.contiguous_format
        with torch.inference_mode(False):
            return [x.detach().clone(memory_format=layout) for x in self._given()]

    def filled(self, arrays: Sequence[Any]) -> tuple[Args, Kwargs]:
        """The arguments with these in place of their tensors."""
        left, memo = iter(arrays), {id(x): x for x in self._given()}
        return with_tensors(copy.deepcopy(self._tree, memo), lambda _: next(left))

    def has_one_row(self) -> bool:
        return any(x.shape[:1] == (1,) for x in self._given())

    def neighbours(self) -> list["Example"]:
        """Code often has a branch for a size of 1. These examples take the other one.

        They have 2 for 1 along any of the axes, or one row for several.
        """
        tensors, found = self._given(), [self]
        for axis in range(max((x.ndim for x in tensors), default=0)):
            sizes = [x.shape[axis] for x in tensors if x.ndim > axis]
            if 1 in sizes:
                found += [x._resized(axis, 1, 2) for x in found]
            elif axis == 0 and sizes[0]:
                found.append(self._resized(axis, sizes[0], 1))
        return found[1:]

    def _resized(self, axis: int, old: int, new: int) -> "Example":
        def resized(x: Tensor) -> Tensor:
            if x.shape[axis : axis + 1] != (old,):
                return x
            return torch.cat([x.narrow(axis, 0, 1)] * new, axis)

        return Example(*self.filled([*map(resized, self._given())]))


def tensors_in(tree: object) -> list[Tensor]:
    return [x for _, x in _leaves(tree, "") if isinstance(x, Tensor)]


def _leaves(tree: object, path: str) -> Iterator[tuple[str, object]]:
    if (parts := split(tree)) is None:
        yield path, tree
        return
    for step, item in zip(parts.steps(), parts.items, strict=True):
        yield from _leaves(item, path + step)
