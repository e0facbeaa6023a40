"""Reads state that other libraries keep in C: random generators, iterators, tensors."""

import ctypes
import io
import itertools
import operator
import pickle
import queue
import random
import sys
import types
from collections.abc import Hashable
from typing import Any

import numpy as np

from .internals import writes_to

_NUMPYS = np.random.RandomState, np.random.Generator, np.random.BitGenerator
_GENERATORS = random.Random, queue.SimpleQueue, *_NUMPYS
_MAX_COMPARED_BYTES = 1 << 16
_HEAP_TYPE = 1 << 9
_IMMUTABLE_TYPE = 1 << 8


def _torch_class(name: str) -> Any:
    return getattr(sys.modules.get("torch"), name, ())


def is_defined_in_python(cls: type) -> bool:
    return cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE


def is_generator_type(cls: type) -> bool:
    """Whether it is a random generator, or an iterator or queue that is kept in C."""
    if hasattr(cls, "__next__") and not issubclass(cls, io.IOBase):
        return not all(map(is_defined_in_python, cls.__mro__[:-1]))
    return issubclass(cls, (*_GENERATORS, _torch_class("Generator")))


def generator_state(value: Any) -> bytes | str | int | None:
    """A value that changes when the generator moves on, or None if there is none."""
    if type(value) is itertools.count:
        return repr(value)
    if isinstance(value, queue.SimpleQueue):
        return value.qsize()
    if hasattr(value, "__next__"):
        remaining = operator.length_hint(value, -1)
        return None if remaining < 0 else remaining
    if isinstance(value, random.Random):
        is_systems = isinstance(value, random.SystemRandom)
        return None if is_systems else pickle.dumps(value.getstate())
    if isinstance(value, _torch_class("Generator")):
        return _bytes_in(value.get_state().untyped_storage())
    if isinstance(value, np.random.RandomState):
        return pickle.dumps(value.get_state(legacy=False))
    bits = getattr(value, "bit_generator", value)
    return pickle.dumps((bits.state, getattr(bits.seed_seq, "n_children_spawned", 0)))


def generator_of(value: Any, reads_random: bool) -> object:
    """The random generator that a global is, is a method of, or is the module of.

    NumPy counts only if the code `reads_random`, the attribute, from it.
    """
    if value is np.random or (value is np and reads_random):
        value = np.random.normal
    elif value is random:
        value = random.seed
    if type(value) in (types.MethodType, types.BuiltinMethodType):
        value = value.__self__
    return value if issubclass(type(value), (random.Random, *_NUMPYS)) else None


def torch_generators() -> list[object]:
    """Those behind `torch.rand` and the like, if torch has been imported."""
    torch: Any = sys.modules.get("torch")
    cuda = getattr(getattr(torch, "cuda", None), "default_generators", None)
    return [] if cuda is None else [torch.default_generator, *cuda]


def is_tensor(value: object) -> bool:
    return isinstance(value, _torch_class("Tensor"))


def tensor_state(tensor: Any) -> Hashable:
    """A value that changes when a torch tensor is changed in place.

    torch does not count a write through `.data` or through a NumPy view, or one to a
    tensor of inference mode. So the content is compared too, where that is quick or is
    the only way.
    """
    torch, version = (
        sys.modules["torch"],
        None if tensor.is_inference() else writes_to(tensor),
    )
    is_dense = tensor.layout is torch.strided and not (
        tensor.is_meta or tensor.is_nested
    )
    if not (is_dense and type(tensor) in (torch.Tensor, torch.nn.Parameter)):
        return version
    if torch.func.debug_unwrap(tensor) is not tensor:
        return version
    layout = tuple(tensor.shape), tensor.stride(), tensor.data_ptr()
    storage = tensor.untyped_storage()
    if version is None or (tensor.is_cpu and storage.nbytes() <= _MAX_COMPARED_BYTES):
        return version, layout, hash(_bytes_in(storage.cpu()))
    return version, layout


def _bytes_in(storage: Any) -> bytes:
    """Without any torch operation, which `torch.func` would transform."""
    return ctypes.string_at(storage.data_ptr(), storage.nbytes())
