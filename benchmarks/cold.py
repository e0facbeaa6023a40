"""First calls and edits, each series in a fresh process."""

import os
import statistics
import tempfile
from typing import Any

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

FIRST, NEW_EDIT, MOVED_EDIT = (
    "first call",
    "new kind of edit",
    "that edit at another block",
)
TORCH = "torch.compile per block"
_MOVES = (9, 14, 19)


def _series(layer_for: Any, moves: tuple[int, ...]) -> Figures:
    """`layer_for(block)` makes the edit there, untimed, and returns a call."""
    return {
        FIRST: seconds(layer_for(None)),
        NEW_EDIT: seconds(layer_for(4)),
        MOVED_EDIT: statistics.median(seconds(layer_for(block)) for block in moves),
    }


def jax_series(name: str, how: str) -> Figures:
    model, x = models.load(name)
    jax.block_until_ready(pz.freeze_variables(model))
    wrapped = models.wrap(how, model)

    def layer_for(block: int | None) -> Any:
        layer = wrapped if block is None else knock_out_head(wrapped, block, head=0)
        return lambda: layer(x)

    return _series(layer_for, _MOVES if how in (OURS, PER_BLOCK) else _MOVES[:1])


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
        handles: list[Any] = []

        def knock_out(module: Any, args: Any) -> Any:
            return (args[0] * mask,)

        def layer_for(block: int | None) -> Any:
            while handles:
                handles.pop().remove()
            if block is not None:
                projection = model.model.layers[block].self_attn.o_proj
                handles.append(projection.register_forward_pre_hook(knock_out))
            return call

        return _series(layer_for, _MOVES)


def compare(
    name: str, title: str, runs: int, extra: dict[str, Figures]
) -> dict[str, Figures]:
    ways = (OURS, FUSED, PENZAI, PER_BLOCK)
    rounds = [
        {how: in_fresh_process(jax_series, name, how) for how in ways}
        for _ in range(runs)
    ]
    times = {how: medians([run[how] for run in rounds]) for how in ways} | extra
    rows = [(how, *map(duration, series.values())) for how, series in times.items()]
    table(f"{title}, cold", ("", FIRST, NEW_EDIT, MOVED_EDIT), rows)
    return times


def small() -> None:
    times = compare("small", "Small model", 7, {})
    for step, target in ((FIRST, 2.5), (NEW_EDIT, 6), (MOVED_EDIT, 100)):
        ratio = times[PENZAI][step] / times[OURS][step]
        at_least(f"Times faster than Penzai, {step}", ratio, target)


def real() -> None:
    compare("real", models.REAL, 1, {TORCH: in_fresh_process(torch_series)})
