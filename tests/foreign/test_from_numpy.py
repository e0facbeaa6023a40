import copy
import functools
import pickle
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.spatial
import scipy.special
from penzai import pz

import penzai_jit as pj

from ..helpers import (
    Accumulate,
    assert_same,
    block,
    blocks,
    check,
    compiles,
    ones,
    run_python,
    tokens,
    transformer,
)

WAYS = {
    "eager": lambda layer: layer,
    "Jitted": pj.Jitted,
    "jit": lambda layer: jax.jit(lambda *args: layer(*args)),
    "OnNumpy": pj.OnNumpy,
}


@pytest.fixture(params=WAYS)
def way(request):
    return WAYS[request.param]


@pytest.fixture(params=["eager", "Jitted", "OnNumpy"])
def with_values(request):
    return WAYS[request.param]


def sine(**options):
    return pj.FromNumpy(np.sin, vjp=lambda x, g: g * np.cos(x), **options)


def named(**sizes):
    data = np.arange(np.prod(list(sizes.values())), dtype=np.float32) / 7
    return pz.nx.wrap(data.reshape(*sizes.values()), *sizes)


def assert_named(ours, expected):
    assert ours.named_shape == expected.named_shape
    assert_same(ours.order_like(expected), expected)


def test_shapes_are_inferred(with_values):
    table = np.arange(8.0).reshape(4, 2)
    x = jnp.eye(4) + 0.1

    def function(x):
        return {"a": x @ table, "b": (np.linalg.cholesky(x).sum(), x.argmax(0), None)}

    expected = {"a": x @ table, "b": (jnp.linalg.cholesky(x).sum(), x.argmax(0), None)}
    assert_same(with_values(pj.FromNumpy(function))(x), expected)
    tree = scipy.spatial.KDTree(np.eye(4))
    assert with_values(pj.FromNumpy(tree.query))(x)[1].tolist() == [0, 1, 2, 3]
    reduce = functools.partial(scipy.special.logsumexp, axis=0)
    assert_same(with_values(pj.FromNumpy(reduce))(x), jax.nn.logsumexp(x, 0))


def test_a_hook_sees_real_values_once_per_call_and_causes_no_trace(with_values):
    seen, count = [], 0

    def hook(x):
        nonlocal count
        count += 1
        seen.append(x)
        return x[:2] * count

    layer = with_values(pz.nn.Sequential([block(), pj.FromNumpy(hook)]))
    inputs = [ones() * i for i in range(1, 6)]
    layer(inputs[0])
    with pj.watch() as log:
        results = jax.block_until_ready([layer(x) for x in inputs[1:]])
    assert (log.traces, log.compiles, count) == (0, 0, 5)
    np.testing.assert_allclose(seen, [block()(x) for x in inputs], 1e-5)
    np.testing.assert_allclose(results[-1], seen[-1][:2] * 5, 1e-5)


def test_a_hook_runs_although_its_result_is_unused_and_none_passes_through(way):
    seen = []
    hook = pj.FromNumpy(seen.append)
    assert_same(way(hook)(ones()), ones())
    way(lambda x: (hook(x * 2), x)[1])(ones())
    jax.effects_barrier()
    assert [x[0] for x in seen] == [1, 2]


class Recorder:
    def __init__(self):
        self.seen = []

    def __call__(self, x):
        self.seen.append(x)
        return x[:1]


def test_without_real_values_another_shape_needs_out_like():
    recorder, jit = Recorder(), WAYS["jit"]
    with pytest.raises(Exception, match=r"(?s)\[1\].*\[4\].*`out_like`.*Recorder"):
        jit(pj.FromNumpy(recorder))(ones()).block_until_ready()
    for out_like in (
        np.ones(1, "float32"),
        lambda x: jax.ShapeDtypeStruct((1,), x.dtype),
    ):
        assert jit(pj.FromNumpy(recorder, out_like=out_like))(ones()).tolist() == [1]
    assert [x.sum() for x in recorder.seen] == [4] * 3


@pytest.mark.parametrize("name", ["eager", "Jitted", "OnNumpy"])
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x[:1], r"shape \(1,\) and dtype float32.*shape \(4,\)"),
        (lambda x: x.astype(float), "dtype float64.*dtype float32"),
        (lambda x: x.astype("int32"), "dtype int32.*dtype float32"),
        (lambda x: (x, x), "is a tuple"),
    ],
)
def test_each_result_is_checked(name, function, message):
    with pytest.raises((TypeError, ValueError), match=message):
        WAYS[name](pj.FromNumpy(function, out_like=ones()))(ones())


def test_an_integer_that_does_not_fit_is_an_error():
    with pytest.raises(OverflowError, match="jax_enable_x64"):
        pj.FromNumpy(lambda x: np.array(2**40))(ones())


