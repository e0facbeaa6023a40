"""Linen's and Haiku's own functions are traced once, and follow their interceptors."""

import contextlib
import types

import jax
import jax.numpy as jnp
import pytest

import penzai_jit as pj

from ..helpers import assert_same

X = jnp.linspace(-1, 1, 24).reshape(3, 8)
KEY = jax.random.key(0)


def import_linen():
    return pytest.importorskip("flax.linen", exc_type=ImportError)


def import_haiku():
    return pytest.importorskip("haiku", exc_type=ImportError)


def linen_model():
    nn = import_linen()

    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            x += nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x))
            return nn.Dense(8)(x)

    class Model(nn.Module):
        def setup(self):
            self.blocks = [Block(), Block()]

        def __call__(self, x):
            for block in self.blocks:
                x = block(x)
            return x

    return Model()


@pytest.fixture(scope="module", params=["linen", "haiku"])
def model(request):
    """A function and its arguments, with the library's way to intercept its layers."""
    if request.param == "linen":
        module = linen_model()
        return types.SimpleNamespace(
            apply=module.apply,
            args=(jax.jit(module.init)(KEY, X), X),
            intercept=import_linen().intercept_methods,
            norm=import_linen().LayerNorm,
        )
    hk = import_haiku()

    def forward(x):
        x = hk.LayerNorm(-1, create_scale=True, create_offset=True)(x)
        return hk.nets.MLP([8, 8])(hk.dropout(hk.next_rng_key(), 0.2, x))

    transformed = hk.transform(forward)
    return types.SimpleNamespace(
        apply=transformed.apply,
        args=(jax.jit(transformed.init)(KEY, X), KEY, X),
        intercept=hk.intercept_methods,
        norm=hk.LayerNorm,
    )


@contextlib.contextmanager
def no_trace():
    with pj.watch() as log:
        yield
    assert not log.traces, str(log)


def scaling(settings):
    def interceptor(method, args, kwargs, context):
        result = method(*args, **kwargs)
        is_norm = type(context.module).__name__ == "LayerNorm"
        is_call = context.method_name == "__call__"
        return result * settings["factor"] if is_norm and is_call else result

    return interceptor


@pytest.mark.parametrize("wrap", [pj.Jitted, pj.OnNumpy])
def test_it_is_traced_once(model, wrap):
    wrapped = wrap(model.apply)
    assert_same(wrapped(*model.args), model.apply(*model.args), 1e-4)
    doubled = jax.tree.map(lambda x: 2 * x, model.args[0]), *model.args[1:]
    expected = model.apply(*doubled)
    with no_trace():
        assert_same(wrapped(*doubled), expected, 1e-4)
        assert_same(wrap(model.apply)(*doubled), expected, 1e-4)


@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.costly("linen-False", "haiku-True")
def test_an_interceptor_applies_only_while_it_is_active(model, is_first):
    jitted = pj.Jitted(model.apply)
    settings = {"factor": 2.0}
    interceptor = scaling(settings)

    def check(calls=1):
        expected = jax.jit(lambda: model.apply(*model.args))()
        for _ in range(calls):
            assert_same(jitted(*model.args), expected, 1e-4)

    if not is_first:
        check(calls=6)
    with model.intercept(interceptor):
        check(calls=6)
        settings["factor"] = 3.0
        check()
    check()
    with model.intercept(interceptor), no_trace():
        jitted(*model.args)


def test_an_interceptor_that_keeps_values_is_warned_of(model):
    seen = []

    def keep(method, args, kwargs, context):
        seen.append(method(*args, **kwargs))
        return seen[-1]

    with model.intercept(keep), pytest.warns(match="left a traced value"):
        pj.Jitted(model.apply)(*model.args)


def test_bound_linen_modules():
    module = linen_model()
    variables = jax.jit(module.init)(KEY, X)
    expected = module.bind(variables)(X)
    assert_same(pj.Jitted(module.apply)(variables, X), expected, 1e-4)
    assert_same(pj.Jitted(module).apply(variables, X), expected, 1e-4)
    for bound in pj.Jitted(module).bind(variables), pj.Jitted(module.bind(variables)):
        assert_same(bound(X), expected, 1e-4)
        with no_trace():
            assert_same(bound(X), expected, 1e-4)
        assert_same(bound.body(X), expected, 1e-4)


def test_a_bound_linen_module_that_would_draw_or_write_is_refused():
    nn = import_linen()
    dropout = nn.Dropout(0.5, deterministic=False)
    with pytest.raises(TypeError, match="`rngs=`"):
        pj.Jitted(dropout.bind({}, rngs={"dropout": KEY}))(X)

    norm = nn.BatchNorm(use_running_average=False)
    bound = norm.bind(norm.init(KEY, X), mutable="batch_stats")
    with pytest.raises(TypeError, match="pass it `mutable=`"):
        pj.Jitted(bound)(X)
    assert not bound.variables["batch_stats"]["mean"].any()


def test_linens_axis_rules_and_captured_intermediates():
    nn = import_linen()

    def named(x):
        return x * len(nn.get_logical_axis_rules())

    jitted = pj.Jitted(named)
    assert not jitted(X).any()
    with nn.logical_axis_rules([("batch", None)]):
        assert_same(jitted(X), X)


def test_haikus_getters_and_precision_policies():
    hk = import_haiku()
    import jmp

    linear = hk.without_apply_rng(hk.transform(lambda x: hk.Linear(2)(x)))
    params = linear.init(KEY, X)
    jitted = pj.Jitted(linear.apply)
    jitted(params, X)

    def with_zeros():
        with hk.custom_getter(lambda get, value, context: 0 * get(value)):
            return jitted(params, X)

    assert not hk.transform(with_zeros).apply({}, None).any()
    with hk.mixed_precision.push_policy(hk.Linear, jmp.get_policy("bfloat16")):
        assert jitted(params, X).dtype == jnp.bfloat16
    assert_same(jitted(params, X), linear.apply(params, X))


def test_a_wrapper_inside_haikus_transform():
    hk = import_haiku()
    block = pj.Jitted(lambda x: hk.Linear(8)(x))
    with pytest.raises(ValueError, match=r"(?s)hk.transform.*`pj.Jitted\(f.apply\)`"):
        hk.transform(block).init(KEY, X)

    inner = hk.transform(lambda x: hk.Linear(8)(x))
    params = inner.init(KEY, X)
    outer = hk.transform(lambda x: pj.Jitted(inner.apply)(params, None, jnp.sin(x)))
    assert_same(outer.apply({}, None, X), inner.apply(params, None, jnp.sin(X)))


def test_a_wrapper_inside_a_linen_method():
    nn = import_linen()

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            return pj.Jitted(lambda x: nn.Dense(2)(x))(x)

    with pytest.raises(Exception, match=r"`pj.Jitted\(module.apply\)`"):
        Model().init(KEY, X)


def test_a_replaced_method_of_the_library_is_noticed(model, monkeypatch):
    jitted = pj.Jitted(model.apply)
    before = jitted(*model.args)
    with monkeypatch.context() as patch:
        patch.setattr(model.norm, "__call__", lambda self, x: x)
        assert_same(jitted(*model.args), model.apply(*model.args), 1e-4)
    assert_same(jitted(*model.args), before)
