"""Checks and captures the `(layer, args, kwargs)` that every tool takes."""

from collections.abc import Mapping

from .._base.errors import expect
from .._layers.wrapper import Wrapper
from .._signature.call import ROOT, Call, capture
from .._tree.flatten import Mode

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
