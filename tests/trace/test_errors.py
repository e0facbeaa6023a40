"""Bad input gets a path, a cause and a fix, and changes nothing. Each fix is run."""

import traceback
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from penzai import pz
from penzai.models.transformer.model_parts import TransformerBlock

import penzai_jit as pj

from ..helpers import (
    Accumulate,
    Apply,
    assert_same,
    block,
    blocks,
    check,
    check_often,
    linear,
    ones,
    static,
    tokens,
    transformer,
    vector,
)


def test_a_body_that_is_not_callable():
    with pytest.raises(
        TypeError, match=r"\.body must be callable.*\n.*Jitted\(layer\)\(x\)"
    ):
        pj.Jitted(linear()(vector()))
    broken = pz.select(pj.Jitted(jnp.sin)).at(lambda j: j.body).set(3)
    with pytest.raises(
        TypeError, match=r"\.body\.sublayers\[1\]\.body must be callable"
    ):
        pj.Jitted(pz.nn.Sequential([block(), broken]))(ones())


@pytest.mark.parametrize(
    "options", [{"regions": "all"}, {"regions": 3}, {"donate_state": 1}]
)
def test_bad_options(options):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(options))} must be"):
        pj.Jitted(jnp.sin, **options)


def test_an_unbound_slot():
    unbound, params = pz.unbind_params(
        pj.Jitted(blocks(3)), lambda p: p.label == "block1"
    )
    message = r"\.body\.sublayers\[1\]\.weight is an unbound slot.\n.*pz.bind_variables"
    with pytest.raises(pz.UnboundVariableError, match=message):
        unbound(ones())
    check(pz.bind_variables(unbound, params), ones())


def test_a_slot_that_is_never_read_is_no_error():
    check(pj.Jitted(Apply(lambda x, *_: x, pz.ParameterSlot("unused"))), ones())


@pytest.mark.parametrize(
    ("needs_value", "error"),
    [
        (lambda x, *_: x if x.sum() > 0 else -x, jax.errors.TracerBoolConversionError),
        (lambda x, *_: x * float(x[0]), jax.errors.ConcretizationTypeError),
        (lambda x, *_: np.asarray(x), jax.errors.TracerArrayConversionError),
        (lambda x, *_: x[x > 0], jax.errors.NonConcreteBooleanIndexError),
    ],
)
@pytest.mark.parametrize("nested", [False, True])
def test_a_branch_on_a_traced_value(needs_value, error, nested):
    inner = pz.nn.Sequential([block(), block(1), Apply(needs_value)])
    jitted = pj.Jitted(pz.nn.Residual(pj.Jitted(inner) if nested else inner))
    with pytest.raises(error) as caught:
        jitted(ones())
    path = ".body.delta.body.sublayers[2]" if nested else ".body.delta.sublayers[2]"
    assert str(caught.value).startswith(f"The layer at {path} needs the value")
    assert str(caught.value).count("jnp.where") == 1
    with pj.config(enabled=False):
        check(jitted, ones())


def test_the_fixes_for_a_branch():
    check(pj.Jitted(lambda x: jnp.where(x.sum() > 0, x, -x)), ones())
    check(pj.Jitted(lambda x: jax.lax.cond(x.sum() > 0, lambda: x, lambda: -x)), ones())
    check(pj.Jitted(lambda x, flag: x if flag else -x), ones(), False)


def test_an_exception_keeps_its_type_and_changes_no_variable():
    class OursError(Exception):
        pass

    failures = [OursError("once")]

    def fail(x, *_):
        if failures:
            raise failures.pop()
        return x

    total = Accumulate(pz.StateVariable(ones()))
    before = total.total.value
    jitted = pj.Jitted(
        pz.nn.Sequential([total, Apply(fail), Apply(fail)]), donate_state=True
    )
    with pytest.raises(OursError) as caught:
        jitted(ones())
    assert str(caught.value) == "once"
    assert total.total.value is before
    assert_same(jitted(ones()), ones() * 4)


@pytest.mark.parametrize(
    "big", [np.int64(2**33 + 5), np.array([1, 2**33 + 5], np.uint64)]
)
def test_an_integer_that_does_not_fit(big):
    jitted = pj.Jitted(lambda x, ids: ids["a"] + x)
    check_often(jitted, 0, ids={"a": big * 0})
    with pytest.raises(
        OverflowError, match=r"argument ids\['a'\](?s:.*)jax_enable_x64"
    ):
        jitted(0, ids={"a": big})
    with jax.enable_x64(True):
        assert jitted(0, ids={"a": big}).max() == 2**33 + 5


