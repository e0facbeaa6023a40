"""Finds what a module would do differently on its next call, outside its tensors.

An export records one call. A counter, a Python generator or a hook that fills a list
would be frozen by it, so each is refused.
"""

import contextlib
import random
import types
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.nn import Module

from ..._base.internals import HOOK_TABLES
from ..._foreign.torch_loan import STOCK, is_custom
from ..._signature import code, foreign_state
from ..._signature.snapshot import Snapshot
from ..._signature.traced_code import NO_CODE
from ..._tools.purity import why_not_traceable
from ..program import Names
from .errors import UntranslatableError

Attribute = tuple[Names, str]

_TORCHS_OWN = frozenset(vars(Module()))


def _is_torch_value(value: Any) -> bool:
    is_module = isinstance(value, types.ModuleType)
    home = value.__name__ if is_module else getattr(value, "__module__", "")
    is_code = is_module or isinstance(value, types.BuiltinFunctionType)
    return isinstance(value, torch.Tensor) or (
        is_code and code.package_of(home) == "torch"
    )


def check_hooks(path: Names, module: Module) -> None:
    """A hook that only computes a new value is exported like any other code."""
    for table in HOOK_TABLES:
        for hook in filter(is_custom, vars(module)[table].values()):
            is_forward = "forward" in table
            if not is_forward or why_not_traceable(hook, None, _is_torch_value):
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
    """The plain attributes. torch and transformers keep only caches in theirs."""
    return {
        (path, name): _content(value)
        for path, module in modules.items()
        if code.package_of(type(module).__module__) not in STOCK
        for name, value in vars(module).items()
        if name not in _TORCHS_OWN and not callable(value)
    }


def refuse_reads(path: Names, module: Module, names: set[str]) -> None:
    """Makes it an error for a private copy to read these before it has set them."""
    cls: Any = type(module)

    def read(self: Module, name: str) -> object:
        if name in names:
            raise UntranslatableError(
                f"reads its attribute `{name}` and changes it, so one call depends on "
                "the last",
                "Make that a buffer. If it is a cache, fill it with a call first.",
            ).at(path)
        return cls.__getattribute__(self, name)

    def write(self: Module, name: str, value: object) -> None:
        names.discard(name)
        cls.__setattr__(self, name, value)

    members = {"__getattribute__": read, "__setattr__": write}
    module.__class__ = type(cls.__name__, (cls,), members)


def generator_states() -> object:
    numpy_state: Any = np.random.get_state(legacy=False)["state"]
    return random.getstate(), [np.asarray(x).tobytes() for x in numpy_state.values()]


@contextlib.contextmanager
def keeping_generators() -> Iterator[None]:
    states = random.getstate(), np.random.get_state(legacy=False)
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
