"""The top tokens of a dictionary's 24,576 features in GPT-2, beside hooks in torch."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import jax
import numpy as np

import penzai_jit as pj

from .collecting import random_texts
from .harness import at_least, at_most, duration_table, in_fresh_process, seconds, table
from .memory import peak_added
from .models import GPT2
from .sides import HOOKS

if TYPE_CHECKING:
    import torch

OURS = "pj.lm.top_activations"
_BLOCK = 8
_FEATURES = 24_576
_COUNT = 10
_BATCH_SIZE = 32


class _Ours:
    def __init__(self) -> None:
        self._model = pj.Jitted(pj.lm.load(GPT2))
        self._tokenizer = pj.lm.load_tokenizer(GPT2)
        self.dictionary = pj.lm.Dictionary.new(
            jax.random.key(0),
            width=768,
            features=_FEATURES,
            site="resid_pre",
            block=_BLOCK,
        )

    def rank(self, texts: Iterable[str]) -> None:
        spliced = pj.lm.splice(self._model, self.dictionary)
        top = pj.lm.top_activations(
            spliced, self._tokenizer, texts, "features", block=_BLOCK, count=_COUNT
        )
        self.values = pj.to_numpy(top.values, "rank", "features")


class _ReachedError(Exception):
    """Stops the model at the block whose input is wanted."""


class _Hooks:
    """It stops at the block too, and encodes no padding. It keeps no neighbours."""

    def __init__(self, dictionary: pj.lm.Dictionary) -> None:
        import torch
        import transformers

        self._torch = torch
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2)
        self._tokenizer.pad_token = self._tokenizer.eos_token
        self._model = transformers.AutoModel.from_pretrained(GPT2, dtype="float32")
        encoder = pj.to_numpy(dictionary.encoder.value, "embedding", "features")
        self._encoder = torch.tensor(encoder)
        self._encoder_bias = torch.tensor(pj.to_numpy(dictionary.encoder_bias.value))
        self._decoder_bias = torch.tensor(pj.to_numpy(dictionary.decoder_bias.value))
        self._text_count = 0
        self.values = torch.full((_COUNT, _FEATURES), -torch.inf)
        self._places = torch.zeros((_COUNT, _FEATURES), dtype=torch.int64)

    def rank(self, texts: Sequence[str]) -> None:
        """Goes on with more texts."""
        with self._torch.inference_mode():
            for start in range(0, len(texts), _BATCH_SIZE):
                self._merge(texts[start : start + _BATCH_SIZE])

    def _stream(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        streams = []

        def keep(_: object, args: tuple[torch.Tensor, ...]) -> None:
            streams.append(args[0])
            raise _ReachedError

        hook = self._model.h[_BLOCK].register_forward_pre_hook(keep)
        with hook, contextlib.suppress(_ReachedError):
            self._model(**batch, use_cache=False)
        return streams[0]

    def _merge(self, texts: Sequence[str]) -> None:
        torch = self._torch
        batch = self._tokenizer(texts, padding=True, return_tensors="pt")
        rows, positions = batch["attention_mask"].nonzero(as_tuple=True)
        stream = self._stream(batch)[rows, positions] - self._decoder_bias
        features = torch.addmm(self._encoder_bias, stream, self._encoder).relu_()
        best = features.topk(_COUNT, dim=0)
        places = (self._text_count + rows) * self._model.config.n_positions + positions
        self.values, kept = torch.cat([self.values, best.values]).topk(_COUNT, dim=0)
        self._places = torch.cat([self._places, places[best.indices]]).gather(0, kept)
        self._text_count += len(texts)


def speed(text_count: int = 1000) -> None:
    texts = list(random_texts(text_count, longest=100))
    ours = _Ours()
    hooks = _Hooks(ours.dictionary)
    half = text_count // 2 // _BATCH_SIZE * _BATCH_SIZE
    pj.clear_cache()
    # Ours is one call, so the peer takes a turn on each side of it.
    their_time = seconds(functools.partial(hooks.rank, texts[:half]))
    with pj.watch() as log:
        our_time = seconds(functools.partial(ours.rank, texts))
    their_time += seconds(functools.partial(hooks.rank, texts[half:]))
    np.testing.assert_allclose(ours.values, hooks.values, rtol=1e-3, atol=1e-3)
    compiles = log.compiles + log.other_compiles
    title = f"{GPT2}, {_FEATURES:,} features, {text_count:,} texts, {compiles} compiles"
    duration_table(title, "with compiling", {OURS: our_time, HOOKS: their_time})
    at_least("Times faster than hooks", their_time / our_time, ceiling=2, goal=3)


def peak(text_count: int) -> float:
    ours = _Ours()
    jax.block_until_ready(ours.dictionary.encoder.value)
    return peak_added(lambda: ours.rank(random_texts(text_count, longest=12)))


def memory() -> None:
    peaks = {count: in_fresh_process(peak, count) for count in (1000, 10_000)}
    rows = [(f"{count:,}", f"{size:.0f}") for count, size in peaks.items()]
    table(f"{GPT2}, top_activations", ("short texts", "MiB added at the peak"), rows)
    at_most("Growth with ten times the texts", peaks[10_000] / peaks[1000], ceiling=1.1)
