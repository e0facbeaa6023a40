"""Selecting, editing and storing a tree from `pj.from_linen`.

`tests/editing` has what is common to all libraries.
"""

import pickle

import jax
import jax.numpy as jnp
import pytest
import treescope
from penzai import pz

import penzai_jit as pj

from ..helpers import assert_same, compiles
from .examples import RNGS, X, converted, intercepted

TRAINING = {"train": True, "rngs": RNGS}


@pytest.mark.parametrize(
    ("name", "pattern", "count"),
    [
        ("dropout", "Block_*.Dense_0", 3),
        ("dropout", "*", 4),
        ("dropout", "*_0", 2),
        ("dropout", "", 1),
        ("repeated", "cell.Dense_0", 3),
        ("tied", "embed", 1),
        ("tied", "embed.attend", 1),
        ("handed on", "Dense_0", 3),
    ],
)
def test_names(name, pattern, count):
    assert pj.at_modules(pj.Jitted(converted(name)[-1]), pattern).count() == count


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("scan", "blocks"),
        ("scan", "blocks.Block_0"),
        ("remat", "CheckpointBlock_0.Dense_0"),
        ("partly transformed", "dense"),
    ],
)
def test_a_transformed_module_has_no_layer(name, pattern):
    _, _, tree = converted(name, train=True)
    with pytest.raises(
        ValueError, match=r"(?s)No module is named.*nn\.scan.*nn\.remat"
    ):
        pj.at_modules(tree, pattern)


def test_a_pattern_cannot_name_a_call_and_one_inside_it():
    with pytest.raises(ValueError, match="names both 'Sequential_0' and 'Dense_0'"):
        pj.at_modules(converted("handed on")[-1], "*")


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("dropout", "Block_1.Dense_0"),
        ("repeated", "cell"),
        ("tied", "reader.Block_0"),
        ("handed on", "Dense_0"),
        ("scan", "Dense_0"),
    ],
)
@pytest.mark.parametrize("wrap", ["plain", "Jitted"])
@pytest.mark.costly(
    "plain-repeated-cell", "plain-handed on-Dense_0", "Jitted-tied-reader.Block_0"
)
def test_an_edit_is_an_interceptor(name, path, wrap):
    """The call has more rows than the example, so "repeated" makes more calls."""
    module, variables, tree = converted(name, train=True)
    x = jnp.concatenate([X, X])
    with intercepted(path, jnp.sin):
        expected, _ = module.apply(variables, x, mutable="batch_stats", **TRAINING)
    model = pj.Jitted(tree) if wrap == "Jitted" else tree
    edited = pj.after(pj.at_modules(model, path), pz.nn.Elementwise(jnp.sin))
    assert_same(edited(x, **TRAINING), expected, 1e-4)


@pytest.mark.costly
@pytest.mark.parametrize("name", ["dropout", "remat"])
def test_an_input_is_edited_and_seen(name):
    module, variables, tree = converted(name)
    seen = []
    doubled = pj.before(pj.at_modules(pj.Jitted(tree), "Dense_0"), lambda x: 2 * x)
    peeked = pj.before(pj.at_modules(doubled, "Dense_0"), pj.Peek(seen.append))
    result = peeked(X, **TRAINING)
    # The last layer's bias is zero.
    assert_same(result, 2 * module.apply(variables, X, **TRAINING), 1e-4)
    assert_same(tree.Dense_0(*seen), result, 1e-4)


def test_an_edit_of_one_call_of_a_shared_module():
    _, _, tree = converted("repeated")
    first = pj.at_modules(tree, "cell").pick_nth_selected(0)
    edited = pj.after(first, jnp.negative)
    cell = tree.cell
    assert_same(edited(X), cell(cell(-cell(X))))
    with pytest.raises(ValueError, match="'cell' runs once more"):
        edited(jnp.concatenate([X, X]))


def test_a_compiled_call_tells_equal_edits_of_a_shared_module_from_unequal_ones():
    module, variables, tree = converted("repeated")
    x = jnp.concatenate([X, X[:1]])
    calls = pj.at_modules(pj.Jitted(tree), "cell")
    with intercepted("cell", lambda y: y + 0.5):
        expected = module.apply(variables, x)
    assert_same(pj.after(calls, pj.Steer(0.5))(x), expected, 1e-4)
    unequal = calls.apply_with_selected_index(
        lambda index, layer: pj.after(pz.select(layer), pj.Steer(X[index]))
    )
    with pytest.raises(ValueError, match="'cell' runs once more"):
        unequal(x)


