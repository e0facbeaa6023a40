"""GPT-2's stream after block 6 over many texts, beside TransformerLens."""

import time
from collections.abc import Callable, Iterable, Iterator

import numpy as np

import penzai_jit as pj

from . import lens
from .activations import GPT2, LENS
from .harness import Figures, at_least, at_most, duration, in_fresh_process, table
from .memory import peak_added

SENTENCE = "the quick brown fox ran over a small hill and came back with some news"


def texts(count: int, longest: int) -> Iterator[str]:
    """Each word is one token, and each length from 5 on is as likely."""
    random = np.random.default_rng(0)
    for length in random.integers(5, longest + 1, count):
        yield " ".join(random.choice(SENTENCE.split(), length))


def collector() -> Callable[[Iterable[str]], Iterator[float]]:
    model, tokenizer = pj.Jitted(pj.lm.load(GPT2)), pj.lm.load_tokenizer(GPT2)

    def entries(given: Iterable[str]) -> Iterator[float]:
        batches = pj.lm.collect(model, tokenizer, given, "resid_post", block=6)
        for batch, found in batches:
            stream = found["resid_post"]
            assert [*stream.named_shape] == ["batch", "seq", "embedding"]
            last = np.asarray(batch.lengths.data_array) - 1
            yield from np.asarray(stream.data_array)[np.arange(len(last)), last, 0]

    return entries


def speed() -> None:
    given, entries = list(texts(1000, 100)), collector()
    times = {"pj.lm.collect": 0.0, LENS: 0.0}
    pj.clear_cache()
    with lens.started(GPT2) as peer, pj.watch() as log:
        for start in range(0, len(given), 256):  # The two take turns.
            own, begun = given[start : start + 256], time.perf_counter()
            ours = list(entries(own))
            times["pj.lm.collect"] += time.perf_counter() - begun
            if peer:
                theirs, taken = peer("collect", own)
                times[LENS] += taken
                np.testing.assert_allclose(ours, theirs, atol=2e-3)
    rows = [(how, duration(x)) for how, x in times.items() if x]
    table(f"{GPT2}, 1,000 texts, {log.compiles} compiles", ("", "with compiling"), rows)
    if peer:
        at_least(f"Times faster than {LENS}", times[LENS] / times["pj.lm.collect"], 1.1)


def peak(count: int) -> Figures:
    entries = collector()
    return {"peak": peak_added(lambda: sum(entries(texts(count, 12))))}


def memory() -> None:
    peaks = {count: in_fresh_process(peak, count)["peak"] for count in (1000, 10_000)}
    rows = [(f"{count:,}", f"{x:.0f}") for count, x in peaks.items()]
    table(f"{GPT2}, collect", ("short texts", "MiB added at the peak"), rows)
    at_most("Growth with ten times the texts", peaks[10_000] / peaks[1000], 1.1)
