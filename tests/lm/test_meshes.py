"""Models that are loaded onto a mesh, against the same ones on one device."""

import contextlib

import jax
import numpy as np
import pytest
from penzai import pz
from penzai.toolshed import sharding_util

import penzai_jit as pj

from ..xla.test_sharding import in_two_processes, mesh_of
from .checkpoints import IDS, as_matrix, logits_of, reference_of

pytestmark = pytest.mark.torch

TOKENS = pz.nx.wrap(np.array(IDS, np.int32), "seq")


def whole(x):
    from jax.experimental import multihost_utils

    if getattr(x, "is_fully_addressable", True):
        return np.asarray(x)
    return multihost_utils.process_allgather(x, tiled=True)


def study(model):
    """What each of the tools gives."""
    model = pj.Jitted(model)
    steer = pz.nx.ones({"embedding": 32})
    unbound, weights = pz.unbind_params(model, freeze=True)

    def loss(weights):
        return pj.lm.loss(pz.bind_variables(unbound, weights), TOKENS)

    found = {
        "recorded": {**pj.lm.activations(model, TOKENS, "z")},
        "swept": pj.sweep(
            pj.lm.at(model, "resid_pre", block=1),
            lambda node, x: pz.nn.Sequential([node, pj.Steer(steer * x)]),
            measure=lambda logits: logits[{"seq": -1}],
            args=(TOKENS,),
            values=[0.0, 1.0],
        ),
        "gradient": jax.grad(loss)(weights),
        "greedy": pj.lm.generate(
            model, [TOKENS, TOKENS[{"seq": slice(3)}]], max_new_tokens=3
        ),
        "sampled": pj.lm.generate(
            model, TOKENS, max_new_tokens=2, temperature=1.0, key=jax.random.key(0)
        ),
    }
    return jax.tree.map(whole, found)


def assert_agree(found, expected):
    def close(a, b):
        np.testing.assert_allclose(a, b, rtol=2e-3, atol=2e-4)

    jax.tree.map(close, found, expected)


def parts_of(model, name):
    """How many parts the matrices or scales with this in their labels are in."""
    weights = (x for x in pz.unbind_params(model)[1] if not x.label.endswith("bias"))
    arrays = [x.value.data_array for x in weights if name in x.label]
    return {x.size // x.addressable_data(0).size for x in arrays}


@pytest.mark.costly
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize(
    "family", ["gpt2", "llama biased", "qwen3_moe", "gpt_oss", "gpt_neo"]
)
def test_the_logits_are_those_of_transformers(family, kind):
    reference = reference_of(family, num_hidden_layers=2)
    mesh = mesh_of(kind)
    model = pj.lm.load(reference, mesh=mesh)
    arrays = jax.tree.leaves(pz.freeze_variables(model))
    assert {x.sharding.mesh for x in arrays if isinstance(x, jax.Array)} == {mesh}
    assert (parts_of(model, "query/") | parts_of(model, "query.")) == {2}
    assert parts_of(model, "scale") == {1}
    assert parts_of(model, "/embedder") == {2 if kind == "Auto" else 1}
    found = as_matrix(pj.Jitted(model)(TOKENS))
    np.testing.assert_allclose(found, logits_of(reference), 2e-3, 2e-4)


@pytest.mark.costly
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_long_prompt_in_sixteen_bits(kind):
    reference = reference_of("llama", num_hidden_layers=1, max_position_embeddings=1024)
    x = pz.nx.wrap(np.resize(np.int32(IDS), 1024), "seq")
    model, plain = (
        pj.lm.load(reference, dtype="bfloat16", mesh=x) for x in (mesh_of(kind), None)
    )
    found, expected = (np.float32(as_matrix(f(x))) for f in (pj.Jitted(model), plain))
    assert abs(found - expected).mean() < 0.03 * abs(expected).mean()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    reference_of("llama", num_hidden_layers=2).save_pretrained(folder)
    return folder, study(pj.lm.load(folder))


@pytest.mark.costly
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_the_tools_give_one_devices_answers(saved, kind):
    mesh = mesh_of(kind)
    with jax.set_mesh(mesh) if kind == "Explicit" else contextlib.nullcontext():
        assert_agree(study(pj.lm.load(saved[0], mesh=mesh)), saved[1])


def test_a_divided_model_is_saved_whole(saved, tmp_path):
    pj.lm.save(pj.lm.load(saved[0], mesh=mesh_of("Auto")), tmp_path / "new")
    new, old = (
        pz.freeze_variables(pj.lm.load(x).body) for x in (tmp_path / "new", saved[0])
    )
    jax.tree.map(np.testing.assert_array_equal, new, old)


def test_a_batch_is_divided_along_the_data_axis(saved):
    mesh = mesh_of("Auto")
    batch = pz.nx.stack([TOKENS, TOKENS + 1], "batch")
    given = sharding_util.name_to_name_device_put(batch, mesh, {"batch": "data"})
    logits = pj.Jitted(pj.lm.load(saved[0], mesh=mesh))(given)
    assert "data" in logits.data_array.sharding.spec
    assert_agree(logits, pj.Jitted(pj.lm.load(saved[0]))(batch))


def test_what_an_explicit_mesh_cannot_split_is_refused_with_the_fix():
    mesh = mesh_of("Explicit")
    reference = reference_of("gpt2")
    unbound, weights = pz.unbind_params(pj.lm.load(reference), freeze=True)
    weights = sharding_util.name_to_name_device_put(weights, mesh, {"heads": "model"})
    model = pz.bind_variables(unbound, weights)
    for call in pj.Jitted(model), lambda x: pj.lm.generate(model, x, max_new_tokens=1):
        with pytest.raises(ValueError, match=r"(?s)\.bias.* is split.*mesh=mesh"):
            call(TOKENS)
    batch = pz.nx.stack([TOKENS] * 2, "batch")
    batch = sharding_util.name_to_name_device_put(batch, mesh, {"batch": "data"})
    with pytest.raises(ValueError, match=r"(?s)tokens is split.*AxisType.Auto"):
        pj.lm.load(reference, mesh=mesh)(batch)
    with pytest.raises(TypeError, match="mesh must be"):
        pj.lm.load(reference, mesh=jax.devices())


@pytest.mark.full  # tests/xla/test_sharding.py also starts two processes.
@pytest.mark.slow
def test_two_processes(saved):
    program = """
        import penzai_jit as pj
        from tests.lm.test_meshes import assert_agree, study

        expected = study(pj.lm.load(sys.argv[3]))
        for kind in jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit:
            mesh = jax.make_mesh((4,), ("model",), (kind,))
            with jax.set_mesh(mesh):
                assert_agree(study(pj.lm.load(sys.argv[3], mesh=mesh)), expected)
        print("They agree")
    """
    assert all("They agree" in x for x in in_two_processes(program, saved[0]))
