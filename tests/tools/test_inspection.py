"""`watch`, `explain`, `verify` and `lower`."""

import dataclasses
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from penzai import pz

import penzai_jit as pj

from ..helpers import (
    Accumulate,
    Apply,
    assert_same,
    block,
    compiles,
    ones,
    static,
    tokens,
    transformer,
    values,
)

GAIN = 2


@pz.pytree_dataclass
class Norm(pz.nn.Layer):
    eps: float = static()

    def __call__(self, x, **side_inputs):
        return x / (x * x + self.eps) * GAIN


def normed(eps=1e-5):
    layers = [pz.nn.Residual(Norm(eps if i == 3 else 1e-5)) for i in range(4)]
    return pj.Jitted(pz.nn.Sequential(layers))


def seq(size=16, dtype=np.float32):
    return pz.nx.wrap(np.ones(size, dtype), "seq")


def test_the_log_agrees_with_jax():
    jitted, x = pj.Jitted(transformer()), tokens()
    with compiles() as seen, pj.watch() as outer:
        jitted(x)
        with pj.watch() as inner:
            jitted(x)
    assert (outer.calls, outer.traces, outer.compiles) == (2, 3, seen.count)
    assert (inner.calls, inner.events) == (1, [])
    assert {event.path for event in outer.events} == {
        ".body",
        ".body.body.sublayers[1]",
    }
    assert all(event.reason and event.seconds > 0 for event in outer.events)
    assert str(outer).startswith("calls: 2, traces: 3, compiles: 3\n  trace")
    jitted(tokens(2))
    assert outer.calls == 2


def test_the_log_has_compiles_for_a_new_device_but_not_other_peoples():
    jitted = pj.Jitted(jnp.sin)
    jitted(ones())
    x = jax.device_put(ones(), jax.devices("cpu")[1])
    with pj.watch() as log:
        jax.jit(lambda x: x * 3)(x)
        jitted(x)
    assert [(e.kind, "devices" in e.reason) for e in log.events] == [("compile", True)]


def with_layer(model, layer):
    return dataclasses.replace(
        model, body=pz.nn.Sequential([model.sublayers[0], layer, *model.sublayers[1:]])
    )


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: (normed(1e-6), seq()), ".body.sublayers[3].delta.eps: 1e-05 -> 1e-06"),
        (lambda: (normed(), seq(17)), "argument axis seq: 16 -> 17"),
        (lambda: (normed(), seq(dtype=np.int32)), "argument dtype: float32 -> int32"),
        (
            lambda: (normed(), seq().untag("seq").tag("x")),
            "argument axes: ('seq',) -> ('x',)",
        ),
        (
            lambda: (with_layer(normed(), Norm(1.0)), seq()),
            ".body.sublayers[1]: Norm inserted",
        ),
    ],
)
def test_reasons(make, reason):
    assert str(pj.explain(normed(), (seq(),))) == "This call will trace:\n  first call"
    normed()(seq())
    assert not pj.explain(normed(), (seq(),)).will_trace
    jitted, x = make()
    with pj.watch() as log, compiles() as seen:
        explanation = pj.explain(jitted, (x,))
    assert (log.events, seen.count) == ([], 0)
    assert explanation.will_trace
    assert explanation.reasons == (reason,)
    with pj.watch() as log:
        jitted(x)
    assert [e.reason for e in log.events if e.kind == "trace"][-1] == reason


def test_reasons_outside_the_tree(monkeypatch):
    jitted, x = normed(), seq()
    jitted(x, train=True)

    def reasons(**kwargs):
        return pj.explain(jitted, (x,), kwargs or {"train": True}).reasons

    assert reasons(train=False) == ("argument train: True -> False",)
    assert reasons(other=1) == ("arguments: (_, train=_) -> (_, other=_)",)
    with jax.enable_x64(True):
        assert reasons() == ("64-bit mode turned on",)
    with jax.default_matmul_precision("highest"):
        assert reasons() == ("jax_default_matmul_precision: None -> 'highest'",)
    with pj.config(extra_key=1):
        assert reasons() == ("extra_key: None -> 1",)
    with pj.config(enabled=False):
        assert not pj.explain(jitted, (seq(3),)).will_trace
    monkeypatch.setitem(globals(), "GAIN", 3)
    assert reasons() == ("global GAIN: 2 -> 3",)


def test_a_reason_reaches_into_a_static_object():
    options = {"sizes": [1, 2]}
    jitted = pj.Jitted(Apply(lambda x, *_: x, None, options))
    jitted(ones())
    options["sizes"][1] = 5
    assert pj.explain(jitted, (ones(),)).reasons == (".body.fixed['sizes'][1]: 2 -> 5",)


def test_the_nearest_signature_is_not_always_the_last():
    normed()(seq()), normed(0.5)(seq(3, np.int32))
    assert pj.explain(normed(), (seq(17),)).reasons == ("argument axis seq: 16 -> 17",)


def test_a_static_that_keeps_changing_gets_one_warning():
    def times(x, k, _):
        return x * k

    with pytest.warns(
        UserWarning, match=r"\.body\.leaf has changed.*jnp.asarray"
    ) as caught:
        for k in range(12):
            pj.Jitted(Apply(times, k))(ones())
    assert [warning.filename for warning in caught] == [__file__]

    with pj.watch() as log:  # The fix.
        for k in range(12):
            pj.Jitted(Apply(times, jnp.asarray(k)))(ones())
    assert log.traces == 1


def test_a_float_is_warned_of_only_if_it_keeps_compiling():
    with warnings.catch_warnings(action="error"):
        for k in range(8):
            pj.Jitted(jnp.multiply)(ones(), k / 3)
    resize = pj.Jitted(lambda k: jnp.zeros(int(k)))
    with pytest.warns(UserWarning, match="argument has changed"):
        for k in range(8):
            resize(float(k))


