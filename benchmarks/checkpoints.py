"""The time to load deep checkpoints and torch models, and the memory to save."""

import functools
import pathlib
import tempfile
import unittest.mock

import penzai_jit as pj

from . import models
from .harness import (
    Call,
    Figures,
    at_most,
    duration_table,
    in_fresh_process,
    interleaved,
    medians,
    seconds,
)
from .memory import time_and_peak


def _load_repeatedly(folder: pathlib.Path, count: int) -> list[object]:
    return [pj.lm.load(folder) for _ in range(count)]


def depth() -> None:
    """Each sample loads 480 blocks, so that both sizes pay for garbage collection."""
    import transformers

    with tempfile.TemporaryDirectory() as root:
        loads: dict[str, Call] = {}
        for blocks in (48, 480):
            config = transformers.LlamaConfig(
                num_hidden_layers=blocks,
                num_attention_heads=4,
                hidden_size=32,
                intermediate_size=64,
                vocab_size=64,
            )
            folder = pathlib.Path(root, str(blocks))
            transformers.LlamaForCausalLM(config).save_pretrained(folder)
            loads[f"{blocks} blocks"] = functools.partial(
                _load_repeatedly, folder, count=480 // blocks
            )
        times = interleaved(loads, rounds=5, burst=1)
    times["48 blocks"] /= 10
    duration_table("A tiny Llama", "loading", times)
    growth = times["480 blocks"] / times["48 blocks"]
    at_most("Growth with ten times the blocks", growth, ceiling=12)


def first_load(*, is_checked: bool) -> float:
    import transformers

    module = transformers.AutoModelForCausalLM.from_pretrained(models.REAL)
    load = functools.partial(pj.lm.load, module)
    if is_checked:
        return seconds(load)
    with unittest.mock.patch("penzai_jit.lm._loading.load.check_module"):
        return seconds(load)


def module_check() -> None:
    """Each sample is a process's first load, so it pays for the check's compiles."""
    runs = [
        {
            "without the check": in_fresh_process(first_load, is_checked=False),
            "with it": in_fresh_process(first_load, is_checked=True),
        }
        for _ in range(3)
    ]
    times = medians(runs)
    duration_table("Loading SmolLM2 from a torch model", "time", times)
    added = times["with it"] - times["without the check"]
    at_most("Seconds that the check adds", added, ceiling=4, goal=2)


def one_save(name: str) -> Figures:
    """The seconds to save, and the peak with the weights, over the weights' size."""
    import transformers.models.auto.modeling_auto  # noqa: F401

    model = pj.lm.load(name)
    size = models.weights_in_mib(model)
    with tempfile.TemporaryDirectory() as folder:
        figures = time_and_peak(functools.partial(pj.lm.save, model, folder))
    return {"time": figures["time"], "peak": 1 + figures["peak"] / size}


def saving() -> None:
    names = (models.REAL, models.GPT2)
    runs = {name: in_fresh_process(one_save, name) for name in names}
    duration_table("Saving", "time", {name: run["time"] for name, run in runs.items()})
    for name, run in runs.items():
        at_most(f"Peak memory over the weights, {name}", run["peak"], ceiling=1.3)
