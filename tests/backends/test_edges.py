"""Values at which a library's own function differs from XLA's."""

import functools
import tracemalloc
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

import penzai_jit as pj
from penzai_jit._backends.rules import contractions
from penzai_jit._graph import precision
from penzai_jit._interop import libraries

from ..helpers import ones, run_python
from .helpers import assert_close

Preset = lax.DotAlgorithmPreset


def check(adapter, function, *args, scale=1):
    assert_close(adapter(function)(*args), function(*map(jnp.asarray, args)), scale)


@pytest.mark.parametrize("bins", [7, 10, 12, 30, 100])
@pytest.mark.parametrize("top", [1.0, 3.0, 0.7])
def test_values_on_a_histograms_edges(adapter, bins, top):
    values = np.linspace(0, top, bins + 1).astype(np.float32)
    check(adapter, lambda x: jnp.histogram(x, bins), values, scale=0)
    check(adapter, lambda x: jnp.histogram(x, bins, (0, top)), values, scale=0)


@pytest.mark.slow
def test_edges_that_start_anywhere_are_those_of_xlas_default_settings(monkeypatch):
    monkeypatch.delenv("XLA_FLAGS", raising=False)
    monkeypatch.delenv("JAX_DISABLE_MOST_OPTIMIZATIONS", raising=False)
    program = """
        import jax.numpy as jnp, numpy as np, penzai_jit as pj

        def edges(a, b):
            return jnp.linspace(a, b, 51)

        ends = np.random.default_rng(0).normal(size=(20, 2)).astype("float32")
        print(sum((pj.OnNumpy(edges)(a, b) == edges(a, b)).all() for a, b in ends))
    """
    assert run_python(program).stdout.strip() == "20"


def test_the_derivatives_of_linspace_are_not_taken_for_it(adapter):
    def points(a, b):
        return jnp.linspace(a, b, 5) ** 2

    for transform in jax.jacfwd, jax.jacrev:
        check(adapter, transform(points, (0, 1)), np.float32(1), np.float32(2))
        check(adapter, transform(points), np.float32(1), np.float32(2))


@pytest.mark.parametrize("function", [lax.igamma, lax.igammac, lax.igamma_grad_a])
def test_incomplete_gamma_at_its_edges(adapter, function):
    finite = np.array([0, 0.5, 1, -1, np.nan, 30], np.float32)
    a, x = np.meshgrid(finite, np.append(finite, np.float32("inf")))
    check(adapter, function, a, x)


@given(
    values=st.lists(
        st.sampled_from([0, 1, 2, np.nan, -np.inf]), min_size=9, max_size=9
    ),
    is_max=st.booleans(),
)
def test_pooling_over_nan(backend, values, is_max):
    def pool(x):
        start, pick = (-np.inf, lax.max) if is_max else (np.inf, lax.min)
        return lax.reduce_window(x, start, pick, (3,), (2,), [(1, 1)])

    def derivatives(x):
        forward = jax.jvp(pool, (x,), (jnp.arange(1.0, 10),))[1]
        return forward, jax.grad(lambda x: pool(x) @ jnp.arange(1.0, 6))(x)

    pj.clear_cache()
    x = np.array(values, np.float32) * (1 if is_max else -1)
    assert_close(pj.swap_backend(pj.Jitted(derivatives), backend)(x), derivatives(x))


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
@pytest.mark.parametrize("source", ["float32", "bfloat16", "int32"])
def test_float8_out_of_range(adapter, dtype, source):
    if adapter is pj.OnCupy:
        pytest.skip("CuPy has no 8-bit floats")
    x = jnp.array([448, 464, 465, 500, 57344, 61440, 1e6, -1e6, jnp.inf]).astype(source)
    check(adapter, lambda x: x.astype(dtype).astype("float32"), x)


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint32", "int64"])
def test_integer_products_wrap_as_in_xla(adapter, monkeypatch, dtype):
    monkeypatch.setattr(contractions, "_MAX_EXACT_TERMS", 3)
    info = np.iinfo(dtype)
    a = np.random.default_rng(0).integers(info.min, info.max, (2, 7, 7), dtype)
    with jax.enable_x64(True):
        check(adapter, lambda a: a @ a[0], a)


