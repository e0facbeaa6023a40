"""A mixture of experts, against one that copies each token's matrices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from penzai import pz

import penzai_jit as pj
from penzai_jit._graph.experts.product import (
    EXPERT_PRODUCT,
    into_experts,
    out_of_experts,
)

from ..adapters import available_adapters
from ..helpers import compiles
from ..xla.test_sharding import mesh_of

EXPERTS = 8
TOKENS = 21  # A tile has 16 rows, so an expert that all of them choose needs two.
SIZES = {"seq": TOKENS, "experts": EXPERTS, "neurons": 3, "embedding": 4}
AXES = {
    "x": ("seq", "embedding"),
    "logits": ("seq", "experts"),
    **dict.fromkeys(["gate", "up"], ("experts", "neurons", "embedding")),
    "down": ("experts", "embedding", "neurons"),
    **dict.fromkeys(["gate_bias", "up_bias"], ("experts", "neurons")),
    "down_bias": ("experts", "embedding"),
    "scales": ("experts",),
}
WEIGHTS = list(AXES)[2:]


def drawn(**sizes):
    random = np.random.default_rng(0)
    sizes = SIZES | sizes
    return {
        name: random.normal(size=[sizes[x] for x in axes]).astype(np.float32)
        for name, axes in AXES.items()
    }


def named(arrays, name):
    return pz.nx.wrap(arrays[name], *AXES[name])


def layer_of(arrays, **options):
    weights = {
        name: pz.ParameterValue(value=named(arrays, name), label=name)
        for name in WEIGHTS
    }
    defaults = {
        "router": lambda _: named(arrays, "logits"),
        "activation": pj.lm.Activation("silu"),
        "count": 2,
        "normalizes": True,
    }
    return pj.lm.MixtureOfExperts(**weights | defaults | options)


def mixture(arrays, **options):
    return layer_of(arrays, **options)(named(arrays, "x")).unwrap("seq", "embedding")


def plain(arrays, *, normalizes=True, limit=None, alpha=1.0, before=lambda x: x):
    def of_token(x, logits):
        shares, chosen = jax.lax.top_k(jax.nn.softmax(logits), 2)
        own = {name: jnp.asarray(arrays[name])[chosen] for name in WEIGHTS}
        gates = own["gate"] @ x + own["gate_bias"]
        gated = own["up"] @ x + own["up_bias"]
        if limit is not None:
            gates = gates.clip(max=limit)
            gated = gated.clip(-limit, limit) + 1
        neurons = gates * jax.nn.sigmoid(alpha * gates) * gated
        outputs = jnp.einsum("kn,kdn->kd", neurons, own["down"]) + own["down_bias"]
        return (shares / (shares.sum() if normalizes else 1) * own["scales"]) @ outputs

    return jax.vmap(of_token)(before(arrays["x"]), arrays["logits"])


def with_gradients(function, arrays):
    result, pullback = jax.vjp(function, arrays)
    return result, *pullback(jnp.cos(result / 16))


_compiled = jax.jit(with_gradients, static_argnums=0)


def outcome(function, arrays):
    """It waits for the result, so that a test may then write to the arrays."""
    return jax.block_until_ready(_compiled(function, arrays))


def assert_close(ours, expected):
    close = functools.partial(np.testing.assert_allclose, rtol=2e-4, atol=2e-4)
    jax.tree.map(close, ours, expected)


@pytest.mark.parametrize("favourites", [0, 1, 2])
def test_values_and_gradients_however_skewed_the_choices(favourites):
    arrays = drawn()
    arrays["logits"][:, EXPERTS - favourites :] += 9
    assert_close(outcome(mixture, arrays), outcome(plain, arrays))


@pytest.mark.full  # The test above stands for it.
@pytest.mark.parametrize("tokens", [1, 2, 1100])
def test_other_numbers_of_tokens(tokens):
    arrays = drawn(seq=tokens)
    assert_close(outcome(mixture, arrays), outcome(plain, arrays))


def test_the_options():
    options = {"normalizes": False, "limit": 1.0, "alpha": 1.7, "before": lambda x: -x}
    ours, expected = (
        jax.jit(functools.partial(f, **options))(drawn()) for f in (mixture, plain)
    )
    assert_close(ours, expected)


@pytest.mark.parametrize("oddity", [np.nan, np.inf])
def test_an_odd_weight_reaches_only_the_tokens_that_chose_it(oddity):
    for name in WEIGHTS:
        arrays = drawn()
        arrays["logits"][:, :2] = -9
        arrays["logits"][0, 0] = 9
        clean = outcome(mixture, arrays)
        arrays[name][1] = oddity
        assert_close(outcome(mixture, arrays), clean)
        arrays[name][0] = oddity
        result, gradients = outcome(mixture, arrays)
        assert not np.isfinite(result[0]).any()
        assert_close(result[1:], clean[0][1:])
        assert_close(gradients["x"][1:], clean[1]["x"][1:])


def test_an_odd_token_reaches_only_its_own_experts():
    arrays = drawn()
    arrays["logits"][0, :2] = 9
    clean = outcome(mixture, arrays)
    arrays["x"][0] = np.nan
    result, gradients = outcome(mixture, arrays)
    assert_close(result[1:], clean[0][1:])
    for name in WEIGHTS:
        assert_close(gradients[name][2:], clean[1][name][2:])


def test_an_expert_at_minus_infinity_never_runs():
    arrays = drawn()
    arrays["logits"][:, :-1] = -np.inf
    expected = outcome(plain, arrays)
    for name in WEIGHTS:
        arrays[name][:-1] = np.nan
    assert_close(outcome(mixture, arrays), expected)
    arrays["logits"][0] = -np.inf
    assert np.isnan(outcome(mixture, arrays)[0][0]).all()


def test_weights_that_do_not_fit():
    with pytest.raises(ValueError, match="its `scales` has 7 experts"):
        jax.eval_shape(mixture, drawn() | {"scales": np.ones(7)})
    with pytest.raises(ValueError, match=r"need an input of shape \(4,\)"):
        jax.eval_shape(mixture, drawn() | {"x": np.ones((TOKENS, 5))})


def products(x, matrices, chosen):
    return out_of_experts(jnp.sin(into_experts(x, matrices, chosen)), matrices, chosen)


def plain_products(x, matrices, chosen):
    return jnp.tensordot(jnp.sin(matrices[chosen] @ x), matrices[chosen], 2)


def factors():
    arrays = drawn()
    return arrays["x"], arrays["gate"], np.argsort(arrays["logits"])[:, :2]


def over_tokens(function):
    return jax.vmap(function, (0, None, 0))


def test_mapped_axes_join_one_product():
    x, matrices, chosen = factors()
    twice = jax.vmap(over_tokens(into_experts), (0, None, None))
    jaxpr = jax.make_jaxpr(twice)(np.stack([x, x]), matrices, chosen)
    names = [eqn.primitive.name for eqn in jaxpr.eqns]
    assert names == ["broadcast_in_dim", EXPERT_PRODUCT]


def _mapped_matrices(f, x, matrices, chosen):
    inner = jax.vmap(f, (None, 1, None))
    return over_tokens(inner)(x, jnp.stack([matrices, -2 * matrices], 1), chosen)


def _gradient_of_mapped_matrices(f, x, matrices, chosen):
    return jax.grad(lambda *both: _mapped_matrices(f, *both, chosen).sum(), (0, 1))(
        x, matrices
    )


def _each_tokens_gradient(f, x, matrices, chosen):
    return over_tokens(jax.grad(lambda *args: f(*args).sum(), 1))(x, matrices, chosen)


def _hessian(f, x, matrices, chosen):
    return jax.hessian(lambda m: over_tokens(f)(x, m, chosen).sum())(matrices)


def _gradient_of_a_gradient(f, x, matrices, chosen):
    def slope(x, matrices):
        gradient = jax.grad(lambda m: over_tokens(f)(x, m, chosen).sum())(matrices)
        return jnp.sin(gradient).mean()

    return jax.grad(slope, (0, 1))(x, matrices)


@pytest.mark.costly
@pytest.mark.parametrize(
    "transform",
    [
        _gradient_of_mapped_matrices,
        _each_tokens_gradient,
        _hessian,
        _gradient_of_a_gradient,
    ],
)
def test_transformations(transform):
    run = jax.jit(transform, static_argnums=0)
    assert_close(run(products, *factors()), run(plain_products, *factors()))


@pytest.mark.costly
@pytest.mark.parametrize("adapter", available_adapters())
def test_adapters(adapter):
    arrays = drawn()
    arrays["logits"][:, 0] = -9
    arrays["logits"][:, 1] = 9
    arrays["down"][0] = np.nan
    found = adapter(functools.partial(with_gradients, mixture))(arrays)
    assert_close(found, outcome(plain, arrays))


@pytest.mark.costly
@pytest.mark.parametrize("is_inside", [True, False])
def test_gradients_are_padded_without_a_compile(is_inside):
    def total(matrices, x, chosen):
        y = pz.nx.nmap(products)(x.untag("width"), matrices, chosen.untag("choice"))
        return y.sum().untag("seq").sum().unwrap()

    def plain_total(matrices, x, chosen):
        return over_tokens(plain_products)(x, matrices, chosen).sum()

    if is_inside:
        gradient = pj.Bucketed(jax.grad(total), sizes=(32,))
    else:
        gradient = jax.grad(pj.Bucketed(total, sizes=(32,)))
    x, matrices, chosen = factors()
    for length in TOKENS, 18:
        tokens = pz.nx.wrap(x[:length], "seq", "width")
        choices = pz.nx.wrap(chosen[:length], "seq", "choice")
        with compiles() as seen:
            found = gradient(matrices, tokens, choices)
    assert seen.count == 0
    assert_close(found, jax.jit(jax.grad(plain_total))(matrices, x[:18], chosen[:18]))


@pytest.mark.costly
@pytest.mark.parametrize("tokens", [1, TOKENS])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_one_matrix_is_copied_at_a_time(dtype, tokens):
    sizes = {"seq": tokens, "experts": 64, "neurons": 256, "embedding": 512}
    arrays = {
        name: jax.ShapeDtypeStruct([sizes[x] for x in axes], dtype)
        for name, axes in AXES.items()
    }
    program = jax.jit(mixture).lower(arrays).compile()
    assert program.memory_analysis().temp_size_in_bytes < 8 * (256 * 512 * 4)


@pytest.mark.full  # `test_one_matrix_is_copied_at_a_time` stands for it.
@pytest.mark.parametrize("narrow", [list(AXES), WEIGHTS], ids=["all", "weights"])
def test_sixteen_bits(narrow):
    arrays = drawn()
    arrays |= {name: arrays[name].astype(jnp.bfloat16) for name in narrow}
    found = outcome(mixture, arrays)
    assert found[0].dtype == arrays["x"].dtype
    assert all(found[1][name].dtype == arrays[name].dtype for name in arrays)
    expected = outcome(plain, jax.tree.map(np.float32, arrays))
    assert abs(found[0] - expected[0]).mean() < 0.02 * abs(expected[0]).mean()


def test_float32_is_multiplied_in_full():
    text = jax.jit(mixture).lower(drawn()).as_text()
    assert text.count("dot_general") == text.count("HIGHEST, HIGHEST") > 0


@pytest.mark.full  # The test under `shard_map` stands for it.
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_gradients_on_a_mesh(kind):
    mesh = mesh_of(kind)
    arrays = drawn(neurons=4)
    placed = jax.device_put(arrays, jax.NamedSharding(mesh, jax.P()))
    if kind == "Auto":
        for name in WEIGHTS[:3]:
            spec = [mesh.axis_names[-1] if x == "neurons" else None for x in AXES[name]]
            split = jax.NamedSharding(mesh, jax.P(*spec))
            placed[name] = jax.device_put(arrays[name], split)
    assert_close(outcome(mixture, placed), outcome(plain, arrays))


def test_each_device_routes_its_own_tokens_under_shard_map():
    mesh = mesh_of("Auto")
    rows = jax.P(mesh.axis_names[0])
    x, matrices, chosen = factors()

    def gradients(function):
        def total(x, matrices):
            return function(x, matrices, chosen[:20]).sum()

        return jax.jit(jax.grad(total, (0, 1)))(x[:20], matrices)

    split = jax.shard_map(
        over_tokens(products), mesh=mesh, in_specs=(rows, jax.P(), rows), out_specs=rows
    )
    assert_close(gradients(split), gradients(over_tokens(plain_products)))
