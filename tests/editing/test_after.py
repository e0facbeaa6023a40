"""`pj.after` on unusual sites, and the other rows of editing by hand."""

import copy
import dataclasses
import functools
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from penzai import pz
from penzai.models.transformer import sampling_mode
from penzai.toolshed import lora

import penzai_jit as pj

from ..helpers import assert_same, linear, static, tokens, transformer, vector
from .models import MASK, TOKENS, build


class Pair(eqx.Module):
    def __call__(self, x, key, *, gain=1.0):
        return x * gain, key + 1


def test_the_first_entry_of_a_tuple_and_named_keywords():
    x = jnp.arange(3.0)
    edited = pj.after(pz.select(Pair()), lambda y, gain=0.0: y + gain)
    assert isinstance(edited, Pair)
    assert_same(pj.Jitted(edited)(x, x, gain=2.0), (2 * x + 2, x + 1))
    (value,) = pj.record(pz.select(Pair()), args=(x + 5, x)).values
    assert_same(value, (x + 5, x + 1))
    assert_same(pj.after(pz.select(Pair()), pj.Patch(value[0]))(x, x), (x + 5, x + 1))


@pz.pytree_dataclass
class Shift(pz.nn.Layer):
    by: float

    def __call__(self, x, /, **side_inputs):
        return x + self.by


@pz.pytree_dataclass
class Picky(pz.nn.Layer):
    """Doubles the result of each layer that passes a test."""

    sublayers: list
    test: object = static()

    def __call__(self, x, /, **side_inputs):
        for layer in self.sublayers:
            x = layer(x) * (2 if self.test(layer) else 1)
        return x


def matches(layer):
    match layer:
        case Shift(by=1):
            return True
    return False


@functools.singledispatch
def dispatched(layer):
    return False


dispatched.register(Shift, lambda layer: True)


@pytest.mark.parametrize(
    "test",
    [
        lambda layer: isinstance(layer, Shift),
        lambda layer: isinstance(layer, int | Shift),
        lambda layer: layer.__class__ is Shift,
        lambda layer: any(jax.tree.map(lambda _: isinstance(layer, Shift), [0])),
        matches,
        dispatched,
    ],
)
def test_a_parent_sees_the_class_of_an_edited_penzai_layer(test):
    model = Picky([Shift(1.0), pz.nn.Identity()], test)
    edited = pj.after(pz.select(model).at_instances_of(Shift), jnp.negative)
    x = jnp.arange(3.0)
    assert_same(edited(x), -2 * (x + 1))
    assert_same(pj.Jitted(edited)(x), -2 * (x + 1))
    site = pz.select(edited).at(lambda m: m.sublayers[1])
    assert_same(pj.record(site, args=(x,)).values[0], -2 * (x + 1))


@pytest.mark.parametrize("test", [lambda layer: isinstance(layer, Shift), matches])
@pytest.mark.parametrize(
    "wrap",
    [
        pj.Jitted,
        lambda layer: pj.OnNumpy(pj.Jitted(layer)),
        lambda layer: pj.Jitted(pj.after(pz.select(layer), jnp.abs)),
        lambda layer: pj.after(pz.select(pj.Jitted(layer)), jnp.abs),
    ],
)
def test_a_parent_sees_the_class_of_a_wrapped_layer(wrap, test):
    model = Picky([wrap(Shift(1.0))], test)
    x = jnp.arange(3.0)
    assert_same(model(x), 2 * (x + 1))
    assert_same(pj.Jitted(model)(x), 2 * (x + 1))
    assert not isinstance(model.sublayers[0], Shift)


def test_a_stateful_equinox_sequence_of_wrapped_layers():
    norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(2, "batch", mode="ema")

    def run(layer):
        model = eqx.nn.Sequential([eqx.nn.Sequential([layer])])
        call = jax.vmap(
            lambda x, state: model(x, state=state), (0, None), (0, None), "batch"
        )
        return jax.tree.leaves(call(jnp.eye(2), jax.tree.map(jnp.copy, state)))

    assert_same(run(pj.Jitted(norm)), run(norm))


