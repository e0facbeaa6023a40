"""Builds the tree of layers from the forwards and the module's weights."""

import collections
import contextlib
import dataclasses
from collections.abc import Sequence
from typing import TypeAlias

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

_CONTAINERS = (torch.nn.ModuleDict, torch.nn.ModuleList, torch.nn.Sequential)

_Variable: TypeAlias = pz.Parameter[jax.Array] | pz.StateVariable[jax.Array]


def translate(module: Module, example: Example, kept: Sequence[Names]) -> TorchLayer:
    """Translates a module, apart from the submodules at the paths `kept`."""
    tree = ModuleTree(module, kept)
    translation = Translation()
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
        args, kwargs = other.filled(shapes)
        forwards = tree.forwards((), list(translation.forwards[()].values()))
        try:
            choose(forwards, args, kwargs)
        except MismatchError:
            # If the module cannot take that shape, such a call stays an error.
            with contextlib.suppress(*TORCH_ERRORS):
                cut(tree, export(tree, other), translation)


class _Assembly:
    """Makes the layers of one model, with one variable for each weight."""

    def __init__(self, tree: ModuleTree, translation: Translation) -> None:
        self._tree = tree
        self._translation = translation
        self._variables: dict[Names, _Variable] = {}
        self._constants: dict[int, jax.Array] = {}
        # A conversion holds its tensor twice, so the largest come while there is room.
        for name in sorted(tree.weights, key=lambda name: -tree.weights[name].nbytes):
            if not tree.is_in_torch(name):
                self._variable(name)
        # The paths of each module's own weights and children.
        self._members = collections.defaultdict[Names, list[Names]](list)
        for path in (*tree.weight_names, *tree.places):
            if path:
                self._members[path[:-1]].append(path)

    def layer_at(self, path: Names, *, is_block: bool = False) -> TorchLayer:
        tree = self._tree
        members = self._members[path]
        weights = collections.OrderedDict(
            (member[-1], self._variable(member))
            for member in members
            if member in tree.weight_names
        )
        constants = self._translation.constants.get(path, ())
        variants = self._translation.forwards.get(path, {}).values()
        layer_class = TorchBlock if is_block else TorchLayer
        return layer_class(
            name=".".join(tree.module_names[path]),
            kind=type(tree.places[path]).__name__,
            weights=weights,
            children=self._children_of(path),
            constants=tuple(map(self._constant, constants)),
            forwards=tree.forwards(path, list(variants)),
        )

    def _children_of(self, parent: Names) -> collections.OrderedDict[str, pz.nn.Layer]:
        tree = self._tree
        paths = [member for member in self._members[parent] if member in tree.places]
        modules = [tree.places[path] for path in paths]
        block_classes = _block_classes(tree.places[parent], modules)
        children = collections.OrderedDict[str, pz.nn.Layer]()
        for path, module in zip(paths, modules, strict=True):
            if tree.is_in_torch(path):
                children[path[-1]] = self._in_torch(tree.module_names[path])
            else:
                is_block = type(module) in block_classes
                children[path[-1]] = self.layer_at(path, is_block=is_block)
        return children

    def _constant(self, x: torch.Tensor) -> jax.Array:
        if id(x) not in self._constants:
            self._constants[id(x)] = convert(x, "jax")
        return self._constants[id(x)]

    def _variable(self, path: Names, value: jax.Array | None = None) -> _Variable:
        """A weight's variable. `value` is the weight in JAX, if that is at hand."""
        first_name = self._tree.weight_names[path]
        if first_name not in self._variables:
            x = self._tree.weights[first_name]
            is_trained = isinstance(x, torch.nn.Parameter) and x.requires_grad
            kind = pz.Parameter if is_trained else pz.StateVariable
            if value is None:  # Without the wait, the copies on the way would pile up.
                value = convert(x, "jax").block_until_ready()
            self._variables[first_name] = kind(value=value, label=".".join(first_name))
        return self._variables[first_name]

    def _in_torch(self, path: Names) -> FromTorch:
        """A `FromTorch` with the model's variables, so labels and ties are kept."""
        layer = FromTorch.from_module(self._tree.places[path], ".".join(path))

        def of_the_model(variables: dict[str, _Variable]) -> dict[str, _Variable]:
            return {
                name: self._variable((*path, *name.split(".")), variable.value)
                for name, variable in variables.items()
            }

        return dataclasses.replace(
            layer,
            parameters=of_the_model(layer.parameters),
            buffers=of_the_model(layer.buffers),
        )


def _block_classes(parent: Module, children: Sequence[Module]) -> set[type]:
    """The classes that repeat in a container. One of torch's leaves is too small."""
    if not isinstance(parent, _CONTAINERS):
        return set()
    counts = collections.Counter(
        type(child)
        for child in children
        if code.package_of(type(child).__module__) != "torch" or list(child.children())
    )
    return {cls for cls, count in counts.items() if count > 1}
