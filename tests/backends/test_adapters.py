"""An adapter is a layer like `Jitted`, whose arithmetic runs in another library."""

import copy
import dataclasses
import gc
import pickle
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend import core as jex_core
from penzai import pz

import penzai_jit as pj
from penzai_jit._backends import user_rules
from penzai_jit._interop import libraries
from penzai_jit._interop.bridge import Bridge

from ..helpers import (
    Accumulate,
    assert_same,
    block,
    blocks,
    check,
    linear,
    ones,
    run_python,
    vector,
    weights_of,
)

SCALE = 2.0


def name_of(adapter):
    return adapter.__name__.removeprefix("On").lower()


@pytest.fixture
def register(monkeypatch):
    monkeypatch.setattr(user_rules, "_rules", {})
    return pj.register_primitive


@pytest.fixture
def sines(adapter, register):
    """The arrays that the library has been asked to take the sine of."""
    seen, xp = [], libraries.get(name_of(adapter)).xp
    register(
        jax.lax.sin_p, name_of(adapter), lambda x, **_: seen.append(x) or xp.sin(x)
    )
    return seen


def test_it_stays_a_model(adapter):
    wrapped, x = adapter(linear()), vector()
    check(wrapped, x)
    assert wrapped.sublayers is wrapped.body.sublayers
    assert pj.unwrap(wrapped) is wrapped.body
    for other in pickle.loads(pickle.dumps(wrapped)), copy.deepcopy(wrapped):
        assert type(other) is adapter
        check(other, x)
    check(dataclasses.replace(wrapped, body=linear(seed=1)), x)
    check(pz.select(wrapped).at(lambda m: m.body).apply(lambda m: pz.nn.Residual(m)), x)
    assert not pj.explain(wrapped, (x,)).will_trace
    assert "Linear" in repr(wrapped)


def test_it_is_never_stale(adapter, monkeypatch):
    layer, table = block(), np.ones(4, np.float32)
    wrapped = adapter(pz.nn.Sequential([layer, jax.tree_util.Partial(scaled, table)]))
    first = check(wrapped, ones())
    kept = np.array(first)
    layer.weight.value = layer.weight.value * 3
    check(wrapped, ones())
    table[0] = 5
    check(wrapped, ones())
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    check(wrapped, ones())
    np.testing.assert_array_equal(first, kept)


def scaled(table, x):
    return x * table * SCALE


def test_state_and_random_streams(adapter):
    def build():
        stream = pz.RandomStream.from_base_key(jax.random.key(0))
        layers = [Accumulate(pz.StateVariable(jnp.zeros(4))), pz.nn.Elementwise(abs)]
        return pz.nn.Sequential(layers), stream

    def noisy(model, stream, x):
        return model(x) + jax.random.uniform(stream.next_key(), x.shape)

    ours, eager = build(), build()
    for _ in range(3):
        assert_same(adapter(noisy)(*ours, ones()), noisy(*eager, ones()))
    assert_same(pz.freeze_variables(ours)[1].offset.value, eager[1].offset.value)


def test_v1_effects_cross(adapter):
    from penzai.deprecated.v1 import pz as v1

    dropout = v1.nn.StochasticDropout(0.5)
    model = v1.de.WithFrozenRandomState.handling(
        v1.nn.Sequential([adapter(dropout)]), jax.random.key(0), 0
    )
    x = pz.nx.ones({"x": 16})
    expected = check(model, x)
    enclosed = pj.enclose_handlers(model)
    assert type(enclosed) is adapter
    assert_same(enclosed(x), expected)
    assert type(pj.swap_backend(enclosed, "jax")) is pj.v1.Jitted


def test_results_keep_weak_types_keys_and_devices(adapter):
    def function(x, key):
        return jnp.add(1, 2.0), jnp.full(2, 1.0), jax.random.split(key), x, x + 1

    device = jax.devices()[-1]
    args = jax.device_put(ones(), device), jax.random.key(0)
    ours = check(adapter(function), *args)
    assert [x.weak_type for x in ours[:2]] == [True, True]
    assert ours[-1].devices() == {device}


