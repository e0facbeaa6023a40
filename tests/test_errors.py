"""Bad input gets a path, a cause and a fix, and changes nothing. Each fix is run."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from penzai import pz

import penzai_jit as pj

from .helpers import (
    Accumulate,
    Apply,
    assert_same,
    block,
    blocks,
    check,
    check_often,
    linear,
    ones,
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
