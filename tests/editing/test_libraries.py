"""What works on a Penzai model works on an Equinox, NNX or Linen one."""

import copy
import dataclasses
import inspect
import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import treescope
from penzai import pz

import penzai_jit as pj

from ..helpers import assert_same, compiles
from .models import DEPTH, MASK, OTHER_TOKENS, TOKENS, WIDTH, build

ARGS = TOKENS, MASK


@pytest.fixture(params=["penzai", "equinox", "nnx", "linen"])
def own(request):
    return build(request.param)


def reference(edit=lambda site, i, x: x, tokens=TOKENS):
    """The same arithmetic in one function, with `edit(site, block, value)` applied."""
    model = build("equinox").model
    x = model.table[tokens]
    for i, block in enumerate(model.blocks):
        scores = jnp.where(MASK, jnp.tanh(x @ block.attention.weight) @ x.T, -1e9)
        x = x + jax.nn.softmax(scores) @ x
        x = edit("block", i, x + edit("mlp", i, jnp.tanh(x @ block.mlp.weight)))
    return x @ model.table.T


def at(wanted, index, change):
    return lambda site, i, x: change(x) if (site, i) == (wanted, index) else x


def sites(own, model, name, index=None):
    found = own.blocks(model)
    found = found if index is None else found.pick_nth_selected(index)
    return found.at(lambda block: block.mlp) if name == "mlp" else found


@pytest.mark.parametrize("by_class", [False, True])
def test_blocks_are_regions(own, by_class):
    model = pj.Jitted(own.model, regions=own.Block if by_class else "auto")
    assert_same(model(*ARGS), reference(), 1e-4)
    programs = pj.lower(model, ARGS).programs
    assert max(len(program.paths) for program in programs) == DEPTH
    assert programs[1].paths[2] == f".body{own.step(2)}"


@pytest.mark.costly
@pytest.mark.parametrize("name", ["block", "mlp"])
def test_an_edit_compiles_one_block_and_moves_for_free(own, name):
    model, vector = pj.Jitted(own.model), jnp.arange(WIDTH) / 4
    model(*ARGS)
    for index, expected in (1, 1), (2, 0), (3, 0):
        edited = pj.after(sites(own, model, name, index), pj.Steer(vector))
        with compiles() as seen:
            found = edited(*ARGS)
        assert seen.count == expected
        assert_same(found, reference(at(name, index, lambda x: x + vector)), 1e-4)
    assert_same(model(*ARGS), reference(), 1e-4)


@pytest.mark.parametrize("wrap", [lambda x: x, pj.Jitted, pj.OnNumpy])
@pytest.mark.parametrize("name", ["block", "mlp"])
@pytest.mark.costly(
    "penzai-block-<lambda>",
    "equinox-mlp-Jitted",
    "nnx-block-OnNumpy",
    "nnx-mlp-<lambda>",
    "linen-block-Jitted",
    "linen-mlp-OnNumpy",
)
def test_a_recorded_value_patches_back(own, name, wrap):
    """The MLPs run under `jax.vmap`."""
    model, seen = wrap(own.model), {}
    reference(lambda *key: seen.setdefault(key[:2], key[2]), OTHER_TOKENS)
    values = pj.record(sites(own, model, name), args=(OTHER_TOKENS, MASK)).values
    assert_same(list(values), [seen[name, i] for i in range(DEPTH)], 1e-4)
    rows = jnp.arange(5)[:, None] == 2
    edited = pj.after(sites(own, model, name, 1), pj.Patch(values[1], where=rows))
    expected = reference(at(name, 1, lambda x: jnp.where(rows, values[1], x)))
    assert_same(edited(*ARGS), expected, 1e-4)


