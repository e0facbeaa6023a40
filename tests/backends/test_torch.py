"""torch tensors in and out, and `as_torch_module`."""

import copy
import io
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from penzai import pz
from penzai.models import simple_mlp
from penzai.models.transformer import sampling_mode

import penzai_jit as pj

from ..helpers import Accumulate, assert_same, block, blocks, ones, tokens, transformer

torch = pytest.importorskip("torch")
pytestmark = [
    pytest.mark.torch,
    # torch's own modules warn about each other as its compiler loads.
    pytest.mark.filterwarnings("ignore::DeprecationWarning:torch"),
]

AXES = {"in_axes": ("batch", "features"), "out_axes": ("batch", "features")}


def close(tensor, array, tol=2e-5):
    assert isinstance(tensor, torch.Tensor)
    np.testing.assert_allclose(tensor.detach().numpy(), array, tol, tol)


def mlp():
    return simple_mlp.MLP.from_config(jax.random.key(0), [4, 8, 2])


def batch():
    return torch.linspace(-1, 2, 20).reshape(5, 4)


def eager(layer, x):
    return layer(pz.nx.wrap(x.numpy(), *AXES["in_axes"])).unwrap(*AXES["out_axes"])


def test_tensors_in_give_tensors_out_with_gradients():
    model, x = blocks(3), torch.linspace(-1, 1, 4, requires_grad=True)
    y = pj.OnTorch(model)(x)
    y.mul_(2).sum().backward()
    given = jnp.linspace(-1, 1, 4)
    close(y, 2 * model(given))
    close(x.grad, 2 * jax.grad(lambda x: model(x).sum())(given))


def test_autograd_honours_custom_rules():
    flipped = jax.custom_vjp(lambda x: x)
    flipped.defvjp(lambda x: (x, None), lambda _, g: (-g,))
    for function, expected in [
        (jax.nn.relu, [0, 1]),
        (flipped, [-1, -1]),
        (lambda x: x * jax.lax.stop_gradient(x), [0, 2]),
    ]:
        x = torch.tensor([0.0, 2.0], requires_grad=True)
        pj.OnTorch(function)(x).sum().backward()
        assert x.grad.tolist() == expected


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_first_and_second_derivatives_by_finite_differences(dtype):
    def function(x, *, pair):
        return {"y": jnp.sin(x * pair[0]).conj(), "n": pair[1] + 1, "same": x}

    def call(x, w):
        result = pj.OnTorch(function)(x, pair=(w, torch.tensor(2)))
        return result["y"], result["same"]

    generator = torch.Generator().manual_seed(0)
    options = {"dtype": getattr(torch, dtype), "requires_grad": True}
    args = [torch.randn(2, generator=generator, **options) for _ in range(2)]
    assert torch.autograd.gradcheck(call, args)
    assert torch.autograd.gradgradcheck(call, args)


def test_a_warm_call_is_a_matmul_with_its_constants_folded():
    def function(x, w):
        return jnp.einsum("bi,oi->bo", x, w) + jnp.cos(jnp.arange(3.0))

    layer, x, w = pj.OnTorch(function), torch.ones(2, 4), torch.ones(3, 4)
    layer(x, w)
    with torch.profiler.profile(acc_events=True) as profile:
        layer(x, w)
    used = {event.name.removeprefix("aten::") for event in profile.events()}
    assert {"matmul", "add"} <= used
    assert used.isdisjoint({"cos", "arange", "mul", "sum"})


def test_results_are_the_callers_to_change():
    weight = jnp.ones(2)
    layer = pj.OnTorch(
        jax.tree_util.Partial(lambda w, x: (w, w[:1], jnp.arange(2)), weight)
    )
    for part in layer(torch.ones(1)):
        part.zero_()
    assert [part.tolist() for part in layer(torch.ones(1))] == [[1, 1], [1], [0, 1]]


