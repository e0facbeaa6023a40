"""What is translated: a module's submodules and weights, and an example call."""

import copy
import inspect
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import Module

from ..._base.aliases import Args, Kwargs
from ..._base.internals import HOOK_TABLES
from ..._foreign.torch_borrowing import copy_memo, is_custom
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
        modules = root.named_modules(remove_duplicate=False)
        self.places = {path_of(name): module for name, module in modules}
        self.module_names = _first_names(self.places)
        parameters = root.named_parameters(remove_duplicate=False)
        buffers = root.named_buffers(remove_duplicate=False)
        tensors = {path_of(name): x for name, x in (*parameters, *buffers)}
        self.weight_names = _first_names(tensors)
        self.weights = {name: tensors[name] for name in self.weight_names.values()}
        self.kept = frozenset(self.module_names[path] for path in kept)

    def check(self) -> None:
        """Refuses what can be seen without running the module."""
        for name, x in self.weights.items():
            check_weight(x, f"The weight {'.'.join(name)!r}")
        overlaps.check_weights(self.weights)
        for path, module in self.places.items():
            if self.is_in_torch(path):
                continue
            if isinstance(module, torch.jit.ScriptModule):
                raise TypeError(
                    f"The module {'.'.join(path)!r} is TorchScript, which has no "
                    "Python code to export.\nUse the module that it was scripted from, "
                    "or name it in `in_torch`."
                )
            python_state.check_hooks(path, module)

    def is_in_torch(self, path: Names) -> bool:
        """Whether a module or a weight is one that stays in torch, or is inside one."""
        prefixes = (path[:end] for end in range(len(path) + 1))
        return any(self.module_names.get(prefix) in self.kept for prefix in prefixes)

    def private_copy(self, stand_ins: Mapping[int, Tensor]) -> Module:
        """A copy without the user's hooks on the modules that stay in torch.

        A weight is copied too, unless `stand_ins` has a tensor for its id.
        """
        memo = copy_memo(self.root.modules(), ()) | dict(stand_ins)
        for path, module in self.places.items():
            if not self.is_in_torch(path):
                continue
            for table_name in HOOK_TABLES:
                table = vars(module)[table_name]
                stock = {
                    key: hook for key, hook in table.items() if not is_custom(hook)
                }
                memo[id(table)] = type(table)(stock)
        return copy.deepcopy(self.root, memo)

    def forwards(self, path: Names, variants: Sequence[Forward]) -> Forwards:
        """`variants`, with the names and defaults of that module's arguments."""
        positional = []
        defaults = {}
        signature = inspect.signature(self.places[path].forward)
        for name, parameter in signature.parameters.items():
            if parameter.kind < parameter.VAR_POSITIONAL:
                positional.append(name)
            default, is_exact = as_static(parameter.default)
            if is_exact:
                defaults[name] = default
        return Forwards(tuple(positional), defaults, variants)


def _first_names(named: Mapping[Names, object]) -> dict[Names, Names]:
    """For each name, the first that the same object has."""
    by_id: dict[int, Names] = {}
    return {name: by_id.setdefault(id(value), name) for name, value in named.items()}


class Example:
    """The arguments of one call, in containers of our own."""

    def __init__(self, args: Args, kwargs: Kwargs) -> None:
        self._tree = (args, kwargs)

    def check(self) -> None:
        for root, tree in zip(("args", "kwargs"), self._tree, strict=True):
            for path, leaf in _leaves(tree, root):
                if isinstance(leaf, Tensor) or as_static(leaf)[1]:
                    continue
                fix = "Pass tensors, numbers and strings, in tuples, lists and dicts."
                if library_of(leaf):
                    fix = 'Convert the example with `pj.convert(example, "torch")`.'
                raise TypeError(
                    f"The example's {path} is a {type(leaf).__name__}, which a "
                    f"translated model cannot take.\n{fix}"
                )

    def _originals(self) -> list[Tensor]:
        return tensors_in(self._tree)

    def tensors(self) -> list[Tensor]:
        """Copies, or the export would merge two arguments that are one tensor."""
        layout = torch.contiguous_format
        with torch.inference_mode(False):
            return [x.detach().clone(memory_format=layout) for x in self._originals()]

    def filled(self, arrays: Sequence[object]) -> tuple[Args, Kwargs]:
        """The arguments with these in place of their tensors."""
        remaining = iter(arrays)
        memo = {id(x): x for x in self._originals()}
        return with_tensors(copy.deepcopy(self._tree, memo), lambda _: next(remaining))

    def has_one_row(self) -> bool:
        return any(x.shape[:1] == (1,) for x in self._originals())

    def neighbours(self) -> list["Example"]:
        """Code often has a branch for a size of 1. These examples take the other one.

        They have 2 for 1 along any of the axes, or one row for several.
        """
        tensors = self._originals()
        examples = [self]
        for axis in range(max((x.ndim for x in tensors), default=0)):
            sizes = [x.shape[axis] for x in tensors if x.ndim > axis]
            if 1 in sizes:
                examples += [
                    example._resized(axis, old=1, new=2) for example in examples
                ]
            elif axis == 0 and sizes[0]:
                examples.append(self._resized(axis, old=sizes[0], new=1))
        return examples[1:]

    def _resized(self, axis: int, *, old: int, new: int) -> "Example":
        def resized(x: Tensor) -> Tensor:
            if x.shape[axis : axis + 1] != (old,):
                return x
            return torch.cat([x.narrow(axis, 0, 1)] * new, axis)

        args, kwargs = self.filled([resized(x) for x in self._originals()])
        return Example(args, kwargs)


def tensors_in(tree: object) -> list[Tensor]:
    return [x for _, x in _leaves(tree, "") if isinstance(x, Tensor)]


def _leaves(tree: object, path: str) -> Iterator[tuple[str, object]]:
    parts = split(tree)
    if parts is None:
        yield path, tree
        return
    for step, item in zip(parts.steps(), parts.items, strict=True):
        yield from _leaves(item, path + step)
