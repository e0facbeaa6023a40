"""Spreads a loaded model over the devices of a mesh."""

import math
from collections.abc import Mapping

import jax
import numpy as np
from jax.sharding import Mesh
from penzai.core.named_axes import NamedArrayBase

from ..._base.errors import expect
from ..._tree.places import Place, until
from ..._tree.variables import split_with_values
from .products import PreciseLinear, is_explicitly_split

_INPUT_AXES = "batch", "data"
_SPLIT_AXES = "heads", "head_groups", "query_heads", "neurons", "vocabulary"
_TABLE = "embedder.embeddings"

_NOT_EXPLICITLY = """\
{} is split over an explicit mesh axis, and Penzai's layers cannot combine it with \
arrays that are not.
{} Or make the mesh with `axis_types` of `jax.sharding.AxisType.Auto`, where any array \
may be split."""


def check_mesh(mesh: object) -> None:
    ok = mesh is None or (isinstance(mesh, Mesh) and not mesh.empty)
    fix = "`jax.make_mesh` makes one."
    expect(ok, "mesh", "a `jax.sharding.Mesh` or None", mesh, fix)


def on_mesh(data: np.ndarray, mesh: Mesh, split: int | None = None) -> jax.Array:
    """Sends each of this process's devices its part of the dimension `split`."""
    spec = [_weight_axes(mesh) if i == split else None for i in range(data.ndim)]
    sharding = jax.NamedSharding(mesh, jax.P(*spec))
    return jax.make_array_from_callback(data.shape, sharding, lambda at: data[at])


def _weight_axes(mesh: Mesh) -> tuple[str, ...]:
    return tuple(x for x in mesh.axis_names if x not in _INPUT_AXES)


def split_dimension(label: str, axes: Mapping[str, int], mesh: Mesh) -> int | None:
    """The dimension along which a weight is divided, or None if it stays whole.

    On an explicit mesh, only `PreciseLinear` can say where its result goes.
    """
    count = math.prod(mesh.shape[x] for x in _weight_axes(mesh))
    is_matrix = "embedding" in axes and "experts" not in axes
    if mesh.explicit_axes and (label.endswith(_TABLE) or not is_matrix):
        return None
    for name in _SPLIT_AXES:
        if count > 1 and axes.get(name, 1) % count == 0:
            return list(axes).index(name)
    return None


def _is_array_or_precise_linear(node: object) -> bool:
    return isinstance(node, (NamedArrayBase, PreciseLinear))


def is_on_an_explicit_mesh(tree: object) -> bool:
    leaves = (place.node for place in Place(tree, split=split_with_values).leaves())
    arrays = (x for x in leaves if isinstance(x, jax.Array))
    return any(jax.typeof(x).sharding.mesh.explicit_axes for x in arrays)


def check_explicit_splits(body: object, tokens: NamedArrayBase | None = None) -> None:
    """Refuses arrays that are split over an explicit axis of a mesh.

    JAX's own errors for these name neither the array nor a fix.
    """
    if tokens is not None and is_explicitly_split(tokens):
        fix = "Pass them whole."
        raise ValueError(_NOT_EXPLICITLY.format("The array of tokens", fix))
    split = until(_is_array_or_precise_linear, split_with_values)
    for place in Place(body, ".body", split).walk():
        if not isinstance(place.node, NamedArrayBase):
            continue
        if not jax.typeof(place.node.data_array).sharding.mesh.explicit_axes:
            return  # One array tells, and a walk of the whole model is slow.
        if is_explicitly_split(place.node):
            fix = "Let `pj.lm.load(..., mesh=mesh)` place the weights."
            raise ValueError(_NOT_EXPLICITLY.format(f"The array at {place.path}", fix))
