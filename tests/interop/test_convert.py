import collections
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from penzai import pz

import penzai_jit as pj

from ..backends.cases import ALL, Draw
from ..helpers import (
    assert_same,
    block,
    linear,
    ones,
    tokens,
    transformer,
    vector,
    weights_of,
)


@given(seed=st.integers(0, 2**32))
def test_there_and_back(backend, seed):
    d = Draw(seed)
    dtypes = [x for x in ALL if backend != "cupy" or x != "bfloat16"]
    x = d.wild(d.one(dtypes), d.shape())
    x = d.one([x, x.T, np.flip(x), np.broadcast_to(x, (2, *x.shape))])
    with jax.enable_x64(True):
        for source in x, jnp.asarray(x):
            moved = pj.convert({"z": [source, "text", 2], "a": None}, backend)
            assert (list(moved), moved["z"][1:]) == (["z", "a"], ["text", 2])
            assert pj.backend_of(moved) == backend
            for target in "jax", "numpy":
                back = np.asarray(pj.convert(moved, target)["z"][0])
                assert (back.dtype, back.shape) == (x.dtype, x.shape)
                assert back.tobytes() == x.tobytes()


def test_a_converted_array_has_its_own_memory(backend):
    x = ones()
    moved = pj.convert(x, backend)
    back = pj.convert(moved, "jax")
    moved[:] = 7
    assert x.sum() == back.sum() == 4
    assert pj.convert(moved, backend) is moved


def test_a_model_converts_with_its_variables(backend):
    shared = linear()
    model = pz.nn.Sequential([shared, shared])
    moved = pj.convert(model, backend)
    assert (pj.backend_of(moved), pj.backend_of(model)) == (backend, "jax")
    assert weights_of(moved.sublayers[0]) is weights_of(moved.sublayers[1])
    assert_same(pj.convert(moved, "jax")(vector()), model(vector()))


def test_bits(backend):
    dtypes = "float16", "float64", "int8", "uint64", "complex128", "bool"
    tree = [np.ones(2, dtype) for dtype in dtypes]
    for bits in 32, 64:
        found = pj.convert(
            pj.convert(pj.convert(tree, backend), backend, bits=bits), "numpy"
        )
        expected = f"float{bits} " * 2 + f"int{bits} uint{bits} complex{2 * bits} bool"
        assert [x.dtype.name for x in found] == expected.split()


def test_an_integer_that_does_not_fit_is_an_error(backend):
    tree = pj.convert({"ids": np.array([1, 2**33 + 5])}, backend)
    for options in {"name": backend, "bits": 32}, {"name": "jax"}:
        with pytest.raises(OverflowError, match=r"tree\['ids'\] holds 8589934597"):
            pj.convert(tree, **options)


def test_keys_leave_as_their_words():
    key = jax.random.key(3)
    assert pj.convert(key, "numpy", bits=64).tolist() == [0, 3]
    assert pj.convert(key, "jax", bits=32) is key


@pytest.mark.torch
def test_an_ambiguous_mix_is_refused():
    import torch

    x = torch.ones(2, requires_grad=True)
    assert pj.backend_of([np.ones(2), x, 1.0]) == "torch"
    assert pj.convert(x * 2, "numpy").tolist() == [2, 2]
    with pytest.raises(ValueError, match=r"jax at tree\[0\].weight.value and torch at"):
        pj.backend_of([block(), x])


def test_bad_input():
    with pytest.raises(ValueError, match="no backend"):
        pj.backend_of([1.0, "text"])
    with pytest.raises(ValueError, match="name must be"):
        pj.convert(ones(), "pytorch")
    with pytest.raises(ValueError, match="bits must be"):
        pj.convert(ones(), "numpy", bits=16)
    with pytest.raises(ValueError, match="jax_enable_x64"):
        pj.convert(ones(), "jax", bits=64)


class Attributes(dict):
    def __init__(self, **entries):
        super().__init__(entries)
        vars(self).update(entries)


class Rows(list):
    pass


def test_containers_that_jax_does_not_know():
    x = jnp.arange(2)
    tree = collections.UserDict(
        attributes=Attributes(x=x), rows=Rows([x]), view=types.MappingProxyType({0: x})
    )
    moved = pj.convert(tree, "numpy")
    assert [*map(type, [moved, *moved.values()])] == [
        type(tree),
        Attributes,
        Rows,
        dict,
    ]
    attributes = moved["attributes"]
    for y in attributes.x, attributes["x"], moved["rows"][0], moved["view"][0]:
        assert type(y) is np.ndarray and y.tolist() == [0, 1]
    assert tree["attributes"].x is x and pj.backend_of(tree) == "jax"
    assert pj.convert(tree, "jax") is tree


@pytest.mark.torch
def test_the_containers_of_transformers_and_torch():
    torch = pytest.importorskip("torch")
    from transformers import BatchEncoding
    from transformers.modeling_outputs import BaseModelOutput

    x = torch.tensor([[3, 5]])
    tree = BatchEncoding({"input_ids": x}), BaseModelOutput(x), x.max(1)
    moved = pj.convert(tree, "jax")
    assert [*map(type, moved)] == [*map(type, tree)]
    encoding, output, largest = moved
    for y in encoding.input_ids, output.last_hidden_state, output[0], largest.values:
        assert isinstance(y, jax.Array) and y.max() == 5
    assert tree[0].input_ids is tree[1].last_hidden_state is x


def test_our_own_results_are_pytrees():
    model = transformer()
    ids = tokens(3)
    recording = pj.record(pj.lm.at(model, "z", 0), args=(ids,))
    assert pj.backend_of(pj.convert(recording, "numpy").values) == "numpy"
    activations = pj.lm.activations(
        model, ids, ["z", "q"], measure=lambda y: y.data_array.sum()
    )
    moved = pj.convert(activations, "numpy")
    assert type(moved) is type(activations) and list(moved) == ["z", "q"]
    assert type(moved["z"].data_array) is np.ndarray
    assert type(moved.gradients["q"].data_array) is np.ndarray
    doubled = jax.jit(lambda tree: jax.tree.map(lambda x: 2 * x, tree))(activations)
    assert_same(doubled.gradients["z"], 2 * activations.gradients["z"])