def test_state_stays_in_jax_and_modes_do_not_stick():
    layer = pj.OnTorch(
        pz.nn.Sequential([block(), Accumulate(pz.StateVariable(ones()))])
    )
    with torch.inference_mode(), torch.autocast("cpu"):
        assert layer(torch.ones(4)).dtype == torch.float32
    x = torch.ones(4, requires_grad=True)
    layer(x).sum().backward()
    assert_same(layer.sublayers[1].total.value, 1 + 2 * block()(ones()))
    assert x.grad.min() > 2


def test_named_arrays_of_tensors_and_other_dtypes():
    model, ids = transformer(2), pj.convert(tokens(), "torch", bits=64)
    close(pj.OnTorch(model)(ids).data_array, model(tokens()).data_array)
    for dtype in torch.bfloat16, torch.uint32, torch.bool:
        x = torch.ones(3, 2, dtype=dtype).T
        assert torch.equal(pj.OnTorch(lambda x: x * x)(x), x)


def test_bad_input():
    with pytest.raises(OverflowError, match=r"(?s)args\[0\].*jax_enable_x64"):
        pj.OnTorch(abs)(torch.tensor(2**33))
    with pytest.raises(TypeError, match=r"pj.OnTorch"):
        pj.OnNumpy(abs)(torch.ones(1))
    with pytest.raises(ValueError, match="cannot use the device"):
        pj.OnTorch(abs, device="abacus")
    with pytest.raises(TypeError, match="compile must be"):
        pj.OnTorch(abs, compile="yes")
    with pytest.raises(TypeError, match="in_axes must be"):
        pj.as_torch_module(mlp(), in_axes=("a", "a"))
    with pytest.raises(ValueError, match=r"axes \('batch', 'features'\).*\(4,\)"):
        pj.as_torch_module(mlp(), **AXES)(torch.ones(4))
    with pytest.raises(ValueError, match="Add 'batch' to out_axes"):
        pj.as_torch_module(mlp(), in_axes=AXES["in_axes"], out_axes="features")(batch())


@pytest.mark.full  # test_torch_func.py also uses `torch.compile`.
def test_compile_compiles_each_distinct_region_once():
    model = blocks(3)
    with pj.watch() as log:
        assert_same(
            pj.OnTorch(model, compile=True, device="cpu")(ones()), model(ones())
        )
    assert [e.reason for e in log.events if e.kind == "compile"] == ["torch.compile"]


def test_a_module_trains_along_the_curve_that_optax_gives():
    model, x, target = mlp(), batch(), np.float32([1, -1])
    module = pj.as_torch_module(model, **AXES)
    unbound, params = pz.unbind_params(model, freeze=True)
    assert set(module.state_dict()) == {param.label for param in params}

    @jax.value_and_grad
    def loss(params):
        return ((eager(pz.bind_variables(unbound, params), x) - target) ** 2).mean()

    optimiser, sgd = (
        torch.optim.SGD(module.parameters(), 0.05, 0.9),
        optax.sgd(0.05, 0.9),
    )
    state, before = sgd.init(params), eager(model, x)
    with pj.watch() as log:
        for _ in range(10):
            optimiser.zero_grad()
            ours = ((module(x) - torch.from_numpy(target)) ** 2).mean()
            ours.backward()
            optimiser.step()
            theirs, grads = loss(params)
            updates, state = sgd.update(grads, state)
            params = optax.apply_updates(params, updates)
            close(ours, theirs)
    assert log.traces == 1
    trained = module.to_layer()
    assert type(trained) is type(model)
    assert_same(pz.unbind_params(trained, freeze=True)[1], params)
    assert_same(eager(model, x), before)


def test_a_module_saves_loads_and_casts():
    module, x = pj.as_torch_module(pj.Jitted(mlp()), **AXES), batch()
    expected, file = eager(mlp(), x), io.BytesIO()
    torch.save(module.state_dict(), file)
    other = copy.deepcopy(module)
    torch.nn.init.zeros_(next(other.parameters()))
    assert not torch.allclose(other(x), module(x))
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    close(other(x), expected)
    assert type(other.to_layer()) is pj.Jitted
    for dtype, tol in (torch.float64, 1e-6), (torch.bfloat16, 0.05):
        y = other.to(dtype)(x.to(dtype))
        assert y.dtype == dtype
        close(y.float(), expected, tol)


