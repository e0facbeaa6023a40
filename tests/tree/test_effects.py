"""V1 effects cross the boundary as if it were not there."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from penzai import pz as pz2
from penzai.deprecated.v1 import pz
from penzai.deprecated.v1.example_models import gemma

import penzai_jit as pj

from ..effects import (
    Ask,
    Count,
    Log,
    LogEffect,
    LogRef,
    Noise,
    ask,
    count,
    log_handler,
    numbers,
    register,
    tell,
)
from ..helpers import assert_same, compiles, static

Jitted = pj.v1.Jitted


def eager(model):
    """The same tree, run eagerly, so that key paths and state names are the same."""

    def call(x):
        with pj.config(enabled=False):
            return model(x)

    return call


def with_everything(body):
    model = pz.de.WithRandomKeyFromArg.handling(body)
    model = pz.de.WithSideInputsFromInputTuple.handling(model, ["offset"])
    model = pz.de.CollectingSideOutputs.handling(model)
    return pz.de.handle_local_states(model, "counts", state_sharing="allowed")


def inputs(state, seed=0, x=None):
    x = numbers() if x is None else x
    return ((x, jax.random.key(seed)), numbers() + seed), state


def group(index=0):
    layers = [
        Noise(),
        tell(f"a{index}"),
        ask(),
        count(),
        Noise(),
        count("shared"),
        tell("b"),
    ]
    return pz.nn.Sequential(layers)


def values_of(result):
    (output, told), state = result
    return output, [(item.tag, item.value) for item in told], list(state.values())


LAYOUTS = {
    "whole": lambda wrap: wrap(pz.nn.Sequential([group(i) for i in range(3)])),
    "each": lambda wrap: pz.nn.Sequential(
        [Noise(), wrap(group(0)), tell(), wrap(group(1))]
    ),
    "nested": lambda wrap: wrap(
        pz.nn.Sequential([group(0), wrap(wrap(group(1))), Noise()])
    ),
}


@pytest.mark.costly
@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "wrap", [Jitted, pj.Jitted, lambda b: Jitted(b, regions=None, donate_state=True)]
)
def test_all_four_effects(layout, wrap):
    model, state = with_everything(LAYOUTS[layout](wrap))
    plain, plain_state = with_everything(LAYOUTS[layout](lambda layer: layer))
    for seed in range(2):
        ours = model(inputs(state, seed))
        expected = plain(inputs(plain_state, seed))
        assert_same(values_of(ours), values_of(expected))
        assert_same(ours, eager(model)(inputs(state, seed)))
        state = ours[1]
        plain_state = expected[1]


@pytest.mark.parametrize("outside", [False, True])
def test_key_paths_lead_to_the_layers_in_the_users_tree(outside):
    body = pz.nn.Sequential([pz.nn.Sequential([tell(i), tell("x")]) for i in range(3)])
    handler = pz.de.CollectingSideOutputs.handling(Jitted(body) if outside else body)
    with pj.watch() as log:
        _, told = (handler if outside else Jitted(handler))(numbers())
    assert any(event.path.endswith(".sublayers[0]") for event in log.events)
    assert [item.tag for item in told] == [0, "x", 1, "x", 2, "x"]
    for item in told:
        assert pz.select(handler.body).at_keypaths([item.keypath]).get().tag == item.tag


def test_the_other_built_in_handlers():
    key = jax.random.key(3)
    body = pz.nn.Sequential(
        [Noise(), Jitted(pz.nn.Sequential([Noise(), ask(), Noise()])), Noise()]
    )
    body = pz.de.WithConstantSideInputs.handling(body, {"offset": numbers()})
    for offset in (5, jnp.array(7)):
        frozen = pz.de.WithFrozenRandomState.handling(body, key, offset)
        assert_same(frozen(numbers()), pj.unwrap(frozen)(numbers()))
    stateful = pz.de.WithStatefulRandomKey.handling(body, key, state_category="rng")
    model, state = pz.de.handle_local_states(stateful, "rng")
    for wrapped in (model, Jitted(model)):
        assert_same(wrapped((numbers(), state)), pj.unwrap(model)((numbers(), state)))


def test_keys_drawn_inside_a_scan():
    @pz.pytree_dataclass
    class Looped(pz.Layer):
        inner: Noise

        def __call__(self, x):
            return self.inner(jax.lax.fori_loop(0, 2, lambda _, y: self.inner(y), x))

    model = pz.de.WithRandomKeyFromArg.handling(Jitted(Looped(Noise())))
    argument = numbers(), jax.random.key(0)
    assert_same(model(argument), pj.unwrap(model)(argument))


def test_side_inputs_that_are_python_values_or_variables():
    @pz.pytree_dataclass(has_implicitly_inherited_fields=True)
    class Branch(Ask):
        def __call__(self, x):
            mode = self.side.ask()
            if isinstance(mode, pz2.StateVariable):
                mode.value += 1
            return x + 1 if mode is True else x * 2 if mode == "double" else x

    body = Jitted(Branch(pz.de.SideInputRequest("mode")))
    model = pz.de.WithSideInputsFromInputTuple.handling(body, ["mode"])
    var = pz2.StateVariable(0)
    for mode in (True, 1, "double", False, var):
        assert_same(model((numbers(), mode)), pj.unwrap(model)((numbers(), mode)))
    assert var.value == 2


@pytest.mark.costly
@pytest.mark.slow
@pytest.mark.parametrize("transform", ["jit", "grad", "vmap"])
def test_under_transformations(transform):
    def run(wrap):
        model, state = with_everything(LAYOUTS["nested"](wrap))

        def call(x):
            return values_of(model(inputs(state, x=x)))

        x = jnp.linspace(0, 1, 3)
        if transform == "grad":
            return jax.grad(
                lambda x: sum(
                    map(jnp.sum, [call(x)[0], call(x)[1][-1][1], *call(x)[2]])
                )
            )(x)

        def arrays(x):
            return [a for a in jax.tree.leaves(call(x)) if not isinstance(a, str)]

        return (
            jax.jit(arrays)(x)
            if transform == "jit"
            else jax.vmap(arrays)(jnp.stack([x, x * 2]))
        )

    assert_same(run(Jitted), run(lambda layer: layer))


def test_new_keys_inputs_and_states_compile_nothing():
    model, state = with_everything(LAYOUTS["whole"](Jitted))
    _, state = model(inputs(state))
    argument = inputs(state, seed=1)
    with compiles() as seen, pj.watch() as log:
        model(argument)
    assert (seen.count, log.traces) == (0, 0)


def test_equal_blocks_share_programs_whatever_their_names():
    def make(i):
        linear = pz.nn.add_parameter_prefix(f"p{i}", pz.nn.Linear.from_config({}, {}))
        body = pz.nn.Sequential(
            [Noise(), ask(f"in{i}"), tell(f"out{i}"), pz.nn.Elementwise(jnp.sin)]
        )
        body = pz.nn.Sequential(
            [
                body,
                lambda x: pz.nx.wrap(x, "x"),
                pz.nn.initialize_parameters(linear, jax.random.key(i)),
            ]
        )
        model = pz.de.WithRandomKeyFromArg.handling(Jitted(body), handler_id=f"rng{i}")
        model = pz.de.WithSideInputsFromInputTuple.handling(
            model, [f"in{i}"], f"side{i}"
        )
        return pz.de.CollectingSideOutputs.handling(model, handler_id=f"collect{i}")

    models = [make(i) for i in range(3)]
    argument = inputs(None)[0]
    with compiles() as seen:
        results = [model(argument) for model in models]
    assert seen.count == 1
    assert_same(results, [eager(model)(argument) for model in models])


def test_a_state_that_is_a_python_integer_compiles_at_most_twice():
    @pz.pytree_dataclass(has_implicitly_inherited_fields=True)
    class Step(Count):
        def __call__(self, x):
            self.state.set(self.state.get() + 1)
            return x * self.state.get()

    request = pz.de.InitialLocalStateRequest(lambda: 0, "steps", "n")
    model, state = pz.de.handle_local_states(Jitted(Step(request)), "steps")
    x = numbers()
    with compiles() as seen:
        for _ in range(4):
            y, state = model((x, state))
    assert (state, y.tolist(), seen.count) == ({"n": 4}, [0, 4, 8], 2)


def test_an_error_in_the_body_passes_through_and_commits_nothing():
    def fail(x):
        raise TypeError("unrelated")

    model, state = with_everything(Jitted(pz.nn.Sequential([group(), fail])))
    with pytest.raises(TypeError) as caught:
        model(inputs(state))
    assert (type(caught.value), str(caught.value)) == (TypeError, "unrelated")
    with pytest.raises(pz.de.UnhandledEffectError):
        Jitted(Noise())(numbers())


def test_a_side_output_without_a_handler_runs_as_eager_and_is_reported():
    body = Jitted(pz.nn.Sequential([tell("logits"), tell("logist")]))
    model = pz.de.CollectingSideOutputs.handling(body, tag="logits")
    assert [item.tag for item in model(numbers())[1]] == ["logits"]
    assert [(e.tag, e.status) for e in pj.effect_report(model)] == [
        ("logits", "crossing"),
        ("logist", "unhandled"),
    ]


def test_effects_that_cannot_cross_and_both_fixes():
    handler, impl_type = log_handler()
    model = handler("log_3fa1", Jitted(pz.nn.Sequential([Log()] * 30)))
    expected = pj.unwrap(model)(numbers())
    with pytest.raises(pj.EffectBoundaryError) as caught, pj.watch() as log:
        model(numbers())
    assert isinstance(caught.value, TypeError)
    assert log.events == []
    assert str(caught.value).splitlines() == [
        "30 effects cannot cross this Jitted.",
        "  LogEffect, handler 'log_3fa1':",
        *(f"    .body.sublayers[{i}].log" for i in range(4)),
        "    and 26 more",
        "Move the handler inside with pj.enclose_handlers(model), "
        "or call pj.register_effect.",
    ]
    assert_same(pj.enclose_handlers(model)(numbers()), expected)
    register(impl_type)
    with pj.watch() as log:
        assert_same(model(numbers()), expected)
    assert log.compiles <= 1


def test_many_handlers_fit_on_one_screen():
    handler, _ = log_handler()
    model = Jitted(pz.nn.Sequential([Log(LogRef(f"h{i % 6}")) for i in range(36)]))
    for i in range(6):
        model = handler(f"h{i}", model)
    with pytest.raises(pj.EffectBoundaryError, match="2 more handlers") as caught:
        model(numbers())
    assert len(str(caught.value).splitlines()) <= 30


def test_effects_error_refuses_even_after_a_carried_call():
    def make(mode):
        return pz.de.WithRandomKeyFromArg.handling(
            Jitted(pz.nn.Sequential([Noise(), Noise()]), effects=mode)
        )

    argument = numbers(), jax.random.key(0)
    expected = make("carry")(argument)
    with pytest.raises(
        pj.EffectBoundaryError, match=r'(?s)RandomEffect.*\[1\]\.rng.*effects="carry"'
    ):
        make("error")(argument)
    enclosed = pj.enclose_handlers(make("error"))
    assert enclosed.effects == "error"
    assert_same(enclosed(argument), expected)
    with pytest.raises(ValueError, match="effects must be"):
        Jitted(Noise(), effects="ignore")


def test_an_effect_behind_a_closure_is_refused():
    @pz.pytree_dataclass
    class Hides(pz.Layer):
        inner: Noise
        fixed: bool = static()

        def __call__(self, x):
            if self.fixed:
                return pj.Jitted(lambda layer, y: layer(y))(self.inner, x)
            return pj.Jitted(lambda y: self.inner(y))(x)

    broken, fixed = (
        pz.de.WithRandomKeyFromArg.handling(Hides(Noise(), f)) for f in (False, True)
    )
    argument = numbers(), jax.random.key(0)
    with pytest.raises(pj.EffectBoundaryError, match="closure variable self"):
        broken(argument)
    assert_same(fixed(argument), eager(broken)(argument))


def test_an_implementation_that_is_plain_data_crosses():
    @pz.pytree_dataclass
    class Constant(pz.Struct, pz.de.EffectRuntimeImpl):
        value: jax.Array

        def ask(self):
            return self.value

        def handler_id(self):
            return "constant"

        @classmethod
        def effect_protocol(cls):
            return LogEffect

    layer = Ask(Constant(numbers()))
    assert_same(Jitted(layer)(numbers()), layer(numbers()))
    with pytest.raises(pj.EffectBoundaryError):
        Jitted(layer, effects="error")(numbers())


def test_register_effect_checks_its_arguments():
    hooks = {"export": id, "rebuild": id, "commit": id}
    with pytest.raises(TypeError, match="EffectRuntimeImpl"):
        pj.register_effect(LogEffect, **hooks)
    with pytest.raises(TypeError, match="commit must be a function"):
        pj.register_effect(log_handler()[1], **hooks | {"commit": None})


def test_verify_sees_through_handlers():
    model, state = with_everything(LAYOUTS["whole"](lambda layer: layer))
    assert pj.verify(Jitted(model), (inputs(state),)).ok

    def two_faced(x):
        return x + isinstance(x, jax.core.Tracer)

    broken = pz.nn.Sequential(
        [group(0), pz.nn.Sequential([*group(1).sublayers, two_faced])]
    )
    model, state = with_everything(broken)
    assert pj.verify(Jitted(model), (inputs(state),)).path.endswith(".sublayers[1]")


@pytest.fixture(scope="module")
def small_gemma():
    config = gemma.model_core.GemmaTransformerConfig(
        num_heads=2,
        embedding_dim=16,
        projection_dim=8,
        single_kv_head=False,
        mlp_hidden_dim=32,
        num_decoder_blocks=3,
        vocab_size=32,
        parameter_dtype="float32",
        activation_dtype="float32",
    )
    model = gemma.model_core.GemmaTransformer.from_config(config)
    return pz.nn.initialize_parameters(model, jax.random.key(0))


def each_block(model):
    return (
        pz.select(model)
        .at_instances_of(gemma.model_core.GemmaTransformerBlock)
        .apply(Jitted)
    )


@pytest.mark.costly
@pytest.mark.parametrize("wrap", [each_block, Jitted])
def test_gemma(small_gemma, wrap):
    x = gemma.model_core.GemmaInputs.from_basic_segments(pz.nx.arange("seq", 5))
    with pj.watch() as log:
        assert_same(wrap(small_gemma)(x), small_gemma(x))
    assert log.traces <= 3
    assert log.compiles <= 4


@pytest.mark.costly
@pytest.mark.slow
@pytest.mark.parametrize("wrap", [each_block, Jitted])
@pytest.mark.parametrize("index", [0, jnp.array(0)])
def test_gemma_with_a_kv_cache(small_gemma, wrap, index):
    sampling = gemma.sampling_mode
    model, state = sampling.GemmaKVCachingTransformer.from_uncached(small_gemma, 8, {})
    ours = expected = dataclasses.replace(state, cache_end_index=index)
    jitted = wrap(model)
    for step in range(4):
        token = pz.nx.arange("seq", 1) + step
        make = sampling.GemmaKVCachingInputs.from_basic_subsegments
        with pj.watch() as log:
            logits, ours = jitted(make(token, ours))
        eager_logits, expected = model(make(token, expected))
        assert_same((logits, ours), (eager_logits, expected))
    assert log.compiles == 0


@pz.pytree_dataclass
class Fold(pz.Layer):
    """Mixes a handler's side outputs or states into its result, in order."""

    body: pz.Layer
    state: dict | None = None

    def __call__(self, x):
        y, extra = self.body(x if self.state is None else (x, self.state))
        for value in (
            [item.value for item in extra] if self.state is None else extra.values()
        ):
            y = y * 3 + value
        return y


