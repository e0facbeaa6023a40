"""The array libraries that a trace can run on. Each is imported on first use."""

import importlib
from types import ModuleType
from typing import Any

from .base import Library

NAMES = ("numpy", "torch", "cupy")

_libraries: dict[tuple[str, Any], Library] = {}


def require(module: str, extra: str) -> ModuleType:
    """Imports an optional module, or says which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs {module}, which could not be imported ({error}).\n"
            f'Install it with `pip install "penzai-jit[{extra}]"`.'
        ) from error


def check_name(name: Any, what: str, names: tuple[str, ...]) -> None:
    if not isinstance(name, str) or name not in names:
        choices = ", ".join(f'"{choice}"' for choice in names)
        raise ValueError(f"{what} must be one of {choices}, not {name!r}.")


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
