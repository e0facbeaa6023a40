"""`lm.logit_attribution`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from penzai import pz
from penzai.core.named_axes import NamedArray, NamedArrayBase

from ..._base.errors import expect
from ..._base.tracebacks import hiding_frames
from ..._graph.precision import full_precision
from ..._tools.record.record import record_places
from ..._tree.named import data_of
from ..._tree.places import Place
from ..._wrappers.jitted import Jitted
from .._model.layers import public
from .._model.tokens import Padded, check_ids, own_rows
from .._model.wrappers import opened
from .activations import stacked
from .heads import HEADS, HeadAxes
from .layout import BLOCK, Layout, is_index, last_layer
from .norms import NORMS, FixedNorm, check_can_be_fixed, widened
from .readouts import final_norm_of, head_of, matrix_of, soft_caps_of
from .roles import Roles

_VOCABULARY = "vocabulary"
_REPLACED = """\
{title} has been replaced by another layer with its weights, at {path}, so the heads' \
shares are unknown.
Keep the `LayerNorm` or `RMSLayerNorm`, and edit the layers in it."""


@public
@hiding_frames
def logit_attribution(
    model: object, tokens: NamedArrayBase | Padded, target: int | NamedArrayBase
) -> dict[str, NamedArray]:
    """Each component's direct share in the logit of a token, at each position.

    The norms' divisors are held at the values that they have in this run. So the shares
    add up to the logit, before any soft cap. A norm's division may have been removed,
    or replaced by a `pz.nn.ConstantRescale`. Any other replacement is a `ValueError`.

    Args:
        model: A transformer, which may be wrapped and edited.
        tokens: Ids along "seq", or a `Padded`.
        target: A token's id, or a named array of them, such as one for each row.

    Returns:
        A dict of arrays with the axes of the tokens and the target. "embed" is the
        share of the token and position embeddings. "heads" is that of the site
        "result", with the further axes "block" and "heads". "mlp" is that of "mlp_out",
        along "block". "bias" is that of the norms' shifts and of attention's output
        biases. "edits" is the rest: what inserted layers have added elsewhere, and
        rounding.

    Examples:
        >>> tokens, four = tokenizer.encode("One, two, three,"), 1440
        >>> shares = pj.lm.logit_attribution(gpt2, tokens, four)
        >>> shares["heads"].named_shape
        {'block': 6, 'heads': 12, 'seq': 6}
    """
    vocabulary = opened(model)[1].metadata.vocab_size
    own_rows(tokens, "tokens", vocabulary)
    _check_target(target, tokens, vocabulary)
    layout, roles = Layout(model), Roles()
    norm = final_norm_of(layout)
    check_can_be_fixed(norm, "The final norm")
    caps = soft_caps_of(layout)
    blocks = [_sources(layout, index, roles) for index in range(len(layout.blocks))]
    ends = _Ends(
        embedded=_before(layout.site("resid_pre", 0)),
        stream=_before(norm),
        normalized=last_layer(layout.site("final_norm")),
        logits=_edited_logits(layout, caps),
    )
    ends, blocks = _recorded(layout, tokens, (ends, blocks))
    ids = np.int32(target) if is_index(data_of(target)) else target
    head = matrix_of(head_of(layout))
    direction, shares = _from_ends(ends, norm.node, head, ids)
    columns = zip(*(_from_block(block, direction) for block in blocks), strict=True)
    return _completed(*shares, *(stacked([*column]) for column in columns))


def _check_target(target: Any, tokens: Any, vocabulary: int) -> None:
    data, shape = data_of(target), dict(getattr(target, "named_shape", {}))
    is_named = isinstance(target, NamedArrayBase) and not target.positional_shape
    is_ids = is_named and jnp.issubdtype(data.dtype, np.integer)
    fix = "Get an id with `tokenizer.token_id`."
    expect(is_ids or is_index(target), "target", "an id or named ids", target, fix)
    own = getattr(
        tokens.tokens if isinstance(tokens, Padded) else tokens, "named_shape", {}
    )
    reserved = BLOCK, HEADS, _VOCABULARY, "embedding", "projection"
    fits = all(own.get(x, n) == n and x not in reserved for x, n in shape.items())
    expected = f"along the tokens' axes {dict(own)}, or axes of its own"
    expect(fits, "target", expected, shape, "", ValueError)
    if not isinstance(data, jax.core.Tracer):
        check_ids(np.ravel(data), vocabulary, "target")


# In these two, a `Place` stands for its layer's result until that has been recorded.
class _Ends(NamedTuple):
    embedded: Any
    stream: Any
    normalized: Any
    logits: Any


class _Sources(NamedTuple):
    """What one block writes to the stream."""

    heads: Any  # The site "result" if it has edits, or else the much smaller "z".
    projection: NamedArray | None  # The matrix that leads from "z" to "result".
    axes: HeadAxes
    biases: list[NamedArray]
    norm: object  # The one after attention, as in Gemma 2, or None.
    norm_input: Any
    mlp: Any


def _siblings(place: Place) -> list[Place]:
    return place.parent.children() if place.parent else []


def _before(place: Place) -> Place:
    """The layer whose result is the input of the one at a place."""
    while place.parent and not (type(place.parent.node) is list and place.route[-1]):
        place = place.parent
    return _siblings(place)[place.route[-1] - 1]


def _edited_logits(layout: Layout, caps: list[Place]) -> Place | None:
    """The logits before any soft cap, if the head alone does not make those."""
    last = layout.site("logits")
    end = _before(caps[0]) if caps else _before(last) if last.node._is_idle() else last
    return None if end.node is head_of(layout) else end


def _norm_after_attention(end: Place, index: int, roles: Roles) -> Place | None:
    """The norm before a block's site "attn_out", if the family has one there."""
    title = f"The norm after the attention of block {index}"
    for step in _siblings(end):
        if roles.has(step.node, "post_attention_norm"):
            norms = (x for x in step.walk() if issubclass(type(x.node), NORMS))
            if (norm := next(norms, None)) is None:
                raise ValueError(_REPLACED.format(title=title, path=step.path))
            check_can_be_fixed(norm, title)
            return norm
    return None


