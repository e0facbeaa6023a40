"""Training through a wrapper gives the unwrapped model's weights."""

import io

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest
from penzai import pz
from penzai.toolshed import basic_training, lora

import penzai_jit as pj

from ..helpers import (
    Apply,
    assert_same,
    blocks,
    compiles,
    import_nnx,
    ones,
    tokens,
    transformer,
    values,
)
from ..test_docs import ROOT, examples
from ..xla.test_staged import loss, stack

DROPOUT = pz.nn.StochasticDropout(0.5)
OPTIMIZER = optax.adam(0.01)


def unwrapped(body, **options):
    return body


def test_equinox_with_donation():
    def step(x, model, state):
        updates, state = OPTIMIZER.update(eqx.filter_grad(loss)(model, x), state)
        return eqx.apply_updates(model, updates), state

    def train(wrap):
        model, run = wrap(stack(1)), wrap(step, donate="warn-except-first")
        state, x = OPTIMIZER.init(eqx.filter(model, eqx.is_array)), ones()
        for _ in range(4):
            old = [model.blocks[0].weight, *jax.tree.leaves(state)]
            with compiles() as seen:
                model, state = run(x, model, state)
        assert wrap is unwrapped or (
            all(x.is_deleted() for x in old) and not seen.count
        )
        return jax.tree.leaves((model, state))

    assert_same(train(pj.Jitted), train(unwrapped))


def test_penzai_variables_are_updated_in_place():
    def step(model, state):
        unbound, params = pz.unbind_params(model)
        frozen = pz.freeze_params(params)
        grads = jax.grad(lambda p: loss(pz.bind_variables(unbound, p), ones()))(frozen)
        updates, state.value = OPTIMIZER.update(grads, state.value)
        for param, new in zip(
            params, optax.apply_updates(frozen, updates), strict=True
        ):
            param.update(new)

    def train(wrap):
        model, run = wrap(blocks(3)), wrap(step, donate="all")
        state = pz.StateVariable(
            OPTIMIZER.init(pz.unbind_params(model, freeze=True)[1])
        )
        for _ in range(3):
            old = values(model)
            run(model, state)
        assert wrap is unwrapped or all(x.is_deleted() for x in old)
        return values(model)

    assert_same(train(pj.Jitted), train(unwrapped))


@pytest.mark.costly
@pytest.mark.parametrize("jits_step", [False, True])
def test_nnx(jits_step):
    nnx = import_nnx()

    def train(wrap):
        def step(model, optimizer):
            grads = nnx.grad(lambda m: loss(wrap(m), jnp.eye(4)))(model)
            optimizer.update(model, grads)

        rngs = nnx.Rngs(0)
        layers = nnx.Linear(4, 4, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)
        model = nnx.Sequential(*layers, nnx.BatchNorm(4, rngs=rngs))
        optimizer = nnx.Optimizer(model, optax.sgd(0.1, 0.9), wrt=nnx.Param)
        run = wrap(step, donate="all") if jits_step else step
        for _ in range(3):
            run(model, optimizer)
        return jax.tree.leaves(nnx.state((model, optimizer)))

    assert_same(train(pj.Jitted), train(unwrapped), 1e-4)


@pytest.mark.slow
def test_lora_under_penzais_trainer():
    def train(wrap):
        model = wrap(pz.freeze_params(transformer(2)))
        linears = pz.select(model).at_instances_of(pz.nn.Linear)
        adapt = lora.LowRankAdapter.from_linear
        tuned = linears.apply(lambda x: adapt(x, x.weights.label, jax.random.key(0), 2))
        assert type(tuned) is type(model)
        trainer = basic_training.StatefulTrainer.build(
            jax.random.key(0),
            tuned,
            optax.sgd(0.1),
            lambda model, rng, state, x: (model(x).data_array.var(), state, {}),
            donate_states=True,
        )
        for _ in range(2):
            trainer.step(x=tokens())
        return values(tuned), tuned(tokens())

    assert_same(train(pj.Jitted), train(unwrapped), 1e-4)


WAYS = pytest.mark.parametrize("ways", [(pj.Jitted, unwrapped), (unwrapped, pj.Jitted)])


@WAYS
def test_equinoxs_serialiser_with_a_random_stream(ways):
    (recipe,) = [x for x in examples(ROOT / "docs/training.md") if "def is_key" in x]
    names = {"eqx": eqx, "jax": jax, "jnp": jnp}
    exec(recipe.partition("file = io")[0], names)

    def noisy(seed):
        stream = pz.RandomStream.from_base_key(jax.random.key(seed))
        return Apply(lambda x, s, _: DROPOUT(x, random_stream=s), stream)

    x, file = pz.nx.ones({"x": 32}), io.BytesIO()
    model = ways[0](noisy(0))
    model(x)
    eqx.tree_serialise_leaves(file, pz.freeze_variables(model), names["save"])
    file.seek(0)
    like = pz.freeze_variables(ways[1](noisy(1)))
    frozen = eqx.tree_deserialise_leaves(file, like, names["load"])
    thawed = pz.select(frozen).at_instances_of(pz.StateVariableValue)
    assert_same(thawed.apply(lambda x: x.unfreeze_as_copy())(x), model(x))


@WAYS
def test_orbax(ways, tmp_path):
    saved = ways[0](stack())
    like = ways[1](jax.tree.map(jnp.zeros_like, stack()))
    with ocp.StandardCheckpointer() as saver:
        saver.save(tmp_path / "weights", pj.unwrap(saved))
        saver.wait_until_finished()
        restored = saver.restore(tmp_path / "weights", pj.unwrap(like))
    like = jax.tree.unflatten(jax.tree.structure(like), jax.tree.leaves(restored))
    assert_same(like(ones()), saved(ones()))


def test_orbax_has_saved_the_wrapper_itself(tmp_path):
    with ocp.StandardCheckpointer() as saver:
        saver.save(tmp_path / "weights", pj.Jitted(stack()))
        saver.wait_until_finished()
        like = pj.Jitted(jax.tree.map(jnp.zeros_like, stack()))
        plain = pj.unwrap(saver.restore(tmp_path / "weights", like))
    assert_same(plain(ones()), stack()(ones()))
