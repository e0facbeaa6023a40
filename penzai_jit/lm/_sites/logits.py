"""`lm.logit_attribution`."""

import operator
from typing import NamedTuple, TypeAlias, TypeVar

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
from .._model.buckets import Bucket
from .._model.layers import public
from .._model.tokens import Padded, check_ids, checked_rows, ids_of
from .._model.wrappers import opened
from .activations import stacked
from .heads import HEADS, HeadAxes
from .layers import without_scale_sites
from .layout import BLOCK, Layout, is_index, last_layer
from .norms import NORMS, FixedNorm, check_can_be_fixed, widened
from .placing import all_but_norms
from .readouts import final_norm_of, head_of, matrix_of, soft_caps_of
from .roles import Roles, matrices_in

T = TypeVar("T")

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
        rounding. Gemma 4 also has "per_layer", the share of each block's branch for its
        per-layer embedding. A block with fewer heads than others is filled with zeros.

    Examples:
        >>> tokens, four = tokenizer.encode("One, two, three,"), 1440
        >>> shares = pj.lm.logit_attribution(gpt2, tokens, four)
        >>> shares["heads"].named_shape
        {'block': 6, 'heads': 12, 'seq': 6}
    """
    vocabulary = opened(model)[1].metadata.vocab_size
    checked_rows(tokens, "tokens", vocabulary)
    _check_target(target, tokens, vocabulary)
    layout = Layout(model, all_but_norms)
    roles = Roles()
    norm = final_norm_of(layout)
    check_can_be_fixed(norm, "The final norm")
    caps = soft_caps_of(layout)
    blocks = [_sources(layout, index, roles) for index in range(len(layout.blocks))]
    ends = _Ends(
        embedded=_before(layout.site("resid_pre", 0)),
        stream=_before(norm),
        divisor=_edited_divisor(layout),
        normalized=last_layer(layout.site("final_norm")),
        logits=_edited_logits(layout, caps),
    )
    # The arithmetic from here on takes each position alone.
    bucket = Bucket.of(model, tokens)
    ends, blocks = _recorded(layout, tokens, (ends, blocks), bucket)
    ids = np.int32(target) if is_index(data_of(target)) else bucket.padded(target)
    head = matrix_of(head_of(layout))
    plain_norm = without_scale_sites(norm.node)
    direction, logit, shift = _from_ends(ends, plain_norm, head, ids)
    head_count = max(len(block.axes) for block in blocks)
    block_shares: list[dict[str, NamedArray]] = []
    for block in reversed(blocks):
        if block.scale is not None:
            direction = _scaled(direction, block.scale)
        block_shares.insert(0, _from_block(block, direction, head_count))
    shares = _completed(
        {name: stacked([x[name] for x in block_shares]) for name in block_shares[0]},
        logit=logit,
        embedded=ends.embedded,
        direction=direction,
        shift=shift,
    )
    return bucket.cropped(shares)


def _check_target(target: object, tokens: object, vocabulary: int) -> None:
    data = data_of(target)
    shape = dict(getattr(target, "named_shape", {}))
    is_named = isinstance(target, NamedArrayBase) and not target.positional_shape
    is_ids = is_named and jnp.issubdtype(data.dtype, np.integer)
    fix = "Get an id with `tokenizer.token_id`."
    expect(is_ids or is_index(target), "target", "an id or named ids", target, fix)
    token_shape = dict(ids_of(tokens).named_shape)
    reserved = BLOCK, HEADS, _VOCABULARY, "embedding", "projection"
    fits = all(
        token_shape.get(axis, size) == size and axis not in reserved
        for axis, size in shape.items()
    )
    expected = f"along the tokens' axes {token_shape}, or axes of its own"
    expect(fits, "target", expected, shape, error=ValueError)
    if not isinstance(data, jax.core.Tracer):
        check_ids(np.ravel(data), vocabulary, "target")


_Result: TypeAlias = Place | NamedArray
"""A layer's result. Until that has been recorded, the layer's place stands for it."""


class _Ends(NamedTuple):
    """The values before the first block and after the last."""

    embedded: _Result
    stream: _Result  # The input of the final norm.
    divisor: _Result | None  # None if the norm alone makes it.
    normalized: _Result
    logits: _Result | None  # None if the head alone makes them.


class _Sources(NamedTuple):
    """What one block writes to the stream."""

    heads: _Result  # The site "result" if it has edits, or else the much smaller "z".
    projection: NamedArray | None  # The matrix that leads from "z" to "result".
    axes: HeadAxes
    biases: list[NamedArray]
    norm: object  # The one after attention, as in Gemma 2, or None.
    norm_input: _Result | None
    mlp: _Result
    per_layer: _Result | None  # What Gemma 4's third branch adds.
    scale: NamedArray | None  # What the block then multiplies the whole stream by.


def _siblings(place: Place) -> list[Place]:
    return place.parent.children() if place.parent else []


def _before(place: Place) -> Place:
    """The layer whose result is the input of the one at a place."""
    while place.parent and not (type(place.parent.node) is list and place.route[-1]):
        place = place.parent
    return _siblings(place)[place.route[-1] - 1]


def _edited_divisor(layout: Layout) -> Place | None:
    if not layout.has("final_scale") or layout.site("final_scale").node._is_idle():
        return None
    return last_layer(layout.site("final_scale"))


def _edited_logits(layout: Layout, caps: list[Place]) -> Place | None:
    """The logits before any soft cap, if the head alone does not make those."""
    site = layout.site("logits")
    if caps:
        end = _before(caps[0])
    elif site.node._is_idle():
        end = _before(site)
    else:
        end = site
    return None if end.node is head_of(layout) else end


def _norm_after_attention(end: Place, index: int, roles: Roles) -> Place | None:
    """The norm before a block's site "attn_out", if the family has one there."""
    title = f"The norm after the attention of block {index}"
    for step in _siblings(end):
        if roles.has(step.node, "post_attention_norm"):
            norms = (x for x in step.walk() if issubclass(type(x.node), NORMS))
            norm = next(norms, None)
            if norm is None:
                raise ValueError(_REPLACED.format(title=title, path=step.path))
            check_can_be_fixed(norm, title)
            return norm
    return None


