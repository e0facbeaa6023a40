"""First calls and edits, each series in a fresh process."""

from __future__ import annotations

import functools
import os
import statistics
import tempfile
from collections.abc import Callable, Sequence

import jax
from penzai import pz

from penzai_jit.demo._models import knock_out_head

from . import models
from .harness import (
    Figures,
    at_least,
    duration,
    in_fresh_process,
    medians,
    seconds,
    table,
)
from .models import FUSED, OURS, PENZAI, PER_BLOCK

FIRST = "first call"
NEW_EDIT = "new kind of edit"
MOVED_EDIT = "that edit at another block"
TORCH = "torch.compile per block"
_MOVES = range(9, 21)


def _series(answer: Callable[[int | None], object], moves: Sequence[int]) -> Figures:
    """Times the first call, an edit, and that edit at each block of `moves`.

    `answer(block)` makes the edit there and calls the model. For None it makes no edit.
    """

    def timed(block: int | None) -> float:
        return seconds(functools.partial(answer, block))

    return {
        FIRST: timed(None),
        NEW_EDIT: timed(4),
        MOVED_EDIT: statistics.mean(map(timed, moves)),
    }


def jax_series(name: str, way: str) -> Figures:
    model, x = models.load(name)
    jax.block_until_ready(pz.freeze_variables(model))
    wrapped = models.wrap(way, model)

    def answer(block: int | None) -> object:
        if block is None:
            return wrapped(x)
        if way in (OURS, FUSED):
            return models.without_a_head(wrapped, block)(x)
        return knock_out_head(wrapped, block, head=0)(x)

    return _series(answer, _MOVES if way == OURS else _MOVES[:1])


def torch_series() -> Figures:
    """The edit zeroes one head's output in a hook, the usual way in PyTorch."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        import torch

        # By default a hook added after compiling is ignored, without a word.
        torch._dynamo.config.skip_nnmodule_hook_guards = False
        model, call = models.torch_model()
        for layer in model.model.layers:
            layer.compile()
        mask = torch.ones(model.config.hidden_size)
        mask[: model.config.head_dim] = 0
        handles: list[torch.utils.hooks.RemovableHandle] = []

        def knock_out(
            module: torch.nn.Module, args: tuple[torch.Tensor]
        ) -> tuple[torch.Tensor]:
            return (args[0] * mask,)

        def answer(block: int | None) -> object:
            while handles:
                handles.pop().remove()
            if block is not None:
                projection = model.model.layers[block].self_attn.o_proj
                handles.append(projection.register_forward_pre_hook(knock_out))
            return call()

        return _series(answer, _MOVES)


def compare(
    name: str, title: str, *, runs: int = 1, with_torch: bool = False
) -> dict[str, Figures]:
    """Prints and returns the median series of each way to compile a model."""
    ways = (OURS, FUSED, PENZAI, PER_BLOCK)
    rounds = [
        {way: in_fresh_process(jax_series, name, way) for way in ways}
        for _ in range(runs)
    ]
    times = {way: medians([run[way] for run in rounds]) for way in ways}
    if with_torch:
        times[TORCH] = in_fresh_process(torch_series)
    rows = [(way, *map(duration, series.values())) for way, series in times.items()]
    table(f"{title}, cold", ("", FIRST, NEW_EDIT, MOVED_EDIT), rows)
    return times


def small() -> None:
    times = compare("small", "Small model", runs=7)
    speedups = {step: times[PENZAI][step] / ours for step, ours in times[OURS].items()}
    what = "Times faster than Penzai"
    at_least(f"{what}, {FIRST}", speedups[FIRST], ceiling=2.5)
    at_least(f"{what}, {NEW_EDIT}", speedups[NEW_EDIT], ceiling=2.2, goal=6)
    at_least(f"{what}, {MOVED_EDIT}", speedups[MOVED_EDIT], ceiling=55, goal=100)


def real() -> None:
    compare("real", models.REAL, with_torch=True)
