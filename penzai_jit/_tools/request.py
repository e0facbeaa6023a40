"""Checks the `(layer, args, kwargs)` that a tool is given, and prepares that call."""

from collections.abc import Mapping
from typing import Any

from .._base.errors import expect
from .._base.features import is_feature
from .._call.steps import PreparedCall, Purpose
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