@pytest.mark.costly
def test_a_region_under_vmap_is_recorded_and_patched(own):
    model = pj.Jitted(own.model, regions=own.Dense)
    place = sites(own, model, "mlp", 2)
    found = pj.record(place, args=ARGS, measure=lambda y: y[-1, 0])
    assert found.values[0].shape == (5, WIDTH)
    slope = jax.grad(lambda d: reference(at("mlp", 2, lambda x: x + d))[-1, 0])
    assert_same(found.gradients[0], slope(jnp.zeros((5, WIDTH))), 1e-4)
    doubled = pj.after(place, pj.Patch(2 * found.values[0]))
    assert_same(doubled(*ARGS), reference(at("mlp", 2, lambda x: 2 * x)), 1e-4)
    with pytest.raises(ValueError, match="does not fit"):
        pj.after(place, pj.Patch(jnp.ones((3, WIDTH))))(*ARGS)


@pytest.mark.parametrize("wrap", [lambda x: x, pj.Jitted])
def test_layers_are_selected_by_name(own, wrap):
    model = wrap(own.model)
    assert pj.at_modules(model, f"{own.name('*')}.mlp").count() == DEPTH
    once = pj.after(pj.at_modules(model, own.name(1)), pj.Steer(1.0))
    twice = pj.after(pj.at_modules(once, f"{own.name(1)}.mlp"), jnp.negative)

    def both(site, i, x):
        return x if i != 1 else {"mlp": -x, "block": x + 1}[site]

    assert_same(twice(*ARGS), reference(both), 1e-4)
    assert_same(model(*ARGS), reference(), 1e-4)
    kept = pj.at_modules(model, own.name(0)).set(own.block(own.model, 1))
    assert own.block(kept, 2) is own.block(own.model, 2)
    last = pj.at_modules(model, own.name("*")).pick_nth_selected(-1)
    (stream,) = pj.record(last, args=ARGS).values
    assert_same(stream @ build("equinox").model.table.T, reference(), 1e-4)
    block = own.name(1)
    with pytest.raises(ValueError, match=rf"(?s)'{block}.mpl'.*'{block}.mlp'"):
        pj.at_modules(model, f"{block}.mpl")
    assert pj.at_modules(model, f"{block}.*t*n").count() == 1


def test_a_sweep(own):
    place, scales = sites(own, pj.Jitted(own.model), "mlp"), [0.0, 0.5, 2.0]
    values = pj.record(place, args=ARGS).values

    def edit(node, scale, value):
        return pj.after(pz.select(node), pj.Patch(scale * value))

    found = pj.sweep(
        place,
        edit,
        values=scales,
        per_site=values,
        args=ARGS,
        measure=lambda y: y[-1, 0],
    )
    expected = [
        [reference(at("mlp", i, lambda x, s=s: s * x))[-1, 0] for s in scales]
        for i in range(DEPTH)
    ]
    np.testing.assert_allclose(found.unwrap("site", "value"), expected, atol=1e-4)


def test_gradients(own):
    def loss(model):
        return jnp.sin(model(*ARGS)).sum()

    edited = pj.after(sites(own, own.model, "block", 1), pz.nn.Elementwise(jnp.tanh))
    expected = jax.tree.leaves(own.gradient(loss, edited))
    found = jax.tree.leaves(own.gradient(lambda m: loss(pj.Jitted(m)), edited))
    assert len(found) == 2 * DEPTH + 1
    assert_same(found, expected, 1e-3)


def test_adapters(own, adapter):
    edited = pj.after(sites(own, own.model, "mlp", 0), jnp.negative)
    assert_same(adapter(edited)(*ARGS), reference(at("mlp", 0, jnp.negative)), 1e-4)


def paths_of(model):
    pairs = jax.tree.leaves_with_path(pz.freeze_params(model))
    return {jax.tree_util.keystr(path) for path, _ in pairs}


