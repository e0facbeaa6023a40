"""A call does nothing to the user's program that `jax.jit` would not."""

import functools
import gc
import inspect
import os
import random
import signal
import sys
import threading
from traceback import walk_stack

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from penzai import pz

import penzai_jit as pj
from penzai_jit._base.context import is_transformed
from penzai_jit._signature.call import capture
from penzai_jit._trace import listeners, scope
from penzai_jit._trace.lookup import trace_for

from ..helpers import (
    Accumulate,
    Apply,
    Block,
    assert_same,
    blocks,
    check,
    ones,
    run_python,
)
from .test_boundaries import Step, model

STRIDE = 20 if os.environ.get("HYPOTHESIS_PROFILE") == "thorough" else 400


class Handshake:
    """Has another thread call `action` in the middle of whatever calls this."""

    def __init__(self, action):
        self.count = 0
        self.run = lambda: self._on_thread(action)

    def _on_thread(self, action):
        thread = threading.Thread(target=action)
        thread.start()
        thread.join()
        self.count += 1


@pytest.mark.filterwarnings("ignore:.*traces in a row")
@pytest.mark.parametrize("does", ["fails", "draws", "edits", "nothing"])
def test_another_threads_writes_stay(does):
    items = []
    table = {}
    event = threading.Event()
    rng = np.random.default_rng(0)

    def write():
        items.append(1), table.update({len(table): 1}), event.set()

    other = Handshake(write)

    def use(self, x, found):
        other.run()
        x = x + len(items) * len(table) * event.is_set() * 0
        if does == "fails":
            return x + jnp.ones(5)
        if does == "edits":
            found.append(x)
        return x + (rng.normal() if does == "draws" else 0)

    jitted = pj.Jitted(model(use, lambda ls, x: [f(x, [x]) for f in ls]))
    if does == "fails":
        with pytest.raises(TypeError, match="incompatible shapes"):
            jitted(ones())
    else:
        jitted(ones())
    assert len(items) == len(table) == other.count == (1 if does == "fails" else 3)
    assert event.is_set()


@pytest.mark.filterwarnings("ignore:.*traces in a row")
def test_a_global_that_another_thread_changes_during_the_trace():
    box = {"scale": 1}
    other = Handshake(lambda: box.update(scale=2))
    jitted = pj.Jitted(lambda x: (x * box["scale"], other.run())[0])
    assert [jitted(1), jitted(1)] == [1, 2]


@pytest.mark.parametrize("error", [KeyError, TypeError, ValueError])
@pytest.mark.parametrize("where", [0, 1, 2])
def test_a_block_that_raises_runs_once(error, where):
    runs = []

    def use(self, x, index):
        if index == where:
            runs.append(index)
            raise error("mine")
        return x

    with pytest.raises(error, match="mine"):
        pj.Jitted(model(use, lambda ls, x: [f(x, i) for i, f in enumerate(ls)]))(ones())
    assert runs == [where]


def test_a_parent_catches_the_error_of_a_stock_block_that_had_written():
    def run(wrap):
        stream = pz.RandomStream.from_base_key(jax.random.key(0))
        steps = [pz.nn.StochasticDropout(0.5), pz.nn.Softmax("missing")]
        failing = pz.nn.Sequential([pz.nn.Sequential(steps)] * 2)

        def parent(x, layer, _):
            with pytest.raises((KeyError, ValueError)):
                layer[0](x, random_stream=layer[1])
            return x

        wrap(Apply(parent, (failing, stream)))(pz.nx.ones({"x": 2}))
        return stream.offset.value

    assert run(pj.Jitted) == run(lambda layer: layer) == 1


def in_finalizer(frame):
    return any(x.f_code.co_name in ("forget", "remove") for x, _ in walk_stack(frame))


def interrupted(function, at, error):
    """Raises `error` as the `at`th function starts or returns, as a signal would.

    It says whether that happened. Python drops an exception in a finalizer, so those
    are passed over.
    """
    remaining = at

    def count(frame, event, _):
        nonlocal remaining
        is_ours = str(frame.f_globals.get("__name__")).startswith("penzai_jit")
        if is_ours and event in ("call", "c_return"):
            is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR
            if not (is_generator or (remaining == 1 and in_finalizer(frame))):
                remaining -= 1
                if not remaining:
                    raise error

    sys.setprofile(count)
    try:
        function()
    except error:
        return True
    finally:
        sys.setprofile(None)
    assert remaining > 0, "The exception was swallowed."
    return False


@pytest.mark.parametrize("error", [TimeoutError, RuntimeError, ValueError])
@pytest.mark.parametrize(
    "arguments", [{}, {"extra": 1}], ids=["fast path", "speculation"]
)
def test_an_exception_at_any_moment_of_a_warm_call_reaches_the_caller(error, arguments):
    call = functools.partial(pj.Jitted(blocks(2)), ones(), **arguments)
    at = 0
    while True:
        for _ in range(6):
            call()
        at += 1
        if not interrupted(call, at, error):
            break
    assert at > 10
    # A foreign layer's first guess, that its result is like its input, is corrected.
    assert pj.Jitted(pj.FromNumpy(lambda x: x[:2]))(ones()).shape == (2,)


