"""Reads log-probabilities from a model's output head, without holding all its logits.

A large batch goes through the head for one *tile* of the vocabulary at a time. Tiles of
tokens would do too, but then "seq" and "batch" would be cut up, and neither an edit's
arrays along them nor the padding of `Bucketed` would mean what it does in a plain call.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from penzai import pz
from penzai.core.named_axes import NamedArray, NamedArrayBase

from ..._base.fields import static_field
from ..._edits.layers import Patch, Steer
from ..._edits.positions import POSITION_AXES, SideInputs
from ..._padding.known_layers import arrays_along, innermost_layers, is_per_position
from ..._tree.named import data_axes, length_of, root_of, with_data
from ..._tree.places import Place
from .._sharing import SharingSequential
from .products import is_explicitly_split

VOCABULARY = "vocabulary"

_TILE_LOGITS = 1 << 23  # 32 MiB. Up to this many are made at once.
_NARROWEST_TILE = 256  # Matrix products slow down below this.

_ENTRY_BY_ENTRY = (
    pz.nn.AddBias,
    pz.nn.CastToDType,
    pz.nn.ConstantRescale,
    pz.nn.Elementwise,
    pz.nn.EmbeddingDecode,
    pz.nn.Identity,
    pz.nn.TanhSoftCap,
    Steer,
)


@pz.pytree_dataclass
class OutputHead(pz.Struct):
    """The layers that end a model's body, from its last matrix on.

    Attributes:
        size: The size of the vocabulary.
        tile: How many of its entries to compute at once.
    """

    layers: pz.nn.Layer
    size: int = static_field()
    tile: int = static_field()


def split_at_head(
    body: pz.nn.Layer, *, token_count: int, size: int
) -> tuple[pz.nn.Layer, OutputHead | None]:
    """A body without its head, and that head, if so many tokens' logits need tiles.

    The body stays whole if a layer after the head needs all the logits, or might.
    """
    tile = max(_TILE_LOGITS // max(token_count, 1), _NARROWEST_TILE)
    if tile >= size or type(body) not in (pz.nn.Sequential, SharingSequential):
        return body, None
    steps = body.sublayers
    for start in reversed(range(len(steps))):
        layers = [place.node for place in innermost_layers(steps[start])]
        arrays = arrays_along(steps[start], [VOCABULARY])
        fits = all(length_of(array, VOCABULARY) == size for array in arrays)
        if not (fits and all(map(_works_on_a_tile, layers))):
            break
        if any(map(_makes_logits, layers)):
            even_tile = math.ceil(size / math.ceil(size / tile))
            head = OutputHead(pz.nn.Sequential(steps[start:]), size, even_tile)
            return dataclasses.replace(body, sublayers=steps[:start]), head
    return body, None


def _works_on_a_tile(layer: object) -> bool:
    """Whether it gives a tile of its result, once its own arrays are cut to that."""
    if not is_per_position(layer, POSITION_AXES):
        return False
    if isinstance(layer, pz.nn.Linear):
        return VOCABULARY not in layer.in_axis_names
    if isinstance(layer, Patch):  # A subspace spans the whole vocabulary.
        return layer.basis is None
    return isinstance(layer, _ENTRY_BY_ENTRY)


def _makes_logits(layer: object) -> bool:
    if isinstance(layer, pz.nn.Linear):
        return VOCABULARY in layer.out_axis_names
    return isinstance(layer, pz.nn.EmbeddingDecode)


def log_probs_of(
    targets: NamedArrayBase,
    is_scored: NamedArray,
    *,
    head: OutputHead | None,
    x: NamedArray,
    side_inputs: SideInputs,
) -> NamedArray:
    """The log-probability that each position gives its target, or 0 if not scored.

    Args:
        targets: A token's id for each position.
        is_scored: The positions that count. The others' logits may be anything.
        head: What `split_at_head` has taken off the model.
        x: The result of the rest: the head's input, or else the logits.
        side_inputs: For the head's layers.
    """
    if head is None:
        return pz.nx.nmap(_from_logits)(x.untag(VOCABULARY), targets, is_scored)
    layers = _with_each_array(pz.freeze_variables(head.layers), _on_every_device)

    # A backward pass would otherwise keep every tile.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def of_tile(first_new: jax.Array) -> _TileSums:
        # The last tile overlaps the one before it, so that all have one shape.
        start = jnp.minimum(first_new, head.size - head.tile)
        cut = functools.partial(_cut_to_tile, start=start, size=head.tile)
        logits = _with_each_array(layers, cut)(x, **side_inputs)
        ids = start + jnp.arange(head.tile)
        return pz.nx.nmap(_tile_sums)(
            logits.untag(VOCABULARY), ids, ids >= first_new, targets, is_scored
        )

    # Each of the sums gains a positional axis, along the tiles.
    sums = jax.lax.map(of_tile, np.arange(0, head.size, head.tile, dtype=np.int32))
    return pz.nx.nmap(_from_tiles)(sums, is_scored)


def _with_each_array(
    layers: pz.nn.Layer, change: Callable[[NamedArrayBase], NamedArrayBase]
) -> pz.nn.Layer:
    """A copy in which `change` has replaced each array along the vocabulary."""

    def replace(_: Place, node: object) -> object:
        return change(node) if length_of(node, VOCABULARY) else node

    return root_of(layers).rebuild(replace)


def _on_every_device(array: NamedArrayBase) -> NamedArrayBase:
    """On an explicit mesh, JAX cannot slice along an axis that is split."""
    if not is_explicitly_split(array):
        return array
    whole = jax.NamedSharding(jax.typeof(array.data_array).sharding.mesh, jax.P())
    return with_data(array, jax.sharding.reshard(array.data_array, whole))


def _cut_to_tile(
    array: NamedArrayBase, *, start: jax.Array, size: int
) -> NamedArrayBase:
    axis = data_axes(array)[VOCABULARY]
    data = jax.lax.dynamic_slice_in_dim(array.data_array, start, size, axis)
    return with_data(array, data)


def _widened(logits: jax.Array, is_scored: jax.Array) -> jax.Array:
    """Logits in float32. Any that are not scored could put NaN into a gradient."""
    dtype = jnp.promote_types(logits.dtype, np.float32)
    return jnp.where(is_scored, logits, 0).astype(dtype)


def _from_logits(
    logits: jax.Array, target: jax.Array, is_scored: jax.Array
) -> jax.Array:
    logits = _widened(logits, is_scored)
    chosen = logits[jnp.where(is_scored, target, 0)]
    return jnp.where(is_scored, chosen - jax.nn.logsumexp(logits), 0)


class _TileSums(NamedTuple):
    """What one position needs of a tile's logits."""

    largest: jax.Array
    total: jax.Array  # The sum of `exp(logits - largest)`.
    chosen: jax.Array  # The target's logit, or 0 if that is in another tile.


def _tile_sums(
    logits: jax.Array,
    ids: jax.Array,
    is_new: jax.Array,
    target: jax.Array,
    is_scored: jax.Array,
) -> _TileSums:
    logits = jnp.where(is_new, _widened(logits, is_scored), -np.inf)
    # An edit may have ruled out a whole tile, and -inf less -inf is NaN.
    lowest = jnp.finfo(logits.dtype).min
    largest = jax.lax.stop_gradient(logits.max(initial=lowest))
    return _TileSums(
        largest=largest,
        total=jnp.exp(logits - largest).sum(),
        chosen=logits.sum(where=is_new & (ids == target)),
    )


def _from_tiles(sums: _TileSums, is_scored: jax.Array) -> jax.Array:
    largest = sums.largest.max()
    total = (sums.total * jnp.exp(sums.largest - largest)).sum()
    return jnp.where(is_scored, sums.chosen.sum() - largest - jnp.log(total), 0)