def test_the_node_is_as_it_was_and_ordinary(own):
    old = own.block(own.model, 1)
    edited = pj.after(sites(own, own.model, "block", 1), pj.Steer(1.0))
    node = own.block(edited, 1)
    assert inspect.signature(node) == inspect.signature(old)
    assert type(node.mlp) is type(old.mlp)
    assert paths_of(own.model) < paths_of(edited)
    assert "Steer" in treescope.render_to_text(edited)
    assert "Steer" in repr(node.after_layers)

    twice = pj.after(pz.select(edited).at_instances_of(pj.After), lambda x: x * 2)
    assert_same(twice(*ARGS), reference(at("block", 1, lambda x: 2 * x + 2)), 1e-4)
    expected = reference(at("block", 1, lambda x: x + 1))
    for other in pickle.loads(pickle.dumps(pj.Jitted(edited))), copy.deepcopy(edited):
        assert_same(other(*ARGS), expected, 1e-4)

    nodes = pz.select(edited).at_instances_of(pj.After)
    restored = nodes.apply(lambda node: node.without_after())
    assert jax.tree.structure(restored) == jax.tree.structure(own.model)
    emptied = pz.select(edited).at_instances_of(pj.Steer).remove_from_parent()
    for model in restored, emptied:
        assert_same(pj.Jitted(model)(*ARGS), reference(), 1e-4)


@pytest.mark.parametrize("library", ["penzai", "equinox", "nnx"])
def test_methods_run_as_the_wrapper_does(library):
    """A Linen tree takes `method=` instead."""
    own = build(library)
    expected = own.model.first(TOKENS)
    for wrapper, count in (pj.Jitted(own.model), 1), (pj.OnNumpy(own.model), 0):
        pj.clear_cache()
        with pj.watch() as log:
            assert_same(wrapper.first(TOKENS), expected, 1e-4)
            traces = log.traces
            wrapper.first(tokens=TOKENS), wrapper.first(tokens=TOKENS)
        assert (log.calls, log.traces, bool(log.compiles)) == (3, traces + 1, count)
        assert inspect.signature(wrapper.first) == inspect.signature(own.model.first)
    assert_same(pj.Jitted(wrapper.first)(TOKENS), expected, 1e-4)
    fused = pj.Jitted(own.model, regions=None)
    with pj.watch() as log:
        fused.first(TOKENS)
    assert log.compiles == 1


@pytest.mark.costly
@pytest.mark.parametrize("how", ["call", "grad of it", "grad in it", "jit", "argument"])
def test_a_nan_is_traced_to_its_layer(own, how):
    def negated(x):
        return jnp.log(-1 - x * x)

    def steep(x):
        return x + jnp.sqrt(jnp.sum(0 * x * x))

    is_backward = "grad" in how
    layer = pz.nn.Elementwise(steep if is_backward else negated)
    model = pj.after(sites(own, own.model, "block", 2), layer)

    def loss(model):
        return model(*ARGS).sum()

    attempts = {
        "call": lambda: loss(pj.Jitted(model)),
        "grad of it": lambda: own.gradient(lambda m: loss(pj.Jitted(m)), model),
        "grad in it": lambda: pj.Jitted(own.gradient)(loss, pj.Jitted(model)),
        "jit": lambda: jax.jit(lambda: loss(pj.Jitted(model)))(),
        "argument": lambda: pj.Jitted(loss)(model),
    }
    pj.Jitted(own.model)(*ARGS)
    when = "of the backward pass" if is_backward else "in a `log`"
    place = re.escape(f"{own.step(2)}.after_layers[0]")
    message = rf"(body|Model|LinenLayer){place} made the first NaN.*{when}"
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match=message):
        jax.block_until_ready(attempts[how]())


def test_setting_an_attribute_says_how_to_edit(own):
    for wrapper in pj.Jitted(own.model), pj.OnNumpy(own.model), pj.Bucketed(own.model):
        with pytest.raises(dataclasses.FrozenInstanceError, match=r"m\.body\.flag"):
            wrapper.flag = True
        with pytest.raises(AttributeError, match=r"dataclasses\.replace"):
            wrapper.body = abs
