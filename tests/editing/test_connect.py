"""`pj.connect_effects`. The oracle is a model built that way from the start."""

import pickle

import hypothesis
import jax
import pytest
from hypothesis import strategies as st
from penzai.deprecated.v1 import pz
from penzai.deprecated.v1.example_models import gemma

import penzai_jit as pj

from ..effects import Log, Noise, ask, count, log_handler, numbers, register, tell
from ..helpers import assert_same

Jitted, Sequential = pj.v1.Jitted, pz.nn.Sequential

LAYERS = {
    "noise": lambda name: Noise(),
    "ask": lambda name: ask("a"),
    "ask another": lambda name: ask("b"),
    "tell": tell,
    "count": count,
}
KINDS = st.lists(st.sampled_from(list(LAYERS)), max_size=3)


def layers(kinds, prefix):
    return [LAYERS[kind](f"{prefix} {i}") for i, kind in enumerate(kinds)]


def with_inner_handlers(body):
    body = pz.de.WithConstantSideInputs.handling(body, {"a": numbers() + 5}, "inner a")
    return pz.de.WithFrozenRandomState.handling(
        body, jax.random.key(1), handler_id="inner keys"
    )


def with_handlers(body):
    given = {"a": numbers(), "b": -numbers()}
    body = pz.de.WithConstantSideInputs.handling(
        body, given, "inputs", keep_unused=True
    )
    body = pz.de.WithFrozenRandomState.handling(
        body, jax.random.key(0), handler_id="keys"
    )
    body = pz.de.CollectingSideOutputs.handling(body, handler_id="outputs")
    return pz.de.handle_local_states(body, category="counts", handler_id="states")


def two_calls(model, states):
    found = []
    for _ in range(2):
        (result, outputs), states = model((numbers(), states))
        found.append((result, {x.tag: x.value for x in outputs}, dict(states)))
    return jax.tree.map(lambda x: x.tolist(), found)


def group(name, parts):
    return pz.nn.NamedGroup(name, parts)


def at_group(model, name):
    groups = pz.select(model).at_instances_of(pz.nn.NamedGroup)
    return groups.where(lambda x: x.name == name).at(lambda x: x.sublayers)


@hypothesis.settings(max_examples=25)
@hypothesis.given(KINDS, KINDS, KINDS, KINDS, st.booleans(), st.booleans())
def test_an_edited_model_is_as_one_built_that_way(
    outer, inner, new_outer, new_inner, is_nested, is_wrapped
):
    def build(more_outer, more_inner):
        inside = group("inner", [*layers(["ask", *inner], "inner"), *more_inner])
        inside = Jitted(inside) if is_wrapped else inside
        inside = with_inner_handlers(inside) if is_nested else inside
        outside = group("outer", [*layers(outer, "outer"), *more_outer])
        return with_handlers(Jitted(Sequential([outside, inside])))

    added = {"outer": layers(new_outer, "x"), "inner": layers(new_inner, "y")}
    model, states = build([], [])
    for name, more in added.items():
        model = at_group(model, name).apply(lambda old, more=more: [*old, *more])
    model = pj.connect_effects(model)
    assert {x.status for x in pj.effect_report(model)} <= {"contained", "crossing"}
    assert two_calls(model, states) == two_calls(*build(*added.values()))


def test_a_block_taken_from_under_its_handlers():
    def block():
        return group("block", [Noise(), ask("a"), tell("t")])

    taken = with_inner_handlers(block()).body.body
    assert [x.status for x in pj.effect_report(taken)][:2] == ["broken"] * 2
    assert pj.connect_effects(taken) == block()
    model, states = with_handlers(Jitted(group("slot", [])))
    model = pj.connect_effects(at_group(model, "slot").set([taken]))
    assert two_calls(model, states) == two_calls(*with_handlers(block()))


def test_a_new_state_pickles_and_an_unnamed_one_gets_a_name():
    model, states = with_handlers(group("all", [count()]))
    edited = at_group(model, "all").apply(lambda old: [count(), *old])
    model = pickle.loads(pickle.dumps(pj.connect_effects(edited)))
    found = two_calls(Jitted(model), states)
    expected = two_calls(*with_handlers(group("all", [count(), count()])))
    assert [x[0] for x in found] == [x[0] for x in expected]
    assert len(found[1][2]) == 2


def test_what_no_handler_takes_stays_in_the_report():
    model, _ = with_handlers(group("all", [count("c")]))
    other = pz.de.InitialLocalStateRequest(numbers, "another category")
    edited = at_group(model, "all").apply(lambda x: [*x, ask("unknown"), Log(), other])
    report = pj.effect_report(pj.connect_effects(edited))
    assert [x.status for x in report][1:] == ["unhandled", "broken", "unhandled"]


def test_the_report_says_what_a_wrapper_will_refuse_and_its_fixes_work():
    with_log, impl = log_handler()
    model = with_log("log_3fa1", Jitted(Log()))
    report = pj.effect_report(model)
    assert report[0].status == "refused"
    assert "enclose_handlers" in str(report)
    with pytest.raises(pj.EffectBoundaryError):
        model(numbers())
    assert pj.effect_report(pj.enclose_handlers(model))[0].status == "contained"
    register(impl)
    assert pj.effect_report(model)[0].status == "crossing"
    assert_same(model(numbers())[0], numbers() + 1)


def test_the_report_of_a_transformer_fits_a_terminal():
    sizes = dict.fromkeys(["num_heads", "num_decoder_blocks"], 2)
    sizes |= dict.fromkeys(["embedding_dim", "projection_dim", "mlp_hidden_dim"], 4)
    config = gemma.model_core.GemmaTransformerConfig(
        **sizes,
        single_kv_head=False,
        vocab_size=8,
        parameter_dtype="float32",
        activation_dtype="float32",
    )
    model = gemma.model_core.GemmaTransformer.from_config(config)
    blocks = pz.select(model).at_instances_of(gemma.model_core.GemmaTransformerBlock)
    for tree in blocks.apply(Jitted), blocks.get_sequence():
        lines = str(pj.effect_report(tree)).splitlines()
        assert len(lines) > 6
        assert max(map(len, lines)) <= 80
