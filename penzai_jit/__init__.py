"""A compiled Penzai or Equinox model that you can still take apart."""

import importlib as _importlib
import typing as _typing

from . import pickled as pickled
from ._base.events import watch
from ._base.settings import config, set_config
from ._layers.jitted import Jitted
from ._layers.wrapper import unwrap
from ._trace.cache import cache_info, clear_cache
from ._tree.effects import EffectBoundaryError, register_effect

__all__ = [
    "Bucketed",
    "EffectBoundaryError",
    "FromNumpy",
    "FromTorch",
    "Jitted",
    "OnCupy",
    "OnNumpy",
    "OnTorch",
    "Patch",
    "Steer",
    "as_torch_module",
    "backend_of",
    "cache_info",
    "clear_cache",
    "config",
    "convert",
    "converting",
    "effect_report",
    "enclose_handlers",
    "explain",
    "float_type",
    "handlers_around",
    "handlers_inside",
    "int_type",
    "lower",
    "record",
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
    from . import lm as lm
    from . import v1 as v1
    from ._backends.adapter import OnCupy, OnNumpy, OnTorch, swap_backend
    from ._backends.pytorch.export import as_torch_module
    from ._backends.user_rules import register_primitive
    from ._foreign.numpy_layer import FromNumpy
    from ._foreign.torch_layer import FromTorch
    from ._interop.convert import backend_of, convert
    from ._interop.mixing import converting, float_type, int_type
    from ._layers.bucketed import Bucketed
    from ._layers.edits import Patch, Steer
    from ._tools.effects.enclose import enclose_handlers
    from ._tools.effects.report import effect_report
    from ._tools.effects.select import handlers_around, handlers_inside
    from ._tools.explain import explain
    from ._tools.lower import lower
    from ._tools.record.record import record
    from ._tools.sweep.sweep import sweep
    from ._tools.verify import verify
    from ._xla.disk import use_disk_cache
else:
    # What a plain call does not need is loaded on first use, to keep the import short.
    _MODULES = ("array_api", "lm", "v1")
    _LAZY = {
        name: module
        for module, names in {
            "._backends.adapter": "OnCupy OnNumpy OnTorch swap_backend",
            "._backends.pytorch.export": "as_torch_module",
            "._backends.user_rules": "register_primitive",
            "._foreign.numpy_layer": "FromNumpy",
            "._foreign.torch_layer": "FromTorch",
            "._interop.convert": "backend_of convert",
            "._interop.mixing": "converting float_type int_type",
            "._layers.bucketed": "Bucketed",
            "._layers.edits": "Patch Steer",
            "._tools.effects.enclose": "enclose_handlers",
            "._tools.effects.report": "effect_report",
            "._tools.effects.select": "handlers_around handlers_inside",
            "._tools.explain": "explain",
            "._tools.lower": "lower",
            "._tools.record.record": "record",
            "._tools.sweep.sweep": "sweep",
            "._tools.verify": "verify",
            "._xla.disk": "use_disk_cache",
        }.items()
        for name in names.split()
    }

    def __getattr__(name: str) -> object:
        if name in _MODULES:
            return _importlib.import_module(f".{name}", __name__)
        if name in _LAZY:
            return getattr(_importlib.import_module(_LAZY[name], __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LAZY, *_MODULES})
