"""Switches a layer between training and evaluation, as its own library would."""

from typing import Any

from penzai import pz

from ..._tree import nodes
from ..._tree.places import Place

_PENZAI_SWITCHES = {"DisabledDropout": "enable", "StochasticDropout": "disable"}


def _flags_of(node: Any) -> dict[str, bool]:
    """The attributes that hold a node's mode, and the value of each in training."""
    cls = type(node)
    if isinstance(node, pz.Struct) and cls.__name__ == "FromTorch":
        return {"training": True}
    names: tuple[str, ...] = ()
    if nodes.is_nnx_module_type(cls):
        names = "deterministic", "use_running_average"
    elif nodes.is_module_type(cls) and not isinstance(node, pz.Struct):
        names = ("inference",)
    return {name: False for name in names if name in vars(node)}


def _switch_of(node: object) -> str | None:
    """For Penzai's dropout layers, V1's too, the method that gives the other one."""
    own = (x.__name__ for x in type(node).__mro__ if x.__module__.startswith("penzai."))
    return next(filter(None, map(_PENZAI_SWITCHES.get, own)), None)


def is_training(layer: object) -> bool:
    """False if it has some part with a mode, and all those are in evaluation mode."""
    modes = []
    for node in (place.node for place in Place(layer).walk() if place.parts):
        modes += [bool(vars(node)[name]) == x for name, x in _flags_of(node).items()]
        modes += [switch == "disable"] if (switch := _switch_of(node)) else []
    return any(modes) or not modes


def in_mode(layer: object, training: bool) -> Any:
    """A copy of a layer in which every part has this mode."""

    def switched(place: Place, node: Any) -> object:
        if _switch_of(node) == ("enable" if training else "disable"):
            return getattr(node, "enable" if training else "disable")()
        if place.parts and (flags := _flags_of(node)):
            vars(node).update({name: x == training for name, x in flags.items()})
        return node

    return Place(layer).rebuild(switched, fresh=True)
