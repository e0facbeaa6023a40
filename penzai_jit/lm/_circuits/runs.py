"""What a patched run and an attribution share: their checks, and the other run."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np
from penzai import pz
from penzai.core.named_axes import NamedArray
from penzai.models.transformer.model_parts import TransformerLM

from ..._edits.positions import POSITION_AXES, SideInputs
from ..._padding.shared_trace import can_share
from ..._tools.record.taps import Tap
from ..._tree.named import to_numpy
from ..._tree.places import Place
from ..._wrappers.jitted import Jitted
from .._model.buckets import Bucket
from .._model.tokens import Padded, checked_rows, ids_of
from .._model.wrappers import opened, taking_padded
from .._sites.layers import through
from .._user_layers.finding import unknown_layers
from .blocks import BlockParts, RunContext
from .parts import ModelParts, parts_of

_MISALIGNED = """\
tokens has {}, but other_tokens has {}.
Edges are patched position by position, so give each row texts of equal length."""


class Opening(NamedTuple):
    """A call of a transformer, up to its first block."""

    parts: ModelParts
    stream: NamedArray
    context: RunContext
    is_bad: NamedArray | None  # Where a traced token is invalid.

    @staticmethod
    def of(
        transformer: TransformerLM,
        tokens: object,
        side_inputs: SideInputs,
        *,
        like: object = None,
    ) -> "Opening":
        """Embeds tokens. The plain arrays get the order of axes that `like` has."""
        model = taking_padded(transformer)
        body, ids, side_inputs, is_bad = model._prepared(tokens, **side_inputs)
        parts = parts_of(dataclasses.replace(model, body=body))
        axes = (*_shape(tokens if like is None else like), "embedding")
        stream = through(parts.embedding, ids, side_inputs).order_as(*axes)
        return Opening(parts, stream, RunContext(axes, side_inputs), is_bad)


def bucket_for(model: object, tokens: object) -> Bucket:
    """The model's bucket, if its layers treat padded tokens as they do the texts."""
    bucket = Bucket.of(model, tokens)
    if bucket.size is None:
        return bucket
    _, transformer = opened(model)
    is_known = not any(unknown_layers(Place(transformer.body)))
    if is_known and can_share(transformer, POSITION_AXES, has_keywords=False):
        return bucket
    return bucket._replace(size=None)


def _shape(tokens: object) -> dict[str, int]:
    return dict(ids_of(tokens).named_shape)


def check_pair(tokens: object, other_tokens: object, vocabulary: int) -> None:
    rows = checked_rows(tokens, "tokens", vocabulary)
    others = checked_rows(other_tokens, "other_tokens", vocabulary)
    if _shape(tokens) != _shape(other_tokens):
        raise ValueError(
            _MISALIGNED.format(
                f"the shape {_shape(tokens)}", f"the shape {_shape(other_tokens)}"
            )
        )
    if rows is not None and others is not None:
        lengths = _known_lengths(tokens, _row_axes(tokens))
        other_lengths = _known_lengths(other_tokens, _row_axes(tokens))
        for row in np.flatnonzero(lengths != other_lengths):
            length = f"{lengths[row]} tokens in row {row}"
            raise ValueError(_MISALIGNED.format(length, other_lengths[row]))


def _known_lengths(tokens: object, axes: list[str]) -> np.ndarray:
    """The rows' lengths in NumPy. Inside a compiled step, JAX would trace them."""
    if isinstance(tokens, Padded):
        return to_numpy(tokens.lengths, *axes).ravel()
    shape = _shape(tokens)
    return np.full([shape[name] for name in axes], shape["seq"]).ravel()


def _row_axes(tokens: object) -> list[str]:
    return [name for name in _shape(tokens) if name != "seq"]


def _lengths(tokens: object) -> NamedArray:
    if isinstance(tokens, Padded):
        return tokens.lengths
    shape = _shape(tokens)
    return pz.nx.full({name: shape[name] for name in _row_axes(tokens)}, shape["seq"])


def misaligned(tokens: object, other_tokens: object) -> NamedArray:
    """True at the tokens of each row whose two texts differ in length."""
    differs = _lengths(tokens) != _lengths(other_tokens)
    return differs.broadcast_to((), _shape(tokens))


def other_sources(
    transformer: TransformerLM,
    other_tokens: object,
    tokens: object,
    side_inputs: SideInputs,
) -> list[jax.Array]:
    """The embedding and then each block's sources, in a run that is not recorded."""
    untapped = Place(transformer).rebuild(
        lambda _, x: pz.nn.Identity() if type(x) is Tap else x
    )
    parts, stream, context, _ = Opening.of(
        untapped, other_tokens, side_inputs, like=tokens
    )
    sources = [context.plain(stream)[None]]
    for block, after in zip(parts.blocks, parts.after_blocks, strict=True):
        stream, block_sources = _plain_block(block, stream, context)
        stream = through(after, stream, context.side_inputs)
        sources.append(block_sources)
    return sources


@Jitted
def _plain_block(
    block: BlockParts, stream: NamedArray, context: RunContext
) -> tuple[NamedArray, jax.Array]:
    written = block.finished(stream, block.projected(stream, context), context)
    return written.stream, written.sources()
