"""Builds the tree of layers from the forwards and the module's weights."""

import collections
import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import torch
from penzai import pz
from torch.nn import Module

from ..._base.progress import progress
from ..._foreign.torch_layer import FromTorch
from ..._interop.convert import convert
from ..._signature import code
from ..layer import TorchBlock, TorchLayer, choose
from ..matching import MismatchError
from ..ops.table import dtype_named
from ..program import Names
from .check.comparing import compare
from .check.in_torch import run_in_torch
from .cutting import Translation, cut
from .errors import TORCH_ERRORS, UntranslatableError
from .exporting import export
from .modules import Example, ModuleTree
from .operations import dtype_name

_CONTAINERS = torch.nn.ModuleDict, torch.nn.ModuleList, torch.nn.Sequential


def translate(module: Module, example: Example, kept: Sequence[Names]) -> TorchLayer:
    tree, translation = ModuleTree(module, kept), Translation()
    example.check()
    with progress("Translating", 5, "step") as bar:
        try:
            tree.check()
            # This comes first, or a global cache would be filled with fake tensors.
            expected = run_in_torch(tree, example)
            exported = export(tree, example)
            bar.done += 1
            cut(tree, exported, translation)
            bar.done += 1
            _add_neighbours(tree, example, translation)
            bar.done += 1
            model = _Assembly(tree, translation).layer_at(())
            bar.done += 1
            compare(tree, example, model, expected)
        except UntranslatableError as error:
            raise error.explained(module) from error.__cause__
    return model


def _add_neighbours(
    tree: ModuleTree, example: Example, translation: Translation
) -> None:
    """Exports the other side of a size of 1, if the first export does not cover it."""
    for other in example.neighbours():
        shapes = [
            jax.ShapeDtypeStruct(x.shape, dtype_named(dtype_name(x)))
            for x in other.tensors()
        ]
        forwards = tree.forwards((), [*translation.forwards[()].values()])
        try:
            choose(forwards, *other.filled(shapes))
        except MismatchError:
            # If the module cannot take that shape, such a call stays an error.
            with contextlib.suppress(*TORCH_ERRORS):
                cut(tree, export(tree, other), translation)


class _Assembly:
    def __init__(self, tree: ModuleTree, translation: Translation) -> None:
        self._tree, self._translation = tree, translation
        self._variables: dict[Names, Any] = {}
        self._constants: dict[int, jax.Array] = {}
        # A conversion holds its tensor twice, so the largest come while there is room.
        for name, _ in sorted(tree.weights.items(), key=lambda x: -x[1].nbytes):
            if not tree.is_in_torch(name):
                self._variable(name)
        self._members = collections.defaultdict[Names, list[Names]](list)
        for path in (*tree.weight_names, *tree.places):
            if path:
                self._members[path[:-1]].append(path)

    def layer_at(self, path: Names, is_block: bool = False) -> Any:
        tree, module = self._tree, self._tree.places[path]
        if tree.is_in_torch(path):
            return self._in_torch(tree.module_names[path])
        own = self._members[path]
        children = [x for x in own if x in tree.places]
        blocks = _block_classes(module, [tree.places[x] for x in children])
        constants = self._translation.constants.get(path, ())
        variants = self._translation.forwards.get(path, {}).values()
        return (TorchBlock if is_block else TorchLayer)(
            name=".".join(tree.module_names[path]),
            kind=type(module).__name__,
            weights=collections.OrderedDict(
                (x[-1], self._variable(x)) for x in own if x in tree.weight_names
            ),
            children=collections.OrderedDict(
                (x[-1], self.layer_at(x, type(tree.places[x]) in blocks))
                for x in children
            ),
            constants=tuple(map(self._constant, constants)),
            forwards=tree.forwards(path, [*variants]),
        )

    def _constant(self, x: torch.Tensor) -> jax.Array:
        if id(x) not in self._constants:
            self._constants[id(x)] = convert(x, "jax")
        return self._constants[id(x)]

    def _variable(self, path: Names, value: jax.Array | None = None) -> Any:
        if (first := self._tree.weight_names[path]) not in self._variables:
            x = self._tree.weights[first]
            is_trained = isinstance(x, torch.nn.Parameter) and x.requires_grad
            kind = pz.Parameter if is_trained else pz.StateVariable
            if value is None:  # Without the wait, the copies on the way would pile up.
                value = convert(x, "jax").block_until_ready()
            self._variables[first] = kind(value=value, label=".".join(first))
        return self._variables[first]

    def _in_torch(self, path: Names) -> FromTorch:
        """With the model's own variables, so that labels and ties are as elsewhere."""
        layer = FromTorch.from_module(self._tree.places[path], ".".join(path))
        parameters, buffers = (
            {n: self._variable((*path, *n.split(".")), x.value) for n, x in own.items()}
            for own in (layer.parameters, layer.buffers)
        )
        return dataclasses.replace(layer, parameters=parameters, buffers=buffers)


def _block_classes(parent: Module, children: Sequence[Module]) -> set[type]:
    """The classes that repeat in a container. One of torch's leaves is too small."""
    counts = collections.Counter(
        type(x)
        for x in children
        if code.package_of(type(x).__module__) != "torch"
        or any(True for _ in x.children())
    )
    is_container = isinstance(parent, _CONTAINERS)
    return {cls for cls, count in counts.items() if count > 1 and is_container}
