"""Divides the tensors that stack all of a block's experts into one for each matrix.

Some files have those already, as in "experts.3.gate_proj.weight". Others, and models in
memory, have the stacks "experts.down_proj" and "experts.gate_up_proj":

- In most, a matrix has a row for each output, and the gate's rows come first.
- In gpt-oss's, which alone have biases, it has a column for each output. The gate has
  the even ones.
- gpt-oss's may also be packed as MXFP4, in "..._blocks" and "..._scales". There a
  matrix has a row for each output, and the gate has the even ones.
"""

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from . import mxfp4
from .tensors import Slices, Tensor, by_bare_key

_STACK = re.compile(r"(.+\.experts\.(?:gate_up|down)_proj)(_blocks|_scales)?")


class _Stack(NamedTuple):
    """Some matrices as if they had a row for each output, however they are stored."""

    key: str
    shape: tuple[int, int, int]
    dtype: str
    rows: Callable[[int, range], np.ndarray]  # Of one expert.
    is_interleaved: bool


def unstacked(tensors: Iterable[Tensor], owner: object) -> dict[str, Tensor]:
    """The text model's tensors by bare key, with one for each matrix of each expert."""
    keyed = by_bare_key(tensors, owner)
    parts = (x for key in keyed for x in _parts(key, keyed, owner))
    return by_bare_key(parts, owner)


def expert_matrices(
    stack: str, expert: int, row_count: int, *, is_interleaved: bool
) -> dict[str, range]:
    """Maps the keys of an expert's matrices to their outputs in a stack."""
    owner, _, stack_name = stack.rpartition(".")
    names = stack_name.removesuffix("_proj").split("_")
    size = row_count // len(names)

    def outputs(number: int) -> range:
        if is_interleaved:
            return range(number, row_count, len(names))
        return range(number * size, (number + 1) * size)

    return {
        f"{owner}.{expert}.{name}_proj.weight": outputs(number)
        for number, name in enumerate(names)
    }


def _parts(key: str, keyed: dict[str, Tensor], owner: object) -> Iterator[Tensor]:
    """The matrices in a tensor if it is a stack, or else the tensor itself."""
    tensor = keyed[key]
    match = _STACK.fullmatch(key)
    if match and match[2]:
        stack = _packed(match[1], keyed, owner)
        if match[2] == "_blocks":
            yield from _matrices(stack)
    elif match and len(tensor.shape) == 3:
        has_bias = f"{key}_bias" in keyed
        yield from _matrices(_transposed(tensor) if has_bias else _plain(tensor))
    else:
        yield tensor


def _matrices(stack: _Stack) -> Iterator[Tensor]:
    def read(expert: int, outputs: range, index: Slices) -> np.ndarray:
        return stack.rows(expert, outputs[index[0]])[:, *index[1:]]

    count, row_count, width = stack.shape
    for expert in range(count):
        matrices = expert_matrices(
            stack.key, expert, row_count, is_interleaved=stack.is_interleaved
        )
        for key, outputs in matrices.items():
            read_matrix = functools.partial(read, expert, outputs)
            yield Tensor(key, (len(outputs), width), stack.dtype, read_matrix)


def _rows(tensor: Tensor, expert: int, span: range) -> np.ndarray:
    index = slice(expert, expert + 1), slice(span.start, span[-1] + 1)
    return tensor.read(index)[0, :: span.step]


def _plain(tensor: Tensor) -> _Stack:
    count, outputs, inputs = tensor.shape
    rows = functools.partial(_rows, tensor)
    shape = count, outputs, inputs
    return _Stack(tensor.key, shape, tensor.dtype, rows, is_interleaved=False)


def _transposed(tensor: Tensor) -> _Stack:
    count, inputs, outputs = tensor.shape

    def rows(expert: int, span: range) -> np.ndarray:
        columns = slice(span.start, span[-1] + 1)
        index = slice(expert, expert + 1), slice(0, inputs), columns
        return tensor.read(index)[0, :, :: span.step].T

    shape = count, outputs, inputs
    return _Stack(tensor.key, shape, tensor.dtype, rows, is_interleaved=True)


def _packed(key: str, keyed: dict[str, Tensor], owner: object) -> _Stack:
    blocks = keyed.get(f"{key}_blocks")
    scales = keyed.get(f"{key}_scales")
    if not (blocks and scales and _are_mxfp4(blocks, scales)):
        raise ValueError(
            f"{owner} does not have {key} as MXFP4, which is {mxfp4.BLOCK_BYTES} bytes "
            f"in {key}_blocks for each byte in {key}_scales.\nCopy it again."
        )

    def rows(expert: int, span: range) -> np.ndarray:
        return mxfp4.widened(_rows(blocks, expert, span), _rows(scales, expert, span))

    count, outputs, block_count = scales.shape
    shape = count, outputs, block_count * mxfp4.BLOCK_SIZE
    stored_key = blocks.key.removesuffix("_blocks")
    return _Stack(stored_key, shape, "F32", rows, is_interleaved=True)


def _are_mxfp4(blocks: Tensor, scales: Tensor) -> bool:
    return (
        blocks.dtype == scales.dtype == "U8"
        and len(scales.shape) == 3
        and blocks.shape == (*scales.shape, mxfp4.BLOCK_BYTES)
    )
