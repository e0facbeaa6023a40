"""Knocking out each head of the real model, from a cold start."""

import time
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from penzai import pz
from penzai.toolshed.model_rewiring import KnockOutAttentionHeads

import penzai_jit as pj

from . import models
from .harness import at_least, at_most, duration, in_fresh_process, table

OURS, LOOP, HOOKS = "pj.sweep", "loop over Penzai Jitted", "PyTorch forward hooks"
TARGET = 30  # The token ".", whose logit at the last position is measured.


def knock_out(softmax: Any, mask: Any) -> Any:
    return pz.nn.Sequential([softmax, KnockOutAttentionHeads(mask)])


def last_logit(logits: Any) -> Any:
    return logits[{"seq": -1, "vocabulary": TARGET}].unwrap()


def _with_jax(how: str) -> Callable[[], Any]:
    model, x = models.load("real")
    axes = model.metadata.common_head_axes | model.metadata.query_only_head_axes
    masks = 1 - np.eye(np.prod(list(axes.values())), dtype=np.float32)

    def run() -> Any:
        values = [
            pz.nx.wrap(jnp.asarray(m.reshape(*axes.values())), *axes) for m in masks
        ]
        wrapped = models.wrap(models.OURS if how == OURS else models.PENZAI, model)
        sites = pz.select(wrapped).at_instances_of(pz.nn.Softmax)
        if how == OURS:
            found = pj.sweep(
                sites, knock_out, measure=last_logit, args=(x,), values=values
            )
            return found.unwrap("site", "value")
        each = [sites.pick_nth_selected(i) for i in range(sites.count())]
        return [
            [
                float(last_logit(site.set(knock_out(site.get(), mask))(x)))
                for mask in values
            ]
            for site in each
        ]

    return run


def _with_hooks() -> Callable[[], Any]:
    """As in Penzai's layer, the head attends to the first token alone."""
    model, call = models.torch_model()
    heads, size = model.config.num_attention_heads, model.config.head_dim

    def knocked_out(block: Any, head: int) -> float:
        def hook(_: Any, args: Any) -> None:
            part = args[0][..., head * size : (head + 1) * size]
            part[:, 1:] = part[:, :1]

        with block.self_attn.o_proj.register_forward_pre_hook(hook):
            return float(call()[-1, TARGET])

    return lambda: [
        [knocked_out(b, h) for h in range(heads)] for b in model.model.layers
    ]


def _timed(how: str) -> dict[str, Any]:
    run = _with_hooks() if how == HOOKS else _with_jax(how)
    start = time.perf_counter()
    results = np.asarray(run()).tolist()
    return {"seconds": time.perf_counter() - start, "results": results}


def heads() -> None:
    # The two that are close take turns, and each counts with its median.
    order = [OURS, HOOKS] * 3 + [LOOP]
    runs = [(how, in_fresh_process(_timed, how)) for how in order]
    times = {
        name: float(np.median([run["seconds"] for how, run in runs if how == name]))
        for name in (OURS, HOOKS, LOOP)
    }
    rows = [(name, duration(value)) for name, value in times.items()]
    table("Real model, each of 270 heads knocked out", ("", "with compiling"), rows)
    at_least("Times faster than Penzai", times[LOOP] / times[OURS], 8)
    at_least("Times faster than hooks", times[HOOKS] / times[OURS], 2)
    results = np.array([run["results"] for _, run in runs])
    at_most("Largest difference between them", np.ptp(results, axis=0).max(), 1e-3)
