"""Keras keeps a padding mask in an attribute of an array, which a trace would lose."""

import sys
from collections.abc import Sequence
from typing import Any

import jax

from .._signature import frameworks
from .._signature.call import Call
from .._tree.places import Place, naming_cycles

_MASKED_ARGUMENT = """\
The layer at {} runs Keras code, and was given an array that has a Keras mask. The \
compiled program would ignore that mask.
Wrap the layer that makes the mask together with this one, as in `keras.Sequential`."""


def _masking() -> Any:
    return sys.modules["keras.src.backend.common.masking"]


@jax.tree_util.register_pytree_node_class
class _Masked:
    """A node of a result that is built again as its array, with the mask set on it."""

    def __init__(self, array: object, mask: object) -> None:
        self._parts = array, mask

    def tree_flatten(self) -> tuple[Sequence[object], None]:
        return self._parts, None

    @classmethod
    def tree_unflatten(cls, _: None, parts: Sequence[object]) -> object:
        array, mask = parts
        _masking().set_keras_mask(array, mask)
        return array


def _mask_of(value: object) -> object:
    return _masking().get_keras_mask(value) if isinstance(value, jax.Array) else None


@naming_cycles
def with_masks(result: object) -> object:
    """A body's result, in which each mask is one more output."""

    def with_mask(_: Place, node: object) -> object:
        mask = _mask_of(node)
        return node if mask is None else _Masked(node, mask)

    return Place(result, "the result").rebuild(with_mask)


def runs_keras(call: Call) -> bool:
    return frameworks.KERAS in call.body_snapshot.traced.frameworks


def refuse_masked_arguments(call: Call, path: str) -> None:
    if runs_keras(call) and any(_mask_of(x) is not None for x in call.flat.arrays):
        raise TypeError(_MASKED_ARGUMENT.format(path))
