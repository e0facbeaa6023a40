import gc

import jax
import jax.numpy as jnp
import pytest
from penzai import pz

import penzai_jit as pj
from penzai_jit._graph import programs
from penzai_jit._trace import cache

from ..helpers import (
    Accumulate,
    Apply,
    assert_same,
    block,
    blocks,
    check,
    check_often,
    compiles,
    ones,
)


def test_cache_info_and_clear_cache():
    jitted = pj.Jitted(block())
    x = ones()
    for _ in range(6):
        jitted(x)
    info = pj.cache_info()
    assert (info.hits, info.misses, info.currsize, info.programs) == (5, 1, 1, 1)
    pj.clear_cache()
    info = pj.cache_info()
    assert (info.hits, info.misses, info.currsize, info.programs) == (0, 0, 0, 0)
    with compiles() as seen:
        result = jitted(x)
    assert seen.count == 1
    assert_same(result, jitted.body(x))


@pytest.mark.slow
def test_it_survives_clearing_jaxs_caches():
    jitted = pj.Jitted(blocks(2))
    check_often(jitted, ones())
    jax.clear_caches()
    check(jitted, ones())


@pytest.mark.filterwarnings("ignore:.*traces in a row")
def test_the_cache_is_bounded_and_keeps_what_is_used(monkeypatch):
    monkeypatch.setattr(cache.traces, "maxsize", 5)
    monkeypatch.setattr(programs.recent, "maxsize", 3)
    favourite = pj.Jitted(block())
    roll = pj.Jitted(jnp.roll)
    with pj.watch() as log:
        for shift in range(20):
            favourite(ones()), check(roll, jnp.arange(32), shift)
    gc.collect()
    assert log.traces == 21
    assert pj.cache_info().currsize == pj.cache_info().programs == 5


def test_a_trace_goes_when_its_function_does():
    jitted = pj.Jitted(lambda x: x * 2)
    jitted(ones())
    assert pj.cache_info().currsize == 1
    del jitted
    gc.collect()
    assert pj.cache_info().currsize == 0


@pytest.mark.parametrize("stage", ["lower", "compile", "trace"])
@pytest.mark.parametrize("regions", ["auto", None])
def test_an_interrupt_leaves_it_usable(stage, regions):
    pending = [stage]

    def interrupt(when):
        if when in pending:
            pending.clear()
            raise KeyboardInterrupt

    def listen(event, duration_secs, **details):
        interrupt(
            "compile" if "backend" in event else "lower" if "mlir" in event else ""
        )

    total = Accumulate(pz.StateVariable(ones()))
    tail = Apply(lambda x, *_: interrupt("trace") or x)
    model = pz.nn.Sequential([total, block(), block(1), tail])
    jitted = pj.Jitted(model, regions=regions, donate_state=True)
    x = ones()
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        with pytest.raises(KeyboardInterrupt):
            jitted(x)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert_same(total.total.value, x)
    assert_same(jitted(x), model.sublayers[2](model.sublayers[1](x * 4)))
