"""A pattern takes just the trees with its spec, and collects the same leaves."""

import collections

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from penzai import pz

from penzai_jit._tree.flatten import Flattener
from penzai_jit._tree.patterns import Pattern

from ..helpers import Apply

Pair = collections.namedtuple("Pair", "a b")
GRID = jnp.ones((2, 2))
SHARED = pz.Parameter(value=GRID, label="shared")
LEAVES = [
    *(None, 1, True, 1.0, -0.0, 0.0, "a", abs, (1,), (True,), SHARED, {"a": 1}),
    *(GRID, GRID.astype(int), np.ones((2, 2), np.float32), jnp.ones(3)),
    *(pz.nx.wrap(GRID, *axes) for axes in ("ab", "ba", "ac", "")),
    pz.nx.wrap(GRID, "a", "b").untag("b"),
]
NODES = [
    lambda a, b: [a, b],
    lambda a, b: (a, b),
    lambda a, b: [a] * 7 + [b, a],
    lambda a, b: {"a": a, "b": b},
    lambda a, b: {"b": a, "a": b},
    lambda a, b: Apply(abs, a, b),
    lambda a, b: eqx.nn.Lambda([a, b]),
    lambda a, _: holding(pz.Parameter(value=None, label="p"), a),
    lambda a, _: holding(pz.StateVariable(None), a),
    lambda a, _: pz.nn.NamedGroup("name", [a]),
    Pair,
    lambda a, b: {
        "x": {"a": a, "e": {}},
        **dict.fromkeys("abcdefghijklmnop", GRID),
        "z": b,
    },
]
leaves = st.sampled_from(LEAVES)
recipes = st.lists(st.tuples(st.sampled_from(NODES), leaves), min_size=1, max_size=4)


def holding(variable, value):
    variable._raw_value = value
    return variable


def build(tree, recipe):
    for make, leaf in recipe:
        tree = make(tree, leaf)
    return tree


def collected(flat):
    lists = flat.statics, flat.labels, flat.variables, flat.objects, flat.kinds
    return len(flat.arrays), flat.indices, [list(map(id, x)) for x in lists]


def assert_flattens_alike(pattern, tree):
    slow = Flattener()
    quick = Flattener()
    slow.matches = False
    assert quick.expecting(pattern, tree) == slow.tree(tree)
    assert collected(quick) == collected(slow)


@settings(max_examples=600)
@given(leaves, leaves, recipes, recipes, st.integers(0, 4))
def test_against_the_flattener(first, second, recipe, other, kept):
    known = build(first, recipe)
    pattern = Pattern(Flattener().tree(known))
    changed = build(first, recipe[:kept] + other[:1] + recipe[kept + 1 :])
    for tree in (known, build(second, recipe), changed):
        assert_flattens_alike(pattern, tree)
    assert Flattener().takes(pattern, known)


def test_nested_dicts_of_weights():
    def weights(first="w", bias=GRID):
        layers = {name: {first: GRID + 1, "b": bias} for name in "abcdefgh"}
        return {"params": layers, "last": GRID}

    known = weights()
    pattern = Pattern(Flattener().tree(known))
    others = [weights(first=key) for key in ("v", 0)]
    others += [weights(bias=leaf) for leaf in LEAVES]
    others += [dict(reversed(known.items())), collections.OrderedDict(known), {}]
    for tree in known, *others:
        assert_flattens_alike(pattern, tree)
    assert Flattener().takes(pattern, known)
