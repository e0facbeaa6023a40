"""Padding never changes an answer, and a new length compiles nothing."""

import concurrent.futures
import copy

import cloudpickle as pickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import treescope
from hypothesis import given
from hypothesis import strategies as st
from penzai import pz
from penzai.models.transformer import model_parts, sampling_mode
from penzai.toolshed.save_intermediates import SaveIntermediate

import penzai_jit as pj
from penzai_jit._wrappers.bucketed import default_size
from penzai_jit.demo._models import knock_out_head

from ..helpers import (
    Accumulate,
    Apply,
    assert_same,
    compiles,
    tokens,
    transformer,
    values,
)

MODEL = transformer(2)


def ramp(length, axis="seq"):
    return pz.nx.wrap(np.linspace(1, 2, length, dtype=np.float32), axis)


def along(function):
    return lambda x, **_: pz.nx.nmap(function)(x.untag("seq")).tag("seq")


@given(st.integers(1, 10**6))
def test_default_sizes_waste_little(length):
    size = default_size(length)
    assert length <= size <= max(32, 1.5 * length)
    assert default_size(size) == size


def test_new_lengths_compile_nothing():
    model, prompts = pj.Bucketed(pj.Jitted(MODEL)), list(map(tokens, range(1, 17)))
    model(prompts[4])
    with compiles() as seen, pj.config(on_retrace="raise"):
        found = list(map(model, prompts))
    assert seen.count == 0
    whole = MODEL(prompts[-1]).unwrap("seq", "vocabulary")
    for length, logits in enumerate(found, 1):
        assert list(logits.named_shape.items()) == [("seq", length), ("vocabulary", 32)]
        np.testing.assert_allclose(
            logits.data_array, np.array(whole)[:length], atol=1e-4
        )


@pytest.mark.parametrize("site", ["z", "pattern"])
def test_patching_in_a_recording_compiles_nothing_for_a_new_length(site):
    model = pj.Bucketed(MODEL)
    counts = []
    for length in 5, 9:
        other = pz.nx.wrap(np.arange(length, dtype=np.int32)[::-1], "seq")
        where = pz.nx.wrap(np.arange(length) % 2 == 1, "seq")
        with compiles() as seen:
            value = pj.lm.activations(model, other, site, block=0)[site]
            edited = pj.lm.at(model, site, 0).insert_after(pj.Patch(value, where))
            logits = edited(tokens(length))
        counts.append(seen.count)
        assert_same(logits, pj.unwrap(edited)(tokens(length)), tol=1e-4)
    assert counts[1] == 0 < counts[0]


@pytest.mark.parametrize(("values", "masks"), [(5, 5), (5, 3), (7, 5), (5, 16)])
@pytest.mark.costly("5-3")
def test_an_edits_arrays_may_have_the_texts_length_or_another(values, masks):
    batch = pj.lm.Padded(
        pz.nx.stack([tokens(5), tokens(5) + 1], "batch"),
        pz.nx.wrap(np.array([5, 3], np.int32), "batch"),
    )
    where = pz.nx.wrap(np.arange(masks) < 3, "seq")

    def total(vector, wrap, prompt):
        edit = pj.Steer(vector * ramp(16, "embedding"), where=where)
        model = pj.lm.at(MODEL, "resid_post", 0).insert_after(edit)
        return wrap(model)(prompt)[{"seq": 2}].data_array.sum()

    for prompt in tokens(5), batch:
        ours, eager = (
            jax.value_and_grad(total)(ramp(values), wrap, prompt)
            for wrap in (pj.Bucketed, lambda model: model)
        )
        assert_same(ours, eager, tol=1e-4)


def test_it_is_an_ordinary_layer():
    model = pj.Bucketed(pj.Jitted(MODEL), sizes=[12, 8])
    assert (model.sizes, model.metadata, pj.unwrap(model)) == (
        (8, 12),
        MODEL.metadata,
        MODEL,
    )
    assert "pads 'seq'" in treescope.render_to_text(model)
    knock_out_head(model, 0, 0)(tokens(5))
    moved = knock_out_head(model, 1, 0)
    with pj.watch() as log:
        result = moved(tokens(7))
    assert log.compiles == 0
    assert_same(result, pj.unwrap(moved)(tokens(7)), 1e-4)
    assert_same(pickle.loads(pickle.dumps(moved))(tokens(7)), result)
    assert pj.swap_backend(model, "numpy")(tokens(3)).named_shape["seq"] == 3


def test_positions_and_batches_follow():
    ids = pz.nx.wrap(np.arange(10, dtype=np.int32).reshape(5, 2), "seq", "batch")
    positions = pz.nx.wrap(np.array([0, 1, 5, 6, 9], np.int32), "seq")
    ours = pj.Bucketed(pj.Jitted(MODEL))(ids, token_positions=positions)
    assert_same(ours, MODEL(ids, token_positions=positions), 1e-4)


