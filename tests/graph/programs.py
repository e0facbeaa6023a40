"""Small random programs for the rewrites of a graph, and inputs to run them on.

A program is a list of names, so that a failure is easy to read. Masks, fills and
indices are inputs, so that one compile serves many cases.
"""

import dataclasses
import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st
from jax import lax

import penzai_jit as pj
from penzai_jit._graph.graph import Graph
from penzai_jit._graph.pieces import cut
from penzai_jit._graph.region_calls import as_region_call
from penzai_jit._xla.staged import Staged

HEADS = 2
LENGTH = 7
WIDTH = 4

BLOCK_SCOPE = "block"
"""The name of the scope around a block that is to be cut out as a region."""


class Inputs(NamedTuple):
    q: jax.Array  # All three are (HEADS, LENGTH, WIDTH).
    k: jax.Array
    v: jax.Array
    bias: jax.Array  # (LENGTH, LENGTH)
    weights: jax.Array  # (HEADS, WIDTH, WIDTH)
    mask: jax.Array  # (LENGTH, LENGTH)
    fill: jax.Array
    index: jax.Array


DIFFERENTIATED = 5
"""How many of the inputs, from the first on, have a derivative."""

LENGTH_AXES = [(1,), (1,), (1,), (0, 1), (), (0, 1), (), ()]
"""For each input, its dimensions of size `LENGTH`."""


# Neither rule is its function's true derivative, so losing one shows.
@jax.custom_jvp
def with_jvp_rule(x):
    return x * 2


@jax.custom_vjp
def with_vjp_rule(x):
    return x * 2


with_jvp_rule.defjvp(lambda xs, tangents: (xs[0] * 2, tangents[0] * 5))
with_vjp_rule.defvjp(lambda x: (x * 2, None), lambda _, cotangent: (cotangent * 3,))


def zeroed(x, inputs):
    """Masks an array of scores, or a column with one entry for each query."""
    mask = inputs.mask[:, -x.shape[-1] :]
    return jnp.where(mask, x, jnp.zeros_like(x))


EDITS = {
    "stop_gradient": lambda x, _: lax.stop_gradient(x),
    "zeroed": zeroed,
    "zeroed elsewhere": lambda x, inputs: zeroed(x, inputs._replace(mask=~inputs.mask)),
    "bfloat16": lambda x, _: x.astype(jnp.bfloat16).astype(x.dtype),
    "float16": lambda x, _: x.astype(jnp.float16).astype(x.dtype),
    "custom_jvp": lambda x, _: with_jvp_rule(x),
    "custom_vjp": lambda x, _: with_vjp_rule(x),
    "halved": lambda x, _: x / 2,
    "capped": lambda x, _: jnp.tanh(x / 4) * 4,
    "biased": lambda x, inputs: x + inputs.bias[:, : x.shape[-1]].astype(x.dtype) ** 2,
}
STAGES = "scores", "masked", "maximum", "weights", "total", "pattern"
JAXS_SOFTMAXES = "jax", "jax with a rule", "where", "where with a rule"
WRITTEN_SOFTMAXES = "written", "masked throughout", "divided last"


@dataclasses.dataclass(frozen=True)
class Attention:
    """The stages inside the softmax can be edited if it is written out."""

    softmax: str
    is_masked: bool
    score_dtype: str
    value_dtype: str
    edits: list[tuple[str, str]]  # Each is a stage and the name of an edit.
    seed: int  # For the inputs.

    @property
    def names(self):
        return {self.score_dtype, self.value_dtype, *(name for _, name in self.edits)}

    def __call__(self, inputs):
        def edited(stage, x):
            for place, name in self.edits:
                if place == stage:
                    x = EDITS[name](x, inputs)
            return x

        def mixed(pattern):
            pattern = edited("pattern", pattern).astype(self.value_dtype)
            return pattern @ inputs.v.astype(self.value_dtype)

        q = inputs.q.astype(self.score_dtype)
        k = inputs.k.astype(self.score_dtype)
        scores = edited("scores", (q * 0.5) @ k.mT)
        if self.is_masked:
            scores = jnp.where(inputs.mask, scores, inputs.fill.astype(scores.dtype))
        scores = edited("masked", scores)
        if self.softmax in JAXS_SOFTMAXES:
            where = inputs.mask if self.softmax.startswith("where") else None
            with jax.softmax_custom_jvp(self.softmax.endswith("rule")):
                return mixed(jax.nn.softmax(scores, where=where))

        def masked(x, fill):
            if self.softmax != "masked throughout":
                return x
            return jnp.where(inputs.mask, x, lax.full_like(x, np.array(fill, x.dtype)))

        maximum = masked(scores, -np.inf).max(-1, keepdims=True, initial=-np.inf)
        # XLA simplifies a maximum's gradient in some places, which drops NaNs there.
        maximum = lax.stop_gradient(maximum)
        weights = edited("weights", jnp.exp(scores - edited("maximum", maximum)))
        total = edited("total", masked(weights, 0).sum(-1, keepdims=True))
        if self.softmax == "divided last":
            return mixed(weights) / total.astype(self.value_dtype)
        return mixed(masked(weights / total, 0))


