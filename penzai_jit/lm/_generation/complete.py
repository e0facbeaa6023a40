"""`lm.complete`."""

import difflib
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from penzai import pz
from penzai.core.named_axes import NamedArray, NamedArrayBase

from ..._base.errors import expect, require
from ..._base.tracebacks import hiding_frames
from .._checkpoints.files import end_tokens
from .._model.layers import public
from .._model.wrappers import opened
from .._text.chats import (
    Chat,
    TemplateOptions,
    check_options_have_a_chat,
    is_prompt,
    options_to_reply,
)
from .._text.spelling import Inner, Spelling
from .._text.tokenizer import Tokenizer, check_tokenizer
from .generate import Generation, Stop, stop_ids
from .sampling import Sampler

StopTexts: TypeAlias = str | Iterable[str | int]

_DEFAULT_COUNT = 256
_KEYWORDS = "max_new_tokens", "temperature", "top_k", "top_p", "key", "stop"

_NOT_AN_OPTION = """\
complete has no option {name!r}, and the chat template does not use it.
Its options for generation are {keywords}."""

_SPECIAL_IN_STOP = """\
The stop text {text!r} would never be found, because a completion leaves out special \
tokens such as {token!r}.
Pass stop={token!r}."""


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
    stop: Stop | StopTexts = (),
    **options: object,
) -> Any:
    """The text that follows a text, or the reply to a chat. For a list, a list of them.

    Each ends before the first of the checkpoint's end tokens, and has no special
    tokens. The checkpoint's own settings for sampling are not used.

    Args:
        model: As for `generate`, like the options for sampling.
        tokenizer: The model's.
        prompt: A text, a chat as for `Tokenizer.chat`, or a list of texts and chats.
            If a chat ends with the assistant's message, that reply is continued.
        max_new_tokens: By default 256, or as many as a text has positions left.
        stop: Texts, or more tokens, before which a completion ends.
        **options: For the chats' template, such as `enable_thinking=False`.

    Examples:
        >>> pj.lm.complete(gpt2, tokenizer, "One, two, three,", max_new_tokens=3)
        ' four, five'
    """
    check_tokenizer(tokenizer)
    is_one = is_prompt(prompt)
    prompts: Sequence[Any] = [prompt] if is_one else prompt
    ok = isinstance(prompts, (list, tuple)) and all(map(is_prompt, prompts))
    expect(ok, "prompt", "a text, a list of messages, or a list of either", prompt)
    if not prompts:
        return []
    check_options_have_a_chat(prompts, options)
    _refuse_generation_options(tokenizer.inner, options)
    starts = [_start_of(tokenizer, x, options) for x in prompts]
    stop_tokens, stop_texts = _tokens_and_texts(tokenizer.inner, stop)
    _, transformer = opened(model)
    ends = {*tokenizer.stop_ids, *_end_tokens_of(transformer.metadata), *stop_tokens}
    spelling = Spelling(tokenizer.inner)

    def text_of(row: int, ids: list[int]) -> str:
        ids = [token for token in ids if token not in ends]
        if starts[row].is_new_reply:
            return tokenizer.inner.decode(ids, skip_special_tokens=True)
        return spelling.text(ids, special=False)

    def has_stop_text(row: int, ids: list[int]) -> bool:
        text = text_of(row, ids)
        return any(stop_text in text for stop_text in stop_texts)

    run = Generation(
        model,
        starts[0].tokens if is_one else [start.tokens for start in starts],
        count=_DEFAULT_COUNT if max_new_tokens is None else max_new_tokens,
        sampler=Sampler.checked(temperature, top_k=top_k, top_p=top_p, key=key),
        stop=ends,
        stops_at_limit=max_new_tokens is None,
        is_complete=has_stop_text if stop_texts else None,
    )
    run.run_to_the_end()
    texts = [
        _before_any(stop_texts, text_of(row, run.new_ids(row)))
        for row in range(len(starts))
    ]
    return texts[0] if is_one else texts


class _Start(NamedTuple):
    """A prompt's tokens, and whether what follows is a text of its own.

    Such a text has no space in front, where one that continues another keeps it.
    """

    tokens: NamedArray
    is_new_reply: bool


def _start_of(
    tokenizer: Tokenizer, prompt: str | Chat, options: TemplateOptions
) -> _Start:
    if isinstance(prompt, str):
        return _Start(tokenizer.encode(prompt), is_new_reply=False)
    to_reply = options_to_reply(prompt, options)
    has_begun = to_reply["continue_final_message"] and prompt[-1].get("content")
    return _Start(tokenizer.chat(prompt, **to_reply), is_new_reply=not has_begun)


def _refuse_generation_options(inner: Inner, options: TemplateOptions) -> None:
    """A template would ignore a misspelt option of ours, or one of transformers'."""
    template = str(options.get("chat_template") or inner.chat_template)
    for name in options.keys() - set(re.findall(r"\w+", template)):
        generation_options = vars(require("transformers", "lm").GenerationConfig())
        is_misspelt = difflib.get_close_matches(name, _KEYWORDS, cutoff=0.7)
        if name in generation_options or is_misspelt:
            keywords = ", ".join(_KEYWORDS)
            raise TypeError(_NOT_AN_OPTION.format(name=name, keywords=keywords))


def _tokens_and_texts(inner: Inner, stop: object) -> tuple[list[int], list[str]]:
    """The two kinds of stop. The text of a special token stands for that token."""
    if isinstance(stop, str):
        stop = [stop]
    is_array = isinstance(stop, (jax.Array, np.ndarray, NamedArrayBase))
    if is_array or not isinstance(stop, Iterable):
        return stop_ids(stop), []
    items = list(stop)
    tokens = stop_ids([item for item in items if not isinstance(item, str)])
    special = {x.content: i for i, x in inner.added_tokens_decoder.items() if x.special}
    texts = []
    for text in (item for item in items if isinstance(item, str)):
        expect(text, "A stop text", "one character or more", text, error=ValueError)
        if text in special:
            tokens.append(special[text])
            continue
        for token in special:
            if token in text:
                raise ValueError(_SPECIAL_IN_STOP.format(text=text, token=token))
        texts.append(text)
    return tokens, texts


def _before_any(stop_texts: Sequence[str], text: str) -> str:
    offsets = [text.index(stop_text) for stop_text in stop_texts if stop_text in text]
    return text[: min(offsets, default=None)]


def _end_tokens_of(metadata: object) -> tuple[int, ...]:
    """The end tokens in a model's configs.

    A tokenizer that did not come from the checkpoint's folder does not know them.
    """
    generation = getattr(metadata, "generation_config", None)
    config = getattr(metadata, "config", None)
    return end_tokens(
        json.loads(generation) if generation else None,
        json.loads(config) if config else None,
    )
