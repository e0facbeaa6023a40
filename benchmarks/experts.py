"""Mixtures with 8 of 128 experts and random weights, against transformers."""

from typing import Any

import jax
import numpy as np
from penzai import pz

import penzai_jit as pj

from .harness import Call, Figures, at_most, duration, mean_times, table

OURS = "penzai_jit"
PEER = "transformers"

_VOCABULARY = 512


def _reference(*, blocks: int, width: int, neurons: int) -> Any:
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(
        vocab_size=_VOCABULARY,
        num_hidden_layers=blocks,
        hidden_size=width,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=64,
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=neurons,
        norm_topk_prob=True,
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def _ids(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, _VOCABULARY, shape)


def _logits(model: pz.nn.Layer, reference: Any, ids: np.ndarray) -> dict[str, Call]:
    import torch

    tokens = pz.nx.wrap(ids.astype(np.int32), "batch", "seq")

    def ours() -> jax.Array:
        return model(tokens).unwrap("batch", "seq", "vocabulary")

    @torch.inference_mode()
    def peer() -> np.ndarray:
        return reference(torch.from_numpy(ids), use_cache=False).logits.numpy()

    # A near tie in a router may go either way.
    assert np.isclose(ours(), peer(), atol=1e-3).mean() > 0.99
    return {OURS: ours, PEER: peer}


def _gradients(model: pz.nn.Layer, reference: Any, ids: np.ndarray) -> dict[str, Call]:
    import torch

    tokens = pz.nx.wrap(ids.astype(np.int32), "batch", "seq")
    unbound, weights = pz.unbind_params(model, freeze=True)

    def loss(weights: object) -> jax.Array:
        return pj.lm.loss(pz.bind_variables(unbound, weights), tokens)

    def peer() -> None:
        reference.zero_grad()
        given = torch.from_numpy(ids)
        reference(given, labels=given, use_cache=False).loss.backward()

    return {OURS: lambda: jax.grad(loss)(weights), PEER: peer}


def _show(title: str, times: dict[str, Figures]) -> None:
    rows = [
        (work, duration(x[OURS]), duration(x[PEER]), f"{x[OURS] / x[PEER]:.2f}")
        for work, x in times.items()
    ]
    table(title, ("", OURS, PEER, "share"), rows)


def tiny() -> None:
    reference = _reference(blocks=2, width=256, neurons=128)
    model = pj.Jitted(pj.lm.load(reference))
    ids = _ids(4, 128)
    times = {
        "logits": mean_times(_logits(model, reference, ids), rounds=20),
        "gradient": mean_times(_gradients(model, reference, ids), rounds=10),
    }
    _show("8 of 128 experts, 2 blocks of width 256, on 4 x 128 tokens", times)
    for work, figures in times.items():
        share = figures[OURS] / figures[PEER]
        at_most(f"Share of transformers' time, {work}", share, ceiling=1.2, goal=0.7)


def wide() -> None:
    """One block with the experts of Qwen3-30B-A3B."""
    reference = _reference(blocks=1, width=2048, neurons=768)
    model = pj.Jitted(pj.lm.load(reference))
    times = {
        f"1 x {count} tokens": mean_times(
            _logits(model, reference, _ids(1, count)), rounds=5
        )
        for count in (1, 16, 512)
    }
    _show("8 of 128 experts of 768 neurons, 1 block of width 2,048", times)
