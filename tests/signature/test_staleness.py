"""A change that alters the eager answer alters ours."""

import collections
import contextvars
import dataclasses
import enum
import functools
import logging
import sys
import threading
import types
import typing

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from penzai import pz

import penzai_jit as pj
from penzai_jit._wrappers.state import state_of

from ..helpers import (
    Apply,
    assert_same,
    block,
    blocks,
    check,
    check_often,
    ones,
    vector,
)

SCALE = 2.0
LOG = []


def assert_follows(jitted, change, *args):
    args = args or (ones(),)
    before = check_often(jitted, *args)
    change()
    after = check(jitted, *args)
    with pytest.raises(AssertionError):
        assert_same(after, before)


@pytest.mark.parametrize("field", ["leaf", "fixed"])
@pytest.mark.parametrize("wrap", [lambda k: k, lambda k: (k,), lambda k: [{"a": k}]])
def test_equal_statics_of_other_types(field, wrap):
    def times(x, *fields):
        return x * jax.tree.leaves(fields)[0]

    def inverse(x, *fields):
        return 1 / times(x, *fields)

    def call(fn, k, x):
        return check(pj.Jitted(Apply(fn, **{field: wrap(k)})), x)

    assert [call(times, k, jnp.int8(100)) for k in (2, 2.0, True, 1)] == [
        -56,
        200,
        100,
        100,
    ]
    assert [call(inverse, k, jnp.ones(())) for k in (0.0, -0.0)] == [np.inf, -np.inf]


def test_nan_matches_itself():
    with pj.watch() as log:
        for _ in range(3):
            pj.Jitted(jnp.add)(ones(), float("nan"))
    assert log.traces == 1


def test_a_static_list_even_in_a_new_layer():
    def zero(x, _, indices):
        return x.at[jnp.array(indices)].set(0)

    indices = [0]
    assert_follows(pj.Jitted(Apply(zero, None, indices)), lambda: indices.append(1))
    check(pj.Jitted(Apply(zero, None, indices)), ones())
    check(pj.Jitted(Apply(zero, None, [0])), ones())


@pytest.mark.parametrize("field", ["leaf", "fixed"])
@pytest.mark.parametrize("size", [4, 40_000])
def test_a_numpy_array_changed_in_place(field, size):
    array = np.ones(size, np.float32)
    layer = Apply(lambda x, a, b: x * (b if a is None else a)[-4:], **{field: array})
    assert_follows(pj.Jitted(layer), lambda: array.put(-1, 5))


def test_a_numpy_constant_is_copied_when_traced():
    array = np.ones(4, np.float32)
    times = lambda x, _, k: x * k  # noqa: E731
    pj.Jitted(Apply(times, None, array))(ones())
    array[:] = 7
    again = pj.Jitted(Apply(times, None, np.ones(4, np.float32)))
    assert_same(jax.vmap(again)(ones()[None])[0], ones())


@pytest.mark.parametrize(
    "change",
    [
        lambda layers: layers.append(block(5)),
        lambda layers: layers.pop(),
        lambda layers: layers.reverse(),
        lambda layers: layers.__setitem__(1, block(7)),
        lambda layers: layers[0].weight.set_value(ones() * 3),
        lambda layers: layers[0].weight.set_value(jnp.ones((2, 4))),
        lambda layers: layers[0].weight.set_value(jnp.ones(4, jnp.complex64)),
    ],
)
def test_layers_and_weights_edited_in_place(change):
    model = blocks(3)
    assert_follows(pj.Jitted(model), lambda: change(model.sublayers))


@pytest.mark.parametrize("field", ["leaf", "fixed"])
@pytest.mark.parametrize(
    "change",
    [
        lambda d: d.update(a=1.0),
        lambda d: d.update(a=d.pop("a")),
        lambda d: d.update(c=d.pop("b")),
        lambda d: d.clear(),
    ],
)
def test_dicts_edited_in_place(field, change):
    table = {"a": 1, "b": 1}
    layer = Apply(
        lambda x, a, b: list((b if a is None else a).items()), **{field: table}
    )
    assert_follows(pj.Jitted(layer), lambda: change(table))


