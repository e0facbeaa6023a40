"""Edits of a 24-block NNX transformer, beside `nnx.jit`."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import numpy as np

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
from .models import OURS

if TYPE_CHECKING:
    from flax import nnx

THEIRS = "nnx.jit"
FIRST = "first call"
NEW = "new edit"
MOVED = "moved edit"
REFRESHED = "class redefined"
STEPS = (FIRST, NEW, MOVED, REFRESHED)

Forward = Callable[[jax.Array], jax.Array]


def _wrapper_for(way: str) -> Callable[[nnx.Module], Forward]:
    """A function that gives a model's compiled call."""
    from flax import nnx

    if way == OURS:
        return pj.Jitted
    compiled = nnx.jit(lambda model, x: model(x))
    return lambda model: functools.partial(compiled, model)


def series(way: str) -> Figures:
    """Making an edit is timed too, and so is `pj.refresh`."""
    from . import nnx_model

    model, x = nnx_model.load()
    wrap = _wrapper_for(way)
    events: list[str] = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: events.append(event)
    )

    def time_and_compiles(block: int) -> tuple[float, int]:
        def edit_and_call() -> jax.Array:
            site = pj.at_modules(model, f"blocks.{block}.attention")
            return wrap(pj.after(site, pj.Steer(0.5)))(x)

        events.clear()
        time = seconds(edit_and_call)
        return time, sum(event.endswith("backend_compile_duration") for event in events)

    figures = {FIRST: seconds(lambda: wrap(model)(x))}
    figures[NEW], figures["compiles, new"] = time_and_compiles(4)
    moves = [time_and_compiles(block) for block in range(9, 21 if way == OURS else 11)]
    figures[MOVED] = statistics.mean(time for time, _ in moves)
    figures["compiles, moved"] = max(count for _, count in moves)
    nnx_model.redefine_block()
    rebuilt, _ = nnx_model.load()

    def call_with_the_new_class() -> jax.Array:
        current = pj.refresh(model) if way == OURS else rebuilt
        return wrap(current)(x)

    figures[REFRESHED] = seconds(call_with_the_new_class)
    np.testing.assert_allclose(call_with_the_new_class(), rebuilt(x), atol=1e-3)
    return figures


def edits() -> None:
    from . import nnx_model

    ways = (OURS, THEIRS)
    rounds = [{way: in_fresh_process(series, way) for way in ways} for _ in range(3)]
    cold = {way: medians([run[way] for run in rounds]) for way in ways}
    model, x = nnx_model.load()
    calls = {way: functools.partial(_wrapper_for(way)(model), x) for way in ways}
    warm = interleaved(calls, rounds=30, burst=10)
    rows = []
    for way in ways:
        cells = [duration(cold[way][step]) for step in STEPS]
        rows.append((way, *cells, duration(warm[way])))
    table("NNX transformer", ("", *STEPS, "warm call"), rows)

    at_most("Compiles for a new edit", cold[OURS]["compiles, new"], ceiling=1)
    at_most("Compiles for that edit moved", cold[OURS]["compiles, moved"], ceiling=0)
    speedups = {step: cold[THEIRS][step] / cold[OURS][step] for step in STEPS}
    what = "Times faster than nnx.jit"
    at_least(f"{what}, {MOVED}", speedups[MOVED], ceiling=8, goal=25)
    at_least(f"{what}, {REFRESHED}", speedups[REFRESHED], ceiling=1.7, goal=3)
    at_most("A warm call, of nnx.jit's time", warm[OURS] / warm[THEIRS], ceiling=0.45)
