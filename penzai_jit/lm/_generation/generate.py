"""Continues a prompt, token by token."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import jax
import numpy as np
from penzai import pz
from penzai.core.named_axes import NamedArray, NamedArrayBase
from penzai.models.transformer import model_parts

from ..._base.context import is_transformed
from ..._base.errors import expect
from ..._base.progress import progress
from ..._base.tracebacks import hiding_frames, warn_once
from ..._trace.history import bucketing
from ..._tree.flatten import is_array
from ..._tree.named import data_of
from .._model.layers import public
from .._model.meshes import check_explicit_splits
from .._model.tokens import Padded, check_ids, is_integer, seems_padded, token_rows
from .._model.wrappers import opened
from .._user_layers.cache_checks import UncacheableError
from .decoders import CachedDecoder, Decoder, PlainDecoder, StepObserver, Texts
from .sampling import Sampler
from .saved import SavedActivations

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
    run = Generation(
        model,
        prompt,
        count=max_new_tokens,
        sampler=Sampler.checked(temperature, top_k=top_k, top_p=top_p, key=key),
        stop=stop,
    )
    run.run_to_the_end()
    return run.new_tokens(0)


class Generation:
    """The checked arguments of one generation, and how far it has come.

    Args:
        model: As for `generate`, like `prompt` and `stop`.
        count: The most new tokens of a row.
        sampler: What chooses each token.
        stops_at_limit: Whether a row stops when the model has no more positions for
            it. Otherwise every row must have room for `count` tokens.
        is_complete: Tells from a row's index and its new tokens whether it is to stop.
    """

    def __init__(
        self,
        model: object,
        prompt: Prompt,
        *,
        count: int,
        sampler: Sampler,
        stop: Stop,
        stops_at_limit: bool = False,
        is_complete: Callable[[int, list[int]], bool] | None = None,
    ) -> None:
        self._wrapper, self.transformer = opened(model)
        if is_transformed():
            raise TypeError(
                "generate runs its own loop, so it cannot be traced.\n"
                "Call it outside `jax.jit`, `jax.vmap` and `pj.Jitted`."
            )
        check_explicit_splits(self.transformer.body)
        metadata = self.transformer.metadata
        self.prompts, self.axes = _prompt_rows(prompt, metadata)
        self._sampler = sampler
        self._stops = stop_ids(stop)
        self._is_complete = is_complete
        self._budgets = _budgets(
            self.prompts, count, metadata, stops_at_limit=stops_at_limit
        )
        self.count = int(self._budgets.max())
        self.saved = SavedActivations(self.transformer, [*self.axes])
        self._decoder_class: type[Decoder] = CachedDecoder

    def run_to_the_end(self) -> None:
        try:
            return self._run_from_the_prompts()
        except UncacheableError as error:
            self.give_up_cache(error)
        return self._run_from_the_prompts()

    def _run_from_the_prompts(self) -> None:
        self.start(self.transformer)
        with self.saved.protected(), progress("Generating", self.count, "token") as bar:
            while not self.is_over():
                self.step()
                bar.done += 1
            self.saved.join()
        self.close()

    def close(self) -> None:
        """Hands on what the next generation of this model can use."""
        self._decoder.close()

    def start(self, transformer: model_parts.TransformerLM) -> None:
        """Begins at the prompts, with the transformer or a copy that has probes."""
        self._running = transformer
        self.done = 0
        self._new = np.empty((len(self.prompts), self.count), np.int32)
        self._new_lengths = np.zeros(len(self.prompts), int)
        self.is_open = np.ones(len(self.prompts), bool)
        self._decode(Texts(self.prompts, self.axes, self.is_open))

    def _decode(self, texts: Texts) -> None:
        self._decoder = self._decoder_class(
            self._wrapper,
            self._running,
            texts,
            count=self.count - self.done,
            saved=self.saved,
        )

    def give_up_cache(self, error: UncacheableError) -> None:
        message = _UNCACHED.format(error)
        warn_once(message)
        self._decoder_class = PlainDecoder
        self._decode(self._decoder.texts())

    def is_over(self) -> bool:
        return self.done == self.count or not self.is_open.any()

    def step(self, observer: StepObserver | None = None) -> jax.Array | np.ndarray:
        """Adds a token to each row, and returns the logits that it was chosen from."""
        new = self._new
        step = self.done
        with bucketing.holding(True):
            next_token = self._decoder.next_token(observer)
        chosen = self._sampler.choose(next_token, step)
        new[:, step] = np.where(self.is_open, chosen, new[:, step - 1])
        self._new_lengths += self.is_open
        self.done += 1
        self.is_open = self._rows_to_continue()
        self._decoder.append(new[:, step], self.is_open)
        return next_token.logits

    def _rows_to_continue(self) -> np.ndarray:
        is_open = self.is_open & (self.done < self._budgets)
        is_open &= ~np.isin(self._new[:, self.done - 1], self._stops)
        if self._is_complete:
            for row in np.flatnonzero(is_open).tolist():
                is_open[row] = not self._is_complete(row, self.new_ids(row))
        return is_open

    def new_ids(self, row: int, start: int = 0) -> list[int]:
        """A row's new tokens from step `start` on, until it stopped."""
        return self._new[row, start : self._new_lengths[row]].tolist()

    def new_tokens(self, start: int) -> NamedArray:
        """The tokens from step `start` on. A row that has stopped repeats its last."""
        return self._decoder.named(self._new[:, start : self.done])


def _prompt_rows(
    prompt: Prompt, metadata: model_parts.TransformerMetadata
) -> tuple[list[np.ndarray], dict[str, int]]:
    if type(prompt) in (list, tuple):
        items = [token_rows(item, "Each prompt") for item in prompt]
        others = [axes for _, axes in items if axes]
        expect(not others, "Each prompt", 'along "seq" alone', others, error=ValueError)
        rows = [item_rows[0] for item_rows, _ in items]
        axes = {"batch": len(items)}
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


def stop_ids(stop: object) -> list[int]:
    data = data_of(stop)
    if is_array(data):
        data = np.ravel(data)
    items = list(map(data_of, data)) if isinstance(data, Iterable) else [data]
    expect(all(map(is_integer, items)), "stop", "a token's id, or several", stop)
    return list(map(int, items))


def _budgets(
    prompts: list[np.ndarray], count: int, metadata: object, *, stops_at_limit: bool
) -> np.ndarray:
    """The most new tokens of each row."""
    ok = is_integer(count) and count >= 0
    expect(ok, "max_new_tokens", "an integer of 0 or more", count, error=ValueError)
    limit = getattr(metadata, "max_positions", math.inf)
    longest = max(map(len, prompts))
    least = 1 if stops_at_limit else int(count)
    if longest + least > limit:
        raise ValueError(
            f"A prompt of {longest} tokens and max_new_tokens={least} pass the model's "
            f"limit of {limit} positions.\nShorten one of them."
        )
    return np.array([int(min(int(count), limit - len(row))) for row in prompts])
