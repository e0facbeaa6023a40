"""The time to load deep checkpoints and torch models, and the memory to save."""

import functools
import pathlib
import tempfile
import unittest.mock

from penzai import pz

import penzai_jit as pj

from . import models
from .activations import GPT2
from .harness import (
    Figures,
    at_most,
    duration,
    in_fresh_process,
    interleaved,
    medians,
    seconds,
    table,
)
from .memory import peak_added

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _loads(folder: pathlib.Path, count: int) -> list[object]:
    return [pj.lm.load(folder) for _ in range(count)]


def depth() -> None:
    """Each sample loads 480 blocks, so that both sizes pay for garbage collection."""
    import transformers

    with tempfile.TemporaryDirectory() as root:
        loads = {}
        for blocks in 48, 480:
            sizes = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 64}
            config = transformers.LlamaConfig(
                num_hidden_layers=blocks, num_attention_heads=4, **sizes
            )
            folder = pathlib.Path(root, str(blocks))
            transformers.LlamaForCausalLM(config).save_pretrained(folder)
            loads[f"{blocks} blocks"] = functools.partial(_loads, folder, 480 // blocks)
        times = interleaved(loads, 5, 1)
    times["48 blocks"] /= 10
    rows = [(how, duration(x)) for how, x in times.items()]
    table("A tiny Llama", ("", "loading"), rows)
    growth = times["480 blocks"] / times["48 blocks"]
    at_most("Growth with ten times the blocks", growth, 12)


def first_load(is_checked: bool) -> Figures:
    import transformers

    module = transformers.AutoModelForCausalLM.from_pretrained(CHAT)
    load = functools.partial(pj.lm.load, module)
    if is_checked:
        return {"time": seconds(load)}
    with unittest.mock.patch("penzai_jit.lm._loading.load.check_module"):
        return {"time": seconds(load)}


def module_check() -> None:
    """Each sample is a process's first load, so it pays for the check's compiles."""
    runs: dict[bool, list[Figures]] = {True: [], False: []}
    for _ in range(3):
        for is_checked, samples in runs.items():
            samples.append(in_fresh_process(first_load, is_checked))
    checked = medians(runs[True])["time"]
    unchecked = medians(runs[False])["time"]
    rows = [("without the check", duration(unchecked)), ("with it", duration(checked))]
    table("Loading SmolLM2 from a torch model", ("", "time"), rows)
    at_most("Seconds that the check adds", checked - unchecked, 2)


def one_save(name: str) -> Figures:
    import transformers.models.auto.modeling_auto  # noqa: F401

    model, figures = pj.lm.load(name), {}
    size = sum(x.value.data_array.nbytes for x in pz.unbind_params(model)[1]) / 2**20
    with tempfile.TemporaryDirectory() as folder:
        save = functools.partial(pj.lm.save, model, folder)
        added = peak_added(lambda: figures.update(time=seconds(save)))
    return figures | {"peak": 1 + added / size}


def saving() -> None:
    runs = {name: in_fresh_process(one_save, name) for name in (models.REAL, GPT2)}
    table("Saving", ("", "time"), [(k, duration(x["time"])) for k, x in runs.items()])
    for name, x in runs.items():
        at_most(f"Peak memory over the weights, {name}", x["peak"], 1.3)