def test_a_module_pickles():
    module = pj.as_torch_module(blocks(2))
    close(pickle.loads(pickle.dumps(module))(torch.ones(4)), blocks(2)(ones()))


def test_equinox_weights_are_named_by_path_and_jax_arguments_pass():
    key = jax.random.key(0)
    model = eqx.nn.Sequential([eqx.nn.Linear(4, 4, key=key), eqx.nn.Dropout()])
    module = pj.as_torch_module(model)
    assert list(dict(module.named_parameters())) == ["layers.0.weight", "layers.0.bias"]
    close(module(torch.ones(4), key=key), model(ones(), key=key))


def test_tied_frozen_and_state():
    shared, frozen = block(0), pz.freeze_params(block(1))
    total = Accumulate(pz.StateVariable(jnp.zeros(4), label="total"))
    model = pz.nn.Sequential([shared, frozen, shared, total])
    module, reference = pj.as_torch_module(model), copy.deepcopy(model)
    found = {name: p.requires_grad for name, p in module.named_parameters()}
    assert found == {"block0": True, "block1": False}
    outputs = [module(torch.ones(4)) for _ in range(2)]
    for y in outputs:
        close(y, reference(ones()))
        y.sum().backward()
    close(module.total, reference.sublayers[3].total.value)
    assert total.total.value.sum() == 0
    back = module.to_layer().sublayers
    assert back[0].weight is back[2].weight


def test_random_streams_and_kv_caches_are_buffers():
    stream = pz.RandomStream.from_base_key(jax.random.key(0))
    noise = jax.tree_util.Partial(
        lambda s, x: x + jax.random.normal(s.next_key()), stream
    )
    module = pj.as_torch_module(noise)
    for _ in range(2):
        close(module(torch.ones(4)), noise(ones()))
    assert_same(module.to_layer()(ones()), noise(ones()))

    model = sampling_mode.KVCachingTransformerLM.from_uncached(transformer(2), 8, {})
    module = pj.as_torch_module(model, in_axes="seq")
    for count in 3, 1:
        close(
            module(torch.arange(1, count + 1)),
            model(tokens(count)).unwrap("seq", "vocabulary"),
        )


def test_a_variable_that_changes_shape_is_refused():
    module = pj.as_torch_module(
        Accumulate(pz.StateVariable(jnp.zeros(()), label="sum"))
    )
    with pytest.raises(ValueError, match="'sum' changes its shape"):
        module(torch.ones(4))


def test_torch_compile_takes_products_at_the_highest_precision():
    module = pj.as_torch_module(lambda x: jnp.dot(x, x, precision="highest"))
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    assert module(torch.ones(4)) == compiled(torch.ones(4)) == 4


def test_torch_compile_takes_the_module_whole():
    module = pj.as_torch_module(mlp(), **AXES)
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    for x in batch(), batch()[:2], batch()[:3] * 0:
        gradients = []
        for call in module, compiled:
            module.zero_grad()
            y = call(x)
            close(y, eager(mlp(), x))
            y.sum().backward()
            gradients.append([p.grad for p in module.parameters()])
        torch.testing.assert_close(*gradients)


@pytest.mark.costly
@pytest.mark.parametrize("strict", [False, True])
def test_export_for_inference(strict):
    model = transformer(2)
    module = pj.as_torch_module(model, in_axes=("seq",))
    exported = torch.export.export(module, (torch.zeros(5, dtype=int),), strict=strict)
    expected = model(tokens()).unwrap("seq", "vocabulary")
    close(exported.module()(torch.arange(1, 6)), expected)
    close(module(torch.arange(1, 6)), expected)
