"""The wait for each answer in a notebook, beside transformers with hooks.

Every figure is a total or a mean from the user's first line, so it includes making the
edit, any compile and any garbage collection. The two sides take turns, cell by cell.
"""

import functools
import gc
import time
from collections.abc import Callable, Iterable, Sequence
from operator import methodcaller
from typing import NamedTuple

import numpy as np
from penzai import pz

import penzai_jit as pj

from .harness import Figures, at_most, duration, in_fresh_process, medians, table
from .models import REAL
from .sides import HOOKS, OURS, Array, Hooks, Ours

DISTILGPT2 = "distilbert/distilgpt2"
_BLOCKS = range(30)

_QUESTION = "When Mary and John went to the store after school, John gave a drink to"
_PROMPTS = [
    "The capital of France is",
    "Water boils at a temperature of one hundred",
    "She opened the door, looked around the empty room, and said",
    "def fibonacci(n):\n    if n < 2:\n        return",
    "In 1969, after a flight of four days, two astronauts became the first people to "
    "walk on the",
    "The opposite of hot is cold, and the opposite of tall is",
    "Once upon a time, in a small village by the sea, there lived an old fisherman who "
    "had three",
    "Monday, Tuesday, Wednesday,",
]
_WORDS = " ".join([_QUESTION, *_PROMPTS]).split()

Cell = methodcaller
"""Calls one method of a side."""


def _cells() -> list[tuple[str, Cell]]:
    """Forty cells of one investigation, each with its kind."""

    def cells(method: str, *calls: tuple[object, ...]) -> list[tuple[str, Cell]]:
        return [(method, methodcaller(method, *args)) for args in calls]

    heads = [(2, 0), (5, 3), (9, 1), (12, 7), (15, 2), (18, 4), (21, 8), (26, 5)]
    return [
        *cells("predict", *((text,) for text in [*_PROMPTS[:4], _QUESTION])),
        *cells("lens", (_QUESTION,), (_PROMPTS[0],)),
        *cells("knock_out", *((_QUESTION, *head) for head in heads)),
        *cells("read_z", (_QUESTION, 12), (_QUESTION, 18), (_PROMPTS[5], 21)),
        *cells("drop_mlp", (_QUESTION, 3), (_QUESTION, 14), (_QUESTION, 27)),
        *cells("gradient", (_QUESTION, 10, 5087), (_QUESTION, 20, 5087)),
        *cells("apply_to_z", (_QUESTION, 12), (_QUESTION, 18)),
        *cells("predict", *((text,) for text in _PROMPTS[4:])),
        *cells("knock_out", (_PROMPTS[2], 12, 7), (_PROMPTS[5], 18, 4)),
        *cells("lens", (_PROMPTS[5],)),
        *cells("loss", (_PROMPTS[1],), (_PROMPTS[2],)),
        *cells("steer", (_QUESTION, 8, 0.5), (_QUESTION, 16, 1), (_QUESTION, 16, 2)),
        *cells("generate", (_PROMPTS[0], 24), (_PROMPTS[2], 24), (_PROMPTS[2], 24, 16)),
    ]


def _bucketed(model: pz.nn.Layer) -> pz.nn.Layer:
    return pj.Bucketed(pj.Jitted(model))


def _loaded(
    name: str, wrap: Callable[[pz.nn.Layer], pz.nn.Layer]
) -> tuple[Ours, Hooks]:
    sides = Ours(name, wrap), Hooks(name)
    gc.collect()  # Or the full collection that loading has made due falls on one side.
    return sides


def _in_turns(ours: Ours, hooks: Hooks, cells: Iterable[Cell]) -> Figures:
    """Each side's total seconds. Their answers must agree."""
    totals = {OURS: 0.0, HOOKS: 0.0}
    for cell in cells:
        answers = {}
        for name, side in (OURS, ours), (HOOKS, hooks):
            start = time.perf_counter()
            answers[name] = cell(side)
            totals[name] += time.perf_counter() - start
        error = np.abs(answers[OURS] - answers[HOOKS]).max()
        is_exact = np.issubdtype(answers[HOOKS].dtype, np.integer)
        allowed = 0 if is_exact else 2e-3 * np.abs(answers[HOOKS]).max()
        if not error <= allowed:
            raise AssertionError(f"The answers to {cell} differ by {error}.")
    return totals


def replay() -> dict[str, Figures]:
    """The seconds that each kind of cell takes in all, once both models are loaded."""
    ours, hooks = _loaded(REAL, _bucketed)
    by_kind: dict[str, Figures] = {}
    for kind, cell in _cells():
        totals = by_kind.setdefault(kind, {OURS: 0.0, HOOKS: 0.0, "cells": 0})
        for name, seconds in _in_turns(ours, hooks, [cell]).items():
            totals[name] += seconds
        totals["cells"] += 1
    return by_kind


