"""A trace depends on the code that ran, wherever that was found, and on no other."""

import concurrent.futures
import contextlib
import functools
import importlib
import sys
import textwrap
import types
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from penzai import pz

import penzai_jit as pj
from penzai_jit._signature import stamps

from ..helpers import Apply, check, check_often, ones, vector
from .test_staleness import Plain, assert_follows

RATE = 2.0
HISTORY = []


@pytest.fixture
def new_rate(monkeypatch):
    return lambda: monkeypatch.setitem(globals(), "RATE", 3.0)


def rated(x):
    return x * RATE


@pytest.mark.parametrize("folder", ["project", "site-packages"])
@pytest.mark.parametrize(
    "use",
    [
        lambda module: (lambda x, settings: x * settings.scale, module),
        lambda module: (lambda x, box: x * box["m"].scale, {"m": module}),
        lambda module: (Apply(lambda x, m, _: x * m.scale, module),),
        lambda module: (lambda x: x * module.scale,),
    ],
)
def test_a_module_as_a_value(use, folder):
    module = types.ModuleType("settings")
    module.__file__, module.scale = f"/{folder}/settings.py", 2
    body, *args = use(module)
    assert_follows(pj.Jitted(body), lambda: setattr(module, "scale", 4), ones(), *args)


@pytest.mark.parametrize("in_closure", [False, True])
@pytest.mark.parametrize("wrap", [optax.chain, optax.apply_if_finite])
def test_a_schedule_inside_an_optimizer(wrap, in_closure, new_rate):
    rates = [2.0]
    inner = optax.sgd((lambda step: rates[0]) if in_closure else lambda step: RATE)
    optimizer = wrap(inner) if wrap is optax.chain else wrap(inner, 1)
    jitted = pj.Jitted(lambda x: optimizer.update(x, optimizer.init(x))[0])
    assert_follows(jitted, lambda: new_rate() or rates.insert(0, 3.0))


def test_a_function_that_nothing_leads_to(new_rate, monkeypatch):
    monkeypatch.setattr(sys, "hidden_away", [rated], raising=False)
    assert_follows(pj.Jitted(lambda x: sys.hidden_away[0](x)), new_rate)


def test_a_rule_that_is_defined_again():
    f = jax.custom_vjp(lambda x: x)
    jitted = pj.Jitted(lambda x: f(x))
    for slope in (2.0, 3.0):
        f.defvjp(lambda x: (x, None), lambda _, g, slope=slope: (g * slope,))
        assert jax.grad(jitted)(1.0) == slope


def with_jvps():
    f = jax.custom_jvp(lambda x: x)
    f.defjvps(lambda tangent, result, x: rated(tangent))
    return f


class Reversal(eqx.Module):
    def backward(self, g):
        return rated(g)

    def __call__(self, x):
        f = jax.custom_vjp(lambda x: x)
        f.defvjp(lambda x: (x, None), lambda _, g: (self.backward(g),))
        return f(x)


@jax.custom_gradient
def with_gradient(x):
    return x, lambda g: g * RATE


@pytest.mark.parametrize(
    "body",
    [
        with_jvps(),
        Reversal(),
        with_gradient,
        pz.nn.Sequential([Reversal(), Reversal()]),
    ],
)
def test_what_a_rule_reads(body, new_rate):
    jitted = pj.Jitted(body)
    before = jax.grad(jitted)(1.0)
    new_rate()
    assert before != jax.grad(jitted)(1.0) == jax.grad(body)(1.0)


@pytest.mark.parametrize(
    "statement",
    [
        "from ..settings import SCALE",
        "from .. import settings; SCALE = settings.SCALE",
        "import project.settings; SCALE = project.settings.SCALE",
        "import importlib; SCALE = importlib.import_module('project.settings').SCALE",
    ],
)
def test_an_import_inside_a_function(statement, tmp_path, monkeypatch):
    (tmp_path / "project" / "models").mkdir(parents=True)
    (tmp_path / "project" / "settings.py").write_text("SCALE = 2")
    source = f"""
        def body(x, *_):
            {statement}
            return x * SCALE
    """
    (tmp_path / "project" / "models" / "net.py").write_text(textwrap.dedent(source))
    monkeypatch.syspath_prepend(tmp_path)
    for name in [name for name in sys.modules if name.split(".")[0] == "project"]:
        del sys.modules[name]
    block = Apply(importlib.import_module("project.models.net").body)
    assert_follows(
        pj.Jitted(pz.nn.Sequential([block, block])),
        lambda: setattr(sys.modules["project.settings"], "SCALE", 4),
    )


def test_a_librarys_method_or_function_is_replaced(monkeypatch, new_rate):
    groups = [pz.nn.Sequential([pz.nn.ConstantRescale(5)]) for _ in range(2)]
    jitted = pj.Jitted(pz.nn.Sequential(groups))
    replace = functools.partial(monkeypatch.setattr, pz.nn.ConstantRescale, "__call__")
    assert_follows(jitted, lambda: replace(lambda self, x: rated(x)), vector())
    assert_follows(jitted, new_rate, vector())
    assert_follows(jitted, lambda: replace(pz.nn.Identity.__call__), vector())

    jitted = pj.Jitted(lambda x: jax.nn.gelu(x))
    assert_follows(jitted, lambda: monkeypatch.setattr(jax.nn, "gelu", jnp.tanh))