def test_arrays_of_any_layout_pass_and_the_input_is_safe(with_values):
    def function(x, half, empty):
        x += 1
        frozen = x.copy()
        frozen.flags.writeable = False
        views = x.T, x[::2], np.broadcast_to(x[0], (2, 3)), x[::-1], frozen, x[0, 0]
        return *views, half[::-1], empty

    x, half, empty = (
        jnp.arange(6.0).reshape(2, 3),
        jnp.arange(3, dtype="bfloat16"),
        ones()[:0],
    )
    y = x + 1
    expected = y.T, y[::2], y[:1].repeat(2, 0), y[::-1], y, y[0, 0], half[::-1], empty
    for a, b in zip(
        with_values(pj.FromNumpy(function))(x, half, empty), expected, strict=True
    ):
        assert a.dtype == b.dtype
        np.testing.assert_array_equal(a, b)
    assert x[0, 0] == 0


@pytest.mark.parametrize("batched", [False, True])
def test_axes(with_values, batched):
    shapes = []

    def function(x):
        shapes.append(x.shape)
        return x.cumsum(-1)[..., 0, :]

    x = named(b=2, x=3, c=4, y=5)
    layer = pj.FromNumpy(function, axes=("y", "x"), out_axes="z", batched=batched)
    expected = pz.nx.nmap(jnp.cumsum)(x[{"y": 0}].untag("x")).tag("z")
    assert_named(with_values(layer)(x), expected)
    assert shapes == ([(8, 5, 3)] if batched else [(5, 3)] * 8)


def test_axes_of_trees_and_defaults(with_values):
    x, scale = named(b=2, x=3), named(x=3)
    layer = pj.FromNumpy(
        lambda pair, n: {"y": pair[0] * pair[1] * n, "total": pair[0].sum()},
        axes=["x"],
        out_axes={"total": (), "y": ["y"]},
    )
    result = with_values(layer)([x, scale], jnp.float32(2))
    assert_named(result["y"], (x * scale * 2).untag("x").tag("y"))
    assert_named(result["total"], x.untag("x").sum())
    assert_named(with_values(pj.FromNumpy(np.tanh))(x), pz.nx.nmap(jnp.tanh)(x))
    assert_named(with_values(pj.FromNumpy(np.flip))(x.untag("x")), x.untag("x")[::-1])
    declared = pj.FromNumpy(np.negative, axes="x", out_like=x)
    assert_named(with_values(declared)(x), -x)
    assert with_values(declared)(x[{"b": slice(0, 0)}]).named_shape == {"b": 0, "x": 3}


def test_only_the_side_inputs_that_it_names_reach_it():
    layer = pj.Jitted(pj.FromNumpy(lambda x, scale=1: x * scale))
    assert layer(ones(), scale=jnp.float32(3), token_positions=tokens())[0] == 3


TRANSFORMS = {
    "grad": lambda f: jax.grad(lambda x: f(x).sum()),
    "jacrev": jax.jacrev,
    "vmap": lambda f: lambda x: jax.vmap(jax.vmap(f), 1)(jnp.einsum("i,j,k", x, x, x)),
    "vmap of grad": lambda f: jax.vmap(jax.grad(lambda x: f(x))),
    "grad of vmap": lambda f: jax.grad(lambda x: jax.vmap(f)(x) @ x),
    "grad of scan": lambda f: jax.grad(
        lambda x: jax.lax.scan(lambda c, _: (f(c), c), x, length=3)[1].sum()
    ),
    "checkpoint": lambda f: jax.grad(jax.checkpoint(lambda x: f(f(x)).sum())),
}


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("batched", [False, True])
def test_transformations(way, name, batched):
    x, layer = jnp.linspace(0, 1, 4), sine(batched=batched)
    assert_same(
        way(TRANSFORMS[name](lambda x: layer(x)))(x), TRANSFORMS[name](jnp.sin)(x)
    )


def test_vmap_is_one_call_if_batched():
    shapes = []
    layer = pj.FromNumpy(lambda x: shapes.append(x.shape), batched=True)
    jax.vmap(jax.vmap(lambda x: layer(x)))(jnp.ones((2, 3, 4)))
    assert shapes == [(6, 4)]


def test_gradients_of_several_arguments_sum_over_the_batch():
    layer = pj.FromNumpy(np.multiply, vjp=lambda x, w, g: (g * w, g * x), axes="x")

    def gradients(multiply):
        def loss(x, w):
            return multiply(x, w).unwrap("b", "x").var()

        return jax.grad(loss, (0, 1))(named(b=2, x=3), named(x=3))

    assert_same(gradients(pj.Jitted(layer)), gradients(lambda x, w: x * w))


def test_what_cannot_work_is_refused_by_name():
    x, plain = ones(), pj.FromNumpy(np.sin)
    for message, attempt in {
        "has no `vjp`": lambda: jax.grad(lambda x: pj.Jitted(plain)(x).sum())(x),
        "no forward-mode": lambda: jax.jvp(lambda x: sine()(x), (x,), (x,)),
        "no forward-mode derivative": lambda: jax.jacfwd(pj.Jitted(sine()))(x),
        "differentiated twice": lambda: jax.grad(jax.grad(lambda x: sine()(x)))(1.0),
        "cannot be exported": lambda: jax.export.export(jax.jit(lambda x: plain(x)))(x),
    }.items():
        with pytest.raises(NotImplementedError, match=rf"FromNumpy\(sin\) .*{message}"):
            attempt()
    assert jax.grad(lambda x: plain(jax.lax.stop_gradient(x)) @ x)(x).shape == (4,)