@pytest.mark.costly("dropout")
@pytest.mark.parametrize("name", ["dropout", "batch norm"])
def test_blocks_share_a_trace_and_an_edit_moves_for_free(name):
    module, variables, tree = converted(name, train=name == "batch norm")
    model = pj.Jitted(tree)
    model(X)
    assert max(len(x.paths) for x in pj.lower(model, (X,)).programs) == 3
    counts = []
    for index in range(3):
        path = f"{module.block.__name__}_{index}.Dense_0"
        edited = pj.after(pj.at_modules(model, path), pj.Steer(0.25))
        with compiles() as seen, pj.watch() as log:
            result = edited(X)
        counts.append((seen.count, log.traces))
        with intercepted(path, lambda y: y + 0.25):
            assert_same(result, module.apply(variables, X), 1e-4)
    assert counts == [(1, 2), (0, 1), (0, 1)]


def test_a_layer_is_replaced_or_moved():
    _, _, tree = converted("options")
    blocks = pj.at_modules(tree, "Block_*").get_sequence()
    site = pj.at_modules(tree, "Block_1")
    assert_same(site.set(pz.nn.Identity())(X), blocks[2](blocks[0](X)))
    moved = site.set(blocks[2])
    assert_same(pj.Jitted(moved)(X), blocks[2](blocks[2](blocks[0](X))))
    with pytest.raises(ValueError, match="moved to the place of a Block"):
        moved(X, train=True)


def test_a_module_with_parameters_in_its_setup_is_replaced():
    module, variables, tree = converted("tied")
    site = pj.at_modules(tree, "reader")
    expected = module.apply(variables, X, method="encode") @ jnp.ones((4, 5))
    without = site.set(lambda x, train: x @ jnp.ones((4, 5)))
    assert_same(without(X), expected @ variables["params"]["embed"]["embedding"])


def test_only_some_blocks_are_wrapped():
    module, variables, tree = converted("dropout")
    partly = pj.at_modules(tree, "Block_1").apply(pj.Jitted)
    assert_same(partly(X, **TRAINING), module.apply(variables, X, **TRAINING))
    _, _, tied = converted("tied")
    with pytest.raises(
        ValueError, match=r"(?s)'reader' cannot run inside.*further out"
    ):
        pj.at_modules(tied, "reader").apply(pj.Jitted)(X)


def test_calls_that_run_in_one_apply_cannot_be_untied():
    _, _, tree = converted("repeated")
    kernel = (
        pj.at_modules(tree, "cell.Dense_0").pick_nth_selected(1).at(lambda x: x.kernel)
    )
    untied = kernel.set(pz.Parameter(value=jnp.zeros((4, 4)), label="other"))
    assert_same(untied(X), tree.cell(tree.cell(X)))  # The bias is zero too.
    with pytest.raises(
        ValueError, match=r"different variables for 'cell\.Dense_0\.kernel'"
    ):
        untied(X, **TRAINING)


@pytest.mark.costly
@pytest.mark.parametrize("name", ["tied", "repeated", "dropout"])
def test_gradients_are_linens(name):
    module, variables, tree = converted(name)
    unbound, parameters = pz.unbind_params(pj.Jitted(tree), freeze=True)

    def loss(parameters):
        return jnp.sin(pz.bind_variables(unbound, parameters)(X, **TRAINING)).sum()

    ours = pz.bind_variables(unbound, jax.grad(loss)(parameters)).body.to_variables()
    linens = jax.grad(lambda v: jnp.sin(module.apply(v, X, **TRAINING)).sum())(
        variables
    )
    assert_same(jax.tree.leaves(ours), jax.tree.leaves(linens), 1e-4)


def test_a_recording_has_linens_values_and_leaves_the_state():
    module, variables, tree = converted("batch norm", train=True)
    site = pj.at_modules(tree, "NormBlock_1.BatchNorm_0")
    (value,) = pj.record(site, args=(X, True)).values
    _, state = module.apply(
        variables, X, True, capture_intermediates=True, mutable=True
    )
    (expected,) = state["intermediates"]["NormBlock_1"]["BatchNorm_0"]["__call__"]
    assert_same(value, expected, 1e-4)
    assert_same(jax.tree.leaves(tree.to_variables()), jax.tree.leaves(variables))


@pytest.mark.parametrize("name", ["dropout", "batch norm", "tied", "handed on"])
def test_a_pickle(name):
    """The initializer in `Block` is a local function, which no pickle can hold."""
    _, _, tree = converted(name, train=True)
    copy = pickle.loads(pickle.dumps(tree))
    assert_same(copy(X, **TRAINING), tree(X, **TRAINING))
    assert_same(*(jax.tree.leaves(x.to_variables()) for x in (copy, tree)))


def test_the_display_has_linens_names():
    text = treescope.render_to_text(converted("dropout")[-1])
    assert "Block_2=Block(" in text
    assert "Block_2.Dense_0.kernel" in text
