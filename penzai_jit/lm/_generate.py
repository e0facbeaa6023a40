"""Continues a prompt, token by token."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from penzai import pz
from penzai.core.named_axes import NamedArray, NamedArrayBase
from penzai.models.transformer import model_parts

from .._base.context import is_transformed
from .._base.errors import expect
from .._base.progress import progress
from .._base.tracebacks import hiding_frames, warn
from .._trace.history import bucketing, warned
from .._tree.flatten import is_array
from .._tree.named import data_of
from ._cache import UncacheableError
from ._decoders import CachedDecoder, Decoder, PlainDecoder
from ._layers import public
from ._sampling import Sampler, is_integer
from ._tokens import Padded, check_ids, seems_padded, token_rows
from ._wrappers import opened

_UNCACHED = """\
{}, so a cache would give other tokens than plain calls do. generate calls the model \
on the whole text for each new token instead, which is right but slow.
For speed, have the layer work on one position at a time, and choose positions by the \
side input `token_positions`, as `pj.Patch` does."""

Prompt: TypeAlias = NamedArrayBase | Padded | Sequence[NamedArrayBase]


@public
@hiding_frames
def generate(
    model: pz.nn.Layer,
    prompt: Prompt,
    /,
    *,
    max_new_tokens: int,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    key: jax.Array | None = None,
    stop: int | Iterable[int] | NamedArrayBase = (),
) -> NamedArray:
    """The tokens that follow a prompt, along "seq" and the prompt's other axes.

    Each row gets the tokens that plain calls on that row alone would give. With a
    key-value cache, the layers see all but the prompt's last token at once, padded at
    the end, and then one token at a time. If an edit needs the whole text, there is no
    cache, and one warning about speed. A state variable that the layers give an array
    along "seq" ends up with the whole run's.

    Args:
        model: A `TransformerLM` with its edits, wrapped or not. A wrapper's backend and
            regions are used.
        prompt: Tokens along "seq". For unequal lengths, a `Padded` or a list of arrays.
        max_new_tokens: With the longest prompt, at most the model's `max_positions`.
        temperature: 0 takes the likeliest token. Any more samples, and needs a `key`.
        top_k: Samples among this many of the likeliest tokens.
        top_p: Samples among the fewest likeliest tokens that have this probability.
        key: A JAX random key.
        stop: A token, or several, after which a row repeats that token. Generation ends
            when every row has stopped.

    Examples:
        >>> prompt = tokenizer.encode("One, two, three,")
        >>> tokenizer.decode(pj.lm.generate(gpt2, prompt, max_new_tokens=3))
        ' four, five'
    """
    wrapper, transformer = opened(model)
    if is_transformed():
        raise TypeError(
            "generate runs its own loop, so it cannot be traced.\n"
            "Call it outside `jax.jit`, `jax.vmap` and `pj.Jitted`."
        )
    rows, axes = _prompt_rows(prompt, transformer.metadata)
    sampler, stops = Sampler.checked(temperature, top_k, top_p, key), _stop_ids(stop)
    count = _checked_count(max_new_tokens, max(map(len, rows)), transformer.metadata)
    given = wrapper, transformer, rows, axes, count
    try:
        return _continued(CachedDecoder(*given), sampler, stops, count)
    except UncacheableError as error:
        message = _UNCACHED.format(error)
    if not warned.get(message):
        warn(warned.put(message, message))
    return _continued(PlainDecoder(*given), sampler, stops, count)


def _continued(
    decoder: Decoder, sampler: Sampler, stops: list[int], count: int
) -> NamedArray:
    new = np.empty((len(decoder), count), np.int32)
    is_done = np.zeros(len(decoder), bool)
    with (
        decoder.saved,
        progress("Generating", count, "token") as bar,
        bucketing.holding(True),
    ):
        while (step := bar.done) < count and not is_done.all():
            chosen = sampler.choose(decoder.logits(), step)
            new[:, step] = np.where(is_done, new[:, step - 1], chosen)
            is_done |= np.isin(new[:, step], stops)
            decoder.append(new[:, step])
            bar.done += 1
    return decoder.named(new[:, : bar.done])


def _prompt_rows(
    prompt: Any, metadata: model_parts.TransformerMetadata
) -> tuple[list[np.ndarray], dict[str, int]]:
    if type(prompt) in (list, tuple):
        found = [token_rows(item, "Each prompt") for item in prompt]
        others = [axes for _, axes in found if axes]
        expect(not others, "Each prompt", 'along "seq" alone', others, "", ValueError)
        rows, axes = [own[0] for own, _ in found], {"batch": len(found)}
    else:
        rows, axes = token_rows(prompt, "prompt")
    if not rows or not all(map(len, rows)):
        raise ValueError("prompt has no tokens. Give each text at least a start token.")
    if isinstance(prompt, NamedArrayBase):
        if seems_padded(prompt, getattr(metadata, "padding_ids", ())):
            raise ValueError(
                "prompt has rows with padding, which would be continued like any other "
                "tokens.\nPass `batch` and not `batch.tokens`, or a list with each "
                "row's own tokens."
            )
    for row in rows:
        check_ids(row, metadata.vocab_size, "prompt")
    return rows, axes


def _stop_ids(stop: Any) -> list[int]:
    data = data_of(stop)
    if is_array(data):
        data = np.ravel(data)
    items = list(map(data_of, data)) if isinstance(data, Iterable) else [data]
    expect(all(map(is_integer, items)), "stop", "a token's id, or several", stop)
    return list(map(int, items))


def _checked_count(count: int, longest: int, metadata: object) -> int:
    ok = is_integer(count) and count >= 0
    expect(ok, "max_new_tokens", "an integer of 0 or more", count, "", ValueError)
    if longest + int(count) > (limit := getattr(metadata, "max_positions", math.inf)):
        raise ValueError(
            f"A prompt of {longest} tokens and max_new_tokens={count} pass the model's "
            f"limit of {limit} positions.\nShorten one of them."
        )
    return int(count)
