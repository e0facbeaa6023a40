"""Arrays that stay on a GPU. The first tests take that route on a CPU too."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from penzai import pz

import penzai_jit as pj
from penzai_jit._interop import libraries

from ..adapters import ADAPTERS
from ..helpers import assert_same, ones

needs_torch_on_a_gpu = pytest.mark.gpu("torch")
on_each_library = pytest.mark.parametrize(
    "name", [pytest.param(x, marks=pytest.mark.gpu(x)) for x in ("torch", "cupy")]
)


@pytest.mark.torch
def test_a_result_by_dlpack_owns_its_memory_and_is_placed_as_jax_would(monkeypatch):
    import torch

    lib, x, cpus = libraries.get("torch", "cpu"), torch.ones(64), jax.devices("cpu")
    monkeypatch.setattr(lib, "shares", lambda devices: list(devices) == cpus[:1])
    monkeypatch.setattr(lib, "copy", lambda x: x)
    aval = jax.typeof(jnp.ones(64))
    with jax.default_device(cpus[0]):
        free, committed = lib.to_jax(x, aval), lib.to_jax(x, aval, cpus[0])
    with jax.default_device(cpus[1]):
        elsewhere = lib.to_jax(x, aval)
    x.zero_()
    assert [y.committed for y in (free, committed, elsewhere)] == [False, True, False]
    assert (elsewhere.devices(), free.sum(), committed.sum()) == ({cpus[1]}, 64, 64)
    assert (free + jax.device_put(1.0, cpus[1])).devices() == {cpus[1]}


@on_each_library
def test_results_are_placed_as_jax_would(name):
    layer = ADAPTERS[name](jnp.sin)
    for device in [*jax.devices(), jax.devices("cpu")[0]]:
        with jax.default_device(device):
            y = layer(jnp.ones(2))
        assert (y.devices(), y.committed) == ({device}, False)
        y = layer(jax.device_put(jnp.ones(2), device))
        assert (y.devices(), y.committed) == ({device}, True)


@on_each_library
@pytest.mark.parametrize("outer", [lambda layer: layer, pj.Jitted])
def test_no_temporary_is_reused_while_a_stream_reads_it(name, outer):
    slow = jax.jit(lambda x: jax.lax.fori_loop(0, 200, lambda _, y: y + x, x * 0))
    layer, sums = outer(ADAPTERS[name](lambda x: x * 2 + 1)), []
    for value in range(30):
        sums.append(slow(layer(jnp.full((2048, 2048), float(value)))).mean())
        gc.collect(0)
    np.testing.assert_allclose(sums, 200 * (2 * np.arange(30) + 1), 1e-4)


@on_each_library
def test_nothing_goes_through_the_host(name, monkeypatch):
    layer, x = ADAPTERS[name](jnp.tanh), ones()
    calls = layer, pj.Jitted(layer), jax.grad(lambda x: layer(x).sum())
    expected = [call(x) for call in calls]
    for method in "to_numpy", "from_numpy":
        monkeypatch.setattr(libraries.get(name), method, None)
    assert_same([call(x) for call in calls], expected)
    assert_same(pj.convert(pj.convert(x, name), "jax"), x)


@needs_torch_on_a_gpu
def test_a_torch_module_with_a_plain_tensor(monkeypatch):
    import torch

    class Masked(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) * self.mask

    module = Masked(4, 4)
    module.mask = torch.arange(4.0)
    layer = pj.FromTorch.from_module(module, "m")
    monkeypatch.setattr(libraries.get("torch"), "to_numpy", None)
    expected = module(torch.ones(4)).detach()
    for call in layer, pj.Jitted(pz.nn.Sequential([layer])):
        np.testing.assert_allclose(call(ones()), expected, 1e-2, 1e-2)
    assert layer.to_module().mask.is_cuda


@needs_torch_on_a_gpu
def test_the_highest_precision_holds_with_tf32_allowed(request):
    import torch

    setting = torch.backends.cuda.matmul
    old, setting.fp32_precision = setting.fp32_precision, "tf32"
    request.addfinalizer(lambda: setattr(setting, "fp32_precision", old))
    a, fine = jnp.eye(256), np.float32(1 + 2**-12)
    product = pj.OnTorch(lambda a, b: jnp.matmul(a, b, precision="highest"))
    assert product(a * fine, a)[0, 0] == fine


@pytest.mark.gpu
def test_verify_allows_for_tf32():
    a = jax.random.normal(jax.random.key(0), (256, 256))
    assert pj.verify(pj.OnNumpy(jnp.matmul), (a, a)).ok