def test_saved_activations_are_cropped_and_cost_no_traces():
    saved = [pz.StateVariable(None) for _ in range(2)]
    blocks = pz.select(MODEL).at_instances_of(model_parts.TransformerBlock)
    plain = blocks.pick_nth_selected(1).insert_after(SaveIntermediate(saved[0]))
    softmax = pz.select(plain).at_instances_of(pz.nn.Softmax).pick_nth_selected(0)
    plain = softmax.insert_after(SaveIntermediate(saved[1]))
    model = pj.Bucketed(pj.Jitted(plain))
    model(tokens(3)), model(tokens(4))
    with pj.config(on_retrace="raise"):
        for length in (9, 2, 7):
            model(tokens(length))
    ours = [x.value for x in saved]
    plain(tokens(7))
    assert_same(ours, [x.value for x in saved], 1e-4)


def mean(x):
    return x.untag("seq").mean()


BODIES = {
    "cumsum": along(jnp.cumsum),
    "shift": along(lambda x: jnp.log(x)[1:]),
    "triangle": along(lambda x: x + np.tril(np.ones((len(x), len(x)))) @ jnp.log(x)),
    "tree": lambda x: {"first": x[{"seq": 0}], "plain": x.unwrap("seq"), "name": "a"},
    "outer": lambda x: x.untag("seq").tag("other") * x,
    "mean": mean,
    "last": lambda x: (x, x[{"seq": -1}]),
    "write to the last": lambda x: x.at[{"seq": -1}].add(10.0),
    "huge output": lambda x: mean(x) * jnp.array([1.0, 0]) - jnp.array([0, 1e9]),
    "reshape": along(lambda x: jnp.outer(x, x).reshape(-1, len(x), 1).sum((0, 2))),
    "empty part": along(lambda x: jnp.hstack(jnp.split(x[:, None], [1], 1))[:, 0]),
    "roll": along(lambda x: jnp.roll(x, -1)),
    "length": lambda x: (x / x.named_shape["seq"], x.named_shape["seq"]),
    "branch": lambda x: x * 2 if x.named_shape["seq"] == 5 else x + 1,
}


@pytest.mark.parametrize("wrap", [pj.Jitted, pj.OnNumpy, lambda f: f])
@pytest.mark.parametrize("name", BODIES)
def test_any_body_gives_its_own_answer(name, wrap):
    model = pj.Bucketed(wrap(BODIES[name]))
    for length in (1, 2, 5, 16, 19):
        assert_same(model(ramp(length)), BODIES[name](ramp(length)))


@pytest.mark.parametrize("name", ["cumsum", "mean", "write to the last", "triangle"])
def test_lengths_of_a_users_body_share_programs(name):
    model, inputs = pj.Bucketed(pj.Jitted(BODIES[name])), [*map(ramp, range(5, 17))]
    for x in inputs[:3]:  # The first programs keep their constants.
        model(x)
    with compiles() as seen, pj.config(on_retrace="raise"):
        for x in inputs:
            model(x)
    assert seen.count == 0


def test_a_dependence_that_the_first_call_hides():
    share = pz.Parameter(value=jnp.float32(0), label="share")
    body = Apply(lambda x, a, _: x - a.value * mean(x), share)
    model = pj.Bucketed(pj.Jitted(body))
    for share.value in (0.0, 1.0):
        assert_same(model(ramp(5)), body(ramp(5)))


def without_masks(model):
    masks = pz.select(model).at_instances_of(pz.nn.ApplyCausalAttentionMask)
    return masks.remove_from_parent()


def after_block(layer):
    blocks = pz.select(MODEL).at_instances_of(model_parts.TransformerBlock)
    return blocks.pick_nth_selected(0).insert_after(layer)


def after_softmax(layer):
    return pz.select(MODEL).at_instances_of(pz.nn.Softmax).insert_after(layer)


@pytest.mark.costly
@pytest.mark.parametrize(
    "make",
    [
        lambda: without_masks(MODEL),
        lambda: after_block(pz.nn.Softmax("seq")),
        lambda: after_block(pz.nn.Standardize("seq")),
        lambda: after_block(pz.nn.Elementwise(jnp.sqrt)),
        lambda: after_block(pj.Steer(ramp(4), positions=slice(1, None))),
        lambda: after_block(Apply(lambda x, *_: x - mean(x))),
        lambda: after_softmax(pj.Patch(0.25)),
        lambda: transformer(2, use_layer_stack=True),
    ],
)
def test_edited_transformers(make):
    body = make()
    model = pj.Bucketed(pj.Jitted(body))
    for length in (4, 7):
        assert_same(model(tokens(length)), pj.Jitted(body)(tokens(length)), 1e-4)