def test_an_integer_product_takes_memory_like_its_result():
    a, layer = jnp.ones((300, 300), int), pj.OnNumpy(jnp.matmul)
    layer(a, a)
    tracemalloc.start()
    try:
        assert layer(a, a)[0, 0] == 300
        assert tracemalloc.get_traced_memory()[1] < 30 * a.nbytes
    finally:
        tracemalloc.stop()


def test_large_integers_divide_exactly(adapter):
    x = np.array([2**62 + 1, -(2**62) - 1, 2**63 - 1, -(2**63)])
    with jax.enable_x64(True):
        check(adapter, lambda x, y: (lax.div(x, y), lax.rem(x, y)), x, x * 0 + 7)


def test_scatters_of_large_integers(adapter):
    def scatters(x, values):
        at = x.at[jnp.array([0, 0, 1])]
        return at.add(values), at.min(values), at.max(values)

    with jax.enable_x64(True):
        check(adapter, scatters, np.array([5, -5]), np.array([2**60 + 1, -(2**61), 3]))


def test_a_failed_cholesky_is_nan(adapter):
    check(adapter, jnp.linalg.cholesky, np.array([[1, 2], [2, 1]], np.float32))


@pytest.mark.parametrize("impl", ["rbg", "unsafe_rbg"])
def test_a_raw_key_of_another_generator_is_refused(adapter, impl):
    with jax.default_prng_impl(impl):
        for draw in jax.random.normal, jax.random.split, jax.jit(jax.random.bits):
            with pytest.raises(NotImplementedError, match="only threefry2x32"):
                adapter(draw)(jax.random.PRNGKey(0))


FINE = np.float32(1 + 2**-12)  # Neither bfloat16 nor TF32 tells it from 1.


@pytest.mark.parametrize(
    ("asked", "element"),
    [
        ("highest", FINE),
        (Preset.F32_F32_F32, FINE),
        (Preset.BF16_BF16_F32_X6, FINE),
        (Preset.BF16_BF16_F32, 1),
        (Preset.TF32_TF32_F32, 1),
        (lax.DotAlgorithm(jnp.bfloat16, jnp.bfloat16, jnp.float32), 1),
    ],
)
def test_a_products_precision_is_honoured(adapter, asked, element):
    a = np.eye(64, dtype=np.float32)
    product = adapter(lambda a, b: jnp.matmul(a, b, precision=asked))
    assert product(a * FINE, a)[0, 0] == element


@pytest.mark.torch
def test_the_highest_precision_holds_whatever_torch_is_set_to(request):
    import torch

    def products(x, precision):
        image = x[None, None]
        return jnp.dot(x, x, precision=precision), lax.conv(
            image, image, (1, 1), "VALID", precision
        )

    lib, x = libraries.get("torch", "cpu"), jnp.full((2, 2), FINE)
    layer = pj.OnTorch(products, device="cpu")
    assert not any(map(lib.rounds, ["matmul", "conv"]))
    for setting in torch.backends.mkldnn.matmul, torch.backends.mkldnn.conv:
        old = setting.fp32_precision
        request.addfinalizer(functools.partial(setattr, setting, "fp32_precision", old))
        setting.fp32_precision = "bf16"
    for asked, dtype in ("highest", "double"), (None, "float"):
        with torch.profiler.profile(record_shapes=True, acc_events=True) as profile:
            layer(x, asked)
        used = [
            x for x in profile.events() if x.name in ("aten::matmul", "aten::conv2d")
        ]
        assert [x.input_dtypes[0] for x in used] == [dtype] * 2


@pytest.mark.parametrize(
    ("device", "asked", "is_ok"),
    [
        ("cpu ", None, False),
        ("gpu 8.0", None, True),
        ("gpu 12.0", None, True),
        ("gpu gfx942", None, True),
        ("gpu 7.5", None, False),
        ("tpu ", None, True),
        ("gpu 9.0", "highest", False),
    ],
)
def test_verify_allows_for_the_devices_products(monkeypatch, device, asked, is_ok):
    platform, generation = device.split(" ")
    device = types.SimpleNamespace(platform=platform, compute_capability=generation)

    def body(x):  # As if eager JAX alone had rounded its operands.
        scale = 1 if isinstance(x, jax.core.Tracer) else 1 + 2**-10
        return jnp.dot(x * scale, x, precision=asked)

    kept_bits = precision.kept_bits
    monkeypatch.setattr(precision, "kept_bits", lambda x, _: kept_bits(x, device))
    assert pj.verify(pj.OnNumpy(body), (ones(),)).ok == is_ok