def _row(title: str, times: Figures) -> tuple[str, ...]:
    share = times[OURS] / times[HOOKS]
    return title, duration(times[OURS]), duration(times[HOOKS]), f"{share:.2f}"


def notebook() -> None:
    runs = [in_fresh_process(replay) for _ in range(3)]
    by_kind = {kind: medians([run[kind] for run in runs]) for kind in runs[0]}
    wholes = [
        {name: sum(times[name] for times in run.values()) for name in (OURS, HOOKS)}
        for run in runs
    ]
    whole = medians(wholes)
    rows = [_row(f"{x['cells']:.0f} x {kind}", x) for kind, x in by_kind.items()]
    rows.append(_row("all", whole))
    table(f"{REAL}, a notebook from a cold start", ("", OURS, HOOKS, "share"), rows)
    at_most("Share of the hooks' time", whole[OURS] / whole[HOOKS], ceiling=2, goal=1)


class _Work(NamedTuple):
    """Cells to be timed, after some that are not, and the limits of our share."""

    title: str
    untimed: Sequence[Cell]
    timed: Sequence[Cell]
    ceiling: float
    goal: float
    reuses: bool = False


def _powers(count: int) -> list[Callable[[Array], Array]]:
    """Edits that each have a program of their own."""

    def edit(x: Array, power: int) -> Array:
        return x / (1 + x ** (2 * power))

    return [functools.partial(edit, power=power) for power in range(1, count + 1)]


def _edit_works() -> list[_Work]:
    knock_outs = [methodcaller("knock_out", _QUESTION, i, i % 9) for i in _BLOCKS]
    own_edits = [methodcaller("apply_to_z", _QUESTION, i) for i in _BLOCKS]
    readings = [methodcaller("read_z", _QUESTION, i) for i in _BLOCKS]
    new_kinds = [methodcaller("apply_to_z", _QUESTION, 7, x) for x in _powers(12)]
    plain = methodcaller("predict", _QUESTION)
    other_head = methodcaller("knock_out", _QUESTION, 0, 8)
    return [
        _Work("No edit", [plain] * 3, [plain] * 10, ceiling=0.8, goal=0.5),
        _Work("A moved edit", [other_head], knock_outs, ceiling=1, goal=0.6),
        _Work(
            "The same with `reuse=True`",
            [other_head, plain],
            knock_outs,
            ceiling=0.7,
            goal=0.35,
            reuses=True,
        ),
        _Work("A moved function", own_edits[:2], own_edits[2:], ceiling=1.2, goal=0.6),
        _Work("One block's `z`", readings[:1], readings[1:], ceiling=0.7, goal=0.35),
        _Work("A new kind of edit at a known site", [], new_kinds, ceiling=3, goal=1.2),
    ]


def edit_means() -> dict[str, Figures]:
    ours, hooks = _loaded(REAL, pj.Jitted)
    body = ours.model.body
    means = {}
    for work in _edit_works():
        ours.model = pj.Jitted(body, reuse=work.reuses)
        _in_turns(ours, hooks, work.untimed)
        totals = _in_turns(ours, hooks, work.timed)
        means[work.title] = {name: x / len(work.timed) for name, x in totals.items()}
    return means


def edits() -> None:
    means = in_fresh_process(edit_means)
    rows = [_row(title, times) for title, times in means.items()]
    table(f"{REAL}, one answer on 16 tokens", ("", OURS, HOOKS, "share"), rows)
    for work in _edit_works():
        times = means[work.title]
        share = times[OURS] / times[HOOKS]
        at_most(f"Share, {work.title}", share, ceiling=work.ceiling, goal=work.goal)


def lens_totals() -> dict[str, Figures]:
    ours, hooks = _loaded(DISTILGPT2, _bucketed)
    counts = np.random.default_rng(0).permutation(range(4, 24))
    cells = [methodcaller("lens", " ".join(_WORDS[:count])) for count in counts]
    first = _in_turns(ours, hooks, cells)
    return {"with compiles": first, "again": _in_turns(ours, hooks, cells)}


def lens() -> None:
    runs = [in_fresh_process(lens_totals) for _ in range(3)]
    totals = {title: medians([run[title] for run in runs]) for title in runs[0]}
    rows = [_row(title, times) for title, times in totals.items()]
    table(f"{DISTILGPT2}, the lens on 20 lengths", ("", OURS, HOOKS, "share"), rows)
    first = totals["with compiles"]
    at_most("Share with compiles", first[OURS] / first[HOOKS], ceiling=2, goal=0.8)
