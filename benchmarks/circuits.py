"""Named sites, edge attribution and path patching on GPT-2, beside TransformerLens."""

import tempfile

import jax
import numpy as np
from penzai import pz

import penzai_jit as pj

from . import lens
from .activations import Task, beside_lens, logit_difference, memory_table
from .harness import at_most, heading
from .lens import LENS
from .memory import peak_added
from .models import GPT2, NamedArray

PROMPTS = 8
# The order in which the peer's arrays have these axes. A site's other axis comes last.
_LEADING_AXES = ("block", "batch", "seq", "heads", "kv_heads")


class CircuitTask(Task):
    """A task with the work of this module."""

    def cache(self) -> dict[str, NamedArray]:
        return dict(pj.lm.activations(self.model, self.clean, ["resid_pre", "pattern"]))

    def edge_attribution(self) -> jax.Array:
        scores = pj.lm.edge_attribution(
            self.model, self.clean, self.corrupt, measure=logit_difference
        )
        return scores.unwrap("source", "destination")

    def path_patching(self) -> jax.Array:
        edges = pj.lm.edges(self.model)
        heads = [name for name in edges.sources if ".h" in name]
        differences = pj.sweep(
            pz.select(self.model),
            lambda model, mask: pj.lm.patch_edges(model, self.corrupt, mask),
            values=[edges.between(head, "logits") for head in heads],
            args=(self.clean,),
            measure=logit_difference,
        )
        return differences.unwrap("site", "value")[0]


def cache() -> None:
    task = CircuitTask(PROMPTS)
    beside_lens(task, "cache", rounds=15, is_warm=True, ceiling=1 / 0.9)


def attribution() -> None:
    task = CircuitTask(PROMPTS)
    beside_lens(task, "edge_attribution", rounds=5, is_warm=True, ceiling=1.5)


def path_patching() -> None:
    task = CircuitTask(PROMPTS)
    beside_lens(task, "path_patching", rounds=1, is_warm=False, ceiling=4)


def _relative_error(value: NamedArray, theirs: np.ndarray) -> float:
    """The largest difference, over the peer's largest entry. Masks must be equal."""
    leading = [axis for axis in _LEADING_AXES if axis in value.named_shape]
    others = [axis for axis in value.named_shape if axis not in _LEADING_AXES]
    ours = np.asarray(value.unwrap(*leading, *others))
    is_masked = ours < -1e30
    assert np.array_equal(is_masked, theirs < -1e30)
    difference = ours[~is_masked] - theirs[~is_masked]
    return np.abs(difference).max() / np.abs(theirs[~is_masked]).max()


def agreement() -> None:
    """Compares every site of every block with the peer's."""
    task = CircuitTask(2)
    with lens.started(GPT2) as peer, tempfile.NamedTemporaryFile(suffix=".npz") as file:
        if not peer:
            return
        peer("save_sites", task.ids[0].tolist(), file.name)
        theirs = dict(np.load(file.name))
    ours = pj.lm.activations(task.model, task.clean, sites=list(theirs))
    errors = [_relative_error(value, theirs[site]) for site, value in ours.items()]
    heading(f"{GPT2}, {len(errors)} sites beside those of {LENS}")
    at_most("Largest relative difference", max(errors), ceiling=1e-4)


def peak(work: str, prompts: int) -> float:
    return peak_added(getattr(CircuitTask(prompts), work))


def memory() -> None:
    memory_table(peak, ("cache", "edge_attribution", "path_patching"), prompts=PROMPTS)
