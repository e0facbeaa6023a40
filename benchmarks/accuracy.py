"""How far 16-bit models are from float32, beside transformers' own 16-bit models."""

import itertools
import pathlib
from collections.abc import Callable

import numpy as np
from penzai import pz
from penzai.models.transformer.sampling_mode import KVCachingTransformerLM

import penzai_jit as pj

from .harness import Figures, at_most, in_fresh_process, table

Forward = Callable[[pz.nx.NamedArray], pz.nx.NamedArray]

MODELS = (
    "EleutherAI/pythia-14m",
    "openai-community/gpt2",
    "HuggingFaceTB/SmolLM2-135M",
)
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


def divergences(exact: np.ndarray, found: np.ndarray) -> np.ndarray:
    """The KL divergence at each position, from two matrices of logits."""
    p, q = log_softmax(exact), log_softmax(found)
    return (np.exp(p) * (p - q)).sum(-1)


def their_logits(name: str, dtype: str, rows: list[np.ndarray]) -> list[np.ndarray]:
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    with torch.inference_mode():
        return [model(torch.tensor(x[None])).logits[0].float().numpy() for x in rows]


def with_a_cache(model: pz.nn.Layer) -> Forward:
    """Feeds the tokens in two halves, so that the second reads the first's cache."""

    def forward(tokens: pz.nx.NamedArray) -> pz.nx.NamedArray:
        length, batch = tokens.named_shape["seq"], tokens.named_shape["batch"]
        step = pj.Jitted(
            KVCachingTransformerLM.from_uncached(model, length, {"batch": batch}, -1)
        )
        halves = pz.slice[: length // 2], pz.slice[length // 2 :]
        return pz.nx.concatenate([step(tokens[{"seq": x}]) for x in halves], "seq")

    return forward


WAYS: dict[str, Callable[[pz.nn.Layer], Forward]] = {
    "Jitted": pj.Jitted,
    "with a cache": with_a_cache,
}


def our_logits(forward: Forward, rows: list[np.ndarray]) -> list[np.ndarray]:
    longest = max(map(len, rows))
    padded = np.array([np.pad(row, (0, longest - len(row))) for row in rows])
    found = forward(pz.nx.wrap(padded, "batch", "seq"))
    logits = np.asarray(found.unwrap("batch", "seq", "vocabulary"), np.float32)
    return [own[: len(row)] for own, row in zip(logits, rows, strict=True)]


def one_case(name: str, dtype: str, length: str) -> Figures:
    """The mean divergence over all positions of all texts, for each way to run."""
    tokenizer = pj.lm.load_tokenizer(name)
    encoded = (tokenizer.encode(text).unwrap("seq") for text in texts()[length])
    rows = [np.asarray(ids)[:LONGEST] for ids in encoded]
    exact, model = their_logits(name, "float32", rows), pj.lm.load(name, dtype=dtype)

    def mean(found: list[np.ndarray]) -> float:
        return float(np.concatenate([*map(divergences, exact, found)]).mean())

    ours = {how: mean(our_logits(wrap(model), rows)) for how, wrap in WAYS.items()}
    return ours | {"transformers": mean(their_logits(name, dtype, rows))}


def sixteen_bits() -> None:
    rows, ratios = [], []
    for name, dtype, length in itertools.product(MODELS, DTYPES, texts()):
        found = in_fresh_process(one_case, name, dtype, length)
        theirs = found["transformers"]
        ratios += (own := [found[how] / theirs for how in WAYS])
        case = name.partition("/")[2], dtype, length
        rows.append((*case, f"{theirs:.2g}", *(f"{x:.2f}x" for x in own)))
    header = "", "dtype", "texts", "transformers", *WAYS
    table("KL divergence from the float32 model", header, rows)
    # Unlike the built-in `max`, NumPy's lets a NaN through, which misses the target.
    at_most("Largest ratio to transformers' divergence", float(np.max(ratios)), 1.5)
