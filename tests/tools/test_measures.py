"""A measure is compiled with the model only if that cannot be told from outside."""

import functools
import io
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from penzai import pz
from penzai.models.transformer.model_parts import TransformerBlock
from penzai.toolshed.save_intermediates import SaveIntermediate

import penzai_jit as pj
from penzai_jit._xla import compile

from ..helpers import (
    Apply,
    Block,
    assert_same,
    block,
    blocks,
    import_nnx,
    ones,
    tokens,
    transformer,
)

TARGETS, INDICES, CALLS = [1, 2], np.array([0, 3]), 0
SCALES = jnp.array([1.0, 2.0, 3.0])


def swept(measure, model=None, **options):
    site = pz.select(model or blocks(2)).at_instances_of(Block).pick_nth_selected(0)

    def edit(node, scale):
        return pz.nn.Sequential([node, pj.Steer(scale)])

    with pj.watch() as log:
        found = pj.sweep(site, edit, values=SCALES, args=(ones(),), measure=measure)
    is_eager = any(event.kind == "eager" for event in log.events)
    outputs = [site.set(edit(site.get(), x))(ones()) for x in SCALES]
    return found.unwrap("site", "value")[0], outputs, is_eager


def helper(y, power=2):
    found = {}
    found["total"] = sum(y[i] ** power for i in range(3))
    return found["total"] * math.pi


@pytest.mark.parametrize(
    "measure",
    [
        jnp.sum,
        helper,
        functools.partial(helper, power=3),
        lambda y: y[TARGETS[0]] - y[INDICES].mean() + y[np.arange(2)].sum(),
        lambda y: jax.vmap(lambda x: jax.nn.softmax(y)[0] * x)(SCALES).sum(),
        lambda y: 2.0,
        pj.Jitted(lambda y: y[int(np.sqrt(4))]),
    ],
)
def test_a_pure_measure_is_compiled(measure):
    found, outputs, is_eager = swept(measure)
    assert not is_eager
    np.testing.assert_allclose(found, list(map(measure, outputs)), rtol=1e-5)


def counting(y):
    global CALLS
    CALLS += 1
    return y[0] + CALLS * 0


def catching(y):
    try:
        return float(y[0])
    except TypeError:
        return 0.0


@pytest.mark.parametrize(
    "measure",
    [
        counting,
        catching,
        lambda y: float(y[0]),
        lambda y: y[0].item(),
        lambda y: y[0] if y[0] > 0 else -y[0],
        lambda y: np.asarray(y)[0],
        lambda y: len(f"{y}") * 0 + y.block_until_ready()[0] + y.is_deleted(),
        lambda y: y[0] * (type(y) is type(SCALES)),
    ],
)
def test_a_measure_that_needs_values_runs_eagerly(measure):
    found, outputs, is_eager = swept(measure)
    assert is_eager
    np.testing.assert_allclose(found, list(map(measure, outputs)), rtol=1e-5)


def test_side_effects_happen_once_for_each_run_with_real_values():
    seen, table, text, rng = [], {}, io.StringIO(), np.random.default_rng(0)
    append = seen.append

    def storing(y):
        table[len(table)] = y
        return y[0]

    def extending(y):
        alias = seen
        alias += [y]
        return y[0]

    def nested(y):
        return jax.vmap(lambda _: seen.append(y) or y[0])(SCALES)[0]

    for measure in (
        lambda y: seen.append(y) or y[0],
        lambda y: append(y) or y[0],
        lambda y, own=seen: own.append(y) or y[0],
        extending,
        nested,
        storing,
    ):
        seen.clear()
        _, outputs, _ = swept(measure)
        assert_same(seen or list(table.values()), outputs)
    swept(lambda y: print(y, file=text) or y[0])
    assert len(text.getvalue().splitlines()) == 3
    assert len(set(swept(lambda y: rng.normal())[0].tolist())) == 3


def test_a_compiled_measure_is_never_stale():
    gains = [1.0]

    def measure(y):
        return y[0] * gains[0]

    before = swept(measure)[0]
    gains[0] = 2.0
    assert_same(swept(measure)[0], 2 * before)


@pytest.mark.parametrize("wrap", [lambda f: f, pj.Jitted])
@pytest.mark.parametrize("is_stale", [False, True])
def test_a_measure_reads_what_the_run_saved(wrap, is_stale):
    saved = pz.StateVariable(ones() if is_stale else None)
    model = pz.nn.Sequential([block(0), block(1), SaveIntermediate(saved), block(2)])
    measure, old = wrap(lambda y: (saved.value**2).sum() + 0 * y[0]), saved.value
    site = pz.select(model).at(lambda m: m.sublayers[0])
    (slope,) = pj.record(site, args=(ones(),), measure=measure).gradients
    assert saved.value is old
    assert_same(slope, jax.grad(lambda x: (block(1)(x) ** 2).sum())(block(0)(ones())))
    expected = [(block(1)(block(0)(ones()) + x) ** 2).sum() for x in SCALES]
    np.testing.assert_allclose(swept(measure, model)[0], expected, rtol=1e-5)


