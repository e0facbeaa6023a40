"""Recording, patching and attribution on GPT-2 small, beside TransformerLens."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from penzai import pz

import penzai_jit as pj

from . import lens
from .harness import (
    Figures,
    at_least,
    at_most,
    duration,
    in_fresh_process,
    interleaved,
    table,
)
from .memory import peak_added

GPT2, LENS = "openai-community/gpt2", "TransformerLens"
PROMPTS, LENGTH = 4, 15


class Task:
    """Random prompts and their corrupt twins. The measure is a logit difference."""

    def __init__(self, prompts: int = PROMPTS) -> None:
        self.ids = np.random.default_rng(0).integers(
            0, 50257, (2, prompts, LENGTH), np.int32
        )
        self.ids[:, :, 0] = 50256
        self.clean, self.corrupt = (pz.nx.wrap(x, "batch", "seq") for x in self.ids)
        self.model = pj.Jitted(pj.lm.load(GPT2))
        self.blocks = pj.lm.at(self.model, "resid_post")
        self.heads = pj.lm.at(self.model, "z")

    def plain(self) -> Any:
        return self.model(self.clean)

    def record(self) -> Any:
        found = pj.record(self.blocks, args=(self.clean,))
        return found.result, found.values

    def patching(self) -> np.ndarray:
        def restore(block: Any, position: int, saved: Any) -> Any:
            return pz.nn.Sequential([block, pj.Patch(saved, positions=position)])

        saved = pj.record(self.blocks, args=(self.clean,), result=False).values
        given = {
            "values": range(LENGTH),
            "args": (self.corrupt,),
            "measure": logit_difference,
        }
        found = pj.sweep(self.blocks, restore, per_site=saved, **given)
        return np.asarray(found.unwrap("site", "value"))

    def attribution(self) -> np.ndarray:
        record = functools.partial(pj.record, self.heads, result=False)
        new = record(args=(self.clean,)).values
        old = record(args=(self.corrupt,), measure=logit_difference)
        return np.array(_products(new, old.values, old.gradients))


def logit_difference(logits: Any) -> jax.Array:
    last = logits[{"seq": -1}].unwrap("batch", "vocabulary")
    return (last[:, 100] - last[:, 200]).mean()


@pj.Jitted
def _products(*columns: Any) -> list[jax.Array]:
    changes = [(new - old) * slope for new, old, slope in zip(*columns, strict=True)]
    return [
        x.untag("batch", "seq", "projection").sum().unwrap("heads") for x in changes
    ]


def recording() -> None:
    task = Task()
    times = interleaved({"plain call": task.plain, "pj.record": task.record}, 15, 2)
    rows = [(how, duration(value)) for how, value in times.items()]
    table(f"{GPT2}, recording every block", ("", "warm"), rows)
    at_most("Times the plain call", times["pj.record"] / times["plain call"], 1.15)


def beside_lens(
    task: Task, work: str, rounds: int, is_warm: bool, target: float
) -> None:
    """Times one of a task's methods, and the peer's function of that name."""
    times = dict[str, list[float]]()
    with lens.started(GPT2) as peer:
        for _ in range(rounds + is_warm):
            if not is_warm:
                pj.clear_cache(), jax.clear_caches()
            start = time.perf_counter()
            ours = jax.block_until_ready(getattr(task, work)())
            times.setdefault("penzai_jit", []).append(time.perf_counter() - start)
            if peer:
                theirs, taken = peer(work, *task.ids.tolist())
                times.setdefault(LENS, []).append(taken)
                if theirs is not None:
                    np.testing.assert_allclose(ours, theirs, atol=2e-3)
    found = {how: statistics.median(values[is_warm:]) for how, values in times.items()}
    header = "", "warm" if is_warm else "with compiling"
    table(f"{GPT2}, {work}", header, [(how, duration(x)) for how, x in found.items()])
    if LENS in found:
        at_least(f"Times faster than {LENS}", found[LENS] / found["penzai_jit"], target)


def patching() -> None:
    beside_lens(Task(), "patching", 1, False, 4.5)


def attribution() -> None:
    beside_lens(Task(), "attribution", 7, True, 1.2)


def peak(work: str, prompts: int) -> Figures:
    task = Task(prompts)
    if work == "patching":  # Two blocks have the peak of all twelve.
        task.blocks = task.blocks.pick_nth_selected([9, 10])
    return {"peak": peak_added(getattr(task, work))}


def memory() -> None:
    memory_table(peak, ("plain", "record", "patching", "attribution"), PROMPTS)


def memory_table(
    peak: Callable[..., Figures], works: Sequence[str], prompts: int
) -> None:
    counts = prompts, 10 * prompts
    rows = [
        (work, *(f"{in_fresh_process(peak, work, n)['peak']:.0f}" for n in counts))
        for work in works
    ]
    header = "", *(f"{count} prompts" for count in counts)
    table(f"{GPT2}, MiB added at the peak of a first call", header, rows)
