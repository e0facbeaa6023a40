"""`log_probs` and `loss` equal the arithmetic on a plain call's logits."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from penzai import pz
from penzai.toolshed.save_intermediates import SaveIntermediate

import penzai_jit as pj
from penzai_jit.lm._model import output_head

from ..helpers import compiles, transformer
from ..xla.test_sharding import mesh_of
from .checkpoints import IDS, logits_of, reference_of
from .edits import Edit, batch_of, by_position, named, stream

_PLAIN = transformer(2)
MODEL = pj.lm.LanguageModel(_PLAIN.body, _PLAIN.metadata)
ROWS = [[3, 31, 4, 29, 5], [9, 2, 30]]
BATCH = batch_of(ROWS)
INDEX = pz.nx.arange("seq", 5)


@pytest.fixture
def tiled(monkeypatch):
    """Tiles of 11 tokens, so that the last of the vocabulary's three overlaps."""
    monkeypatch.setattr(output_head, "_TILE_LOGITS", 1)
    monkeypatch.setattr(output_head, "_NARROWEST_TILE", 11)


@pytest.fixture(params=["tiled", "whole"])
def either(request):
    if request.param == "tiled":
        request.getfixturevalue("tiled")


def by_hand(model, batch=BATCH):
    logits = model(batch).unwrap("batch", "seq", "vocabulary").astype(np.float32)
    ids = batch.tokens.unwrap("batch", "seq")
    each = jnp.take_along_axis(jax.nn.log_softmax(logits[:, :-1]), ids[:, 1:, None], 2)
    each = jnp.pad(each[..., 0], [(0, 0), (1, 0)])
    return jnp.where(batch.mask.unwrap("batch", "seq"), each, 0)


def matrix(x):
    return pj.to_numpy(x, "batch", "seq")


def close(ours, expected, tolerance=1e-4):
    np.testing.assert_allclose(ours, expected, rtol=tolerance, atol=tolerance)


def noise(**axes):
    axes["vocabulary"] = 32
    data = np.random.default_rng(1).normal(size=[*axes.values()])
    return pz.nx.wrap(data.astype(np.float32), *axes)


def at_logits(layer, model=MODEL):
    return pj.lm.at(model, "logits").insert_after(layer)


@pytest.mark.costly("tiled-Jitted")
@pytest.mark.parametrize("wrap", [pj.unwrap, pj.Jitted, pj.Bucketed, pj.OnNumpy])
def test_each_tokens_log_probability(wrap, either):
    each = pj.lm.log_probs(wrap(_PLAIN), BATCH)
    expected = by_hand(pj.Jitted(MODEL))
    assert (list(each.named_shape), each.dtype) == (["batch", "seq"], np.float32)
    close(matrix(each), expected)
    assert (matrix(each) == 0).tolist() == [[1, 0, 0, 0, 0], [1, 0, 0, 1, 1]]
    close(pj.lm.loss(wrap(MODEL), BATCH), -expected.sum() / 6)


@pytest.mark.full  # `test_each_tokens_log_probability` stands for it.
def test_short_texts_and_other_axes(either):
    model = pj.Bucketed(MODEL)
    assert pj.to_numpy(pj.lm.log_probs(model, named([7]))).tolist() == [0]
    assert not matrix(pj.lm.log_probs(model, batch_of([[], [4]]))).any()
    grid = pz.nx.wrap(np.array([[ROWS[0]] * 3] * 2, np.uint8).T, "seq", "a", "b")
    each = pj.lm.log_probs(model, grid)
    assert list(each.named_shape) == ["seq", "a", "b"]
    close(pj.to_numpy(each, "a", "b", "seq")[2, 1], by_hand(model)[0])


def _with_adapter():
    head = pz.select(MODEL).at(lambda x: x.body.sublayers[-1])
    key = jax.random.key(0)
    down = pz.nn.Linear.from_config("down", key, {"embedding": 16}, {"rank": 2})
    up = pz.nn.Linear.from_config("up", key, {"rank": 2}, {"vocabulary": 32})
    adapter = pz.nn.Sequential([down, up])
    return head.set(pz.nn.BranchAndAddTogether([head.get(), adapter]))