def test_a_measure_that_would_read_old_nnx_state_is_refused():
    nnx = import_nnx()

    class Keeper(nnx.Module):
        def __init__(self):
            self.inner, self.last = (
                nnx.Linear(4, 4, rngs=nnx.Rngs(0)),
                nnx.Cache(ones()),
            )

        def __call__(self, x):
            self.last[...] = self.inner(x)
            return self.last[...]

    model = Keeper()
    site = pz.select(model).at(lambda m: m.inner)
    given = {"args": (ones(),), "measure": lambda _: model.last[...].sum()}
    with pytest.raises(ValueError, match="NNX Cache"):
        pj.record(site, **given)
    with pytest.raises(ValueError, match="NNX Cache"):
        pj.sweep(site, lambda node, _: node, **given)
    found = pj.record(site, args=(ones(),), measure=lambda y: np.pi * y.sum(0))
    assert_same(found.gradients[0], np.pi * ones())


@pytest.fixture
def programs(monkeypatch):
    """The text of each program that is compiled."""
    texts, original = [], compile.Job.compile

    def spy(job):
        texts.append(job.lowered.as_text())
        return original(job)

    monkeypatch.setattr(compile.Job, "compile", spy)
    return texts


@pytest.mark.costly
@pytest.mark.parametrize("wrap", [pj.Jitted, lambda m: pj.Jitted(pj.Jitted(m))])
def test_the_head_computes_only_what_is_read(programs, wrap):
    model, last = transformer(3, vocab_size=37), pz.nx.wrap(3)
    sites = pz.select(wrap(model)).at_instances_of(TransformerBlock)
    site = sites.pick_nth_selected(1)

    def measure(logits):
        return logits[{"seq": last}][{"vocabulary": 7}].unwrap()

    def edit(node, value):
        return pz.nn.Sequential([node, pj.Steer(value)])

    given = {"args": (tokens(),), "measure": measure}
    table = pj.sweep(site, edit, values=SCALES, **given)
    found = pj.record(site, result=False, **given)
    assert programs
    assert not any("5x37xf32" in text or "37x5xf32" in text for text in programs)
    edited = [pj.unwrap(site.set(edit(site.get(), x))) for x in SCALES]
    expected = [measure(x(tokens())) for x in edited]
    np.testing.assert_allclose(table.unwrap("site", "value")[0], expected, atol=1e-4)
    with pj.config(enabled=False):
        eager = pj.record(site, **given)
    assert found.result is None
    assert_same(
        found.gradients[0].order_like(eager.gradients[0]), eager.gradients[0], 1e-4
    )


WRAPS = [pj.Jitted, pj.OnNumpy, functools.partial(pj.Jitted, regions=None)]


@pytest.mark.parametrize("wrap", [*WRAPS, lambda m: pj.Jitted(pj.Jitted(m))])
def test_a_recording_without_the_result_stops_at_its_last_site(wrap):
    early, late = [], []
    inner = pz.nn.Sequential([block(1), pj.FromNumpy(late.append)])
    layers = [pj.FromNumpy(early.append), block(0), pj.Jitted(inner), block(2)]
    model = wrap(pz.nn.Sequential([*layers, pj.FromNumpy(late.append)]))
    sites = pz.select(model).at_instances_of(Block).pick_nth_selected([0, 1])
    found = pj.record(sites, args=(ones(),), result=False)
    assert_same(found.values, (block(0)(ones()), block(1)(block(0)(ones()))))
    assert (found.result, len(early), late) == (None, 1, [])
    with pytest.raises(TypeError, match="result must be"):
        pj.record(sites, args=(ones(),), result=None)


@pytest.mark.parametrize("wrap", [lambda x: x, pj.Bucketed])
def test_later_blocks_and_the_head_are_not_compiled(programs, wrap):
    model = wrap(pj.Jitted(transformer(4, vocab_size=37)))
    sites = pz.select(model).at_instances_of(pz.nn.Attention)
    found = pj.record(sites.pick_nth_selected(0), args=(tokens(),), result=False)
    assert len(programs) == 2
    whole = pj.record(sites.pick_nth_selected(0), args=(tokens(),))
    assert_same(found.values, whole.values)


def test_a_gradient_goes_back_only_to_the_first_site():
    @jax.custom_vjp
    def one_way(x):
        return x

    one_way.defvjp(lambda x: (x, None), lambda *_: pytest.fail("It went too far."))
    layers = [block(0), Apply(lambda x, *_: one_way(x)), block(1), block(2)]
    site = pz.select(pz.nn.Sequential(layers)).at(lambda m: m.sublayers[2])
    found = pj.record(site, args=(ones(),), measure=jnp.sum, result=False)
    slope = jax.grad(lambda x: block(2)(x).sum())(found.values[0])
    assert_same(found.gradients[0], slope)


def test_selections_of_models_that_differ_in_a_static_are_refused():
    first = blocks(2)
    for scale in 2.0, True:
        other = pz.select(first).at(lambda m: m.sublayers[1])
        other = other.apply(lambda x, s=scale: Block(**vars(x) | {"scale": s}))
        with pytest.raises(ValueError, match="of one model"):
            pj.record([pz.select(first), pz.select(other)], args=(ones(),))