def test_weights_convert_once_and_are_not_kept_alive(adapter, monkeypatch):
    lib, model, x = libraries.get(name_of(adapter)), blocks(3), ones()
    wrapped = adapter(model)
    wrapped(x)
    converted, convert = [], lib.from_jax
    monkeypatch.setattr(
        lib, "from_jax", lambda a: converted.append(id(a)) or convert(a)
    )
    wrapped(x)
    adapter(model)(x)
    if not lib.borrows(x):  # A view of a GPU's memory is made again for each call.
        assert converted == [id(x)] * 2

    weight = weakref.ref(weights_of(model).value)
    del model, wrapped
    gc.collect()
    assert weight() is None


def test_weights_are_not_copied(adapter, register):
    seen = []
    register("neg", name_of(adapter), lambda x: seen.append(x) or -x)
    weight = jnp.ones(64)
    adapter(jax.tree_util.Partial(jnp.negative, weight))()
    address = getattr(seen[0], "data_ptr", None) or (lambda: seen[0].ctypes.data)
    if adapter is not pj.OnCupy:
        assert address() == weight.unsafe_buffer_pointer()


TRANSFORMS = {
    "Jitted": lambda f: pj.Jitted(pz.nn.Sequential([f])),
    "jit": lambda f: jax.jit(lambda x: f(x)),
    "grad": lambda f: jax.grad(lambda x: f(x).sum()),
    "jit of grad": lambda f: jax.jit(jax.grad(lambda x: f(x).sum())),
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (x,)),
    "hessian": lambda f: jax.hessian(lambda x: f(x).sum()),
    "vmap": lambda f: lambda x: jax.vmap(lambda x: f(x), 1)(jnp.outer(x, x[:3])),
    "scan": lambda f: lambda x: jax.lax.scan(lambda c, _: (f(c), c), x, length=2),
    "checkpoint": lambda f: jax.grad(jax.checkpoint(lambda x: f(x).sum())),
    "OnNumpy": lambda f: pj.OnNumpy(pz.nn.Sequential([f])),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_under_a_transformation_it_runs_on_its_own_library(adapter, sines, name):
    model = pz.nn.Sequential([block(), pz.nn.Elementwise(lambda x: x * jnp.sin(x))])
    x, transform = jnp.linspace(0, 1, 4), TRANSFORMS[name]
    ours = jax.block_until_ready(transform(adapter(model))(x))
    assert {pj.backend_of(x) for x in sines} == {name_of(adapter)}
    assert_same(ours, transform(model)(x))


def test_keys_integers_and_state_pass_a_jitted(adapter):
    def body(state, key, n):
        state.value += jax.random.normal(key, (4,), jnp.bfloat16)
        return jax.random.split(key), n.astype("uint32") - 5

    ours, eager = (pz.StateVariable(jnp.zeros(4, jnp.bfloat16)) for _ in range(2))
    args = jax.random.key(0), jnp.int32(3)
    assert_same(pj.Jitted(adapter(body))(ours, *args), body(eager, *args))
    np.testing.assert_allclose(
        *(v.value.astype("float32") for v in (ours, eager)), 0.02
    )


def test_the_route_by_copies_that_accelerators_take(monkeypatch):
    monkeypatch.setattr(Bridge, "_by_buffers", Bridge._by_copies)
    check(pj.Jitted(pj.OnNumpy(blocks(2))), ones())


def test_custom_derivatives_hold_under_jax(adapter):
    clipped = jax.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -1, 1),))
    gradient = jax.grad(lambda x: adapter(lambda x: clipped(x) * 9)(x).sum())(ones())
    np.testing.assert_array_equal(gradient, 1)


def test_callbacks_run_on_every_call_in_order(adapter):
    seen = []

    def body(x):
        jax.debug.callback(lambda: seen.append("first"), ordered=True)
        jax.debug.callback(lambda x: seen.append(float(x[0])), x * 2, ordered=True)

    for layer in adapter(body), pj.Jitted(adapter(body)):
        seen.clear()
        with pj.watch() as log:
            layer(ones()), layer(ones())
        assert seen == ["first", 2.0] * 2
        assert log.traces <= 2


def test_export_is_refused(adapter):
    with pytest.raises(
        NotImplementedError, match=r"adapter around .body cannot be export"
    ):
        jax.export.export(jax.jit(lambda x: adapter(block())(x)))(ones())


