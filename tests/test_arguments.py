"""A bad argument to a public function gets an error that names it."""

import inspect

import jax.numpy as jnp
import pytest
from jax.extend.core import Primitive
from penzai import pz

import penzai_jit as pj

from .helpers import blocks, ones

MODEL = pj.Jitted(blocks(2))
LOOP = []
LOOP.append(LOOP)

TOOL = {"layer": MODEL, "args": (ones(),)}
GOOD = {
    pj.Jitted: {"body": abs},
    pj.OnNumpy: {"body": abs},
    pj.explain: TOOL,
    pj.lower: TOOL,
    pj.verify: TOOL,
    pj.sweep: {"selection": pz.select(abs), "edit": max, "measure": abs, "args": (1,)},
    pj.swap_backend: {"tree": MODEL, "name": "numpy"},
    pj.convert: {"tree": ones(), "name": "numpy"},
    pj.converting: {"name": "numpy"},
    pj.register_primitive: {
        "primitive": Primitive("p"),
        "backend": "numpy",
        "rule": abs,
    },
    pj.handlers_around: {"tree": MODEL},
    pj.handlers_inside: {"tree": MODEL},
    pj.use_disk_cache: {},
    pj.record: {"selection": pz.select(abs), "args": (1,)},
    pj.Bucketed: {"body": abs},
    pj.lm.load: {"name": "."},
    pj.lm.load_tokenizer: {"name": "."},
}
CASES = [
    (function, name)
    for function in GOOD
    for name in inspect.signature(function).parameters
    if name not in ("tree", "values", "per_site", "sizes")
]


def call(function, given):
    parameters = inspect.signature(function).parameters.values()
    names = [x.name for x in parameters if x.kind is x.POSITIONAL_ONLY]
    positional = [given.pop(name) for name in names]
    return function(*positional, **given)


@pytest.mark.parametrize(("function", "name"), CASES)
def test_nonsense(function, name):
    for value in object(), [1], {1: 2}, jnp.ones(2), LOOP:
        with pytest.raises((TypeError, ValueError), match=name):
            call(function, GOOD[function] | {name: value})


@pytest.mark.parametrize("regions", [blocks(1), list[int], (int, list[int]), 3, "all"])
def test_regions(regions):
    with pytest.raises((TypeError, ValueError), match="regions must be"):
        pj.Jitted(abs, regions=regions)


def test_a_tolerance():
    with pytest.raises(TypeError, match="rtol must be None or a number, not 'a'"):
        pj.verify(MODEL, (ones(),), rtol="a")


@pytest.mark.parametrize(
    ("use", "name"),
    [
        (lambda x: MODEL(ones(), extra={"a": x}), r"argument extra\['a'\]"),
        (lambda x: pj.explain(MODEL, (x,)), "argument"),
        (pj.unwrap, "tree"),
        (pj.backend_of, "tree"),
        (pj.float_type, "tree"),
        (pj.int_type, "tree"),
        (pj.effect_report, "tree"),
        (pj.handlers_around, "tree"),
        (pj.enclose_handlers, "tree"),
        (lambda x: pj.convert(x, "numpy"), "tree"),
        (lambda x: pj.swap_backend(x, "numpy"), "tree"),
        (lambda x: pj.FromNumpy(abs, out_axes=x), "out_axes"),
        (lambda x: pj.FromNumpy(abs, out_like=x), "out_like"),
    ],
)
def test_a_tree_that_contains_itself(use, name):
    with pytest.raises(ValueError, match=rf"{name} contains itself, at {name}\[0\]"):
        use(LOOP)


def test_a_tree_that_is_too_deep():
    tree = []
    for _ in range(2000):
        tree = [tree]
    with pytest.raises(ValueError, match=r"argument\[0\].* nested more deeply"):
        MODEL(tree)
