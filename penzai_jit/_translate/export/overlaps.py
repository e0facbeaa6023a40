"""Finds tensors that share memory, which a translation would untie.

Sharing a storage is not enough. The weights of an LSTM, or of a mapped checkpoint, lie
side by side in one, and the column blocks of one matrix even interleave.
"""

import types
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from ..._base.aliases import Args, Kwargs
from ..program import Names
from .errors import UntranslatableError

_READ_NO_VALUES = frozenset({"__get__", "dim", "numel", "size"})


def check_weights(weights: Mapping[Names, Tensor]) -> None:
    """Refuses two weights that have an entry in common."""
    stored = [name for name, x in weights.items() if _has_memory(x)]
    stored.sort(key=lambda name: weights[name].data_ptr())
    reaching: list[Names] = []  # The earlier weights that end after this one starts.
    for name in stored:
        start = weights[name].data_ptr()
        reaching = [other for other in reaching if _end(weights[other]) > start]
        for other in reaching:
            if _overlap(weights[name], weights[other]):
                raise UntranslatableError(
                    f"has the weight `{name[-1]}` in the memory of "
                    f"{'.'.join(other)!r}, and would get a separate copy",
                    "To keep them tied, use one Parameter in both places, and take any "
                    "view of it in `forward`. To untie them, give one a `.clone()`.",
                    can_stay_in_torch=False,
                ).at(name[:-1])
        reaching.append(name)


class _Attribute(NamedTuple):
    """A tensor in a plain attribute of the module at `holder`, and its private copy."""

    holder: Names
    original: Tensor
    copy: Tensor


class StoredViews:
    """Tells whether a constant of an export is a view of a weight, or a copy of one."""

    def __init__(self, weights: Mapping[Names, Tensor]) -> None:
        self._weights = weights
        self._storages = set(map(_storage_of, weights.values())) - {None}
        self._by_id_of_copy: dict[int, _Attribute] = {}

    def add_module(self, path: Names, module: Module, private_copy: Module) -> None:
        """Notes the tensors in a module's attributes, before its copy has run."""
        for name, attribute in vars(module).items():
            originals = _entries(attribute)
            copies = _entries(vars(private_copy).get(name))
            for original, copy in zip(originals, copies, strict=False):
                if isinstance(original, Tensor):
                    self._by_id_of_copy[id(copy)] = _Attribute(path, original, copy)

    def check(self, constant: Tensor) -> None:
        """Refuses a tensor that the code reads, if it stands for a view of a weight."""
        attribute = self._by_id_of_copy.get(id(constant))
        original = attribute.original if attribute else constant
        if not _has_memory(original):
            return
        for name, weight in self._weights.items():
            if _has_memory(weight) and _overlap(original, weight):
                raise UntranslatableError(
                    f"reads a stored view of {'.'.join(name)!r}, which would not "
                    "follow that weight",
                    "Take the view in `forward`, or store a `.detach().clone()` of it.",
                    can_stay_in_torch=False,
                ).at(attribute.holder if attribute else ())

    def call_unless_viewing(
        self, function: Callable[..., object], args: Args, kwargs: Kwargs
    ) -> object:
        """Calls a torch function, unless it gets a view of one of the user's weights.

        A global or a closure can hold such a view, and a run or an export would really
        write to it. So this cannot wait for the check of the constants.
        """
        if getattr(function, "__name__", None) not in _READ_NO_VALUES:
            for argument in (*args, *kwargs.values()):
                for x in _entries(argument):
                    # The export's own tensors are of subclasses, and have no memory.
                    if type(x) is Tensor and _storage_of(x) in self._storages:
                        self.check(x)
        return function(*args, **kwargs)


def _entries(attribute: object) -> list[object]:
    """Only one level is searched, as an attribute may hold itself."""
    if isinstance(attribute, dict):
        return list(attribute.values())
    return list(attribute) if isinstance(attribute, (list, tuple)) else [attribute]


def _storage_of(x: Tensor) -> int | None:
    try:
        return x.untyped_storage().data_ptr() or None
    except RuntimeError:  # It is sparse, or inside one of torch's transformations.
        return None


def _has_memory(x: Tensor) -> bool:
    return x.layout == torch.strided and x.numel() > 0 and x.data_ptr() != 0


def _end(x: Tensor) -> int:
    """The address after a tensor's last byte."""
    axes = zip(x.shape, x.stride(), strict=True)
    last = sum((size - 1) * stride for size, stride in axes)
    return x.data_ptr() + (last + 1) * x.element_size()


def _overlap(a: Tensor, b: Tensor) -> bool:
    if a.device != b.device or _end(a) <= b.data_ptr() or _end(b) <= a.data_ptr():
        return False
    return bool(np.shares_memory(_addresses(a), _addresses(b)))


def _addresses(x: Tensor) -> np.ndarray:
    """An array with a tensor's layout. It may point to a GPU, so never read it."""
    width = x.element_size()
    interface = {
        "version": 3,
        "data": (x.data_ptr(), True),
        "typestr": f"|V{width}",
        "shape": tuple(x.shape),
        "strides": tuple(stride * width for stride in x.stride()),
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))