_LOW_IDS = pz.nx.arange("vocabulary", 32) < 12
IN_TILES = {
    "positions": lambda: at_logits(pj.Steer(noise(), positions=[1, 3])),
    "each row's last": lambda: at_logits(pj.Steer(noise(), positions=BATCH.last - 1)),
    "mask along seq": lambda: at_logits(pj.Patch(noise(seq=3), where=0.5)),
    "whole batch": lambda: at_logits(pj.Patch(noise(batch=2, seq=5), where=INDEX > 0)),
    "mask along batch": lambda: at_logits(
        pj.Steer(noise(), where=pz.nx.arange("batch", 2) == 1)
    ),
    "a tile ruled out": lambda: at_logits(pj.Patch(-np.inf, where=_LOW_IDS)),
    "soft cap": lambda: at_logits(pz.nn.TanhSoftCap(0.5)),
    "adapter": _with_adapter,
    "final norm": lambda: pj.lm.at(MODEL, "final_norm").insert_after(Edit(by_position)),
}
ON_ALL_LOGITS = {
    "project": lambda: at_logits(pj.Project(noise(), positions=1)),
    "own layer": lambda: at_logits(Edit(by_position)),
    "softmax": lambda: at_logits(pz.nn.Softmax("vocabulary")),
}


@pytest.mark.costly("Jitted-whole batch")
@pytest.mark.parametrize("name", IN_TILES | ON_ALL_LOGITS)
@pytest.mark.parametrize("wrap", [pj.Jitted, pj.Bucketed])
def test_edits_at_the_head(name, wrap, tiled):
    model = (IN_TILES | ON_ALL_LOGITS)[name]()
    _, head = output_head.split_at_head(model.body, token_count=10, size=32)
    assert (head is not None) == (name in IN_TILES)
    close(matrix(pj.lm.log_probs(wrap(model), BATCH)), by_hand(pj.Jitted(model)))


@pytest.mark.full  # `test_edits_at_the_head` stands for it.
@pytest.mark.parametrize("site", ["final_norm", "logits"])
def test_hooks_and_state_get_what_a_plain_call_gives_them(site, tiled):
    seen = []
    saved = pz.StateVariable(None, label="saved")
    layers = pz.nn.Sequential([pj.Peek(seen.append), SaveIntermediate(saved)])
    model = pj.lm.at(pj.Jitted(MODEL), site).insert_after(layers)
    pj.lm.log_probs(model, BATCH)
    ours = saved.value
    model(BATCH)
    assert [x.named_shape["seq"] for x in seen] == [5, 3, 5, 3]
    axes = saved.value.named_shape
    close(pj.to_numpy(ours, *axes), pj.to_numpy(saved.value, *axes))


@pytest.mark.costly
@pytest.mark.parametrize("wrap", [pj.Jitted, pj.Bucketed, pj.OnNumpy])
def test_gradients(wrap, tiled):
    ruled_out = at_logits(pj.Patch(-np.inf, where=_LOW_IDS, positions=0))
    model = pz.freeze_params(at_logits(pj.Steer(noise()), ruled_out))
    weights = pz.select(model).at_instances_of(jax.Array)
    weights = weights.where(lambda x: x.dtype == np.float32 and 32 in x.shape)

    def slopes(total):
        return jax.grad(lambda x: total(weights.set_sequence(x)))(
            weights.get_sequence()
        )

    ours = slopes(lambda x: pj.lm.log_probs(wrap(x), BATCH).data_array.sum())
    for a, b in zip(ours, slopes(lambda x: by_hand(pj.Jitted(x)).sum()), strict=True):
        assert np.isfinite(a).all()
        close(a, b, 1e-3)


@pytest.mark.full  # `test_gradients` runs the same code.
def test_neither_pass_holds_all_the_logits():
    model = pz.freeze_params(transformer(1, vocab_size=1 << 15))
    tokens = pz.nx.wrap(np.ones((128, 16), np.int32), "batch", "seq")
    for function in pj.lm.log_probs, jax.grad(pj.lm.loss):
        memory = jax.jit(function).lower(model, tokens).compile().memory_analysis()
        assert memory.temp_size_in_bytes < (128 * 16 * 4 << 15) * 0.6


@pytest.mark.full  # test_first_answers.py has the same without tiles.
@pytest.mark.parametrize("is_step", [False, True])
def test_a_new_length_compiles_nothing(is_step, either):
    def gradient(model, tokens, where):
        def loss(vector):
            steered = pj.lm.at(model, "final_norm").insert_after(pj.Steer(vector))
            return pj.lm.loss(steered, tokens, where)

        return jax.grad(loss)(vector), pj.lm.log_probs(model, tokens)

    def arguments(length):
        where = pz.nx.wrap(np.arange(length) > 2, "seq")
        return named(range(length)), where

    vector = stream(MODEL)
    model = MODEL if is_step else pj.Bucketed(MODEL)
    step = pj.Bucketed(gradient) if is_step else gradient
    step(model, *arguments(7))
    later = arguments(11)
    with compiles() as seen:
        ours = step(model, *later)
    assert seen.count == 0
    for a, b in zip(ours, gradient(pj.Jitted(MODEL), *later), strict=True):
        close(pj.to_numpy(a), pj.to_numpy(b))


