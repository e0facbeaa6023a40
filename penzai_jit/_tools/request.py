"""Checks and captures the `(layer, args, kwargs)` that every tool takes."""

from collections.abc import Mapping
from typing import Any

from .._base import settings
from .._layers.wrapper import Wrapper
from .._signature.call import Call, capture
from .._tree.flatten import Mode


def capture_request(
    tool: str, layer: Any, args: Any, kwargs: Any, abstract: bool = False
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
    return capture(
        layer.body,
        layer.regions,
        args,
        dict(kwargs or {}),
        settings.current()["extra_key"],
        mode=Mode.ABSTRACT if abstract else Mode.CALL,
        effect_mode=layer.effects,
    )
