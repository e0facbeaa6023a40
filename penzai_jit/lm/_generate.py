"""Continues a prompt, token by token."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from penzai import pz
from penzai.core.named_axes import NamedArray, NamedArrayBase
from penzai.models.transformer import model_parts

from .._base.aliases import Args
from .._base.context import is_transformed
from .._base.errors import expect
from .._base.progress import progress
from .._base.tracebacks import hiding_frames, warn
from .._trace.history import bucketing, warned
from .._tree.flatten import is_array
from .._tree.named import data_of
from ._decoders import CachedDecoder, Decoder, PlainDecoder, StepObserver, Texts
from ._layers import public
from ._meshes import check_explicit_splits
from ._sampling import Sampler, is_integer
from ._saved import SavedActivations
from ._tokens import Padded, check_ids, seems_padded, token_rows
from ._user_layers.cache_checks import UncacheableError
from ._wrappers import opened

_UNCACHED = """\
{}, so a cache would give other tokens than plain calls do. generate calls the model \
on the whole text for each new token instead, which is right but slow.
For speed, have the layer work on one position at a time, and choose positions by the \
side input `token_positions`, as `pj.Patch` does. Give torch or NumPy code `axes` \
without "seq"."""

Prompt: TypeAlias = NamedArrayBase | Padded | Sequence[NamedArrayBase]
Stop: TypeAlias = int | Iterable[int] | NamedArrayBase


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
    stop: Stop = (),
) -> NamedArray:
    """The tokens that follow a prompt, along "seq" and the prompt's other axes.

    Each row gets the tokens that plain calls on that row alone would give. In 16
    bits, rounding can decide a near tie another way. With a key-value cache, the layers
    see all but the prompt's last token at once, and then one token at a time. If an
    edit needs the whole text, there is no cache, and one warning about speed. A state
    variable that the layers give an array along "seq" ends up with the whole run's.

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
    options = temperature, top_k, top_p, key
    run = Generation(model, prompt, max_new_tokens, options, stop)
    try:
        return _whole(run)
    except UncacheableError as error:
        run.give_up_cache(error)
    return _whole(run)


def _whole(run: "Generation") -> NamedArray:
    run.start(run.transformer)
    with run.saved.protected(), progress("Generating", run.count, "token") as bar:
        while not run.is_over():
            run.step()
            bar.done += 1
        run.saved.join()
    return run.new_tokens(0)


class Generation:
    """The checked arguments of one generation, and how far it has come."""

    def __init__(
        self, model: object, prompt: Prompt, count: int, sampling: Args, stop: Stop
    ) -> None:
        self._wrapper, self.transformer = opened(model)
        if is_transformed():
            raise TypeError(
                "generate runs its own loop, so it cannot be traced.\n"
                "Call it outside `jax.jit`, `jax.vmap` and `pj.Jitted`."
            )
        check_explicit_splits(self.transformer.body)
        metadata = self.transformer.metadata
        self._prompts, self.axes = _prompt_rows(prompt, metadata)
        self._sampler = Sampler.checked(*sampling)
        self._stops = stop_ids(stop)
        self.count = _checked_count(count, max(map(len, self._prompts)), metadata)
        self.saved = SavedActivations(self.transformer, [*self.axes])
        self._kind: type[Decoder] = CachedDecoder

    def start(self, transformer: object) -> None:
        """Begins at the prompts, with the transformer or a copy that has probes."""
        self._running = transformer
        self.done = 0
        self._new = np.empty((len(self._prompts), self.count), np.int32)
        self._has_stopped = np.zeros(len(self._prompts), bool)
        self._decode(Texts(self._prompts, self.axes, is_open=~self._has_stopped))

    def _decode(self, texts: Texts) -> None:
        self._decoder = self._kind(
            self._wrapper,
            self._running,
            texts,
            count=self.count - self.done,
            saved=self.saved,
        )

    def give_up_cache(self, error: UncacheableError) -> None:
        if not warned.get(message := _UNCACHED.format(error)):
            warn(warned.put(message, message))
        self._kind = PlainDecoder
        self._decode(self._decoder.texts())

    def is_over(self) -> bool:
        return self.done == self.count or bool(self._has_stopped.all())

    def step(self, observer: StepObserver | None = None) -> jax.Array | np.ndarray:
        """Adds a token to each row, and returns the logits that it was chosen from."""
        new = self._new
        step = self.done
        with bucketing.holding(True):
            next_token = self._decoder.next_token(observer)
        chosen = self._sampler.choose(next_token, step)
        new[:, step] = np.where(self._has_stopped, new[:, step - 1], chosen)
        self._has_stopped |= np.isin(new[:, step], self._stops)
        self._decoder.append(new[:, step], is_open=~self._has_stopped)
        self.done += 1
        return next_token.logits

    def new_tokens(self, start: int) -> NamedArray:
        return self._decoder.named(self._new[:, start : self.done])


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


def stop_ids(stop: Any) -> list[int]:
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
