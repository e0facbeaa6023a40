"""Code that Python runs in the middle of a trace is not the model's."""

import functools
import gc
import signal
import threading

import equinox as eqx
import jax.numpy as jnp
import pytest
from penzai import pz

import penzai_jit as pj

from ..helpers import assert_same, compiles

X = jnp.arange(3.0)
NOTED = []


def model_that_calls(function):
    class Block(eqx.Module):
        inner: eqx.nn.LayerNorm

        def __call__(self, x):
            function()
            return jnp.sin(self.inner(x)) + x

    return pz.nn.Sequential([Block(eqx.nn.LayerNorm(3)) for _ in range(3)])


def note(*_):
    NOTED.append("interrupted")


def check_unaffected(model):
    """Regions are kept, and neither the first call's notes nor later ones count."""
    NOTED.clear()
    jitted = pj.Jitted(model, regions=type(model.sublayers[0]))
    with pj.watch() as log:
        jitted(X)
    assert "fuse" not in [event.kind for event in log.events]
    NOTED.append("later")
    with pj.watch() as log, compiles() as seen:
        result = jitted(X)
    assert (log.traces, seen.count) == (0, 0)
    assert_same(result, model(X))


def litter():
    return [[] for _ in range(3 * gc.get_threshold()[0])]


def test_callback_of_the_collector(request):
    gc.callbacks.append(note)
    request.addfinalizer(lambda: gc.callbacks.remove(note))
    check_unaffected(model_that_calls(litter))
    assert "interrupted" in NOTED


def test_finalizer():
    class Cycle:
        def __init__(self):
            self.itself = self

        def __del__(self):
            note()

    def block():
        Cycle()
        litter()

    check_unaffected(model_that_calls(block))
    gc.collect()
    assert (
        NOTED.count("interrupted") == 2 + 3
    )  # Two blocks are traced. All run plainly.


def handler(number, frame, option=None):
    del number, frame
    note()


class Job:
    def __call__(self, number, frame):
        note()


@pytest.mark.parametrize(
    "handler",
    [handler, note, Job(), Job().__call__, functools.partial(handler, option=1)],
    ids=["function", "star", "object", "method", "partial"],
)
def test_signal_handler(handler, request):
    old = signal.signal(signal.SIGTERM, handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGTERM, old))
    check_unaffected(model_that_calls(lambda: signal.raise_signal(signal.SIGTERM)))
    assert [*["interrupted"] * 2, "later", *["interrupted"] * 3] == NOTED


def test_handler_that_the_model_calls_is_watched(request):
    scale = [2.0]

    def shared(*_):
        return scale[0]

    def body(x):
        return x * shared()

    old = signal.signal(signal.SIGTERM, shared)
    request.addfinalizer(lambda: signal.signal(signal.SIGTERM, old))
    jitted = pj.Jitted(body)
    jitted(X)
    scale[0] = 3.0
    assert_same(jitted(X), body(X))


@pytest.mark.parametrize("is_enabled", [True, False])
def test_collector_is_left_as_it_was(is_enabled, request):
    def fail():
        raise KeyError("mine")

    request.addfinalizer(gc.enable)
    (gc.enable if is_enabled else gc.disable)()
    pj.Jitted(model_that_calls(lambda: None))(X)
    assert gc.isenabled() == is_enabled
    with pytest.raises(KeyError, match="mine"):
        pj.Jitted(model_that_calls(fail))(X)
    assert gc.isenabled() == is_enabled


def test_collector_stays_on_in_traces_that_overlap():
    started = threading.Event()
    finish = threading.Event()
    states = []

    def first(x):
        started.set()
        finish.wait(60)
        return x + 1

    def second(x):
        finish.set()
        thread.join()
        states.append(gc.isenabled())
        return x + 2

    thread = threading.Thread(target=pj.Jitted(first), args=(X[:2],))
    thread.start()
    assert started.wait(60)
    assert_same(pj.Jitted(second)(X), X + 2)
    assert (states, gc.isenabled()) == ([True], True)