@pytest.mark.parametrize("weak", [weakref.proxy, weakref.ref, weakref.WeakMethod])
def test_a_weak_reference(weak):
    class Box(Plain):
        def __call__(self):
            return self

    box = Box(2)
    held = weak(box.__call__ if weak is weakref.WeakMethod else box)
    jitted = pj.Jitted(lambda x: x * held()().k)
    assert_follows(jitted, lambda: setattr(box, "k", 3))


def test_a_cache_that_is_cleared(new_rate):
    rate = functools.cache(lambda: rated(1))
    rate()
    assert_follows(
        pj.Jitted(lambda x: x * rate()), lambda: new_rate() or rate.cache_clear()
    )


def test_code_on_another_thread(new_rate):
    def body(x):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            return x * pool.submit(rated, 1).result()

    assert_follows(pj.Jitted(body), new_rate)


@contextlib.contextmanager
def hooks_taken(*setters):
    old = sys.gettrace(), sys.getprofile()
    for setter in setters:
        setter(lambda *_: None)
    try:
        yield
    finally:
        sys.settrace(old[0]), sys.setprofile(old[1])


@pytest.mark.parametrize(
    "setters", [[], [sys.settrace], [sys.settrace, sys.setprofile]]
)
def test_under_a_debugger_and_a_profiler(setters, new_rate):
    with hooks_taken(*setters):
        hooks = sys.gettrace(), sys.getprofile()
        assert_follows(pj.Jitted(lambda x: rated(x)), new_rate)
        assert (sys.gettrace(), sys.getprofile()) == hooks


def test_a_debugger_that_starts_during_the_trace(new_rate):
    with hooks_taken():
        jitted = pj.Jitted(lambda x: sys.settrace(None) or rated(x))
        assert_follows(jitted, new_rate)


def plot_history():
    return HISTORY


def test_code_that_never_runs_costs_nothing(monkeypatch):
    data, runs = np.zeros(100_000), []

    class Block(eqx.Module):
        debug: bool = eqx.field(static=True)
        notes = runs

        def plot(self, history=HISTORY):
            return HISTORY, data, self.notes

        def __call__(self, x):
            return x + len(self.plot()[0] + plot_history()) if self.debug else x * 2

    def forbidden(value):
        raise AssertionError("An array that no code reads was hashed.")

    with pj.watch() as log, monkeypatch.context() as patch:
        patch.setattr(stamps.Buffer, "of", forbidden)
        jitted = pj.Jitted(eqx.nn.Lambda(Block(False)))
        for i in range(20):
            HISTORY.append(i), runs.append(i)
            check(jitted, ones())
    assert log.traces == 1
    assert_follows(pj.Jitted(Block(True)), HISTORY.clear)


def test_calls_that_run_different_code_keep_their_traces():
    def cell():
        return pj.Jitted(branching)

    def branching(x, training):
        return rated(x) if training else x

    jitted = cell()
    jitted(ones(), True), jitted(ones(), False)
    with pj.config(on_retrace="raise"):
        for training in (True, False, False, True):
            check(jitted, ones(), training), check(cell(), ones(), training)


@pytest.mark.parametrize("wrap", [np.float64, np.array])
def test_a_numpy_number_that_float32_would_round(wrap):
    def divide(x, b, _):
        return x / (1 - b)

    assert check_often(pj.Jitted(Apply(divide, wrap(0.99999999))), ones())[0] > 9e7
    assert check(pj.Jitted(divide), ones(), wrap(0.99999999), None)[0] > 9e7
    b = np.array(0.5)
    assert_follows(pj.Jitted(Apply(divide, b)), lambda: b.fill(0.99999999))


def test_unrelated_lambdas_are_not_retraces():
    def cell():
        return pj.Jitted(lambda x: x * 3)

    with pj.config(on_retrace="raise"):
        pj.Jitted(lambda x: x + 1)(ones()), pj.Jitted(lambda x: x * 2)(ones())
        pj.Jitted(jax.vmap(lambda x: x - 1))(ones()), cell()(ones())
        with pytest.raises(RuntimeError, match="traced again"):
            cell()(ones())


def test_closures_with_one_name_have_short_names():
    def adder(k):
        return lambda x: x + k[0]

    boxes = [[i] for i in range(300)]
    jitted = pj.Jitted(pz.nn.Sequential([eqx.nn.Lambda(adder(box)) for box in boxes]))
    jitted(ones())
    boxes[-1][0] = 0
    (reason,) = pj.explain(jitted, (ones(),)).reasons
    assert reason.endswith("<lambda> #300[0]: 299 -> 0")
