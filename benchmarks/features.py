"""Ablating a dictionary's features in GPT-2 one at a time, beside hooks in torch."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import jax
import numpy as np
from penzai import pz

import penzai_jit as pj

from .harness import at_least, duration_table, seconds
from .models import GPT2, NamedArray
from .sides import HOOKS

OURS = "pj.sweep"
_BLOCK = 8
_FEATURES = 24_576
_TARGET = 5335  # " Mary"
_PROMPTS = [
    f"When Mary and {name} went to the {place}, {name} gave a drink to"
    for name in ("John", "Tom")
    for place in ("store", "park", "railway station", "old town hall")
]


def _with_sweep(
    model: pz.nn.Layer,
    tokenizer: pj.lm.Tokenizer,
    dictionary: pj.lm.Dictionary,
    features: Sequence[int],
) -> np.ndarray:
    batch = tokenizer.encode(_PROMPTS)
    last = batch.last

    def ablate(site: pz.nn.Layer, feature: int) -> pz.nn.Layer:
        here = pz.nx.arange("features", _FEATURES) == feature
        return pz.nn.Sequential([site, pj.Patch(0.0, where=here)])

    def logit(logits: NamedArray) -> NamedArray:
        return logits[{"seq": last, "vocabulary": _TARGET}]

    site = pj.lm.at(pj.lm.splice(model, dictionary), "features")
    table = pj.sweep(site, ablate, values=features, args=(batch,), measure=logit)
    return pj.to_numpy(table, "site", "value", "batch")[0]


class _Hooks:
    """It decodes once for the error term and once after the edit.

    Only each prompt's last position goes through the output head.
    """

    def __init__(self, dictionary: pj.lm.Dictionary) -> None:
        import torch
        import transformers

        self._torch = torch
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2)
        self._tokenizer.pad_token = self._tokenizer.eos_token
        self._model = transformers.AutoModelForCausalLM.from_pretrained(GPT2)
        self._weights = {
            name: torch.tensor(np.asarray(getattr(dictionary, name).value.data_array))
            for name in ("encoder", "encoder_bias", "decoder", "decoder_bias")
        }

    def logits(self, features: Sequence[int]) -> np.ndarray:
        batch = self._tokenizer(_PROMPTS, padding=True, return_tensors="pt")
        last = batch["attention_mask"].sum(1) - 1
        base = self._model.base_model
        rows = []
        for feature in features:
            ablate = functools.partial(self._ablated, feature)
            hook = base.h[_BLOCK].register_forward_pre_hook(ablate)
            with hook, self._torch.inference_mode():
                stream = base(**batch, use_cache=False).last_hidden_state
                logits = self._model.lm_head(stream[range(len(last)), last])
            rows.append(logits[:, _TARGET].numpy())
        return np.array(rows)

    def _ablated(self, feature: int, _: object, args: tuple) -> tuple:
        stream, *others = args
        weights = self._weights
        read = stream - weights["decoder_bias"]
        features = (read @ weights["encoder"] + weights["encoder_bias"]).relu()
        error = stream - (features @ weights["decoder"] + weights["decoder_bias"])
        features[..., feature] = 0
        decoded = features @ weights["decoder"] + weights["decoder_bias"]
        return decoded + error, *others


def ablations(count: int = 200) -> None:
    model = pj.Jitted(pj.lm.load(GPT2))
    tokenizer = pj.lm.load_tokenizer(GPT2)
    dictionary = pj.lm.Dictionary.new(
        jax.random.key(0), width=768, features=_FEATURES, site="resid_pre", block=_BLOCK
    )
    # Its directions are short, and an ablation has to show in the logit.
    dictionary.decoder.value *= 100
    hooks = _Hooks(dictionary)
    features = range(0, 100 * count, 100)
    results = {}

    def run(name: str, function: functools.partial[np.ndarray]) -> float:
        return seconds(lambda: results.setdefault(name, function()))

    # Ours is one call, so the peer takes a turn on each side of it.
    their_time = run("first", functools.partial(hooks.logits, features[: count // 2]))
    pj.clear_cache()
    sweep = functools.partial(_with_sweep, model, tokenizer, dictionary, features)
    our_time = run(OURS, sweep)
    their_time += run("second", functools.partial(hooks.logits, features[count // 2 :]))
    expected = np.concatenate([results["first"], results["second"]])
    assert np.ptp(expected, axis=0).min() > 0.1
    np.testing.assert_allclose(results[OURS], expected, atol=5e-3)
    title = f"{GPT2}, each of {count} features ablated on {len(_PROMPTS)} prompts"
    duration_table(title, "with compiling", {OURS: our_time, HOOKS: their_time})
    at_least("Times faster than hooks", their_time / our_time, ceiling=4, goal=10)
