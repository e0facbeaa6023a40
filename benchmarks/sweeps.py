"""Knocking out each head of the real model, from a cold start."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from penzai import pz
from penzai.toolshed.model_rewiring import KnockOutAttentionHeads

import penzai_jit as pj

from . import models
from .harness import Call, at_least, at_most, duration_table, in_fresh_process
from .models import NamedArray

if TYPE_CHECKING:
    import torch

SWEEP = "pj.sweep"
LOOP = "loop over Penzai Jitted"
HOOKS = "PyTorch forward hooks"
TARGET = 30  # The token ".", whose logit at the last position is measured.


def knock_out(softmax: pz.nn.Layer, mask: NamedArray) -> pz.nn.Layer:
    return pz.nn.Sequential([softmax, KnockOutAttentionHeads(mask)])


def last_logit(logits: NamedArray) -> jax.Array:
    return logits[{"seq": -1, "vocabulary": TARGET}].unwrap()


def edited_models(
    sites: pz.Selection, masks: list[NamedArray]
) -> Iterator[pz.nn.Layer]:
    """The model with each mask at each site, in the order of a sweep's results."""
    for index in range(sites.count()):
        site = sites.pick_nth_selected(index)
        for mask in masks:
            yield site.set(knock_out(site.get(), mask))


def _with_jax(way: str) -> Call:
    model, x = models.load("real")
    axes = model.metadata.common_head_axes | model.metadata.query_only_head_axes
    shape = tuple(axes.values())
    mask_rows = 1 - np.eye(np.prod(shape), dtype=np.float32)

    def run() -> object:
        masks = [
            pz.nx.wrap(jnp.asarray(row.reshape(shape)), *axes) for row in mask_rows
        ]
        wrapped = models.wrap(models.OURS if way == SWEEP else models.PENZAI, model)
        sites = pz.select(wrapped).at_instances_of(pz.nn.Softmax)
        if way == SWEEP:
            logits = pj.sweep(
                sites, knock_out, measure=last_logit, args=(x,), values=masks
            )
            return logits.unwrap("site", "value")
        return [float(last_logit(edited(x))) for edited in edited_models(sites, masks)]

    return run


def _with_hooks() -> Call:
    """As in Penzai's layer, a head that is knocked out attends to the first token."""
    model, torch_logits = models.torch_model()
    head_count = model.config.num_attention_heads
    head_size = model.config.head_dim

    def knocked_out(block: torch.nn.Module, head: int) -> float:
        def hook(_: torch.nn.Module, args: tuple[torch.Tensor]) -> None:
            part = args[0][..., head * head_size : (head + 1) * head_size]
            part[:, 1:] = part[:, :1]

        with block.self_attn.o_proj.register_forward_pre_hook(hook):
            return float(torch_logits()[-1, TARGET])

    def run() -> list[float]:
        return [
            knocked_out(block, head)
            for block in model.model.layers
            for head in range(head_count)
        ]

    return run


def _time_and_logits(way: str) -> tuple[float, list[float]]:
    run = _with_hooks() if way == HOOKS else _with_jax(way)
    start = time.perf_counter()
    logits = np.asarray(run()).ravel().tolist()
    return time.perf_counter() - start, logits


def heads() -> None:
    samples: dict[str, list[float]] = {SWEEP: [], HOOKS: [], LOOP: []}
    results = []
    # The two that are close take turns, and each counts with its median.
    for way in [SWEEP, HOOKS] * 3 + [LOOP]:
        elapsed, logits = in_fresh_process(_time_and_logits, way)
        samples[way].append(elapsed)
        results.append(logits)
    times = {way: statistics.median(values) for way, values in samples.items()}
    duration_table("Real model, each of 270 heads knocked out", "with compiling", times)
    at_least("Times faster than Penzai", times[LOOP] / times[SWEEP], ceiling=8)
    at_least("Times faster than hooks", times[HOOKS] / times[SWEEP], ceiling=2)
    difference = np.ptp(results, axis=0).max()
    at_most("Largest difference between them", difference, ceiling=1e-3)
