"""Python state moves on as it does eagerly, and changes in place reach the caller."""

import collections
import copy
import dataclasses
import functools
import queue
import random
import threading
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from penzai import pz
from penzai.deprecated.v1 import pz as pz1

import penzai_jit as pj

from ..helpers import Apply, assert_same, check, ones
from .test_boundaries import model


def same(layer):
    return layer


def seeded():
    random.seed(0), np.random.seed(0)


def through_closure(make):
    def build():
        draw = make()
        return model(lambda self, x, _: x * self.weight + draw())

    return build


def held(make, draw):
    return lambda: pz.nn.Sequential(
        [Apply(lambda x, _, source: x + draw(source), None, make()) for _ in range(2)]
    )


class Stats:
    def __init__(self):
        self.step = 0

    def advance(self):
        self.step += 1
        return self.step


def step_and_scale(stats):
    stats.step += 1
    return stats.step


def squares():
    for i in range(100):
        yield i * i


def filled(items):
    list(map(items.put, range(100)))
    return items


STATEFUL = {
    "np.random": through_closure(lambda: lambda: np.random.normal()),
    "imported": through_closure(lambda: np.random.normal),
    "random": through_closure(lambda: lambda: random.gauss(0, 1)),
    "Generator": held(lambda: np.random.default_rng(0), lambda g: g.normal()),
    "spawn": held(lambda: np.random.default_rng(0), lambda g: g.spawn(1)[0].normal()),
    "RandomState": held(lambda: np.random.RandomState(0), lambda g: g.rand()),
    "Random": held(lambda: random.Random(0), lambda g: g.random()),
    "generator": held(squares, next),
    "iterator": held(lambda: iter(range(100)), next),
    "counter": held(Stats, step_and_scale),
    "method": held(Stats, lambda stats: stats.advance()),
    "queue": held(lambda: filled(queue.Queue()), lambda q: q.get()),
    "SimpleQueue": held(lambda: filled(queue.SimpleQueue()), lambda q: q.get()),
    "deque": held(lambda: collections.deque(range(100)), lambda q: q.popleft()),
}


def compare_calls(build, wrap, count=4):
    def run(wrap):
        seeded()
        layer = wrap(build())
        return [layer(ones()) for _ in range(count)]

    with pytest.warns(UserWarning, match="every call is traced again") as caught:
        ours = run(wrap)
    assert len(caught) == 1
    eager = run(same)
    assert_same(ours, eager)
    assert len({float(x[0]) for x in eager}) > 1


@pytest.mark.parametrize("regions", ["auto", None])
@pytest.mark.parametrize("name", STATEFUL)
def test_state_that_is_read_moves_on(name, regions):
    compare_calls(STATEFUL[name], functools.partial(pj.Jitted, regions=regions))


@pytest.mark.parametrize(
    "wrap", [lambda m: pj.Jitted(pj.Jitted(m)), pj.OnNumpy], ids=["nested", "adapter"]
)
def test_so_it_does_in_other_wrappers(wrap):
    compare_calls(STATEFUL["Generator"], wrap)


def test_a_call_that_also_writes_a_variable_draws_once():
    def build():
        total = pz.StateVariable(ones())

        def add(x, var, _):
            var.set_value(var.value + np.random.normal())
            return var.value

        return Apply(add, total)

    compare_calls(build, pj.Jitted)


@pytest.mark.parametrize(
    "source",
    [
        "import numpy; draw = lambda: numpy.random.normal()",
        "from numpy.random import normal; draw = lambda: normal()",
        "import random; draw = lambda: random.random()",
        "import random; _own = random.Random(0); draw = lambda: _own.random()",
    ],
)
def test_an_installed_package_that_draws(source):
    def make():
        module = {"__name__": "noise", "__file__": "/site-packages/n.py"}
        exec(source, module)
        return module["draw"]

    compare_calls(through_closure(make), pj.Jitted)


def test_a_library_that_draws_from_numpys_generator():
    stats = pytest.importorskip("scipy.stats")
    compare_calls(through_closure(lambda: lambda: stats.norm.rvs()), pj.Jitted)


