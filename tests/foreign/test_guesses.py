"""A function's result is learned from its one real call."""

import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from penzai import pz

import penzai_jit as pj

from ..helpers import Accumulate, assert_same, blocks, compiles, ones

WAYS = [lambda f: f, pj.Jitted, pj.OnNumpy]


def logged(seen, name, function=lambda x: None, **options):
    def run(x):
        seen.append((name, x.tolist()))
        return function(x)

    return pj.FromNumpy(run, **options)


@pytest.mark.parametrize("wrap", WAYS[1:])
@pytest.mark.parametrize("use", [jnp.sum, lambda y: y @ jnp.ones(2)])
def test_nothing_runs_twice(wrap, use):
    """With the product, the first trace fails. With the sum, its program does."""
    seen, total = [], pz.StateVariable(jnp.zeros(4))
    layers = [
        Accumulate(total),
        logged(seen, "before"),
        logged(seen, "crop", lambda x: x[:3]),
        logged(seen, "crop again", lambda x: x[1:]),
        pz.nn.Elementwise(use),
        logged(seen, "after"),
    ]
    plain = pz.nn.Sequential(layers)
    expected = [plain(ones()), plain(ones())], seen.copy()
    seen.clear()
    total.value = jnp.zeros(4)
    fresh = [dataclass_copy(x) for x in layers]
    model, x = wrap(pz.nn.Sequential(fresh)), ones()
    first = model(x)
    with pj.watch() as log, compiles() as xla:
        second = model(x)
    assert ([first, second], seen) == expected
    assert (log.traces, xla.count) == (0, 0)


def dataclass_copy(layer):
    """The same layer, of which nothing has been learned."""
    if not isinstance(layer, pj.FromNumpy):
        return layer
    return pj.FromNumpy(functools.partial(layer.fn.__wrapped__))


@pytest.mark.parametrize("wrap", WAYS)
def test_under_transformations_and_in_loops(wrap):
    seen = []
    crop = logged(
        seen, "", lambda x: x[:2] ** 2, vjp=lambda x, g: np.pad(2 * x[:2] * g, (0, 2))
    )
    xs = jnp.arange(8.0).reshape(2, 4)
    gradient = jax.grad(
        wrap(lambda xs: (jax.vmap(lambda x: crop(x))(xs) @ xs[0, :2]).sum())
    )
    assert_same(
        gradient(xs), jax.grad(lambda xs: (xs[:, :2] ** 2 @ xs[0, :2]).sum())(xs)
    )
    assert len(seen) == 2
    other = logged(seen, "", lambda x: x.argmax())
    assert pj.Jitted(lambda xs: jax.lax.map(lambda x: other(x), xs))(xs).tolist() == [
        3,
        3,
    ]
    assert len(seen) == 4


def test_a_layer_that_the_body_makes():
    seen = []
    model = pj.Jitted(lambda x: pj.FromNumpy(lambda x: (seen.append(1), x[:1])[1])(x))
    assert [model(ones()).shape for _ in range(2)] == [(1,)] * 2
    assert seen == [1, 1]


def test_an_unrelated_error_stays_the_models_own():
    total = pz.StateVariable(jnp.zeros(4))
    branch = pz.nn.Elementwise(lambda x: x if x[0] else -x)
    model = pj.Jitted(
        pz.nn.Sequential([Accumulate(total), pj.FromNumpy(np.sin), branch])
    )
    for _ in range(2):
        with pytest.raises(TypeError, match="needs the value of an array"):
            model(ones())
    assert not total.value.any()


def test_a_shape_that_depends_on_values():
    layer = pj.FromNumpy(lambda x: x[x > 0])
    assert [len(layer(jnp.arange(4.0) - i)) for i in range(3)] == [3, 2, 1]
    with pytest.raises(ValueError, match="may depend only on the arguments' types"):
        jax.vmap(lambda x: layer(x))(jnp.array([[1.0, 1], [0, 1]]))