@pytest.mark.parametrize(
    "change",
    [
        lambda var: setattr(var, "label", "other"),
        lambda var: var.metadata.update(k=3),
        lambda var: setattr(var, "metadata", {"k": 3}),
        lambda var: setattr(var, "extra", 3),
        lambda var: var.set_value(None),
        lambda var: var.set_value(var.value.untag("x").tag("y")),
        lambda var: var.set_value(var.value.as_namedarrayview()),
        lambda var: var.value.named_axes.update(y=var.value.named_axes.pop("x")),
    ],
)
def test_everything_about_a_variable(change):
    def describe(x, var, _):
        return var.label, var.metadata.get("k"), getattr(var, "extra", 0), var.value

    var = pz.Parameter(value=vector(), label="p")
    assert_follows(pj.Jitted(Apply(describe, var)), lambda: change(var))


@pytest.mark.parametrize(
    "new", [lambda a: (a,), lambda a: [a, a], lambda a: (a, a * 2), lambda a: (a, None)]
)
def test_a_variable_that_holds_a_tuple(new):
    var = pz.StateVariable((vector(), vector()))
    jitted = pj.Jitted(Apply(lambda x, var, _: var.value, var))
    assert_follows(jitted, lambda: var.set_value(new(vector())))


class Plain:
    def __init__(self, k):
        self.k = k


class Slotted:
    __slots__ = ("k",)

    def __init__(self, k):
        self.k = k


@dataclasses.dataclass
class Record:
    k: object = dataclasses.field(compare=False)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Registered:
    k: object


@jax.tree_util.register_static
class RegisteredStatic(Plain):
    pass


class Table(dict):
    def __init__(self, k):
        self.k = k


@pytest.mark.parametrize("field", ["leaf", "fixed"])
@pytest.mark.parametrize(
    "cls",
    [
        Plain,
        Slotted,
        Record,
        Registered,
        RegisteredStatic,
        Table,
        types.SimpleNamespace,
    ],
)
def test_objects_mutated_deep_down(field, cls):
    def read(x, a, b):
        return x * (b if a is None else a).k.k.k.k.k

    def make():
        return cls(k=cls(k=cls(k=cls(k=cls(k=2)))))

    box = make()
    jitted = pj.Jitted(Apply(read, **{field: box}))
    assert_follows(jitted, lambda: setattr(box.k.k.k.k, "k", 3))
    if cls is not RegisteredStatic:
        with pj.watch() as log:
            check(pj.Jitted(Apply(read, **{field: make()})), ones())
        assert log.traces == 0


@pytest.mark.parametrize(
    ("box", "change"),
    [
        ({1}, lambda box: box.add(2)),
        (collections.deque([1]), lambda box: box.append(2)),
        (bytearray(b"a"), lambda box: box.__setitem__(0, 2)),
        (collections.UserList([1]), lambda box: box.append(2)),
        (collections.Counter([1]), lambda box: box.update([2])),
        (np.array([1], object), lambda box: box.fill(2)),
    ],
)
def test_other_containers(box, change):
    assert_follows(pj.Jitted(lambda x: x * sum(box)), lambda: change(box))


def test_a_partial_and_an_argument():
    fn = functools.partial(jnp.roll, shift=1)
    assert_follows(pj.Jitted(fn), lambda: fn.keywords.update(shift=2), jnp.arange(4))
    box = Plain(2)
    jitted = pj.Jitted(lambda x, box: x * box.k)
    assert_follows(jitted, lambda: setattr(box, "k", 3), ones(), box)


def test_a_cycle():
    box = Plain(2)
    box.me = [box]
    assert_follows(pj.Jitted(lambda x: x * box.me[0].k), lambda: setattr(box, "k", 3))


