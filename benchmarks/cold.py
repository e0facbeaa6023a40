"""First calls and edits, each series in a fresh process."""

from __future__ import annotations

import os
import statistics
import tempfile
from collections.abc import Callable, Sequence

import jax
from penzai import pz

from penzai_jit.demo._models import knock_out_head

from . import models
from .harness import (
    Call,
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
_MOVES = (9, 14, 19)


def _series(edited_call: Callable[[int | None], Call], moves: Sequence[int]) -> Figures:
    """Times the first call, an edit, and that edit at each block of `moves`.

    `edited_call(block)` makes the edit there, untimed, and returns a call. For None it
    makes no edit.
    """
    return {
        FIRST: seconds(edited_call(None)),
        NEW_EDIT: seconds(edited_call(4)),
        MOVED_EDIT: statistics.median(seconds(edited_call(block)) for block in moves),
    }


def jax_series(name: str, way: str) -> Figures:
    model, x = models.load(name)
    jax.block_until_ready(pz.freeze_variables(model))
    wrapped = models.wrap(way, model)

    def edited_call(block: int | None) -> Call:
        layer = wrapped if block is None else knock_out_head(wrapped, block, head=0)
        return lambda: layer(x)

    return _series(edited_call, _MOVES if way in (OURS, PER_BLOCK) else _MOVES[:1])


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

        def edited_call(block: int | None) -> Call:
            while handles:
                handles.pop().remove()
            if block is not None:
                projection = model.model.layers[block].self_attn.o_proj
                handles.append(projection.register_forward_pre_hook(knock_out))
            return call

        return _series(edited_call, _MOVES)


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
    at_least(f"{what}, {NEW_EDIT}", speedups[NEW_EDIT], ceiling=4.5, goal=6)
    at_least(f"{what}, {MOVED_EDIT}", speedups[MOVED_EDIT], ceiling=55, goal=100)


def real() -> None:
    compare("real", models.REAL, with_torch=True)