@pytest.mark.parametrize("wrap", [*WAYS, lambda f: jax.jit(lambda x: f(x))])
def test_a_hook_that_adds_into_a_file(wrap, tmp_path):
    np.save(path := tmp_path / "sum.npy", np.zeros(4, np.float32))

    def add(x):
        np.lib.format.open_memmap(path)[:] += x

    wrap(pj.FromNumpy(add))(ones()).block_until_ready()
    assert np.load(path).tolist() == [1] * 4


@pytest.mark.parametrize("wrap", WAYS)
def test_an_edit_in_place_takes_effect(wrap):
    def zero(*arrays):
        arrays[-1][0] = 0

    layer, x = wrap(pj.FromNumpy(zero)), ones()
    assert (layer(x).tolist(), x[0]) == ([0, 1, 1, 1], 1)
    with pytest.raises(ValueError, match="other than its first"):
        layer(x, x)
    with pytest.raises(NotImplementedError, match="has no `vjp`"):
        jax.grad(lambda x: layer(x).sum())(x)
    with pytest.raises(ValueError, match="in `axes`"):
        layer(pz.nx.ones({"a": 2, "b": 2}))


def test_64_bits_are_exact_or_refused():
    layer, times = pj.FromNumpy(lambda t: t - t[0]), 1.7e9 + np.arange(3.0)
    for x in times, pz.nx.NamedArray(pz.nx.ones({"t": 3}).named_axes, times):
        with pytest.raises(ValueError, match="jax_enable_x64"):
            layer(x)
    with pytest.raises(OverflowError, match="jax_enable_x64"):
        layer(np.array([2**32 + 5]))
    assert layer(np.arange(3.0)).tolist() == [0, 1, 2]
    with jax.enable_x64(True):
        assert pj.Jitted(layer)(times).tolist() == [0, 1, 2]


@pytest.mark.parametrize("wrap", [pj.Jitted, pj.OnNumpy])
def test_a_dropped_hook_is_freed(wrap):
    model, refs = blocks(2), []
    for _ in range(3):
        refs.append(weakref.ref(array := np.zeros(4)))
        hook = pj.FromNumpy(functools.partial(np.copyto, array))
        layer = wrap(pz.nn.Sequential([*model.sublayers, hook]))
        layer(ones()), layer(ones())
        jax.grad(lambda x, layer=layer: layer(x).sum())(ones())
    del array, hook, layer
    gc.collect()
    assert [ref() for ref in refs] == [None] * 3


def test_an_outer_jit_keeps_its_hook():
    seen, layers = [], {}
    layers["hook"] = pj.Jitted(pj.FromNumpy(lambda x: seen.append(1)))
    layers["hook"](ones())
    compiled = jax.jit(lambda x: layers["hook"](x)).lower(ones()).compile()
    layers.clear()
    gc.collect()
    compiled(ones()).block_until_ready()
    assert seen == [1, 1]


@pytest.mark.any_device
@pytest.mark.parametrize("wrap", [jax.jit, pj.Jitted])
def test_a_hook_on_a_slice_runs_once(wrap):
    seen = []
    hook = pj.FromNumpy(seen.append)
    wrap(lambda x: x.at[:8].set(hook(x[8:])))(jnp.ones((16, 64))).block_until_ready()
    assert len(seen) == 1


@pytest.mark.any_device
def test_a_plain_jit_works_again_after_a_hook_has_raised():
    def picky(x):
        assert x[0, 0] > 0

    function = jax.jit(lambda x: pj.FromNumpy(picky)(x) @ x)
    for sign in 1, -1, 1, 1:
        x = (
            sign * jnp.ones((500, 500)) @ jnp.eye(500)
        )  # Not ready, so the call is queued.
        if sign > 0:
            assert function(x)[0, 0] == 500
        else:
            with pytest.raises(Exception, match="AssertionError"):
                function(x).block_until_ready()
