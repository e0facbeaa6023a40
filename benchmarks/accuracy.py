"""How far 16-bit models are from float32, beside transformers' own 16-bit models."""

import itertools
import pathlib
from collections.abc import Callable

import numpy as np
from penzai import pz
from penzai.models.transformer.sampling_mode import KVCachingTransformerLM

import penzai_jit as pj

from .harness import Figures, at_most, in_fresh_process, table
from .models import GPT2, PYTHIA, NamedArray

Forward = Callable[[NamedArray], NamedArray]

MODELS = (PYTHIA, GPT2, "HuggingFaceTB/SmolLM2-135M")
DTYPES = ("float16", "bfloat16")
SHORT = (
    "When Mary and John went to the store, John gave a drink to",
    "The Eiffel Tower stands in the city of Paris, which is the capital of",
    "def mean(values):\n    return sum(values) / len(values)\n",
    "One, two, three, four, five, six, seven, eight,",
    "If 12 apples cost 3 dollars, then 20 apples cost",
    "Der Zug nach Berlin fährt heute eine Stunde später ab.",
    "She opened the letter, read it twice, and put it in the fire.",
    "Water boils at a lower temperature on a mountain because the air",
)
STORY = """
The ferry left the harbour at six, an hour before sunrise. Anna stood at the rail and
counted the lights of the town until there were none. Her brother had written only once
since he took the post at the lighthouse, and the letter said little: the roof leaked,
the supply boat was late, and he had begun to keep bees. She had read it so often that
the paper had worn through at the folds. The captain, who had made the crossing for
thirty years, brought her a cup of tea and asked whether she was expected. She said that
she was not. He nodded, as if that were the usual answer, and told her that the island
had eleven houses, one road and no doctor. By noon the wind had turned to the north and
most of the passengers had gone below. Anna stayed where she was. When at last the tower
rose out of the water, it was smaller than she had imagined, and somebody had painted
the door bright yellow.
"""
LICENSE = pathlib.Path(__file__).parents[1] / "LICENSE"
LONGEST = 200


def texts() -> dict[str, tuple[str, ...]]:
    legal = " ".join(LICENSE.read_text().split())
    return {"short": SHORT, "long": (" ".join(STORY.split()), legal)}


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def divergences(exact: np.ndarray, rounded: np.ndarray) -> np.ndarray:
    """The KL divergence at each position, from two matrices of logits."""
    log_p = log_softmax(exact)
    log_q = log_softmax(rounded)
    return (np.exp(log_p) * (log_p - log_q)).sum(-1)


def their_logits(name: str, dtype: str, rows: list[np.ndarray]) -> list[np.ndarray]:
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    with torch.inference_mode():
        return [
            model(torch.tensor(row[None])).logits[0].float().numpy() for row in rows
        ]


def with_a_cache(model: pz.nn.Layer) -> Forward:
    """Feeds the tokens in two halves, so that the second reads the first's cache."""

    def forward(tokens: NamedArray) -> NamedArray:
        length = tokens.named_shape["seq"]
        cached = KVCachingTransformerLM.from_uncached(
            model,
            cache_len=length,
            batch_axes={"batch": tokens.named_shape["batch"]},
            pad_id=-1,
        )
        step = pj.Jitted(cached)
        first_half = step(tokens[{"seq": pz.slice[: length // 2]}])
        second_half = step(tokens[{"seq": pz.slice[length // 2 :]}])
        return pz.nx.concatenate([first_half, second_half], "seq")

    return forward


WAYS: dict[str, Callable[[pz.nn.Layer], Forward]] = {
    "Jitted": pj.Jitted,
    "with a cache": with_a_cache,
}


def our_logits(forward: Forward, rows: list[np.ndarray]) -> list[np.ndarray]:
    longest = max(map(len, rows))
    padded = np.array([np.pad(row, (0, longest - len(row))) for row in rows])
    named_logits = forward(pz.nx.wrap(padded, "batch", "seq"))
    logits = np.asarray(named_logits.unwrap("batch", "seq", "vocabulary"), np.float32)
    return [logits[index, : len(row)] for index, row in enumerate(rows)]


def one_case(name: str, dtype: str, length: str) -> Figures:
    """The mean divergence over all positions of all texts, for each way to run."""
    tokenizer = pj.lm.load_tokenizer(name)
    encoded = (tokenizer.encode(text).unwrap("seq") for text in texts()[length])
    rows = [np.asarray(ids)[:LONGEST] for ids in encoded]
    exact = their_logits(name, "float32", rows)
    model = pj.lm.load(name, dtype=dtype)

    def mean_divergence(logits: list[np.ndarray]) -> float:
        by_text = list(map(divergences, exact, logits))
        return float(np.concatenate(by_text).mean())

    means = {}
    for way, wrap in WAYS.items():
        means[way] = mean_divergence(our_logits(wrap(model), rows))
    means["transformers"] = mean_divergence(their_logits(name, dtype, rows))
    return means


def sixteen_bits() -> None:
    rows = []
    all_ratios = []
    for name, dtype, length in itertools.product(MODELS, DTYPES, texts()):
        means = in_fresh_process(one_case, name, dtype, length)
        theirs = means["transformers"]
        ratios = [means[way] / theirs for way in WAYS]
        all_ratios += ratios
        short_name = name.partition("/")[2]
        cells = [f"{ratio:.2f}x" for ratio in ratios]
        rows.append((short_name, dtype, length, f"{theirs:.2g}", *cells))
    header = ("", "dtype", "texts", "transformers", *WAYS)
    table("KL divergence from the float32 model", header, rows)
    # Unlike the built-in `max`, NumPy's lets a NaN through, which breaks the ceiling.
    largest = float(np.max(all_ratios))
    at_most("Largest ratio to transformers' divergence", largest, ceiling=1.5)
