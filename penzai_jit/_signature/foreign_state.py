"""Reads state that other libraries keep in C: generators, iterators and data."""

import ctypes
import hashlib
import io
import itertools
import operator
import pickle
import queue
import random
import sys
import types
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import numpy as np

from .._base.internals import writes_to
from .storage import is_defined_in_python

if TYPE_CHECKING:
    import torch

_NUMPY_GENERATORS = np.random.RandomState, np.random.Generator, np.random.BitGenerator
_GENERATORS = random.Random, queue.SimpleQueue, *_NUMPY_GENERATORS
_CHUNK_BYTES = 16 << 20


def _torch_class(name: str) -> Any:
    """One of torch's classes, or `()` while torch has not been imported."""
    return getattr(sys.modules.get("torch"), name, ())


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
        return _digest_of(value.get_state())
    if isinstance(value, np.random.RandomState):
        return pickle.dumps(value.get_state(legacy=False))
    bits = getattr(value, "bit_generator", value)
    return pickle.dumps((bits.state, getattr(bits.seed_seq, "n_children_spawned", 0)))


def generator_of(value: object, *, reads_random: bool) -> object:
    """The random generator that a global is, is a method of, or is the module of.

    NumPy counts only if the code `reads_random`, the attribute, from it.
    """
    if value is np.random or (value is np and reads_random):
        value = np.random.normal
    elif value is random:
        value = random.seed
    if type(value) is types.MethodType or type(value) is types.BuiltinMethodType:
        value = value.__self__
    is_generator = issubclass(type(value), (random.Random, *_NUMPY_GENERATORS))
    return value if is_generator else None


def torch_generators() -> list[object]:
    """The generators behind `torch.rand` and the like, if torch has been imported."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    cuda_generators = getattr(cuda, "default_generators", None)
    if cuda_generators is None:
        return []
    return [sys.modules["torch"].default_generator, *cuda_generators]


def is_tensor(value: object) -> bool:
    return isinstance(value, _torch_class("Tensor"))


def is_pandas_table(value: object) -> bool:
    pandas = sys.modules.get("pandas")
    classes = getattr(pandas, "DataFrame", ()), getattr(pandas, "Series", ())
    return issubclass(type(value), classes)


def pandas_state(table: Any) -> bytes:
    """The hash of a `DataFrame`'s or a `Series`'s values, labels and types."""
    columns = [table] if table.ndim == 1 else [column for _, column in table.items()]
    digest = hashlib.sha256(repr(table.attrs).encode())
    for column in table.index, *columns:
        values = column.to_numpy()
        digest.update(repr((column.name, column.dtype, len(column))).encode())
        # The bytes of strings and other objects would only be their addresses.
        if values.dtype.hasobject:
            digest.update(repr(values.tolist()).encode())
        else:
            digest.update(values.tobytes())
    return digest.digest()


def byte_count(data: Any) -> int:
    """The size of an array, a tensor or a table, or 0 if it does not tell."""
    if is_pandas_table(data):
        return int(np.sum(data.memory_usage()))
    return getattr(data, "nbytes", 0)


def is_torch_module_type(cls: type) -> bool:
    return issubclass(cls, getattr(sys.modules.get("torch.nn"), "Module", ()))


def has_own_memory(tensor: "torch.Tensor") -> bool:
    """Whether a torch tensor's values are a block of memory that can be read as it is.

    A subclass with a `__torch_dispatch__` keeps its values in other tensors, which are
    among its attributes.
    """
    torch = sys.modules["torch"]
    if tensor.layout is not torch.strided or tensor.is_meta or tensor.is_nested:
        return False
    is_plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return is_plain and torch.func.debug_unwrap(tensor) is tensor


def tensor_state(tensor: "torch.Tensor") -> Hashable:
    """A value that changes when a torch tensor is changed in place.

    torch's own count of writes misses a fused optimizer's step, a write through `.data`
    or a NumPy view, and any write in inference mode. So the content is hashed too.
    """
    version = None if tensor.is_inference() else writes_to(tensor)
    if has_own_memory(tensor):
        layout = tuple(tensor.shape), tensor.stride(), tensor.data_ptr()
        return version, layout, _digest_of(tensor)
    if str(tensor.layout).startswith("torch.sparse") and not tensor.is_meta:
        entries = tensor.detach().to_sparse().coalesce()
        return version, _digest_of(entries.indices()), _digest_of(entries.values())
    return version


def _digest_of(tensor: "torch.Tensor") -> bytes:
    """The hash of the memory from a tensor's first entry to its last."""
    storage = tensor.untyped_storage()
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    entry_count = 1 + sum((size - 1) * stride for size, stride in steps)
    start = tensor.storage_offset() * tensor.element_size()
    end = min(start + entry_count * tensor.element_size(), storage.nbytes())
    digest = hashlib.sha256()
    for offset in range(start, end, _CHUNK_BYTES):
        # The slice is a view, which `cpu` copies only if it is on another device.
        chunk = storage[offset : min(offset + _CHUNK_BYTES, end)].cpu()
        digest.update(_memory_of(chunk))
    return digest.digest()


def _memory_of(storage: "torch.UntypedStorage") -> memoryview:
    """A view of a CPU storage, which is valid for as long as the storage lives.

    It takes no torch operation, which `torch.func` would transform.
    """
    array_type = ctypes.c_char * storage.nbytes()
    return memoryview(array_type.from_address(storage.data_ptr()))
