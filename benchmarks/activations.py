"""Recording, patching and attribution on GPT-2 small, beside TransformerLens."""

import statistics
import time
from collections.abc import Callable, Sequence

import jax
import numpy as np
from penzai import pz

import penzai_jit as pj

from . import lens
from .harness import (
    at_least,
    at_most,
    duration_table,
    in_fresh_process,
    interleaved,
    table,
)
from .lens import LENS
from .memory import peak_added
from .models import GPT2, NamedArray

PROMPTS = 4
LENGTH = 15
_VOCABULARY = 50257
_START_TOKEN = 50256


class Task:
    """Random prompts and their corrupt twins. The measure is a logit difference.

    Each method is a piece of work. `lens.py` has functions of the same names.
    """

    def __init__(self, prompts: int = PROMPTS) -> None:
        random = np.random.default_rng(0)
        self.ids = random.integers(0, _VOCABULARY, (2, prompts, LENGTH), np.int32)
        self.ids[:, :, 0] = _START_TOKEN
        self.clean = pz.nx.wrap(self.ids[0], "batch", "seq")
        self.corrupt = pz.nx.wrap(self.ids[1], "batch", "seq")
        self.model = pj.Jitted(pj.lm.load(GPT2))
        self.blocks = pj.lm.at(self.model, "resid_post")
        self.heads = pj.lm.at(self.model, "z")

    def plain(self) -> NamedArray:
        return self.model(self.clean)

    def record(self) -> pj.Recording:
        return pj.record(self.blocks, args=(self.clean,))

    def patching(self) -> np.ndarray:
        def restore(
            block: pz.nn.Layer, position: int, saved: NamedArray
        ) -> pz.nn.Layer:
            return pz.nn.Sequential([block, pj.Patch(saved, positions=position)])

        differences = pj.sweep(
            self.blocks,
            restore,
            per_site=pj.record(self.blocks, args=(self.clean,), result=False).values,
            values=range(LENGTH),
            args=(self.corrupt,),
            measure=logit_difference,
        )
        return np.asarray(differences.unwrap("site", "value"))

    def attribution(self) -> np.ndarray:
        clean = pj.record(self.heads, args=(self.clean,), result=False)
        corrupt = pj.record(
            self.heads, args=(self.corrupt,), measure=logit_difference, result=False
        )
        return np.array(_head_effects(clean.values, corrupt.values, corrupt.gradients))


def logit_difference(logits: NamedArray) -> jax.Array:
    last = logits[{"seq": -1}].unwrap("batch", "vocabulary")
    return (last[:, 100] - last[:, 200]).mean()


@pj.Jitted
def _head_effects(
    new_values: Sequence[NamedArray],
    old_values: Sequence[NamedArray],
    gradients: Sequence[NamedArray],
) -> list[jax.Array]:
    """For each block, the first-order effect of changing each head's value."""
    effects = []
    for new, old, gradient in zip(new_values, old_values, gradients, strict=True):
        change = (new - old) * gradient
        effects.append(change.untag("batch", "seq", "projection").sum().unwrap("heads"))
    return effects


def recording() -> None:
    task = Task()
    calls = {"plain call": task.plain, "pj.record": task.record}
    times = interleaved(calls, rounds=15, burst=2)
    duration_table(f"{GPT2}, recording every block", "warm", times)
    ratio = times["pj.record"] / times["plain call"]
    at_most("Times the plain call", ratio, ceiling=1.55, goal=1.15)


def beside_lens(
    task: Task, work: str, *, rounds: int, is_warm: bool, ceiling: float
) -> None:
    """Times one of a task's methods, and the peer's function of that name.

    `ceiling` is how many times faster than the peer we must be.
    """
    warm_up_rounds = 1 if is_warm else 0
    our_times = []
    their_times = []
    with lens.started(GPT2) as peer:
        for _ in range(warm_up_rounds + rounds):
            if not is_warm:
                pj.clear_cache()
                jax.clear_caches()
            start = time.perf_counter()
            ours = jax.block_until_ready(getattr(task, work)())
            our_times.append(time.perf_counter() - start)
            if peer:
                theirs, their_time = peer(work, *task.ids.tolist())
                their_times.append(their_time)
                if theirs is not None:
                    np.testing.assert_allclose(ours, theirs, atol=2e-3)
    times = {"penzai_jit": statistics.median(our_times[warm_up_rounds:])}
    if their_times:
        times[LENS] = statistics.median(their_times[warm_up_rounds:])
    duration_table(f"{GPT2}, {work}", "warm" if is_warm else "with compiling", times)
    if their_times:
        speedup = times[LENS] / times["penzai_jit"]
        at_least(f"Times faster than {LENS}", speedup, ceiling=ceiling)


def patching() -> None:
    beside_lens(Task(), "patching", rounds=1, is_warm=False, ceiling=4.5)


def attribution() -> None:
    beside_lens(Task(), "attribution", rounds=7, is_warm=True, ceiling=1.2)


def peak(work: str, prompts: int) -> float:
    task = Task(prompts)
    if work == "patching":  # Two blocks have the peak of all twelve.
        task.blocks = task.blocks.pick_nth_selected([9, 10])
    return peak_added(getattr(task, work))


def memory() -> None:
    works = ("plain", "record", "patching", "attribution")
    memory_table(peak, works, prompts=PROMPTS)


def memory_table(
    peak: Callable[[str, int], float], works: Sequence[str], *, prompts: int
) -> None:
    """Prints each work's peak for that number of prompts, and for ten times as many."""
    counts = (prompts, 10 * prompts)
    rows = []
    for work in works:
        cells = [f"{in_fresh_process(peak, work, count):.0f}" for count in counts]
        rows.append((work, *cells))
    header = ["", *(f"{count} prompts" for count in counts)]
    table(f"{GPT2}, MiB added at the peak of a first call", header, rows)
