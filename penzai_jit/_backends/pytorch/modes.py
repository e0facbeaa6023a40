"""Switches a layer between training and evaluation, as its own library would."""

from penzai import pz

from ..._tree import nodes
from ..._tree.places import Place

_PENZAI_SWITCHES = {"DisabledDropout": "enable", "StochasticDropout": "disable"}


def _flags_of(node: object) -> dict[str, bool]:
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
    for cls in type(node).__mro__:
        if cls.__module__.startswith("penzai.") and cls.__name__ in _PENZAI_SWITCHES:
            return _PENZAI_SWITCHES[cls.__name__]
    return None


def is_training(layer: object) -> bool:
    """False if a layer has some part with a mode, and all those are in evaluation."""
    modes = []
    for place in Place(layer).walk():
        if not place.parts:
            continue
        for name, in_training in _flags_of(place.node).items():
            modes.append(bool(vars(place.node)[name]) == in_training)
        if switch := _switch_of(place.node):
            modes.append(switch == "disable")
    return any(modes) or not modes


def in_mode(layer: object, *, training: bool) -> object:
    """A copy of a layer in which every part has this mode."""
    switch = "enable" if training else "disable"

    def switched(place: Place, node: object) -> object:
        if _switch_of(node) == switch:
            return getattr(node, switch)()
        if place.parts:
            for name, in_training in _flags_of(node).items():
                vars(node)[name] = in_training == training
        return node

    return Place(layer).rebuild(switched, fresh=True)