def is_shift(node):
    return isinstance(node, Shift)


def doubled(node):
    return Shift(2 * node.by) if is_shift(node) else node


@pytest.mark.parametrize(
    "replace",
    [
        lambda m: pz.select(m).at_instances_of(Shift).apply(doubled),
        lambda m: pz.select(m).at_subtrees_where(is_shift).apply(doubled),
        lambda m: pz.select(m).at_equal_to(Shift(1.0)).set(Shift(2.0)),
        lambda m: jax.tree.map(doubled, m, is_leaf=is_shift),
        lambda m: jax.tree.map_with_path(lambda _, x: doubled(x), m, is_leaf=is_shift),
    ],
)
def test_replacing_layers_by_class_keeps_the_edit(replace):
    edited = pz.nn.Sequential([pj.after(pz.select(Shift(1.0)), jnp.negative)])
    assert replace(edited)(0.0) == -2


def test_penzais_helpers_keep_the_edit():
    linears = pz.select(linear()).at_instances_of(pz.nn.Linear)
    edited = pj.after(linears, pj.Steer(1.0))
    tuned = lora.loraify_linears_in_selection(pz.select(edited), 2, jax.random.key(0))
    assert_same(tuned(vector()).unwrap("x"), edited(vector()).unwrap("x"))

    attentions = pz.select(transformer(1)).at_instances_of(pz.nn.Attention)
    edited = pj.after(attentions, pj.Steer(1.0))
    cached = sampling_mode.KVCachingTransformerLM.from_uncached(edited, 8, {})
    assert pz.select(cached).at_instances_of(pj.Steer).count() == 1


def test_an_edited_penzai_layer_is_copied_and_compared_as_itself():
    edited = pj.after(pz.select(Shift(1.0)), pj.Steer(3.0))
    assert isinstance(edited, Shift) and isinstance(edited, pj.After)
    assert edited != Shift(1.0) and Shift(1.0) != edited
    copies = [pickle.loads(pickle.dumps(edited, protocol)) for protocol in (0, 2, 5)]
    copies += [copy.copy(edited), copy.deepcopy(edited), dataclasses.replace(edited)]
    assert [other(jnp.zeros(())) for other in copies] == [4] * 6


def test_bad_arguments():
    model = build("equinox").model
    with pytest.raises(TypeError, match="takes a selection"):
        pj.after(model, abs)
    with pytest.raises(ValueError, match="empty"):
        pj.after(pz.select(model).at_instances_of(Pair), abs)
    with pytest.raises(TypeError, match=r"\.table is a"):
        pj.after(pz.select(model).at(lambda m: m.table), abs)
    with pytest.raises((TypeError, ValueError), match="a layer or a function"):
        pj.after(pz.select(model), 0.0)


def stack():
    def block(init_base_rng):
        axes = {"input_axes": {"features": 4}, "output_axes": {"features": 4}}
        linear = pz.nn.Linear.from_config("linear", init_base_rng, **axes)
        return pz.nn.Sequential([linear, pz.nn.Elementwise(jnp.tanh)])

    return pz.nn.LayerStack.from_sublayer_builder(
        block, "block", 3, jax.random.key(0), {}
    )


def test_a_layer_in_a_stack_is_recorded_and_patched():
    model, x = pj.Jitted(stack()), pz.nx.arange("features", 4) / 4
    weights = model.stacked_sublayers.sublayers[0].sublayers[0].weights.value

    def reference(edit, x=x):
        x, seen = x.unwrap("features"), []
        for i, w in enumerate(weights.unwrap("block", "features", "features_out")):
            seen.append(edit(i, x @ w))
            x = jnp.tanh(seen[-1])
        return x, jnp.stack(seen)

    site = pz.select(model).at(lambda m: m.body.stacked_sublayers.sublayers[0])
    found = pj.record(site, args=(2 * x,), measure=lambda y: y[{"features": 0}])
    value = found.values[0].unwrap("block", "features")
    assert_same(value, reference(lambda _, y: y, 2 * x)[1])
    slope = jax.grad(lambda d: reference(lambda i, y: y + d[i], 2 * x)[0][0])
    assert_same(found.gradients[0].unwrap("block", "features"), slope(0 * value))

    here = pz.nx.arange("block", 3) == 1
    edited = pj.after(site, pj.Patch(found.values[0], where=here))
    expected = reference(lambda i, y: value[1] if i == 1 else y)[0]
    assert_same(edited(x).unwrap("features"), expected)


