"""Whatever a parent and its blocks do, regions answer as one program does."""

import functools
import importlib
import inspect
import itertools
import random
import sys
import textwrap
import threading
import types
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from penzai import pz

import penzai_jit as pj

from ..helpers import Apply, assert_same, check, check_often, compiles, ones, static


class Step(eqx.Module):
    weight: jax.Array
    use: object = eqx.field(static=True)

    def __call__(self, x, other=None, *, mask=None):
        return self.use(self, x, other) if mask is None else x * mask


@pz.pytree_dataclass
class PenzaiStep(pz.nn.Layer):
    weight: jax.Array
    use: object = static()

    def __call__(self, x, other=None, *, mask=None):
        return self.use(self, x, other) if mask is None else x * mask


class Parent(eqx.Module):
    layers: list
    run: object = eqx.field(static=True)

    def __call__(self, x):
        return self.run(self.layers, x)


def scale(self, x, other):
    return x * self.weight


def in_turn(layers, x):
    for layer in layers:
        x = layer(x)
    return x


def model(use=scale, run=in_turn, cls=Step):
    return Parent([cls(ones() * (i + 1), use) for i in range(3)], run)


def fuses(log):
    return [event.reason for event in log.events if event.kind == "fuse"]


def check_regions(layer):
    """It answers as eager, and its blocks are regions."""
    with pj.watch() as log:
        check(pj.Jitted(layer), ones())
    assert fuses(log) == []
    assert ".body.layers[0]" in [event.path for event in log.events]


@pytest.mark.parametrize("cls", [Step, PenzaiStep])
@pytest.mark.parametrize(
    "look",
    [
        lambda block, cls: type(block) is cls,
        lambda block, cls: {cls: 1}.get(type(block)),
        lambda block, cls: type(block).__mro__ + tuple(cls.__subclasses__()),
        lambda block, cls: (
            jax.tree.structure(block) == jax.tree.structure(cls(1, scale))
        ),
        lambda block, cls: str(inspect.signature(block)),
        lambda block, cls: str(inspect.signature(block.__call__)),
        lambda block, cls: inspect.getfullargspec(block.__call__).kwonlyargs,
        lambda block, cls: block.__call__.__code__.co_varnames,
        lambda block, cls: block.__call__.__func__ == cls.__call__,
        lambda block, cls: inspect.isfunction(type(block).__call__),
        lambda block, cls: sorted(vars(block)) + dir(block),
    ],
)
def test_a_parent_sees_the_real_block(cls, look):
    method = vars(cls)["__call__"]
    check_regions(model(run=lambda ls, x: (look(ls[0], cls), in_turn(ls, x)), cls=cls))
    assert vars(cls)["__call__"] is method


def test_another_thread_calls_the_class_as_usual():
    found = []

    def run(layers, x):
        block = Step(np.float32(3), scale)
        thread = threading.Thread(target=lambda: found.append(float(block(2))))
        thread.start()
        thread.join()
        return in_turn(layers, x)

    check_regions(model(run=run))
    assert found == [6, 6]


def test_a_block_that_calls_its_base():
    class Twice(Step):
        def __call__(self, x):
            return super().__call__(super().__call__(x))

    check_regions(Parent([Twice(ones(), scale), Step(ones(), scale)] * 2, in_turn))


def test_rebuilt_blocks_stay_regions():
    def run(layers, x):
        return in_turn(jax.tree.map(lambda w: w.astype(jnp.bfloat16), layers), x)

    check_regions(model(run=run))


SENTINEL = [1]
TABLE = jnp.arange(4.0)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x,
        lambda x: pz.nx.wrap(x, "x"),
        lambda x: [x],
        lambda x: {"a": (x, 1)},
        lambda x: Step(x, scale),
        lambda x: [],
    ],
)
def test_what_was_one_object_stays_one(make):
    def run(layers, x):
        a = make(x)
        b = make(x + 1)
        same = layers[0](a, a)
        different = layers[1](a, b)
        back, twice, again = layers[1](a, a)[1]
        return same[0], different[0], back is a, twice is again

    def use(self, q, kv):
        made = [self.weight * 2]
        return kv is q, (q, made, made)

    check_regions(model(use, run))
    for _ in range(2):
        a = make(ones())
        b = make(ones())
        jitted = pj.Jitted(lambda q, kv: (kv is q, q))
        assert [jitted(a, a)[0], jitted(a, b)[0]] == [True, False]
        assert jitted(a, b)[1] is a


