"""The array libraries that a trace can run on. Each is imported on first use."""

from typing import Any

from ..._base.errors import require
from .base import Library

NAMES = ("numpy", "torch", "cupy")

_libraries: dict[tuple[str, Any], Library] = {}


def get(name: str, device: Any = None) -> Library:
    """The one `Library` for a name and, for torch, a device."""
    library: Library
    if name == "torch":
        require("torch", "torch")
        from .torch import Torch, resolve_device

        device = resolve_device(device)
        library = _libraries.get((name, device)) or Torch(device)
    elif name == "cupy":
        cupy = require("cupy", "cupy")
        from .cupy import Cupy

        device = cupy.cuda.Device().id
        library = _libraries.get((name, device)) or Cupy(cupy, device)
    else:
        from .numpy import Numpy

        library = _libraries.get((name, device)) or Numpy()
    return _libraries.setdefault((name, device), library)
