"""bert-base-uncased after `translate_torch`, beside torch."""

import functools
import os
import tempfile
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from penzai import pz

import penzai_jit as pj

from .harness import (
    Figures,
    at_least,
    at_most,
    duration,
    in_fresh_process,
    interleaved,
    medians,
    seconds,
    table,
)
from .memory import peak_added

BERT = "google-bert/bert-base-uncased"


def load(name: str = "AutoModel") -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    return getattr(transformers, name).from_pretrained(BERT).eval()


def inputs(batch: int, length: int, seed: int = 0) -> dict[str, Any]:
    ids = np.random.default_rng(seed).integers(1000, 9000, (batch, length))
    return pj.convert({"input_ids": ids, "attention_mask": np.ones_like(ids)}, "torch")


def first_answer(way: str) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
        import torch

        module, example = load(), inputs(1, 16)
        with torch.no_grad():
            module(**example)  # It reads the mapped weights into memory.

        def ours() -> object:
            model = pj.Jitted(pj.translate_torch(module, kwargs=example))
            return jax.block_until_ready(model(**pj.convert(example, "jax")))

        def theirs() -> object:
            with torch.no_grad():
                return torch.compile(module)(**example)

        return {"time": seconds(ours if way == "ours" else theirs)}


def first_answers() -> None:
    ways = {"translate_torch and Jitted": "ours", "torch.compile": "theirs"}
    runs = [
        [in_fresh_process(first_answer, x) for x in ways.values()] for _ in range(3)
    ]
    ours, theirs = (medians(own) for own in zip(*runs, strict=True))
    rows = zip(ways, [duration(x["time"]) for x in (ours, theirs)], strict=True)
    table(f"{BERT}, first answer", ("", "with compiling"), rows)
    at_most("Share of torch.compile's time", ours["time"] / theirs["time"], 0.6)


def peak() -> Figures:
    import torch

    module, example = load(), inputs(1, 16)
    size = sum(x.nbytes for x in module.parameters() if x.sum().isfinite()) / 2**20
    pj.translate_torch(torch.nn.Linear(2, 2), args=(torch.ones(2, 2),))  # The imports.
    added = peak_added(lambda: pj.translate_torch(module, kwargs=example))
    return {"peak": added / size}


def memory() -> None:
    print(f"\n### {BERT}, translating\n")
    at_most("Peak added, over the weights' size", in_fresh_process(peak)["peak"], 1.2)


def time_of_check() -> Figures:
    """The seconds of a translation, and those that it spends on comparing."""
    from penzai_jit._translate.export import assembly

    module = load()
    example = inputs(1, 16)
    module(**example)  # It reads the mapped weights into memory.
    spent = []

    def timed(function: Any, *args: object) -> object:
        start = time.perf_counter()
        result = function(*args)
        spent.append(time.perf_counter() - start)
        return result

    assembly.run_in_torch = functools.partial(timed, assembly.run_in_torch)
    assembly.compare = functools.partial(timed, assembly.compare)
    total = seconds(lambda: pj.translate_torch(module, kwargs=example))
    return {"check": sum(spent), "rest": total - sum(spent)}


def check() -> None:
    times = medians([in_fresh_process(time_of_check) for _ in range(3)])
    rows = [
        ("comparing with the module", duration(times["check"])),
        ("the rest", duration(times["rest"])),
    ]
    table(f"{BERT}, translating", ("", "time"), rows)
    at_most("Share that the check adds", times["check"] / times["rest"], 0.15)


def warm() -> None:
    import torch

    module = load()
    model = pj.Jitted(pj.translate_torch(module, kwargs=inputs(1, 16)))
    eager, times = torch.inference_mode()(module), {}
    for shape, burst in ((1, 16), 5), ((8, 128), 1):
        tensors = inputs(*shape)
        calls = {
            "ours": functools.partial(model, **pj.convert(tensors, "jax")),
            "torch": functools.partial(eager, **tensors),
        }
        np.testing.assert_allclose(calls["ours"]()[0], calls["torch"]()[0], atol=2e-4)
        times["{} x {}".format(*shape)] = interleaved(calls, 20, burst)
    rows = [(shape, *map(duration, x.values())) for shape, x in times.items()]
    table(f"{BERT}, warm", ("tokens", "translated", "eager torch"), rows)
    for shape, x in times.items():
        at_most(f"Share of torch's time at {shape}", x["ours"] / x["torch"], 1.1)

    arrays, steer = pj.convert(inputs(1, 16), "jax"), pj.Steer(jnp.ones(768))
    for what, block, limit in ("an edit", 3, 1), ("moving it", 11, 0):
        edited = pj.after(pj.at_modules(model, f"encoder.layer.{block}.output"), steer)
        with pj.watch() as log:
            edited(**arrays)
        at_most(f"Compiles after {what}", log.compiles, limit)


def patching() -> None:
    import torch

    module, (clean, other) = (
        load("AutoModelForMaskedLM"),
        (inputs(4, 15, x) for x in (0, 1)),
    )
    start = time.perf_counter()
    model = pj.Jitted(pj.translate_torch(module, kwargs=clean))
    translation, found = time.perf_counter() - start, {}

    def measure(output: Any) -> Any:
        return (output.logits[:, 7, 2000] - output.logits[:, 7, 3000]).mean()

    def ours() -> None:
        blocks = pj.at_modules(model, "bert.encoder.layer.*")
        given = pj.convert(clean, "jax")
        table = pj.sweep(
            blocks,
            lambda block, where, value: pj.after(
                pz.select(block), pj.Patch(value, where)
            ),
            per_site=pj.record(blocks, kwargs=given, result=False).values,
            values=np.eye(15, dtype=bool)[..., None],
            measure=measure,
            kwargs=pj.convert(other, "jax"),
        )
        found["ours"] = np.asarray(table.unwrap("site", "value"))

    def patch(value: Any, position: int, block: Any, args: Any, result: Any) -> None:
        result[:, position] = value[:, position]

    @torch.inference_mode()
    def theirs() -> None:
        values = module.bert(**clean, output_hidden_states=True).hidden_states[1:]
        found["theirs"] = np.zeros((12, 15))
        for index, position in np.ndindex(12, 15):
            hook = functools.partial(patch, values[index], position)
            with module.bert.encoder.layer[index].register_forward_hook(hook):
                found["theirs"][index, position] = measure(module(**other))

    pj.clear_cache()
    times = {"pj.sweep": seconds(ours), "torch hooks": seconds(theirs)}
    np.testing.assert_allclose(found["ours"], found["theirs"], atol=2e-3)
    rows = [(how, duration(x)) for how, x in times.items()]
    rows.append(("the translation before it", duration(translation)))
    table(f"{BERT}, patching by block and position", ("", "with compiling"), rows)
    at_least("Times faster than hooks", times["torch hooks"] / times["pj.sweep"], 2)