def _sources(layout: Layout, index: int, roles: Roles) -> _Sources:
    result = layout.site("result", index)
    later = [x.node for x in _siblings(result) if roles.has(x.node, "attention/output")]
    norm = _norm_after_attention(layout.site("attn_out", index), index, roles)
    if result.node._is_idle():
        heads = last_layer(layout.site("z", index))
        projection = matrix_of(result.node.projection.sublayers[0])
    else:
        heads = last_layer(result)
        projection = None
    return _Sources(
        heads=heads,
        projection=projection,
        axes=result.node.heads,
        biases=[x.bias.value for x in later if isinstance(x, pz.nn.AddBias)],
        norm=norm.node if norm else None,
        norm_input=_before(norm) if norm else None,
        mlp=last_layer(layout.site("mlp_out", index)),
        per_layer=_per_layer_branch(layout.blocks[index], roles),
        scale=_stream_scale(layout.blocks[index].node),
    )


def _per_layer_branch(block: Place, roles: Roles) -> Place | None:
    if not roles.has(block.node, "per_layer"):
        return None
    residuals = (x for x in block.walk() if type(x.node) is pz.nn.Residual)
    return next(x.children()[0] for x in residuals if roles.has(x.node, "per_layer"))


def _stream_scale(block: object) -> NamedArray | None:
    return next((x.weights.value for x in matrices_in(block, "stream_scale")), None)


def _recorded(layout: Layout, tokens: object, tree: T, bucket: Bucket) -> T:
    """A copy of a tree with the padded value of each place, from one run."""
    root = Place(tree)
    places = {x.node.path: x.node for x in root.leaves() if isinstance(x.node, Place)}
    recording = record_places(
        layout.model,
        list(places.values()),
        args=(tokens,),
        kwargs=None,
        measure=None,
        result=False,
    )
    values = dict(zip(recording.paths, bucket.padded(recording.values), strict=True))
    return root.rebuild(lambda _, x: values[x.path] if isinstance(x, Place) else x)


def _dot(a: NamedArray | float, b: NamedArray, axis: str = "embedding") -> NamedArray:
    return (a * b).untag(axis).sum()


@Jitted
def _from_ends(
    ends: _Ends, norm: object, head: NamedArray, ids: NamedArrayBase | jax.Array
) -> tuple[NamedArray, NamedArray, NamedArray]:
    """The direction that reads the logit from the stream, and two numbers.

    Those are the logit, and the share of the final norm's shift.
    """
    row = widened(head[{_VOCABULARY: ids}])
    fixed = FixedNorm.of(norm, ends.stream, ends.divisor)
    direction = fixed.transposed(row)
    if ends.logits is None:
        logit = _dot(ends.normalized, row)
    else:
        logits: NamedArray = ends.logits
        logit = logits[{_VOCABULARY: ids}]
    return direction, logit, _dot(fixed.shift, row)


_scaled = Jitted(operator.mul)


@Jitted
def _from_block(
    block: _Sources, direction: NamedArray, head_count: int
) -> dict[str, NamedArray]:
    """The shares of a block's parts, with zeros for the heads that it lacks."""
    fixed = FixedNorm.of(block.norm, block.norm_input) if block.norm else FixedNorm()
    inner = fixed.transposed(direction)
    bias = _dot(sum(block.biases), inner) + _dot(fixed.shift, direction)
    if block.projection is None:
        heads = _dot(block.heads, inner)
    else:
        matrix = widened(block.axes.merged(block.projection)).untag("embedding")
        with full_precision(inner):
            read = pz.nx.nmap(jnp.dot)(inner.untag("embedding"), matrix)
        heads = _dot(block.heads, read, "projection")
    absent = head_count - len(block.axes)
    heads = pz.nx.nmap(jnp.pad)(heads.untag(HEADS), (0, absent)).tag(HEADS)
    shares = {"heads": heads, "mlp": _dot(block.mlp, direction), "bias": bias}
    if block.per_layer is not None:
        shares["per_layer"] = _dot(block.per_layer, direction)
    return shares


@Jitted
def _completed(
    of_blocks: dict[str, NamedArray],
    *,
    logit: NamedArray,
    embedded: NamedArray,
    direction: NamedArray,
    shift: NamedArray,
) -> dict[str, NamedArray]:
    """The result, in which "edits" is what the other shares leave of the logit."""
    embed = _dot(embedded, direction)
    bias = shift + of_blocks["bias"].untag(BLOCK).sum()
    shares = {"embed": embed, **of_blocks, "bias": bias.broadcast_like(embed)}
    rest = logit
    ordered = {}
    for name, share in shares.items():
        parts = [axis for axis in (BLOCK, HEADS) if axis in share.named_shape]
        rest -= share.untag(*parts).sum()
        ordered[name] = share.order_as(*parts, *embed.named_shape)
    return {**ordered, "edits": rest.order_as(*embed.named_shape)}
