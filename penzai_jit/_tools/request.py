"""Checks what the tools take: `(layer, args, kwargs)` or a selection."""

import functools
import gc
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from penzai import pz

from .._base.errors import expect
from .._base.features import is_feature
from .._call.steps import PreparedCall, Purpose
from .._tree import nodes
from .._tree.places import Place, until
from .._tree.variables import nnx_value, split_variable
from .._wrappers.access import prepare, with_model_inside
from .._wrappers.wrapper import Wrapper

Keywords = Mapping[str, object] | None


def with_checked_arguments(model: Any, args: object, kwargs: object) -> Any:
    """The model to call, in the same wrappers, once it has checked its arguments."""
    if type(args) is not tuple or not isinstance(kwargs, Mapping | None):
        return model  # `prepare_request` explains what is wrong.

    def checked(body: object) -> object:
        if is_feature(body):
            return body._with_checked_arguments(args, dict(kwargs or {}))
        return body

    return with_model_inside(model, checked)


def prepare_request(
    tool: str, layer: object, args: object, kwargs: object, *, purpose: Purpose
) -> PreparedCall:
    """Checks what the user has passed to a tool, and prepares that call."""
    if not isinstance(layer, Wrapper):
        raise TypeError(
            f"pj.{tool} takes a Jitted layer, not a {type(layer).__name__}.\n"
            f"Wrap it first: `pj.{tool}(pj.Jitted(layer), (x,))`."
        )
    if type(args) is not tuple:
        raise TypeError(
            f"args must be a tuple of the positional arguments, not a "
            f"{type(args).__name__}.\nFor one argument write `pj.{tool}(layer, (x,))`."
        )
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise TypeError(
            f"kwargs must be a dict of the keyword arguments, not a "
            f"{type(kwargs).__name__}.\n"
            f'Write `pj.{tool}(layer, (x,), {{"name": value}})`.'
        )
    are_names = all(isinstance(key, str) for key in kwargs or ())
    expect(are_names, "The keys of kwargs", "strings", list(kwargs or ()))
    return prepare(layer, args, dict(kwargs or {}), purpose)


def check_selection(tool: str, selection: object) -> None:
    if not isinstance(selection, pz.Selection):
        raise TypeError(
            f"pj.{tool} takes a selection, not a {type(selection).__name__}.\nMake "
            "one, such as `pz.select(model).at_instances_of(pz.nn.Softmax)`."
        )
    if selection.is_empty():
        raise ValueError(
            f"The selection is empty, so there is nothing to {tool}.\nDisplay the "
            "model to see which types and paths it has."
        )


def places_of(
    tool: str, tree: object, keypaths: Iterable[Sequence[Any]]
) -> list[Place]:
    """The places that a selection's key paths lead to."""
    root, found = Place(tree), []
    children = functools.cache(lambda place: {x.step: x for x in place.children()})
    for keypath in keypaths:
        place = root
        for key in (str(x) or f".{x.name}" for x in keypath):  # As `after` hides one.
            if key not in children(place):
                raise ValueError(
                    f"pj.{tool} cannot follow the step {key} into a "
                    f"{type(place.node).__name__}.\nSelect a node that holds it."
                )
            place = children(place)[key]
        found.append(place)
    return found


def layers_of(
    tool: str, tree: object, keypaths: Iterable[Sequence[Any]]
) -> list[Place]:
    for site in (sites := places_of(tool, tree, keypaths)):
        if not callable(site.node):
            raise TypeError(
                f"pj.{tool} needs layers, but {site.path or 'the model'} is a "
                f"{type(site.node).__name__}.\nSelect the layer that holds it."
            )
    return sites


def model_of(selection: pz.Selection[Any]) -> Any:
    """The tree that a selection was made in.

    Selecting has copied all NNX variables outside the selected nodes, and has made
    several of one that was shared. So here all are copied, and shared as they were.
    """
    model = selection.deselect()
    if () in selection.selected_by_path or not nodes.is_nnx_loaded():
        return model

    def copied(_: Place, node: Any) -> object:
        if not nodes.is_nnx_variable_type(type(node)):
            return node
        parts = split_variable(node)
        return parts.join(parts.children)

    def restored(_: Place, node: object) -> object:
        return _tied_again(node) if nodes.is_nnx_module_type(type(node)) else node

    outermost = until(lambda node: nodes.is_nnx_module_type(type(node)))
    return Place(Place(model, split=outermost).rebuild(restored)).rebuild(copied)


def _nnx_variables(module: object) -> list[Any]:
    leaves = (place.node for place in Place(module).leaves())
    return [x for x in leaves if nodes.is_nnx_variable_type(type(x))]


def _tied_again(copy: object) -> object:
    """A copy of a module, with one variable wherever the original has one.

    Two variables with one array were either one, or were made from the same array. Only
    the original tells which, and nothing but the garbage collector leads back to it.
    """
    own = _nnx_variables(copy)
    arrays = [id(nnx_value(x)) for x in own]
    if len(set(arrays)) == len(arrays):
        return copy
    others = (_nnx_variables(x) for x in gc.get_objects() if type(x) is type(copy))
    alike = [x for x in others if [id(nnx_value(y)) for y in x] == arrays]
    originals = min([own, *alike], key=lambda x: len(set(map(id, x))))
    tied = dict(zip(map(id, own), originals, strict=True))
    return Place(copy).rebuild(lambda _, x: tied.get(id(x), x))
