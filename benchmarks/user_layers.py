"""What an edit costs in generation and in a padded batch: ours, and a user's own."""

import functools
import statistics
from collections.abc import Mapping

import numpy as np
from penzai import pz

import penzai_jit as pj

from . import models
from .harness import Call, Figures, at_most, duration, seconds, table
from .models import REAL_VOCABULARY, NamedArray

_NONE = "no edit"
_OURS = "pj.Project"
_USERS = "a user's projection"
_NEW_TOKENS = 64


@pz.pytree_dataclass
class Projection(pz.nn.Layer):
    """A user's layer that treats each position alone."""

    unit: NamedArray

    def __call__(self, x, /, **side_inputs):
        return x - self.unit * (x * self.unit).untag("embedding").sum()


@pz.pytree_dataclass
class Centre(pz.nn.Layer):
    """A user's layer that mixes positions."""

    def __call__(self, x, /, **side_inputs):
        return x - x.untag("seq").mean() / 2


def _edited_models(other_layers: Mapping[str, pz.nn.Layer]) -> dict[str, pj.Jitted]:
    """The real model plain, and with each projection or other layer after block 10."""
    model = pj.Jitted(pj.lm.load(models.REAL))
    vector = np.random.default_rng(0).normal(size=model.metadata.embedding_dim)
    unit = pz.nx.wrap(np.float32(vector / np.linalg.norm(vector)), "embedding")
    layers = {_OURS: pj.Project(unit), _USERS: Projection(unit), **other_layers}
    site = pj.lm.at(model, "resid_post", block=10)
    edited = {edit: site.insert_after(layer) for edit, layer in layers.items()}
    return {_NONE: model} | edited


def _means(calls: Mapping[str, Call], *, rounds: int) -> Figures:
    """Mean seconds per call, with no call untimed. The calls take turns."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            samples[name].append(seconds(call))
    return {name: statistics.mean(values) for name, values in samples.items()}


def generation() -> None:
    edited = _edited_models({})
    random = np.random.default_rng(0)

    def generate(model: pj.Jitted, count: int) -> NamedArray:
        prompt = pz.nx.wrap(random.integers(0, REAL_VOCABULARY, 12, np.int32), "seq")
        return pj.lm.generate(model, prompt, max_new_tokens=count)

    def times_per_token(count: int, *, rounds: int) -> Figures:
        calls = {
            edit: functools.partial(generate, model, count)
            for edit, model in edited.items()
        }
        totals = _means(calls, rounds=rounds)
        return {edit: total / count for edit, total in totals.items()}

    times_per_token(2, rounds=1)  # The compiles.
    first = times_per_token(_NEW_TOKENS, rounds=1)
    later = times_per_token(_NEW_TOKENS, rounds=6)
    rows = [(edit, duration(first[edit]), duration(later[edit])) for edit in edited]
    header = ("", "at new lengths", "at lengths met before")
    title = f"{models.REAL}, one of {_NEW_TOKENS} tokens after a new prompt"
    table(title, header, rows)
    what = "A user's layer, of the time without it"
    first_ratio = first[_USERS] / first[_NONE]
    at_most(f"{what}, at new lengths", first_ratio, ceiling=3, goal=1.15)
    later_ratio = later[_USERS] / later[_NONE]
    at_most(f"{what}, at lengths met before", later_ratio, ceiling=1.15)


def padded_batches() -> None:
    hook = pj.FromNumpy(lambda x: None)
    edited = _edited_models({"a user's mean": Centre(), "a NumPy hook": hook})
    random = np.random.default_rng(0)

    def call(model: pj.Jitted, width: int) -> NamedArray:
        ids = random.integers(0, REAL_VOCABULARY, (4, width), np.int32)
        lengths = random.integers(1, width + 1, 4, np.int32)
        batch = pj.lm.Padded(
            pz.nx.wrap(ids, "batch", "seq"), pz.nx.wrap(lengths, "batch")
        )
        return model(batch)

    columns = []
    for width in (16, 128):
        calls = {
            edit: functools.partial(call, model, width)
            for edit, model in edited.items()
        }
        columns.append(_means(calls, rounds=1))
        columns.append(_means(calls, rounds=6))
    rows = [(edit, *(duration(times[edit]) for times in columns)) for edit in edited]
    header = ("", "first, 16 wide", "later", "first, 128 wide", "later")
    table(f"{models.REAL}, 4 rows of random lengths", header, rows)
