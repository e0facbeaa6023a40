"""Continues a prompt, token by token, with a key-value cache."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from penzai import pz
from penzai.core.named_axes import NamedArray, NamedArrayBase
from penzai.models.transformer import model_parts, sampling_mode

from .._base.context import is_transformed
from .._base.errors import expect
from .._base.progress import progress
from .._base.tracebacks import hiding_frames
from .._layers.bucketed import Bucketed, default_size
from .._layers.jitted import Jitted
from .._layers.wrapper import Wrapper
from .._trace.history import bucketing
from ._layers import public
from ._sampling import Sampler, is_integer
from ._saved import SavedActivations
from ._tokens import Padded, named, token_rows

_PAD = -1
_SMALLEST_CACHE = 128

Prompt: TypeAlias = NamedArrayBase | Padded | Sequence[NamedArrayBase]


@pz.pytree_dataclass
class _Feed(pz.nn.Layer):
    """Adds tokens to the cache. After the prompt, it gives a matrix of logits."""

    cached: sampling_mode.KVCachingTransformerLM

    def __call__(self, tokens: NamedArray, /, is_prompt: bool) -> jax.Array | None:
        logits = self.cached(tokens)
        if is_prompt:
            return None
        rows = logits.unwrap(*self.cached.batch_axes, "seq", "vocabulary")
        return rows.reshape(-1, rows.shape[-1])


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
    stop: int | Iterable[int] = (),
) -> NamedArray:
    """The tokens that follow a prompt, along "seq" and the prompt's other axes.

    The model's layers see all but the prompt's last token at once, padded at the end,
    and then one token at a time. A state variable that they give an array along "seq"
    ends up with the whole run's.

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
    wrapper, transformer = _opened(model)
    if is_transformed():
        raise TypeError(
            "generate runs its own loop, so it cannot be traced.\n"
            "Call it outside `jax.jit`, `jax.vmap` and `pj.Jitted`."
        )
    rows, axes = _prompt_rows(prompt, transformer.metadata.vocab_size)
    sampler = Sampler.checked(temperature, top_k, top_p, key)
    stops = [*stop] if isinstance(stop, Iterable) and not is_integer(stop) else [stop]
    expect(all(map(is_integer, stops)), "stop", "a token's id, or several", stop)
    longest = max(map(len, rows))
    width = _prompt_width(transformer, longest, max_new_tokens)

    start = np.full((len(rows), width), _PAD, np.int32)
    for padded, row in zip(start, rows, strict=True):
        padded[: len(row) - 1] = row[:-1]
    tokens = np.array([row[-1:] for row in rows])
    feed = _feeder(wrapper, transformer, axes, width + max_new_tokens)
    new, is_done = np.empty((len(rows), 0), np.int32), np.zeros(len(rows), bool)
    lengths = np.reshape([len(row) - 1 for row in rows], [*axes.values()])

    def as_named(matrix: np.ndarray) -> NamedArray:
        return named(matrix.reshape(*axes.values(), matrix.shape[1]), *axes, "seq")

    with (
        SavedActivations(transformer, lengths, [*axes]) as saved,
        progress("Generating", max_new_tokens, "token") as bar,
        bucketing.holding(True),
    ):
        if longest > 1 and max_new_tokens:
            feed(as_named(start), is_prompt=True)
            saved.collect(width, longest - 1)
            # Edits such as Penzai's knockouts take a place in the cache for a position.
            feed.body.cached.cache_end_index.value = _index(longest - 1)
        while bar.done < max_new_tokens and not is_done.all():
            logits = feed(as_named(tokens), is_prompt=False)
            chosen = np.where(is_done, tokens[:, 0], sampler.choose(logits, bar.done))
            saved.collect(1, 1)
            is_done |= np.isin(chosen, np.array(stops, np.int64))
            tokens = chosen[:, None]
            new, bar.done = np.hstack([new, tokens]), bar.done + 1
    return as_named(new)


def _index(value: int) -> jax.Array:
    return jax.device_put(np.int32(value))


def _opened(model: object) -> tuple[Wrapper | None, Any]:
    """The innermost wrapper around a transformer, and that."""
    wrapper, body = None, model
    while isinstance(body, (Wrapper, Bucketed)):
        wrapper, body = body if isinstance(body, Wrapper) else wrapper, body.body
    if not isinstance(body, model_parts.TransformerLM):
        raise TypeError(
            f"model must be a Penzai TransformerLM, wrapped or not, but it is a "
            f"{type(body).__name__}.\nPass the model without a cache, and make edits "
            "inside it."
        )
    return wrapper, body


def _prompt_rows(
    prompt: Any, vocabulary: int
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
    for row in rows:
        for token in row[(row < 0) | (row >= vocabulary)]:
            raise ValueError(
                f"prompt has the token {token}, but the model's are 0 to "
                f"{vocabulary - 1}.\nUse the model's own tokenizer."
            )
    return rows, axes


def _prompt_width(transformer: Any, longest: int, count: int) -> int:
    """The length to pad the prompts to."""
    ok = is_integer(count) and count >= 0
    expect(ok, "max_new_tokens", "an integer of 0 or more", count, "", ValueError)
    limit = getattr(transformer.metadata, "max_positions", math.inf)
    if longest + count > limit:
        raise ValueError(
            f"A prompt of {longest} tokens and max_new_tokens={count} pass the model's "
            f"limit of {limit} positions.\nShorten one of them."
        )
    return int(min(default_size(longest), limit))


def _feeder(wrapper: Any, transformer: Any, axes: dict[str, int], length: int) -> Any:
    size = max(_SMALLEST_CACHE, 1 << (length - 1).bit_length())
    cached = sampling_mode.KVCachingTransformerLM.from_uncached(
        transformer, size, axes, pad_id=_PAD
    )
    cached.cache_end_index.value = _index(0)
    if wrapper is None or wrapper._backend == "jax":
        regions = "auto" if wrapper is None else wrapper.regions
        return Jitted(_Feed(cached), regions=regions, donate_state=True)
    return dataclasses.replace(wrapper, body=_Feed(cached))
