"""Each public function on a new prompt, from the user's first line.

Every call gets a prompt of another length, and another block if it takes one. The
figures are means, after one call that compiles.
"""

import functools
import statistics
from collections.abc import Callable
from typing import NamedTuple

import jax
from penzai import pz

import penzai_jit as pj

from .harness import Figures, at_most, duration, in_fresh_process, seconds, table
from .models import GPT2, NamedArray

_TEXT = "The old man put his red cup on the small table by the open window and sat down"
_OTHER_TEXT = _TEXT.replace("man", "woman")
_WORD_COUNTS = (16, 9, 14, 7, 11, 15, 8, 12, 10)
_TARGET = 262
_PLAIN = "a plain call"


class _Case(NamedTuple):
    """What one call is about."""

    model: pz.nn.Layer
    tokenizer: pj.lm.Tokenizer
    word_count: int
    block: int

    def text(self, whole: str = _TEXT) -> str:
        return " ".join(whole.split()[: self.word_count])

    def tokens(self, whole: str = _TEXT) -> NamedArray:
        return self.tokenizer.encode(self.text(whole))

    def site(self) -> pz.Selection:
        return pj.lm.at(self.model, "z", self.block)

    def edited(self) -> pz.nn.Layer:
        return pj.after(self.site(), pj.Patch(0.0))


def _logit(logits: NamedArray) -> NamedArray:
    return logits[{"seq": -1, "vocabulary": _TARGET}]


def _without_head(_: pz.nn.Layer, head: int) -> pz.nn.Layer:
    return pj.Patch(0.0, where=pz.nx.arange("heads", 12) == head)


def _lens(case: _Case) -> object:
    values = pj.lm.activations(
        case.model, case.tokens(), "resid_post", block=case.block
    )
    return pj.lm.unembed(case.model, values["resid_post"])


def _patched_edges(case: _Case) -> object:
    mask = pj.lm.edges(case.model).between(f"a{case.block}.h*", "logits")
    patched = pj.lm.patch_edges(case.model, case.tokens(_OTHER_TEXT), mask)
    return patched(case.tokens())


def _first_step(case: _Case) -> object:
    steps = pj.lm.generate_steps(
        case.model, case.tokens(), max_new_tokens=4, sites="z", block=case.block
    )
    return next(steps).logits


CALLS: dict[str, Callable[[_Case], object]] = {
    _PLAIN: lambda x: x.model(x.tokens()),
    "after": lambda x: x.edited()(x.tokens()),
    "record": lambda x: pj.record(x.site(), args=(x.tokens(),)).values,
    "record, with gradients": lambda x: (
        pj.record(x.site(), args=(x.tokens(),), measure=_logit).gradients
    ),
    "sweep, 2 heads": lambda x: pj.sweep(
        x.site(), _without_head, measure=_logit, args=(x.tokens(),), values=[0, 1]
    ),
    "explain": lambda x: str(pj.explain(x.edited(), (x.tokens(),))),
    "lower": lambda x: len(pj.lower(x.edited(), (x.tokens(),)).programs),
    "verify": lambda x: pj.verify(x.edited(), (x.tokens(),)).ok,
    "refresh": lambda x: pj.refresh(x.edited())(x.tokens()),
    "unwrap": lambda x: type(pj.unwrap(x.edited())),
    "swap_backend": lambda x: type(pj.swap_backend(x.edited(), "numpy")),
    "effect_report": lambda x: str(pj.effect_report(x.edited())),
    "activations, all blocks": lambda x: pj.lm.activations(x.model, x.tokens(), "z"),
    "unembed": _lens,
    "weights": lambda x: pj.lm.weights(x.model, "o", x.block),
    "loss": lambda x: pj.lm.loss(x.edited(), x.tokens()),
    "collect": lambda x: list(
        pj.lm.collect(x.model, x.tokenizer, [x.text()], "z", block=x.block)
    ),
    "logit_attribution": lambda x: pj.lm.logit_attribution(
        x.model, x.tokens(), _TARGET
    ),
    "patch_edges": _patched_edges,
    "edge_attribution": lambda x: pj.lm.edge_attribution(
        x.model, x.tokens(), x.tokens(_OTHER_TEXT), _logit
    ),
    "complete, 2 tokens": lambda x: pj.lm.complete(
        x.edited(), x.tokenizer, x.text(), max_new_tokens=2
    ),
    "generate_steps, the first": _first_step,
}


def mean_times() -> dict[str, Figures]:
    model = pj.Bucketed(pj.lm.load(GPT2))
    tokenizer = pj.lm.load_tokenizer(GPT2)
    first, *cases = [
        _Case(model, tokenizer, count, block)
        for block, count in enumerate(_WORD_COUNTS, start=1)
    ]
    events: list[str] = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: events.append(event)
    )
    figures = {}
    for name, call in CALLS.items():
        seconds(functools.partial(call, first))
        events.clear()
        times = [seconds(functools.partial(call, case)) for case in cases]
        compiles = sum(x.endswith("backend_compile_duration") for x in events)
        figures[name] = {"mean": statistics.mean(times), "compiles": compiles}
    return figures


def on_new_prompts() -> None:
    figures = in_fresh_process(mean_times)
    plain = figures[_PLAIN]["mean"]
    rows = [
        (name, duration(x["mean"]), f"{x['mean'] / plain:.1f}", f"{x['compiles']:.0f}")
        for name, x in figures.items()
    ]
    header = ("", "mean", "in plain calls", "compiles in all")
    table(f"{GPT2}, on {len(_WORD_COUNTS) - 1} new prompts", header, rows)
    del figures["verify"]  # It runs the model eagerly.
    at_most("Compiles", sum(x["compiles"] for x in figures.values()), ceiling=0)