def test_sentinels_keep_their_identity():
    class Mode:
        pass

    kinds = enum.Enum("kinds", "a b")
    for first, second in [(Mode(), Mode()), (Plain(1), Plain(1)), (kinds.a, kinds.b)]:
        jitted = pj.Jitted(lambda mode, first=first: mode is first)
        assert [jitted(second), jitted(first), jitted(second)] == [False, True, False]


def steer(x):
    return x * SCALE


def indirect(x):
    return sum([steer(x) for _ in range(2)])


@pz.pytree_dataclass
class ReadsInMethod(pz.nn.Layer):
    @property
    def scale(self):
        return SCALE

    def __call__(self, x, **side_inputs):
        return x * self.scale


class Base(eqx.Module):
    @staticmethod
    def helper(x):
        return steer(x)


class Derived(Base):
    def __call__(self, x):
        return self.helper(x)


@jax.custom_jvp
def with_rule(x):
    return x


with_rule.defjvp(lambda primals, tangents: (primals[0], tangents[0] * SCALE))


def imports(x):
    from tests.signature.test_staleness import SCALE

    return x * SCALE


@pytest.mark.parametrize(
    "body",
    [
        steer,
        indirect,
        imports,
        pz.nn.Elementwise(steer),
        pz.nn.Sequential([ReadsInMethod(), ReadsInMethod()]),
        Derived(),
        Derived().__call__,
        eqx.nn.Lambda(indirect),
        jax.vmap(steer),
        eqx.filter_vmap(steer),
        functools.partial(indirect),
        jax.grad(lambda x: with_rule(x).sum()),
        lambda x, this=sys.modules[__name__]: x * this.SCALE,
        lambda x: x * globals()["SCALE"],
        lambda x: pj.Jitted(steer)(x),
    ],
)
def test_a_global(body, monkeypatch):
    assert_follows(
        pj.Jitted(body), lambda: monkeypatch.setitem(globals(), "SCALE", 3.0)
    )


def test_a_global_that_a_derivative_rule_reads(monkeypatch):
    jitted = pj.Jitted(with_rule)
    assert jax.grad(jitted)(1.0) == 2
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    assert jax.grad(jitted)(1.0) == 3


def test_a_closure_cell_and_going_back():
    k = 2
    jitted = pj.Jitted(lambda x: x * k)  # noqa: F821
    check_often(jitted, ones())
    k = 3
    check(jitted, ones())
    k = 2
    with pj.watch() as log:
        check(jitted, ones())
    assert log.traces == 0
    del k
    with pytest.raises(NameError):
        jitted(ones())


def test_class_attributes_methods_defaults_and_code():
    @pz.pytree_dataclass
    class Layer(pz.nn.Layer):
        k = 2

        def __call__(self, x, offset=0):
            return x * self.k + offset

    jitted = pj.Jitted(Layer())
    assert_follows(jitted, lambda: setattr(Layer, "k", 3))
    assert_follows(jitted, lambda: setattr(Layer.__call__, "__defaults__", (1,)))
    code = (lambda self, x, offset: -x).__code__
    assert_follows(jitted, lambda: setattr(Layer.__call__, "__code__", code))
    assert_follows(jitted, lambda: setattr(Layer, "__call__", lambda self, x: x * 9))


def test_counting_traces_causes_no_more_of_them():
    count = 0

    def body(x, flag):
        nonlocal count
        count += 1
        logging.getLogger(__name__).debug("traced")
        return x

    jitted = pj.Jitted(body)
    for _ in range(3):
        jitted(jnp.ones(2), True), jitted(jnp.ones(3), True), jitted(jnp.ones(3), False)
    assert count == 3


def record(value):
    LOG.append(value)


class Recorder:
    def __init__(self):
        self.seen = LOG

    def record(self, value):
        self.seen.append(value)


