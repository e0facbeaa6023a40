"""A 24-block transformer in Linen and in Haiku, beside `jax.jit`."""

import functools
import statistics
from collections.abc import Callable
from typing import Any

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

THEIRS = "jax.jit"
FIRST = "first call"
NEW = "new edit"
MOVED = "moved edit"
STEPS = (FIRST, NEW, MOVED)
SHIFT = 0.5

Answer = Callable[[int | None], jax.Array]
"""Runs the model with a shift after one block's attention, or with no edit."""


def _by_from_linen(module: Any, variables: Any, x: jax.Array) -> Answer:
    @functools.cache
    def model() -> pj.Jitted:
        return pj.Jitted(pj.from_linen(module, variables, args=(x,)))

    def answer(block: int | None) -> jax.Array:
        if block is None:
            return model()(x)
        site = pj.at_modules(model(), f"Block_{block}.attention")
        return pj.after(site, pj.Steer(SHIFT))(x)

    return answer


def _by_interceptor(module: Any, variables: Any, x: jax.Array) -> Answer:
    import flax.linen as nn

    def answer(block: int | None) -> jax.Array:
        def steer(proceed: Any, args: Any, kwargs: Any, context: Any) -> Any:
            result = proceed(*args, **kwargs)
            is_site = context.module.path == (f"Block_{block}", "attention")
            is_call = context.method_name == "__call__"
            return result + SHIFT if is_site and is_call else result

        def forward(variables: Any, x: jax.Array) -> jax.Array:
            with nn.intercept_methods(steer):
                return module.apply(variables, x)

        return jax.jit(module.apply if block is None else forward)(variables, x)

    return answer


def series(way: str) -> Figures:
    """The first call includes `from_linen`, and each edit includes making it."""
    from . import linen_model

    loaded = linen_model.load()
    answer = (_by_from_linen if way == OURS else _by_interceptor)(*loaded)
    events: list[str] = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: events.append(event)
    )

    def time_and_compiles(block: int) -> tuple[float, int]:
        events.clear()
        time = seconds(lambda: answer(block))
        return time, sum(event.endswith("backend_compile_duration") for event in events)

    figures = {FIRST: seconds(lambda: answer(None))}
    figures[NEW], figures["compiles, new"] = time_and_compiles(4)
    moves = [time_and_compiles(block) for block in range(9, 21 if way == OURS else 11)]
    figures[MOVED] = statistics.mean(time for time, _ in moves)
    figures["compiles, moved"] = max(count for _, count in moves)
    if way == OURS:
        np.testing.assert_allclose(answer(9), _by_interceptor(*loaded)(9), atol=1e-3)
    return figures


def edits() -> None:
    ways = (OURS, THEIRS)
    rounds = [{way: in_fresh_process(series, way) for way in ways} for _ in range(3)]
    cold = {way: medians([run[way] for run in rounds]) for way in ways}
    rows = [(way, *(duration(cold[way][step]) for step in STEPS)) for way in ways]
    table("Linen transformer", ("", *STEPS), rows)

    at_most("Compiles for a new edit", cold[OURS]["compiles, new"], ceiling=1)
    at_most("Compiles for that edit moved", cold[OURS]["compiles, moved"], ceiling=0)
    speedup = cold[THEIRS][MOVED] / cold[OURS][MOVED]
    what = f"Times faster than jax.jit with an interceptor, {MOVED}"
    at_least(what, speedup, ceiling=6, goal=15)


def warm() -> None:
    """A warm call of `apply`, with the variables as an argument."""
    from . import haiku_model, linen_model

    wrappers: dict[str, Any] = {OURS: pj.Jitted, THEIRS: jax.jit}
    loaders = {"Linen": linen_model.load, "Haiku": haiku_model.load}
    times = {}
    for library, load in loaders.items():
        model, variables, x = load()
        calls = {
            way: functools.partial(wrap(model.apply), variables, x)
            for way, wrap in wrappers.items()
        }
        np.testing.assert_allclose(calls[OURS](), calls[THEIRS](), atol=1e-3)
        times[library] = interleaved(calls, rounds=30, burst=10)
    rows = [(name, *map(duration, ways.values())) for name, ways in times.items()]
    table("A warm call of apply", ("", *wrappers), rows)
    for library, ways in times.items():
        share = ways[OURS] / ways[THEIRS]
        at_most(f"{library}, of jax.jit's time", share, ceiling=1.35, goal=1.2)
