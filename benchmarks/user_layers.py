"""What an edit costs in generation and in a padded batch: ours, and a user's own."""

import functools
import statistics
from typing import Any

import numpy as np
from penzai import pz

import penzai_jit as pj

from . import models
from .harness import at_most, duration, seconds, table

_NONE, _OURS, _USERS = "no edit", "pj.Project", "a user's projection"


@pz.pytree_dataclass
class Projection(pz.nn.Layer):
    """Treats each position alone."""

    unit: pz.nx.NamedArray

    def __call__(self, x, /, **side_inputs):
        return x - self.unit * (x * self.unit).untag("embedding").sum()


@pz.pytree_dataclass
class Centre(pz.nn.Layer):
    """Mixes positions."""

    def __call__(self, x, /, **side_inputs):
        return x - x.untag("seq").mean() / 2


def _edited(**others: Any) -> dict[str, Any]:
    model = pj.Jitted(models.load("real")[0])
    vector = np.random.default_rng(0).normal(size=model.metadata.embedding_dim)
    unit = pz.nx.wrap(np.float32(vector / np.linalg.norm(vector)), "embedding")
    layers = {_OURS: pj.Project(unit), _USERS: Projection(unit), **others}
    site = pj.lm.at(model, "resid_post", block=10)
    return {_NONE: model} | {name: site.insert_after(x) for name, x in layers.items()}


def _means(calls: dict[str, Any], rounds: int) -> dict[str, float]:
    """The calls take turns."""
    samples = [[seconds(call) for call in calls.values()] for _ in range(rounds)]
    return dict(
        zip(calls, map(statistics.mean, zip(*samples, strict=True)), strict=True)
    )


def generation() -> None:
    edited = _edited()
    random = np.random.default_rng(0)

    def generate(model: Any, count: int) -> Any:
        prompt = pz.nx.wrap(random.integers(0, 49152, 12, np.int32), "seq")
        return pj.lm.generate(model, prompt, max_new_tokens=count)

    def calls(count: int) -> dict[str, Any]:
        return {k: functools.partial(generate, x, count) for k, x in edited.items()}

    _means(calls(2), rounds=1)  # The compiles.
    first = _means(calls(64), rounds=1)
    later = _means(calls(64), rounds=6)
    rows = [(x, duration(first[x] / 64), duration(later[x] / 64)) for x in edited]
    header = "", "at new lengths", "at lengths met before"
    table(f"{models.REAL}, one of 64 tokens after a new prompt", header, rows)
    at_most(
        "A user's layer, of the time without it", later[_USERS] / later[_NONE], 1.15
    )


def padded_batches() -> None:
    hook = pj.FromNumpy(lambda x: None)
    edited = _edited(**{"a user's mean": Centre(), "a NumPy hook": hook})
    random = np.random.default_rng(0)

    def call(model: Any, width: int) -> Any:
        ids = pz.nx.wrap(
            random.integers(0, 49152, (4, width), np.int32), "batch", "seq"
        )
        lengths = pz.nx.wrap(random.integers(1, width + 1, 4, np.int32), "batch")
        return model(pj.lm.Padded(ids, lengths))

    columns = []
    for width in 16, 128:
        calls = {k: functools.partial(call, x, width) for k, x in edited.items()}
        columns += _means(calls, rounds=1), _means(calls, rounds=6)
    rows = [(name, *(duration(x[name]) for x in columns)) for name in edited]
    header = "", "first, 16 wide", "later", "first, 128 wide", "later"
    table(f"{models.REAL}, 4 rows of random lengths", header, rows)