def test_a_language_model_is_padded_and_generates_as_with_insert_after():
    model = transformer()
    site = pz.select(model).at_instances_of(pz.nn.Attention).pick_nth_selected(1)
    edit = pj.Steer(0.7, positions=slice(2, None))
    ours, theirs = pj.after(site, edit), site.insert_after(edit)
    assert_same(pj.Bucketed(ours)(tokens()), theirs(tokens()), 1e-4)
    texts = [pj.lm.generate(x, tokens(), max_new_tokens=4) for x in (ours, theirs)]
    assert_same(*texts)


def test_a_bucketed_method_is_compiled():
    model = build("equinox").model
    with pj.watch() as log:
        assert_same(pj.Bucketed(pj.Jitted(model)).first(TOKENS), model.first(TOKENS))
    assert log.compiles


def test_the_cost_is_the_sum_over_the_programs_that_run():
    model = build("equinox").model
    ours = pj.Jitted(model).lower(TOKENS, MASK).compile().cost_analysis()
    theirs = jax.jit(lambda m: m(TOKENS, MASK)).lower(model).compile().cost_analysis()
    assert ours["flops"] == pytest.approx(theirs["flops"], rel=0.1)


def test_an_optimizers_state_after_swapping_the_backend():
    model, optimizer = pj.Jitted(build("equinox").model), optax.sgd(0.001, momentum=0.9)

    def step(model, state):
        slopes = jax.grad(lambda m: jnp.sin(m(TOKENS, MASK)).sum())(model)
        updates, state = optimizer.update(slopes, state)
        return optax.apply_updates(model, updates), state

    model, state = step(model, optimizer.init(model))
    with pytest.raises(ValueError, match="swap_backend"):
        step(pj.swap_backend(model, "numpy"), state)
    found = step(*pj.swap_backend((model, state), "numpy"))
    assert type(found[0]) is pj.OnNumpy
    assert_same(jax.tree.leaves(found), jax.tree.leaves(step(model, state)), 1e-3)


@pytest.mark.parametrize("mode", ["ema", "batch"])
def test_verify_on_a_batch_norm_in_training(mode):
    norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(4, "batch", mode=mode)
    mapped = jax.vmap(norm, in_axes=(0, None), out_axes=(0, None), axis_name="batch")
    x = jnp.sin(jnp.arange(12.0)).reshape(3, 4)
    assert pj.verify(pj.Jitted(mapped), (x, state))

    def run(norm, x, state):
        return jax.vmap(norm, (0, None), (0, None), "batch")(x, state)

    assert pj.verify(pj.Jitted(run), (norm, x, state))


class Root(eqx.Module):
    def __call__(self, x):
        return jax.lax.scan(lambda x, _: (jnp.sqrt(x) - 1, None), x, length=3)[0]


class Guarded(eqx.Module):
    def __call__(self, x):
        return jnp.where(x > 0, jnp.log(x), 0.0)


def test_a_nan_in_a_loop_is_found_and_one_that_is_masked_is_not():
    x = jnp.array([-1.0, 9.0])

    def run(*layers):
        with jax.debug_nans(True):
            return pj.Jitted(pz.nn.Sequential(list(layers)))(x)

    np.testing.assert_allclose(run(Guarded(), abs), [0, np.log(9)], rtol=1e-6)
    with pytest.raises(FloatingPointError, match=r"sublayers\[1\] made the first NaN"):
        run(Guarded(), Root(), jnp.log)
