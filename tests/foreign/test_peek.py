"""`Peek` hands over each real value once, and changes nothing."""

import gc
import pickle
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from penzai import pz

import penzai_jit as pj

from ..helpers import assert_same, compiles

X = pz.nx.wrap(jnp.arange(6.0).reshape(3, 2), "seq", "features")
WRAPPERS = {
    "eager": lambda layer: layer,
    "Jitted": pj.Jitted,
    "jax.jit": lambda layer: jax.jit(lambda x: layer(x)),
    "OnNumpy": pj.OnNumpy,
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_each_call_hands_over_the_tree_with_its_names(wrap):
    seen = []
    layer = wrap(pj.Peek(seen.append))
    trees = [
        {
            "key": jax.random.key(scale),
            "named": X * scale,
            "rest": (None, X.untag("seq").with_positional_prefix()),
            "small": jnp.full(2, scale, jnp.bfloat16),
        }
        for scale in (1, 2)
    ]
    for tree in trees:
        result = layer(tree)
    jax.effects_barrier()
    assert_same(seen, trees)
    np.testing.assert_array_equal(result["named"].data_array, 2 * X.data_array)


@pytest.mark.torch
def test_it_runs_inside_torch():
    pytest.importorskip("torch")
    seen = []
    pj.OnTorch(pz.nn.Sequential([pj.Steer(1.0), pj.Peek(seen.append)]))(X)
    assert_same(seen, [X + 1])


def test_an_eager_call_hands_over_a_copy_with_all_64_bits():
    seen = []
    peek = pj.Peek(seen.append)
    x = np.array([2**40])
    for _ in range(2):
        peek(x)
        x += 1
    assert [value.tolist() for value in seen] == [[2**40], [2**40 + 1]]


def test_a_view_keeps_its_axes():
    seen = []
    pj.Jitted(pj.Peek(seen.append))(X.untag("features"))
    assert_same(seen[0].tag("features").unwrap("seq", "features"), X.data_array)


@pytest.mark.filterwarnings("ignore:.*Peek")
def test_bucketed_shows_no_padding():
    seen = []
    layer = pz.nn.Sequential([pz.nn.Elementwise(jnp.sin), pj.Peek(seen.append)])
    assert_same(pj.Bucketed(layer)(X), layer(X))
    assert_same(seen[0], seen[1])


@pytest.mark.costly
@pytest.mark.parametrize("transform", [jax.grad, jax.jacfwd, jax.hessian])
def test_derivatives_pass_through(transform):
    seen = []
    x = jnp.arange(3.0)
    layer = pj.Jitted(
        pz.nn.Sequential([pj.Peek(seen.append), pz.nn.Elementwise(jnp.sin)])
    )
    ours = transform(lambda x: layer(x).sum())(x)
    assert_same(ours, transform(lambda x: jnp.sin(x).sum())(x))
    assert_same(seen, [x])


def test_vmap_hands_over_each_element():
    seen = []
    rows = X.data_array
    assert_same(jax.vmap(pj.Jitted(pj.Peek(seen.append)))(rows), rows)
    assert_same(seen, list(rows))


def test_it_fires_once_and_in_order_when_another_layer_makes_the_call_start_again():
    seen = []
    steps = [
        pj.Peek(seen.append),
        pj.FromNumpy(lambda x: x[:1] + 1),  # This is not the shape that is guessed.
        pj.Peek(seen.append),
    ]
    pj.Jitted(pz.nn.Sequential(steps))(jnp.zeros(3))
    assert_same(seen, [jnp.zeros(3), jnp.ones(1)])


def test_the_functions_result_is_ignored():
    assert_same(pj.Jitted(pj.Peek(lambda x: "anything"))(X), X)


def test_an_error_keeps_its_type_and_names_the_label():
    peek = pj.Peek(lambda x: 1 / 0, label="stream")
    with pytest.raises(ZeroDivisionError, match=r"Peek\('stream'\)"):
        pj.Jitted(peek)(X)


def test_a_label_in_place_of_the_function_names_the_fix():
    with pytest.raises(TypeError, match="pass `label=`"):
        pj.Peek("stream")


def test_outside_a_notebook_it_prints_on_every_call(capsys):
    layer = pj.Jitted(pj.Peek(label="stream"))
    layer(X)
    with compiles() as later:
        pickle.loads(pickle.dumps(layer))(X)
    assert later.count == 0
    text = "stream NamedArray float32(| seq:3, features:2) [[0. 1.] [2. 3.] [4. 5.]]"
    assert capsys.readouterr().out.split() == 2 * text.split()


def test_a_function_is_pickled_with_it(capsys):
    pickle.loads(pickle.dumps(pj.Peek(print)))(jnp.arange(2))
    assert capsys.readouterr().out == "[0 1]\n"


def test_no_cache_keeps_the_function_alive():
    def function(value):
        pass

    reference = weakref.ref(function)
    pj.Jitted(pj.Peek(function))(X)
    del function
    gc.collect()
    assert reference() is None


def test_an_outer_jit_keeps_a_function_that_was_made_in_it():
    seen = []
    call = jax.jit(lambda x: pj.Peek(lambda y: seen.append(y))(x))
    call(X)
    gc.collect()
    call(X)
    jax.effects_barrier()
    assert_same(seen, [X, X])


SETUP = """
import time
import jax, jax.numpy as jnp, penzai_jit as pj
from penzai import pz

pause = pj.FromNumpy(lambda x: time.sleep(0.2))

def slow(x):
    x = pause(x @ x)
    return pj.Peek(label="<b>label</b>")(pz.nx.wrap(x, "rows", "columns"))

x = jnp.ones((600, 600))
ours = pj.Jitted(slow)
theirs = jax.jit(slow)
"""


@pytest.mark.notebook
def test_a_notebook_shows_the_value_in_the_cell_that_made_the_call():
    import nbclient
    import nbformat

    sources = [
        SETUP,
        "y = ours(x)",
        "for _ in range(2): y = theirs(x @ x)",
        "time.sleep(0.3)",
    ]
    cells = list(map(nbformat.v4.new_code_cell, sources))
    nbclient.execute(nbformat.v4.new_notebook(cells=cells), timeout=120)
    displays = [[x.data for x in cell.outputs if "data" in x] for cell in cells]
    assert list(map(len, displays)) == [0, 1, 2, 0]
    assert "<b>label</b>" not in displays[1][0]["text/html"]
    assert "<b>label</b>" in displays[1][0]["text/plain"]