triple_p = jex_core.Primitive("triple")
triple_p.def_impl(lambda x, *, offset: 3 * x + offset)
triple_p.def_abstract_eval(lambda x, *, offset: x)


def test_a_missing_rule_is_named_before_anything_runs_and_can_be_added(
    adapter, register
):
    ran, total = [], pz.StateVariable(jnp.zeros(4))

    def body(x, total):
        jax.debug.callback(lambda: ran.append(1))
        total.value += x
        return jax.lax.cond(x[0] > 0, lambda: triple_p.bind(x, offset=1), lambda: x)

    line = body.__code__.co_firstlineno + 3
    for layer in adapter(body), pj.Jitted(adapter(body)):
        with pytest.raises(
            NotImplementedError, match=f"triple, used at .*adapters.py:{line}"
        ):
            layer(ones(), total)
    assert (ran, total.value.sum()) == ([], 0)

    register("triple", name_of(adapter), lambda x, offset: 3 * x + offset)
    np.testing.assert_array_equal(adapter(body)(ones(), total), 4)
    register(triple_p, name_of(adapter), lambda x, offset: x[:2])
    with pytest.raises(TypeError, match=r"returned float32\[2\].*float32\[4\]"):
        adapter(body)(ones(), total)


def test_other_random_generators_are_missing_rules(adapter):
    with pytest.raises(
        NotImplementedError, match=r"random_bits .*only threefry2x32.*adapters.py"
    ):
        adapter(lambda key: jax.random.uniform(key))(jax.random.key(0, impl="rbg"))


def test_verify_finds_the_region_with_a_wrong_rule(adapter, register):
    model = pz.nn.Sequential([block(0), block(1, scale=np.float32(2)), block(2)])
    assert pj.verify(adapter(model), (ones(),)).ok
    register("tanh", name_of(adapter), lambda x, **_: x)
    outcome = pj.verify(adapter(model), (ones(),))
    assert (outcome.ok, outcome.path) == (False, ".body.sublayers[0]")


def test_swap_backend(adapter):
    model = pz.nn.Sequential([pj.Jitted(blocks(2), regions=None), pj.OnNumpy(block())])
    swapped = pj.swap_backend(model, name_of(adapter))
    assert [type(x) for x in swapped.sublayers] == [adapter] * 2
    assert swapped.sublayers[0].regions is None
    assert weights_of(swapped) is weights_of(model)
    check(swapped, ones())
    back = pj.swap_backend(swapped, "jax")
    assert [type(x) for x in back.sublayers] == [pj.Jitted] * 2
    assert pj.swap_backend(back, "jax") is back


def test_bad_input():
    with pytest.raises(
        ValueError, match=r'"jax", "torch", "numpy", "cupy", not .pytorch'
    ):
        pj.swap_backend(pj.Jitted(block()), "pytorch")
    with pytest.raises(ValueError, match=r"pj.OnNumpy\(model\)"):
        pj.swap_backend(block(), "numpy")
    with pytest.raises(TypeError, match="must be callable"):
        pj.OnNumpy(3)
    with pytest.raises(TypeError, match="swap_backend"):
        pj.lower(pj.OnNumpy(block()), (ones(),))
    with pytest.raises(TypeError, match="sin_p"):
        pj.register_primitive(jnp.sin, "numpy", np.sin)
    with pytest.raises(ValueError, match="backend must be"):
        pj.register_primitive("sin", "jax", np.sin)


def test_libraries_load_on_first_use_and_a_missing_one_names_its_extra():
    done = run_python("""
        import sys
        import jax.numpy as jnp, numpy as np
        import penzai_jit as pj

        pj.OnNumpy(jnp.tanh)(pj.convert(np.ones(2), "jax"))
        pj.backend_of(pj.convert([jnp.ones(2)], "numpy", bits=64))
        print([name for name in ("torch", "scipy", "cupy") if name in sys.modules])
        sys.modules.update(torch=None, cupy=None)
        for adapter in pj.OnTorch, pj.OnCupy:
            try:
                adapter(jnp.tanh)(jnp.ones(2))
            except ImportError as error:
                print(str(error).split()[-1])
    """)
    assert done.stdout.split() == [
        "[]",
        '"penzai-jit[torch]"`.',
        '"penzai-jit[cupy-cuda13]"`.',
    ]
