"""Makes a model's weights from a checkpoint's tensors, with little extra memory."""

import collections
import functools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from penzai import pz
from penzai.core.named_axes import NamedArray

from ..._base.aliases import Axes
from ..._base.tracebacks import warn
from .adapters import LoraAdapter
from .tensors import FLOATS, Tensor, bare, by_bare_key

Sizes = dict[str, int]

_BUFFERS = re.compile(r"(attn|attention)\.(masked_)?bias$|\.inv_freq$")  # Not weights.
_CHUNK = 1 << 19
_ALIGNMENT = 64


class Share(NamedTuple):
    """The entries from `start` to `stop` of every `total`, in each of `groups` groups.

    The keys in a fused matrix of queries, keys and values are `Share(1, 2, 3)`.
    """

    start: int
    stop: int
    total: int
    groups: int = 1


class Stored(NamedTuple):
    """Where a weight is in a checkpoint."""

    key: str
    shape: Axes  # Of the whole tensor.
    share: Share = Share(0, 1, 1)
    is_input_first: bool = False
    offset: float = 0  # What the model adds to the stored numbers.

    def part_of(self, tensor: np.ndarray) -> np.ndarray:
        """A view of this weight's entries, in their order."""
        start, stop, total, groups = self.share
        return tensor.reshape(groups, total, -1)[:, start:stop]


def _aligned(shape: Axes, dtype: np.dtype) -> np.ndarray:
    """An empty array that JAX's CPU client takes over without a copy."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def _chunks(shape: Axes) -> Iterator[tuple[int, int]]:
    rows = max(_CHUNK // math.prod(shape[1:]), 1)
    return ((x, min(x + rows, shape[0])) for x in range(0, shape[0], rows))


class Checkpoint:
    """A checkpoint's tensors, with its adapter merged in.

    They are listed at the first read, so a config is refused before a download.
    """

    def __init__(
        self, name: object, listed: Callable[[], Iterable[Tensor]], adapter: LoraAdapter
    ) -> None:
        self._name, self._listed, self._adapter = name, listed, adapter
        self._read = set[str]()

    @functools.cached_property
    def _tensors(self) -> dict[str, Tensor]:
        return by_bare_key(self._listed(), self._name)

    def __contains__(self, key: str) -> bool:
        return bare(key) in self._tensors

    def parameter(
        self,
        label: str,
        pieces: Sequence[Stored],
        axes: Sizes,
        dtype: np.dtype,
        put: Callable[[np.ndarray], jax.Array],
    ) -> pz.Parameter[NamedArray]:
        """A weight, which is made of some pieces of equal size, one after the other."""
        tensors = list(map(self._checked, pieces))
        data = _aligned((*axes.values(),), dtype)
        for own, tensor, target in zip(
            pieces, tensors, data.reshape(len(pieces), -1), strict=True
        ):
            if target.size == math.prod(own.shape):
                self._fill(target.reshape(own.shape), own, tensor)
            else:
                self._fill(whole := np.empty(own.shape, dtype), own, tensor)
                part = own.part_of(whole)
                target.reshape(part.shape)[...] = part
        array = put(data).block_until_ready()
        value = NamedArray(collections.OrderedDict(axes), array)
        return pz.Parameter(value=value, label=label)

    def _fill(self, target: np.ndarray, own: Stored, tensor: Tensor) -> None:
        factors = None
        if update := self._adapter.updates.get(bare(own.key)):
            factors = update.factors(own.is_input_first)
            if (len(factors[0]), factors[1].shape[1]) != own.shape:
                raise ValueError(
                    f"{update.down.key} and its lora_B do not fit {tensor.key} of "
                    f"{self._name}, with the shape {own.shape}.\nUse the base model "
                    "that the adapter was trained on."
                )
        for start, stop in _chunks(own.shape):
            rows = tensor.rows(start, stop)
            if factors:
                rows = rows.astype(np.float32) + factors[0][start:stop] @ factors[1]
            target[start:stop] = rows
        if own.offset:
            target += own.offset

    def _checked(self, own: Stored) -> Tensor:
        key, name, adapter = bare(own.key), self._name, self._adapter
        self._read.add(key)
        tensor = adapter.copies.get(key) or adapter.base.get(key)
        if (tensor := tensor or self._tensors.get(key)) is None:
            raise ValueError(
                f"{name} lacks the weight {own.key}, which its config calls for.\n"
                "Save the whole language model with its head: `AutoModelForCausalLM`."
            )
        if tensor.dtype not in FLOATS:
            raise ValueError(
                f"{name} stores {tensor.key} as {tensor.dtype}. Quantised weights "
                "cannot be loaded: choose a checkpoint with floats."
            )
        if tensor.shape != own.shape:
            raise ValueError(
                f"{name} has {tensor.key} with the shape {tensor.shape}, but its "
                f"config calls for {own.shape}.\nUse the config that was saved with it."
            )
        return tensor

    def tie(self, table: Stored, head: Stored) -> bool:
        """Lets either stand in for the other, and says if they are then one weight."""
        keys, adapter = (bare(table.key), bare(head.key)), self._adapter
        for tensors in self._tensors, adapter.base:
            for key, other in keys, keys[::-1]:
                if other in tensors:
                    tensors.setdefault(key, tensors[other])
        a, b = self._checked(table), self._checked(head)
        if any(key in adapter.updates or key in adapter.copies for key in keys):
            return False
        spans = () if a is b else _chunks(table.shape)
        if all(np.array_equal(a.rows(*x), b.rows(*x), equal_nan=True) for x in spans):
            return True
        warn(
            f"{self._name} has tie_word_embeddings, but {b.key} differs from {a.key}. "
            "They are kept apart, as transformers keeps them."
        )
        return False

    def check_all_read(self) -> None:
        if keys := sorted(set[str]().union(*self._adapter) - self._read):
            raise ValueError(
                f"The adapter changes {_some(keys)}, which {self._name} has no use "
                "for.\nUse the base model that the adapter was trained on."
            )
        unread = self._tensors.keys() - self._read
        if keys := sorted(key for key in unread if not _BUFFERS.search(key)):
            warn(
                f"{self._name} has weights that its config has no use for: "
                f"{_some(keys)}. Check that the two belong together."
            )


def _some(keys: Sequence[str]) -> str:
    return ", ".join(keys[:3]) + f" and {len(keys) - 3} more" * (len(keys) > 3)