def picky(x):
    if x[0] < 0:
        raise ArithmeticError("negative input")
    return x


@pytest.mark.parametrize(
    "wrap", [pj.Jitted, functools.partial(pj.Jitted, donate_state=True), pj.OnNumpy]
)
def test_an_exception_reaches_the_caller_and_writes_nothing(wrap):
    total = pz.StateVariable(jnp.zeros(4))
    layer = wrap(
        pz.nn.Sequential([Accumulate(total), *blocks(2).sublayers, pj.FromNumpy(picky)])
    )
    layer(ones())
    with pytest.raises(ArithmeticError) as caught:
        layer(ones() * -9)
    assert str(caught.value) == "negative input\nRaised in FromNumpy(picky)."
    jax.effects_barrier()
    assert total.value[0] == 1
    layer(ones())
    assert total.value[0] == 2


def test_under_plain_jit_the_error_is_jaxs_with_the_same_words():
    done = run_python("""
        import jax, jax.numpy as jnp, penzai_jit as pj
        from tests.foreign.test_from_numpy import picky

        function = jax.jit(lambda x: pj.FromNumpy(picky)(x))
        try:
            function(-jnp.ones(2)).block_until_ready()
        except Exception as error:
            print(error)
        print(function(jnp.ones(2)))
    """)
    assert "negative input\nRaised in FromNumpy(picky)" in done.stdout
    assert done.stdout.endswith("[1. 1.]\n")


def test_it_splices_into_a_transformer_and_moves_without_a_compile():
    model, x = pj.Jitted(transformer(4)), tokens()
    layer = pj.FromNumpy(np.tanh, axes=("seq", "embedding"))

    def after(index):
        return (
            pz.select(model)
            .at(lambda m: m.body.body.sublayers[index])
            .insert_after(layer)
        )

    check(after(1), x)
    with compiles() as seen:
        after(2)(x)
    assert seen.count == 0


@pytest.mark.parametrize("wrap", [pj.FromNumpy, lambda _: pj.OnNumpy(pz.nn.Identity())])
def test_one_hook_in_every_block_is_one_program(wrap):
    seen = []
    softmaxes = pz.select(pj.Jitted(transformer(6))).at_instances_of(pz.nn.Softmax)
    hooked = softmaxes.insert_after(
        pz.nn.Sequential([wrap(seen.append), pj.FromNumpy(np.abs)])
    )
    with pj.watch() as log:
        hooked(tokens())
    assert log.compiles <= 4
    assert len(seen) == (6 if wrap is pj.FromNumpy else 0)


def test_a_breakpoint_stops_once_per_call_with_real_values(monkeypatch):
    def look(x):
        breakpoint()

    seen = []
    monkeypatch.setattr(
        sys, "breakpointhook", lambda: seen.append(sys._getframe(1).f_locals["x"])
    )
    model = pj.Jitted(pz.nn.Sequential([pz.nn.Elementwise(abs), pj.FromNumpy(look)]))
    for value in 1.0, 2.0:
        assert model(jnp.array([-value])) == value
    assert [x.tolist() for x in seen] == [[1], [2]]


def test_inside_on_numpy_it_is_called_directly():
    seen, x = [], ones()
    with compiles() as xla:
        pj.OnNumpy(pz.nn.Sequential([block(), pj.FromNumpy(seen.append)]))(x)
    assert (xla.count, len(seen)) == (0, 1)


def test_other_functions_are_other_programs():
    first, second = [], []
    for hook in first.append, second.append:
        pj.Jitted(pj.FromNumpy(hook))(ones())
    assert len(first) == len(second) == 1


def test_it_stays_a_layer():
    layer = pj.FromNumpy(np.tanh, out_like=np.ones(4, "float32"))
    for other in copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        assert_same(pj.Jitted(other)(ones()), jnp.tanh(ones()))
    assert "tanh" in repr(layer)


def test_bad_input():
    x = named(b=2, x=3)
    for error, message, attempt in [
        (TypeError, "fn must be", lambda: pj.FromNumpy(3)),
        (TypeError, "axes must be", lambda: pj.FromNumpy(abs, axes=[0])),
        (TypeError, "ShapeDtypeStruct", lambda: pj.FromNumpy(abs, out_like=(3, 4))),
        (ValueError, "has no 'y'", lambda: pj.FromNumpy(abs, axes="y")(x)),
        (
            ValueError,
            "with `out_axes`",
            lambda: pj.FromNumpy(np.ravel, axes=["b", "x"])(x),
        ),
        (
            ValueError,
            "one new name",
            lambda: pj.FromNumpy(abs, axes="x", out_axes="b")(x),
        ),
        (
            ValueError,
            "batched=False",
            lambda: pj.FromNumpy(np.sum, axes="x", batched=True)(x),
        ),
        (TypeError, "is a str", lambda: pj.FromNumpy(str)(ones())),
    ]:
        with pytest.raises(error, match=message):
            attempt()
