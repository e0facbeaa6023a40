"""Subspaces and several positions in a language model, and training an edit."""

import jax
import numpy as np
import optax
import pytest
from penzai import pz

import penzai_jit as pj
from penzai_jit.lm._model import tokens

from ..helpers import compiles
from .edits import after_block, alone, assert_rows, batch_of, named, padded, stream
from .test_positions import MODEL, ROWS

CHOSEN = [[0, 4, 5], [1, 3, 3]]  # The last of each is for a generated token.
POSITIONS = pz.nx.wrap(np.array(CHOSEN), "batch", "chosen")
BASIS = stream(MODEL, basis=3)


def interchange(positions):
    return pj.Patch(stream(MODEL, seq=6), positions=positions, basis=BASIS + 1)


@pytest.mark.costly
@pytest.mark.parametrize("wrap", [pj.OnNumpy, pj.Jitted, pj.Bucketed, lambda x: x])
def test_several_positions_for_each_row(wrap):
    model = wrap(after_block(MODEL, interchange(POSITIONS)))
    each = [after_block(MODEL, interchange(own)) for own in CHOSEN]
    expected = list(map(alone, each, ROWS))
    assert not np.allclose(expected[1], alone(MODEL, ROWS[1]), atol=0.01)
    ids, mask = padded(ROWS, "left")
    assert_rows(model(ids, attention_mask=mask), mask, expected)
    batch = batch_of(ROWS)
    assert_rows(model(batch), batch.mask, expected)


@pytest.mark.full  # `test_several_positions_for_each_row` stands for it.
def test_several_positions_in_generation():
    model = after_block(MODEL, interchange(POSITIONS))
    new = pj.lm.generate(pj.Jitted(model), batch_of(ROWS), max_new_tokens=3)
    generated = new.unwrap("batch", "seq").tolist()
    for row, chosen, own in zip(ROWS, CHOSEN, generated, strict=True):
        edited = after_block(MODEL, interchange(chosen))
        assert alone(edited, row + own[:-1]).argmax(1)[-3:].tolist() == own


@pz.pytree_dataclass
class Centred(pz.nn.Layer):
    """A user's layer that mixes positions, and so is given one row at a time."""

    edit: pz.nn.Layer

    def __call__(self, x, /, **side_inputs):
        return self.edit(x - x.untag("seq").mean(), **side_inputs)


@pytest.mark.full  # `test_several_positions_for_each_row` stands for it.
def test_several_positions_inside_a_users_layer():
    model = after_block(MODEL, Centred(interchange(POSITIONS)))
    each = [after_block(MODEL, Centred(interchange(own))) for own in CHOSEN]
    batch = batch_of(ROWS)
    assert_rows(model(batch), batch.mask, list(map(alone, each, ROWS)))


@pytest.mark.full  # `test_several_positions_for_each_row` stands for it.
@pytest.mark.parametrize("has_own_bases", [False, True])
def test_a_new_length_compiles_nothing(has_own_bases):
    def edited(length):
        basis = stream(MODEL, seq=length, basis=3) if has_own_bases else BASIS
        return after_block(MODEL, pj.Patch(stream(MODEL, seq=length), basis=basis))

    first = edited(5)
    second = edited(3)
    ids = named(ROWS[1])
    pj.Bucketed(first)(named(ROWS[0]))
    with compiles() as seen:
        logits = pj.Bucketed(second)(ids)
    assert seen.count == 0
    found = logits.unwrap("seq", "vocabulary")
    np.testing.assert_allclose(found, alone(second, ROWS[1]), atol=1e-3)


@pytest.mark.full  # `test_several_positions_for_each_row` stands for it.
def test_a_sweep_over_subspaces_and_positions():
    def edit(site, value):
        basis, positions = value
        return pz.nn.Sequential([site, pj.Project(basis, positions=positions)])

    def measure(logits):
        return logits[{"seq": 2, "vocabulary": 3}].untag("batch").sum()

    site = pj.lm.at(MODEL, "resid_post", block=0)
    batch = batch_of(ROWS)
    values = [(BASIS, POSITIONS), (0 * BASIS + stream(MODEL), POSITIONS // 2)]
    table = pj.sweep(site, edit, values=values, args=(batch,), measure=measure)
    for index, (basis, positions) in enumerate(values):
        edited = site.insert_after(pj.Project(basis, positions=positions))
        found = table[{"site": 0, "value": index}].unwrap()
        np.testing.assert_allclose(found, measure(edited(batch)).unwrap(), atol=1e-3)


@pytest.mark.costly
@pytest.mark.parametrize("edit", [pj.Steer, pj.Project])
def test_training_an_edit_compiles_once_for_each_size(edit):
    site = pj.lm.at(MODEL, "resid_post", block=0)
    optimizer = optax.sgd(0.1)

    def loss(learned, batch):
        return pj.lm.loss(site.insert_after(edit(learned)), batch)

    @pj.Jitted
    def train(learned, state, batch):
        value, grads = jax.value_and_grad(loss)(learned, batch)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(learned, updates), state, value

    learned = stream(MODEL) if edit is pj.Steer else BASIS
    state = optimizer.init(learned)
    counts = []
    losses = []
    for lengths in (5, 3), (16, 2), (4, 0), (20, 9), (17, 31), (5, 3):
        rows = [range(length) for length in lengths]
        batch = tokens.padded(rows, pad_id=0, size=tokens.width_for(rows, "bucket"))
        with compiles() as seen, pj.watch() as log:
            learned, state, value = train(learned, state, batch)
        counts.append((seen.count, log.traces))
        losses.append(value)
    assert [any(count) for count in counts] == [True, False, False, True, False, False]
    assert losses[-1] < losses[0]
