"""A compiled Penzai or Equinox model that you can still take apart."""

import importlib as _importlib
import typing as _typing

from ._capture.effects import EffectBoundaryError, register_effect
from ._config import config, set_config
from ._events import watch
from ._jitted import Jitted
from ._program.cache import cache_info, clear_cache
from ._wrapper import unwrap

__all__ = [
    "EffectBoundaryError",
    "FromNumpy",
    "FromTorch",
    "Jitted",
    "OnCupy",
    "OnNumpy",
    "OnTorch",
    "as_torch_module",
    "backend_of",
    "cache_info",
    "clear_cache",
    "config",
    "convert",
    "effect_report",
    "enclose_handlers",
    "explain",
    "handlers_around",
    "handlers_inside",
    "lower",
    "register_effect",
    "register_primitive",
    "set_config",
    "swap_backend",
    "sweep",
    "unwrap",
    "use_disk_cache",
    "verify",
    "watch",
]

if _typing.TYPE_CHECKING:
    from . import array_api as array_api
    from . import v1 as v1
    from ._backends.adapters import OnCupy, OnNumpy, OnTorch, swap_backend
    from ._backends.convert import backend_of, convert
    from ._backends.export import as_torch_module
    from ._backends.registry import register_primitive
    from ._effects.report import effect_report
    from ._effects.select import enclose_handlers, handlers_around, handlers_inside
    from ._foreign.from_numpy import FromNumpy
    from ._foreign.from_torch import FromTorch
    from ._inspect.explain import explain
    from ._inspect.lower import lower
    from ._inspect.verify import verify
    from ._program.disk import use_disk_cache
    from ._sweep.sweep import sweep
else:
    # What a plain call does not need is loaded on first use, to keep the import short.
    _MODULES = ("array_api", "v1")
    _LAZY = {
        "FromNumpy": "._foreign.from_numpy",
        "FromTorch": "._foreign.from_torch",
        "OnCupy": "._backends.adapters",
        "OnNumpy": "._backends.adapters",
        "OnTorch": "._backends.adapters",
        "as_torch_module": "._backends.export",
        "backend_of": "._backends.convert",
        "convert": "._backends.convert",
        "effect_report": "._effects.report",
        "enclose_handlers": "._effects.select",
        "explain": "._inspect.explain",
        "handlers_around": "._effects.select",
        "handlers_inside": "._effects.select",
        "lower": "._inspect.lower",
        "register_primitive": "._backends.registry",
        "swap_backend": "._backends.adapters",
        "sweep": "._sweep.sweep",
        "use_disk_cache": "._program.disk",
        "verify": "._inspect.verify",
    }

    def __getattr__(name: str) -> _typing.Any:
        if name in _MODULES:
            return _importlib.import_module(f".{name}", __name__)
        if name in _LAZY:
            return getattr(_importlib.import_module(_LAZY[name], __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LAZY, *_MODULES})
