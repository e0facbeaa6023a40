"""Lets torch's function modes see the arguments of TorchScript.

Our modes keep writes from the user's weights by changing a function's arguments. They
do not see the operations inside TorchScript, so they must see its call.
"""

import contextlib
from collections.abc import Callable, Iterator

import torch

from ..._base.aliases import Args, Kwargs


@contextlib.contextmanager
def showing_arguments() -> Iterator[None]:
    """Passes the arguments of each call of TorchScript through the active modes."""
    classes = (torch.ScriptFunction, torch.ScriptMethod)
    originals = {cls: vars(cls)["__call__"] for cls in classes}
    try:
        for cls in classes:
            cls.__call__ = _showing(cls.__call__)
        yield
    finally:
        for cls, original in originals.items():
            cls.__call__ = original


def _showing(call: Callable[..., object]) -> Callable[..., object]:
    def shown_call(script: object, /, *args: object, **kwargs: object) -> object:
        args, kwargs = _through_modes(*args, **kwargs)
        return call(script, *args, **kwargs)

    return shown_call


@torch.overrides.wrap_torch_function(lambda *args, **kwargs: (*args, *kwargs.values()))
def _through_modes(*args: object, **kwargs: object) -> tuple[Args, Kwargs]:
    return args, kwargs
