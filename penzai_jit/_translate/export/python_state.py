"""Finds what a module would do differently on its next call, outside its tensors.

An export records one call. A counter, a Python generator or a hook that fills a list
would be frozen by it, so each is refused.
"""

import contextlib
import random
import types
from collections.abc import Callable, Hashable, Iterator, Mapping

import numpy as np
import torch
from torch.nn import Module

from ..._base.internals import HOOK_TABLES
from ..._foreign.torch_borrowing import STOCK, is_custom
from ..._signature import code, foreign_state
from ..._signature.snapshot import Snapshot
from ..._signature.traced_code import NO_CODE
from ..._tools.purity import why_not_traceable
from ..program import Names
from .errors import UntranslatableError

Attribute = tuple[Names, str]
"""The path of a submodule, and the name of one of its attributes."""

_TORCHS_OWN = frozenset(vars(Module()))


def _is_torch_value(value: object) -> bool:
    """Whether it is a tensor, or a module or a built-in function of torch's."""
    if isinstance(value, types.ModuleType):
        return code.package_of(value.__name__) == "torch"
    if isinstance(value, types.BuiltinFunctionType):
        return code.package_of(value.__module__) == "torch"
    return isinstance(value, torch.Tensor)


def check_hooks(path: Names, module: Module) -> None:
    """Refuses hooks, but for those that only compute a value, which can be exported."""
    for table in HOOK_TABLES:
        for hook in filter(is_custom, vars(module)[table].values()):
            if "forward" not in table or why_not_traceable(
                hook, argument=None, is_harmless=_is_torch_value
            ):
                name = getattr(hook, "__name__", type(hook).__name__)
                raise UntranslatableError(
                    f"has the hook `{name}`, which would not run again",
                    "Remove it, and use `pj.record` or `pj.after` on the result.",
                ).at(path)


def _content(value: object) -> Hashable:
    if foreign_state.is_generator_type(type(value)):
        return id(value), repr(foreign_state.generator_state(value))
    return Snapshot([value], (), {}, NO_CODE).key


def attributes_of(modules: Mapping[Names, Module]) -> dict[Attribute, Hashable]:
    """A key for the content of each plain attribute of the user's modules.

    torch and transformers keep only caches in theirs.
    """
    return {
        (path, name): _content(value)
        for path, module in modules.items()
        if code.package_of(type(module).__module__) not in STOCK
        for name, value in vars(module).items()
        if name not in _TORCHS_OWN and not callable(value)
    }


def refuse_reads(path: Names, module: Module, names: set[str]) -> None:
    """Makes it an error for a private copy to read these before it has set them."""
    inherited_read: Callable[..., object] = type(module).__getattribute__
    inherited_write: Callable[..., None] = type(module).__setattr__

    def read(self: Module, name: str) -> object:
        if name in names:
            raise UntranslatableError(
                f"reads its attribute `{name}` and changes it, so one call depends on "
                "the last",
                "Make that a buffer. If it is a cache, fill it with a call first.",
            ).at(path)
        return inherited_read(self, name)

    def write(self: Module, name: str, value: object) -> None:
        names.discard(name)
        inherited_write(self, name, value)

    cls = type(module)
    members = {"__getattribute__": read, "__setattr__": write}
    module.__class__ = type(cls.__name__, (cls,), members)


def generator_states() -> object:
    """A value that changes when Python's or NumPy's global generator moves on."""
    numpy_state = np.random.get_state(legacy=False)["state"]
    return random.getstate(), [np.asarray(x).tobytes() for x in numpy_state.values()]


@contextlib.contextmanager
def keeping_generators() -> Iterator[None]:
    """Puts the global random generators back as they were, after a `with` block."""
    python_state = random.getstate()
    numpy_state = np.random.get_state(legacy=False)
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
