"""Finds the layers of a transformer that padding or a cache might mislead.

Penzai's own layers and our edits go by token positions, so they give a text the same
answer wherever it stands. A user's layer may count entries or mix them instead.
"""

from collections.abc import Callable, Iterator

import jax.numpy as jnp
from penzai import pz
from penzai.core.named_axes import NamedArrayBase
from penzai.toolshed.save_intermediates import SaveIntermediate

from ..._base.features import FeatureRole, has_role
from ..._edits.held import Held
from ..._edits.positions import KV_SEQ, POSITION_AXES, SideInputs, positions_along
from ..._padding import known_layers
from ..._padding.known_layers import MASKS, innermost_layers
from ..._tree.named import root_of
from ..._tree.places import Place
from ..._tree.variables import is_variable

# After the mask, these keep a masked score masked and a zero weight zero.
_KEEP_MASK = (*MASKS, Held, pz.nn.CastToDType, pz.nn.Identity, SaveIntermediate)


class _AttentionParts:
    """The layers of an attention that mix positions, if it has the usual ones.

    Those are a product of queries and keys, a causal mask, a softmax over the keys and
    a product with the values. Any further softmax or product is taken for an edit.

    Attributes:
        is_usual: Whether it has those four, in that order.
        after_mask: The other layers between the mask and the product with the values.
    """

    def __init__(self, attention: pz.nn.Attention) -> None:
        scoring = [x.node for x in innermost_layers(attention.query_key_to_attn)]
        mixing = [x.node for x in innermost_layers(attention.attn_value_to_output)]
        product = _first_part(scoring, pz.nn.NamedEinsum)
        mask = _first_part(scoring, MASKS)
        softmax = _first_part(scoring, pz.nn.Softmax, start=mask)
        values = _first_part(mixing, pz.nn.NamedEinsum)
        self.is_usual = (
            product < mask < softmax < len(scoring)
            and values < len(mixing)
            and scoring[softmax].axes in (KV_SEQ, (KV_SEQ,))
        )
        self._parts: list[object] = []
        self.after_mask = scoring[mask + 1 : softmax] + scoring[softmax + 1 :]
        if self.is_usual:
            masks = [x for x in scoring[:softmax] if _is_part(x, MASKS)]
            self._parts = [scoring[product], *masks, scoring[softmax], mixing[values]]
            # One object in two places would be taken for the usual part at both.
            self.is_usual = sum(map(self._has, [*scoring, *mixing])) == len(self._parts)

    def _has(self, layer: object) -> bool:
        return any(layer is part for part in self._parts)

    def knows(self, layer: object) -> bool:
        """Whether one of its layers gives a text the same answer wherever it stands."""
        if self._has(layer):
            return True
        is_after_mask = any(layer is x for x in self.after_mask)
        is_per_token = has_role(type(layer), FeatureRole.PER_POSITION)
        if is_after_mask and not (is_per_token or isinstance(layer, _KEEP_MASK)):
            return False
        return known_layers.is_per_position(layer, POSITION_AXES)


def _is_part(layer: object, classes: type | tuple[type, ...]) -> bool:
    is_known = known_layers.is_attention_part(layer, POSITION_AXES)
    return is_known and issubclass(type(layer), classes)


def _first_part(
    layers: list[object], classes: type | tuple[type, ...], start: int = 0
) -> int:
    """The index of the first of Penzai's own layers of some classes, or the length."""
    indices = range(start, len(layers))
    return next((i for i in indices if _is_part(layers[i], classes)), len(layers))


def may_unmask(attention: pz.nn.Attention) -> bool:
    """Whether a query might give weight to a later key, as after a `Patch`."""
    return any(type(x) not in _KEEP_MASK for x in _AttentionParts(attention).after_mask)


def unknown_layers(
    place: Place, attention: _AttentionParts | None = None
) -> Iterator[Place]:
    """The outermost layers whose code does not tell us what they do along "seq"."""
    node = place.node
    if known_layers.has_layers(node):
        if issubclass(type(node), pz.nn.Attention):
            attention = _AttentionParts(node)
            if not attention.is_usual:
                yield place
                return
        for child in place.children():
            yield from unknown_layers(child, attention)
    elif has_role(type(node), FeatureRole.STAND_IN):  # Its block has no such layer.
        return
    elif callable(node) and not is_variable(node):
        if attention:
            is_known = attention.knows(node)
        else:
            is_known = known_layers.is_per_position(node, POSITION_AXES)
            is_known = is_known or known_layers.is_recurrent(node, POSITION_AXES)
        if not is_known:
            yield place


def with_guards(
    body: pz.nn.Layer, guard: Callable[[pz.nn.Layer, str], object]
) -> pz.nn.Layer:
    """A copy with `guard(layer, path)` in place of each layer that is not known."""
    for place in list(unknown_layers(Place(body, ".body"))):
        guarded = guard(place.node, place.path)
        if guarded is not place.node:
            body = replaced_at(body, place, guarded)
    return body


def replaced_at(tree: pz.nn.Layer, like: Place, node: object) -> pz.nn.Layer:
    """A copy of a tree with `node` at the route that a place has in a similar tree."""
    place = Place(tree)
    for position in like.route:
        place = place.children()[position]
    return place.root_with(node)


def _are_alike(a: object, b: object) -> bool:
    return (
        isinstance(a, NamedArrayBase)
        and isinstance(b, NamedArrayBase)
        and a.positional_shape == b.positional_shape
        and dict(a.named_shape) == dict(b.named_shape)
    )


def without_padding(
    result: object, x: NamedArrayBase, side_inputs: SideInputs
) -> object:
    """A layer's result, with what it made of the padding undone.

    A NaN there would reach the real positions, as attention multiplies it by 0. And a
    weight on a key that is padding would add that key's value.
    """

    def undo(_: Place, y: object) -> object:
        if not isinstance(y, NamedArrayBase) or y is x:
            return y
        is_like_input = _are_alike(y, x)
        old = x.astype(y.dtype) if is_like_input else jnp.zeros((), y.dtype)
        new = y
        for axis in POSITION_AXES:
            if axis not in y.named_shape:
                continue
            is_real = positions_along(axis, y, side_inputs) >= 0
            if is_real.named_shape.keys() <= y.named_shape.keys():
                new = pz.nx.nmap(jnp.where)(is_real, new, old)
        return new.order_like(x if is_like_input else y)

    return root_of(result).rebuild(undo)
