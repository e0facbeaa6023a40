import concurrent.futures
import threading

import jax
import jax.numpy as jnp
import pytest
from penzai import pz

import penzai_jit as pj

from ..helpers import (
    Accumulate,
    Apply,
    assert_same,
    block,
    blocks,
    check,
    compiles,
    ones,
)


def together(task, count=4):
    barrier = threading.Barrier(count)

    def start(index):
        barrier.wait(60)
        return task(index)

    with concurrent.futures.ThreadPoolExecutor(count) as pool:
        return list(pool.map(start, range(count), timeout=120))


@pytest.mark.parametrize("one_wrapper", [False, True])
def test_threads_that_miss_together_compile_once(one_wrapper):
    model, x = blocks(3), ones()
    shared = pj.Jitted(model)
    with compiles() as seen, pj.watch() as log:
        results = together(lambda _: (shared if one_wrapper else pj.Jitted(model))(x))
    assert seen.count == 1
    assert [event.path for event in log.events if event.kind == "trace"].count(
        ".body"
    ) == 1
    assert_same(results, [model(x)] * 4)


def test_threads_with_their_own_shapes_and_settings():
    jitted = pj.Jitted(
        pz.nn.Sequential([block(), block(1), Apply(lambda x, *_: x + jnp.ones(4))])
    )

    def task(index):
        with jax.enable_x64(index % 2 == 1):
            for step in range(40):
                check(jitted, jnp.full((index // 2 + 1, 4), step / 40, jnp.float32))
        return True

    assert all(together(task))


@pytest.mark.parametrize("donate", [False, True])
def test_no_write_is_lost(donate):
    layer = Accumulate(pz.StateVariable(jnp.zeros((), jnp.int32)))
    jitted = pj.Jitted(layer, donate_state=donate)
    results = together(lambda _: [int(jitted(1)) for _ in range(100)])
    assert sorted(x for part in results for x in part) == list(range(2, 801, 2))


@pytest.mark.parametrize("hidden", [False, True])
def test_a_parameter_set_during_a_call_stays_set(hidden):
    weight = pz.Parameter(value=1.0, label="w")
    tracing, done = threading.Semaphore(0), threading.Semaphore(0)
    signal, wait = tracing.release, done.acquire

    def body(x, var, _):
        value = var.value
        signal()
        wait(timeout=60)
        return x * value

    jitted = pj.Jitted(
        (lambda x: body(x, weight, None)) if hidden else Apply(body, weight)
    )

    def task(index):
        if index == 0:
            return jitted(ones())
        tracing.acquire(timeout=60)
        seen = float(weight.value)
        weight.value = 9.0
        done.release(2)
        return seen

    result, seen = together(task, 2)
    assert_same(result, ones())
    assert (seen, weight.value) == (1, 9)
    assert_same(jitted(ones()), ones() * 9)
