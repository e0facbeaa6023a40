"""`lm.loss`."""

import jax
import jax.numpy as jnp
import numpy as np
from penzai import pz
from penzai.core.named_axes import NamedArray, NamedArrayBase

from ..._base.tracebacks import hiding_frames
from ..._edits.positions import SEQ
from ..._wrappers.jitted import Jitted
from .._model.buckets import Bucket
from .._model.layers import public
from .._model.tokens import Padded, checked_rows, ids_of
from .._model.wrappers import taking_padded, transformer_in


@public
@hiding_frames
def loss(model: object, tokens: NamedArrayBase | Padded) -> jax.Array:
    """The mean next-token loss in nats, over all the texts' own tokens but their first.

    It is computed in float32, and has a gradient.

    Args:
        model: A transformer, which may be wrapped and edited.
        tokens: Ids along "seq", or a `Padded`.

    Examples:
        >>> round(float(pj.lm.loss(gpt2, tokenizer.encode("One, two, three"))), 1)
        4.6
    """
    vocabulary = transformer_in(model).node.metadata.vocab_size
    rows = checked_rows(tokens, "tokens", vocabulary)
    if rows is not None and max(map(len, rows), default=0) < 2:
        raise ValueError(
            "No text has two tokens, so there is nothing to predict.\nPass a longer "
            "one, or begin it with a start token."
        )
    logits = taking_padded(model)(tokens)
    bucket = Bucket.of(model, tokens)
    # As an array, the length is no constant of a program that `Bucketed` pads.
    lengths = tokens.lengths if isinstance(tokens, Padded) else np.int32(bucket.length)
    return _mean_loss(bucket.padded(logits), bucket.padded(ids_of(tokens)), lengths)


@Jitted
def _mean_loss(
    logits: NamedArray, ids: NamedArrayBase, lengths: NamedArray | jax.Array
) -> jax.Array:
    is_scored = pz.nx.arange(SEQ, ids.named_shape[SEQ]) + 1 < lengths

    def at_one_position(
        row: jax.Array, token: jax.Array, counts: jax.Array
    ) -> jax.Array:
        row = jnp.where(counts, row, 0).astype(jnp.promote_types(row.dtype, np.float32))
        return jax.nn.logsumexp(row) - row[jnp.where(counts, token, 0)]

    following = pz.nx.nmap(jnp.roll)(ids.untag(SEQ), -1).tag(SEQ)
    losses = pz.nx.nmap(at_one_position)(
        logits.untag("vocabulary"), following, is_scored
    )
    chosen = is_scored.broadcast_like(losses).order_like(losses).data_array
    return jnp.mean(losses.data_array, where=chosen)