def test_a_leaf_that_comes_not_to_fit():
    ids = np.zeros(4, np.int64)
    jitted = pj.Jitted(Apply(lambda x, ids, _: x + ids, ids))
    check_often(jitted, ones())
    ids[0] = -(2**40)
    with pytest.raises(OverflowError, match=r"\.body\.leaf"):
        jitted(ones())


def test_an_array_in_a_result_that_is_no_pytree():
    with pytest.raises(
        TypeError, match=r"result\[1\], a SimpleNamespace, is not a pytree"
    ):
        pj.Jitted(lambda x: (x, types.SimpleNamespace(y=x * 2)))(ones())
    with pytest.raises(TypeError, match="is not a pytree"):
        pj.Jitted(lambda x: lambda: x)(ones())
    check(pj.Jitted(lambda x: (x, {"y": x * 2})), ones())


class BrokenError(Exception):
    pass


@pz.pytree_dataclass
class Broken(pz.nn.Layer):
    error: type = static(default=BrokenError)

    def __call__(self, x, /, **side_inputs):
        raise self.error("mine")


class BrokenModule(eqx.Module):
    is_broken: bool

    def __call__(self, x, key=None):
        if self.is_broken:
            raise BrokenError("mine")
        return x


def in_a_block(error=BrokenError):
    blocks = pz.select(transformer(2)).at_instances_of(TransformerBlock)
    softmax = blocks.pick_nth_selected(1).at_instances_of(pz.nn.Softmax)
    return softmax.insert_after(Broken(error))


def raised(function, *args):
    with pytest.raises((BrokenError, ValueError)) as caught:
        function(*args)
    return caught.value, traceback.extract_tb(caught.value.__traceback__)


def place_of(error, model):
    (note,) = [note for note in error.__notes__ if note.startswith("Raised in")]
    return eval("model" + note.removeprefix("Raised in the layer at "))


@pytest.mark.costly
@pytest.mark.parametrize("error_type", [BrokenError, ValueError])
@pytest.mark.parametrize(
    "call",
    [
        lambda model, x: model(x),
        lambda model, x: jax.vmap(lambda _: model(x))(ones()),
        lambda model, x: pj.verify(model, (x,)),
        lambda model, x: pj.lower(model, (x,)),
        lambda model, x: pj.sweep(
            pz.select(model).at_instances_of(Broken),
            lambda node, _: node,
            measure=abs,
            args=(x,),
        ),
    ],
)
def test_an_error_in_a_layer_reads_as_the_users(call, error_type):
    model = pj.Jitted(in_a_block(error_type))
    error, frames = raised(call, model, tokens())
    assert (type(error), str(error), error.__context__) == (error_type, "mine", None)
    assert len(frames) <= 8
    assert frames[-1].line == 'raise self.error("mine")'
    assert place_of(error, model) == Broken(error_type)


@pytest.mark.parametrize("wrapper", [pj.Jitted, pj.OnNumpy])
def test_so_it_does_in_equinox_and_in_nested_wrappers(wrapper):
    inner = wrapper(eqx.nn.Sequential([BrokenModule(False), BrokenModule(True)]))
    for model in inner, pj.Jitted(pj.Jitted(inner)):
        error, frames = raised(model, ones())
        assert len(frames) <= 8
        assert sum(x.filename.startswith(pj.__path__[0]) for x in frames) == 1
        assert place_of(error, model).is_broken


def test_the_penzai_layer_that_raised_stays_in_the_traceback():
    model = pj.Jitted(pz.nn.Sequential([linear(), linear()]))
    with pytest.raises(pz.chk.StructureMismatchError) as caught:
        model(pz.nx.ones({"y": 4}))
    assert any(entry.path.name == "linear_and_affine.py" for entry in caught.traceback)
    assert isinstance(place_of(caught.value, model), pz.nn.Linear)


def test_jaxs_setting_brings_our_frames_back():
    before = jax.config.jax_traceback_filtering
    jax.config.update("jax_traceback_filtering", "off")
    try:
        _, frames = raised(pj.Jitted(in_a_block()), tokens())
    finally:
        jax.config.update("jax_traceback_filtering", before)
    assert {"trace_for", "call_region"} <= {frame.name for frame in frames}