@pytest.mark.parametrize("tool", [pj.explain, pj.verify, pj.lower])
def test_tools_check_their_arguments(tool):
    jitted = pj.Jitted(jnp.sin)
    for args in (ones(), [ones()]):
        with pytest.raises(TypeError, match=r"\(layer, \(x,\)\)"):
            tool(jitted, args)
    with pytest.raises(TypeError, match="kwargs must be a dict"):
        tool(jitted, (), [1])
    with pytest.raises(TypeError, match="Wrap it first"):
        tool(jnp.sin, (ones(),))
    assert repr(tool(jitted, (ones(),)))


@pytest.mark.parametrize("start", [np.float64(1.7e9), np.float64(0)])
def test_verify_shows_what_narrowing_costs(start):
    elapsed, times = pj.Jitted(lambda x: x["t"] - x["t"][0]), start + np.arange(4.0)
    outcome = pj.verify(elapsed, ({"t": times},))
    assert outcome.ok == (start == 0)
    assert outcome.ok or "narrows argument['t'] (float64)" in outcome.detail
    with jax.enable_x64(True):
        assert pj.verify(elapsed, ({"t": times},))


def test_verify_changes_no_state():
    stream = pz.RandomStream.from_base_key(jax.random.key(0))
    model = pz.nn.Sequential([Accumulate(pz.StateVariable(ones())), block(), block(1)])
    before = values((model, stream))

    def body(x, model, _):
        return model(x[0]), x[1].next_key()

    jitted = pj.Jitted(Apply(body, pj.Jitted(model)), donate_state=True)
    outcome = pj.verify(jitted, ((ones(), stream),))
    assert outcome
    assert outcome.ok
    assert outcome.path is None
    assert outcome.max_error < 1e-5
    after = values((model, stream))
    assert all(
        a is b and not a.is_deleted() for a, b in zip(after, before, strict=True)
    )


def two_faced(x, gap, _):
    return x + gap * isinstance(x, jax.core.Tracer)


@pytest.mark.parametrize("nested", [False, True])
def test_verify_names_the_first_region_that_differs(nested):
    model = pz.nn.Sequential([Apply(two_faced, gap) for gap in (0.0, 0.5, 0.25)])
    jitted = pj.Jitted(pz.nn.Residual(pj.Jitted(model)) if nested else model)
    outcome = pj.verify(jitted, (ones(),))
    assert (outcome.ok, outcome.max_error) == (False, 0.75)
    assert outcome.path == (".body.delta" if nested else "") + ".body.sublayers[1]"
    assert outcome.path in repr(outcome)
    assert pj.verify(jitted, (ones(),), atol=1).ok
    assert pj.verify(jitted, (ones(),), rtol=1, atol=0).ok


@pytest.mark.parametrize(
    ("body", "error"),
    [
        (lambda x: two_faced(x.astype(int) * 10**6, 1, None), 1),
        (lambda x: x * (np.nan if isinstance(x, jax.core.Tracer) else 1), np.inf),
        (lambda x: (x, isinstance(x, jax.core.Tracer)), np.inf),
        (lambda x: [x] * (1 + isinstance(x, jax.core.Tracer)), np.inf),
        (
            Apply(
                lambda x, v, _: v.set_value(two_faced(x, 2, None)), pz.StateVariable(0)
            ),
            2,
        ),
    ],
)
def test_verify_notices(body, error):
    outcome = pj.verify(pj.Jitted(body), (ones(),))
    assert (outcome.ok, outcome.max_error, outcome.path) == (False, error, ".body")


@pytest.mark.slow
def test_verify_accepts_matching_nans_and_bfloat16_rounding():
    assert (
        pj.verify(pj.Jitted(lambda x: (x * np.nan, x / 0, x[:0])), (ones(),)).max_error
        == 0
    )
    model = transformer(parameter_dtype=jnp.bfloat16, activation_dtype=jnp.bfloat16)
    assert pj.verify(pj.Jitted(model), (tokens(),)).ok


def test_lower_takes_abstract_shapes_and_compiles_ahead():
    model, x = pz.freeze_params(transformer(4)), tokens()
    abstract = jax.eval_shape(lambda: (pj.Jitted(model), x))
    with compiles() as seen:
        lowering = pj.lower(abstract[0], (abstract[1],))
        assert "dot_general" in lowering.as_text()
    assert seen.count == 0
    assert [len(program.paths) for program in lowering.programs] == [1, 4, 1]
    assert not any(program.is_compiled for program in lowering.programs)
    assert lowering.compile() is abstract[0]
    with compiles() as seen, pj.watch() as log:
        result = pj.Jitted(model)(x)
    assert (seen.count, log.traces) == (0, 0)
    assert_same(result, model(x))


def test_lower_gives_cost_and_memory():
    weights = jax.ShapeDtypeStruct((8, 8), jnp.float32)
    layer = Apply(lambda x, w, _: x @ w, weights)
    lowering = pj.lower(pj.Jitted(pz.nn.Sequential([layer] * 3)), (weights,))
    (program,) = lowering.programs
    assert program.cost_analysis()["flops"] == 2 * 8**3
    assert lowering.cost_analysis()["flops"] == 3 * 2 * 8**3
    assert program.memory_analysis().output_size_in_bytes == 8 * 8 * 4


def test_verify_refuses_a_reference():
    def bump(ref):
        ref[...] += 1
        return ref[...]

    with pytest.raises(TypeError, match="new_ref"):
        pj.verify(pj.Jitted(bump), (jax.new_ref(ones()),))
    assert pj.verify(pj.Jitted(lambda x: bump(jax.new_ref(x))), (ones(),)).ok
