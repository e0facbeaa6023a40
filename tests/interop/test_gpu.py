"""Arrays that stay on a GPU. The first tests take that route on a CPU too."""

import functools
import gc
import sys
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from penzai import pz

import penzai_jit as pj
from penzai_jit._interop import libraries
from penzai_jit._interop.libraries.base import UnsupportedError
from penzai_jit._interop.libraries.cupy import Cupy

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


@pytest.fixture
def by_dlpack(monkeypatch):
    """Has torch take JAX's arrays as on a GPU. Counts the views at each wait."""
    import torch

    lib, waits, views = libraries.get("torch"), [], []
    from_dlpack, wait = torch.from_dlpack, lib.wait

    def view(x):
        result = from_dlpack(x)
        views.append(weakref.ref(result.untyped_storage()))
        return result

    def count():
        return sum(x() is not None for x in views)

    monkeypatch.setattr(lib, "shares", lambda x: list(x) == jax.devices()[:1])
    monkeypatch.setattr(lib, "wait", lambda: waits.append(count()) or wait())
    monkeypatch.setattr(torch, "from_dlpack", view)
    return types.SimpleNamespace(waits=waits, count=count, device=lib.device)


@pz.pytree_dataclass
class Running(pz.nn.Layer):
    weight: jax.Array
    total: pz.StateVariable

    def __call__(self, x):
        self.total.value += (y := x * self.weight)
        return y * self.weight


def running():
    return Running(jnp.full(64, 2.0), pz.StateVariable(jnp.zeros(64)))


@pytest.mark.torch
def test_an_adapters_weights_can_be_donated_afterwards(by_dlpack):
    layer = pj.OnTorch(body := running())
    for _ in range(2):
        layer(jnp.ones(64))
    assert by_dlpack.waits[-1] == 3 and by_dlpack.count() == 0
    pj.Jitted(body, donate_state=True)(jnp.ones(64))
    jax.jit(lambda x: x + 1, donate_argnums=0)(body.weight)
    assert body.weight.is_deleted() and body.total.value[0] == 6


@pytest.mark.torch
@pytest.mark.parametrize("how", ["backward", "func"])
def test_a_stateful_adapter_under_autograd_waits_before_it_lets_go(by_dlpack, how):
    import torch

    layer = pj.OnTorch(running())
    x = torch.ones(64, device=by_dlpack.device, requires_grad=True)
    if how == "func":
        y, pullback = torch.func.vjp(layer, x)
    else:
        y = layer(x)
        pullback = functools.partial(torch.autograd.grad, y, x)
    assert by_dlpack.waits[-1] > 0
    by_dlpack.waits.clear()
    assert pullback(torch.ones_like(y))[0].tolist() == [4] * 64
    assert by_dlpack.waits[-1] > 0
    assert layer.body.total.value.tolist() == [2] * 64


@pytest.mark.torch
def test_a_module_keeps_no_view_of_jaxs_memory(by_dlpack):
    import torch

    table = jnp.arange(64.0)
    module = pj.as_torch_module(pz.nn.Sequential([running(), lambda x: x + table]))
    assert module(torch.ones(64))[1] == 5
    assert by_dlpack.count() == 0 < min(by_dlpack.waits)


@pytest.mark.torch
def test_running_out_of_memory_names_jaxs_setting(monkeypatch):
    import torch

    class Greedy(torch.nn.Module):
        def forward(self, x):
            raise torch.OutOfMemoryError("CUDA out of memory.")

    layer = pj.FromTorch.from_module(Greedy(), "m", device="cpu")
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE", raising=False)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    with pytest.raises(torch.OutOfMemoryError, match="XLA_PYTHON_CLIENT_PREALLOCATE"):
        layer(ones())


@pytest.mark.torch
def test_a_module_runs_on_the_device_that_it_is_given():
    import torch

    module, seen = torch.nn.Linear(4, 4), set()
    module.register_full_backward_hook(lambda _, x, y: seen.add(y[0].device.type))
    layer = pj.FromTorch.from_module(module, "m", device=torch.device("cpu"))
    found = jax.grad(lambda x: pj.Jitted(layer)(x).sum())(ones())
    np.testing.assert_allclose(found, module.weight.detach().sum(0), 1e-5)
    assert (layer.device, seen) == ("cpu", {"cpu"})
    with pytest.raises(ValueError, match="torch cannot use the device 'fast'"):
        pj.FromTorch.from_module(module, "m", device="fast")


def test_results_go_back_to_the_arguments_device():
    device = jax.devices("cpu")[1]
    double = pj.converting("numpy", back=True)(lambda x: {"y": x * 2})
    assert double(jax.device_put(ones(), device))["y"].devices() == {device}
    assert not double(ones())["y"].committed


def numpy_as_cupy(monkeypatch, version):
    fake = types.SimpleNamespace(**vars(np) | {"__version__": version})
    monkeypatch.setitem(sys.modules, "cupyx.scipy.linalg", fake)
    return Cupy(fake, 0)


def test_cupy_has_bfloat16_from_version_14(monkeypatch):
    dtype = jnp.dtype("bfloat16")
    assert numpy_as_cupy(monkeypatch, "14.2.0").dtype(dtype) == dtype
    with pytest.raises(UnsupportedError):
        numpy_as_cupy(monkeypatch, "13.6.0").dtype(dtype)


@pytest.mark.parametrize(
    ("name", "options"),
    [("svd", {"full": True, "vectors": True}), ("eigh", {"lower": True})],
)
def test_cupy_factors_a_matrix_with_nan_as_jax_does(monkeypatch, name, options):
    matrices = np.stack([np.eye(3), np.eye(3)])
    matrices[1, 2, 0] = np.nan
    for x in numpy_as_cupy(monkeypatch, "14.2.0").linalg(name)(matrices, **options):
        assert np.isfinite(x[0]).all() and np.isnan(x[1]).all()


@needs_torch_on_a_gpu
def test_a_tensor_stays_on_its_gpu():
    import torch

    x = torch.ones(4, device=f"cuda:{torch.cuda.device_count() - 1}")
    (device,) = pj.convert(x, "jax").devices()
    assert device.local_hardware_id == x.device.index
    assert pj.converting("numpy", back=True)(np.sin)(x).device == x.device
    layer = pj.Jitted(pj.OnTorch(jnp.negative, device=str(x.device)))
    assert layer(ones()).tolist() == [-1] * 4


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
