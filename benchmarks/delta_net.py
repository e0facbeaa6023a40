"""Random weights in the shapes of Qwen3.5-0.8B, most of whose blocks are DeltaNets.

For a quick look, give `speed` and `memory` fewer blocks and a smaller vocabulary.
"""

import functools
import tempfile
from typing import TYPE_CHECKING

import jax
import numpy as np
from penzai import pz

import penzai_jit as pj

from .harness import (
    Figures,
    at_most,
    duration,
    in_fresh_process,
    mean_times,
    table,
)
from .memory import peak_added
from .models import OURS, NamedArray

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_BLOCKS = 24
_VOCABULARY = 248_320
_SHAPES = {
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}
_GENERATING = "generating 32 tokens"


def _models(blocks: int, vocabulary: int) -> tuple[pz.nn.Layer, "PreTrainedModel"]:
    """Our model and transformers', with the same weights in float32."""
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        "qwen3_5_text", num_hidden_layers=blocks, vocab_size=vocabulary, **_SHAPES
    )
    reference = transformers.AutoModelForCausalLM.from_config(config).eval()
    with tempfile.TemporaryDirectory() as folder:
        reference.save_pretrained(folder)
        return pj.Jitted(pj.lm.load(folder)), reference


def _ids(length: int, vocabulary: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, vocabulary, length, np.int32)


def times_of(blocks: int, vocabulary: int) -> dict[str, Figures]:
    import torch

    model, reference = _models(blocks, vocabulary)

    def our_logits(ids: np.ndarray) -> NamedArray:
        return model(pz.nx.wrap(ids, "seq"))

    @torch.inference_mode()
    def their_logits(ids: np.ndarray) -> np.ndarray:
        return reference(torch.tensor(ids[None]), use_cache=False).logits[0].numpy()

    def our_tokens(ids: np.ndarray) -> jax.Array:
        prompt = pz.nx.wrap(ids, "seq")
        return pj.lm.generate(model, prompt, max_new_tokens=32).data_array

    def their_tokens(ids: np.ndarray) -> np.ndarray:
        prompt = torch.tensor(ids[None])
        tokens = reference.generate(prompt, max_new_tokens=32, do_sample=False)
        return tokens[0, -32:].numpy()

    short = _ids(16, vocabulary)
    logits = our_logits(short).unwrap("seq", "vocabulary")
    np.testing.assert_allclose(logits, their_logits(short), atol=5e-3)
    works = {
        "16 tokens": (our_logits, their_logits, short, 8),
        "1,024 tokens": (our_logits, their_logits, _ids(1024, vocabulary), 2),
        _GENERATING: (our_tokens, their_tokens, short, 2),
    }
    times = {}
    for title, (ours, theirs, ids, rounds) in works.items():
        calls = {
            "ours": functools.partial(ours, ids),
            "theirs": functools.partial(theirs, ids),
        }
        times[title] = mean_times(calls, rounds=rounds)
    return times


def speed(blocks: int = _BLOCKS, vocabulary: int = _VOCABULARY) -> None:
    runs = in_fresh_process(times_of, blocks, vocabulary)
    rows = [(title, *map(duration, times.values())) for title, times in runs.items()]
    table("The shapes of Qwen3.5-0.8B, warm", ("", OURS, "transformers"), rows)
    for title, times in runs.items():
        ceiling, goal = (0.7, 0.4) if title == _GENERATING else (0.8, 0.5)
        share = times["ours"] / times["theirs"]
        what = f"Share of transformers' time, {title}"
        at_most(what, share, ceiling=ceiling, goal=goal)


def peaks_of(blocks: int, vocabulary: int) -> Figures:
    """For each length, the MiB that a call adds until it comes to make the logits.

    The output head is left out. The logits are a hundred times the size of the stream,
    and would hide all that was freed before them.
    """
    model, _ = _models(blocks, vocabulary)
    layers = pz.select(model).at(lambda x: x.body.body.sublayers)
    *trunk, _ = layers.get()
    whole = layers.set(trunk)
    start = layers.set([*trunk[:-1][:5], trunk[-1]])  # It has all the programs.
    peaks = {}
    for length in 1024, 4096:
        tokens = pz.nx.wrap(_ids(length, vocabulary), "seq")
        jax.block_until_ready(start(tokens))
        call = functools.partial(whole, tokens)
        peaks[f"{length:,} tokens"] = peak_added(call)
    return peaks


def memory(blocks: int = _BLOCKS, vocabulary: int = _VOCABULARY) -> None:
    peaks = in_fresh_process(peaks_of, blocks, vocabulary)
    rows = [(title, f"{peak:.0f}") for title, peak in peaks.items()]
    table("The shapes of Qwen3.5-0.8B", ("", "MiB beside weights and logits"), rows)
    short, long = peaks.values()
    at_most("Growth with four times the tokens", long / short, ceiling=5, goal=4)
