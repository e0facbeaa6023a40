"""Named sites, edge attribution and path patching on GPT-2, beside TransformerLens."""

import functools
import tempfile
from typing import Any

import numpy as np
from penzai import pz

import penzai_jit as pj

from . import lens
from .activations import GPT2, LENS, Task, beside_lens, logit_difference, memory_table
from .harness import (
    Figures,
    at_most,
)
from .memory import peak_added

PROMPTS = 8


class CircuitTask(Task):
    def cache(self) -> Any:
        return dict(pj.lm.activations(self.model, self.clean, ["resid_pre", "pattern"]))

    def edge_attribution(self) -> Any:
        given = self.model, self.clean, self.corrupt, logit_difference
        return pj.lm.edge_attribution(*given).unwrap("source", "destination")

    def path_patching(self) -> Any:
        edges = pj.lm.edges(self.model)
        heads = [name for name in edges.sources if ".h" in name]
        found = pj.sweep(
            pz.select(self.model),
            lambda model, mask: pj.lm.patch_edges(model, self.corrupt, mask),
            values=[edges.between(head, "logits") for head in heads],
            args=(self.clean,),
            measure=logit_difference,
        )
        return found.unwrap("site", "value")[0]


def _beside_lens(work: str, rounds: int, is_warm: bool, target: float) -> None:
    beside_lens(CircuitTask(PROMPTS), work, rounds, is_warm, target)


cache = functools.partial(_beside_lens, "cache", 15, True, 1 / 0.9)
attribution = functools.partial(_beside_lens, "edge_attribution", 5, True, 1.5)
path_patching = functools.partial(_beside_lens, "path_patching", 1, False, 4)


def agreement() -> None:
    """Every site of every block, as a share of that site's largest entry."""
    task = CircuitTask(2)
    with lens.started(GPT2) as peer, tempfile.NamedTemporaryFile(suffix=".npz") as file:
        if not peer:
            return
        peer("save_sites", task.ids[0].tolist(), file.name)
        theirs = dict(np.load(file.name))
    found, errors = pj.lm.activations(task.model, task.clean, theirs), []
    order = "block", "batch", "seq", "heads", "kv_heads"
    for name, value in found.items():
        first = [axis for axis in order if axis in value.named_shape]
        ours = np.asarray(value.unwrap(*first, *value.named_shape.keys() - order))
        is_masked = ours < -1e30
        assert np.array_equal(is_masked, theirs[name] < -1e30)
        ours, other = ours[~is_masked], theirs[name][~is_masked]
        errors.append(np.abs(ours - other).max() / np.abs(other).max())
    print(f"\n### {GPT2}, {len(errors)} sites beside those of {LENS}\n")
    at_most("Largest relative difference", max(errors), 1e-4)


def peak(work: str, prompts: int) -> Figures:
    return {"peak": peak_added(getattr(CircuitTask(prompts), work))}


def memory() -> None:
    memory_table(peak, ("cache", "edge_attribution", "path_patching"), PROMPTS)
