"""Checks what the tools take: `(layer, args, kwargs)` or a selection."""

import functools
from collections.abc import Iterable, Mapping, Sequence

from penzai import pz

from .._base.errors import expect
from .._layers.wrapper import Wrapper
from .._signature.call import ROOT, Call, capture
from .._tree.flatten import Mode
from .._tree.places import Place

Keywords = Mapping[str, object] | None


def capture_request(
    tool: str, layer: object, args: object, kwargs: object, mode: Mode = Mode.CALL
) -> Call:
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
    given = layer.body, layer.regions, args, dict(kwargs or {})
    return capture(*given, ROOT, mode, layer.effects)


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
    tool: str, tree: object, keypaths: Iterable[Sequence[object]]
) -> list[Place]:
    """The places that a selection's key paths lead to."""
    root, found = Place(tree), []
    children = functools.cache(lambda place: {x.step: x for x in place.children()})
    for keypath in keypaths:
        place = root
        for key in map(str, keypath):
            if key not in children(place):
                raise ValueError(
                    f"pj.{tool} cannot follow the step {key} into a "
                    f"{type(place.node).__name__}.\nSelect a node that holds it."
                )
            place = children(place)[key]
        found.append(place)
    return found
