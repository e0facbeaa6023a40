"""What tools may do with any wrapper, without knowing its class.

These are functions, because a public method would hide the body's attribute of the
same name.
"""

from collections.abc import Callable
from typing import Any, TypeGuard

from .._base.aliases import Args, Kwargs
from .._call.steps import PreparedCall, Purpose
from .._trace.regions import with_body
from .jitted import Jitted
from .wrapper import BackendWrapper, Wrapper

Model = Callable[..., Any]


def prepare(
    wrapper: Wrapper, args: Args, kwargs: Kwargs, purpose: Purpose
) -> PreparedCall:
    """Prepares a call of a wrapper, as the wrapper itself does."""
    return wrapper._prepare(args, kwargs, purpose)


def is_plain_wrapper(node: object) -> TypeGuard[Wrapper]:
    """Whether it is a wrapper that does no more than its body does.

    A user's subclass may do more, in a `__call__` of its own.
    """
    cls = type(node)
    return issubclass(cls, Wrapper) and cls.__call__.__module__.startswith("penzai_jit")


def as_wrapper(model: Model) -> Wrapper:
    """The model if a prepared call does all that it does, or else a `Jitted` of it."""
    return model if is_plain_wrapper(model) else Jitted(model)


def wrappers_around(model: object) -> list[Wrapper]:
    """The wrappers directly around a model, from the outside in."""
    wrappers = []
    while isinstance(model, Wrapper):
        wrappers.append(model)
        model = model.body
    return wrappers


def backend_name(wrapper: object) -> str:
    """The library that a wrapper runs on. That is "jax" for a plain model too."""
    for layer in wrappers_around(wrapper):
        if isinstance(layer, BackendWrapper):
            return layer._backend
    return "jax"


def with_model_inside(model: Any, change: Callable[[Any], object]) -> Any:
    """Changes the model inside some plain wrappers, and puts it in the same ones."""
    if not is_plain_wrapper(model):
        return change(model)
    body = with_model_inside(model.body, change)
    return model if body is model.body else with_body(model, body)


def wrapped_like(wrapper: BackendWrapper | None, body: Model) -> BackendWrapper:
    """Wraps other code for the same backend, with the options that fit any body."""
    if wrapper is None:
        return Jitted(body)
    if wrapper._backend != "jax":
        return with_body(wrapper, body)
    return Jitted(
        body,
        regions=None if wrapper.regions is None else "auto",
        reuse=wrapper.reuse,
    )
