import jax
import jax.numpy as jnp
import numpy as np
import pytest
from penzai import pz

import penzai_jit as pj

from ..helpers import compiles

DATA = np.arange(24.0, dtype=np.float32).reshape(2, 3, 4)
NAMED = pz.nx.wrap(DATA, "a", "b", "c")


def test_it_orders_the_axes_and_compiles_nothing():
    view = NAMED.untag("b")
    with compiles() as seen:
        ordered = pj.to_numpy(NAMED, "c", "a", "b")
        positional_first = pj.to_numpy(view, "c", "a")
        plain = pj.to_numpy(NAMED.data_array)
    assert seen.count == 0
    assert type(ordered) is type(plain) is np.ndarray
    np.testing.assert_array_equal(ordered, DATA.transpose(2, 0, 1))
    np.testing.assert_array_equal(positional_first, DATA.transpose(1, 2, 0))
    np.testing.assert_array_equal(plain, DATA)
    assert pj.to_numpy(pz.nx.arange("seq", 3)).tolist() == [0, 1, 2]


@pytest.mark.parametrize("axes", [(), ("a", "b"), ("a", "b", "b"), ("a", "b", "d")])
def test_each_axis_must_be_named_once(axes):
    with pytest.raises(ValueError, match=r"to_numpy\(x, 'a', 'b', 'c'\)"):
        pj.to_numpy(NAMED, *axes)


def test_it_refuses_a_tracer_and_names_for_a_plain_array():
    with pytest.raises(TypeError, match="being traced"):
        jax.jit(pj.to_numpy)(DATA)
    with pytest.raises(TypeError, match="no named axes"):
        pj.to_numpy(DATA, "a")


def test_the_log_counts_other_compiles_apart():
    x = jax.device_put(np.ones(37, np.float32))
    with pj.watch() as log:
        y = pj.Jitted(jnp.cosh)(x)
        assert (log.compiles, log.other_compiles) == (1, 0)
        jax.jit(lambda y: y * 37)(y)
    assert (log.compiles, log.other_compiles) == (1, 1)
    assert "other compiles: 1" in repr(log)
