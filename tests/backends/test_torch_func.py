"""Adapters under `torch.func`, against the same transformations in JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from penzai import pz
from penzai.models.simple_mlp import MLP

import penzai_jit as pj

torch = pytest.importorskip("torch")
pytestmark = [
    pytest.mark.torch,
    # torch uses it for forward mode and for compiling.
    pytest.mark.filterwarnings("ignore:`torch.jit.script:DeprecationWarning"),
]
func = torch.func


@jax.custom_jvp
def rounded(x):
    return jnp.round(x)


rounded.defjvp(lambda primals, tangents: (rounded(*primals), *tangents))


@jax.custom_vjp
def clipped(x):
    return x


clipped.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.5, 0.5),))


def straight_through(x):
    y = jax.lax.cond(x[0] > 0, jnp.sin, jnp.cos, x)
    return (rounded(x * 3) * y * jax.lax.stop_gradient(x)).sum()


def jvp_of(lib):
    return lambda f: lambda x: lib.jvp(f, (x,), (x * 2,))[1]


def transformations(lib):
    grad, vmap, fwd, rev = lib.grad, lib.vmap, lib.jacfwd, lib.jacrev
    rows = lambda f: lambda x: vmap(f, 1)(x[:, None] * x)  # noqa: E731
    return {
        "grad": grad,
        "jvp": jvp_of(lib),
        "jacfwd": fwd,
        "jacrev": rev,
        "hessian": lib.hessian,
        "vmap": rows,
        "vmap twice": lambda f: lambda x: vmap(rows(f))(x[:, None] + x),
        "vmap of grad": lambda f: rows(grad(f)),
        "grad of vmap": lambda f: grad(lambda x: rows(f)(x).sum()),
        "jvp of vmap": lambda f: jvp_of(lib)(rows(f)),
        "rev of rev": lambda f: rev(rev(f)),
        "rev of fwd": lambda f: rev(fwd(f)),
        "fwd of fwd": lambda f: fwd(fwd(f)),
    }


def agree(ours, theirs):
    np.testing.assert_allclose(ours.detach(), theirs, 1e-4, 1e-5)


X = np.array([0.3, -1.2, 0.7], np.float32)


@pytest.mark.costly
@pytest.mark.parametrize("name", transformations(jax))
@pytest.mark.parametrize("wrap", [pj.OnTorch, pj.as_torch_module])
def test_transformations_use_custom_rules(wrap, name):
    ours = transformations(func)[name](wrap(straight_through))(torch.tensor(X))
    agree(ours, transformations(jax)[name](straight_through)(jnp.array(X)))


@pytest.mark.parametrize("name", ["grad", "jacrev", "vmap of grad", "grad of vmap"])
def test_a_custom_vjp(name):
    def loss(x):
        return (clipped(x) ** 3).sum()

    ours = transformations(func)[name](pj.OnTorch(loss))(torch.tensor(X))
    agree(ours, transformations(jax)[name](loss)(jnp.array(X)))
    with pytest.raises(TypeError, match="custom_vjp"):
        func.jacfwd(pj.OnTorch(loss))(torch.tensor(X))


def test_backward_after_vmap_and_forward_mode_without_torch_func():
    layer, x = pj.OnTorch(rounded), torch.zeros(2, 3, requires_grad=True)
    func.vmap(layer)(x).sum().backward()
    assert x.grad.eq(1).all()
    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level():
        y = layer(forward_ad.make_dual(x.detach(), torch.ones(2, 3)))
        assert forward_ad.unpack_dual(y).tangent.eq(1).all()


def test_batched_cotangents_of_a_plain_call():
    x = torch.tensor(X, requires_grad=True)
    y = pj.OnTorch(lambda x: rounded(x) * x)(x)
    rows = func.vmap(lambda g: torch.autograd.grad(y, x, g, retain_graph=True)[0])
    agree(rows(torch.eye(3)), np.diag(X + X.round()))


def test_per_example_gradients_and_ensembles_by_functional_call():
    mlp, x = MLP.from_config(jax.random.key(0), [3, 5, 2]), torch.randn(4, 3)
    module = pj.as_torch_module(mlp, in_axes=["features"])
    weights = {name: w.detach() for name, w in module.named_parameters()}

    def loss(weights, x):
        return func.functional_call(module, weights, (x,)).square().sum()

    def in_jax(values, x):
        model = pz.bind_variables(unbound, values)
        return (model(pz.nx.wrap(x, "features")).data_array ** 2).sum()

    unbound, values = pz.unbind_params(mlp, freeze=True)
    ours = func.vmap(func.grad(loss), (None, 0))(weights, x)
    for value in jax.vmap(jax.grad(in_jax), (None, 0))(values, x.numpy()):
        agree(ours[value.label], value.value.data_array)

    stacked = {name: torch.stack([w, w * 2]) for name, w in weights.items()}
    doubled = jax.tree.map(lambda w: w * 2, values)
    expected = [in_jax(each, x[0].numpy()) for each in (values, doubled)]
    agree(func.vmap(loss, (0, None))(stacked, x[0]), expected)


def test_integers_keys_and_complex_numbers():
    def body(x, i, key):
        noise = jax.random.normal(jax.random.wrap_key_data(key), x.shape)
        return abs(jnp.exp(x * (1 + 2j))[i] + noise[0]), (i + 1, key)

    keys = jax.random.key_data(jax.random.split(jax.random.key(0), 2))
    given = jnp.stack([X, -X]), jnp.array([0, 2]), keys
    tensors = pj.convert(given, "torch")
    tensors = tensors[0], tensors[1].long(), tensors[2]
    gradient, (i, _) = func.vmap(func.grad(pj.OnTorch(body), has_aux=True))(*tensors)
    agree(gradient, jax.vmap(jax.grad(body, has_aux=True))(*given)[0])
    assert i.tolist() == [1, 3]
    with pytest.raises(OverflowError):
        func.vmap(pj.OnTorch(body))(tensors[0], tensors[1] << 40, tensors[2])

    def loss(z):
        return (z**2 * (1 + 3j)).real

    z = torch.tensor(1 + 2j)
    agree(func.grad(pj.OnTorch(loss))(z), func.grad(loss)(z))


def test_a_second_derivative_is_not_derived_unless_it_is_taken():
    inner = torch.nn.Linear(3, 2)
    module = pj.as_torch_module(pj.FromTorch.from_module(inner, "inner"))
    expected = inner.weight.detach().sum(0)
    found = func.vmap(func.grad(lambda x: module(x).sum()))(torch.ones(2, 3))
    agree(found, expected.expand(2, 3))
    x = torch.ones(3, requires_grad=True)
    (found,) = torch.autograd.grad(module(x).sum(), x, create_graph=True)
    agree(found, expected)
    with pytest.raises(NotImplementedError, match="differentiated twice"):
        found.sum().backward()


def test_a_call_on_jax_arrays_inside_a_transformation():
    layer = pj.OnTorch(jnp.sin)
    slope = func.grad(lambda x: x * float(layer(jnp.ones(()))))(torch.ones(()))
    agree(slope, np.sin(1))


def test_float64_stays():
    x = torch.tensor([1 + 1e-12, 2], dtype=torch.float64)
    assert torch.equal(func.vmap(func.grad(pj.OnTorch(jnp.square)))(x), 2 * x)


@pz.pytree_dataclass
class Summing(pz.nn.Layer):
    weight: jax.Array
    total: pz.StateVariable

    def __call__(self, x):
        self.total.value += x.sum()
        return (x * self.weight).sum(), self.weight


def test_state_and_weights_outlive_a_transformation():
    layer = pj.OnTorch(Summing(jnp.arange(3.0), pz.StateVariable(jnp.zeros(()))))
    gradient, _ = func.grad(layer, has_aux=True)(torch.ones(3))
    assert (gradient.tolist(), layer.total.value) == ([0, 1, 2], 3)
    assert layer(jnp.ones(3))[0] == 3
    assert layer(torch.ones(3))[1].numpy().tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match="writes a variable under"):
        func.vmap(layer)(torch.ones(2, 3))
    assert layer.total.value == 9


@pytest.mark.costly
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo itself reads it.
@pytest.mark.parametrize("name", ["grad", "jvp", "vmap of grad"])
def test_under_torch_compile(name):
    def loss(x):
        return (rounded(x) * x).sum()

    ours = transformations(func)[name](pj.as_torch_module(loss))
    torch.compiler.reset()
    ours = torch.compile(ours, backend="eager")(torch.tensor(X))
    agree(ours, transformations(jax)[name](loss)(jnp.array(X)))


def with_branches(x, n):
    x = jax.lax.cond(x[0] > 0, lambda: x**n, lambda: -x)
    return jax.lax.while_loop(lambda x: x[0] < 9, lambda x: x * n, x)


def with_a_scan(x, n):
    return jax.lax.scan(lambda x, _: (with_branches(x, n), None), x, length=2)[0]


def with_a_hook(x, n):
    return pj.FromNumpy(np.negative)(x**n) * 2


@pytest.mark.costly
@pytest.mark.slow
@pytest.mark.parametrize("body", [jnp.power, with_branches, with_a_hook, with_a_scan])
def test_any_number_of_layers_is_compiled(monkeypatch, body):
    graphs, compile = [], torch.compile

    def backend(graph, _):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(
        torch, "compile", lambda f, **k: compile(f, backend=backend, **k)
    )
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        for n in range(2, 12):
            graphs.clear()
            x = jnp.full(n, 1.1)
            pj.clear_cache()
            y = pj.OnTorch(body, compile=True)(x, n)
            np.testing.assert_allclose(y, body(x, n), 1e-5)
            assert graphs
