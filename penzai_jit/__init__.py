"""A compiled Penzai or Equinox model that you can still take apart."""

import lazy_loader as _lazy_loader

# `pickled` must be loaded before a pickle from 0.1.0 asks for one of its old paths.
from . import pickled as pickled
from ._wrappers.jitted import Jitted as Jitted

# `__init__.pyi` lists the public names. What a plain call does not need is loaded on
# first use, to keep the import short.
_load_name, __dir__, _names = _lazy_loader.attach_stub(__name__, __file__)
__all__ = [name for name in _names if name not in ("array_api", "lm", "pickled", "v1")]


def __getattr__(name: str) -> object:
    if name == "__version__":
        return _installed_version()
    return _load_name(name)


def _installed_version() -> str:
    import importlib.metadata

    try:
        return importlib.metadata.version("penzai-jit")
    except importlib.metadata.PackageNotFoundError:
        # Tools that inspect modules ask for `__version__`, and catch only this class.
        raise AttributeError(
            "penzai_jit has no `__version__`, because it was imported from a folder "
            "without being installed.\nRun `pip install -e .` in the clone, or read "
            "the version in its pyproject.toml."
        ) from None