@pytest.mark.torch
@pytest.mark.parametrize("own", [False, True])
def test_blocks_that_torch_skips_at_random(own):
    import torch

    def build():
        torch.manual_seed(0)
        generator = torch.Generator().manual_seed(1) if own else None

        def skips():
            return torch.rand((), generator=generator).item() < 0.5

        return model(lambda self, x, _: x if skips() else x * self.weight + 1)

    compare_calls(build, pj.Jitted, count=6)


@pytest.mark.parametrize(
    "make", [np.random.default_rng, np.random.RandomState, random.Random]
)
def test_a_generator_without_a_seed(make):
    jitted = pj.Jitted(lambda x: x + make().random())
    with pytest.warns(UserWarning, match="without a seed"):
        assert len({float(jitted(ones())[0]) for _ in range(3)}) == 3


@pytest.mark.parametrize(
    "make", [np.random.default_rng, np.random.RandomState, random.Random]
)
def test_a_generator_that_the_body_seeds_is_pure(make):
    jitted = pj.Jitted(lambda x: x + make(0).random())
    with pj.watch() as log:
        check(jitted, ones()), check(jitted, ones())
    assert log.traces == 1


def test_a_data_loader_may_draw_while_a_pure_body_is_traced():
    asked = threading.Semaphore(0)
    done = threading.Semaphore(0)

    def load():
        asked.acquire(), np.random.normal(), random.random(), done.release()

    def body(x, key):
        asked.release(), done.acquire()
        return x * np.sqrt(2) + jax.random.normal(key)

    threading.Thread(target=load).start()
    jitted = pj.Jitted(body)
    jitted(ones(), jax.random.key(0))
    assert not pj.explain(jitted, (ones(), jax.random.key(0))).will_trace


def test_a_cache_that_the_first_call_fills_costs_one_more_trace():
    tables = {}

    def body(x):
        if len(x) not in tables:
            tables[len(x)] = np.arange(len(x))
        return x + tables[len(x)]

    jitted = pj.Jitted(body)
    with pj.watch() as log:
        for _ in range(5):
            check(jitted, ones())
    assert (log.traces, log.compiles) == (2, 1)
    assert "not kept, as it changes and reads" in log.events[-1].reason


def test_an_object_that_is_replaced_by_an_equal_one():
    options = {"stats": Stats()}

    def resets(x):
        options["stats"] = Stats()
        return x + options["stats"].step

    def counts(x):
        step = options["stats"].advance()
        options["stats"] = copy.copy(options["stats"])
        return x + step

    with pj.watch() as log:
        assert [pj.Jitted(resets)(0) for _ in range(3)] == [0, 0, 0]
    assert log.traces == 1
    with pytest.warns(UserWarning, match="changes and reads"):
        assert [pj.Jitted(counts)(0) for _ in range(3)] == [1, 2, 3]


def test_verify_says_why_two_runs_differ():
    stats = Stats()
    outcome = pj.verify(pj.Jitted(lambda x: x * stats.advance()), (ones(),))
    assert "the layer changes and reads closure variable stats" in outcome.detail


def test_a_sweep_draws_for_each_run():
    def run(how):
        seeded()
        layer = pz.nn.Sequential([Apply(lambda x, k, _: x * k + np.random.normal(), 1)])
        sites = pz.select(layer).at_instances_of(Apply)

        def edit(node, k):
            return dataclasses.replace(node, leaf=k)

        values = jnp.arange(3.0)
        if how == "loop":
            return jnp.array([sites.apply(lambda x: edit(x, k))(1.0) for k in values])  # noqa: B023
        found = pj.sweep(sites, edit, values=values, args=(1.0,), measure=same)
        return found.unwrap("site", "value")[0]

    assert_same(run("sweep"), run("loop"))


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Box:
    total: object
    name: str = dataclasses.field(default="a", metadata={"static": True})


@jax.tree_util.register_pytree_node_class
class Stack:
    def __init__(self, items):
        self.items = list(items)

    def tree_flatten(self):
        return self.items, None

    @classmethod
    def tree_unflatten(cls, _, items):
        return cls(items)


def swap(items, x):
    items[0], items[1] = items[1], items[0]


