"""GPT-2's scores for the answers to many prompts, and the memory of `log_probs`."""

import functools
import time
from collections.abc import Callable, Sequence

import jax
import numpy as np
from penzai import pz

import penzai_jit as pj

from .collecting import SENTENCE
from .harness import at_least, at_most, duration_table, in_fresh_process, table
from .memory import peak_added
from .models import GPT2

OURS = "pj.lm.score"
WHOLE = "transformers on whole sequences"
BY_HAND = "the same, with its head called on the scored positions alone"

Questions = tuple[list[str], list[list[str]]]
Scorer = Callable[[list[str], list[list[str]]], np.ndarray]

_PEER_BATCH = 16


def questions(count: int) -> Questions:
    """Prompts of 55 to 65 tokens, each with 4 continuations of 1 to 4 tokens."""
    random = np.random.default_rng(0)

    def words(least: int, most: int) -> str:
        length = random.integers(least, most + 1)
        return " ".join(random.choice(SENTENCE.split(), length))

    prompts = [words(55, 65) for _ in range(count)]
    return prompts, [[" " + words(1, 4) for _ in range(4)] for _ in prompts]


def _ours() -> Scorer:
    model = pj.Jitted(pj.lm.load(GPT2))
    tokenizer = pj.lm.load_tokenizer(GPT2)

    def score(prompts: list[str], answers: list[list[str]]) -> np.ndarray:
        scores = pj.lm.score(model, tokenizer, prompts, answers)
        return pj.to_numpy(scores, "batch", "continuation")

    return score


def _whole_sequences(*, has_all_logits: bool) -> Scorer:
    """Runs texts of similar length together, and normalises only the scored logits."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2)
    model = transformers.AutoModelForCausalLM.from_pretrained(GPT2, dtype="float32")

    @torch.inference_mode()
    def of_batch(pairs: Sequence[tuple[list[int], list[int]]]) -> np.ndarray:
        texts = [torch.tensor(prompt + answer) for prompt, answer in pairs]
        ids = torch.nn.utils.rnn.pad_sequence(texts, batch_first=True)
        is_scored = torch.zeros_like(ids, dtype=torch.bool)
        for row, (prompt, answer) in enumerate(pairs):
            is_scored[row, len(prompt) : len(prompt) + len(answer)] = True
        if has_all_logits:
            logits = model(ids[:, :-1], use_cache=False).logits[is_scored[:, 1:]]
        else:
            stream = model.transformer(ids[:, :-1], use_cache=False).last_hidden_state
            logits = model.lm_head(stream[is_scored[:, 1:]])
        log_probs = logits.log_softmax(-1)
        each = torch.zeros(ids.shape)
        each[is_scored] = log_probs.gather(1, ids[is_scored][:, None])[:, 0]
        return each.sum(1).numpy()

    def score(prompts: list[str], answers: list[list[str]]) -> np.ndarray:
        pairs = [
            (prompt, answer)
            for prompt, texts in zip(tokenizer(prompts).input_ids, answers, strict=True)
            for answer in tokenizer(texts).input_ids
        ]
        order = np.argsort([len(prompt) + len(answer) for prompt, answer in pairs])
        scores = np.empty(len(pairs))
        for start in range(0, len(pairs), _PEER_BATCH):
            indices = order[start : start + _PEER_BATCH]
            scores[indices] = of_batch([pairs[index] for index in indices])
        return scores.reshape(len(prompts), -1)

    return score


def speed() -> None:
    scorers = {
        OURS: _ours(),
        WHOLE: _whole_sequences(has_all_logits=True),
        BY_HAND: _whole_sequences(has_all_logits=False),
    }
    prompts, answers = questions(100)
    times = {}
    scores = {}
    pj.clear_cache()
    with pj.watch() as log:
        for name, score in scorers.items():
            start = time.perf_counter()
            scores[name] = score(prompts, answers)
            times[name] = time.perf_counter() - start
    for peer in WHOLE, BY_HAND:
        np.testing.assert_allclose(scores[OURS], scores[peer], atol=2e-3)
    title = f"{GPT2}, 4 continuations of 100 prompts, {log.compiles} compiles"
    duration_table(title, "with compiling", times)
    speed_up = times[WHOLE] / times[OURS]
    at_least("Times faster than whole sequences", speed_up, ceiling=2, goal=3.5)


def peak(work: str) -> float:
    """The most MiB that a first call adds, on 16 texts of 128 tokens."""
    model = pj.Jitted(pj.lm.load(GPT2))
    ids = np.random.default_rng(0).integers(0, 50_000, (16, 128), np.int32)
    tokens = pz.nx.wrap(ids, "batch", "seq")

    def loss_by_hand(model: pz.nn.Layer) -> jax.Array:
        logits = model(tokens).unwrap("batch", "seq", "vocabulary")
        return _cross_entropy(logits, ids)

    def gradient(loss: Callable[[pz.nn.Layer], jax.Array]) -> object:
        site = pj.lm.at(model, "resid_post", block=-1)
        zeros = pz.nx.zeros({"embedding": 768})
        return jax.grad(lambda x: loss(site.insert_after(pj.Steer(x))))(zeros)

    loss = functools.partial(pj.lm.loss, tokens=tokens)
    calls = {
        "log_probs": lambda: pj.lm.log_probs(model, tokens),
        "the same from logits": lambda: loss_by_hand(model),
        "gradient of loss": lambda: gradient(loss),
        "that from logits": lambda: gradient(loss_by_hand),
    }
    jax.block_until_ready(model(tokens[{"batch": 0}]))  # Pages the weights in.
    return peak_added(calls[work])


@jax.jit
def _cross_entropy(logits: jax.Array, ids: jax.Array) -> jax.Array:
    log_probs = jax.nn.log_softmax(logits[:, :-1])
    return -jax.numpy.take_along_axis(log_probs, ids[:, 1:, None], axis=2).mean()


def memory() -> None:
    works = "log_probs", "the same from logits", "gradient of loss", "that from logits"
    peaks = {work: in_fresh_process(peak, work) for work in works}
    rows = [(work, f"{size:.0f}") for work, size in peaks.items()]
    table(f"{GPT2}, 16 texts of 128 tokens", ("", "MiB added at the peak"), rows)
    share = peaks["log_probs"] / peaks["the same from logits"]
    at_most("Share of the memory with whole logits", share, ceiling=0.5)
    share = peaks["gradient of loss"] / peaks["that from logits"]
    at_most("The same for a gradient", share, ceiling=0.5)
