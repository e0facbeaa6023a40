"""Every tool works on every wrapper, and on wrappers inside wrappers."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from penzai import pz
from penzai.models.transformer.model_parts import TransformerBlock

import penzai_jit as pj

from ..helpers import Apply, assert_same, compiles, tokens, transformer

MODEL = transformer(2)


@pz.pytree_dataclass(has_implicitly_inherited_fields=True)
class Doubling(pj.Jitted):
    def __call__(self, /, *args, **kwargs):
        return 2 * super().__call__(*args, **kwargs)


ON_XLA = {
    "Jitted": pj.Jitted,
    "fused": lambda x: pj.Jitted(x, regions=None),
    "reusing": lambda x: pj.Jitted(x, reuse=True),
    "donating": lambda x: pj.Jitted(x, donate_state=True),
    "Jitted(Jitted)": lambda x: pj.Jitted(pj.Jitted(x)),
    "Jitted(Bucketed)": lambda x: pj.Jitted(pj.Bucketed(x)),
    "Jitted(OnNumpy)": lambda x: pj.Jitted(pj.OnNumpy(x)),
}
BUCKETED = {
    "Bucketed": pj.Bucketed,
    "Bucketed(Jitted)": lambda x: pj.Bucketed(pj.Jitted(x)),
    "Bucketed(reusing)": lambda x: pj.Bucketed(pj.Jitted(x, reuse=True)),
    "Bucketed(Bucketed)": lambda x: pj.Bucketed(pj.Bucketed(x, "batch", sizes=(4,))),
}
ON_ADAPTERS = {
    "OnNumpy": pj.OnNumpy,
    "OnTorch": pj.OnTorch,
    "OnNumpy(Jitted)": lambda x: pj.OnNumpy(pj.Jitted(x)),
    "Bucketed(OnNumpy)": lambda x: pj.Bucketed(pj.OnNumpy(x)),
}
WRAPPERS = ON_XLA | BUCKETED | ON_ADAPTERS


def prompts(length):
    ids = np.arange(2 * length, dtype=np.int32).reshape(2, length)
    return pz.nx.wrap(ids, "batch", "seq")


def blocks_of(model):
    return pz.select(model).at_instances_of(TransformerBlock)


def last_logit(logits):
    return logits[{"seq": -1, "vocabulary": 3}].untag("batch").sum().unwrap()


def scaled(block, factor):
    return pz.nn.Sequential([block, pz.nn.ConstantRescale(factor)])


FACTORS = [jnp.float32(0.5), jnp.float32(2)]


def swept(model, x):
    return pj.sweep(
        blocks_of(model), scaled, values=FACTORS, args=(x,), measure=last_logit
    )


def recorded(model, x, **options):
    return pj.record(blocks_of(model), args=(x,), **options)


@pytest.fixture(scope="module")
def eager():
    """What the tools give when every layer runs as plain Python."""
    x = prompts(5)
    with pj.config(enabled=False):
        recording = recorded(MODEL, x, measure=last_logit)
        return recording, swept(MODEL, x)


def assert_same_values(ours, expected):
    for array, other in zip(ours, expected, strict=True):
        assert_same(array.order_like(other), other, 1e-4)


@pytest.mark.costly("Jitted", "Bucketed", "Bucketed(OnNumpy)")
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.torch] * ("Torch" in name))
        for name in WRAPPERS
    ],
)
def test_every_tool(name, eager):
    model = WRAPPERS[name](MODEL)
    x = prompts(5)
    recording, table = eager

    assert pj.explain(model, (x,)).will_trace
    if name in ON_ADAPTERS:
        with pytest.raises(TypeError, match="swap_backend"):
            pj.lower(model, (x,))
    else:
        assert "flops" in model.lower(x).compile().cost_analysis()
        with compiles() as seen:
            model(x)
        assert seen.count == 0
    assert_same_values([model(x)], [recording.result])
    assert not pj.explain(model, (x,)).will_trace
    assert pj.verify(model, (x,)).ok

    ours = recorded(model, x, measure=last_logit)
    assert_same_values(ours.values, recording.values)
    assert_same_values(ours.gradients, recording.gradients)
    assert_same_values(recorded(model, x, result=False).values, recording.values)
    assert_same(swept(model, x), table, 1e-4)

    edited = pj.after(blocks_of(model).pick_nth_selected(1), lambda y: 2 * y)
    assert_same(last_logit(edited(x)), table[{"site": 1, "value": 1}].unwrap(), 1e-4)
    assert pj.unwrap(model) is MODEL
    on_numpy = pj.swap_backend(model, "numpy")
    assert not pz.select(on_numpy).at_instances_of(pj.OnNumpy).is_empty()
    assert_same_values([on_numpy(x)], [recording.result])
    assert type(pickle.loads(pickle.dumps(WRAPPERS[name](abs)))) is type(model)


TOOLS = {
    "call": lambda model, x: model(x),
    "explain": lambda model, x: pj.explain(model, (x,)),
    "lower": lambda model, x: pj.lower(model, (x,)).compile(),
    "record": recorded,
    "record and stop": lambda model, x: recorded(model, x, result=False),
    "sweep": swept,
}


@pytest.mark.costly("Bucketed-record", "Bucketed-sweep")
@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize("name", ["Bucketed", "Bucketed(reusing)"])
def test_a_new_length_of_a_known_size_compiles_nothing(name, tool):
    model = BUCKETED[name](MODEL)
    # The second length compiles the programs that take their scalars as inputs.
    for length in 5, 6:
        TOOLS[tool](model, prompts(length))
    others = [prompts(9), prompts(16)]
    with compiles() as seen:
        for x in others:
            TOOLS[tool](model, x)
    assert seen.count == 0


def test_verify_compiles_none_of_the_wrappers_programs_for_a_new_length():
    model = pj.Bucketed(MODEL)
    model(prompts(6))
    with pj.watch() as log:
        assert pj.verify(model, (prompts(5),)).ok
    assert (log.traces, log.compiles) == (0, 0)


def test_explain_and_lower_take_shapes_and_know_the_buckets():
    model = pj.Bucketed(MODEL)

    def shape_of(length):
        return jax.eval_shape(lambda: tokens(length))

    assert "16x" in pj.lower(model, (shape_of(5),)).as_text()
    assert not pj.explain(model, (shape_of(9),)).will_trace
    assert pj.explain(model, (shape_of(17),)).will_trace
    with_a_mean = pj.Bucketed(Apply(lambda x, *_: x.untag("seq").mean()))
    assert "16x" in pj.lower(with_a_mean, (shape_of(5),)).as_text()


def test_a_sweep_pads_values_that_lie_along_the_axis():
    x = prompts(5)
    masks = [pz.nx.arange("seq", 5) == position for position in range(5)]

    def table(model):
        return pj.sweep(
            blocks_of(model),
            lambda block, mask: pz.nn.Sequential([block, pj.Patch(0.0, mask)]),
            values=masks,
            args=(x,),
            measure=lambda logits: logits[{"vocabulary": 3}],
        )

    assert_same(table(pj.Bucketed(MODEL)), table(pj.Jitted(MODEL)), 1e-4)


def test_bucketed_compiles_a_plain_body_that_it_does_not_pad():
    model = pj.Bucketed(MODEL, sizes=(1, 8))
    with pj.watch() as log:
        assert_same(model(tokens(1)), MODEL(tokens(1)))
    assert log.traces > 0


@pytest.mark.costly
@pytest.mark.parametrize("wrap", [Doubling, lambda x: pj.Bucketed(Doubling(x))])
def test_tools_that_run_a_subclass_use_its_own_call(wrap, eager):
    recording, table = eager
    model = wrap(MODEL)
    x = prompts(5)
    assert_same_values([recorded(model, x).result], [2 * recording.result])
    assert_same(swept(model, x), 2 * table, 1e-4)
