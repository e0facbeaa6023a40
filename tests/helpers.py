import contextlib
import dataclasses
import subprocess
import sys
import textwrap
import types
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from penzai import pz

import penzai_jit as pj
from penzai_jit.demo._models import build_transformer


def import_nnx():
    """Flax reads JAX's private modules, so it may not import with the newest JAX."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def static(**options):
    return dataclasses.field(metadata={"pytree_node": False}, **options)


@contextlib.contextmanager
def compiles():
    """Counts every XLA compile in the process, as JAX reports them."""
    seen = types.SimpleNamespace(count=0)

    def listen(event, duration_secs, **details):
        seen.count += event == "/jax/core/compile/backend_compile_duration"

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def assert_same(ours, eager, tol=2e-5):
    """Equal in structure, order and type. Floats may differ by rounding."""
    if isinstance(eager, (jax.Array, np.ndarray, np.generic)):
        assert isinstance(ours, jax.Array)
        eager = jnp.asarray(eager)
        assert (ours.shape, ours.dtype) == (eager.shape, eager.dtype)
        if jax.dtypes.issubdtype(eager.dtype, jax.dtypes.prng_key):
            ours, eager = jax.random.key_data(ours), jax.random.key_data(eager)
        if jnp.issubdtype(eager.dtype, jnp.inexact):
            np.testing.assert_allclose(ours, eager, rtol=tol, atol=tol)
        else:
            np.testing.assert_array_equal(ours, eager)
        return
    assert type(ours) is type(eager)
    if isinstance(eager, dict):
        assert_same(list(ours.items()), list(eager.items()), tol)
    elif jax.tree_util.all_leaves([eager]) or eager is None:
        assert ours is eager or repr(ours) == repr(eager)
    else:
        (a, a_aux), (b, b_aux) = map(jax.tree_util.flatten_one_level, (ours, eager))
        assert (a_aux, len(a)) == (b_aux, len(b))
        for x, y in zip(a, b, strict=True):
            assert_same(x, y, tol)


def check(jitted, *args, **kwargs):
    """Calls a stateless wrapper and compares it with its unwrapped model."""
    ours = jitted(*args, **kwargs)
    assert_same(ours, pj.unwrap(jitted)(*args, **kwargs))
    return ours


def check_often(jitted, *args, **kwargs):
    """Enough equal calls that the next one starts before the body is checked."""
    for _ in range(5):
        jitted(*args, **kwargs)
    return check(jitted, *args, **kwargs)


def largest_temporaries(jitted, *args):
    """The bytes that the hungriest of a call's programs needs, besides its results."""
    programs = pj.lower(jitted, args).programs
    return max(x.memory_analysis().temp_size_in_bytes for x in programs)


def values(tree):
    leaves = jax.tree.leaves(tree)
    return [x.value for x in leaves if isinstance(x, (pz.Parameter, pz.StateVariable))]


def linear(name="linear", seed=0):
    """From the axis "x" to itself."""
    return pz.nn.Linear.from_config(name, jax.random.key(seed), {"x": 4}, {"x": 4})


def weights_of(layer):
    return pz.select(layer).at_instances_of(pz.Parameter).get_sequence()[0]


def vector(size=4):
    return pz.nx.wrap(np.linspace(-1, 2, size, dtype=np.float32), "x")


def transformer(blocks=3, **config):
    small = {"embedding_dim": 16, "num_kv_heads": 2, "projection_dim": 8}
    small |= {"mlp_hidden_dim": 32, "vocab_size": 32}
    return build_transformer(blocks, **small | config)


def tokens(count=5):
    return pz.nx.wrap(np.arange(1, count + 1, dtype=np.int32), "seq")


def run_python(program, *args, **options):
    command = [sys.executable, "-c", textwrap.dedent(program), *map(str, args)]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=300, **options
    )
    assert done.returncode == 0, done.stderr
    return done


@pz.pytree_dataclass
class Apply(pz.nn.Layer):
    """Calls `fn(x, leaf, fixed)`, with one pytree field and one static field."""

    fn: Any = static()
    leaf: Any = None
    fixed: Any = static(default=None)

    def __call__(self, x, /, **side_inputs):
        return self.fn(x, self.leaf, self.fixed)


@pz.pytree_dataclass
class Accumulate(pz.nn.Layer):
    total: pz.StateVariable

    def __call__(self, x, /, **side_inputs):
        self.total.value = self.total.value + x
        return self.total.value * 2


@pz.pytree_dataclass
class Block(pz.nn.Layer):
    weight: pz.Parameter
    scale: Any = static(default=1)

    def __call__(self, x, /, **side_inputs):
        return jnp.tanh(x * self.weight.value) * self.scale + x


def block(index=0, **options):
    weight = np.linspace(0.5, 1 + index / 8, 4, dtype=np.float32)
    return Block(pz.Parameter(value=weight, label=f"block{index}"), **options)


def blocks(count):
    return pz.nn.Sequential([block(index) for index in range(count)])


def ones():
    return jax.device_put(np.ones(4, np.float32))
