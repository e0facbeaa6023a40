"""`lm.complete`."""

import itertools
import json
from collections.abc import Sequence
from typing import Any

import jax
from penzai import pz

from .._base.errors import expect
from .._base.tracebacks import hiding_frames
from ._checkpoints.files import end_tokens
from ._generate import Stop, generate, stop_ids
from ._layers import public
from ._spelling import Spelling
from ._tokenizer import Chat, Tokenizer, check_tokenizer, is_chat
from ._tokens import token_rows
from ._wrappers import opened

_DEFAULT_COUNT = 256


@public
@hiding_frames
def complete(
    model: pz.nn.Layer,
    tokenizer: Tokenizer,
    prompt: str | Chat | Sequence[str | Chat],
    /,
    *,
    max_new_tokens: int | None = None,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    key: jax.Array | None = None,
    stop: Stop = (),
) -> Any:
    """The text that follows a text, or the reply to a chat. For a list, a list of them.

    Each ends before the first of the checkpoint's end tokens, and has no special
    tokens. The checkpoint's own settings for sampling are not used.

    Args:
        model: As for `generate`, like the options for sampling.
        tokenizer: The model's.
        prompt: A text, a chat as for `Tokenizer.chat`, or a list of texts and chats.
        max_new_tokens: By default 256, or as many as the model has positions for.
        stop: More tokens before which a text ends.

    Examples:
        >>> pj.lm.complete(gpt2, tokenizer, "One, two, three,", max_new_tokens=3)
        ' four, five'
    """
    check_tokenizer(tokenizer)
    is_one = isinstance(prompt, str) or is_chat(prompt)
    prompts: Any = [prompt] if is_one else prompt
    forms = "a text, a list of messages, or a list of either"
    ok = isinstance(prompts, (list, tuple))
    ok = ok and all(isinstance(x, str) or is_chat(x) for x in prompts)
    expect(ok, "prompt", forms, prompt)
    if not prompts:
        return []
    metadata = opened(model)[1].metadata
    rows = [tokenizer.chat(x) if is_chat(x) else tokenizer.encode(x) for x in prompts]
    if max_new_tokens is None:
        longest = max(x.named_shape["seq"] for x in rows)
        room = getattr(metadata, "max_positions", longest + _DEFAULT_COUNT) - longest
        max_new_tokens = max(min(room, _DEFAULT_COUNT), 1)
    ends = [*tokenizer.stop_ids, *_end_tokens_of(metadata), *stop_ids(stop)]
    new = generate(
        model,
        rows[0] if is_one else rows,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        key=key,
        stop=ends,
    )
    texts = []
    for given, row in zip(prompts, token_rows(new, "tokens")[0], strict=True):
        ids = list(itertools.takewhile(lambda x: x not in ends, row.tolist()))
        if is_chat(given):  # A reply is a text of its own, without a space in front.
            texts.append(tokenizer.inner.decode(ids, skip_special_tokens=True))
        else:
            texts.append(Spelling(tokenizer.inner).text(ids, special=False))
    return texts[0] if is_one else texts


def _end_tokens_of(metadata: object) -> tuple[int, ...]:
    """A tokenizer that did not come from the checkpoint's folder does not know them."""
    texts = (getattr(metadata, x, None) for x in ("generation_config", "config"))
    return end_tokens(*(text and json.loads(text) for text in texts))
