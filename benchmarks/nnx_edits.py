"""Edits of a 24-block NNX transformer, beside `nnx.jit`."""

import statistics
from collections.abc import Callable
from typing import Any

import jax
from penzai import pz

import penzai_jit as pj

from .harness import (
    Figures,
    at_least,
    at_most,
    duration,
    in_fresh_process,
    interleaved,
    medians,
    seconds,
    table,
)

OURS, THEIRS = "pj.Jitted", "nnx.jit"
FIRST, NEW, MOVED, REFRESHED = "first call", "new edit", "moved edit", "class redefined"


def _runner(how: str) -> Callable[[Any], Callable[..., Any]]:
    from flax import nnx

    call = nnx.jit(lambda model, x: model(x))
    return pj.Jitted if how == OURS else lambda model: lambda x: call(model, x)


def series(how: str) -> Figures:
    """Making an edit is not timed, but `pj.refresh` is."""
    from . import nnx_model

    (model, x), wrap = nnx_model.load(), _runner(how)
    compiles: list[str] = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda name, *_, **__: compiles.append(name)
    )

    def timed(block: int) -> tuple[float, int]:
        site = pz.select(model).at(lambda m: m.blocks[block].attention)
        edited = wrap(pj.after(site, pj.Steer(0.5)))
        compiles.clear()
        time = seconds(lambda: edited(x))
        return time, sum(name.endswith("backend_compile_duration") for name in compiles)

    found = {FIRST: seconds(lambda: wrap(model)(x))}
    found[NEW], found["compiles, new"] = timed(4)
    moves = [timed(block) for block in (9, 14, 19)]
    found[MOVED] = statistics.median(time for time, _ in moves)
    found["compiles, moved"] = max(count for _, count in moves)
    rebuilt, _ = nnx_model.load(jax.nn.silu)
    moved = (lambda: pj.refresh(model)) if how == OURS else lambda: rebuilt
    return found | {REFRESHED: seconds(lambda: wrap(moved())(x))}


def edits() -> None:
    from . import nnx_model

    ways, steps = (OURS, THEIRS), (FIRST, NEW, MOVED, REFRESHED)
    rounds = [{how: in_fresh_process(series, how) for how in ways} for _ in range(3)]
    times = {how: medians([run[how] for run in rounds]) for how in ways}
    model, x = nnx_model.load()
    layers = {how: _runner(how)(model) for how in ways}
    warm = interleaved({how: lambda f=f: f(x) for how, f in layers.items()}, 30, 10)
    rows = [
        (how, *(duration(times[how][step]) for step in steps), duration(warm[how]))
        for how in ways
    ]
    table("NNX transformer", ("", *steps, "warm call"), rows)
    ours, theirs = times[OURS], times[THEIRS]
    at_most("Compiles for a new edit", ours["compiles, new"], 1)
    at_most("Compiles for that edit moved", ours["compiles, moved"], 0)
    for step, target in (MOVED, 20), (REFRESHED, 3):
        at_least(
            f"Times faster than nnx.jit, {step}", theirs[step] / ours[step], target
        )
    at_most("A warm call, of nnx.jit's time", warm[OURS] / warm[THEIRS], 0.45)