def test_a_block_is_given_its_own_parts():
    def run(layers, x):
        return [block(x, layers[0].weight) for block in layers], layers[1](
            None
        ) is layers[1]

    check_regions(
        model(lambda self, x, w: self if x is None else w is self.weight, run)
    )


def test_layers_that_are_one_object():
    block = Step(ones(), scale)
    for layers in [block, block], [block, Step(ones(), scale)]:
        check(pj.Jitted(Parent(layers, lambda ls, x: ls[0] is ls[1])), ones())


@pytest.mark.parametrize("known", [SENTINEL, TABLE])
def test_an_argument_that_is_also_a_global(known):
    def is_known(*args):
        return args[-1] is SENTINEL or args[-1] is TABLE

    other = jax.tree.map(lambda x: x + 0, known)
    check_regions(model(is_known, lambda ls, x: [ls[0](x, known), ls[1](x, other)]))
    jitted = pj.Jitted(is_known)
    assert [jitted(x) for x in (other, known) * 3] == [False, True] * 3
    check(pj.Jitted(Apply(lambda x, field, _: is_known(field), SENTINEL)), ones())


def test_constants_keep_their_values_both_ways():
    def use(self, x, table):
        return x * int(table.tolist()[2]), TABLE

    def run(layers, x):
        y, table = layers[0](x, TABLE)
        return y * table.tolist()[3]

    check_regions(model(use, run))


@pytest.mark.parametrize("first", [lambda x: [], lambda x: [x]])
def test_a_block_returns_the_list_that_it_was_given(first):
    def run(layers, x):
        found = first(x)
        for layer in layers:
            layer(x, found).append(x * 2)
        return found

    check_regions(model(lambda self, x, found: found, run))


@pytest.mark.parametrize(
    "tap",
    [
        lambda x, log: jax.debug.callback(log.append, x),
        lambda x, log: jax.debug.callback(lambda y: log.append(y), x),
    ],
)
def test_a_callback_appends_to_the_parents_list(tap):
    log = []
    jitted = pj.Jitted(
        model(lambda _, x, log: tap(x, log), lambda ls, x: [f(x, log) for f in ls])
    )
    for count in (3, 6, 9):
        jitted(ones())
        jax.effects_barrier()
        assert len(log) == count

    log.clear()
    with pytest.warns(
        UserWarning, match="callback that writes to the list at argument 1"
    ):
        for _ in range(2):
            pj.Jitted(tap)(ones(), log)
            jax.effects_barrier()
    assert len(log) == 2


def counters():
    """Functions that each count in another sort of place."""
    count = 0
    box = types.SimpleNamespace(n=0)
    table = {}
    array = np.zeros(1, int)
    items = []
    steps = itertools.count(1)
    stream = random.Random(0)
    generator = np.random.default_rng(0)
    np.random.seed(0)

    class Holder:
        n = 0

    def cell():
        nonlocal count
        count += 1
        return count

    def a_global():
        global COUNT
        COUNT += 1
        return COUNT

    def attribute(owner):
        owner.n += 1
        return owner.n

    def key():
        table[len(table)] = 1
        return len(table)

    def element():
        array[0] += 1
        return int(array[0])

    globals()["COUNT"] = 0
    return [
        cell,
        a_global,
        lambda: attribute(box),
        lambda: attribute(Holder),
        key,
        element,
        lambda: items.append(1) or len(items),
        lambda: next(steps),
        functools.partial(next, steps),
        stream.random,
        lambda: generator.normal(),
        lambda: np.random.normal(),
    ]


@pytest.mark.parametrize("also_edits", [False, True])
@pytest.mark.parametrize("which", range(len(counters())))
def test_blocks_that_count(which, also_edits):
    def make():
        count = counters()[which]

        def use(self, x, found):
            if also_edits:
                found.append(x)
            return x + count()

        return model(use, lambda ls, x: [block(x, [x]) for block in ls])

    eager = make()
    expected = [eager(ones()), eager(ones())]
    jitted = pj.Jitted(make())
    with pj.watch() as log:
        assert_same(jitted(ones()), expected[0])
    assert len(fuses(log)) == 1
    with pytest.warns(UserWarning, match="every call is traced again"):
        assert_same(jitted(ones()), expected[1])


LOSSES = []


def test_blocks_append_losses_to_a_global():
    def run(layers, x):
        y = in_turn(layers, x)
        total = sum(LOSSES)
        LOSSES.clear()
        return y, total

    with pj.watch() as log:
        check_often(
            pj.Jitted(model(lambda _, x, __: LOSSES.append(x.sum()) or x * 2, run)),
            ones(),
        )
    assert fuses(log) == ["it stores a traced array in global LOSSES"]


