"""What an edit or a new length costs, in copies and in compiles."""

import functools

import jax
import numpy as np
import optax
import pytest
import treescope
from penzai import pz

import penzai_jit as pj
from penzai_jit.lm._model.tokens import named

from ..helpers import compiles, import_nnx, transformer

_PLAIN = transformer(4, query_head_multiplier=2)
MODEL = pj.lm.LanguageModel(_PLAIN.body, _PLAIN.metadata)
VECTOR = pz.nx.wrap(np.linspace(-1, 1, 16, dtype=np.float32), "embedding")


def text(length, start=3):
    return named(np.arange(start, start + length), "seq")


def assert_close(ours, expected):
    """Compares trees of named arrays, whatever the order of their axes."""
    leaves = functools.partial(jax.tree.leaves, is_leaf=pz.nx.is_namedarray)
    for a, b in zip(leaves(ours), leaves(expected), strict=True):
        axes = tuple(getattr(b, "named_shape", ()))
        np.testing.assert_allclose(
            pj.to_numpy(a, *axes), pj.to_numpy(b, *axes), rtol=1e-4, atol=1e-5
        )


def blocks_of(model):
    layers = pj.unwrap(model).body.sublayers
    return [x for x in layers if type(x).__name__ == "TransformerBlock"]


def shared_blocks(edited):
    pairs = zip(blocks_of(edited), blocks_of(MODEL), strict=True)
    return [new is old for new, old in pairs]


@pytest.mark.parametrize(
    "edit",
    [
        lambda sites: sites.insert_after(pj.Steer(1.0)),
        lambda sites: sites.insert_before(pj.Steer(1.0)),
        lambda sites: sites.set(pj.Steer(1.0)),
        lambda sites: sites.set_sequence([pj.Steer(1.0)]),
        lambda sites: sites.apply_with_selected_index(lambda i, _: pj.Steer(i + 1.0)),
        lambda sites: sites.where(lambda _: True).insert_after(pj.Steer(1.0)),
        lambda sites: pj.after(sites, pj.Steer(1.0)),
    ],
)
def test_an_edit_copies_only_its_block_and_equals_penzais(edit):
    sites = pj.lm.at(pj.Jitted(MODEL), "z", block=2)
    assert isinstance(sites, pz.Selection)
    edited = edit(sites)
    assert shared_blocks(edited) == [True, True, False, True]
    by_penzai = edit(pz.select(sites.deselect()).at_keypaths(sites.get_keypaths()))
    assert jax.tree.structure(edited) == jax.tree.structure(by_penzai)


def test_a_site_between_blocks_copies_none():
    edited = pj.lm.at(MODEL, "resid_post").insert_after(pj.Steer(1.0))
    assert all(shared_blocks(edited))


def test_a_selection_can_be_narrowed_and_searched():
    sites = pj.lm.at(MODEL, "z", block=[3, 0, 1])
    first, second, last = sites.get_keypaths()
    assert sites.pick_nth_selected(-1).get_keypaths() == (last,)
    assert sites.pick_nth_selected([0, -2]).get_keypaths() == (first, second)
    assert sites.at_instances_of(pz.nn.Identity).count() == 3
    removed = sites.insert_after(pj.Steer(1.0), and_select=True).remove_from_parent()
    assert jax.tree.structure(removed) == jax.tree.structure(sites.deselect())


def test_a_selection_is_displayed():
    html = treescope.render_to_html(pj.lm.at(MODEL, "z", 0), compressed=False)
    assert "Identity" in html


def test_after_gives_the_copy_its_own_nnx_variables():
    nnx = import_nnx()
    module = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    model = pj.lm.at(MODEL, "embed").insert_after(module)
    edited = pj.after(pj.lm.at(model, "z", 0), pj.Steer(1.0))
    copy = pz.select(edited).at_instances_of(nnx.Linear).get()
    assert copy.kernel is not module.kernel
    assert shared_blocks(edited) == [False, True, True, True]


def test_selections_with_other_sites_are_recorded_together():
    model = pj.Jitted(MODEL)
    with_idle_sites = pj.lm.at(model, "q").deselect()
    selections = [
        pj.lm.at(model, "mlp_out").pick_nth_selected(-1),
        pj.lm.at(with_idle_sites, "resid_pre", block=1),
    ]
    values = pj.record(selections, args=(text(5),)).values
    expected = pj.lm.activations(model, text(5), ["mlp_out", "resid_pre"])
    assert_close(values[0], expected["mlp_out"][{"block": -1}])
    assert_close(values[1], expected["resid_pre"][{"block": 1}])
    edited = pj.lm.at(model, "v", block=0).insert_after(pj.Steer(1.0))
    with pytest.raises(ValueError, match="one model"):
        pj.record([selections[0], pj.lm.at(edited, "embed")], args=(text(5),))


