import jax
import jax.numpy as jnp
import numpy as np
import pytest
from penzai import pz

import penzai_jit as pj


def names(tree):
    return [str(x.dtype).removeprefix("torch.") for x in jax.tree.leaves(tree)]


def test_a_function_gets_its_arguments_in_one_library(backend):
    @pj.converting(backend, bits=64)
    def inspect(a, text, *, b):
        """Its docstring."""
        return pj.backend_of((a, b)), names((a, b)), text

    found = inspect([jnp.ones(2)], "text", b=np.arange(2, dtype="int8"))
    assert found == (backend, ["float64", "int64"], "text")
    assert (inspect.__name__, inspect.__doc__) == ("inspect", "Its docstring.")


def test_only_wide_results_are_narrowed(backend):
    dtypes = [
        "float64",
        "int64",
        "uint64",
        "complex128",
        "float16",
        "int8",
        "complex64",
    ]
    same = pj.converting(backend, narrow=True)(lambda *arrays: arrays)
    found = same(*(np.ones(2, dtype) for dtype in dtypes))
    assert pj.backend_of(found) == backend
    assert names(found) == ["float32", "int32", "uint32", "complex64", *dtypes[4:]]
    with pytest.raises(OverflowError, match=r"result\[1\] holds 4294967296"):
        same(np.ones(1), np.array([2**32]))


def test_results_can_go_back(backend):
    total = pj.converting("numpy", bits=64, narrow=True, back=True)(np.cumsum)
    for name in backend, "jax":
        y = total(pj.convert(jnp.ones(2), name))
        assert (pj.backend_of(y), names(y), y.tolist()) == (name, ["float32"], [1, 2])
    assert total([1, 2]).tolist() == [1, 3]


def test_an_argument_that_does_not_fit_is_named():
    with pytest.raises(OverflowError, match=r"kwargs\['b'\] holds"):
        pj.converting("jax")(dict)(b=np.array([2**40]))
    wide = pj.converting("jax", bits=64)(jnp.sin)
    with pytest.raises(ValueError, match="64-bit mode is off"):
        wide(np.ones(1))
    with jax.enable_x64(True):
        assert wide(np.ones(1)).dtype == np.float64


@pytest.mark.parametrize(
    ("dtypes", "expected"),
    [
        (["float32", "int64"], ["float32", "int32"]),
        (["float16", "float64"], ["float64", "int64"]),
        (["float16", "bool"], ["float16", "int16"]),
        (["complex128"], ["float64", "int64"]),
    ],
)
def test_a_trees_types_are_its_librarys(backend, dtypes, expected):
    tree = pj.convert([np.ones(1, dtype) for dtype in dtypes], backend)
    like = pj.convert([np.ones(1, dtype) for dtype in expected], backend)
    assert [pj.float_type(tree), pj.int_type(tree)] == [x.dtype for x in like]


def test_the_types_of_a_jax_model():
    half = pz.Parameter(value=pz.nx.wrap(jnp.ones(2, "bfloat16"), "x"), label="w")
    assert pj.float_type([half, jax.random.key(0), np.ones(1)]) == jnp.bfloat16
    assert pj.float_type([half, jnp.ones(1, "float16")]) == jnp.float32
    assert pj.int_type([jnp.arange(2), np.ones(1)]) == jnp.int32
    with pytest.raises(ValueError, match="no array of floats"):
        pj.float_type(jnp.arange(2))