# The dtypes of the scores and of the values.
_DTYPES = [
    *[("float32", "float32")] * 4,
    ("float32", "bfloat16"),
    ("float32", "float16"),
    ("bfloat16", "bfloat16"),
]
# Nothing is shrunk, and Hypothesis's own choices would repeat the simplest programs.
_RANDOMS = st.randoms(use_true_random=True)


@st.composite
def attentions(draw):
    random = draw(_RANDOMS)
    softmax = random.choice(["jax", "written", *JAXS_SOFTMAXES, *WRITTEN_SOFTMAXES])
    stages = STAGES if softmax in WRITTEN_SOFTMAXES else ("scores", "masked")
    # These are the likeliest, as a pass could mistake them for a plain softmax.
    stages = [*stages, *["pattern"] * len(stages)]
    names = [*EDITS, *["stop_gradient", "zeroed"] * 3]
    count = random.choice([0, 1, 1, 1, 2, 3])
    score_dtype, value_dtype = random.choice(_DTYPES)
    return Attention(
        softmax=softmax,
        is_masked=random.random() < 0.8,
        score_dtype=score_dtype,
        value_dtype=value_dtype,
        edits=[(random.choice(stages), random.choice(names)) for _ in range(count)],
        seed=random.randrange(1000),
    )


def _region(x):
    block = Graph.traced(lambda x: [jnp.tanh(x)], [jax.typeof(x)])
    return as_region_call(block, is_cut=False).run([x])[0]


def _blocks(x, inputs):
    """Has glue to hoist, to sink and to share."""
    needed_last = jnp.cos(inputs.weights[0, 0])
    x = _region(x)
    for row in range(2):
        x = _region(x + lax.slice_in_dim(inputs.weights, row, row + 1, axis=1))
    return x * needed_last


def _closure(x, inputs):
    gain = inputs.index.astype(x.dtype)
    function = jax.custom_jvp(lambda x: x * 2)
    function.defjvp(lambda xs, tangents: (xs[0] * 2, tangents[0] * gain))
    return function(x)


def _scoped(x, _):
    with jax.named_scope(BLOCK_SCOPE):
        return jnp.tanh(x.copy()) * 2


def _unused(x, _):
    jnp.log(x)
    return x.copy() + 1


def _rotated(x, inputs):
    return x * jnp.sin(inputs.k[0])


def _in_sixteen_bits(x, inputs, dtype):
    matrix = jnp.tile(inputs.weights.reshape(-1, WIDTH), (2, 1)).astype(dtype)
    row = inputs.weights[0, 0].astype(dtype)
    return x + (matrix @ row)[:WIDTH].astype(x.dtype)


def _shifted(x, inputs):
    return x[:, jnp.arange(LENGTH) + inputs.index]


def _written(x, inputs):
    return x.at[:, inputs.index].add(1.0, mode="promise_in_bounds")


def _layers(x, inputs):
    return lax.scan(lambda y, w: (y @ w + y.mean(1)[:, None], None), x, inputs.weights)[
        0
    ]


def _tied(x):
    """Rounds coarsely, so that entries tie, and XLA's rounding cannot part them."""
    return lax.reduce_precision(x * 1.03, exponent_bits=8, mantissa_bits=1)


def _hidden_maximum(x, inputs):
    """Some of these maxima are over entries that are all -inf."""
    bias = jnp.where(inputs.weights[:, :1] > -1, 0, -np.inf)
    return x + (_tied(x) + bias).max(1, keepdims=True)


def _softmax_where(x, inputs):
    with jax.softmax_custom_jvp(True):
        return jax.nn.softmax(x, axis=1, where=inputs.mask[:, :WIDTH])


def _staged(x, _):
    """What an inner wrapper leaves in a graph when it is called under `vmap`."""
    inner = Graph.traced(lambda x: [jnp.cos(_region(x))], [jax.typeof(x)])
    return Staged(cut(inner, True, ()))(x)[0]


_HOOK = pj.FromNumpy(lambda x: None)