def test_a_parent_reads_what_a_block_has_set_on_itself():
    def use(self, x, _):
        object.__setattr__(self, "last", x * 2)
        return x

    layer = model(use, lambda ls, x: (in_turn(ls, x), ls[1].last))
    ours = pj.Jitted(layer)(ones())
    assert_same([block.last for block in layer.layers], [ones() * 2] * 3)
    assert_same(ours, layer(ones()))


def test_a_parent_catches_a_blocks_error():
    def use(self, x, total):
        total.value += 1
        raise KeyError

    def run(layers, x):
        total = pz.StateVariable(x)
        for layer in layers:
            with pytest.raises(KeyError):
                layer(x, total)
        return total.value

    check(pj.Jitted(model(use, run)), ones())


def test_blocks_share_a_cached_table():
    @functools.lru_cache
    def table(size):
        return jnp.arange(size)

    layer = model(lambda self, x, _: x * self.weight + table(len(x)))
    for x in ones(), ones()[None]:
        with pytest.warns(
            UserWarning, match="traced value in the cache of .*table"
        ) as seen:
            check(pj.Jitted(layer), x)
        assert len(seen) == 1


def test_a_table_that_is_cached_with_numpy_costs_no_region():
    table = functools.cache(np.arange)
    check_regions(model(lambda self, x, _: x + table(4)))


SEEN = []
CACHE = {}


def keep_last(x):
    global LAST
    LAST = x


@pytest.mark.parametrize("regions", ["auto", None])
@pytest.mark.parametrize(
    ("store", "name"),
    [
        (lambda x: SEEN.append(x), "global SEEN"),
        (lambda x: CACHE.update(h=[x]), "global CACHE"),
        (lambda x: SEEN.append(lambda: x), "global SEEN"),
        (keep_last, "global LAST"),
        (functools.partial(setattr, types.SimpleNamespace(), "h"), "store"),
    ],
)
def test_a_traced_value_left_behind_gets_one_warning(store, name, regions):
    SEEN.clear(), CACHE.clear(), store(None), SEEN.clear()
    jitted = pj.Jitted(model(lambda _, x, __: store(x) or x * 2), regions=regions)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for size in (4, 4, 5):
            assert_same(jitted(jnp.ones(size)), jnp.ones(size) * 8)
    (warning,) = seen
    assert name in str(warning.message)
    assert "pj.Peek" in str(warning.message)
    assert warning.filename == __file__


def test_a_field_that_is_edited():
    layer = Apply(lambda x, seen, _: seen.append(x), [])
    pj.Jitted(layer)(ones())
    assert_same(layer.leaf, [ones()])
    assert pj.Jitted(lambda d: d.update(y=1) or d)({"x": 2}) == {"x": 2, "y": 1}


INSTALLED = """
    import equinox as eqx

    COUNT = 0

    class Block(eqx.Module):
        counts: bool = eqx.field(static=True)

        def __call__(self, x):
            global COUNT
            COUNT += self.counts
            return x + COUNT

    class Model(eqx.Module):
        layers: list

        def __call__(self, x):
            for block in self.layers:
                x = block(x) if type(block) is Block else -x
            return x
"""


def test_a_model_from_an_installed_package(tmp_path, monkeypatch):
    folder = tmp_path / "site-packages"
    folder.mkdir()
    (folder / "installed_model.py").write_text(textwrap.dedent(INSTALLED))
    monkeypatch.syspath_prepend(folder)
    monkeypatch.delitem(sys.modules, "installed_model", raising=False)
    package = importlib.import_module("installed_model")
    pure = package.Model([package.Block(False)] * 3)
    check_regions(pure)
    package.COUNT = 5
    check(pj.Jitted(pure), ones())
    package.COUNT = 0
    assert pj.Jitted(package.Model([package.Block(True)] * 3))(jnp.array(1)) == 7


def test_a_loop_under_vmap_with_another_constant():
    def draw(keys, rate):
        return jax.vmap(lambda key: jax.random.poisson(key, rate))(keys)

    keys = jax.random.split(jax.random.key(0), 8)
    for rate in (2.0, 3.0):
        check(pj.Jitted(draw), keys, rate)
    with compiles() as seen:
        pj.Jitted(draw)(keys, 4.0)
    assert seen.count == 0