def test_a_users_edit_leaves_the_blocks_their_shared_program():
    model = pj.Bucketed(pj.Jitted(after_block(Apply(lambda x, *_: x - mean(x)))))
    prompts = list(map(tokens, range(3, 9)))
    with pj.watch() as first:
        model(prompts[0])
    model(prompts[1]), model(prompts[2])
    with compiles() as seen:
        for prompt in prompts:
            model(prompt)
    assert (first.compiles, seen.count) == (4, 0)


def test_padding_on_the_left_by_positions():
    positions = pz.nx.wrap(np.array([-1, -1, 0, 1, 2], np.int32), "seq")
    ours = pj.Bucketed(pj.Jitted(MODEL))(tokens(5), token_positions=positions)
    assert_same(ours, MODEL(tokens(5), token_positions=positions), 1e-4)


@pytest.mark.costly
@pytest.mark.torch
@pytest.mark.hub
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_model_that_amplifies_rounding(dtype):
    def log_softmax(logits, **_):
        rows = logits.astype(jnp.float32).untag("vocabulary")
        return pz.nx.nmap(jax.nn.log_softmax)(rows).tag("vocabulary")

    model = pj.lm.load("EleutherAI/pythia-14m", dtype=dtype)
    jitted = pj.Jitted(pz.nn.Sequential([model, log_softmax]))
    ids = pz.nx.wrap(np.random.default_rng(0).integers(0, 49152, 40, np.int32), "seq")
    ours, plain = (
        f(ids).unwrap("seq", "vocabulary") for f in (pj.Bucketed(jitted), jitted)
    )
    assert (jnp.exp(plain) * (plain - ours)).sum(1).mean() < 0.05


def test_a_hook_runs_once_on_the_real_positions():
    seen = []
    hook = pj.FromNumpy(lambda x: seen.append(x.shape), axes=["seq", "embedding"])
    model = pj.Bucketed(pj.Jitted(after_block(hook)))
    place = r"at \.body\.body\.sublayers\[\d\], at FromNumpy"
    with pytest.warns(UserWarning, match=place) as caught:
        found = [model(tokens(length)) for length in (3, 5)]
    assert (len(caught), seen) == (1, [(3, 16), (5, 16)])
    assert_same(found[1], MODEL(tokens(5)), 1e-4)


@pytest.mark.parametrize(
    ("body", "what"),
    [
        (along(lambda x: jnp.sort(-x)), "`sort`"),
        (along(lambda x: x[::2]), "`(slice|gather|iota)`"),
        (along(lambda x: jax.random.normal(jax.random.key(0), x.shape) * x), "random"),
        (along(lambda x: jax.lax.scan(lambda c, y: (c * y,) * 2, 1.0, x)[1]), "scan"),
    ],
)
def test_what_cannot_be_padded_warns_once(body, what):
    model = pj.Bucketed(pj.Jitted(body))
    with pytest.warns(UserWarning, match=f"cannot pad 'seq'.*{what}") as caught:
        for length in (5, 7):
            assert_same(model(ramp(length)), body(ramp(length)))
    assert len(caught) == 1


@pytest.mark.costly
@pytest.mark.parametrize("donates", [False, True])
def test_a_cache_gets_only_the_real_tokens(donates):
    cached = sampling_mode.KVCachingTransformerLM.from_uncached(MODEL, 64, {})
    eager = copy.deepcopy(cached)
    model = pj.Bucketed(pj.Jitted(cached, donate_state=donates))
    with pytest.warns(UserWarning, match="cannot pad"):
        for length in (3, 2):
            assert_same(model(tokens(length)), eager(tokens(length)), 1e-4)
    assert_same(values(cached), values(eager), 1e-4)


def test_a_body_that_changes_is_traced_again():
    later = [0]
    body = along(lambda x: x + later[0] * x.sum())
    model = pj.Bucketed(pj.Jitted(body))
    for later[0] in (0, 1):
        assert_same(model(ramp(3)), body(ramp(3)))


@pytest.mark.parametrize("body", [along(jnp.cumprod), pz.nn.Elementwise(jnp.tanh)])
def test_a_call_counts_once(body):
    seen = []
    with pj.config(post_hook=lambda _, y: seen.append(y)), pj.watch() as log:
        result = pj.Bucketed(pj.Jitted(body))(ramp(3))
    assert (log.calls, seen) == (1, [result])


