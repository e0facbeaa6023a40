"""What a callable refers to, and what the searches that build on that can see."""

import dataclasses
import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import pytest

import penzai_jit as pj
from penzai_jit._graph.fingerprint import fingerprint
from penzai_jit._graph.graph import Graph
from penzai_jit._signature import reach
from penzai_jit._tools.purity import why_not_traceable

from ..helpers import ones

RATE = 2.0
MODULE = None


@dataclasses.dataclass(slots=True)
class Scale:
    gain: float

    def __call__(self, x):
        return x * self.gain


class GlobalHook:
    def __call__(self, module, args, result):
        return result * MODULE.bias


def test_a_function_refers_to_its_cells_defaults_attributes_and_globals():
    gain = 3.0

    def scale(xs, shift=1.0, *, power=2):
        return [abs(x * gain * RATE + shift + later) ** power for x in xs]

    scale.note = "kept"
    held = reach.references(scale)
    assert held.cells == {"gain": 3.0}
    assert held.arguments() == [1.0, 2]
    assert held.attributes == {"note": "kept"}
    assert reach.named_globals(scale) == {"abs": abs, "RATE": 2.0}
    assert reach.referents(scale) == [3.0, 1.0, 2, "kept"]

    later = 0.0
    assert reach.references(scale).cells == {"gain": 3.0, "later": 0.0}


def test_other_callables_refer_to_what_they_call_and_add_to_the_call():
    scale = Scale(3.0)
    held = reach.references(scale)
    assert (held.callees, held.fields) == ([Scale.__call__], [3.0])

    held = reach.references(scale.__call__)
    assert (held.callees, held.owners) == ([Scale.__call__], [scale])

    held = reach.references(functools.partial(round, 1.25, ndigits=1))
    assert (held.callees, held.arguments()) == ([round], [1.25, 1])

    log = []
    assert reach.references(log.append).owners[0] is log
    assert not reach.references(len).owners
    assert reach.references(jax.jit(ones)).attributes["__wrapped__"] is ones


def test_a_walk_meets_each_object_once_at_its_least_depth():
    graph = {"a": ["b", "c"], "b": ["c", "a"], "c": ["d"], "d": ["e"], "e": []}
    assert list(reach.walk(["a"], graph.get)) == ["a", "b", "c", "d", "e"]
    assert list(reach.walk(["a"], graph.get, max_depth=2)) == ["a", "b", "c", "d"]


@pytest.mark.parametrize(
    "tap",
    [
        lambda x, log: jax.debug.callback(lambda y, log=log: log.append(y), x),
        lambda x, log: jax.debug.callback(lambda y, *, log=log: log.append(y), x),
    ],
)
def test_a_callback_writes_to_a_list_that_it_holds_as_a_default(tap):
    log = []
    with pytest.warns(UserWarning, match="callback that writes to the list"):
        for _ in range(2):
            pj.Jitted(tap)(ones(), log)
            jax.effects_barrier()
    assert len(log) == 2


def test_a_measure_that_writes_to_an_attribute_of_a_partial_is_not_traced():
    total = functools.partial(jnp.sum, axis=0)
    functools.update_wrapper(total, jnp.sum)
    assert why_not_traceable(lambda x: total(x), ones()) is None

    total.seen = []
    reason = why_not_traceable(lambda x: total.seen.append(x), ones())
    assert reason == "may change a container"


def test_an_attribute_with_the_name_of_an_impure_global_leaves_a_measure_pure():
    assert why_not_traceable(lambda x: x.pytest, ones()) is None
    assert why_not_traceable(lambda x: pytest, ones()).startswith("uses `pytest`")


def test_an_array_in_a_keyword_default_of_an_argument_is_not_kept_alive():
    jitted = pj.Jitted(lambda x, unused: x + 1)
    for _ in range(3):
        jitted(ones(), None)
    array = jnp.ones(3)
    alive = weakref.ref(array)

    def unused(*, array=array):
        return array

    for _ in range(3):
        jitted(ones(), unused)
    del array, unused
    gc.collect()
    assert alive() is None


def test_jaxs_wrappers_that_differ_in_a_keyword_default_have_two_fingerprints():
    namespace = {"__name__": "jax.wrappers"}
    exec("def wrapper(gain): return lambda x, *, gain=gain: x * gain", namespace)

    def fingerprint_with(gain):
        callback = namespace["wrapper"](gain)
        traced = jax.make_jaxpr(lambda x: jax.pure_callback(callback, x, x))(ones())
        return fingerprint(Graph.of(traced))

    assert fingerprint_with(2) == fingerprint_with(2)
    assert fingerprint_with(2) != fingerprint_with(3)


@pytest.mark.torch
def test_a_hook_object_reaches_a_module_that_its_call_method_names(monkeypatch):
    torch = pytest.importorskip("torch")
    from penzai_jit._foreign.torch_borrowing import Loan

    module = torch.nn.Linear(2, 2)
    loan = Loan(module)
    assert not loan.is_reached_from(GlobalHook())
    monkeypatch.setitem(globals(), "MODULE", module)
    assert loan.is_reached_from(GlobalHook())
