"""An int64 result is torch's or an error, although JAX holds it in 32 bits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import penzai_jit as pj
from penzai_jit._graph.overflow import OVERFLOW_CHECK
from penzai_jit._translate import ops

from ..helpers import compiles

pytestmark = pytest.mark.torch
torch = pytest.importorskip("torch")

from .oracle import check_call, translated  # noqa: E402
from .test_modules import Net  # noqa: E402

SMALL = torch.arange(12).view(4, 3)
LARGE = SMALL + 49_990
MESSAGE = r"needs more than JAX's 32 bits.\n.*jax_enable_x64"
# XLA passes on only the text of an exception.
ERRORS = OverflowError, ValueError, jax.errors.JaxRuntimeError


def bigram_hash(_, ids):
    return (ids[:, :-1] * 50257 + ids[:, 1:]) % 1000


@pytest.fixture(scope="module")
def model():
    return translated(Net(bigram_hash), SMALL)


def mapped(model):
    return lambda ids: jax.vmap(pj.Jitted(model))(jnp.stack([0 * ids, ids]))[1]


def sharded(model):
    mesh = jax.make_mesh((4,), ("rows",), (jax.sharding.AxisType.Auto,))
    by_rows = jax.NamedSharding(mesh, jax.P("rows"))
    return lambda ids: pj.Jitted(model)(jax.device_put(ids, by_rows))


WAYS = {
    "unwrapped": lambda model: model,
    "Jitted": pj.Jitted,
    "reuse": lambda model: pj.Jitted(model, reuse=True),
    "vmap": mapped,
    "sharded": sharded,
    "NumPy": pj.OnNumpy,
    "torch": pj.OnTorch,
}


@pytest.mark.parametrize("way", WAYS)
def test_a_product_that_would_wrap_is_an_error(model, way):
    run = WAYS[way](model)
    check_call(run, Net(bigram_hash), SMALL)
    with pytest.raises(ERRORS, match=f"`mul` gives an integer that {MESSAGE}"):
        jax.block_until_ready(run(pj.convert(LARGE, "jax")))
    check_call(run, Net(bigram_hash), SMALL)


def test_64_bit_mode_gives_torchs_value(model):
    with jax.enable_x64(True):
        check_call(pj.Jitted(model), Net(bigram_hash), LARGE)


def test_a_conversion_that_would_clip_is_an_error():
    module = Net(lambda _, x: (x * 1e9).long())
    small = torch.tensor([2.0, -1.5])
    model = translated(module, small)
    for run in (model, pj.Jitted(model)):
        check_call(run, module, small)
        with pytest.raises(ERRORS, match=MESSAGE):
            jax.block_until_ready(run(jnp.array([3.0, 60.0])))


def test_int32_wraps_as_in_torch():
    module = Net(bigram_hash)
    check_call(pj.Jitted(translated(module, SMALL.int())), module, LARGE.int())


def test_jax_exports_a_checked_model_only_in_64_bit_mode(model):
    export = jax.export.export(jax.jit(model.__call__))
    with pytest.raises(NotImplementedError, match=f"(?s)jax.export .*{MESSAGE}"):
        export(pj.convert(SMALL, "jax"))
    with jax.enable_x64(True):
        check_call(export(pj.convert(SMALL, "jax")).call, Net(bigram_hash), LARGE)


def test_torch_exports_the_check(model):
    exported = torch.export.export(pj.as_torch_module(model), (SMALL,)).module()
    np.testing.assert_array_equal(exported(SMALL), bigram_hash(None, SMALL))
    with pytest.raises(IndexError):
        exported(LARGE)


def test_arithmetic_on_sizes_and_masks_is_not_checked():
    def positions(_, ids):
        steps = torch.arange(ids.shape[1]) + 2
        return (steps[:, None] - steps).abs() // 3 * (ids > 0).cumsum(1)[0]

    model = translated(Net(positions), SMALL)
    assert OVERFLOW_CHECK not in str(jax.make_jaxpr(model)(pj.convert(SMALL, "jax")))


def test_checked_blocks_share_a_program():
    module = torch.nn.Sequential(*[Net(lambda _, ids: ids * ids) for _ in range(3)])
    model = pj.Jitted(translated(module, SMALL % 3))
    ids = pj.convert(SMALL[1:], "jax")
    with compiles() as seen:
        model(ids)
    assert seen.count == 1


@pytest.mark.parametrize("dtype", ["int64", "int32", "uint8"])
@pytest.mark.parametrize(
    "name, options",
    [
        ("floor_divide", {}),
        ("div.Tensor_mode", {"rounding_mode": "trunc"}),
        ("remainder.Tensor", {}),
        ("fmod.Tensor", {}),
    ],
)
def test_each_division_by_zero_is_an_error(name, options, dtype):
    x = pj.convert(SMALL.to(getattr(torch, dtype)), "jax")
    for divisor in (x, 0):
        with pytest.raises(ZeroDivisionError, match="divides an integer by zero"):
            ops.apply(name, [x, divisor], options, [dtype])
    assert not ops.apply(name, [x[:0], x[0]], options, [dtype])[0].size


@pytest.mark.parametrize("has_64_bits", [False, True])
def test_a_program_raises_on_a_division_by_zero(has_64_bits):
    module = Net(lambda _, ids: 100 // ids + ids % ids)
    fixed = Net(lambda _, ids: ids % ids.clamp(min=1) + ids // 3)
    with jax.enable_x64(has_64_bits):
        ids = pj.convert(SMALL, "jax")
        model = translated(module, SMALL + 1)
        for run in (pj.Jitted(model), pj.OnNumpy(model)):
            check_call(run, module, SMALL + 1)
            with pytest.raises(ERRORS, match=r"by zero.*\n.*clamp\(min=1\)"):
                jax.block_until_ready(run(ids))
        model = translated(fixed, SMALL)
        check_call(model, fixed, SMALL)
        assert "by zero" not in str(jax.make_jaxpr(model)(ids))