def build(recipe, wrap):
    kind, parts = recipe
    leaves = {"noise": Noise, "ask": ask, "tell": tell, "count": lambda: count(parts)}
    if kind in leaves:
        return leaves[kind]()
    body = pz.nn.Sequential([build(part, wrap) for part in parts])
    if kind == "keys":
        return pz.de.WithFrozenRandomState.handling(body, jax.random.key(len(parts)), 2)
    if kind == "inputs":
        return pz.de.WithConstantSideInputs.handling(body, {"offset": numbers() + 5})
    if kind == "outputs":
        return Fold(pz.de.CollectingSideOutputs.handling(body))
    if kind == "states":
        return Fold(*pz.de.handle_local_states(body, "counts", state_sharing="allowed"))
    return wrap(body) if kind == "jitted" else body


recipes = st.recursive(
    st.tuples(
        st.sampled_from(["noise", "ask", "tell", "count"]), st.sampled_from("ab")
    ),
    lambda inner: st.tuples(
        st.sampled_from(
            ["jitted", "jitted", "group", "keys", "inputs", "outputs", "states"]
        ),
        st.lists(inner, min_size=1, max_size=3),
    ),
    max_leaves=6,
)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*traces in a row")
@settings(max_examples=2 * settings.default.max_examples)
@given(
    parts=st.lists(recipes, min_size=1, max_size=3),
    top=st.sampled_from(["jitted", "group"]),
)
def test_random_nestings(parts, top):
    model, state = with_everything(build((top, parts), Jitted))
    plain, _ = with_everything(build((top, parts), lambda layer: layer))
    expected = values_of(plain(inputs(state)))
    assert_same(values_of(model(inputs(state))), expected)
    enclosed = pj.enclose_handlers(model)
    assert pj.handlers_around(enclosed).is_empty()
    assert_same(values_of(enclosed(inputs(state))), expected)
