"""Models of everyday Python, made from a recipe so that each wrapper gets a twin."""

import dataclasses
import functools
import inspect
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from penzai import pz

import penzai_jit as pj

from ..helpers import import_nnx

nnx = import_nnx()

SOURCE = """
GAIN = 1
COUNT = 0
LOSSES = []
HISTORY = []
QUEUE = []  # Another thread appends to it.
FAILS = False

def gained(x):
    return x * GAIN

def count():
    global COUNT
    COUNT += 1
    return COUNT

def plot():
    return HISTORY

def checked(x):
    if FAILS:
        raise LookupError("mine")
    return x
"""


class World:
    """What a notebook would hold besides the model."""

    def __init__(self):
        self.settings = types.ModuleType("settings")
        self.settings.scale = 1
        self.script = types.ModuleType("script")
        exec(SOURCE, vars(self.script))
        self.cell = [0]
        self.sentinel = []
        self.rng = np.random.default_rng(0)

        @functools.cache
        def table(size):
            with jax.ensure_compile_time_eval():
                return jnp.arange(size)

        self.table = table


def blocks_of(world):
    """What a block may do, given itself, two inputs and the parent's list."""
    script = world.script
    cell = world.cell
    table = world.table
    sentinel = world.sentinel
    settings = world.settings
    rng = world.rng

    def with_rule(self, x, kv, found):
        f = jax.custom_jvp(lambda x: x)
        f.defjvp(lambda xs, ts: (xs[0], ts[0] * script.GAIN * self.weight))
        return f(x)

    return {
        "weigh": lambda self, x, kv, found: x * self.weight,
        "identity test": lambda self, x, kv, found: x + (1 if kv is x else kv),
        "sentinel test": lambda self, x, kv, found: x + (found is sentinel),
        "returns its input": lambda self, x, kv, found: kv,
        "appends a value": lambda self, x, kv, found: (
            (found is not sentinel and found.append(x * self.weight)) or x + 1
        ),
        "appends a number": lambda self, x, kv, found: (
            (found is not sentinel and found.append(len(found))) or x
        ),
        "reads the list": lambda self, x, kv, found: x + sum(found),
        "counts": lambda self, x, kv, found: x + script.count(),
        "adds a loss": lambda self, x, kv, found: script.LOSSES.append(x[0]) or x - 1,
        "global": lambda self, x, kv, found: script.gained(x),
        "closure": lambda self, x, kv, found: x - cell[0],
        "module": lambda self, x, kv, found: x * settings.scale,
        "table": lambda self, x, kv, found: x + table(len(x)),
        "may plot": lambda self, x, kv, found: script.plot() if len(x) > 9 else x,
        "queues": lambda self, x, kv, found: script.QUEUE.append(None) or x,
        "reads the queue": lambda self, x, kv, found: x + (len(script.QUEUE) < 0),
        "draws": lambda self, x, kv, found: x + int(rng.integers(3)),
        "may fail": lambda self, x, kv, found: script.checked(self.tally(x)),
        "rule": with_rule,
        "keeps": lambda self, x, kv, found: setattr(self.tally, "last", x[0]) or x,
        "nnx": lambda self, x, kv, found: self.tally(x),
        "state": lambda self, x, kv, found: (
            self.total.set_value(self.total.value + x[0]) or x + self.total.value
        ),
    }


class Tally(nnx.Module):
    def __init__(self):
        self.calls = nnx.Variable(jnp.zeros((), int))
        self.last = jnp.zeros((), int)

    def __call__(self, x):
        self.calls[...] += 1
        return x + self.calls[...]


class Plain(eqx.Module):
    weight: jax.Array
    tally: Tally
    total: pz.StateVariable
    use: object = eqx.field(static=True)

    def __call__(self, x, kv, found):
        return self.use(self, x, kv, found)


class Masked(Plain):
    def __call__(self, x, kv, found, mask=0):
        return super().__call__(x, kv, found) + mask


class InNnx(nnx.Module):
    def __init__(self, weight, tally, total, use):
        self.weight = weight
        self.tally = tally
        self.use = use
        self.total = nnx.data(total)

    def __call__(self, x, kv, found):
        return self.use(self, x, kv, found)


def with_fields(block, **changed):
    """A new block, which keeps any layers that `pj.after` has added."""
    fields = {x.name: getattr(block, x.name) for x in dataclasses.fields(Plain)}
    if not isinstance(block, pj.After):
        return type(block)(**fields | changed)
    new = with_fields(block.without_after(), **fields | changed)
    for layer in block.after_layers:
        new = pj.after(pz.select(new), layer)
    return with_tally(new, (fields | changed)["tally"])


def with_tally(block, tally):
    """`pj.after` copies an NNX block's variables, and the tests follow the first."""
    if isinstance(block, InNnx):
        block.tally = tally
    return block


def rebuilt(block):
    def is_state(x):
        return isinstance(x, Tally)

    return jax.tree.map(lambda leaf: leaf, block, is_leaf=is_state)


def catching(block, x, found, world):
    try:
        return block(x, x, found)
    except LookupError:
        return -x


PARENTS = {
    "catches": catching,
    "plain": lambda block, x, found, world: block(x, x + 1, found),
    "self-attention": lambda block, x, found, world: block(x, x, found),
    "sentinel": lambda block, x, found, world: block(x, x, world.sentinel),
    "type test": lambda block, x, found, world: (
        block(x, x, found) if type(block) is Plain else -block(x, x, found)
    ),
    "signature test": lambda block, x, found, world: block(
        x,
        x,
        found,
        **{k: 2 for k in inspect.signature(block).parameters if k == "mask"},
    ),
    "structure test": lambda block, x, found, world: (
        block(x, x, found) + (jax.tree.structure(block).node_data()[0] is Masked)
    ),
    "result test": lambda block, x, found, world: (lambda y: y + (y is x))(
        block(x + 1, x, found)
    ),
    "rebuilds": lambda block, x, found, world: rebuilt(block)(x, x, found),
    "appends": lambda block, x, found, world: found.append(x) or block(x, x, found),
}


class Model(eqx.Module):
    layers: list
    run: object = eqx.field(static=True)

    def __call__(self, x):
        return self.run(self.layers, x)


def build_block(uses, recipe):
    use, cls = recipe
    total = pz.StateVariable(jnp.zeros((), int), label="total")
    weight = jax.device_put(np.int32(2))
    return cls(weight, Tally(), total, uses[use])


def build_model(world, parent, layers):
    script = world.script
    step = PARENTS[parent]
    outside = types.SimpleNamespace(sentinel=world.sentinel)

    def run(layers, x):
        script.COUNT = 0
        found = []
        for block in layers:
            x = step(block, x, found, outside)
        losses = sum(script.LOSSES)
        script.LOSSES.clear()
        return x, losses, found

    return Model(layers, run)
