"""Sharded models against one device's answers, and against one whole `jax.jit`."""

import collections
import concurrent.futures
import re
import socket

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from penzai import pz
from penzai.models.transformer import sampling_mode
from penzai.toolshed import sharding_util

import penzai_jit as pj

from ..helpers import assert_same, run_python, transformer, values

AXES = {"batch": "data", "heads": "model", "neurons": "model"}


def mesh_of(kind):
    types = (getattr(jax.sharding.AxisType, kind),) * 2
    return jax.make_mesh((2, 2), ("data", "model"), types, devices=jax.devices("cpu"))


def batch():
    return pz.nx.wrap(np.arange(20, dtype=np.int32).reshape(4, 5), "batch", "seq")


def sharded(tree, mesh):
    unbound, variables = pz.unbind_variables(tree, freeze=True)
    named = pz.select((unbound, variables)).at_instances_of(pz.nx.NamedArrayBase)
    unbound, variables = named.apply(
        lambda x: sharding_util.name_to_name_device_put(x, mesh, AXES)
    )
    return pz.bind_variables(unbound, variables, unfreeze_as_copy=True)


def collectives(text):
    kinds = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
    return collections.Counter(re.findall(rf" ({kinds})(?:-start)?\(", text))


def assert_no_added_communication(layer, x):
    ours = collections.Counter()
    for program in pj.lower(layer, (x,)).programs:
        for _ in program.paths:
            ours += collectives(program._job.compile().as_text())
    whole = jax.jit(lambda model, x: model(x)).lower(pz.freeze_variables(layer.body), x)
    assert ours == collectives(whole.compile().as_text())
    return ours


def test_a_transformer_sharded_by_name():
    mesh = mesh_of("Auto")
    plain = transformer(4)
    model = pj.Jitted(sharded(plain, mesh))
    x = sharded(batch(), mesh)
    weights = values(model)
    with pj.watch() as log:
        y = model(x)
    assert log.compiles <= 4
    assert_same(y, pj.Jitted(plain)(batch()))
    assert (
        y.order_as("batch", "seq", "vocabulary").data_array.sharding.spec[0] == "data"
    )
    assert all(a is b for a, b in zip(values(model), weights, strict=True))
    assert set(assert_no_added_communication(model, x)) == {"all-reduce"}