def test_threads_lose_no_count():
    def count(x, calls, _):
        calls.value += 1
        return x

    calls = pz.StateVariable(jnp.int32(0))
    model, inputs = pj.Bucketed(pj.Jitted(Apply(count, calls))), [ramp(3), ramp(5)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        found = list(pool.map(model, inputs * 400))
    assert calls.value == 800
    assert [y.named_shape["seq"] for y in found] == [3, 5] * 400


def test_two_axes():
    x = ramp(3) * ramp(5, "time")
    body = lambda x: x - mean(x) * x.untag("time").max()  # noqa: E731
    assert_same(pj.Bucketed(pj.Bucketed(pj.Jitted(body), "time"))(x), body(x))


def test_state_is_written_once():
    calls = Accumulate(pz.StateVariable(jnp.zeros(2)))
    model = pj.Bucketed(
        pj.Jitted(Apply(lambda x, f, _: x * f(1.0)[0], calls), donate_state=True)
    )
    assert_same([model(ramp(n)) for n in (3, 5)], [ramp(3) * 2, ramp(5) * 4])


def test_an_array_in_the_body_is_padded_too():
    held = pz.StateVariable(ramp(3))
    adds = Apply(lambda x, y, _: x + y, ramp(3))
    assert_same(pj.Bucketed(pj.Jitted(adds))(ramp(3)), ramp(3) * 2)
    assert_same(pj.Bucketed(pj.Jitted(Accumulate(held)))(ramp(3)), ramp(3) * 4)
    assert_same(held.value, ramp(3) * 2)


@jax.custom_vjp
def centred_gradient(x):
    return x


centred_gradient.defvjp(lambda x: (x, None), lambda _, g: (g - g.mean(),))


@pytest.mark.parametrize(
    "function",
    [
        lambda w, x, positions: w * x / (positions + 1),
        lambda w, x, _: pz.nx.nmap(jnp.sqrt)(w * x) * mean(x * w),
        lambda w, x, _: along(centred_gradient)(w * x) * x,
        lambda w, x, _: pz.nx.nmap(jax.checkpoint(jax.nn.relu))(w * x - 3),
    ],
)
def test_gradients(function):
    def loss(w, model):
        y = model(w, ramp(5), pz.nx.arange("seq", 5))
        return (y**2).data_array.sum()

    ours = jax.grad(loss)(2.0, pj.Bucketed(pj.Jitted(function)))
    assert_same(ours, jax.grad(loss)(2.0, function))


@pytest.mark.slow
def test_a_transformers_gradients():
    def loss(params, model, length):
        logits = pz.bind_variables(model, params)(tokens(length))
        return (logits**2).data_array.mean()

    model, params = pz.unbind_params(pj.Bucketed(pj.Jitted(MODEL)), freeze=True)
    jax.grad(loss)(params, model, 3)
    with pj.watch() as log:
        ours = jax.grad(loss)(params, model, 6)
    assert (log.compiles, log.traces) == (0, 0)
    assert_same(ours, jax.grad(loss)(params, model.body, 6), 1e-4)


def test_under_transformations():
    body = Apply(lambda x, w, _: along(jnp.cumsum)(x * w), jnp.float32(2))

    def loss(model, x):
        return (model(x) ** 2).data_array.sum()

    model, grad = pj.Bucketed(pj.Jitted(body)), jax.grad(loss, (0, 1))
    grad(model, ramp(3))
    with pj.watch() as log:
        ours = grad(model, ramp(5))
    assert log.compiles == 0
    assert_same(jax.tree.leaves(ours), jax.tree.leaves(grad(body, ramp(5))))
    assert_same(jax.jit(loss)(model, ramp(5)), loss(body, ramp(5)))
    assert_same(pj.Jitted(model)(ramp(5)), body(ramp(5)))


def test_a_committed_input_keeps_its_device():
    device = jax.devices("cpu")[2]
    result = pj.Bucketed(pj.Jitted(lambda x: x + 1), "time")(
        jax.device_put(ramp(3, "time"), device)
    )
    assert (result.data_array.devices(), result.data_array.committed) == (
        {device},
        True,
    )


def test_many_lengths_get_a_warning_that_names_it():
    model = pj.Jitted(lambda x: x * 3)
    with pytest.warns(UserWarning, match=r"pj.Bucketed\(model, 'time'\)") as caught:
        for length in range(1, 9):
            model(ramp(length, "time"))
    assert len(caught) == 1
    for length in (9, 17, 33, 49, 65, 97, 129, 256, 257):
        pj.Bucketed(model, "time")(ramp(length, "time"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pj.Bucketed(3), "must be callable"),
        (lambda: pj.Bucketed(abs, 0), "axis must be"),
        (lambda: pj.Bucketed(abs, sizes=[]), "sizes must be"),
        (lambda: pj.Bucketed(abs, sizes=[0, 4]), "sizes must be"),
        (lambda: pj.Bucketed(abs, sizes=4), "sizes must be"),
        (lambda: pj.Bucketed(abs, sizes=[4])(ramp(5)), "largest of sizes is 4"),
        (lambda: pj.Bucketed(abs)(jnp.ones(3)), "no argument has that axis"),
        (lambda: pj.Bucketed(max)(ramp(2), y=ramp(3)), "argument y has 3"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