def test_sites_that_are_placed_one_by_one_keep_their_order():
    model = MODEL
    for site, block, by in ("resid_pre", 2, 3.0), ("resid_post", 1, 2.0):
        model = pj.lm.at(model, site, block).insert_after(pz.nn.ConstantRescale(by))
    post = pj.lm.activations(model, text(5), "resid_post", block=1)["resid_post"]
    pre = pj.lm.activations(model, text(5), "resid_pre", block=2)["resid_pre"]
    assert_close(pre, 3 * post)


def _softened(x):
    return x / (1 + x * x)


@pytest.mark.costly("z", "pattern")
@pytest.mark.parametrize(
    "site", ["z", "pattern", "k", "result", "mlp_post", "resid_mid", "resid_pre"]
)
def test_a_new_kind_of_edit_at_a_known_site_compiles_only_itself(site):
    model = pj.Jitted(MODEL)
    model(text(5))
    pj.lm.at(model, site, block=1).insert_after(pj.Steer(0.5))(text(5))
    by_position = pj.Patch(0.0, positions=2)
    for edit in by_position, pz.nn.Elementwise(_softened):
        edited = pj.lm.at(model, site, block=2).insert_after(edit)
        with pj.watch() as log:
            result = edited(text(5))
        (path,) = [event.path for event in log.events if event.kind == "compile"]
        assert type(eval(f"edited{path}")).__name__.endswith("Site")
        assert_close(result, pj.unwrap(edited)(text(5)))


def test_an_edit_of_a_long_pattern_leaves_its_block_whole():
    edited = pj.lm.at(pj.Jitted(MODEL), "pattern", block=1).insert_after(pj.Steer(0.0))

    def pieces(length):
        tokens = named(np.zeros(length), "seq")
        return len(pj.lower(edited, (tokens,)).programs)

    assert pieces(65) < pieces(64)


def _logit(logits):
    return logits[{"seq": -1, "vocabulary": 5}]


def _without_head(site, head):
    return pj.Patch(0.0, where=pz.nx.arange("heads", 4) == head)


def _lens(model, tokens):
    stream = pj.lm.activations(model, tokens, "resid_post")["resid_post"]
    return pj.lm.unembed(model, stream)


def _steering_gradient(model, tokens):
    def loss(vector):
        steered = pj.lm.at(model, "resid_post", 0).insert_after(pj.Steer(vector))
        return pj.lm.loss(steered, tokens)

    return jax.grad(loss)(VECTOR)


def _other(tokens):
    return text(tokens.named_shape["seq"], start=5)


TOOLS = {
    "lens": _lens,
    "patterns": lambda model, x: pj.lm.activations(model, x, ["pattern", "z"]),
    "gradients": lambda model, x: pj.lm.activations(model, x, "z", measure=_logit),
    "loss": pj.lm.loss,
    "steering": _steering_gradient,
    "logits": lambda model, x: pj.lm.logit_attribution(model, x, _other(x)),
    "edges": lambda model, x: pj.lm.edge_attribution(model, x, _other(x), _logit),
    "patched": lambda model, x: pj.lm.patch_edges(model, _other(x), 0.5)(x),
    "sweep": lambda model, x: pj.sweep(
        pj.lm.at(model, "z", 1), _without_head, values=[0, 1], args=(x,), measure=_logit
    ),
}


@pytest.mark.costly("lens", "steering", "sweep")
@pytest.mark.parametrize("name", TOOLS)
def test_a_new_length_compiles_nothing_in_a_tool(name):
    tool = TOOLS[name]
    bucketed = pj.Bucketed(pj.Jitted(MODEL))
    tool(bucketed, text(7))
    with compiles() as seen:
        tool(bucketed, text(16))
        result = tool(bucketed, text(11))
    assert seen.count == 0
    assert_close(result, tool(pj.Jitted(MODEL), text(11)))


@pytest.mark.slow
def test_a_new_length_compiles_nothing_in_a_training_step():
    tiny = transformer(1)
    unbound, parameters = pz.unbind_params(tiny, freeze=True)
    optimizer = optax.sgd(0.1)

    @pj.Jitted
    def step(parameters, tokens):
        def loss(parameters):
            return pj.lm.loss(pz.bind_variables(unbound, parameters), tokens)

        updates, _ = optimizer.update(
            jax.grad(loss)(parameters), optimizer.init(parameters)
        )
        return optax.apply_updates(parameters, updates)

    bucketed = pj.Bucketed(step)
    bucketed(parameters, text(7))
    with compiles() as seen:
        result = bucketed(parameters, text(11))
    assert seen.count == 0
    assert_close(result, step(parameters, text(11)))


def test_a_static_that_starts_to_name_the_padded_axis_is_noticed():
    across = ["embedding"]
    model = pj.Bucketed(pz.nn.Sequential([pz.nn.Standardize(across=across)]))
    x = pz.nx.arange("seq", 5) * VECTOR
    for _ in range(3):
        model(x)
    across[0] = "seq"
    assert_close(model(x), pj.unwrap(model)(x))
