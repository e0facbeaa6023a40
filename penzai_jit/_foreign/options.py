"""Checks the options that `FromNumpy` and `FromTorch` share."""

from typing import Any

import jax
import jax.numpy as jnp

from .._base.errors import axis_names, expect
from .._tree.templates import filled
from .promise import take_results


def normalise_options(layer: Any) -> None:
    expect(isinstance(layer.batched, bool), "batched", "True or False", layer.batched)
    vars(layer).update(
        axes=None if layer.axes is None else axis_names(layer.axes, "axes"),
        out_axes=_checked_out_axes(layer.out_axes),
        out_like=checked_out_like(layer.out_like),
    )


def is_names(spec: Any) -> bool:
    is_sequence = isinstance(spec, (tuple, list))
    return isinstance(spec, str) or (
        is_sequence and all(isinstance(x, str) for x in spec)
    )


def _checked_out_axes(spec: Any) -> Any:
    """Names, or a tuple, list or dict of such specifications, or None."""
    if isinstance(spec, dict):
        return {key: _checked_out_axes(item) for key, item in spec.items()}
    if isinstance(spec, (tuple, list)) and not is_names(spec):
        return tuple(map(_checked_out_axes, spec))
    return None if spec is None else axis_names(spec, "out_axes")


def checked_out_like(out_like: Any) -> Any:
    """The same tree with types in place of arrays, or a function as it is."""

    def abstract(x: Any) -> Any:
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