RECORDER = Recorder()


@pytest.mark.parametrize(
    "body",
    [
        lambda x: jax.debug.callback(record, x),
        lambda x: jax.debug.callback(lambda value: LOG.append(value), x),
        lambda x: jax.debug.callback(LOG.append, x),
        lambda x: jax.debug.callback(RECORDER.record, x),
        lambda x: jax.debug.callback(functools.partial(list.append, LOG), x),
        lambda x: jax.experimental.io_callback(record, None, x, ordered=True),
    ],
)
def test_a_callback_that_appends_to_a_global_is_traced_once(body):
    LOG.clear()
    with pj.watch() as log:
        jitted = pj.Jitted(body)
        for i in range(10):
            (jitted if i < 8 else pj.Jitted(body))(jnp.array(i))
            jax.effects_barrier()
    assert list(range(10)) == LOG
    assert log.traces == 1


def test_callbacks_write_to_their_own_list_not_an_equal_one():
    def tap(x, _, sink):
        jax.debug.callback(lambda value: sink.append(value), x)

    first, second = [], []
    pj.Jitted(Apply(tap, None, second))(jnp.array(2))
    jax.effects_barrier()
    second.clear()
    pj.Jitted(Apply(tap, None, first))(jnp.array(1))
    jax.effects_barrier()
    assert (first, second) == ([1], [])


def test_a_callback_elsewhere_is_still_searched_where_it_is_traced(monkeypatch):
    pj.Jitted(lambda x: jax.pure_callback(steer, x, x))(ones())
    jitted = pj.Jitted(lambda x: steer(x))
    assert_follows(jitted, lambda: monkeypatch.setitem(globals(), "SCALE", 3.0))


def test_a_stale_program_with_effects_is_never_started():
    seen, k = [], 1
    jitted = pj.Jitted(lambda x: jax.debug.callback(seen.append, x * k))
    for k in [1] * 6 + [2]:  # noqa: B007
        jitted(jnp.array(1))
        jax.effects_barrier()
    assert seen == [1] * 6 + [2]


def test_subclasses_and_factories(monkeypatch):
    partial = jax.tree_util.Partial(steer)
    change = functools.partial(monkeypatch.setitem, globals(), "SCALE", 3.0)
    assert_follows(pj.Jitted(lambda x: partial(x)), change)

    masked = np.ma.array([1, 2], mask=[False, False])
    jitted = pj.Jitted(lambda x: x * int(masked.sum()))
    assert_follows(jitted, lambda: masked.__setitem__(0, np.ma.masked))

    for factory in (int, float):
        table = collections.defaultdict(factory)
        check(pj.Jitted(Apply(lambda x, _, t: t.copy()["k"], None, table)), ones())


def test_thread_locals_and_context_variables():
    local, variable = threading.local(), contextvars.ContextVar("k", default=2)
    local.k = 2
    jitted = pj.Jitted(lambda x: x * local.k + variable.get())
    assert_follows(jitted, lambda: setattr(local, "k", 3))
    assert_follows(jitted, lambda: variable.set(3))


def test_a_registered_node_that_is_unchanged_needs_no_new_capture():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Box:
        scale: jax.Array

    box = Box(ones() * 2)
    jitted = pj.Jitted(Apply(lambda x, box, _: x * box.scale, box))
    check(jitted, ones()), check(jitted, ones())
    captured = state_of(jitted).driver.capturer.body
    check_often(jitted, ones())
    assert state_of(jitted).driver.capturer.body is captured
    assert_follows(jitted, lambda: setattr(box, "scale", ones() * 3))


def test_an_object_whose_attributes_are_not_in_a_visible_dict():
    kind, options = typing.TypeVar("kind"), {"k": 2}
    jitted = pj.Jitted(lambda x: x * len(kind.__name__) * options["k"])
    assert_follows(jitted, lambda: options.update(k=3))