def test_a_sharded_cache_stays_sharded_and_compiles_no_more():
    def cached():
        return sampling_mode.KVCachingTransformerLM.from_uncached(
            transformer(2), 16, {"batch": 4}
        )

    mesh = mesh_of("Auto")
    plain = pj.Jitted(cached())
    model = pj.Jitted(sharded(cached(), mesh), donate_state=True)
    x = sharded(batch(), mesh)
    index = model.cache_end_index
    index.value = jax.device_put(index.value, jax.NamedSharding(mesh, jax.P()))
    for step in range(3):
        with pj.watch() as log:
            y = model(x)
        assert_same(y, plain(batch()))
        assert log.compiles == (0 if step else 3)
    caches = [
        x for x in jax.tree.leaves(values(model)) if 16 in x.shape and x.ndim == 4
    ]
    assert {x.addressable_data(0).size * 4 // x.size for x in caches} == {1}


@pz.pytree_dataclass
class Mlp(pz.nn.Layer):
    up: jax.Array
    down: jax.Array

    def __call__(self, x):
        is_explicit = jax.sharding.get_abstract_mesh().explicit_axes
        out = jax.P("data", None) if is_explicit else None
        return x + jnp.matmul(jnp.tanh(x @ self.up), self.down, out_sharding=out)


def mlps(put):
    rng = np.random.default_rng(0)
    up, down = rng.normal(size=(2, 3, 8, 8)).astype("float32") / 3
    layers = [
        Mlp(put(a, None, "model"), put(b, "model", None))
        for a, b in zip(up, down, strict=True)
    ]
    return pj.Jitted(pz.nn.Sequential(layers)), put(up[0], "data", None)


def putter(mesh):
    return lambda x, *spec: jax.device_put(x, jax.NamedSharding(mesh, jax.P(*spec)))


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_named_shardings_and_explicit_meshes(kind):
    mesh = mesh_of(kind)
    plain, on_one = mlps(lambda x, *_: jnp.asarray(x))
    expected = np.asarray(plain.body(on_one))
    with jax.set_mesh(mesh):
        model, x = mlps(putter(mesh))
        with pj.watch() as log:
            y = model(x)
        assert log.compiles == 1
        assert y.sharding.is_equivalent_to(x.sharding, 2)
        np.testing.assert_allclose(y, expected, 1e-5, 1e-5)
        assert assert_no_added_communication(model, x) == {"all-reduce": 3}


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_sweeping_a_sharded_model(kind):
    def sweep(model, x):
        return pj.sweep(
            pz.select(model).at_instances_of(Mlp),
            lambda node, value: Mlp(node.up * value, node.down),
            measure=jnp.sum,
            args=(x,),
            values=[0, 2],
        ).data_array

    expected = np.asarray(sweep(*mlps(lambda x, *_: jnp.asarray(x))))
    mesh = mesh_of(kind)
    with jax.set_mesh(mesh):
        np.testing.assert_allclose(sweep(*mlps(putter(mesh))), expected, 1e-4)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_other_libraries_get_whole_arrays_once(kind):
    seen = []
    mesh = mesh_of(kind)
    with jax.set_mesh(mesh):
        model, x = mlps(putter(mesh))
        first, *rest = model.sublayers
        layers = [pj.OnNumpy(first), pj.FromNumpy(seen.append), *rest]
        y = pj.Jitted(pz.nn.Sequential(layers))(x)
        np.testing.assert_allclose(y, model(x), 1e-5, 1e-5)
    assert [x.shape for x in seen] == [(8, 8)]


def test_more_blocks_than_a_cpu_device_can_queue():
    """Without a wait after each block, this hangs and XLA aborts the process."""
    mesh = mesh_of("Auto")
    with jax.set_mesh(mesh):
        put = putter(mesh)
        weight = np.eye(512, dtype="float32")
        layer = Mlp(put(weight, None, "model"), put(weight * 0, "model", None))
        model = pj.Jitted(pz.nn.Sequential([layer] * 96))
        np.testing.assert_array_equal(model(put(weight, "data", None)), weight)


@pytest.mark.parametrize("reuse", [False, True])
def test_scalars_are_copied_to_the_mesh_once(reuse):
    mesh = mesh_of("Auto")
    plain = transformer(2)
    model = pj.Jitted(sharded(plain, mesh), reuse=reuse)
    x = sharded(batch(), mesh)
    rescales = pz.select(model).at_instances_of(pz.nn.ConstantRescale)
    for factor in 1.5, 2.5, jnp.array(3.5):
        edited = rescales.set(pz.nn.ConstantRescale(factor))
        expected = edited(x)
        with jax.transfer_guard_device_to_device("disallow"), pj.watch() as log:
            y = edited(x)
        assert log.compiles == 0
        assert_same(y, expected)
    factor.delete()
    with pytest.raises(RuntimeError, match="deleted"):
        edited(x)


def in_two_processes(program, *args):
    """Each has two devices. Returns what they print."""
    start = """
        import sys
        import jax

        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", 2)
        address, rank = sys.argv[1], int(sys.argv[2])
        jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
    """
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        runs = pool.map(
            lambda i: run_python(start + program, address, i, *args), (0, 1)
        )
        return [run.stdout for run in runs]


@pytest.mark.slow
def test_two_processes():
    program = """
        import numpy as np
        from jax.experimental import multihost_utils
        from penzai import pz
        import penzai_jit as pj
        from tests.helpers import Accumulate, transformer
        from tests.xla.test_sharding import batch, mesh_of, sharded

        def build():
            zeros = pz.nx.zeros({"batch": 4, "seq": 5, "vocabulary": 32})
            total = Accumulate(pz.StateVariable(zeros))
            return pz.nn.Sequential([transformer(3), total])

        mesh, plain = mesh_of("Auto"), pj.Jitted(build())
        model = pj.Jitted(sharded(build(), mesh), donate_state=True)
        x = sharded(batch(), mesh)
        for _ in range(5):
            y, expected = model(x), plain(batch())
            assert not y.data_array.is_fully_addressable
            whole = multihost_utils.process_allgather(y.data_array, tiled=True)
            np.testing.assert_allclose(whole, expected.data_array, 1e-4, 1e-4)
        print(jax.device_count(), "devices agree")
    """
    assert all("4 devices agree" in x for x in in_two_processes(program))
