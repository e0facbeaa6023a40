"""Gradients after an edit, warm gradients, their memory, and training steps."""

import functools
import statistics

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from penzai import pz

import penzai_jit as pj
from penzai_jit.demo._models import build_transformer, knock_out_head

from . import lens, models
from .harness import (
    Call,
    Figures,
    at_least,
    at_most,
    duration,
    duration_table,
    in_fresh_process,
    interleaved,
    seconds,
    table,
)
from .lens import LENS
from .memory import peak_added
from .models import FILTER_JIT, OURS, NamedArray

_BLOCKS = (9, 14, 19, 6, 11, 16, 21)
_EQUINOX_MOVES = 3  # Each of them compiles the whole model.
# What a training step takes: the parameters alone, or the whole frozen model.
_FORMS = ("parameters", "model")


def loss(model: pz.nn.Layer, tokens: NamedArray) -> jax.Array:
    return jnp.mean(model(tokens).data_array ** 2)


def _gradient(way: str, model: pz.nn.Layer, x: NamedArray) -> Call:
    """A call of the gradient by every weight, with the wrapper under `jax.grad`."""
    frozen = pz.freeze_variables(model)
    if way == "floor":
        leaves, treedef = jax.tree.flatten(frozen)
        flat = jax.jit(jax.grad(lambda leaves, x: loss(treedef.unflatten(leaves), x)))
        return functools.partial(flat, leaves, x)
    if way == OURS:
        return functools.partial(jax.grad(loss), pj.Jitted(frozen), x)
    return functools.partial(jax.grad(eqx.filter_jit(loss)), frozen, x)


def _edited_gradient(
    way: str, model: pz.nn.Layer, x: NamedArray, *, block: int
) -> Call:
    """A call that makes the edit too."""
    return lambda: _gradient(way, knock_out_head(model, block, head=0), x)()


def compare(name: str, title: str) -> tuple[Figures, Figures]:
    """Prints and returns the times after a moved edit, and the warm ones."""
    model, x = models.load(name)
    model = pz.freeze_variables(model)
    seconds(_edited_gradient(OURS, model, x, block=4))
    samples: dict[str, list[float]] = {OURS: [], FILTER_JIT: []}
    for turn, block in enumerate(_BLOCKS):
        ways = [OURS, FILTER_JIT] if turn < _EQUINOX_MOVES else [OURS]
        for way in ways:
            samples[way].append(seconds(_edited_gradient(way, model, x, block=block)))
    moved = {way: statistics.mean(times) for way, times in samples.items()}
    calls = {way: _gradient(way, model, x) for way in ("floor", OURS, FILTER_JIT)}
    warm = interleaved(calls, rounds=15, burst=3)
    rows = [
        (way, duration(warm[way]), duration(moved[way]) if way in moved else "")
        for way in warm
    ]
    table(f"{title}, gradient", ("", "warm", "after a moved edit"), rows)
    return moved, warm


def small() -> None:
    moved, warm = compare("small", "Small model")
    speedup = moved[FILTER_JIT] / moved[OURS]
    at_least("Times faster after a moved edit", speedup, ceiling=10)
    share = warm[OURS] / warm[FILTER_JIT]
    at_most("Share of Equinox's warm time", share, ceiling=1.35, goal=1)


def real() -> None:
    model = pz.freeze_variables(models.load("real")[0])
    sentence = [*models.SENTENCE, 30, 198]
    ids = np.array([np.roll(sentence, shift) for shift in range(4)], np.int32)
    x = pz.nx.wrap(ids, "batch", "seq")
    samples: dict[str, list[float]] = {OURS: [], "warm": []}
    seconds(_edited_gradient(OURS, model, x, block=4))
    with lens.started(models.REAL) as peer:
        for block in _BLOCKS:
            call = _edited_gradient(OURS, model, x, block=block)
            samples[OURS].append(seconds(call))
            edited = knock_out_head(model, block, head=0)
            samples["warm"].append(seconds(_gradient(OURS, edited, x)))
            if peer:
                _, their_time = peer("gradient", ids.tolist(), block)
                samples.setdefault(LENS, []).append(their_time)
    times = {way: statistics.mean(values) for way, values in samples.items()}
    duration_table(f"{models.REAL}, gradient after a moved edit", "per call", times)
    if LENS in times:
        share = times[OURS] / times[LENS]
        at_most(f"Share of {LENS}'s time", share, ceiling=1.6, goal=1)


def gradient_peaks(way: str, depth: int) -> Figures:
    call = _gradient(way, build_transformer(depth), models.tokens(16))
    return {
        f"{depth} blocks, first": peak_added(call),
        f"{depth} blocks, warm": peak_added(call),
    }


def memory() -> None:
    runs: dict[str, Figures] = {"floor": {}, OURS: {}}
    for way, peaks in runs.items():
        for depth in (24, 240):
            peaks.update(in_fresh_process(gradient_peaks, way, depth))
    rows = [
        (way, *(f"{peak:.0f}" for peak in peaks.values()))
        for way, peaks in runs.items()
    ]
    table("Gradient, MiB added at the peak", ("", *runs[OURS]), rows)


def _training_step(way: str, form: str, model: pz.nn.Layer, x: NamedArray) -> Call:
    """A step that is the same function under each wrapper. Ours wraps the model too."""
    optimizer = optax.adam(1e-4)
    if way == OURS:
        model = pj.Jitted(model)
    if form == "parameters":
        unbound, trained = pz.unbind_params(model, freeze=True)
    else:
        unbound = None
        trained = pz.freeze_variables(model)

    def loss_of(trained: optax.Params) -> jax.Array:
        if unbound is None:
            return loss(trained, x)
        return loss(pz.bind_variables(unbound, trained), x)

    def step(
        trained: optax.Params, state: optax.OptState
    ) -> tuple[optax.Params, optax.OptState]:
        updates, state = optimizer.update(jax.grad(loss_of)(trained), state)
        return optax.apply_updates(trained, updates), state

    if way == OURS:
        compiled_step = pj.Jitted(step, donate="all")
    else:
        compiled_step = jax.jit(step, donate_argnums=(0, 1))
    # The step donates these, and the other ways need the model's own arrays.
    weights = jax.tree.map(jnp.copy, trained)
    state = optimizer.init(trained)

    def call() -> jax.Array:
        nonlocal weights, state
        weights, state = compiled_step(weights, state)
        return state[0].count

    return call


def training() -> None:
    model, x = models.load("small")
    calls = {
        f"{way}, {form}": _training_step(way, form, model, x)
        for form in _FORMS
        for way in ("jax.jit", OURS)
    }
    first = {name: seconds(call) for name, call in calls.items()}
    warm = interleaved(calls, rounds=15, burst=3)
    rows = [(name, duration(first[name]), duration(warm[name])) for name in calls]
    table("Small model, a step of Adam", ("", "first", "warm"), rows)
    for form in _FORMS:
        ratio = warm[f"{OURS}, {form}"] / warm[f"jax.jit, {form}"]
        what = f"Times the hand-written step, passing the {form}"
        at_most(what, ratio, ceiling=1.4, goal=1.15)
