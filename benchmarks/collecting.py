"""GPT-2's stream after block 6 over many texts, beside TransformerLens."""

import time
from collections.abc import Callable, Iterable, Iterator

import numpy as np

import penzai_jit as pj

from . import lens
from .harness import at_least, at_most, duration_table, in_fresh_process, table
from .lens import LENS
from .memory import peak_added
from .models import GPT2

SENTENCE = "the quick brown fox ran over a small hill and came back with some news"
OURS = "pj.lm.collect"
_TEXTS_IN_A_TURN = 256


def random_texts(count: int, *, longest: int) -> Iterator[str]:
    """Texts whose words are one token each. Each length from 5 on is as likely."""
    random = np.random.default_rng(0)
    for length in random.integers(5, longest + 1, count):
        yield " ".join(random.choice(SENTENCE.split(), length))


def collector() -> Callable[[Iterable[str]], Iterator[float]]:
    """A function that gives one entry of the stream at each text's last token."""
    model = pj.Jitted(pj.lm.load(GPT2))
    tokenizer = pj.lm.load_tokenizer(GPT2)

    def entries(texts: Iterable[str]) -> Iterator[float]:
        batches = pj.lm.collect(model, tokenizer, texts, "resid_post", block=6)
        for batch, activations in batches:
            stream = activations["resid_post"]
            assert list(stream.named_shape) == ["batch", "seq", "embedding"]
            last = np.asarray(batch.lengths.data_array) - 1
            yield from np.asarray(stream.data_array)[np.arange(len(last)), last, 0]

    return entries


def speed() -> None:
    texts = list(random_texts(1000, longest=100))
    entries = collector()
    times = {OURS: 0.0}
    pj.clear_cache()
    with lens.started(GPT2) as peer, pj.watch() as log:
        for offset in range(0, len(texts), _TEXTS_IN_A_TURN):
            turn = texts[offset : offset + _TEXTS_IN_A_TURN]
            start = time.perf_counter()
            ours = list(entries(turn))
            times[OURS] += time.perf_counter() - start
            if peer:
                theirs, their_time = peer("collect", turn)
                times[LENS] = times.get(LENS, 0.0) + their_time
                np.testing.assert_allclose(ours, theirs, atol=2e-3)
    title = f"{GPT2}, 1,000 texts, {log.compiles} compiles"
    duration_table(title, "with compiling", times)
    if peer:
        at_least(f"Times faster than {LENS}", times[LENS] / times[OURS], ceiling=1.1)


def peak(count: int) -> float:
    entries = collector()
    return peak_added(lambda: sum(entries(random_texts(count, longest=12))))


def memory() -> None:
    peaks = {count: in_fresh_process(peak, count) for count in (1000, 10_000)}
    rows = [(f"{count:,}", f"{size:.0f}") for count, size in peaks.items()]
    table(f"{GPT2}, collect", ("short texts", "MiB added at the peak"), rows)
    at_most("Growth with ten times the texts", peaks[10_000] / peaks[1000], ceiling=1.1)
