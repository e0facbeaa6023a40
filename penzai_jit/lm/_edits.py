"""Finds the layers of a transformer that padding or a cache might mislead.

Penzai's own layers and our edits go by token positions, so they give a text the same
answer wherever it stands. A user's layer may count entries or mix them instead.
"""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from penzai import pz
from penzai.core.named_axes import NamedArrayBase
from penzai.toolshed.save_intermediates import SaveIntermediate

from .._foreign.options import ForeignLayer
from .._layers import known_layers
from .._layers.known_layers import MASKS, innermost_layers
from .._layers.positions import POSITION_AXES, PerPosition, SideInputs, positions_along
from .._tree.named import data_of, root_of
from .._tree.places import Place
from .._tree.variables import is_variable

# After the mask, these keep a masked score masked and a zero weight zero.
_KEEP_MASK = (
    *MASKS,
    pz.nn.Softmax,
    pz.nn.CastToDType,
    pz.nn.Identity,
    SaveIntermediate,
)


def _score_layers(attention: Any) -> tuple[list[object], list[object]]:
    """The layers that make the pattern: those before the first mask, and the rest."""
    layers = [x.node for x in innermost_layers(attention.query_key_to_attn)]
    masks = (i for i, layer in enumerate(layers) if isinstance(layer, MASKS))
    first = next(masks, len(layers))
    return layers[:first], layers[first:]


def may_unmask(attention: Any) -> bool:
    """Whether a query might give weight to a later key, as after a `Patch`."""
    masked = _score_layers(attention)[1]
    return not masked or not all(
        type(x) in _KEEP_MASK or _is_softmax(x) for x in masked
    )


def _is_softmax(layer: object) -> bool:
    is_known = known_layers.is_attention_part(layer, POSITION_AXES)
    return is_known and isinstance(layer, pz.nn.Softmax)


def _unknown_layers(place: Place, attention: Any = None) -> Iterator[Place]:
    node = place.node
    if known_layers.has_layers(node):
        if issubclass(type(node), pz.nn.Attention):
            attention = node
            if any(map(_is_softmax, _score_layers(node)[0])):  # It is not causal.
                yield place
                return
        for child in place.children():
            yield from _unknown_layers(child, attention)
    elif callable(node) and not is_variable(node) and not _is_known(node, attention):
        yield place


def _is_known(layer: object, attention: Any) -> bool:
    if attention and known_layers.is_attention_part(layer, POSITION_AXES):
        return True
    if attention and any(layer is x for x in _score_layers(attention)[1]):
        if not isinstance(layer, (*_KEEP_MASK, PerPosition)):
            return False
    return known_layers.is_per_position(layer, POSITION_AXES)


def with_guards(body: object, guard: Callable[[Any, str], object]) -> Any:
    """A copy with `guard(layer, path)` in place of each layer that is not known."""
    for place in list(_unknown_layers(Place(body, ".body"))):
        if (new := guard(place.node, place.path)) is not place.node:
            body = _at(body, place).root_with(new)
    return body


def _at(tree: object, like: Place) -> Place:
    place = Place(tree)
    for position in like.route:
        place = place.children()[position]
    return place


def sees_positions(layer: object) -> bool | None:
    """For a torch or NumPy layer, whether its code gets several positions at once.

    It is None for any other layer. No trace can look into such code.
    """
    if not isinstance(layer, ForeignLayer):
        return None
    return layer.axes is None or not set(layer.axes).isdisjoint(POSITION_AXES)


def differs(result: object, x: object) -> jax.Array:
    """Whether a layer has done more than pass its input on."""
    news, olds = ([leaf.node for leaf in root_of(y).leaves()] for y in (result, x))
    found = jnp.asarray(len(news) != len(olds))
    for new, old in zip(news, olds, strict=False):
        if not _are_alike(new, old):
            return jnp.asarray(new is not old)
        a, b = data_of(new.order_like(old)), data_of(old)
        found |= ~jnp.array_equal(a, b, equal_nan=True)
    return found


def _are_alike(a: object, b: object) -> bool:
    if not (isinstance(a, NamedArrayBase) and isinstance(b, NamedArrayBase)):
        return False
    return (a.positional_shape, {**a.named_shape}) == (
        b.positional_shape,
        {**b.named_shape},
    )


def without_padding(result: object, x: Any, side_inputs: SideInputs) -> Any:
    """A layer's result, with what it made of the padding undone.

    A NaN there would reach the real positions, as attention multiplies it by 0. And a
    weight on a key that is padding would add that key's value.
    """

    def undo(_: Place, y: object) -> object:
        if not isinstance(y, NamedArrayBase) or y is x:
            return y
        old = x.astype(y.dtype) if _are_alike(y, x) else jnp.zeros((), y.dtype)
        new = y
        for axis in filter(y.named_shape.__contains__, POSITION_AXES):
            is_real = positions_along(axis, y, side_inputs) >= 0
            if is_real.named_shape.keys() <= y.named_shape.keys():
                new = pz.nx.nmap(jnp.where)(is_real, new, old)
        return new.order_like(y)

    return root_of(result).rebuild(undo)