def add(table, x):
    table["a"] = table["a"] + x


EDITS = {
    "append": (lambda: [], lambda items, x: items.append(x * 2)),
    "rotate": (lambda: [ones(), 1, "a"], lambda items, x: items.append(items.pop(0))),
    "swap": (lambda: [[ones()], {"a": 2}], swap),
    "clear": (lambda: [ones()], lambda items, x: items.clear()),
    "nested": (lambda: ({"a": [1]},), lambda t, x: t[0]["a"].append((x, "b"))),
    "update": (lambda: {"a": ones(), "b": 1}, add),
    "reorder": (lambda: {"a": 1, "b": 2}, lambda d, x: d.update(a=d.pop("a"))),
    "delete": (lambda: {"a": 1, "b": ones()}, lambda d, x: d.pop("b", None)),
    "default": (lambda: collections.defaultdict(int), lambda d, x: d["new"]),
    "attribute": (lambda: Box(ones()), lambda b, x: setattr(b, "total", b.total + x)),
    "static": (lambda: Box(1), lambda b, x: setattr(b, "name", b.name + "b")),
    "custom": (lambda: Stack([ones()]), lambda stack, x: stack.items.append(x + 1)),
}


@pytest.mark.parametrize("place", ["argument", "field", "block"])
@pytest.mark.parametrize("name", EDITS)
def test_a_change_in_place_reaches_the_caller(name, place):
    make, edit = EDITS[name]

    def run(wrap):
        thing = make()
        if place == "argument":
            call = functools.partial(wrap(edit), thing)
        elif place == "field":
            call = wrap(Apply(lambda x, own, _: edit(own, x), thing))
        else:
            layer = model(lambda self, x, own: edit(own, x))
            layer = pz.nn.Sequential(
                [
                    Apply(
                        lambda x, ls, _: [f(x, ls[1]) for f in ls[0]],
                        (layer.layers, thing),
                    )
                ]
            )
            call = wrap(layer)
        return [call(ones()) for _ in range(3)], thing

    assert_same(run(pj.Jitted), run(same))


def test_what_a_change_moves_or_returns_stays_one_object():
    inner = [ones()]
    data = np.ones(2)
    items = [inner, {"a": 1}, data]
    assert pj.Jitted(lambda items: items.reverse() or items)(items) is items
    assert items[2] is inner and items[0] is data


def test_a_change_that_keeps_the_structure_is_traced_once():
    table = {"a": ones()}
    jitted = pj.Jitted(add)
    with pj.watch() as log:
        for _ in range(8):
            jitted(table, ones())
    assert (log.traces, table["a"][0]) == (1, 9)


def test_a_call_that_fails_changes_nothing():
    def body(items, x):
        items.append(x)
        raise KeyError

    with pytest.raises(KeyError):
        items = [1]
        pj.Jitted(body)(items, ones())
    assert items == [1]


@pytest.mark.parametrize("tool", [pj.verify, pj.explain, pj.lower])
def test_a_tool_leaves_the_arguments_alone(tool):
    items = [1]
    tool(pj.Jitted(lambda items, x: items.append(x) or items), (items, ones()))
    assert items == [1]


def test_a_change_under_grad():
    def loss(wrap, x):
        table = {"a": x * x}
        wrap(add)(table, x)
        return table["a"]

    assert jax.grad(functools.partial(loss, pj.Jitted))(3.0) == 7


def test_a_variables_metadata():
    def body(x, var, _):
        var.label = "renamed"
        var.note = 3

    var = pz.StateVariable(1.0, label="a")
    pj.Jitted(Apply(body, var))(ones())
    assert (var.label, var.note, var.value) == ("renamed", 3, 1)


@pytest.mark.parametrize("place", ["argument", "field"])
def test_an_array_that_is_stored_in_a_plain_object(place):
    def store(x, _, box):
        box.last = x * 2
        box.seen.append({"y": x + 1})

    box = types.SimpleNamespace(last=None, seen=[])
    jitted = pj.Jitted(store if place == "argument" else Apply(store, None, box))
    with pytest.warns(UserWarning, match="stores an array in the static value"):
        for i in range(3):
            jitted(ones() * i, *[None, box] * (place == "argument"))
            assert_same(box.last, ones() * i * 2)
    assert_same(box.seen, [{"y": ones() * i + 1} for i in range(3)])