@pytest.mark.costly("whole")
def test_bad_ids(either):
    model = pj.Jitted(MODEL)
    with pytest.raises(ValueError, match="has the token 32"):
        pj.lm.log_probs(model, named([1, 32]))
    batch = batch_of([[3, 1, 4, 1, 32], [9, 2, 6]])
    batch = pj.lm.Padded(batch.tokens - ~batch.mask, batch.lengths)  # Padding of -1.
    each = matrix(pj.Jitted(pj.lm.log_probs)(model, batch))
    assert np.argwhere(np.isnan(each)).tolist() == [[0, 4]]


@pytest.mark.costly
@pytest.mark.parametrize(
    "where",
    [
        BATCH.last <= INDEX,
        INDEX >= 2,
        pz.nx.arange("batch", 2),
        pz.nx.wrap(np.linspace(0, 2, 10).reshape(5, 2), "seq", "batch"),
    ],
)
def test_where_chooses_the_predicted_tokens(where):
    each = by_hand(pj.Jitted(MODEL))
    weights = matrix(where.broadcast_like(BATCH.tokens)) * (each != 0)
    expected = -(each * weights).sum() / weights.sum()
    close(pj.lm.loss(pj.Jitted(MODEL), BATCH, where=where), expected)
    close(pj.lm.loss(pj.Bucketed(MODEL), BATCH, where=where), expected)


@pytest.mark.full  # `test_where_chooses_the_predicted_tokens` stands for it.
def test_traced_masks_and_tokens_that_are_ruled_out():
    model = at_logits(pj.Patch(-np.inf, where=_LOW_IDS), pj.Jitted(MODEL))
    assert pj.lm.loss(model, BATCH) == np.inf
    assert np.isfinite(pj.lm.loss(model, BATCH, where=BATCH.tokens >= 12))

    def loss(weights):
        return pj.lm.loss(pj.Jitted(MODEL), BATCH, where=pz.nx.wrap(weights, "batch"))

    assert np.isnan(jax.jit(loss)(np.zeros(2, bool)))
    assert np.isnan(jax.jit(loss)(np.float32([1, -1])))
    first, second = (loss(row) for row in np.eye(2))
    close(jax.grad(loss)(np.float32([1, 0])), [0, (second - first) / 2])


@pytest.mark.parametrize(
    ("where", "message"),
    [
        (np.ones(5, bool), "only named axes"),
        (pz.nx.wrap(np.ones(4, bool), "seq"), "one entry for each token"),
        (pz.nx.wrap(np.ones(2, bool), "rows"), "one entry for each token"),
        (INDEX, "has the entry 2"),
        (INDEX - 0.5, "has the entry -0.5"),
        (INDEX * np.nan, "has the entry nan"),
        (INDEX == 0, "no predicted token"),
        (~BATCH.mask, "no predicted token"),
    ],
)
def test_a_bad_mask(where, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pj.lm.loss(MODEL, BATCH, where=where)


@pytest.mark.torch
@pytest.mark.full  # test_sites_of_families.py compares each family's loss.
@pytest.mark.parametrize("kind", [None, "Auto", "Explicit", "bfloat16"])
@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_against_transformers(family, kind, tiled):
    reference = reference_of(family, num_hidden_layers=2)
    mesh = mesh_of(kind) if kind in ("Auto", "Explicit") else None
    dtype = kind if kind == "bfloat16" else "float32"
    model = pj.Jitted(pj.lm.load(reference, mesh=mesh, dtype=dtype))
    each = pj.lm.log_probs(model, named(IDS))
    expected = jax.nn.log_softmax(logits_of(reference))[np.arange(8), np.array(IDS[1:])]
    assert each.dtype == np.float32
    close(pj.to_numpy(each), [0, *expected], 0.05 if kind == "bfloat16" else 1e-3)
    unbound, weights = pz.unbind_params(model, freeze=True)
    gradient = jax.grad(lambda x: pj.lm.loss(pz.bind_variables(unbound, x), named(IDS)))
    with jax.set_mesh(mesh) if kind == "Explicit" else contextlib.nullcontext():
        slopes = gradient(weights)
    assert all(np.isfinite(np.float32(x)).all() for x in jax.tree.leaves(slopes))