def _sources(layout: Layout, index: int, roles: Roles) -> _Sources:
    result, end = layout.site("result", index), layout.site("attn_out", index)
    is_idle = result.node._is_idle()
    later = [x.node for x in _siblings(result) if roles.has(x.node, "attention/output")]
    norm = _norm_after_attention(end, index, roles)
    return _Sources(
        heads=last_layer(layout.site("z", index) if is_idle else result),
        projection=matrix_of(*result.node.projection.sublayers[:1])
        if is_idle
        else None,
        axes=result.node.heads,
        biases=[x.bias.value for x in later if isinstance(x, pz.nn.AddBias)],
        norm=norm.node if norm else None,
        norm_input=_before(norm) if norm else None,
        mlp=last_layer(layout.site("mlp_out", index)),
    )


def _recorded(layout: Layout, tokens: object, tree: Any) -> Any:
    """A copy of a tree with the value of each place, from one run of the model."""
    root = Place(tree)
    places = {x.node.path: x.node for x in root.leaves() if isinstance(x.node, Place)}
    found = record_places(
        layout.model, [*places.values()], (tokens,), None, None, False
    )
    values = dict(zip(found.paths, found.values, strict=True))
    return root.rebuild(lambda _, x: values[x.path] if isinstance(x, Place) else x)


def _dot(a: Any, b: NamedArray, axis: str = "embedding") -> NamedArray:
    return (a * b).untag(axis).sum()


@Jitted
def _from_ends(
    ends: _Ends, norm: object, head: NamedArray, ids: Any
) -> tuple[NamedArray, tuple[NamedArray, ...]]:
    """The direction that reads the logit from the stream, the logit, and two shares."""
    row, fixed = widened(head[{_VOCABULARY: ids}]), FixedNorm.of(norm, ends.stream)
    direction = fixed.transposed(row)
    if ends.logits is None:
        logit = _dot(ends.normalized, row)
    else:
        logit = ends.logits[{_VOCABULARY: ids}]
    return direction, (logit, _dot(ends.embedded, direction), _dot(fixed.shift, row))


@Jitted
def _from_block(own: _Sources, direction: NamedArray) -> tuple[NamedArray, ...]:
    """The shares of the heads, of the MLP and of the biases."""
    fixed = FixedNorm.of(own.norm, own.norm_input) if own.norm else FixedNorm()
    inner = fixed.transposed(direction)
    bias = _dot(sum(own.biases), inner) + _dot(fixed.shift, direction)
    if own.projection is None:
        heads = _dot(own.heads, inner)
    else:
        matrix = widened(own.axes.merged(own.projection)).untag("embedding")
        with full_precision(inner):
            read = pz.nx.nmap(jnp.dot)(inner.untag("embedding"), matrix)
        heads = _dot(own.heads, read, "projection")
    return heads, _dot(own.mlp, direction), bias


@Jitted
def _completed(*given: NamedArray) -> dict[str, NamedArray]:
    logit, embed, shift, heads, mlp, biases = given
    bias = shift + biases.untag(BLOCK).sum()
    total = embed + heads.untag(BLOCK, HEADS).sum() + mlp.untag(BLOCK).sum() + bias
    axes = tuple(embed.named_shape)
    return {
        "embed": embed,
        "heads": heads.order_as(BLOCK, HEADS, *axes),
        "mlp": mlp.order_as(BLOCK, *axes),
        "bias": bias.broadcast_like(embed).order_as(*axes),
        "edits": (logit - total).order_as(*axes),
    }