@pytest.mark.costly
@pytest.mark.parametrize("error", [TimeoutError, KeyboardInterrupt])
def test_nothing_stays_changed_after_an_exception_at_any_moment_of_a_trace(error):
    hidden = pz.Parameter(value=ones(), label="h")
    total = pz.StateVariable(ones())
    tail = Apply(lambda x, *_: x * hidden.value)
    layer = pz.nn.Sequential([*blocks(2).sublayers, tail, Accumulate(total)])
    methods = [vars(cls)["__call__"] for cls in (Block, Apply)]
    hook = sys.gettrace()
    x = ones()

    def trace():
        pj.clear_cache()
        trace_for(capture(layer, "auto", (x,), {}), ".body")

    rng = random.Random(error.__name__)
    at = rng.randint(1, STRIDE)
    count = 0
    while interrupted(trace, at, error):
        at += rng.randint(1, STRIDE)
        count += 1
        assert [vars(cls)["__call__"] for cls in (Block, Apply)] == methods
        assert (type(hidden), type(total)) == (pz.Parameter, pz.StateVariable)
        assert (scope.active.value, listeners.listeners()) == (None, ())
        assert (sys.gettrace(), gc.isenabled(), is_transformed()) == (hook, True, False)
        if monitoring := getattr(sys, "monitoring", None):
            assert (monitoring.get_tool(3), monitoring.get_tool(4)) == (None, None)
    assert count > 50
    assert_same(total.value, x)
    assert pj.verify(pj.Jitted(layer), (x,))


def test_a_timeout_while_a_block_is_traced(request):
    def expire(*_):
        raise TimeoutError

    old = signal.signal(signal.SIGALRM, expire)
    request.addfinalizer(lambda: signal.signal(signal.SIGALRM, old))
    for turn in (1, 2):
        pending = os.pipe()  # State that no trace sees, as a clock's.
        os.write(pending[1], b"01"[2 - turn :] + b"000")

        def use(self, x, _, source=pending[0]):
            if os.read(source, 1) == b"1":
                signal.raise_signal(signal.SIGALRM)
            return x

        with pytest.raises(TimeoutError):
            pj.Jitted(model(use))(ones())
        list(map(os.close, pending))


@pytest.mark.parametrize("wrap", [pj.Jitted, lambda f: pj.Jitted(jax.vmap(f))])
def test_a_timeout_at_an_instruction_without_a_line_number(wrap):
    def body(x):
        raise TimeoutError

    # The first instruction gets a line, and each of the others no location.
    table = b"\xe8\x00" + b"\xf8" * (len(body.__code__.co_code) // 2 - 1)
    body.__code__ = body.__code__.replace(co_linetable=table)
    try:
        wrap(body)(ones())
    except Exception as error:  # pytest could not show such a traceback either.
        raised = type(error)
    assert raised is TimeoutError


def test_the_collector_and_the_signal_handlers_are_never_touched(monkeypatch):
    def forbidden(*_):
        raise AssertionError

    for name in ("enable", "disable", "freeze", "collect", "set_threshold"):
        monkeypatch.setattr(gc, name, forbidden)
    monkeypatch.setattr(signal, "signal", forbidden)
    check(pj.Jitted(model(lambda self, x, _: x + gc.isenabled())), ones())


def test_the_collector_can_be_turned_off_while_another_thread_traces(request):
    request.addfinalizer(gc.enable)
    other = Handshake(gc.disable)
    pj.Jitted(lambda x: other.run())(ones())
    assert not gc.isenabled()


@pytest.mark.parametrize("size", [None, 3, 128])
@pytest.mark.parametrize("regions", [Step, None])
def test_the_other_entries_of_an_lru_cache_stay(size, regions):
    @functools.lru_cache(size)
    def table(length):
        return jnp.arange(length)

    kept = [table(7), table(8)]
    jitted = pj.Jitted(model(lambda self, x, _: x + table(len(x))), regions=regions)
    with pytest.warns(UserWarning, match="cache of .*table"):
        check(jitted, ones())
    assert table(8) is kept[1]
    assert size == 3 or table(7) is kept[0]
    assert [len(table(n)) for n in [*range(9)] * 2] == [*range(9)] * 2


def test_a_layer_that_the_body_makes_is_not_blamed_on_a_site():
    """A layer that the body makes is no region, however much it looks like the head."""
    head = eqx.nn.Linear(4, 4, key=jax.random.key(0))

    def run(layers, x):
        return eqx.nn.Linear(5, 4, key=jax.random.key(1))(x)

    layer = model(run=run)
    layer.layers.append(head)
    with pytest.raises(TypeError) as caught:
        pj.Jitted(layer)(ones())
    assert "Raised in the layer at .body" in caught.value.__notes__


@pytest.mark.slow
def test_a_script_with_many_wrappers_exits_quietly():
    program = """
        import jax.numpy as jnp, numpy as np, penzai_jit as pj

        def make(k):
            table = np.full(1000, k, np.float32)
            class Scale:
                def __call__(self, x):
                    return x * table[:2]
            return pj.Jitted(Scale())

        wrappers = [make(k) for k in range(40)]
        with pj.config(extra_key=jnp.float32):
            results = [wrapper(jnp.ones(2)) for wrapper in wrappers]
        jnp.kept = wrappers
    """
    assert "Exception ignored" not in run_python(program).stderr
