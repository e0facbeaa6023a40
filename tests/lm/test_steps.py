"""`generate_steps` gives the tokens of `generate` and the values of plain calls."""

import warnings

import jax
import numpy as np
import pytest
from penzai import pz
from penzai.toolshed.save_intermediates import SaveIntermediate

import penzai_jit as pj

from ..helpers import Apply, compiles, transformer
from .edits import batch_of, named

MODEL = pj.Jitted(transformer(2, query_head_multiplier=2))
ROWS = [[3, 17, 5, 31], [9]]
SITES = ["resid_post", "pattern", "k", "logits"]


def centred(x, *_):
    return x - x.untag("seq").mean()


def close(a, b):
    np.testing.assert_allclose(a.order_like(b).data_array, b.data_array, atol=1e-4)


@pytest.mark.costly
@pytest.mark.parametrize("edit", [pj.Steer(0.5, positions=[2, 4]), Apply(centred)])
@pytest.mark.slow
def test_values_are_those_of_each_row_alone(edit):
    model = pj.lm.at(MODEL, "resid_pre", 1).insert_after(edit)
    rows = ROWS
    options = {"max_new_tokens": 3, "temperature": 1.0, "key": jax.random.key(0)}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*so a cache would give other tokens")
        steps = [*pj.lm.generate_steps(model, batch_of(rows), sites=SITES, **options)]
        whole = pj.lm.generate(model, batch_of(rows), **options)
    close(pz.nx.concatenate([x.tokens for x in steps], "seq"), whole)
    for step in steps:
        close(step.logits, step.activations["logits"])
        for index, row in enumerate(rows):
            alone = pj.lm.activations(pj.Bucketed(model), named(row), SITES)
            for name, expected in alone.items():
                found = step.activations[name][{"batch": index, "seq": 0}]
                if name == "pattern":
                    assert found.named_shape["kv_seq"] == len(rows[0])
                    found = found[{"kv_seq": pz.slice[: len(row)]}]
                close(found, expected[{"seq": -1}])
        new = step.tokens.unwrap("batch", "seq").tolist()
        rows = [row + own for row, own in zip(rows, new, strict=True)]


def test_steps_are_lazy_independent_and_compile_once():
    def steps(ids):
        given = {"max_new_tokens": 50, "sites": "pattern", "block": -1}
        return pj.lm.generate_steps(MODEL, named(ids), **given)

    with pj.watch() as log:
        first = steps(ROWS[0])
        second = steps([7, 8])
    assert log.calls == 0
    kept = next(first)
    with compiles() as seen, pj.watch() as log:
        found = [(next(first), next(second))[0] for _ in range(3)]
    assert (seen.count, log.calls) == (0, 7)
    first.close()
    whole = pj.lm.generate(MODEL, named(ROWS[0]), max_new_tokens=4)
    close(pz.nx.concatenate([x.tokens for x in [kept, *found]], "seq"), whole)
    assert np.isclose(kept.activations["pattern"].data_array.sum(), 4)


@pz.pytree_dataclass
class Shift(pz.nn.Layer):
    by: pz.StateVariable

    def __call__(self, x, **_):
        return x + self.by.value


def test_state_between_steps():
    by = pz.StateVariable(pz.nx.zeros({"vocabulary": 32}), label="by")
    saved = pz.StateVariable(None, label="saved")
    edit = pz.nn.Sequential([Shift(by), SaveIntermediate(saved)])
    model = pj.lm.at(MODEL, "logits").insert_after(edit)
    held = []
    for step in pj.lm.generate_steps(model, named(ROWS[0]), max_new_tokens=3):
        held.append((saved.value, step))
        by.value = 1e3 * (pz.nx.arange("vocabulary", 32) == len(held))
    assert [x.tokens.data_array.item() for _, x in held[1:]] == [1, 2]
    for value, step in held:
        close(value, step.logits)
    assert saved.value.named_shape["seq"] == 6


def test_stopping_and_bad_arguments():
    (first,) = pj.lm.generate_steps(MODEL, named([3]), max_new_tokens=1)
    steps = pj.lm.generate_steps(MODEL, named([3]), max_new_tokens=9, stop=first.tokens)
    assert [x.activations for x in steps] == [{}]
    for options in {"sites": "nowhere"}, {"top_k": 3}, {"sites": "z", "block": 2}:
        with pytest.raises(ValueError, match=r"nowhere|top_k|no block 2"):
            pj.lm.generate_steps(MODEL, named([3]), max_new_tokens=1, **options)
