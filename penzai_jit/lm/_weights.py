"""Reads tensors from safetensors files, with no more memory than the result needs."""

import contextlib
import functools
import math
import pathlib
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from .._base.aliases import Axes
from .._base.errors import require
from .._base.tracebacks import warn
from ._files import weight_files

# The base model's attribute, and what `torch.compile` and `DataParallel` put before it.
_PREFIXES = re.compile(r"^((transformer|gpt_neox|model|_orig_mod|module)\.)+")
_BUFFERS = re.compile(r"(attn|attention)\.(masked_)?bias$|\.inv_freq$")  # Not weights.
_FLOATS = ("F64", "F32", "F16", "BF16")
_CHUNK = 1 << 19
_ALIGNMENT = 64


class _Tensor(NamedTuple):
    file: pathlib.Path
    key: str
    shape: Axes
    dtype: str


def aligned(shape: Axes, dtype: np.dtype) -> np.ndarray:
    """An empty array that JAX's CPU client takes over without a copy."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


@contextlib.contextmanager
def _opened(file: pathlib.Path) -> Iterator[Any]:
    safetensors = require("safetensors", "lm")
    try:
        with safetensors.safe_open(file, "numpy") as opened:
            yield opened
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{file} is truncated or damaged ({error}).\nDelete it and fetch it again. "
            "If it is a pointer of Git LFS, run `git lfs pull`."
        ) from None


class Checkpoint:
    """A checkpoint's tensors, by their keys without prefixes.

    Its files are fetched at the first read, so a config is refused before a download.
    """

    def __init__(self, name: str) -> None:
        self.name, self._read = name, set[str]()

    @functools.cached_property
    def _tensors(self) -> dict[str, _Tensor]:
        tensors = {}
        for file in weight_files(self.name):
            with _opened(file) as opened:
                for key in opened.keys():  # noqa: SIM118
                    view = opened.get_slice(key)
                    found = _Tensor(file, key, (*view.get_shape(),), view.get_dtype())
                    tensors[_PREFIXES.sub("", key)] = found
        return tensors

    def __contains__(self, key: str) -> bool:
        return key in self._tensors

    def read(self, key: str, shape: Axes, dtype: np.dtype) -> np.ndarray:
        tensor = self._checked(key, shape)
        self._read.add(key)
        result, rows = aligned(shape, dtype), max(_CHUNK // math.prod(shape[1:]), 1)
        for start in range(0, shape[0], rows):
            stop = min(start + rows, shape[0])
            with _opened(tensor.file) as opened:  # Closing it unmaps what was read.
                result[start:stop] = opened.get_slice(tensor.key)[start:stop]
        return result

    def _checked(self, key: str, shape: Axes) -> _Tensor:
        if (tensor := self._tensors.get(key)) is None:
            raise ValueError(
                f"{self.name} lacks the weight {key}, which its config calls for.\n"
                "Save the whole language model with its head: `AutoModelForCausalLM`."
            )
        if tensor.dtype not in _FLOATS:
            raise ValueError(
                f"{self.name} stores {tensor.key} as {tensor.dtype}. Quantised weights "
                "cannot be loaded: choose a checkpoint with floats."
            )
        if tensor.shape != shape:
            raise ValueError(
                f"{self.name} has {tensor.key} with the shape {tensor.shape}, but its "
                f"config calls for {shape}.\nUse the config that was saved with it."
            )
        return tensor

    def warn_of_unread(self) -> None:
        unread = self._tensors.keys() - self._read
        if keys := sorted(key for key in unread if not _BUFFERS.search(key)):
            more = f" and {len(keys) - 3} more" * (len(keys) > 3)
            warn(
                f"{self.name} has weights that its config has no use for: "
                f"{', '.join(keys[:3])}{more}. Check that the two belong together."
            )
