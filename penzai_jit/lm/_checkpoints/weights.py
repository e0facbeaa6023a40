"""Makes a model's weights from a checkpoint's tensors, with little extra memory."""

import collections
import functools
import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from penzai import pz
from penzai.core.named_axes import NamedArray

from ..._base.aliases import Axes
from ..._base.tracebacks import warn
from .changes import Changes
from .stacks import unstacked
from .tensors import FLOATS, Tensor, bare, row_spans

Sizes = dict[str, int]

_BUFFERS = re.compile(r"(attn|attention)\.(masked_)?bias$|\.inv_freq$")  # Not weights.
_ALIGNMENT = 64


class Share(NamedTuple):
    """The entries from `start` to `stop` of every `total`, in each of `groups` groups.

    The keys in a fused matrix of queries, keys and values are `Share(1, 2, 3)`.
    """

    start: int
    stop: int
    total: int
    groups: int = 1


WHOLE = Share(start=0, stop=1, total=1)


class Stored(NamedTuple):
    """Where a weight is in a checkpoint."""

    key: str
    shape: Axes  # Of the whole tensor.
    share: Share = WHOLE
    is_input_first: bool = False
    offset: float = 0  # What the model adds to the stored numbers.
    # For one expert's matrix: where all the experts' go, if they are saved as one.
    stack: "Stored | None" = None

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


class Checkpoint:
    """A checkpoint's tensors, with its adapter merged in.

    They are listed at the first read, so a config is refused before a download.
    """

    def __init__(
        self, name: object, listed: Callable[[], Iterable[Tensor]], adapter: Changes
    ) -> None:
        self._name = name
        self._listed = listed
        self._adapter = adapter
        self._read: set[str] = set()

    @functools.cached_property
    def _tensors(self) -> dict[str, Tensor]:
        return unstacked(self._listed(), self._name)

    def parameter(
        self,
        label: str,
        pieces: Sequence[Stored],
        axes: Sizes,
        dtype: np.dtype,
        put: Callable[[np.ndarray], jax.Array],
    ) -> pz.Parameter[NamedArray]:
        """A weight, which is made of some pieces of equal size, one after the other."""
        tensors = list(map(self.tensor, pieces))
        data = _aligned(tuple(axes.values()), dtype)
        targets = data.reshape(len(pieces), -1)
        for piece, tensor, target in zip(pieces, tensors, targets, strict=True):
            if target.size == math.prod(piece.shape):
                self._fill(target.reshape(piece.shape), piece, tensor)
            else:
                whole = np.empty(piece.shape, dtype)
                self._fill(whole, piece, tensor)
                part = piece.part_of(whole)
                target.reshape(part.shape)[...] = part
        array = put(data).block_until_ready()
        value = NamedArray(collections.OrderedDict(axes), array)
        return pz.Parameter(value=value, label=label)

    def _fill(self, target: np.ndarray, stored: Stored, tensor: Tensor) -> None:
        can_overflow = target.dtype == np.float16 and tensor.dtype != "F16"
        for start, stop in row_spans(stored.shape):
            rows = tensor.rows(start, stop)
            with np.errstate(over="ignore"):
                target[start:stop] = rows
            if can_overflow and _has_overflowed(rows, target[start:stop]):
                raise ValueError(
                    f"{self._name} has numbers in {tensor.key} that are too large for "
                    'float16.\nPass dtype="bfloat16".'
                )
        if stored.offset:
            target += stored.offset

    def tensor(self, stored: Stored) -> Tensor:
        """Finds and checks a tensor. Its rows come with the adapter's changes."""
        key = bare(stored.key)
        name = self._name
        self._read.add(key)
        tensor = self._adapter.replacement(key) or self._tensors.get(key)
        if tensor is None:
            raise ValueError(
                f"{name} lacks the weight {stored.key}, which its config calls for.\n"
                "Save the whole language model with its head: `AutoModelForCausalLM`."
            )
        if tensor.dtype not in FLOATS:
            raise ValueError(
                f"{name} stores {tensor.key} as {tensor.dtype}. Quantised weights "
                "cannot be loaded: choose a checkpoint with floats."
            )
        tensor = self._adapter.with_tokens(key, tensor)
        if tensor.shape != stored.shape:
            raise ValueError(
                f"{name} has {tensor.key} with the shape {tensor.shape}, but its "
                f"config calls for {stored.shape}.\n"
                "Use the config that was saved with it."
            )
        update = self._adapter.updates.get(key)
        if update is None:
            return tensor
        return update.added_to(tensor, is_input_first=stored.is_input_first, owner=name)

    def tie(self, table: Stored, head: Stored) -> bool:
        """Lets either stand in for the other, and says if they are then one weight."""
        table_key = bare(table.key)
        head_key = bare(head.key)
        for tensors in self._tensors, self._adapter.base:
            if head_key in tensors:
                tensors.setdefault(table_key, tensors[head_key])
            if table_key in tensors:
                tensors.setdefault(head_key, tensors[table_key])
        self._adapter.tie_tokens(table_key, head_key)
        table_tensor = self.tensor(table)
        head_tensor = self.tensor(head)
        if _are_equal(table_tensor, head_tensor):
            return True
        if self._adapter.changed_keys().isdisjoint([table_key, head_key]):
            warn(
                f"{self._name} has tie_word_embeddings, but {head_tensor.key} differs "
                f"from {table_tensor.key}. They are kept apart, as transformers keeps "
                "them."
            )
        return False

    def ignore(self, key: str) -> None:
        """Lets a module's tensors be there, though the model has no use for them."""
        keys = self._tensors.keys() | self._adapter.changed_keys()
        self._read.update(x for x in keys if x.startswith(f"{key}."))

    def check_all_read(self) -> None:
        unused = sorted(self._adapter.changed_keys() - self._read)
        if unused:
            raise ValueError(
                f"The adapter changes {_some(unused)}, which {self._name} has no use "
                "for.\nUse the base model that the adapter was trained on."
            )
        unread = self._tensors.keys() - self._read
        unused = sorted(key for key in unread if not _BUFFERS.search(key))
        if unused:
            warn(
                f"{self._name} has weights that its config has no use for: "
                f"{_some(unused)}. Check that the two belong together."
            )


def _are_equal(a: Tensor, b: Tensor) -> bool:
    """Compares two tensors of one shape, a few rows at a time."""
    return a is b or all(
        np.array_equal(a.rows(start, stop), b.rows(start, stop), equal_nan=True)
        for start, stop in row_spans(a.shape)
    )


def _has_overflowed(wide: np.ndarray, narrow: np.ndarray) -> bool:
    is_infinite = np.isinf(narrow)
    return bool(is_infinite.any() and np.isfinite(wide[is_infinite]).any())


def _some(keys: Sequence[str]) -> str:
    shown = ", ".join(keys[:3])
    return f"{shown} and {len(keys) - 3} more" if len(keys) > 3 else shown