# Each takes and gives an array like `Inputs.q`. These have work for one pass or more.
STEPS_FOR_PASSES = {
    "blocks": _blocks,
    "closure": _closure,
    "scoped": _scoped,
    "staged": _staged,
    "unused": _unused,
    "hook": lambda x, _: _HOOK(x),
    "rotated": _rotated,
    "heads": lambda x, inputs: x + jnp.einsum("hse,hef->sf", x, inputs.weights),
    "bfloat16": functools.partial(_in_sixteen_bits, dtype=jnp.bfloat16),
    "float16": functools.partial(_in_sixteen_bits, dtype=jnp.float16),
    "custom_jvp": lambda x, _: with_jvp_rule(x),
    "custom_vjp": lambda x, _: with_vjp_rule(x),
}
STEPS_ALONG_THE_LENGTH = {
    "mean": lambda x, _: x - x.mean(1, keepdims=True),
    "extremes": lambda x, _: x + (_tied(x).max(1) - _tied(x).min(1))[:, None],
    "hidden maximum": _hidden_maximum,
    "cummax": lambda x, _: lax.cummax(_tied(x), 1, reverse=True),
    "cumsum": lambda x, _: lax.cumsum(x, 1, reverse=True),
    "shifted": _shifted,
    "written": _written,
    "layers": _layers,
    "softmax where": _softmax_where,
    "checkpoint": jax.checkpoint(lambda x, _: jax.nn.relu(x) * x[:, -1:]),
}
STEPS = STEPS_FOR_PASSES | STEPS_ALONG_THE_LENGTH

MEASURES = {
    "last": lambda y, index: y[:, -1, 1:3],
    "at the index": lambda y, index: y[:, index],
    "gathered": lambda y, index: y[jnp.arange(2), jnp.array([index, 1]), 2],
    "filled": lambda y, index: y.at[1, jnp.array([index, 0])].get(
        mode="fill", fill_value=9.0
    ),
    "log_softmax": lambda y, index: jax.nn.log_softmax(y)[0, jnp.array([index])],
}


@dataclasses.dataclass(frozen=True)
class Steps:
    """Some steps and an output head. `measure` is for a graph that follows this one."""

    steps: list[str]
    measure: str
    seed: int  # For the inputs.

    @property
    def names(self):
        return set(self.steps)

    def __call__(self, inputs):
        x = inputs.q
        for name in self.steps:
            x = STEPS[name](x, inputs)
        return x @ inputs.weights[1]


@st.composite
def lines(draw, *, for_passes, along_the_length):
    """Programs with that many steps of each kind, in any order."""
    random = draw(_RANDOMS)
    steps = random.sample(list(STEPS_FOR_PASSES), for_passes)
    steps += random.sample(list(STEPS_ALONG_THE_LENGTH), along_the_length)
    random.shuffle(steps)
    return Steps(steps, random.choice(list(MEASURES)), seed=random.randrange(1000))


def _masks():
    causal = np.tri(LENGTH, dtype=bool)
    return {
        "causal": causal,
        "left padding": causal & (np.arange(LENGTH) >= 2),
        "window": causal & ~np.tri(LENGTH, k=-2, dtype=bool),
        "a hidden row": causal & (np.arange(LENGTH) != 4)[:, None],
    }


class Sample(NamedTuple):
    name: str
    inputs: Inputs
    is_huge: bool  # If so, a derivative is all rounding error and overflow.


# The input to change, where, and its value there.
ODDITIES = {
    "inf in v": ("v", np.s_[0, -1, 0], np.inf),
    "NaN in v": ("v", np.s_[1, 3, 2], np.nan),
    "inf in k": ("k", np.s_[0, 0, 1], np.inf),
    "-inf in k": ("k", np.s_[0, 0, 1], -np.inf),
    "NaN in k": ("k", np.s_[0, -1, 1], np.nan),
    "inf in q": ("q", np.s_[1, -1, 0], np.inf),
    "NaN in q": ("q", np.s_[0, 2, 3], np.nan),
    "NaN in weights": ("weights", np.s_[1, 2, 0], np.nan),
    "huge v": ("v", np.s_[..., 0], 1e38),
    "huge k": ("k", np.s_[:, 0, 1], 2.0**110),
    "huge -k": ("k", np.s_[:, 0, 1], -(2.0**110)),
    "huge q": ("q", np.s_[..., 0], 30001.0),
}


def random_like(shapes, seed):
    """Quarters, whose products and sums are exact, and which often tie."""
    random = np.random.default_rng(seed)
    return [random.integers(-6, 7, shape).astype(np.float32) / 4 for shape in shapes]


def samples(seed):
    """Ordinary inputs with each mask and fill, and then odd ones."""
    shapes = [(HEADS, LENGTH, WIDTH)] * 3 + [(LENGTH, LENGTH), (HEADS, WIDTH, WIDTH)]
    arrays = random_like(shapes, seed)
    fills = np.float32([-np.inf, -2e30, -1])
    indices = itertools.cycle(np.int32([1, LENGTH, -3, 5, -20]))
    ordinary = {
        f"{name}, filled with {fill:g}": Inputs(*arrays, mask, fill, next(indices))
        for (name, mask), fill in itertools.product(_masks().items(), fills)
    }
    for name, inputs in ordinary.items():
        yield Sample(name, inputs, is_huge=False)
    for name, inputs in list(ordinary.items())[1:4]:
        for oddity, (field, place, value) in ODDITIES.items():
            array = getattr(inputs, field).copy()
            array[place] = value
            odd_inputs = inputs._replace(**{field: array})
            yield Sample(f"{name}, {oddity}", odd_inputs, "huge" in oddity)
