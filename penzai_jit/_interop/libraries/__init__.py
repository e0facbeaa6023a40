"""The array libraries that a trace can run on. torch and CuPy load on first use."""

from collections.abc import Callable, Hashable

from ..._base.errors import require
from .base import Library
from .cupy import Cupy
from .numpy import Numpy

NAMES = ("numpy", "torch", "cupy")

_libraries: dict[Hashable, Library] = {}


def get(name: str, device: object = None) -> Library:
    """The one `Library` for a name and a device. A GPU may be given by its index."""
    if name == "torch":
        require("torch", "torch")
        from .torch import Torch, resolve_device

        return _only(Torch, resolve_device(device))
    if name == "cupy":
        cupy = require("cupy", "cupy-cuda12", "cupy-cuda13")
        return _only(Cupy, cupy, cupy.cuda.Device(device).id)
    return _only(Numpy)


def _only(cls: Callable[..., Library], *args: Hashable) -> Library:
    key = cls, args
    return _libraries.get(key) or _libraries.setdefault(key, cls(*args))
