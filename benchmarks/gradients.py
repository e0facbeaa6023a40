"""Gradients after an edit, warm gradients, their memory, and training steps."""

import functools
import itertools
import statistics
from collections.abc import Callable
from typing import Any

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
    Figures,
    at_least,
    at_most,
    duration,
    in_fresh_process,
    interleaved,
    seconds,
    table,
)
from .memory import peak_added
from .models import OURS

FILTER_JIT, LENS = "eqx.filter_jit", "TransformerLens"
_BLOCKS = (9, 14, 19, 6, 11, 16, 21)


def loss(model: Any, tokens: Any) -> jax.Array:
    return jnp.mean(model(tokens).data_array ** 2)


def _gradient(how: str, model: Any, x: Any) -> Callable[[], Any]:
    """By every weight, with the wrapper under the transformation."""
    frozen = pz.freeze_variables(model)
    if how == "floor":
        leaves, treedef = jax.tree.flatten(frozen)
        flat = jax.jit(jax.grad(lambda leaves, x: loss(treedef.unflatten(leaves), x)))
        return functools.partial(flat, leaves, x)
    if how == OURS:
        return functools.partial(jax.grad(loss), pj.Jitted(frozen), x)
    return functools.partial(jax.grad(eqx.filter_jit(loss)), frozen, x)


def _edited(how: str, model: Any, x: Any, block: int) -> Callable[[], Any]:
    return _gradient(how, knock_out_head(model, block, head=0), x)


def compare(name: str, title: str) -> tuple[Figures, Figures]:
    """The times after a moved edit, and the warm ones."""
    model, x = models.load(name)
    seconds(_edited(OURS, model, x, 4))
    moved: dict[str, list[float]] = {OURS: [], FILTER_JIT: []}
    for turn, block in enumerate(_BLOCKS):
        for how in [OURS, FILTER_JIT] if turn < 3 else [OURS]:
            moved[how].append(seconds(_edited(how, model, x, block)))
    edit = {how: statistics.median(times) for how, times in moved.items()}
    calls = {how: _gradient(how, model, x) for how in ("floor", *moved)}
    warm = interleaved(calls, rounds=15, burst=3)
    rows = [
        (how, duration(warm[how]), duration(edit[how]) if how in edit else "")
        for how in warm
    ]
    table(f"{title}, gradient", ("", "warm", "after a moved edit"), rows)
    return edit, warm


def small() -> None:
    edit, warm = compare("small", "Small model")
    at_least("Times faster after a moved edit", edit[FILTER_JIT] / edit[OURS], 10)
    at_most("Share of Equinox's warm time", warm[OURS] / warm[FILTER_JIT], 1)


def real() -> None:
    model, _ = models.load("real")
    ids = np.array(
        [np.roll([*models.SENTENCE, 30, 198], i) for i in range(4)], np.int32
    )
    x = pz.nx.wrap(ids, "batch", "seq")
    times: dict[str, list[float]] = {OURS: []}
    seconds(_edited(OURS, model, x, 4))
    with lens.started(models.REAL) as peer:
        for block in _BLOCKS:
            call = _edited(OURS, model, x, block)
            times[OURS].append(seconds(call))
            times.setdefault("warm", []).append(seconds(call))
            if peer:
                times.setdefault(LENS, []).append(
                    peer("gradient", ids.tolist(), block)[1]
                )
    found = {how: statistics.median(values) for how, values in times.items()}
    rows = [(how, duration(value)) for how, value in found.items()]
    table(f"{models.REAL}, gradient after a moved edit", ("", "per call"), rows)
    if LENS in found:
        at_most(f"Share of {LENS}'s time", found[OURS] / found[LENS], 1)


def gradient_peak(how: str, depth: int) -> Figures:
    call = _gradient(how, build_transformer(depth), models.tokens(16))
    return {"first": peak_added(call), "warm": peak_added(call)}


def memory() -> None:
    rows = []
    for how in ("floor", OURS):
        runs = [in_fresh_process(gradient_peak, how, depth) for depth in (24, 240)]
        rows.append((how, *(f"{x[when]:.0f}" for x in runs for when in x)))
    header = [f"{n} blocks, {when}" for n in (24, 240) for when in ("first", "warm")]
    table("Gradient, MiB added at the peak", ("", *header), rows)


def _training_step(how: str, form: str, model: Any, x: Any) -> Callable[[], Any]:
    """The same function under each wrapper. Ours has the model wrapped, too."""
    optimizer, model = optax.adam(1e-4), pj.Jitted(model) if how == OURS else model
    if form == "parameters":
        unbound, trained = pz.unbind_params(model, freeze=True)
    else:
        unbound, trained = None, pz.freeze_variables(model)

    def loss_of(trained: Any) -> jax.Array:
        return loss(
            trained if unbound is None else pz.bind_variables(unbound, trained), x
        )

    def step(trained: Any, state: Any) -> Any:
        updates, state = optimizer.update(jax.grad(loss_of)(trained), state)
        return optax.apply_updates(trained, updates), state

    function: Any = pj.Jitted(step, donate="all")
    if how != OURS:
        function = jax.jit(step, donate_argnums=(0, 1))
    carry = [jax.tree.map(jnp.copy, trained), optimizer.init(trained)]

    def call() -> Any:
        carry[:] = function(*carry)
        return carry[1][0].count

    return call


def training() -> None:
    model, x = models.load("small")
    ways = itertools.product(("parameters", "model"), ("jax.jit", OURS))
    calls = {
        f"{how}, {form}": _training_step(how, form, model, x) for form, how in ways
    }
    first = {name: seconds(call) for name, call in calls.items()}
    warm = interleaved(calls, rounds=15, burst=3)
    rows = [(name, duration(first[name]), duration(warm[name])) for name in calls]
    table("Small model, a step of Adam", ("", "first", "warm"), rows)
    for form in ("parameters", "model"):
        ratio = warm[f"{OURS}, {form}"] / warm[f"jax.jit, {form}"]
        at_most(f"Times the hand-written step, passing the {form}", ratio, 1.15)
