"""Reads the `pz.Selection` that a tool is given: its model, and its places in that."""

import functools
import gc
import types
from collections.abc import Iterable, Sequence
from typing import Any

import jax
from penzai import pz

from .._base.sequences import are_identical
from .._signature.snapshot import Snapshot, SnapshotKey
from .._signature.traced_code import NO_CODE
from .._tree import nodes
from .._tree.places import Place, until
from .._tree.selection import KeyPath, PathSelection, step_of
from .._tree.variables import nnx_value, split_variable


def check_selection(tool: str, selection: object) -> None:
    if not isinstance(selection, pz.Selection):
        raise TypeError(
            f"pj.{tool} takes a selection, not a {type(selection).__name__}.\nMake "
            "one, such as `pz.select(model).at_instances_of(pz.nn.Softmax)`."
        )
    if selection.is_empty():
        raise ValueError(
            f"The selection is empty, so pj.{tool} has nothing to work on.\nDisplay "
            "the model to see which types and paths it has."
        )


def places_of(tool: str, tree: object, keypaths: Iterable[KeyPath]) -> list[Place]:
    """The places that a selection's key paths lead to."""
    root = Place(tree)
    places = []
    children = functools.cache(lambda place: {x.step: x for x in place.children()})
    for keypath in keypaths:
        place = root
        for key in map(step_of, keypath):
            if key not in children(place):
                raise ValueError(
                    f"pj.{tool} cannot follow the step {key} into a "
                    f"{type(place.node).__name__}.\nSelect a node that holds it."
                )
            place = children(place)[key]
        places.append(place)
    return places


def layers_of(tool: str, tree: object, keypaths: Iterable[KeyPath]) -> list[Place]:
    sites = places_of(tool, tree, keypaths)
    for site in sites:
        if not callable(site.node):
            raise TypeError(
                f"pj.{tool} needs layers, but {site.path or 'the model'} is a "
                f"{type(site.node).__name__}.\nSelect the layer that holds it."
            )
    return sites


def model_of(selection: pz.Selection[Any]) -> Any:
    """The tree that a selection was made in.

    Selecting has copied all NNX variables outside the selected nodes, and has made
    several of one that was shared. So here all are copied, and shared as they were. Our
    own selections copy none.
    """
    is_whole_model = () in selection.selected_by_path
    copied_nothing = is_whole_model or isinstance(selection, PathSelection)
    if copied_nothing or not nodes.is_nnx_loaded():
        return selection.deselect()

    def restored(_: Place, node: object) -> object:
        return _tied_again(node) if nodes.is_nnx_module_type(type(node)) else node

    model = selection.apply(lambda node: Place(node).rebuild(_copied))
    leaves = _leaves_for_jax(model)
    arrays = _array_ids([x for x in leaves if nodes.is_nnx_variable_type(type(x))])
    # Then no variable was shared, and a bound method has kept none from being copied.
    if len(set(arrays)) == len(arrays) and types.MethodType not in map(type, leaves):
        return model
    model = selection.deselect()
    outermost = until(lambda node: nodes.is_nnx_module_type(type(node)))
    return Place(Place(model, split=outermost).rebuild(restored)).rebuild(_copied)


def _copied(_: Place, node: Any) -> object:
    if not nodes.is_nnx_variable_type(type(node)):
        return node
    parts = split_variable(node)
    return parts.join(parts.children)


def model_with_own_state(selection: pz.Selection[Any]) -> Any:
    """As `model_of`, with copies of the NNX variables even if selecting made none."""
    model = model_of(selection)
    if isinstance(selection, PathSelection) and nodes.is_nnx_loaded():
        classes = set(map(type, _leaves_for_jax(model)))
        if types.MethodType in classes or any(map(nodes.is_nnx_variable_type, classes)):
            return Place(model).rebuild(_copied)
    return model


def are_of_one_model(selections: Sequence[pz.Selection[Any]]) -> bool:
    first, *others = [selection.deselect() for selection in selections]
    return all(_are_copies(first, other) for other in others)


def _are_copies(a: object, b: object) -> bool:
    """Whether two trees are copies of one model, which have the very same weights."""
    if a is b:
        return True
    parts = nodes.split(a)
    other = nodes.split(b)
    if parts is None or other is None:
        if parts or other:
            return False
        # JAX looks into an NNX variable, which may be a copy.
        return are_identical(jax.tree.leaves(a), jax.tree.leaves(b))
    if parts.kind.cls is not other.kind.cls or parts.steps() != other.steps():
        return False
    if not are_identical(parts.statics, other.statics):
        if _content(parts.statics) is not _content(other.statics):
            return False
    return all(map(_are_copies, parts.children, other.children))


def _content(statics: Sequence[object]) -> SnapshotKey:
    return Snapshot([tuple(statics)], (), {}, NO_CODE).key


def _leaves_for_jax(tree: object) -> list[object]:
    """A tree's leaves and bound methods, found without making a `Place` for each."""
    parts = None if type(tree) is types.MethodType else nodes.split(tree)
    if parts is None:
        return [tree]
    return [leaf for child in parts.children for leaf in _leaves_for_jax(child)]


def _nnx_variables(module: object) -> list[Any]:
    leaves = (place.node for place in Place(module).leaves())
    return [x for x in leaves if nodes.is_nnx_variable_type(type(x))]


def _tied_again(copy: object) -> object:
    """A copy of a module, with one variable wherever the original has one.

    Two variables with one array were either one, or were made from the same array. Only
    the original tells which, and nothing but the garbage collector leads back to it.
    """
    variables = _nnx_variables(copy)
    arrays = _array_ids(variables)
    if len(set(arrays)) == len(arrays):
        return copy
    cls = type(copy)
    # Each instance refers to its class.
    instances = [x for x in gc.get_referrers(cls) if type(x) is cls]
    candidates = [variables]
    for other in map(_nnx_variables, instances):
        if _array_ids(other) == arrays:
            candidates.append(other)
    originals = min(candidates, key=lambda x: len(set(map(id, x))))
    tied = dict(zip(map(id, variables), originals, strict=True))
    return Place(copy).rebuild(lambda _, x: tied.get(id(x), x))


def _array_ids(variables: list[Any]) -> list[int]:
    return [id(nnx_value(variable)) for variable in variables]