def test_a_change_that_cannot_be_repeated_is_an_error():
    @jax.tree_util.register_pytree_node_class
    class Slotted:
        __slots__ = ("items",)
        __init__ = Stack.__init__
        tree_flatten = Stack.tree_flatten
        tree_unflatten = classmethod(Stack.tree_unflatten.__func__)

    with pytest.raises(TypeError, match=r"changes the Slotted at argument 0 in place"):
        stack = Slotted([])
        pj.Jitted(lambda s, x: s.items.append(x))(stack, ones())
    assert stack.items == []


def test_a_change_to_the_original_behind_a_copy_is_an_error():
    log = []
    with pytest.raises(TypeError, match=r"copy of the list at argument.*\n.*one way"):
        pj.Jitted(lambda given: log.append(1) or len(given))(log)


def increase(x):
    x += 1


def centre(x):
    x -= x.mean()
    return x


def scale_item(table):
    table["a"] *= 2


@pytest.mark.parametrize(
    "call",
    [
        lambda data: pj.Jitted(increase)(data),
        lambda data: pj.Jitted(centre)(data),
        lambda data: pj.Jitted(scale_item)({"a": data}),
        lambda data: pj.Jitted(lambda x: pj.Jitted(increase)(x))(data),
        lambda data: pj.Jitted(model(lambda self, x, _: increase(x) or x))(data),
        lambda data: pj.Jitted(lambda x: x.__setitem__(0, 1))(data),
    ],
)
def test_an_update_of_a_numpy_argument_is_an_error(call):
    data = np.arange(4, dtype=np.float32)
    with pytest.raises(TypeError, match=r"in.place"):
        call(data)
    assert data.tolist() == [0, 1, 2, 3]


def test_an_update_that_numpy_would_not_make_in_place_is_no_error():
    def residual(x, y):
        total = 0
        total += x
        x += y
        x *= 2
        return x + total

    def activate(x):
        x += jnp.sin(x)
        return x

    data = np.ones(4, np.float32)
    check(pj.Jitted(residual), data, ones())
    check(pj.Jitted(activate), data)
    check(pj.Jitted(centre), ones())  # The fix, and a trace that must not be shared.
    with pytest.raises(TypeError, match="NumPy array at argument in place"):
        pj.Jitted(centre)(data)


@pz1.pytree_dataclass
class Uses(pz1.Layer):
    effect: object
    use: object = eqx.field(metadata={"pytree_node": False})

    def __call__(self, x):
        return self.use(self.effect, x)


def test_a_change_to_a_side_input_is_an_error():
    layer = Uses(pz1.de.SideInputRequest("t"), lambda side, x: side.ask().append(x))
    handled = pz1.de.WithSideInputsFromInputTuple.handling(pj.v1.Jitted(layer), ["t"])
    with pytest.raises(TypeError, match="changes a list in a V1 effect's value"):
        items = [1]
        handled((ones(), items))
    assert items == [1]


def test_a_call_that_raises_tells_no_side_output():
    def tell_and_fail(output, x):
        output.tell(x)
        raise KeyError

    def catch(layer, x):
        with pytest.raises(KeyError):
            layer(x)

    inner = Uses(pz1.de.SideOutputRequest("t"), tell_and_fail)
    outside = pz1.de.CollectingSideOutputs.handling(Uses(pj.v1.Jitted(inner), catch))
    assert outside(ones())[1] == []
    # Caught inside the wrapper, it is told as it is eagerly.
    inside = pz1.de.CollectingSideOutputs.handling(pj.v1.Jitted(Uses(inner, catch)))
    assert len(inside(ones())[1]) == 1


def test_bucketed_carries_a_change_in_place():
    layer = pj.Bucketed(
        pj.Jitted(Apply(lambda x, seen, _: seen.append(x * 2) or x, []))
    )
    x = layer(pz.nx.ones({"seq": 3}))
    assert_same(layer.leaf, [x * 2])
