"""A tree from `pj.from_linen` answers as Linen's `apply` does."""

import jax
import jax.numpy as jnp
import pytest
from penzai import pz

import penzai_jit as pj

from ..helpers import assert_same
from .examples import RNGS, X, converted, initialized, intercepted, modules, nn


def unwrapped(tree):
    return tree


def assert_same_variables(ours, linens):
    assert jax.tree.structure(ours) == jax.tree.structure(linens)
    assert_same(jax.tree.leaves(ours), jax.tree.leaves(linens), 1e-4)


def assert_follows_apply(name, wrap):
    """Two calls in training mode, then one in evaluation mode with another shape."""
    module, variables, tree = converted(name, train=True)
    model = wrap(tree)
    mutable = [collection for collection in variables if collection != "params"]
    for x, train in (X, True), (-X, True), (jnp.concatenate([X, X]), False):
        expected, state = module.apply(
            variables, x, train=train, rngs=RNGS, mutable=mutable
        )
        variables = {**variables, **state}
        assert_same(model(x, train=train, rngs=RNGS), expected, 1e-4)
        assert_same_variables(model.to_variables(), variables)


@pytest.mark.costly(*modules.MODULES.keys() - {"attention", "rnn"})
@pytest.mark.parametrize("name", modules.MODULES)
def test_unwrapped(name):
    assert_follows_apply(name, wrap=unwrapped)


@pytest.mark.costly("batch norm")
@pytest.mark.parametrize("name", modules.MODULES)
def test_compiled(name):
    assert_follows_apply(name, wrap=pj.Jitted)


@pytest.mark.costly("own name", "options")
@pytest.mark.parametrize("name", [x for x in modules.MODULES if x != "busy setup"])
def test_compiled_without_keys_and_traced_once(name):
    """Without keys, blocks run under no name and share their traces."""
    module, variables, tree = converted(name)
    model = pj.Jitted(tree)
    assert_same(model(X), module.apply(variables, X), 1e-4)
    with pj.watch() as log:
        model(-X)
    assert log.traces == 0


@pytest.mark.costly
@pytest.mark.parametrize("wrap", [unwrapped, pj.Jitted])
def test_the_example_need_not_have_the_calls_mode(wrap):
    module, variables, tree = converted("dropout", train=False)
    for rngs in RNGS, RNGS["dropout"]:
        expected = module.apply(variables, X, True, rngs=rngs)
        assert_same(wrap(tree)(X, True, rngs=rngs), expected)


def test_the_variables_are_penzais():
    _, variables, tree = converted("batch norm", train=True)
    _, parameters = pz.unbind_params(tree)
    _, state = pz.unbind_state_vars(tree)
    assert len(parameters) == len(jax.tree.leaves(variables["params"]))
    assert len(state) == len(jax.tree.leaves(variables["batch_stats"]))
    kernel = tree.NormBlock_1.Dense_0.kernel
    assert kernel.label == "NormBlock_1.Dense_0.kernel"
    kernel.value = jnp.zeros_like(kernel.value)
    assert not tree.to_variables()["params"]["NormBlock_1"]["Dense_0"]["kernel"].any()


def test_a_collection_that_the_example_only_reads_is_constant():
    module, variables, tree = converted("batch norm", train=False)
    assert pz.unbind_state_vars(tree)[1] == ()
    assert_same_variables(tree.to_variables(), variables)
    assert_same(tree(X), module.apply(variables, X))
    with pytest.raises(Exception, match=r"(?s)immutable.*an example that writes"):
        tree(X, train=True)


def test_an_empty_collection_is_filled_by_the_first_call():
    module, variables = initialized("sow")
    variables = {"params": variables["params"]}
    silent = pj.from_linen(module, variables, args=(X,))
    silent(X)
    assert list(silent.to_variables()) == ["params"]
    model = pj.Jitted(pj.from_linen(module, variables | {"losses": {}}, args=(X,)))
    model(X)
    _, state = module.apply(variables, X, mutable="losses")
    assert_same_variables(model.to_variables(), variables | state)


def test_other_methods():
    module, variables, tree = converted("tied")
    expected = module.apply(variables, X, method="encode")
    encoder = pj.from_linen(
        module, variables, args=(X,), kwargs={"method": module.encode}
    )
    assert_same(encoder(X), expected)
    assert_same(pj.Jitted(tree)(X, method="encode"), expected)
    assert_same(tree(X, method=modules.Tied.encode), expected)


def test_a_submodules_layer_runs_by_itself():
    _, variables, tree = converted("dropout")
    own = {"params": variables["params"]["Block_1"]}
    assert_same(tree.Block_1(X), modules.Block().apply(own, X))
    assert_same_variables(tree.Block_1.to_variables(), own)
    _, _, tied = converted("tied")
    with pytest.raises(ValueError, match="can only run at its own place"):
        tied.reader(X, False)


@pytest.mark.costly
@pytest.mark.parametrize("wrap", [pj.Jitted, unwrapped])
def test_an_interceptor_sees_each_call_once_by_its_path(wrap):
    module, variables, tree = converted("dropout")
    model = wrap(tree)
    plain = model(X)
    with intercepted("Block_1.Dense_0", lambda y: y * 3):
        assert_same(model(X), module.apply(variables, X))
    assert_same(model(X), plain)


def test_a_tree_runs_inside_another_linen_model():
    module, variables, tree = converted("dropout")

    class Outer(nn.Module):
        @nn.compact
        def __call__(self, x):
            return tree(x) + module.apply(variables, x)

    outer = pj.from_linen(Outer(), {}, args=(X,))
    assert_same(outer(X), 2 * module.apply(variables, X))


def test_calls_that_the_example_did_not_make_and_that_cannot_be_right():
    module, variables = initialized("repeated")
    once = pj.from_linen(module, variables, args=(X[:1],))
    assert_same(once(X), module.apply(variables, X))
    with pytest.raises(ValueError, match="'cell' runs a second time"):
        once(X, train=True, rngs=RNGS)
    _, _, tree = converted("partly transformed", train=False)
    with pytest.raises(ValueError, match="'dense' runs inside a transformation"):
        tree(X, train=True)


def test_a_key_that_is_drawn_from_a_submodule_after_its_call():
    module = modules.Borrowing()
    variables = module.init(jax.random.key(0), X)
    tree = pj.from_linen(module, variables, args=(X,))
    with pytest.raises(ValueError, match="'Block_0' runs a second time"):
        tree(X, train=True, rngs=RNGS)


def test_bad_arguments():
    module, variables, tree = converted("dropout")
    with pytest.raises(TypeError, match="needs a Linen module"):
        pj.from_linen(modules.Stack, variables, args=(X,))
    with pytest.raises(TypeError, match="dict of collections"):
        pj.from_linen(module, {"kernel": X}, args=(X,))
    with pytest.raises(TypeError, match="args must be a tuple"):
        pj.from_linen(module, variables, args=X)
    with pytest.raises(TypeError, match="no method of Stack"):
        pj.from_linen(module, variables, args=(X,), kwargs={"method": abs})
    with pytest.raises(TypeError, match=r"(?s)no `mutable=`.*to_variables"):
        tree(X, mutable=True)
