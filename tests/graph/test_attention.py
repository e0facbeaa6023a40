"""Attention in tiles, against the unwrapped code. Most tests make the tiles tiny."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from penzai import pz

import penzai_jit as pj
from penzai_jit._base.tracebacks import warned
from penzai_jit._graph.passes import attention
from penzai_jit._graph.passes.attention import fused, tiles

from ..helpers import assert_same, check, compiles, largest_temporaries, transformer
from ..xla.test_sharding import mesh_of, sharded

HIDDEN = np.float32(-2e38)


@pytest.fixture
def rewritten(monkeypatch):
    """The attentions that have been given another form."""
    attentions = []
    replacement = attention._replacement

    def spy(candidate, *, is_final):
        new = replacement(candidate, is_final=is_final)
        if new:
            attentions.append(candidate)
        return new

    monkeypatch.setattr(attention, "_replacement", spy)
    return attentions


@pytest.fixture
def tiled(monkeypatch, rewritten):
    limits = {"MIN_SCORES": 16, "MIN_QUERIES": 3, "MIN_KEYS_TO_SKIP": 8}
    for name, value in {**limits, "CPU_TILE": 40, "ACCELERATOR_TILE": 40}.items():
        monkeypatch.setattr(tiles, name, value)
    return rewritten


def arrays(*shapes, dtype="float32"):
    random = np.random.default_rng(0)
    return [jnp.asarray(random.normal(size=shape).astype(dtype)) for shape in shapes]


def causal(count):
    return np.tri(count, dtype=bool)


def attend(q, k, v, mask, edit=lambda x: x, fill=HIDDEN):
    scores = jnp.einsum("qgrd,kgd->grqk", q, k, preferred_element_type="float32")
    pattern = edit(jax.nn.softmax(jnp.where(mask, scores / q.shape[-1] ** 0.5, fill)))
    return jnp.einsum("grqk,kgd->qgrd", pattern.astype(v.dtype), v)


def inputs(count=11, size=4, dtype="float32"):
    return arrays((count, 2, 3, size), *[(count, 2, size)] * 2, dtype=dtype)


def test_any_mask_and_any_values(tiled):
    jitted = pj.Jitted(attend)
    q, k, v = inputs()
    ends = st.tuples(st.integers(0, 11), st.integers(0, 11))

    @given(
        spans=st.lists(ends, min_size=11, max_size=11),
        window=st.integers(1, 11),
        is_window=st.booleans(),
        fill=st.sampled_from([-2e38, -np.inf, -1.0]),
        odd=st.sampled_from([0.0, 0.0, np.nan, np.inf]),
    )
    def agrees(spans, window, is_window, fill, odd):
        mask = np.array([[a <= i < b for i in range(11)] for a, b in spans])
        mask = causal(11) & ~np.tri(11, k=-window, dtype=bool) if is_window else mask
        check(jitted, q, k, v.at[-1, 0, 0].add(odd), mask, fill=jnp.float32(fill))

    agrees()
    assert len(tiled) == 1


@pytest.mark.parametrize("order", ["hqk", "qhk", "kqh", "khq"])
def test_any_layout_and_cross_attention(tiled, order):
    def function(q, k, v, bias):
        scores = jnp.einsum(f"hqd,dkh->{order}", q, k) + jnp.einsum(
            f"hqk->{order}", bias
        )
        pattern = jax.nn.softmax(jnp.tanh(scores), order.index("k"))
        return jnp.einsum(f"ekh,{order}->eqh", v, pattern)

    check(pj.Jitted(function), *arrays((3, 7, 4), (4, 9, 3), (5, 9, 3), (3, 7, 9)))
    assert len(tiled) == 1


EDITS = {
    "heads": (lambda p: p * jnp.arange(3.0)[:, None, None], True),
    "by index": (lambda p: p * (jnp.arange(11) != 2) / p.max(-1, keepdims=True), True),
    "8 bits": (lambda p: p.astype(jnp.float8_e4m3fn).astype(p.dtype), True),
    "transposed": (lambda p: p + p.swapaxes(-1, -2), False),
    "over queries": (lambda p: p / p.sum(-2, keepdims=True), False),
    "over heads": (lambda p: p - p.mean(1, keepdims=True), False),
    "one entry": (lambda p: p.at[0, 0, 3, 1].set(2.0), False),
    "a row's sum": (
        lambda p: jnp.broadcast_to(p.sum(-1, keepdims=True), p.shape),
        False,
    ),
    "a sum of sums": (
        lambda p: (
            p * (jnp.broadcast_to(p.max(-1)[..., None], p.shape)).sum(-1)[..., None]
        ),
        False,
    ),
}


@pytest.mark.parametrize(("edit", "is_tiled"), EDITS.values(), ids=EDITS)
def test_edits_of_the_pattern(tiled, edit, is_tiled):
    check(pj.Jitted(attend), *inputs(), causal(11), edit)
    assert len(tiled) == is_tiled


def test_a_second_mask_can_hide_a_whole_row(tiled):
    def function(q, k, v, first):
        scores = jnp.where(first, q @ k.T, HIDDEN)
        return jax.nn.softmax(jnp.where(causal(12), scores, HIDDEN)) @ v

    check(pj.Jitted(function), *arrays(*[(12, 4)] * 3), ~np.eye(12, dtype=bool))
    assert len(tiled) == 1


def test_the_sum_may_divide_the_result(tiled):
    """As in a translated model."""

    def function(q, k, v):
        weights = jnp.exp(q @ k.mT)
        return (weights @ v) / weights.sum(-1, keepdims=True)

    check(pj.Jitted(function), *arrays(*[(1, 2, 12, 4)] * 3))
    assert len(tiled) == 1


def test_values_without_features_give_an_empty_result(tiled):
    def function(q, k, v):
        return jax.nn.softmax(q @ k.T) @ v

    check(pj.Jitted(function), *arrays((12, 4), (12, 4), (12, 0)))
    assert not tiled


def text(count, **axes):
    ids = np.arange(count * int(np.prod([*axes.values()])), dtype=np.int32) % 31
    return pz.nx.wrap(ids.reshape(*axes.values(), count), *axes, "seq")


@pytest.mark.costly
@pytest.mark.parametrize(("heads", "queries"), [(1, 1), (1, 3), (2, 2)])
def test_a_transformer_keeps_sharing_its_blocks(tiled, heads, queries):
    model = transformer(num_kv_heads=heads, query_head_multiplier=queries)
    x = text(13, batch=2)
    expected = model(x)
    with compiles() as seen:
        assert_same(pj.Jitted(model)(x), expected)
    assert (seen.count, len(tiled)) == (3, 1)


def test_a_block_that_is_tapped_keeps_the_plain_form(tiled):
    model = transformer()
    x = text(13)
    sites = pz.select(pj.Jitted(model)).at_instances_of(pz.nn.Softmax)
    assert_same(pj.record(sites, args=(x,)).result, model(x))
    assert not tiled


@pytest.mark.slow
def test_padding_and_generation(tiled):
    model = transformer(2)
    for count in 9, 14:
        check(pj.Bucketed(pj.Jitted(model)), text(count))
    assert tiled
    x = text(12)
    new = pj.lm.generate(model, x, max_new_tokens=1)
    assert new[{"seq": 0}].unwrap() == model(x)[{"seq": -1}].data_array.argmax()
    assert 128 in {own.sizes[own.key] for own in tiled}


@pytest.mark.torch
def test_a_loaded_model_with_a_soft_cap_and_a_window(tiled):
    from ..lm.checkpoints import reference_of

    settings = {"sliding_window": 4, "attn_logit_softcapping": 0.5}
    model = pj.lm.load(reference_of("gemma2", num_hidden_layers=2, **settings))
    assert_same(pj.Jitted(model)(text(13)), model(text(13)), 2e-4)
    assert len(tiled) == 2
    assert all("tanh" in {x.name for x in own.pattern.walk()} for own in tiled)


@pytest.mark.slow
def test_transformations(tiled):
    args = inputs()
    jitted = pj.Jitted(attend)
    for transform in (
        lambda f: jax.grad(lambda *x: f(*x).sum() ** 2, (0, 1, 2))(*args),
        lambda f: jax.jvp(f, args, args),
        lambda f: jax.vmap(f, (0, None, None))(jnp.stack([args[0]] * 2), *args[1:]),
        lambda f: jax.hessian(lambda t: f(args[0] * t, *args[1:]).std())(1.0),
    ):
        pj.clear_cache()
        tiled.clear()
        ours = transform(lambda *x: jitted(*x, causal(11)))
        assert_same(ours, transform(lambda *x: attend(*x, causal(11))), 1e-4)
        assert tiled


def test_a_frozen_pattern_gives_the_queries_no_gradient(rewritten):
    def function(q, k, v):
        return (jax.lax.stop_gradient(jax.nn.softmax(q @ k.T)) @ v).sum()

    assert not jax.grad(pj.Jitted(function))(*arrays(*[(768, 8)] * 3)).any()
    assert rewritten


def test_rows_of_padding_may_be_zeroed_after_the_softmax(rewritten):
    def function(q, k, v, mask):
        pattern = jax.nn.softmax(jnp.where(mask, q @ k.T, -np.inf))
        return jnp.where(mask, pattern, jnp.zeros_like(pattern)) @ v

    def outcome(f):
        result, pullback = jax.vjp(lambda *x: f(*x, mask), *args)
        return result, pullback(jnp.ones_like(result))

    args = arrays(*[(768, 8)] * 3)
    mask = causal(768) & (np.arange(768) >= 5)
    assert not check(pj.Jitted(function), *args, mask)[:5].any()
    assert_same(outcome(pj.Jitted(function)), outcome(jax.jit(function)), 1e-4)
    assert len(rewritten) == 2


@pytest.mark.costly("300")
@pytest.mark.hub
@pytest.mark.torch
@pytest.mark.slow
@pytest.mark.parametrize("count", [300, 1000])
def test_gradients_with_frozen_patterns_are_those_of_transformers(rewritten, count):
    import torch
    import transformers

    name = "distilbert/distilgpt2"
    ids = np.random.default_rng(0).integers(0, 50_000, count, np.int32)
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype="float32", attn_implementation="eager"
    )
    reference.requires_grad_(False)
    embedded = reference.transformer.wte(torch.tensor(ids[None])).requires_grad_()
    softmax = torch.nn.functional.softmax

    def detached(*args, **options):
        return softmax(*args, **options).detach()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.nn.functional, "softmax", detached)
        reference(inputs_embeds=embedded, logits_to_keep=1).logits[0, -1, 7].backward()
    expected = embedded.grad[0].numpy()

    freeze = pz.nn.Elementwise(jax.lax.stop_gradient)
    frozen = pj.lm.at(pj.lm.load(name), "pattern").insert_after(freeze)
    recording = pj.record(
        pj.lm.at(frozen, "embed"),
        args=(pz.nx.wrap(ids, "seq"),),
        measure=lambda logits: logits[{"seq": -1, "vocabulary": 7}].unwrap(),
        result=False,
    )
    ours = recording.gradients[0].unwrap("seq", "embedding")
    np.testing.assert_allclose(ours, expected, atol=1e-4 * abs(expected).max())
    assert rewritten


@pytest.mark.costly
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("wrap", [lambda x: x, pj.Bucketed], ids=["plain", "padded"])
def test_a_plain_softmax_gets_both_shortcuts(monkeypatch, tiled, wrap, dtype):
    used = set()

    def spy_on(name):
        function = getattr(tiles, name)
        monkeypatch.setattr(tiles, name, lambda *x: used.add(name) or function(*x))

    def function(x):
        x = x.unwrap("seq", "features").astype(dtype)
        is_seen = jnp.arange(len(x))[:, None] >= jnp.arange(len(x))
        mixed = jax.nn.softmax(jnp.where(is_seen, x @ x.T, -np.inf)) @ x
        return pz.nx.wrap(mixed.astype("float32"), "seq", "features")

    spy_on("_dividing_last")
    spy_on("_skipping")
    x = pz.nx.wrap(*arrays((13, 4)), "seq", "features")
    assert_same(wrap(pj.Jitted(function))(x), function(x), 3e-2)
    assert used == {"_dividing_last", "_skipping"}
    used.clear()
    jax.grad(lambda x: wrap(pj.Jitted(function))(x).data_array.sum())(x)
    assert used == {"_dividing_last"}


def test_a_custom_derivative_is_kept(tiled):
    edit = jax.custom_jvp(lambda p: p * 2)
    edit.defjvp(lambda primals, tangents: (primals[0] * 2, tangents[0] * 5))
    q, *others = inputs()

    def loss(q, function):
        return function(q, *others, causal(11), edit).std()

    assert_same(jax.grad(loss)(q, pj.Jitted(attend)), jax.grad(loss)(q, attend))


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_on_a_mesh(tiled, kind):
    model = transformer(1)
    x = text(13)
    mesh = mesh_of(kind)
    expected = model(x)
    unbound, weights = pz.unbind_params(model, freeze=True)
    whole = jax.device_put(weights, jax.NamedSharding(mesh, jax.P()))
    model = (
        sharded(model, mesh) if kind == "Auto" else pz.bind_variables(unbound, whole)
    )
    with jax.set_mesh(mesh):
        assert_same(pj.Jitted(model)(x), expected)
    assert tiled


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sixteen_bits_lose_no_accuracy(tiled, dtype):
    args = inputs(16, dtype=dtype)
    exact = attend(*(x.astype("float32") for x in args), causal(16))
    ours, plain = (f(*args, causal(16)) for f in (pj.Jitted(attend), attend))
    assert (ours.dtype, len(tiled)) == (dtype, 1)
    assert abs(ours - exact).mean() <= 1.1 * abs(plain - exact).mean()


def scaled_first(q, k, v, mask, scale):
    """As a loaded model does it."""
    q = q.astype("float32") * scale
    k = k.astype("float32")
    scores = jnp.where(mask, jnp.einsum("qgrd,kgd->grqk", q, k), HIDDEN)
    return jnp.einsum("grqk,kgd->qgrd", jax.nn.softmax(scores).astype(v.dtype), v)


def assert_kernel_serves_only_the_usual_case(monkeypatch, count, size):
    runs = []
    kernel = jax.nn.dot_product_attention

    def spy(*args, **options):
        jax.debug.callback(lambda: runs.append(1))
        return kernel(*args, **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", spy)
    jitted = pj.Jitted(scaled_first)
    q, k, v = inputs(count, size, "bfloat16")
    usual = [q, k, v, causal(count), jnp.float32(size**-0.5)]
    jax.block_until_ready(jitted(*usual))  # The kernel also runs once on its own.
    jax.effects_barrier()
    changes = [
        (1, k.at[0, 0, 0].set(np.inf)),
        (2, v.at[-1, 0, 0].set(np.nan)),
        (2, v.at[..., 0].set(1e38)),
        (3, causal(count).T),
        (4, jnp.float32(0.3)),
    ]
    for args in [usual, *([*usual[:i], x, *usual[i + 1 :]] for i, x in changes)]:
        runs.clear()
        ours, plain = (f(*args) for f in (jitted, scaled_first))
        np.testing.assert_allclose(np.float32(ours), np.float32(plain), 2e-2, 2e-2)
        jax.effects_barrier()
        assert len(runs) == (args is usual)


@pytest.fixture
def kernel_on_the_cpu(monkeypatch):
    monkeypatch.setattr(fused, "has_kernel", lambda: True)
    monkeypatch.setattr(fused, "PLATFORM", "cpu")
    monkeypatch.setattr(fused, "MIN_LENGTH", 8)
    warned.clear()
    fused._failure_of.cache_clear()
    yield
    fused._failure_of.cache_clear()


def test_the_fused_form_with_xla_as_its_kernel(monkeypatch, tiled, kernel_on_the_cpu):
    monkeypatch.setattr(fused, "IMPLEMENTATION", "xla")
    assert_kernel_serves_only_the_usual_case(monkeypatch, 12, 8)


def refused_by_xla(q, *_, **__):
    return jax.ffi.ffi_call("no_such_kernel", jax.ShapeDtypeStruct(q.shape, q.dtype))(q)


def without_a_lowering(q, *_, **__):
    primitive = jax.extend.core.Primitive("no_such_kernel")
    primitive.def_abstract_eval(lambda aval: aval)
    return primitive.bind(q)


def failing_as_it_runs(q, *_, **__):
    def fail(_):
        raise MemoryError

    return jax.pure_callback(fail, jax.ShapeDtypeStruct(q.shape, q.dtype), q)


@pytest.mark.costly
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs cuDNN to be missing")
@pytest.mark.parametrize(
    "kernel",
    [
        pytest.param(jax.nn.dot_product_attention, id="missing"),
        without_a_lowering,
        refused_by_xla,
        failing_as_it_runs,
    ],
)
def test_a_failure_of_cudnn_gives_tiles_and_one_warning(
    monkeypatch, tiled, kernel_on_the_cpu, kernel
):
    monkeypatch.setattr(jax.nn, "dot_product_attention", kernel)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for count in 12, 16:
            args = [*inputs(count, 8, "bfloat16"), causal(count), jnp.float32(8**-0.5)]
            ours = np.float32(pj.Jitted(scaled_first)(*args))
            np.testing.assert_allclose(ours, np.float32(scaled_first(*args)), atol=2e-2)
    (warning,) = caught
    assert "cuDNN's fused attention failed" in str(warning.message)
    assert len(tiled) == 2


@pytest.mark.gpu
@pytest.mark.parametrize(("count", "size"), [(1024, 64), (1111, 128)])
def test_the_fused_form(monkeypatch, count, size):
    if not fused.has_kernel():
        pytest.skip("needs an NVIDIA GPU from Ampere on")
    with jax.default_matmul_precision("highest"):
        assert_kernel_serves_only_the_usual_case(monkeypatch, count, size)


@pytest.mark.gpu
def test_tiles_on_a_gpu(tiled):
    with jax.default_matmul_precision("highest"):
        check(pj.Jitted(attend), *inputs(), causal(11))
    assert tiled


def test_memory_is_linear_at_real_sizes():
    def temporaries(count):
        def function(q, k, v, positions):
            return attend(q, k, v, positions[:, None] >= positions)

        jitted = pj.Jitted(function)
        return largest_temporaries(jitted, *inputs(count, 64), jnp.arange(count))

    assert temporaries(4096) < 5 * temporaries(1024)


def test_ropes_sines_are_computed_once_for_all_heads():
    rope = pj.Jitted(pz.nn.ApplyRoPE("projection", 10_000, "positions"))
    x = pz.nx.wrap(*arrays((256, 3, 64)), "seq", "heads", "projection")
    positions = pz.nx.arange("seq", 256)
    assert_same(rope(x, positions=positions), rope.body(x, positions=positions), 1e-3)
    assert "while" in rope.lower(x, positions=positions).as_text()
