"""bert-base-uncased after `translate_torch`, beside torch."""

from __future__ import annotations

import functools
import os
import tempfile
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, ParamSpec, TypeVar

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
    duration_table,
    heading,
    in_fresh_process,
    interleaved,
    medians,
    seconds,
    table,
)
from .memory import peak_added

if TYPE_CHECKING:
    import torch
    import transformers

Params = ParamSpec("Params")
Result = TypeVar("Result")

BERT = "google-bert/bert-base-uncased"
_TRANSLATED = "translate_torch and Jitted"
_COMPILED = "torch.compile"
_CHECK = "comparing with the module"
_REST = "the rest"
_BLOCKS = 12
_PATCHED_LENGTH = 15


def load(class_name: str = "AutoModel") -> transformers.PreTrainedModel:
    import transformers

    transformers.logging.set_verbosity_error()
    return getattr(transformers, class_name).from_pretrained(BERT).eval()


def inputs(
    *, batch: int = 1, length: int = 16, seed: int = 0
) -> dict[str, torch.Tensor]:
    ids = np.random.default_rng(seed).integers(1000, 9000, (batch, length))
    return pj.convert({"input_ids": ids, "attention_mask": np.ones_like(ids)}, "torch")


def first_answer(way: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
        import torch

        module = load()
        example = inputs()
        with torch.no_grad():
            module(**example)  # It reads the mapped weights into memory.

        def ours() -> object:
            model = pj.Jitted(pj.translate_torch(module, kwargs=example))
            return model(**pj.convert(example, "jax"))

        def theirs() -> object:
            with torch.no_grad():
                return torch.compile(module)(**example)

        return seconds(ours if way == _TRANSLATED else theirs)


def first_answers() -> None:
    runs = [
        {way: in_fresh_process(first_answer, way) for way in (_TRANSLATED, _COMPILED)}
        for _ in range(3)
    ]
    times = medians(runs)
    duration_table(f"{BERT}, first answer", "with compiling", times)
    share = times[_TRANSLATED] / times[_COMPILED]
    at_most("Share of torch.compile's time", share, ceiling=0.6)


def peak_over_weights() -> float:
    import torch

    module = load()
    example = inputs()
    for parameter in module.parameters():
        parameter.sum()  # It reads the mapped weights into memory.
    size = sum(parameter.nbytes for parameter in module.parameters()) / 2**20
    pj.translate_torch(torch.nn.Linear(2, 2), args=(torch.ones(2, 2),))  # The imports.
    return peak_added(lambda: pj.translate_torch(module, kwargs=example)) / size


def memory() -> None:
    heading(f"{BERT}, translating")
    peak = in_fresh_process(peak_over_weights)
    at_most("Peak added, over the weights' size", peak, ceiling=1.2)


def time_of_check() -> Figures:
    """The seconds that a translation spends on comparing, and on the rest."""
    from penzai_jit._translate.export import assembly

    module = load()
    example = inputs()
    module(**example)  # It reads the mapped weights into memory.
    check_times = []

    def timed(function: Callable[Params, Result]) -> Callable[Params, Result]:
        def call(*args: Params.args, **kwargs: Params.kwargs) -> Result:
            start = time.perf_counter()
            result = function(*args, **kwargs)
            check_times.append(time.perf_counter() - start)
            return result

        return call

    assembly.run_in_torch = timed(assembly.run_in_torch)
    assembly.compare = timed(assembly.compare)
    total = seconds(lambda: pj.translate_torch(module, kwargs=example))
    return {_CHECK: sum(check_times), _REST: total - sum(check_times)}


def check() -> None:
    times = medians([in_fresh_process(time_of_check) for _ in range(3)])
    duration_table(f"{BERT}, translating", "time", times)
    at_most("Share that the check adds", times[_CHECK] / times[_REST], ceiling=0.15)


def _check_compiles_of_edits(model: pj.Jitted) -> None:
    arrays = pj.convert(inputs(), "jax")
    steer = pj.Steer(jnp.ones(768))

    def compiles_with_edit_at(block: int) -> int:
        edited = pj.after(pj.at_modules(model, f"encoder.layer.{block}.output"), steer)
        with pj.watch() as log:
            edited(**arrays)
        return log.compiles

    at_most("Compiles after an edit", compiles_with_edit_at(3), ceiling=1)
    at_most("Compiles after moving it", compiles_with_edit_at(11), ceiling=0)


def warm() -> None:
    import torch

    module = load()
    model = pj.Jitted(pj.translate_torch(module, kwargs=inputs()))
    eager = torch.inference_mode()(module)

    def times_on(tensors: dict[str, torch.Tensor], *, burst: int) -> Figures:
        ours = functools.partial(model, **pj.convert(tensors, "jax"))
        theirs = functools.partial(eager, **tensors)
        np.testing.assert_allclose(ours()[0], theirs()[0], atol=2e-4)
        return interleaved({"ours": ours, "torch": theirs}, rounds=20, burst=burst)

    runs = {
        "1 x 16": times_on(inputs(batch=1, length=16), burst=5),
        "8 x 128": times_on(inputs(batch=8, length=128), burst=1),
    }
    rows = [(shape, *map(duration, times.values())) for shape, times in runs.items()]
    table(f"{BERT}, warm", ("tokens", "translated", "eager torch"), rows)
    shares = {shape: times["ours"] / times["torch"] for shape, times in runs.items()}
    what = "Share of torch's time"
    at_most(f"{what} at 1 x 16", shares["1 x 16"], ceiling=1.1)
    at_most(f"{what} at 8 x 128", shares["8 x 128"], ceiling=1.4, goal=1.1)
    _check_compiles_of_edits(model)


def _logit_difference(
    output: pj.TorchOutput | transformers.utils.ModelOutput,
) -> jax.Array | torch.Tensor:
    return (output.logits[:, 7, 2000] - output.logits[:, 7, 3000]).mean()


def _patch_with_a_sweep(
    model: pj.Jitted, clean: dict[str, torch.Tensor], corrupt: dict[str, torch.Tensor]
) -> np.ndarray:
    def restore(block: pz.nn.Layer, where: jax.Array, value: jax.Array) -> pz.nn.Layer:
        return pj.after(pz.select(block), pj.Patch(value, where=where))

    blocks = pj.at_modules(model, "bert.encoder.layer.*")
    recording = pj.record(blocks, kwargs=pj.convert(clean, "jax"), result=False)
    differences = pj.sweep(
        blocks,
        restore,
        per_site=recording.values,
        values=np.eye(_PATCHED_LENGTH, dtype=bool)[..., None],
        measure=_logit_difference,
        kwargs=pj.convert(corrupt, "jax"),
    )
    return np.asarray(differences.unwrap("site", "value"))


def _patch_with_hooks(
    module: transformers.PreTrainedModel,
    clean: dict[str, torch.Tensor],
    corrupt: dict[str, torch.Tensor],
) -> np.ndarray:
    import torch

    def one_run(block: torch.nn.Module, value: torch.Tensor, position: int) -> float:
        def restore(_: torch.nn.Module, args: object, result: torch.Tensor) -> None:
            result[:, position] = value[:, position]

        with block.register_forward_hook(restore):
            return float(_logit_difference(module(**corrupt)))

    differences = np.zeros((_BLOCKS, _PATCHED_LENGTH))
    with torch.inference_mode():
        values = module.bert(**clean, output_hidden_states=True).hidden_states[1:]
        for index, position in np.ndindex(differences.shape):
            block = module.bert.encoder.layer[index]
            differences[index, position] = one_run(block, values[index], position)
    return differences


def patching() -> None:
    module = load("AutoModelForMaskedLM")
    clean = inputs(batch=4, length=_PATCHED_LENGTH, seed=0)
    corrupt = inputs(batch=4, length=_PATCHED_LENGTH, seed=1)
    start = time.perf_counter()
    model = pj.Jitted(pj.translate_torch(module, kwargs=clean))
    translation_time = time.perf_counter() - start

    pj.clear_cache()
    start = time.perf_counter()
    ours = _patch_with_a_sweep(model, clean, corrupt)
    our_time = time.perf_counter() - start

    start = time.perf_counter()
    theirs = _patch_with_hooks(module, clean, corrupt)
    their_time = time.perf_counter() - start

    np.testing.assert_allclose(ours, theirs, atol=2e-3)
    times = {
        "pj.sweep": our_time,
        "torch hooks": their_time,
        "the translation before it": translation_time,
    }
    duration_table(f"{BERT}, patching by block and position", "with compiling", times)
    at_least("Times faster than hooks", their_time / our_time, ceiling=2)
