"""Blocks that a trace does not build, and that edited models share."""

import dataclasses
import gc
import os
import warnings
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from penzai import pz
from penzai.toolshed.save_intermediates import SaveIntermediate

import penzai_jit as pj
from penzai_jit._trace import cache
from penzai_jit._trace.sandbox import Sandbox

from ..helpers import (
    assert_same,
    check,
    compiles,
    linear,
    static,
    tokens,
    transformer,
    vector,
    weights_of,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*traces in a row")

X = vector()
DEPTH = 6
CALLS = int(os.environ.get("SOAK_CALLS", "0"))


def block(index):
    layers = [
        linear(f"block {index}", seed=index),
        pz.nn.Elementwise(jax.nn.tanh),
        pz.nn.ConstantRescale(0.5),
    ]
    return pz.nn.Residual(pz.nn.Sequential(layers))


def chain():
    return pz.nn.Sequential([block(index) for index in range(DEPTH)])


def inserted(model, position, layer):
    """A new wrapper around the very same blocks, and one more layer."""
    layers = list(model.sublayers)
    layers.insert(position, layer)
    return pj.Jitted(pz.nn.Sequential(layers))


def seen_chain():
    """A model whose blocks have been met often enough to be recorded."""
    model = chain()
    for position in range(3):
        inserted(model, position, pj.Steer(0.5))(X)
    return model


@pz.pytree_dataclass
class Hook(pz.nn.Layer):
    function: object = static()
    held: object = None

    def __call__(self, x, /, **side_inputs):
        return self.function(x, self.held)


@pytest.fixture
def built(monkeypatch):
    """The positions of the closed blocks that traces have had to build."""
    positions = []
    build = Sandbox._build

    def noting(sandbox, closed, writes):
        positions.append(closed.span.position)
        return build(sandbox, closed, writes)

    monkeypatch.setattr(Sandbox, "_build", noting)
    return positions


def test_a_block_of_a_known_kind_is_not_built(built):
    model = chain()
    check(pj.Jitted(model), X)
    assert built == [0]
    for position in range(DEPTH):
        check(inserted(model, position, pj.Steer(0.5)), X)
        check(inserted(model, position, Hook(lambda x, _: x * x)), X)
    assert built == [0]


def test_a_blocks_trace_may_be_evicted_and_made_again_by_another_route():
    model = seen_chain()
    cache.traces.clear()
    check(pj.Jitted(pz.nn.NamedGroup("no chain", list(model.sublayers))), X)
    check(pj.Jitted(model), X)


def test_no_tracer_outlives_the_trace():
    with jax.checking_leaks():
        check(inserted(chain(), 2, Hook(lambda x, _: x * x)), X)


def test_each_block_keeps_its_path():
    paths = pj.lower(pj.Jitted(seen_chain()), (X,)).programs[0].paths
    assert list(paths) == [f".body.sublayers[{i}]" for i in range(DEPTH)]


def set_value(layer):
    weight = weights_of(layer)
    weight.value = weight.value * -2


def set_dtype(layer):
    weight = weights_of(layer)
    weight.value = weight.value.astype(jnp.bfloat16)


def swap_axes(layer):
    weight = weights_of(layer)
    first, second = weight.value.named_shape
    weight.value = weight.value.untag(first, second).tag(second, first)


def set_function(layer):
    object.__setattr__(layer.delta.sublayers[1], "fn", jax.nn.sigmoid)


def set_own_function(layer):
    object.__setattr__(layer.delta.sublayers[1], "fn", lambda x: jnp.sin(x))


def set_number(layer):
    rescale = layer.delta.sublayers[2]
    object.__setattr__(rescale, "by", rescale.by + 0.25)


def set_child(layer):
    object.__setattr__(layer, "delta", block(11).delta)


def set_class(layer):
    last = layer.delta.sublayers[1]
    object.__setattr__(last, "__class__", Negated)


@pz.pytree_dataclass(has_implicitly_inherited_fields=True)
class Negated(pz.nn.Elementwise):
    def __call__(self, x, /, **side_inputs):
        return -x


def append(layer):
    layer.delta.sublayers.append(pz.nn.ConstantRescale(3.0))


def replace_item(layer):
    layer.delta.sublayers[0] = linear("other", seed=12)


IN_PLACE = [
    set_value,
    set_dtype,
    swap_axes,
    set_function,
    set_own_function,
    set_number,
    set_child,
    append,
    replace_item,
]


@pytest.mark.parametrize("change", [*IN_PLACE, set_class])
def test_a_change_in_place_to_a_shared_block_is_noticed(change):
    model = seen_chain()
    before = inserted(model, 4, pj.Steer(0.5))(X)
    change(model.sublayers[2])
    after = check(inserted(model, 4, pj.Steer(0.5)), X)
    assert not np.array_equal(before.data_array, after.data_array)
    check(inserted(model, 5, pj.Steer(0.5)), X)


def test_a_change_inside_a_static_of_a_shared_block_is_noticed():
    model = chain()
    for layer in model.sublayers:
        layer.delta.sublayers.append(pz.nn.RMSStandardize(across=["x"]))
    for position in range(3):
        inserted(model, position, pj.Steer(0.5))(X)
    model.sublayers[2].delta.sublayers[-1].across.clear()
    check(inserted(model, 2, pj.Steer(0.5)), X)


def test_a_replaced_method_is_noticed(monkeypatch):
    model = seen_chain()
    monkeypatch.setattr(pz.nn.ConstantRescale, "__call__", pz.nn.Identity.__call__)
    check(inserted(model, 1, pj.Steer(0.5)), X)

    def backwards(self, x, **side_inputs):
        for layer in reversed(self.sublayers):
            x = layer(x) * (2 if isinstance(layer, pz.nn.Residual) else 1)
        return x

    monkeypatch.setattr(pz.nn.Sequential, "__call__", backwards)
    layers = [pz.nn.Residual(pz.nn.ConstantRescale(jnp.float32(i))) for i in range(6)]
    check(pj.Jitted(pz.nn.Sequential(layers)), X)


@pytest.mark.parametrize("inside", ["plain code", "a cond", "a constant"])
def test_a_hook_reads_a_closed_blocks_weight_by_a_closure(inside):
    model = seen_chain()
    weight = weights_of(model.sublayers[4])

    def total():
        return weight.value.data_array.sum()

    def scaled(x, _):
        if inside == "a cond":
            return x * jax.lax.cond(x.data_array[0] < 99, lambda: total(), lambda: 0.0)
        if inside == "a constant":
            with jax.ensure_compile_time_eval():
                return x * total()
        return x * total()

    for position in 1, 1, 5:
        check(inserted(model, position, Hook(scaled)), X)
        weight.value = weight.value + 0.1


def saving_chain():
    """A model in which each block saves its result, and those variables."""
    saved = [pz.StateVariable(X * 0, label=f"saved {i}") for i in range(DEPTH)]
    model = chain()
    for layer, variable in zip(model.sublayers, saved, strict=True):
        layer.delta.sublayers.append(SaveIntermediate(variable))
    return model, saved


@pytest.mark.parametrize("donates", [False, True])
def test_a_block_that_is_not_built_writes_its_state(built, donates):
    def run(wrap):
        model, saved = saving_chain()
        outcomes = []
        for position in 1, 4, 4:
            edited = inserted(model, position, pj.Steer(0.5)).body
            outcomes.append(wrap(edited)(X))
            outcomes += [variable.value + 0 for variable in saved]
        return outcomes

    ours = run(lambda model: pj.Jitted(model, donate_state=donates))
    assert_same(ours, run(lambda model: model))
    assert built == [0]


@pytest.mark.parametrize("position", [2, 5])
def test_a_hook_reads_a_closed_blocks_state_before_or_after_its_call(position):
    def run(wrap):
        model, saved = saving_chain()
        hook = Hook(lambda x, _: x + saved[3].value)
        edited = wrap(inserted(model, position, hook))
        return edited(X), edited(X), saved[3].value

    assert_same(run(lambda model: model), run(pj.unwrap))


def test_generating_from_an_edited_model_builds_no_other_block(built):
    model = transformer(DEPTH)
    for block_index in 1, 2, 4:
        built.clear()
        edited = pj.lm.at(model, "resid_post", block_index).insert_after(pj.Steer(0.5))
        new = pj.to_numpy(pj.lm.generate(edited, tokens(), max_new_tokens=3))
        text = np.concatenate([pj.to_numpy(tokens()), new[:-1]])
        logits = pj.to_numpy(edited(pz.nx.wrap(text, "seq")), "seq", "vocabulary")
        assert new.tolist() == logits[-3:].argmax(axis=1).tolist()
    assert built == []


def test_a_hook_writes_a_closed_blocks_weight():
    def run(wrap):
        model = seen_chain()
        weight = weights_of(model.sublayers[4])

        def halve(x, _):
            weight.value = weight.value / 2
            return x

        edited = wrap(inserted(model, 2, pz.nn.NamedGroup("", [Hook(halve)])))
        return edited(X), edited(X), weight.value

    assert_same(run(lambda model: model), run(pj.unwrap))


def test_a_hook_changes_a_later_blocks_static_during_the_trace():
    def run(wrap):
        model = chain()
        for layer in model.sublayers:
            layer.delta.sublayers.append(pz.nn.RMSStandardize(across=["x"]))
        across = model.sublayers[4].delta.sublayers[-1].across

        def toggle(x, _):
            across[:] = [] if across else ["x"]
            return x

        edited = wrap(inserted(model, 2, Hook(toggle)))
        return [edited(X) for _ in range(3)]

    assert_same(run(lambda model: model), run(pj.unwrap))


@pytest.mark.parametrize("freeze", [False, True])
def test_a_closed_block_that_a_hook_also_holds(freeze):
    def run(wrap):
        model = pz.freeze_variables(chain()) if freeze else seen_chain()

        def extend(x, held):
            held.delta.sublayers.append(pz.nn.ConstantRescale(2.0))
            return held(x)

        return wrap(inserted(model, 1, Hook(extend, model.sublayers[3])))(X)

    assert_same(run(lambda model: model), run(pj.unwrap))


def test_blocks_that_share_weights_or_are_one_object():
    model = seen_chain()
    first, second, *others = model.sublayers
    twin = pz.nn.Residual(pz.nn.Sequential(list(second.delta.sublayers)))
    check(pj.Jitted(pz.nn.Sequential([first, second, twin, first, *others])), X)


def test_gradients_reach_an_edit_and_every_block():
    model = seen_chain()

    def by_edit(wrap):
        def loss(amount):
            return wrap(inserted(model, 2, pj.Steer(amount)))(X).data_array.sum()

        return jax.grad(loss)(0.5)

    def by_weights(layer):
        return jax.grad(lambda layer: layer(X).data_array.sum())(layer)

    assert_same(by_edit(lambda model: model), by_edit(pj.unwrap))
    frozen = pz.freeze_variables(model)
    assert_same(by_weights(pj.Jitted(frozen)).body, by_weights(frozen))


def test_an_error_in_a_closed_block_has_its_path():
    model = seen_chain()
    renaming = pz.nn.RenameAxes(old="x", new="y")
    with pytest.raises(Exception, match="x") as raised:
        inserted(model, 3, renaming)(X)
    assert any(".body.sublayers[4].delta" in x for x in raised.value.__notes__)


def test_a_dropped_model_is_freed_without_the_collector():
    model = seen_chain()
    block_ref = weakref.ref(model.sublayers[3])
    weights = weakref.ref(weights_of(model.sublayers[3]).value.data_array)
    gc.collect()
    gc.disable()
    try:
        inserted(model, 4, pj.Steer(0.5))(X)
        del model
        assert (block_ref(), weights()) == (None, None)
    finally:
        gc.enable()


def test_a_function_in_a_block_cannot_see_the_blocks_labels():
    def double(x):
        return 2 * x

    model = pj.Jitted(transformer(5))
    edit = pz.nn.Elementwise(double)
    for index in 1, 2:
        pj.lm.at(model, "z", index).insert_after(edit)(tokens())
    with pj.watch() as log, compiles() as seen:
        result = pj.lm.at(model, "z", 3).insert_after(edit)(tokens())
    assert (log.traces, seen.count) == (1, 0)
    assert_same(result, pj.lm.at(model.body, "z", 3).insert_after(edit)(tokens()))


@pytest.mark.parametrize("route", ["field", "closure", "argument"])
def test_a_hook_that_can_reach_a_label_reads_its_own_blocks(route):
    model = chain()
    weights = [weights_of(layer) for layer in model.sublayers]

    def number_in(weight):
        return int(weight.label[len("block ")])

    @pz.pytree_dataclass
    class Scale(pz.nn.Layer):
        held: object

        def __call__(self, x, /, **side_inputs):
            weight = {"field": self.held, "closure": weights[2]}.get(route)
            return x * number_in(weight or side_inputs["weight"])

    for layer, weight in zip(model.sublayers, weights, strict=True):
        layer.delta.sublayers.append(Scale(weight if route == "field" else None))
    for weight in weights[3:]:
        check(pj.Jitted(model), X, weight=weight)
        weights[2].label = f"block {number_in(weight)}, renamed"


EDITS = {
    "steer": lambda _: pj.Steer(0.25),
    "rescale": lambda _: pz.nn.ConstantRescale(jnp.float32(0.75)),
    "function": lambda _: pz.nn.Elementwise(_softened),
    "reader": lambda layer: Hook(_reader_of(weights_of(layer))),
    "holder": lambda layer: Hook(_calling, layer),
}


def _softened(x):
    return x / (1 + x * x)


def _calling(x, held):
    return held(x)


def _reader_of(weight):
    return lambda x, _: x + weight.value.data_array.astype(jnp.float32).mean()


positions = st.integers(0, DEPTH - 1)
steps = st.one_of(
    st.tuples(
        st.sampled_from(["between", "inside"]),
        positions,
        st.sampled_from(list(EDITS)),
        positions,
    ),
    st.tuples(st.just("in place"), positions, st.sampled_from(IN_PLACE), positions),
)


def play(steps, calls):
    """Makes models that share blocks, and checks old and new ones after each step."""
    original = chain()
    models = [pj.Jitted(original)]
    count = 0
    for what, position, how, other in steps:
        layers = list(models[other % len(models)].body.sublayers)
        if what == "in place":
            how(original.sublayers[position])
        else:
            edit = EDITS[how](original.sublayers[other])
            old = layers[position]
            if what == "inside" and type(old) is pz.nn.Residual:
                delta = pz.nn.Sequential([*old.delta.sublayers, edit])
                layers[position] = dataclasses.replace(old, delta=delta)
            else:
                layers.insert(position, edit)
        models.append(pj.Jitted(pz.nn.Sequential(layers), reuse=position % 2 == 0))
        for model in models[-1], models[position % len(models)]:
            expected = model.body(X)
            for _ in range(calls):
                assert_same(model(X), expected, tol=1e-3)
            count += calls
    return count


@given(st.lists(steps, min_size=3, max_size=6))
def test_models_that_share_blocks_agree_with_eager(steps):
    play(steps, calls=1)


@pytest.mark.skipif(not CALLS, reason="`make soak` runs it")
@pytest.mark.filterwarnings("always:No difference")
def test_soak_of_shared_blocks():
    counts = []

    @seed(0)
    @settings(max_examples=CALLS // 1000, derandomize=False)
    @given(st.lists(steps, min_size=8, max_size=16))
    def run(steps):
        counts.append((len(steps), play(steps, calls=5)))

    run()
    step_count, call_count = map(sum, zip(*counts, strict=True))
    summary = f"{call_count} calls of {len(counts)} families, with {step_count} steps"
    warnings.warn(f"No difference in {summary}", stacklevel=1)
    assert call_count >= CALLS // 20
