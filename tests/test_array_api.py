import jax
import jax.numpy as jnp
import numpy as np
import pytest
from array_api_compat import array_namespace

from penzai_jit.array_api import jit

from .helpers import compiles, ones

array_api_strict = pytest.importorskip("array_api_strict")
dask_array = pytest.importorskip("dask.array")


def norm(x):
    """The length."""
    xp = array_namespace(x)
    return xp.sqrt(xp.sum(x * x))


def recording(seen):
    def decorator(function, *args, **kwargs):
        seen.append((args, kwargs))
        return lambda *a, **k: function(*a, **k) + 100

    return decorator


@pytest.mark.parametrize("decorator", [jit, jit()])
def test_defaults(decorator):
    function, x = decorator(norm), ones()
    array_namespace(x)
    assert (function.__name__, function.__doc__) == ("norm", "The length.")
    with compiles() as seen:
        results = [function(x), function(x)]
    assert seen.count == 1
    assert results == [2, 2]
    for xp in np, dask_array, array_api_strict:
        result = function(xp.ones(4))
        assert array_namespace(result) is array_namespace(xp.ones(1))
        assert float(result) == 2


def test_a_namespace_with_its_own_jit(monkeypatch):
    monkeypatch.setattr(array_api_strict, "jit", recording([]), raising=False)
    assert float(jit(norm)(array_api_strict.ones(4))) == 102


def test_options_reach_the_decorator_once():
    seen = []
    function = jit(
        {"numpy": recording(seen)},
        decorator_args={"numpy": [1]},
        decorator_kwargs={"numpy": {"fast": True}},
    )(norm)
    assert [function(np.ones(4)), function(np.ones(4)), function(ones())] == [
        102,
        102,
        2,
    ]
    assert seen == [((1,), {"fast": True})]

    power = jit(decorator_kwargs={"jax": {"static_argnames": "n"}})(lambda x, n: x[:n])
    assert power(ones(), n=2).shape == (2,)


def test_arrays_anywhere_beside_other_arguments():
    class Model:
        scale = 2

        @jit
        def apply(self, how, *, parts):
            assert isinstance(parts["x"][0], jax.core.Tracer)
            return getattr(jnp, how)(parts["x"][0] * np.float32(self.scale))

    model = Model()
    assert model.apply("sum", parts={"x": [ones()]}) == 8
    model.scale = 3
    assert model.apply("max", parts={"x": [ones()]}) == 3
    assert jit(lambda a, b: a + b)("no ", "arrays") == "no arrays"


@pytest.mark.parametrize(
    "options", [{}, {"rerun_on_error": True, "fail_on_error": True}]
)
@pytest.mark.parametrize("x", [np.ones(1), jnp.ones(1)])
def test_an_error_keeps_its_type(options, x):
    def broken(x):
        raise ValueError("mine")

    with pytest.raises(ValueError, match="mine"):
        jit(**options)(broken)(x)


def test_rerun_on_error_tries_and_warns_once():
    traces = []

    def branching(x):
        traces.append(isinstance(x, jax.core.Tracer))
        return x if x.sum() > 0 else -x

    function = jit(rerun_on_error=True)(branching)
    with pytest.warns(RuntimeWarning, match="runs uncompiled") as caught:
        results = [function(-ones()).sum() for _ in range(10)]
    assert (results, sum(traces), len(caught)) == ([4] * 10, 1, 1)
    assert caught[0].filename == __file__
    with pytest.raises(jax.errors.TracerBoolConversionError):
        jit(branching)(ones())


def test_a_decorator_that_cannot_be_applied():
    def refuse(function):
        raise TypeError("no")

    with pytest.warns(RuntimeWarning, match="TypeError: no"):
        assert jit({"numpy": refuse})(norm)(np.ones(4)) == 2
    with pytest.raises(RuntimeError, match="TypeError: no"):
        jit({"numpy": refuse}, fail_on_error=True)(norm)(np.ones(4))


def test_an_unknown_key_lists_the_names():
    for options in [{"pytorch": abs}], []:
        with pytest.raises(ValueError, match=r"'pytorch'.*\n.*'numpy', 'jax', 'torch'"):
            jit(*options, decorator_kwargs={"pytorch": {}})


@pytest.mark.slow
def test_numba():
    import numba

    made = []
    decorators = {"numpy": lambda f: made.append(numba.njit(f)) or made[0]}
    assert jit(decorators, fail_on_error=True)(norm)(np.ones(4)) == 2
    assert made[0].nopython_signatures


@pytest.mark.torch
@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
def test_torch_compile_with_options():
    import torch

    graphs = []
    options = {"backend": lambda graph, _: graphs.append(graph) or graph.forward}
    function = jit(decorator_kwargs={"torch": options})(norm)
    assert (function(torch.ones(4)), len(graphs)) == (2, 1)
