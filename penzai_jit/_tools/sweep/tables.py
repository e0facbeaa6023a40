"""Stacks the measurements of a sweep's runs along the axes "site" and "value"."""

import collections
from collections.abc import Sequence

import jax
import numpy as np
from penzai import pz
from penzai.core.named_axes import NamedArrayBase

from ..._tree.flatten import BadLeafError, from_numpy
from ..._tree.named import data_axes, to_numpy
from ..._tree.nodes import Parts
from ..._tree.places import Place


def stacked(runs: Sequence[Place], sites: int, values: int) -> object:
    """One measurement for each site and value, as a tree of named arrays."""
    parts = runs[0].parts
    path = runs[0].path
    axes = dict(getattr(runs[0].node, "named_shape", {}))
    try:
        if parts:
            rows = [x.children() if _is_like(x.parts, parts) else () for x in runs]
            columns = list(zip(*rows, strict=True))
        else:
            arrays = [
                _ordered(x.node, axes) if pz.nx.is_namedarray(x.node) else x.node
                for x in runs
            ]
            data = np.stack(arrays, -1)
            data = jax.device_put(
                from_numpy(data).reshape(*data.shape[:-1], sites, values)
            )
    except BadLeafError as bad:
        raise bad.explain(f"the result of measure{path}") from None
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(
            f"What measure returns{path and ' at ' + path} cannot be stacked "
            f"({error}).\nReturn a number, an array or a tree of them, of one shape in "
            "every run."
        ) from None
    if parts:
        return parts.join([stacked(column, sites, values) for column in columns])
    if clash := {"site", "value"}.intersection(axes):
        raise ValueError(
            f"What measure returns has an axis {clash.pop()!r} already.\nRename it."
        )
    axes |= {"site": sites, "value": values}
    return pz.nx.NamedArray(collections.OrderedDict(axes), data)


def _ordered(array: NamedArrayBase, axes: dict[str, int]) -> np.ndarray:
    """The data of a named array, with its positional axes first and then these."""
    named = data_axes(array)
    if named.keys() != axes.keys():
        raise ValueError(f"one has the axes {[*axes]}, and one {[*named]}")
    return to_numpy(array, *axes)


def _is_like(a: Parts | None, b: Parts) -> bool:
    return a is not None and (a.kind, a.statics) == (b.kind, b.statics)
