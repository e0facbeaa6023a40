"""The options that `FromNumpy` and `FromTorch` share."""

import abc
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from penzai import pz

from .._base.errors import axis_names, expect
from .._tree.places import naming_cycles
from .._tree.templates import filled
from .outputs import take_results


class ForeignLayer(pz.nn.Layer):
    """Base of the layers whose code is not JAX's. Subclasses declare the fields."""

    axes: Sequence[str] | None
    out_axes: object
    out_like: object
    batched: bool

    @property
    @abc.abstractmethod
    def _title(self) -> str:
        """Names the layer in errors."""

    def __post_init__(self) -> None:
        expect(isinstance(self.batched, bool), "batched", "True or False", self.batched)
        self.__dict__.update(
            axes=None if self.axes is None else axis_names(self.axes, "axes"),
            out_axes=_checked_out_axes(self.out_axes),
            out_like=checked_out_like(self.out_like),
        )


def is_names(spec: object) -> bool:
    if not isinstance(spec, (str, tuple, list)):
        return False
    return all(isinstance(x, str) for x in spec)


@naming_cycles
def _checked_out_axes(out_axes: object) -> object:
    """Names, or a tuple, list or dict of such specifications, or None."""
    if isinstance(out_axes, dict):
        return {key: _checked_out_axes(item) for key, item in out_axes.items()}
    if isinstance(out_axes, (tuple, list)) and not is_names(out_axes):
        return tuple(map(_checked_out_axes, out_axes))
    return None if out_axes is None else axis_names(out_axes, "out_axes")


@naming_cycles
def checked_out_like(out_like: object) -> object:
    """The same tree with types in place of arrays, or a function as it is."""

    def abstract(x: object) -> jax.ShapeDtypeStruct:
        if not (hasattr(x, "shape") and hasattr(x, "dtype")):
            raise TypeError(
                f"out_like holds a {type(x).__name__}, which has no shape and dtype.\n"
                "Use arrays or `jax.ShapeDtypeStruct(shape, dtype)`."
            )
        dtype = str(x.dtype).removeprefix("torch.")
        return jax.ShapeDtypeStruct(tuple(x.shape), jnp.dtype(dtype))

    if out_like is None or callable(out_like):
        return out_like
    template, leaves = take_results(out_like)
    return filled(template, [abstract(leaf.node) for leaf in leaves])
