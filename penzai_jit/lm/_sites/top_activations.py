"""`lm.top_activations`."""

from collections.abc import Iterable

import jax.numpy as jnp
import numpy as np
from penzai.core.named_axes import NamedArray

from ..._base.errors import expect
from ..._base.tracebacks import hiding_frames
from ..._edits.positions import KV_SEQ, SEQ
from .._model.layers import public
from .._model.tokens import is_integer
from .._text.chats import Chat
from .._text.tokenizer import Tokenizer
from .layout import Blocks
from .leaders import EntryAxes, Leaders
from .many_texts import BATCH, TextRunner
from .top_tokens import RANK, TopActivations

_BATCHES_AT_ONCE = 8


@public
@hiding_frames
def top_activations(
    model: object,
    tokenizer: Tokenizer,
    texts: Iterable[str | Chat],
    site: str,
    *,
    block: Blocks = None,
    count: int = 10,
    batch_size: int = 32,
    max_length: int | None = None,
    **options: object,
) -> TopActivations:
    """Finds the tokens at which each feature or neuron of a site is largest.

    It reads the texts once, and its memory does not grow with their number. Of equal
    values, the earlier text comes first, and then the earlier position.

    Args:
        model: A transformer, which may be wrapped and edited.
        tokenizer: The model's.
        texts: Any iterable of strings or chats, such as a file or `dataset["text"]`.
        site: One name from [the table of sites](activations.md#sites). Each entry along
            its axes other than "seq" is ranked on its own.
        block: As for `activations`.
        count: How many tokens to keep for each entry, if the texts have that many.
        batch_size: The most texts that run at once.
        max_length: As for `collect`.
        **options: For the chats' template, as for `Tokenizer.chat`.

    Raises:
        ValueError: If a value is NaN, or the site has the axis "kv_seq".

    Examples:
        >>> texts = ["One", "One, two", "One, two, three"]
        >>> top = pj.lm.top_activations(gpt2, tokenizer, texts, "z", block=0, count=2)
        >>> top[{"heads": 3, "projection": 0}].positions.named_shape["rank"]
        2
    """
    fix = "For several sites, call it once for each."
    expect(isinstance(site, str), "site", 'one name, such as "mlp_post"', site, fix)
    ok = is_integer(count) and count > 0
    expect(ok, "count", "a positive integer", count, error=ValueError)
    runner = TextRunner(
        model,
        tokenizer,
        texts,
        site,
        block=block,
        batch_size=batch_size,
        max_length=max_length,
        options=options,
    )
    leaders = None
    for _, groups in runner.batches("Ranking", batches_at_once=_BATCHES_AT_ONCE):
        for group in groups:
            if not any(group.rows.values()):
                continue
            value = group.values[site]
            if leaders is None:
                axes = _entry_axes(site, value)
                leaders = Leaders(site, axes, int(count), value.dtype)
            leaders.add(group.rows, value)
    if leaders is None:
        raise ValueError(
            "texts has no tokens to rank.\nPass some text. A generator or a file that "
            "has been read once is empty: make or open it again."
        )
    entries = {axis: np.arange(size) for axis, size in leaders.axes.items()}
    return TopActivations(site, leaders.ranked(), entries, tokenizer)


def _entry_axes(site: str, value: NamedArray) -> EntryAxes:
    """The axes along which a site has entries, once it is known to suit ranking."""
    axes = dict(value.named_shape)
    if KV_SEQ in axes:
        raise ValueError(
            f'{site!r} has the axis "{KV_SEQ}", whose entries are other tokens in each '
            'text.\nRank a site such as "z", or reduce the keys yourself with '
            "`pj.lm.collect`."
        )
    is_float = jnp.issubdtype(value.dtype, jnp.floating)
    has_tokens = BATCH in axes and SEQ in axes
    if not is_float or not has_tokens or RANK in axes or value.positional_shape:
        raise ValueError(
            f"{site!r} has {value.dtype} values along "
            f"{[*value.positional_shape, *axes]}.\nTo be ranked, a site needs floats "
            f'along "{BATCH}", "{SEQ}" and any named axes other than "{RANK}".'
        )
    return {axis: size for axis, size in axes.items() if axis not in (BATCH, SEQ)}
