"""What the first release with backends pickled still opens."""

import pathlib
import pickle

import jax.numpy as jnp
import pytest
from penzai import pz

import penzai_jit as pj

from ..helpers import assert_same, check, vector


def load(name):
    return pickle.loads(
        (pathlib.Path(__file__).parents[1] / "data" / name).read_bytes()
    )


def test_adapters_and_numpy_functions():
    *adapters, function = load("adapters-0.1.0.pickle")
    body = pz.nn.ConstantRescale(2.0)
    assert adapters == [
        pj.OnNumpy(body, regions=None),
        pj.OnTorch(body, compile=True),
        pj.OnCupy(body),
    ]
    check(adapters[0], vector())
    assert_same(pj.Jitted(function)(vector()), -vector())


@pytest.mark.torch
def test_torch_layers_and_modules():
    import torch

    layer, module = load("torch-0.1.0.pickle")
    assert pj.Jitted(layer)(jnp.ones(1)) == 3
    assert layer.to_module().weight == 2
    assert list(module.state_dict()) == ["add.bias"]
    assert module(torch.ones(4)).tolist() == [2] * 4
    assert_same(module.to_layer()(vector()), vector() + 1)
